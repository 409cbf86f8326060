#include "passes/precision/importance.h"

#include <algorithm>
#include <cmath>

namespace ortopt {
namespace {

constexpr int kMaxSteps = 8;
// No row counts for nothing, since the estimate is rough.
constexpr double kLeastImportance = 1e-6;

bool IsVector(const Value* value, int64_t length) {
  return value && value->constant() && value->constant()->num_elements() == length && value->rank() > 0 &&
         value->constant()->dims().back() == length;
}

// The scale, and then any shift, of the norm that gives `value`, whether fused or spelled out. Empty if there is none.
std::vector<const Value*> NormParameters(const Value* value, int64_t channels) {
  const Value* shift = nullptr;
  for (int step = 0; step < kMaxSteps && value->output_slot() == 0 && value->producer(); ++step) {
    const Node& node = *value->producer();
    if (!node.understood()) break;
    if (node.op().type.ends_with("LayerNormalization") || node.Is("RMSNormalization")) {
      const auto operand = [&](std::initializer_list<std::string_view> names) -> const Value* {
        const auto found =
            std::ranges::find_if(names, [&](auto name) { return IsVector(node.FindInput(name), channels); });
        return found == names.end() ? nullptr : node.FindInput(*found);
      };
      const Value* scale = operand({"Scale", "scale", "gamma"});
      return scale ? std::vector{scale, operand({"B", "beta"})} : std::vector<const Value*>();
    }
    if (node.Is("Mul") || node.Is("Add")) {
      const int slot = node.input(0)->constant() ? 0 : 1;
      if (!IsVector(node.input(slot), channels)) break;
      if (node.Is("Mul")) return {node.input(slot), shift};
      shift = node.input(slot);
      value = node.input(1 - slot);
    } else if (node.Is("Reshape") || node.Is("Flatten") || node.Is("Cast") || node.Is("Slice") || node.Is("Identity")) {
      value = node.input(0);
    } else {
      break;
    }
  }
  return {};
}

}  // namespace

std::vector<float> RowImportance(const Weight& weight) {
  const Node* first_product = nullptr;
  for (const auto& [node, slot] : weight.value->uses()) {
    const bool multiplies = slot == 1 && node->understood() && node->GetInt("transA").value_or(0) == 0 &&
                            (node->GetInt("transB").value_or(0) != 0) == weight.transposed;
    if (multiplies && (!first_product || node->id() < first_product->id())) first_product = node;
  }
  if (!first_product) return {};

  std::vector<double> squares(weight.rows());
  for (const Value* parameter : NormParameters(first_product->input(0), weight.rows())) {
    const std::optional<std::vector<double>> values = parameter ? ReadDoubles(*parameter->constant()) : std::nullopt;
    for (size_t i = 0; values && i < squares.size(); ++i) squares[i] += (*values)[i] * (*values)[i];
  }
  const double largest = std::ranges::max(squares);
  if (largest == 0 || !std::ranges::all_of(squares, [](double square) { return std::isfinite(square); })) return {};
  std::vector<float> importance;
  for (const double square : squares) {
    importance.push_back(static_cast<float>(std::max(square / largest, kLeastImportance)));
  }
  return importance;
}

}  // namespace ortopt
