#include "graph/opaque.h"

#include "onnx/onnx_pb.h"

namespace ortopt {
namespace {

// Protobuf's own limit on nesting bounds the recursion.
void Collect(const onnx::TypeProto& type, TypeParts& parts) {
  if (type.has_tensor_type()) parts.dtypes.push_back(static_cast<DType>(type.tensor_type().elem_type()));
  if (type.has_sequence_type()) Collect(type.sequence_type().elem_type(), parts);
  if (type.has_sparse_tensor_type()) {
    parts.has_sparse_tensor = true;
    parts.dtypes.push_back(static_cast<DType>(type.sparse_tensor_type().elem_type()));
  }
  if (type.has_optional_type()) {
    parts.has_optional = true;
    Collect(type.optional_type().elem_type(), parts);
  }
  if (type.has_map_type()) {
    parts.dtypes.push_back(static_cast<DType>(type.map_type().key_type()));
    Collect(type.map_type().value_type(), parts);
  }
}

void Collect(std::string_view serialized, TypeParts& parts) {
  onnx::TypeProto type;
  if (type.ParseFromString(serialized)) Collect(type, parts);
}

}  // namespace

TypeParts PartsOfType(std::string_view type) {
  TypeParts parts;
  Collect(type, parts);
  return parts;
}

TypeParts PartsOfAttribute(const OpaqueAttribute& attribute) {
  TypeParts parts;
  for (const std::string& type : attribute.types) Collect(type, parts);
  for (const auto& sparse : attribute.sparse_tensors) {
    parts.has_sparse_tensor = true;
    parts.dtypes.push_back(sparse->values->dtype());
  }
  return parts;
}

}  // namespace ortopt
