// Chains of clamps, and the hard activations, Softmax and LogSoftmax where they are spelled out in parts.
#include <algorithm>
#include <cmath>
#include <limits>

#include "passes/emit.h"
#include "passes/match.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A Clip without a bound still clips infinity, to the type's largest finite number.
double DefaultClipBound(DType dtype) { return IsFloat(dtype) ? -Lowest(dtype) : kInfinity; }

// min(max(x, low), high)
struct Clamp {
  Value* x = nullptr;
  double low = -kInfinity;
  double high = kInfinity;

  bool HasBoundsOf(const Clamp& other) const { return low == other.low && high == other.high; }
};

std::optional<Clamp> ReadClamp(const Node& node) {
  if (node.Is("Relu")) return Clamp{node.input(0), 0};
  if (node.Is("Clip")) {
    const double limit = DefaultClipBound(node.input(0)->dtype());
    const std::optional<double> low = node.Has("min") ? node.GetFloat("min") : -limit;
    const std::optional<double> high = node.Has("max") ? node.GetFloat("max") : limit;
    return low && high ? std::optional(Clamp{node.input(0), *low, *high}) : std::nullopt;
  }
  if (!(node.Is("Min") || node.Is("Max")) || node.inputs().size() != 2) return std::nullopt;
  for (const int slot : {1, 0}) {
    Value* x = node.input(1 - slot);
    const std::optional<double> bound = ScalarBeside(node.input(slot), x);
    if (bound) return node.Is("Max") ? Clamp{x, *bound} : Clamp{x, -kInfinity, *bound};
  }
  return std::nullopt;
}

// Only where the bounds are in order, and a double holds them exactly.
std::optional<Clamp> MatchClamp(const Node* node) {
  const std::optional<Clamp> clamp = node ? ReadClamp(*node) : std::nullopt;
  if (!clamp || !(clamp->low <= clamp->high)) return std::nullopt;
  const DType dtype = clamp->x->dtype();
  const auto is_exact = [&](double bound) { return IsFloat(dtype) || std::isinf(bound) || std::abs(bound) < 0x1p53; };
  return (IsFloat(dtype) || IsInteger(dtype)) && is_exact(clamp->low) && is_exact(clamp->high) ? clamp : std::nullopt;
}

Value* AddClamp(const Clamp& clamp, Rewriter& rw) {
  const DType dtype = clamp.x->dtype();
  if (clamp.high == kInfinity) return rw.Add("Max", {clamp.x, rw.Scalar(dtype, clamp.low)});
  if (clamp.low == -kInfinity) return rw.Add("Min", {clamp.x, rw.Scalar(dtype, clamp.high)});
  if (const Signature* clip = rw.model().FindOp("Clip").signature; clip->FindAttribute("min")) {
    if (dtype == DType::kDouble) return nullptr;  // The attributes are floats.
    return rw.Add("Clip", {clamp.x}, {{"min", static_cast<float>(clamp.low)}, {"max", static_cast<float>(clamp.high)}});
  }
  const double limit = DefaultClipBound(dtype);
  return rw.Add("Clip", {clamp.x, clamp.low == -limit ? nullptr : rw.Scalar(dtype, clamp.low),
                         clamp.high == limit ? nullptr : rw.Scalar(dtype, clamp.high)});
}

// A clamp of a clamp is one clamp, whose bounds are the inner ones, clamped.
Outcome MergeClamps(Node& node, Rewriter& rw) {
  const std::optional<Clamp> outer = MatchClamp(&node);
  const std::optional<Clamp> inner = outer ? MatchClamp(outer->x->producer()) : std::nullopt;
  if (!inner) return Outcome::kNoMatch;
  const Clamp both{inner->x, std::clamp(inner->low, outer->low, outer->high),
                   std::clamp(inner->high, outer->low, outer->high)};
  if (both.HasBoundsOf(*inner)) return rw.Replace(node.output(), outer->x, SameShape::kByConstruction);
  if (!SoleReader(outer->x)) return Outcome::kNoMatch;
  if (!both.HasBoundsOf(*outer)) return rw.Replace(node.output(), AddClamp(both, rw), SameShape::kByConstruction);
  std::vector<Value*> inputs = InputsOf(node);
  *std::ranges::find(inputs, outer->x) = inner->x;
  return rw.ReplaceNode(node, rw.AddCopy(node, inputs), SameShape::kByConstruction);
}

struct WithScalar {
  Value* x;
  double scalar;
};

std::optional<WithScalar> SplitScalar(const Node& node) {
  for (int slot = 1; slot >= (node.Is("Div") ? 1 : 0); --slot) {
    const std::optional<double> scalar = ScalarBeside(node.input(slot), node.input(1 - slot));
    if (scalar) return WithScalar{node.input(1 - slot), *scalar};
  }
  return std::nullopt;
}

// Builds factor * value as a HardSigmoid, if value is Clip(x + shift, 0, 1 / factor); otherwise gives null.
Value* AddHardSigmoid(const Value* value, double factor, Rewriter& rw) {
  const std::optional<Clamp> clamp = MatchClamp(SolelyProducedBy(value, "Clip"));
  if (!clamp || clamp->low != 0 || !IsNear(factor * clamp->high, 1, value->dtype())) return nullptr;
  const Node* add = SolelyProducedBy(clamp->x, "Add");
  const std::optional<WithScalar> sum = add ? SplitScalar(*add) : std::nullopt;
  if (!sum) return nullptr;
  const auto alpha = static_cast<float>(1 / clamp->high);
  const auto beta = static_cast<float>(sum->scalar / clamp->high);
  return std::isnormal(alpha) && std::isfinite(beta)
             ? rw.Add("HardSigmoid", {sum->x}, {{"alpha", alpha}, {"beta", beta}})
             : nullptr;
}

// Clip(x + 3, 0, 6) / 6 = HardSigmoid(x), also where a factor y comes before the division.
Outcome JoinHardSigmoid(Node& node, Rewriter& rw) {
  const DType dtype = node.output()->dtype();
  if (dtype != DType::kFloat && dtype != DType::kFloat16) return Outcome::kNoMatch;  // The attributes are floats.
  const std::optional<WithScalar> scaled = SplitScalar(node);
  if (!scaled) return Outcome::kNoMatch;
  const double factor = node.Is("Div") ? 1 / scaled->scalar : scaled->scalar;
  if (Value* gate = AddHardSigmoid(scaled->x, factor, rw)) {
    return rw.Replace(node.output(), gate, SameShape::kByConstruction);
  }
  const Node* product = SolelyProducedBy(scaled->x, "Mul");
  for (int slot = 0; product && slot < 2; ++slot) {
    Value* gate = AddHardSigmoid(product->input(slot), factor, rw);
    if (!gate) continue;
    return rw.Replace(node.output(), rw.Add("Mul", {product->input(1 - slot), gate}), SameShape::kByConstruction);
  }
  return Outcome::kNoMatch;
}

// x * HardSigmoid(x), with alpha 1/6 and beta 1/2.
Outcome JoinHardSwish(Node& node, Rewriter& rw) {
  for (const int slot : {0, 1}) {
    const Node* gate = SolelyProducedBy(node.input(slot), "HardSigmoid");
    Value* x = node.input(1 - slot);
    if (!gate || gate->input(0) != x || !rw.CanEmit("HardSwish", x->dtype())) continue;
    if (!IsNear(*gate->GetFloat("alpha"), 1.0 / 6, DType::kFloat) || gate->GetFloat("beta") != 0.5) continue;
    return rw.Replace(node.output(), rw.Add("HardSwish", {x}), SameShape::kByConstruction);
  }
  return Outcome::kNoMatch;
}

// The one axis along which `value` reduces `x` by `op`, keeping it.
std::optional<int> ReducedAxis(const Value* value, std::string_view op, const Value* x) {
  const Node* reduce = ProducedBy(value, op);
  const std::optional<Ints> axes = reduce ? reduce->GetInts("axes") : std::nullopt;
  if (!axes || axes->size() != 1 || reduce->input(0) != x || reduce->GetInt("keepdims") != 1) return std::nullopt;
  return NormalizeAxis(axes->front(), x->rank().value_or(0));
}

// e / sum(e), where e = exp(x - max(x)). Without the maximum, the source overflows where Softmax does not.
Outcome JoinSoftmax(Node& node, Rewriter& rw) {
  const Node* exp = ProducedBy(node.input(0), "Exp");
  const Node* sub = exp && exp->output()->uses().size() == 2 ? ProducedBy(exp->input(0), "Sub") : nullptr;
  if (!sub || !SoleReader(node.input(1))) return Outcome::kNoMatch;
  Value* x = sub->input(0);
  const std::optional<int> axis = ReducedAxis(node.input(1), "ReduceSum", exp->output());
  if (!axis || axis != ReducedAxis(sub->input(1), "ReduceMax", x)) return Outcome::kNoMatch;
  // Before opset 13, Softmax runs over all axes from its own on.
  if (rw.model().opset() < 13 && *axis != *x->rank() - 1) return Outcome::kNoMatch;
  return rw.Replace(node.output(), rw.Add("Softmax", {x}, {{"axis", int64_t{*axis}}}), SameShape::kByConstruction);
}

// The two operators read their axis alike at every opset.
Outcome JoinLogSoftmax(Node& node, Rewriter& rw) {
  const Node* softmax = SolelyProducedBy(node.input(0), "Softmax");
  if (!softmax) return Outcome::kNoMatch;
  return rw.Replace(node.output(), rw.Add("LogSoftmax", {softmax->input(0)}, softmax->attributes()),
                    SameShape::kByConstruction);
}

}  // namespace

std::vector<Rule> ClampRules() {
  return {
      {"clamp-chain", {"Relu", "Clip", "Min", "Max"}, MergeClamps},
      {"hard-sigmoid", {"Mul", "Div"}, JoinHardSigmoid},
      {"hard-swish", {"Mul"}, JoinHardSwish},
      {"softmax", {"Div"}, JoinSoftmax},
      {"log-softmax", {"Log"}, JoinLogSoftmax},
  };
}

}  // namespace ortopt
