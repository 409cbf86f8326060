// Shape rules. A rule runs after the output types have been bound from the signature. It sets what it can prove, and
// leaves the rest unknown. It must cope with any inputs and attributes, and fail only where a runtime would.
#pragma once

#include <initializer_list>
#include <span>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "graph/infer/inference.h"

namespace ortopt {

using ShapeRule = void (*)(Inference&);

struct ShapeRules {
  void Add(std::initializer_list<std::string_view> names, ShapeRule rule) {
    for (const std::string_view name : names) by_name[name] = rule;
  }
  absl::flat_hash_map<std::string_view, ShapeRule> by_name;
};

void AddElementwiseRules(ShapeRules& rules);
void AddReshapingRules(ShapeRules& rules);
void AddIndexingRules(ShapeRules& rules);
void AddSourceRules(ShapeRules& rules);
void AddNetworkRules(ShapeRules& rules);
void AddTransformerRules(ShapeRules& rules);
void AddControlFlowRules(ShapeRules& rules);

// For an operator without a signature: a call of a local function, or one that we do not know.
void InferUnknownOperator(Inference& ctx);

// Pieces that several families share.
void LikeFirstInput(Inference& ctx);
void BroadcastInputs(Inference& ctx, std::span<const int> slots);
// The shape of numpy's matmul.
std::optional<Shape> MatMulShape(Inference& ctx, const Shape* a, const Shape* b);
// Concatenates the inputs in these slots.
void ConcatInputs(Inference& ctx, std::span<const int> slots);
// Sets the output's type from an attribute that holds a type code, if that is there and not 0.
void TypeFromAttribute(Inference& ctx, std::string_view attribute, int slot = 0);

// The dimensions, if they are constant and the tensor is small enough to have contents.
std::optional<Ints> SmallDims(std::span<const Dim> shape);
Ints RowMajorStrides(const Ints& dims);
// The elements of a strided view.
Contents ReadStrided(const Contents& source, int64_t offset, const Ints& dims, const Ints& strides);
// The input's contents, broadcast to `dims`.
std::optional<Contents> BroadcastContents(const Facts& input, const Ints& dims);

// Whether it is a number that a double may not hold exactly.
bool ExceedsDouble(Dim value);

}  // namespace ortopt
