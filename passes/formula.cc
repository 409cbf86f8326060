#include "passes/formula.h"

#include <algorithm>
#include <cmath>

#include "passes/match.h"

namespace ortopt {
namespace {

// The largest formula that a rule looks for, the tanh form of GELU, is well within these.
constexpr int kMaxDepth = 8;
constexpr int kMaxSteps = 96;
constexpr size_t kMaxTerms = 16;
constexpr size_t kMaxNeighbours = 12;
constexpr int kMaxExponent = 4;
// A coefficient may be the product of a few rounded constants.
constexpr int kRoundings = 2;

bool IsArithmetic(const Node* node) {
  if (!node) return false;
  if (node->Is("Cast")) return node->input(0)->dtype() == node->output()->dtype();
  if (node->Is("Sum")) return node->inputs().size() <= 4;
  return node->Is("Mul") || node->Is("Add") || node->Is("Div") || node->Is("Sub") || node->Is("Pow") ||
         node->Is("Neg") || node->Is("Reciprocal") || node->Is("Sqrt") || node->Is("Identity");
}

Monomial Times(Monomial a, const Monomial& b) {
  a.coefficient *= b.coefficient;
  for (const auto& [variable, exponent] : b.powers) {
    const auto place = std::ranges::find_if(a.powers, [&](auto power) { return power.first->id() >= variable->id(); });
    if (place == a.powers.end() || place->first != variable) {
      a.powers.insert(place, {variable, exponent});
    } else if ((place->second += exponent) == 0) {
      a.powers.erase(place);
    }
  }
  return a;
}

Monomial Inverse(Monomial term) {
  term.coefficient = 1 / term.coefficient;
  for (auto& power : term.powers) power.second = -power.second;
  return term;
}

Formula AsFormula(const Monomial& term) {
  Formula formula = term.coefficient;
  for (const auto& [variable, exponent] : term.powers) formula = formula * Formula(variable, exponent);
  return formula;
}

std::optional<double> AsNumber(const Formula& formula) {
  if (formula.terms().empty()) return 0;
  const bool number = formula.terms().size() == 1 && formula.terms()[0].powers.empty();
  return number ? std::optional(formula.terms()[0].coefficient) : std::nullopt;
}

bool Mentions(const Monomial& term, std::span<Value* const> variables) {
  return std::ranges::any_of(term.powers, [&](auto power) { return std::ranges::count(variables, power.first) > 0; });
}

std::optional<Formula> Power(const Formula& base, std::optional<double> exponent) {
  if (!exponent) return std::nullopt;
  if (const std::optional<double> number = AsNumber(base)) return std::pow(*number, *exponent);
  if (*exponent != std::round(*exponent) || std::abs(*exponent) > kMaxExponent) return std::nullopt;
  if (*exponent < 0 && base.terms().size() != 1) return std::nullopt;
  const Formula step = *exponent < 0 ? AsFormula(Inverse(base.terms()[0])) : base;
  Formula result = 1;
  for (int i = 0; i < std::abs(*exponent) && result.terms().size() <= kMaxTerms; ++i) result = result * step;
  return result;
}

std::optional<Formula> Apply(const Node& node, std::span<const Formula> operands) {
  if (node.Is("Mul")) return operands[0] * operands[1];
  if (node.Is("Sub")) return operands[0] - operands[1];
  if (node.Is("Neg")) return operands[0] * -1;
  if (node.Is("Pow")) return Power(operands[0], AsNumber(operands[1]));
  if (node.Is("Sqrt")) return Power(operands[0], 0.5);
  if (node.Is("Reciprocal")) return Power(operands[0], -1);
  if (node.Is("Div")) {
    const std::optional<Formula> inverse = Power(operands[1], -1);
    return inverse ? std::optional(operands[0] * *inverse) : std::nullopt;
  }
  Formula sum;
  for (const Formula& operand : operands) sum = sum + operand;
  return sum;
}

// z / z and z^0 are not 1: they have the shape of z, and its NaNs.
bool KeepsVariables(const Formula& result, const Formula& operand) {
  for (const Monomial& term : operand.terms()) {
    for (const auto& power : term.powers) {
      const auto has_variable = [&](const Monomial& other) { return Mentions(other, {&power.first, 1}); };
      if (std::ranges::none_of(result.terms(), has_variable)) return false;
    }
  }
  return true;
}

// Reads `formula` as scale * factor * wanted + addend, if `term` is the one that corresponds to wanted's first.
std::optional<Multiple> AsMultiple(const Formula& formula, const Monomial& term, const Formula& wanted,
                                   std::span<Value* const> variables) {
  const Monomial ratio = Times(term, Inverse(wanted.terms()[0]));
  if (Mentions(ratio, variables) || ratio.powers.size() > 1) return std::nullopt;
  if (!ratio.powers.empty() && ratio.powers[0].second != 1) return std::nullopt;
  const DType dtype = variables[0]->dtype();
  Multiple multiple{.scale = IsNear(ratio.coefficient, 1, dtype, kRoundings) ? 1 : ratio.coefficient,
                    .factor = ratio.powers.empty() ? nullptr : ratio.powers[0].first};
  Formula expected = wanted * AsFormula(ratio);
  for (const Monomial& other : formula.terms()) {
    if (Mentions(other, variables) || other.powers.size() != 1 || multiple.addend) continue;
    multiple.addend = other.powers[0].first;
    expected = expected + Formula(multiple.addend);
  }
  return formula.IsNear(expected, dtype) ? std::optional(multiple) : std::nullopt;
}

// The values that a few steps of arithmetic compute from `value`, in its graph, nearest first.
std::vector<Value*> ArithmeticResults(Value& value) {
  std::vector<Value*> found = {&value};
  for (size_t i = 0; i < found.size(); ++i) {
    for (const Use& use : found[i]->uses().first(std::min(found[i]->uses().size(), kMaxNeighbours))) {
      if (found.size() == kMaxNeighbours || !IsArithmetic(use.node) || &use.node->graph() != &value.graph()) continue;
      if (std::ranges::count(found, use.node->output()) == 0) found.push_back(use.node->output());
    }
  }
  return found;
}

}  // namespace

class Expander {
 public:
  explicit Expander(std::span<Value* const> variables) : variables_(variables) {}

  Formula Expand(Value& value, int depth) {
    if (std::ranges::count(variables_, &value) > 0) return Formula(&value);
    if (const std::optional<double> number = SingleNumber(&value); number && std::isfinite(*number)) {
      Formula formula = *number;
      formula.constant_rank_ = value.constant()->rank();
      return formula;
    }
    const Node* node = value.producer();
    if (depth == kMaxDepth || !IsFloat(value.dtype()) || !IsArithmetic(node) || ++steps_ > kMaxSteps) {
      return Formula(&value);
    }
    absl::InlinedVector<Formula, 2> operands;
    for (Value* input : node->inputs()) operands.push_back(Expand(*input, depth + 1));
    std::optional<Formula> result = Apply(*node, operands);
    if (!result || !IsWorthKeeping(*result)) return Formula(&value);
    for (const Formula& operand : operands) {
      if (!KeepsVariables(*result, operand)) return Formula(&value);
      result->constant_rank_ = std::max(result->constant_rank_, operand.constant_rank_);
    }
    return *std::move(result);
  }

 private:
  bool IsWorthKeeping(const Formula& formula) const {
    const auto finite = [](const Monomial& term) { return std::isfinite(term.coefficient); };
    if (formula.terms().size() > kMaxTerms || !std::ranges::all_of(formula.terms(), finite)) return false;
    return AsNumber(formula) ||
           std::ranges::any_of(formula.terms(), [&](const Monomial& term) { return Mentions(term, variables_); });
  }

  std::span<Value* const> variables_;
  int steps_ = 0;
};

Formula::Formula(double constant) {
  if (constant != 0) terms_.push_back({.coefficient = constant});
}

Formula::Formula(Value* variable, int exponent) : terms_({{.powers = {{variable, exponent}}}}) {}

Formula Formula::Expand(Value& value, std::span<Value* const> variables) {
  return Expander(variables).Expand(value, 0);
}

// A term that cancels stays, with a coefficient of 0: y - y has the shape of y, and its NaNs.
void Formula::Add(const Monomial& term) {
  const auto like = std::ranges::find(terms_, term.powers, &Monomial::powers);
  if (like == terms_.end()) {
    terms_.push_back(term);
  } else {
    like->coefficient += term.coefficient;
  }
}

double Formula::CoefficientOf(const Formula& term) const {
  const auto like = std::ranges::find(terms_, term.terms_[0].powers, &Monomial::powers);
  return like == terms_.end() ? 0 : like->coefficient;
}

bool Formula::IsNear(const Formula& wanted, DType dtype) const {
  return terms_.size() == wanted.terms_.size() && std::ranges::all_of(wanted.terms_, [&](const Monomial& term) {
           const auto like = std::ranges::find(terms_, term.powers, &Monomial::powers);
           return like != terms_.end() && ortopt::IsNear(like->coefficient, term.coefficient, dtype, kRoundings);
         });
}

Formula operator+(Formula a, const Formula& b) {
  for (const Monomial& term : b.terms_) a.Add(term);
  return a;
}

Formula operator*(const Formula& a, const Formula& b) {
  const Monomial zero{.coefficient = 0};
  const auto terms_of = [&](const Formula& formula) {
    return formula.terms_.empty() ? std::span(&zero, 1) : formula.terms();
  };
  Formula product;
  for (const Monomial& left : terms_of(a)) {
    for (const Monomial& right : terms_of(b)) {
      const Monomial term = Times(left, right);
      if (term.coefficient != 0 || !term.powers.empty()) product.Add(term);
    }
  }
  return product;
}

std::vector<Value*> ArithmeticOperands(Value& value) {
  std::vector<Value*> found = {&value};
  for (size_t i = 0; i < found.size(); ++i) {
    if (!IsArithmetic(found[i]->producer())) continue;
    for (Value* input : found[i]->producer()->inputs()) {
      if (found.size() < kMaxNeighbours && !input->constant() && std::ranges::count(found, input) == 0) {
        found.push_back(input);
      }
    }
  }
  return found;
}

std::optional<Multiple> FindMultiple(Value& anchor, const Formula& wanted, std::span<Value* const> variables) {
  std::optional<Multiple> nearest;
  for (Value* candidate : ArithmeticResults(anchor)) {
    const Formula formula = Formula::Expand(*candidate, variables);
    if (formula.RaisesRankOf(*variables[0])) continue;
    if (formula.IsNear(wanted, variables[0]->dtype())) return Multiple{.value = candidate};
    for (size_t i = 0; !nearest && i < formula.terms().size(); ++i) {
      nearest = AsMultiple(formula, formula.terms()[i], wanted, variables);
      if (nearest) nearest->value = candidate;
    }
  }
  return nearest;
}

Outcome ReplaceMultiple(const Multiple& multiple, Value* formula, Rewriter& rw) {
  if (multiple.factor) formula = rw.Add("Mul", {formula, multiple.factor});
  if (multiple.scale != 1) formula = rw.Add("Mul", {formula, rw.Scalar(multiple.value->dtype(), multiple.scale)});
  if (multiple.addend) formula = rw.Add("Add", {formula, multiple.addend});
  return rw.Replace(multiple.value, formula, SameShape::kByConstruction);
}

}  // namespace ortopt
