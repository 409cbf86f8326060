#include "passes/match.h"

#include <algorithm>
#include <cmath>

#include "passes/emit.h"

namespace ortopt {

Node* SolelyProducedBy(const Value* value, std::string_view op) {
  return SoleReader(value) ? ProducedBy(value, op) : nullptr;
}

Node* SoleReader(const Value* value) {
  if (!value || !value->has_one_use()) return nullptr;
  Node* reader = value->uses().front().node;
  return &reader->graph() == &value->graph() && !reader->is_sink() ? reader : nullptr;
}

std::optional<double> SingleNumber(const Value* value) {
  if (!value || !value->constant() || value->constant()->num_elements() != 1) return std::nullopt;
  return UniformValue(*value->constant());
}

std::optional<double> ScalarBeside(const Value* value, const Value* other) {
  if (!value || !other || value->rank() > other->rank().value_or(0)) return std::nullopt;
  return SingleNumber(value);
}

std::optional<Dim> SingleInteger(const Value* value) {
  if (!value || !value->facts().contents || value->facts().contents->size() != 1) return std::nullopt;
  return value->facts().contents->front();
}

bool SwapsLastAxes(const Node* node) {
  const int rank = node && node->Is("Transpose") ? node->output()->rank().value_or(0) : 0;
  return rank >= 2 && node->GetInts("perm").value_or(Ints{1, 0}) == LastAxesSwapped(rank);
}

TensorPtr FillOf(const Node& constant_of_shape) {
  const auto* value = constant_of_shape.Get<TensorPtr>("value");
  return value ? *value : TensorFromDoubles(DType::kFloat, {1}, {{0.0}});
}

std::optional<Scaled> AsScaled(const Node* node) {
  if (!node || !(node->Is("Mul") || node->Is("Div")) || !IsFloat(node->input(0)->dtype())) return std::nullopt;
  if (const std::optional<double> number = ScalarBeside(node->input(1), node->input(0))) {
    return Scaled{node->input(0), node->Is("Mul") ? *number : 1 / *number};
  }
  const std::optional<double> number = node->Is("Mul") ? ScalarBeside(node->input(0), node->input(1)) : std::nullopt;
  return number ? std::optional(Scaled{node->input(1), *number}) : std::nullopt;
}

std::optional<Biased> AsBiased(const Value* value) {
  const Node* add = SolelyProducedBy(value, "Add");
  for (int slot = 0; add && slot < 2; ++slot) {
    Value* x = add->input(slot);
    Value* bias = add->input(1 - slot);
    if (x->rank() > 1 && bias->shape() == Shape{x->shape()->back()}) return Biased{x, bias};
  }
  return std::nullopt;
}

double Lowest(DType dtype) {
  const int max_exponent = dtype == DType::kDouble ? 1023 : dtype == DType::kFloat16 ? 15 : 127;
  return -std::ldexp(2 - Epsilon(dtype), max_exponent);
}

bool IsNear(double actual, double wanted, DType dtype, int roundings) {
  return actual == wanted || std::abs(actual - wanted) <= roundings * Epsilon(dtype) * std::abs(wanted);
}

bool HaveSameShape(const Value* a, const Value* b) { return a && b && a->shape() && a->shape() == b->shape(); }

bool AllAre(const std::optional<Ints>& numbers, int64_t wanted) {
  return numbers && std::ranges::count(*numbers, wanted) == std::ssize(*numbers);
}

bool AnyNode(const Graph& graph, absl::FunctionRef<bool(const Node&)> holds) {
  bool found = false;
  ForEachNode(graph, [&](const Node& node) { found = found || holds(node); });
  return found;
}

}  // namespace ortopt
