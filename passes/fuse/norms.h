// One view of the operators for layer and RMS normalization.
#pragma once

#include <optional>

#include "passes/rewriter.h"

namespace ortopt {

// y = (x - mean) / sqrt(variance + epsilon) * scale + bias, over the axes from `axis` on.
struct Norm {
  Value* x = nullptr;
  bool centered = true;  // If not, the mean is taken to be 0, and there is no bias: an RMS norm.
  int axis = 0;
  float epsilon = 0;
  Value* scale = nullptr;
  Value* bias = nullptr;

  // The axes that are normalized, whose sizes are constant.
  Ints dims() const;
};

// What a node computes, if it is a norm with one output, whose scale and bias have x's type and the normalized shape.
std::optional<Norm> AsNorm(const Node* node);

// Whether the node is any fused operator that holds a layer or RMS norm.
bool IsNormOperator(const Node& node);

}  // namespace ortopt
