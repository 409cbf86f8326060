// Rewrites of right graphs that ONNX Runtime's own optimizer or memory planner would get wrong.
#pragma once

#include "absl/container/flat_hash_map.h"
#include "graph/model.h"
#include "passes/pass.h"

namespace ortopt {

// Other rules would trip over what this adds, so it comes after them.
void AvoidRuntimeFaults(Model& model, PassContext& context);

// The runtime fuses a DequantizeLinear into the MatMul that is its weight's only reader. That is faster, but rounds the
// activations to 8 bits. The first function says for each weight whether it would. The second, after the passes, keeps
// it so.
using WeightFusions = absl::flat_hash_map<TensorPtr, bool>;
WeightFusions FindWeightFusions(const Model& source);
void KeepWeightFusions(const WeightFusions& source, Model& model, PassContext& context);

// Whether this Sum of one operand is there to keep the runtime from fusing what precedes it into a MatMul.
bool HidesFromMatMul(const Node& sum, const Target& target);

}  // namespace ortopt
