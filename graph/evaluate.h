// Computes a node's outputs from constant inputs.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graph/graph.h"

namespace ortopt {

// `inputs` has a tensor for each of the node's inputs, null for an omitted one. Large results are lazy, so asking is
// cheap. Gives nothing if the node is not pure, is not implemented for these types, would cost too much, or would fail
// or be undefined at run time (an index out of range, an integer division by zero).
std::optional<std::vector<TensorPtr>> Evaluate(const Node& node, std::span<const TensorPtr> inputs);

// Whether Evaluate has a kernel for the node at all.
bool CanEvaluate(const Node& node);

}  // namespace ortopt
