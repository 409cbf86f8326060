// What lies between the two products of an attention block: the scale, the mask, the Softmax and its guards.
#pragma once

#include <vector>

#include "absl/strings/str_format.h"
#include "graph/errors.h"
#include "passes/fuse/attention.h"

namespace ortopt {

bool IsFloatCast(const Node& node);
// Whether both hold the same matrices in the same order, so that only their batch axes differ.
bool HoldSameMatrices(const std::optional<Shape>& a, const std::optional<Shape>& b);

// The MatMul or Einsum of activations that a few steps lead to, or null. These tell a block that we cannot follow
// from a Softmax that has nothing to do with attention.
Node* ProductBefore(const Node& softmax);
Node* ProductAfter(const Node& softmax);

struct ScoreStart {
  const Node* product;  // Of queries and keys.
  Shape frame;          // The shape that its result is broadcast to before any Reshape.
  bool is_reshaped = false;
  std::vector<const Node*> casts;  // Those between the two products.
};

// Walks from `attention.softmax` to both products, and fills in all that it meets on the way.
absl::StatusOr<ScoreStart> WalkScores(Attention& attention);

}  // namespace ortopt
