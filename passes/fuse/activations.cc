// The GELU family and SiLU.
#include <cmath>
#include <numbers>

#include "passes/formula.h"
#include "passes/fuse/rules.h"
#include "passes/match.h"

namespace ortopt {
namespace {

// One of the two forms of gelu(x) = x/2 * (1 + gate(linear * x + cubic * x^3)).
struct GeluForm {
  double linear;
  double cubic;
  std::string approximate;  // The standard operator's name for it.
  std::string_view contrib_op;
};

// The value x for which `anchor` reads a polynomial in x alone, and x * anchor is computed further on.
struct Gated {
  Value* x;
  Formula argument;
  Multiple result;
};

std::optional<Gated> FindGated(Node& anchor, double offset, double weight) {
  Value* gate = anchor.output();
  for (Value* x : ArithmeticOperands(*anchor.input(0))) {
    if (x->has_one_use()) continue;
    const Formula wanted = Formula(x) * (offset + Formula(gate) * weight);
    if (const std::optional<Multiple> result = FindMultiple(*gate, wanted, {{x, gate}})) {
      return Gated{x, Formula::Expand(*anchor.input(0), {{x}}), *result};
    }
  }
  return std::nullopt;
}

Outcome FuseGelu(Node& root, const GeluForm& form, Rewriter& rw) {
  const std::optional<Gated> gated = FindGated(root, 0.5, 0.5);
  if (!gated) return Outcome::kNoMatch;
  Value* x = gated->x;
  Formula wanted = Formula(x) * form.linear;
  if (form.cubic != 0) wanted = wanted + Formula(x, 3) * form.cubic;
  if (!gated->argument.IsNear(wanted, x->dtype())) {
    return rw.Decline("it reads %.8g x + %.8g x^3 or more, and GELU has %.8g x + %.8g x^3",
                      gated->argument.CoefficientOf(Formula(x)), gated->argument.CoefficientOf(Formula(x, 3)),
                      form.linear, form.cubic);
  }
  if (gated->argument.RaisesRankOf(*x)) return rw.Decline("a constant could raise the rank of '%s'", x->name);

  rw.InsertBefore(*gated->result.value->producer());
  if (rw.CanEmit("Gelu", x->dtype())) {
    return ReplaceMultiple(gated->result, rw.Add("Gelu", {x}, {{"approximate", form.approximate}}), rw);
  }
  return ReplaceMultiple(gated->result, rw.Add(form.contrib_op, {x}), rw);
}

Outcome FuseErfGelu(Node& root, Rewriter& rw) {
  return FuseGelu(root, {1 / std::numbers::sqrt2, 0, "none", "com.microsoft.Gelu"}, rw);
}

Outcome FuseTanhGelu(Node& root, Rewriter& rw) {
  const double linear = std::sqrt(2 / std::numbers::pi);
  return FuseGelu(root, {linear, linear * 0.044715, "tanh", "com.microsoft.FastGelu"}, rw);
}

// x * sigmoid(alpha * x), which is SiLU for alpha = 1.
Outcome FuseSigmoidGate(Node& root, Rewriter& rw) {
  const std::optional<Gated> gated = FindGated(root, 0, 1);
  if (!gated) return Outcome::kNoMatch;
  Value* x = gated->x;
  const double alpha = gated->argument.CoefficientOf(Formula(x));
  if (alpha == 0 || gated->argument.terms().size() != 1) return Outcome::kNoMatch;
  if (gated->argument.RaisesRankOf(*x)) return rw.Decline("a constant could raise the rank of '%s'", x->name);

  rw.InsertBefore(*gated->result.value->producer());
  Value* fused = rw.Add("com.microsoft.QuickGelu", {x}, {{"alpha", static_cast<float>(alpha)}});
  return ReplaceMultiple(gated->result, fused, rw);
}

// gelu(x + bias), with one bias for each column.
Outcome FuseBiasGelu(Node& root, Rewriter& rw) {
  const std::optional<Biased> biased = AsBiased(root.input(0));
  if (!biased || root.input(1) || !rw.target().allows_contrib()) return Outcome::kNoMatch;
  const bool tanh = root.Is("com.microsoft.FastGelu") || root.GetString("approximate") == "tanh";
  Value* fused = rw.Add(tanh ? "com.microsoft.FastGelu" : "com.microsoft.BiasGelu", {biased->x, biased->bias});
  return rw.Replace(root.output(), fused);
}

}  // namespace

std::vector<Rule> ActivationRules() {
  return {{"gelu", {"Erf"}, FuseErfGelu}, {"gelu", {"Tanh"}, FuseTanhGelu}, {"silu", {"Sigmoid"}, FuseSigmoidGate}};
}

std::vector<Rule> BiasActivationRules() {
  return {{"bias-gelu", {"Gelu", "com.microsoft.Gelu", "com.microsoft.FastGelu"}, FuseBiasGelu}};
}

}  // namespace ortopt
