#pragma once

#include "graph/graph.h"

namespace ortopt {

// Whether the node gives the same outputs whenever it has the same inputs and captures. Only such a node may be
// folded, or merged with its twin.
bool IsPure(const Node& node);

}  // namespace ortopt
