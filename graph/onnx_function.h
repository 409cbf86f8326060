// The function bodies by which ONNX defines some of its operators.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace ortopt {

// Values go by name, and an omitted one has none.
struct OnnxFunction {
  struct Step {
    std::string op;
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    Attributes attributes;
  };
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<Step> steps;
};

// The body for this inferred node, with its attributes filled in, at the model's opset. Nothing if there is none, or
// if it has subgraphs.
std::optional<OnnxFunction> FindOnnxFunction(const Node& node);

}  // namespace ortopt
