// The parts of a model that passes carry along without computing on them: sparse tensors and container types.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "graph/dtype.h"
#include "graph/tensor.h"

namespace ortopt {

struct SparseTensor {
  TensorPtr values;
  TensorPtr indices;  // Null if the model has none.
  Ints dims;
  std::string other_fields;  // As in Annotations.
};

// An attribute that holds sparse tensors or types, one or a list.
struct OpaqueAttribute {
  bool is_list = false;
  bool holds_types = false;
  std::vector<std::shared_ptr<const SparseTensor>> sparse_tensors;
  std::vector<std::string> types;  // Serialized TypeProtos.
};

// What a type is built from, at any depth.
struct TypeParts {
  std::vector<DType> dtypes;
  bool has_optional = false;
  bool has_sparse_tensor = false;
};

// `type` is a serialized TypeProto, as in Declaration::container.
TypeParts PartsOfType(std::string_view type);
TypeParts PartsOfAttribute(const OpaqueAttribute& attribute);

}  // namespace ortopt
