#pragma once

#include "graph/model.h"

namespace ortopt {

// Removes the nodes and initializers, in all graphs, that no output depends on. Returns the number of nodes.
int RemoveDeadCode(Model& model);

}  // namespace ortopt
