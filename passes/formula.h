// Elementwise arithmetic as a polynomial, so that a rule is written once for every order and grouping.
//
// 0.5 * x * (1 + e), x * (0.5 + e / 2) and x / 2 + x * e / 2 all expand to 0.5 x + 0.5 x e.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "passes/rewriter.h"

namespace ortopt {

struct Monomial {
  double coefficient = 1;
  absl::InlinedVector<std::pair<Value*, int>, 3> powers;  // In order of id. No exponent is 0.
};

class Formula {
 public:
  Formula(double constant = 0);
  explicit Formula(Value* variable, int exponent = 1);

  // `value` in terms of `variables`. An operand that does not depend on them is a number if it is a constant of one
  // element, and otherwise one more variable.
  static Formula Expand(Value& value, std::span<Value* const> variables);

  std::span<const Monomial> terms() const { return terms_; }
  // The coefficient of the term with the powers of `term`, which has only one; 0 if there is none.
  double CoefficientOf(const Formula& term) const;
  // Whether the terms are the same, with coefficients equal to the rounding of `dtype`.
  bool IsNear(const Formula& wanted, DType dtype) const;
  // Whether a constant that became a number has a higher rank than `value` may have.
  bool RaisesRankOf(const Value& value) const { return constant_rank_ > value.rank().value_or(0); }

  friend Formula operator+(Formula a, const Formula& b);
  friend Formula operator*(const Formula& a, const Formula& b);
  friend Formula operator-(Formula a, const Formula& b) { return std::move(a) + b * -1; }

 private:
  friend class Expander;

  void Add(const Monomial& term);

  absl::InlinedVector<Monomial, 2> terms_;
  int constant_rank_ = 0;
};

// `value`, and the values from which a few steps of arithmetic compute it, nearest first. No constants.
std::vector<Value*> ArithmeticOperands(Value& value);

// A value that equals scale * factor * (some formula) + addend.
struct Multiple {
  Value* value = nullptr;
  double scale = 1;
  Value* factor = nullptr;  // Null for 1.
  Value* addend = nullptr;  // Null for 0.
};

// Looks a few steps of arithmetic past `anchor` for a value that computes `wanted`, or else a multiple of it.
// `variables` are those of `wanted`; the first gives the type and rank.
std::optional<Multiple> FindMultiple(Value& anchor, const Formula& wanted, std::span<Value* const> variables);

// Replaces the multiple, given a value that computes the formula. Build that after rw.InsertBefore(multiple's node).
Outcome ReplaceMultiple(const Multiple& multiple, Value* formula, Rewriter& rw);

}  // namespace ortopt
