// Stores each constant once, and computes each expression once.
#pragma once

#include <string_view>
#include <vector>

#include "passes/rewriter.h"

namespace ortopt {

inline constexpr std::string_view kEqualConstants = "equal-constants";

// Turns Constant nodes, and the initializers of subgraphs, into initializers of the main graph. Returns how many.
int LiftConstants(Model& model);

// Makes the readers of equal initializers of the main graph read the first. Returns how many that leaves unused.
int ShareConstants(Model& model);

// These rules remember what they have seen, so each call gives rules for one run on one model.
std::vector<Rule> SharingRules();
std::vector<Rule> TiedWeightRules();

}  // namespace ortopt
