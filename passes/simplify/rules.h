// The rule families of the simplify pass that need no header of their own.
#pragma once

#include <optional>
#include <vector>

#include "passes/rewriter.h"

namespace ortopt {

std::vector<Rule> ArithmeticRules();
std::vector<Rule> FoldAffineRules();
std::vector<Rule> GemmRules();
std::vector<Rule> ClampRules();
std::vector<Rule> ControlFlowRules();
std::vector<Rule> SequenceRules();
std::vector<Rule> IdleNodeRules();
std::vector<Rule> PaddingRules();
std::vector<Rule> EinsumRules();
std::vector<Rule> LookupRules();

// An Einsum of two operands as a MatMul with as many Transposes as that takes, or null. Operand `left` stays as it is;
// without one, the result does.
Value* AddEinsumAsMatMul(const Node& einsum, std::optional<int> left, Rewriter& rw);

// The number that every element of `value` is, whether it is a constant or is filled or broadcast at run time.
std::optional<double> UniformNumber(const Value* value);

// Whether the operator that produces `value` gives no negative number.
bool IsNonNegative(const Value* value);

}  // namespace ortopt
