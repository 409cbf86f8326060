// ONNX's own per-node inference, for operators without a rule and for sequences, optionals and maps.
#pragma once

#include <string>
#include <vector>

#include "graph/infer/inference.h"

namespace onnx {
class NodeProto;
class TypeProto;
}  // namespace onnx

namespace ortopt {

// A symbolic size is appended to `symbols`, and goes by its index there.
onnx::TypeProto ToProto(const Facts& facts, std::vector<Dim>& symbols);
// Returns whether the attribute is of a kind that can be handed over. A tensor goes without its elements.
bool AddAttribute(const Attribute& attribute, onnx::NodeProto& node);

// Never finds a defect: where ONNX objects, the outputs stay unknown.
void InferWithOnnx(Inference& ctx);

// A serialized container type, with nothing said about the shapes of its tensors.
std::string WithoutShapes(const std::string& container);

}  // namespace ortopt
