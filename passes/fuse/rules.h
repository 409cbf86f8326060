// The rules of the `fuse` pass, by family.
#pragma once

#include <vector>

#include "passes/rewriter.h"

namespace ortopt {

// These recognise what a group of nodes computes.
std::vector<Rule> ActivationRules();
std::vector<Rule> NormRules();
std::vector<Rule> RotaryRules();
// Brings the two products to the form that AttentionRules expects.
std::vector<Rule> AttentionSpellingRules();
// `for_generation` allows GroupQueryAttention, which accepts fewer inputs than the nodes that it replaces.
std::vector<Rule> AttentionRules(bool for_generation);

// These join a fused operator with its neighbours, which would hide them from the rules above.
std::vector<Rule> BiasActivationRules();
std::vector<Rule> ResidualNormRules();
std::vector<Rule> GroupedProductRules();
std::vector<Rule> ProjectionRules();

}  // namespace ortopt
