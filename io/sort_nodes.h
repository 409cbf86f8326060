// Some exporters write nodes in any order, and ONNX Runtime accepts that. The IR does not.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace ortopt {

// Orders the nodes topologically. They keep their order, except that a producer moves up to before its first reader.
// If there are cycles, moves nothing and returns a node of each.
std::vector<const Node*> SortNodes(Graph& graph);

}  // namespace ortopt
