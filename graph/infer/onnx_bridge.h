// ONNX's own per-node inference, for operators without a rule and for sequences, optionals and maps.
#pragma once

#include <string>

#include "graph/infer/inference.h"

namespace ortopt {

// Never finds a defect: where ONNX objects, the outputs stay unknown.
void InferWithOnnx(Inference& ctx);

// A serialized container type, with nothing said about the shapes of its tensors.
std::string WithoutShapes(const std::string& container);

}  // namespace ortopt
