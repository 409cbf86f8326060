// Small questions that rules ask about values. Each that takes a pointer says no to null, so that they chain.
#pragma once

#include <optional>
#include <string_view>

#include "graph/graph.h"

namespace ortopt {

// The node of this operator that has `value` as its first output, or null.
inline Node* ProducedBy(const Value* value, std::string_view op) {
  Node* node = value ? value->producer() : nullptr;
  return node && node->Is(op) && value->output_slot() == 0 ? node : nullptr;
}
// The same, if nothing else reads the value, so that a rewrite of its reader frees the node. It must also be in the
// reader's graph: work is not moved into a loop body.
Node* SolelyProducedBy(const Value* value, std::string_view op);
inline bool IsRead(const Value* value) { return value && !value->uses().empty(); }

// The one node that reads `value`, if it is in the same graph and is not the sink.
Node* SoleReader(const Value* value);

// The number in a constant of one element, of any rank.
std::optional<double> SingleNumber(const Value* value);
// The same, if broadcasting it against `other` cannot raise the rank.
std::optional<double> ScalarBeside(const Value* value, const Value* other);

// The only element of an integer or bool tensor, if inference knows it as a number or a symbol.
std::optional<Dim> SingleInteger(const Value* value);

// Whether the node is a Transpose of each matrix of a batch.
bool SwapsLastAxes(const Node* node);

// The one element that a ConstantOfShape repeats.
TensorPtr FillOf(const Node& constant_of_shape);

// A product or quotient of a value and a scalar.
struct Scaled {
  Value* x;
  double scale;
};
std::optional<Scaled> AsScaled(const Node* node);

// A sum with one reader, of a value and a vector as long as its last axis.
struct Biased {
  Value* x;
  Value* bias;
};
std::optional<Biased> AsBiased(const Value* value);

// The most negative finite value of a type for which IsFloat holds.
double Lowest(DType dtype);

// Whether `actual` is `wanted`, to within `roundings` roundings in `dtype`.
bool IsNear(double actual, double wanted, DType dtype, int roundings = 1);

// Whether both shapes are known and proved equal.
bool HaveSameShape(const Value* a, const Value* b);

// Whether the numbers are known, and none differs from `wanted`.
bool AllAre(const std::optional<Ints>& numbers, int64_t wanted);

// Looks in subgraphs too.
bool AnyNode(const Graph& graph, absl::FunctionRef<bool(const Node&)> holds);

}  // namespace ortopt
