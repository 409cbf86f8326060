// What a model file says beside the computation. It is kept so that it can be written back.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graph/dtype.h"

namespace ortopt {

struct Annotations {
  std::string doc;
  std::vector<std::pair<std::string, std::string>> metadata;
  std::vector<std::string> device_configurations;  // Serialized, on the model or a node.
  std::string other_fields;                        // Every field that the IR does not model, in wire format.
};

// Null where there are none, which is nearly everywhere.
using AnnotationsPtr = std::shared_ptr<const Annotations>;

struct DeclaredDim {
  std::optional<int64_t> size;  // As written, so it may be negative.
  std::string name;
  std::string denotation;

  // Exporters write "?" and "-1" for any size, so two of those are not equal.
  bool is_named() const { return !name.empty() && name != "?" && name != "-1"; }
};

// The declared type of a graph input or output, or an entry of value_info. Only a main graph's inputs are trusted.
struct Declaration {
  DType dtype = DType::kUnknown;
  std::optional<std::vector<DeclaredDim>> shape;
  std::string denotation;
  std::string container;  // The serialized TypeProto, if this is not a dense tensor.
  AnnotationsPtr annotations;
};

// A graph output keeps its name and declaration whichever value comes to feed it.
struct OutputPort {
  std::string name;
  Declaration declared;
};

}  // namespace ortopt
