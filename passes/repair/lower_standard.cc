// Standard operators, for opsets and runtimes that lack them.
#include <algorithm>
#include <array>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "graph/onnx_function.h"
#include "passes/match.h"
#include "passes/repair/lowerings.h"

namespace ortopt {
namespace {

Lowered ExpandFunction(Node& node, Builder& b) {
  const std::optional<OnnxFunction> function = FindOnnxFunction(node);
  if (!function) return Unsupported("it has no equivalent in other operators");
  absl::flat_hash_map<std::string, Value*> values;
  const auto look_up = [&](const std::vector<std::string>& names) {
    Values found;
    for (const std::string& name : names) found.push_back(values[name]);
    return found;
  };
  for (size_t slot = 0; slot < function->inputs.size(); ++slot) values[function->inputs[slot]] = node.input(slot);
  for (const OnnxFunction::Step& step : function->steps) {
    const int num_outputs = static_cast<int>(step.outputs.size());
    const Values results = b.Op(step.op, look_up(step.inputs), step.attributes, num_outputs);
    for (int slot = 0; slot < num_outputs; ++slot) {
      if (!step.outputs[slot].empty()) values[step.outputs[slot]] = results[slot];
    }
  }
  return look_up(function->outputs);
}

Lowered LowerCastLike(Node& node, Builder& b) {
  if (node.input(1)->dtype() == DType::kUnknown) return Unsupported("the type to cast to is unknown");
  return Values{b.Cast(node.input(0), node.input(1)->dtype())};
}

// Not(Less) would be true for NaN.
Lowered LowerOrEqual(Node& node, Builder& b) {
  const Values operands = {node.input(0), node.input(1)};
  return Values{b.Op("Or", {b.Op(node.Is("LessOrEqual") ? "Less" : "Greater", operands), b.Op("Equal", operands)})};
}

Value* Select(Builder& b, std::string_view comparison, Value* x, Value* y) {
  return y ? b.Op("Where", {b.Op(comparison, {x, y}), x, y}) : x;
}

Lowered LowerIntegerExtreme(Node& node, Builder& b) {
  if (!IsInteger(node.input(0)->dtype())) return Unsupported("it has no equivalent for this type");
  Value* result = node.input(0);
  if (node.Is("Clip")) return Values{Select(b, "Less", Select(b, "Greater", result, node.input(1)), node.input(2))};
  for (Value* next : node.inputs().subspan(1)) result = Select(b, node.Is("Min") ? "Less" : "Greater", result, next);
  return Values{result};
}

// A missing bound is the largest finite number, so it still clips an infinity.
Lowered LowerClip(Node& node, Builder& b) {
  Value* x = node.input(0);
  if (!IsFloat(x->dtype()) || node.op().signature->since_version < 11) return LowerIntegerExtreme(node, b);
  Value* low = node.input(1) ? node.input(1) : b.Number(x, Lowest(x->dtype()));
  Value* high = node.input(2) ? node.input(2) : b.Number(x, -Lowest(x->dtype()));
  return Values{b.Op("Min", {b.Op("Max", {x, low}), high})};
}

// LeakyRelu and PRelu, which have a function body only from opset 16 on.
Lowered LowerLeaky(Node& node, Builder& b) {
  Value* x = node.input(0);
  Value* slope = node.Is("PRelu") ? node.input(1) : b.Number(x, node.GetFloat("alpha").value_or(0));
  return Values{b.Op("Where", {b.Op("Less", {x, b.Number(x, 0)}), b.Mul(x, slope), x})};
}

// Keeps the elements whose column - row is at least k, or for the lower triangle at most k.
Lowered LowerTrilu(Node& node, Builder& b) {
  Value* x = node.input(0);
  Value* rows = b.Unsqueeze(b.Count(b.SizeOf(x, -2)), {1});
  Value* offsets = b.Sub(b.Count(b.SizeOf(x, -1)), b.Add(rows, node.input(1)));
  Value* outside = b.Op(node.GetInt("upper") != 0 ? "Less" : "Greater", {offsets, b.Scalar(DType::kInt64, 0)});
  if (x->dtype() == DType::kBool) return Values{b.Op("And", {x, b.Op("Not", {outside})})};
  return Values{b.Op("Where", {outside, b.Number(x, 0), x})};
}

// With layout 1 the batch comes first in the input, the states and the outputs.
Lowered LowerBatchFirstRecurrence(Node& node, Builder& b) {
  if (node.GetInt("layout").value_or(0) == 0) return Unsupported("it has no equivalent in other operators");
  Values inputs = InputsOf(node);
  for (const size_t slot : {0, 5, 6}) {
    if (node.input(slot)) inputs[slot] = b.Transpose(inputs[slot], {1, 0, 2});
  }
  Values results =
      b.Op(node.op().name, inputs, AttributesWithout(node, {"layout"}), static_cast<int>(node.outputs().size()));
  for (size_t slot = 0; slot < results.size(); ++slot) {
    results[slot] = b.Transpose(results[slot], slot == 0 ? Ints{2, 0, 1, 3} : Ints{1, 0, 2});
  }
  return results;
}

constexpr auto kLowerings = std::to_array<NamedLowering>({
    {"GRU", LowerBatchFirstRecurrence},
    {"LSTM", LowerBatchFirstRecurrence},
    {"RNN", LowerBatchFirstRecurrence},
    {"CastLike", LowerCastLike},
    {"Clip", LowerClip},
    {"LeakyRelu", LowerLeaky},
    {"PRelu", LowerLeaky},
    {"GreaterOrEqual", LowerOrEqual},
    {"LessOrEqual", LowerOrEqual},
    {"Max", LowerIntegerExtreme},
    {"Min", LowerIntegerExtreme},
    {"Trilu", LowerTrilu},
    {"com.microsoft.Trilu", LowerTrilu},
});

// Whether casting the inputs up and the outputs back gives the same result.
bool IsIndifferentToWidth(const Node& node) {
  const std::string& type = node.op().type;
  const bool reads_bits = type.starts_with("Cast") || type == "BitCast" || type == "BitShift" ||
                          type.starts_with("Q") || type.starts_with("Dequantize");
  // Cast takes no sequence or optional.
  const auto is_container = [](const Value* value) { return value && !value->facts().container.empty(); };
  return node.understood() && node.op().traits.pure && !reads_bits &&
         std::ranges::none_of(node.inputs(), is_container) && std::ranges::none_of(node.outputs(), is_container);
}

Lowered CopyInType(Node& node, Builder& b, DType from, DType to, absl::FunctionRef<bool(const Node&)> suits) {
  Values inputs = InputsOf(node);
  const Signature& signature = *node.op().signature;
  for (int slot = 0; slot < std::ssize(inputs); ++slot) {
    if (!inputs[slot] || inputs[slot]->dtype() != from || !signature.input(slot)) continue;
    // An input such as Where's condition keeps its type.
    const DTypeSet allowed = signature.type_variables[signature.input(slot)->type_variable].dtypes;
    if (allowed.Contains(to)) inputs[slot] = b.Cast(inputs[slot], to);
  }
  Values results = b.Copy(node, inputs);
  const auto first = std::ranges::find_if(results, std::identity());
  if (first == results.end() || (*first)->producer()->defective || !suits(*(*first)->producer())) return Values();
  for (size_t slot = 0; slot < results.size(); ++slot) {
    if (results[slot] && node.output(slot)->dtype() == from) results[slot] = b.Cast(results[slot], from);
  }
  return results;
}

}  // namespace

std::span<const NamedLowering> StandardLowerings() { return kLowerings; }

Lowering FindLowering(const Op& op) {
  for (const auto family : {StandardLowerings(), FusedLowerings(), AttentionLowerings(), QuantizedLowerings()}) {
    const auto found = std::ranges::find(family, op.name, &NamedLowering::op);
    if (found != family.end()) return found->lower;
  }
  return ExpandFunction;
}

absl::Status CheckUnderstood(const Node& node) {
  if (!node.known()) return Unsupported("the operator or one of its attributes is unknown");
  if (node.defective) return Unsupported(node.graph().model().defects[node.id()]);
  return absl::OkStatus();
}

absl::Status SpellOut(Node& node, Builder& b) {
  ABSL_RETURN_IF_ERROR(CheckUnderstood(node));
  return b.Lower(node, FindLowering(node.op())).status();
}

bool ComputeInWiderType(Node& node, Builder& b, absl::FunctionRef<bool(const Node&)> suits) {
  if (!IsIndifferentToWidth(node)) return false;
  DTypeSet tried;
  for (const Value* input : node.inputs()) {
    if (!input || tried.Contains(input->dtype())) continue;
    const DType from = input->dtype();
    tried.Insert(from);
    for (const DType to : {DType::kUint8, DType::kInt32, DType::kInt64, DType::kFloat}) {
      if (to == from || !IsLosslessCast(from, to) || (IsFloat(to) && !IsFloat(from))) continue;
      const auto widen = [&](Node& root, Builder&) { return CopyInType(root, b, from, to, suits); };
      if (b.Lower(node, widen).value_or(false)) return true;
    }
  }
  return false;
}

}  // namespace ortopt
