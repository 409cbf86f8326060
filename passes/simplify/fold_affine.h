// Folds constant scales and shifts into the weights of Conv, ConvTranspose, Gemm, MatMul and BatchNormalization, and
// gathers a matrix product with its bias and transposes into one Gemm.
#pragma once

#include <vector>

#include "passes/rewriter.h"

namespace ortopt {

std::vector<Rule> FoldAffineRules();

}  // namespace ortopt
