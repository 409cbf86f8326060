// How large the inputs to each row of a weight are, guessed without running any data.
#pragma once

#include <vector>

#include "passes/precision/weighted_nodes.h"

namespace ortopt {

// For each row, a number in (0, 1] in proportion to the mean square of the input channel that it multiplies. After a
// norm that is about scale^2 + shift^2, and a few channels often outweigh all the others. Empty if no norm is found.
std::vector<float> RowImportance(const Weight& weight);

}  // namespace ortopt
