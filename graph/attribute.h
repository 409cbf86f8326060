// Node attributes.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "graph/declaration.h"
#include "graph/tensor.h"

namespace ortopt {

class Graph;

// In a function body: stands for the caller's attribute of this name.
struct AttributeReference {
  std::string name;
  int type = 0;  // ONNX's code for the attribute type.
  friend bool operator==(const AttributeReference&, const AttributeReference&) = default;
};

struct OpaqueAttribute;  // A kind that no pass reads (types, sparse tensors); see opaque.h.

using AttributeValue = std::variant<std::monostate, int64_t, float, std::string, TensorPtr, Graph*, Ints,
                                    std::vector<float>, std::vector<std::string>, std::vector<TensorPtr>,
                                    std::vector<Graph*>, AttributeReference, std::shared_ptr<const OpaqueAttribute>>;

struct Attribute {
  std::string name;
  AttributeValue value;
  AnnotationsPtr annotations;
};

using Attributes = std::vector<Attribute>;

}  // namespace ortopt
