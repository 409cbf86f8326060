// Rewrites of right graphs that ONNX Runtime's own optimizer or memory planner would get wrong.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "graph/model.h"
#include "passes/pass.h"

namespace ortopt {

// Other rules would trip over what this adds, so it comes after them.
void AvoidRuntimeFaults(Model& model, PassContext& context);

// The runtime fuses a DequantizeLinear into the MatMul that is its weight's only reader, and then rounds the
// activations to 8 bits. The first function lists the weights to which it would not do that. After the passes, the
// second keeps it so.
using ExactWeights = absl::flat_hash_set<TensorPtr>;
ExactWeights FindExactWeights(const Model& source);
void KeepProductsExact(const ExactWeights& weights, Model& model, PassContext& context);

// Whether this Sum of one operand is there to keep the runtime from fusing what precedes it into a MatMul.
bool HidesFromMatMul(const Node& sum, const Target& target);

}  // namespace ortopt
