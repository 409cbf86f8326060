// Activations, norms and fused matrix products, standard and contrib.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "absl/status/status_macros.h"
#include "passes/repair/lowerings.h"

namespace ortopt {
namespace {

// 0.5 * x * (1 + erf(x / sqrt(2)))
Value* ErfGelu(Builder& b, Value* x) {
  Value* gate = b.Op("Erf", {b.Op("Div", {x, b.Number(x, std::numbers::sqrt2)})});
  return b.Mul(b.Scale(x, 0.5), b.Add(gate, b.Number(x, 1)));
}

// 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))
Value* TanhGelu(Builder& b, Value* x) {
  Value* inner = b.Add(x, b.Scale(b.Mul(b.Mul(x, x), x), 0.044715));
  Value* gate = b.Op("Tanh", {b.Scale(inner, std::sqrt(2 / std::numbers::pi))});
  return b.Mul(b.Scale(x, 0.5), b.Add(gate, b.Number(x, 1)));
}

Value* Swish(Builder& b, Value* x, double alpha) { return b.Mul(x, b.Op("Sigmoid", {b.Scale(x, alpha)})); }

Lowered LowerGelu(Node& node, Builder& b) {
  Value* x = b.Add(node.input(0), node.input(1));
  const bool tanh = node.GetString("approximate") == "tanh" || node.op().type == "FastGelu";
  return Values{tanh ? TanhGelu(b, x) : ErfGelu(b, x)};
}

Lowered LowerSwish(Node& node, Builder& b) {
  return Values{Swish(b, node.input(0), node.GetFloat("alpha").value_or(1))};
}

Lowered LowerGemmFastGelu(Node& node, Builder& b) {
  return Values{TanhGelu(b, b.Add(b.Op("MatMul", {node.input(0), node.input(1)}), node.input(2)))};
}

Lowered LowerBiasAdd(Node& node, Builder& b) {
  return Values{b.Add(b.Add(node.input(0), node.input(1)), node.input(2))};
}

Lowered LowerBiasSplitGelu(Node& node, Builder& b) {
  Value* x = b.Add(node.input(0), node.input(1));
  Value* half = b.Op("Div", {b.SizeOf(x, -1), b.List({2})});
  Value* left = b.Slice(x, -1, 0, half);
  return Values{b.Mul(left, ErfGelu(b, b.Slice(x, -1, half, Builder::kEnd)))};
}

struct Normalized {
  Value* value;  // In float or double, as are the statistics.
  Value* mean;
  Value* deviation;
};

Normalized Normalize(Builder& b, Value* x, const Ints& axes, double epsilon, bool centre) {
  x = b.Widen(x);
  Value* mean = centre ? b.Op("ReduceMean", {x}, {{"axes", axes}}) : nullptr;
  x = b.Sub(x, mean);
  Value* variance = b.Op("ReduceMean", {b.Mul(x, x)}, {{"axes", axes}});
  Value* deviation = b.Op("Sqrt", {b.Add(variance, b.Number(x, epsilon))});
  return {b.Op("Div", {x, deviation}), mean, deviation};
}

// x * scale + bias in x's type, which is at least float, and then in that of `like`.
Value* Affine(Builder& b, Value* x, Value* scale, Value* bias, Value* like) {
  Value* scaled = b.Mul(x, b.CastLike(scale, x));
  return b.CastLike(b.Add(scaled, b.CastLike(bias, x)), like);
}

// Over the last axis, as one operator where the opset has it.
Value* LayerNorm(Builder& b, Value* x, Value* scale, Value* bias, double epsilon) {
  const Signature* signature = x->graph().model().FindOp("LayerNormalization").signature;
  if (!signature || signature->is_contrib) {
    return Affine(b, Normalize(b, x, {-1}, epsilon, true).value, scale, bias, x);
  }
  return b.Op("LayerNormalization", {x, scale, bias}, {{"epsilon", static_cast<float>(epsilon)}});
}

Lowered LowerNorm(Node& node, Builder& b) {
  int64_t axis = node.GetInt("axis").value_or(-1);
  if (axis >= 0 && !node.input(0)->rank()) return Unsupported("the rank of its input is unknown");
  if (axis >= 0) axis -= *node.input(0)->rank();
  if (axis >= 0 || axis < -Facts::kMaxContents) return Unsupported("its axis is out of range");
  const Ints axes = ConsecutiveAxes(-axis, axis);

  const bool centre = node.Is("LayerNormalization");
  const Normalized norm = Normalize(b, node.input(0), axes, node.GetFloat("epsilon").value_or(0), centre);
  Values results = {Affine(b, norm.value, node.input(1), node.input(2), node.input(1))};
  if (centre) results.push_back(norm.mean);
  results.push_back(b.Op("Reciprocal", {norm.deviation}));
  for (size_t slot = 1; slot < results.size() && node.output(slot); ++slot) {
    results[slot] = b.CastLike(results[slot], node.output(slot));
  }
  return results;
}

Lowered LowerSkipNorm(Node& node, Builder& b) {
  Value* sum = b.Add(b.Add(node.input(0), node.input(1)), node.FindInput("bias"));
  const double epsilon = node.GetFloat("epsilon").value_or(0);
  if (node.op().type == "SkipLayerNormalization") {
    return Values{LayerNorm(b, sum, node.input(2), node.input(3), epsilon), nullptr, nullptr, sum};
  }
  return Values{Affine(b, Normalize(b, sum, {-1}, epsilon, false).value, node.input(2), nullptr, sum), nullptr, nullptr,
                sum};
}

Lowered LowerEmbedLayerNorm(Node& node, Builder& b) {
  Value* ids = node.input(0);
  Value* positions = node.Has("position_ids") ? node.FindInput("position_ids") : b.Count(b.SizeOf(ids, 1));
  Value* sum = b.Gather(node.input(2), ids, 0);
  sum = b.Add(sum, b.Gather(node.input(3), positions, 0));
  if (node.input(1) && node.input(4)) sum = b.Add(sum, b.Gather(node.input(4), node.input(1), 0));
  Value* mask = node.Has("mask") ? node.FindInput("mask") : b.Scale(ids, 0);
  Value* ones = b.Cast(b.Op("Equal", {b.Cast(mask, DType::kInt64), b.Scalar(DType::kInt64, 1)}), DType::kInt32);
  Value* lengths = b.Op("ReduceSum", {ones}, {{"axes", Ints{1}}, {"keepdims", int64_t{0}}});
  return Values{LayerNorm(b, sum, node.input(5), node.input(6), node.GetFloat("epsilon").value_or(0)), lengths, sum};
}

// `x` is [N, C, ...]. The scale and bias have an element for each channel, or else for each group.
Value* GroupNorm(Builder& b, Value* x, Value* scale, Value* bias, int64_t groups, double epsilon, bool per_channel) {
  Value* normalized = Normalize(b, b.Reshape(x, {0, groups, -1}), {-1}, epsilon, true).value;
  if (per_channel) normalized = b.Reshape(normalized, {0, b.SizeOf(x, 1), -1});
  scale = b.Unsqueeze(scale, {1});
  bias = b.Unsqueeze(bias, {1});
  return b.ReshapeLike(Affine(b, normalized, scale, bias, x), x);
}

Lowered LowerGroupNormalization(Node& node, Builder& b) {
  return Values{GroupNorm(b, node.input(0), node.input(1), node.input(2), node.GetInt("num_groups").value_or(1),
                          node.GetFloat("epsilon").value_or(0), node.op().signature->since_version >= 21)};
}

Lowered LowerGroupNorm(Node& node, Builder& b) {
  const bool channels_last = node.GetInt("channels_last") != 0;
  Value* x = channels_last ? b.Transpose(node.input(0), {0, 3, 1, 2}) : node.input(0);
  x = GroupNorm(b, x, node.input(1), node.input(2), node.GetInt("groups").value_or(1),
                node.GetFloat("epsilon").value_or(0), true);
  if (node.GetInt("activation") == 1) x = Swish(b, x, 1);
  return Values{channels_last ? b.Transpose(x, {0, 2, 3, 1}) : x};
}

// `batch` moves the first axis to just before the last; `matrix` then swaps the last two.
absl::StatusOr<Value*> TransposeOperand(Builder& b, Value* x, bool matrix, bool batch) {
  if (!matrix && !batch) return x;
  if (!x->rank()) return Unsupported("the rank of '", x->name, "' is unknown");
  if (*x->rank() < 2) return x;
  Ints perm = ConsecutiveAxes(*x->rank());
  if (batch) std::rotate(perm.begin(), perm.begin() + 1, perm.end() - 1);
  if (matrix) std::swap(perm[perm.size() - 2], perm.back());
  return b.Transpose(x, perm);
}

Lowered LowerFusedMatMul(Node& node, Builder& b) {
  const auto is_set = [&](std::string_view attribute) { return node.GetInt(attribute).value_or(0) != 0; };
  ABSL_ASSIGN_OR_RETURN(Value * left, TransposeOperand(b, node.input(0), is_set("transA"), is_set("transBatchA")));
  ABSL_ASSIGN_OR_RETURN(Value * right, TransposeOperand(b, node.input(1), is_set("transB"), is_set("transBatchB")));
  return Values{b.Scale(b.Op("MatMul", {left, right}), node.GetFloat("alpha").value_or(1))};
}

Attributes WithoutActivation(const Node& node) {
  Attributes attributes = node.attributes();
  std::erase_if(attributes, [](const Attribute& attribute) { return attribute.name.starts_with("activation"); });
  return attributes;
}

Lowered LowerFusedConv(Node& node, Builder& b) {
  Value* y = b.Add(b.Op("Conv", {node.input(0), node.input(1), node.input(2)}, WithoutActivation(node)), node.input(3));
  const std::string_view activation = node.GetString("activation");
  if (activation.empty()) return Values{y};
  Attributes attributes;
  if (const auto* parameters = node.Get<std::vector<float>>("activation_params")) {
    const auto names = activation == "Clip" ? std::array{"min", "max"} : std::array{"alpha", "beta"};
    const size_t count = activation == "HardSwish" ? 0 : std::min(parameters->size(), names.size());
    for (size_t i = 0; i < count; ++i) attributes.push_back({names[i], (*parameters)[i]});
  }
  return Values{b.Op(activation, {y}, attributes)};
}

Lowered LowerFusedGemm(Node& node, Builder& b) {
  Value* y = b.Op("Gemm", {node.input(0), node.input(1), node.input(2)}, WithoutActivation(node));
  constexpr std::string_view kPrefix = "activation_";
  Attributes attributes;
  for (const Attribute& attribute : node.attributes()) {
    if (attribute.name.starts_with(kPrefix)) {
      attributes.push_back({attribute.name.substr(kPrefix.size()), attribute.value});
    }
  }
  const std::string_view activation = node.GetString("activation");
  return Values{activation.empty() ? y : b.Op(activation, {y}, attributes)};
}

Lowered LowerNhwcConv(Node& node, Builder& b) {
  Value* x = b.Transpose(node.input(0), {0, 3, 1, 2});
  Value* weights = b.Transpose(node.input(1), {0, 3, 1, 2});
  return Values{b.Transpose(b.Op("Conv", {x, weights, node.input(2)}, node.attributes()), {0, 2, 3, 1})};
}

// For a contrib operator that the standard later took over as it was.
Lowered UseStandardNamesake(Node& node, Builder& b) {
  return Values{b.Op(node.op().type, InputsOf(node), node.attributes())};
}

constexpr auto kLowerings = std::to_array<NamedLowering>({
    {"Gelu", LowerGelu},
    {"GroupNormalization", LowerGroupNormalization},
    {"LayerNormalization", LowerNorm},
    {"RMSNormalization", LowerNorm},
    {"SimplifiedLayerNormalization", LowerNorm},
    {"Swish", LowerSwish},
    {"com.microsoft.BiasAdd", LowerBiasAdd},
    {"com.microsoft.BiasGelu", LowerGelu},
    {"com.microsoft.BiasSplitGelu", LowerBiasSplitGelu},
    {"com.microsoft.DequantizeLinear", UseStandardNamesake},
    {"com.microsoft.EmbedLayerNormalization", LowerEmbedLayerNorm},
    {"com.microsoft.FastGelu", LowerGelu},
    {"com.microsoft.FusedConv", LowerFusedConv},
    {"com.microsoft.FusedGemm", LowerFusedGemm},
    {"com.microsoft.FusedMatMul", LowerFusedMatMul},
    {"com.microsoft.GatherND", UseStandardNamesake},
    {"com.microsoft.Gelu", LowerGelu},
    {"com.microsoft.GemmFastGelu", LowerGemmFastGelu},
    {"com.microsoft.GroupNorm", LowerGroupNorm},
    {"com.microsoft.NhwcConv", LowerNhwcConv},
    {"com.microsoft.QuantizeLinear", UseStandardNamesake},
    {"com.microsoft.QuickGelu", LowerSwish},
    {"com.microsoft.SkipLayerNormalization", LowerSkipNorm},
    {"com.microsoft.SkipSimplifiedLayerNormalization", LowerSkipNorm},
    {"com.microsoft.TransposeMatMul", LowerFusedMatMul},
});

}  // namespace

std::span<const NamedLowering> FusedLowerings() { return kLowerings; }

Lowered MendSkipNorm(Node& node, Builder& b) {
  if (!node.Is("com.microsoft.SkipSimplifiedLayerNormalization") || !node.input(3)) return Values();
  return b.Copy(node, {b.Add(node.input(0), node.input(3)), node.input(1), node.input(2)});
}

}  // namespace ortopt
