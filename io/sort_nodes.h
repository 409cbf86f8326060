// Some exporters write nodes in any order, and ONNX Runtime accepts that. The IR does not.
#pragma once

#include "absl/status/status.h"
#include "graph/graph.h"

namespace ortopt {

// Orders the nodes topologically. They keep their order, except that a producer moves up to before its first reader.
absl::Status SortNodes(Graph& graph);

}  // namespace ortopt
