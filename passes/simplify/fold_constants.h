// Replaces nodes whose inputs are all constant by their results, where that leaves the model about as small.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "passes/rewriter.h"

namespace ortopt {

// Growth is the size of the results less that of the constants that nothing reads any more.
struct FoldLimits {
  // For one node. By default 0.5% of the weights, within 16 KiB and 1 MiB.
  std::optional<int64_t> max_growth_bytes;
  // For all together. By default 2% of the weights, and at least four times the limit above.
  std::optional<int64_t> max_total_growth_bytes;
};

// The rules keep count of the growth, so each call gives rules for one run on one model.
std::vector<Rule> FoldConstantRules(FoldLimits limits = {});

}  // namespace ortopt
