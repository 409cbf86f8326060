// Rewrites of right graphs that ONNX Runtime's own optimizer or memory planner would get wrong.
#pragma once

#include "graph/model.h"
#include "passes/pass.h"

namespace ortopt {

// Other rules would trip over what this adds, so it comes after them.
void AvoidRuntimeFaults(Model& model, PassContext& context);

// Whether this Sum of one operand is there to keep the runtime from fusing a Transpose into a MatMul.
bool HidesTranspose(const Node& sum, const Target& target);

}  // namespace ortopt
