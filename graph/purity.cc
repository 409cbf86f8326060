#include "graph/purity.h"

namespace ortopt {

bool IsPure(const Node& node) {
  if (!node.understood()) return false;
  if (node.Is("Dropout")) return !node.Has("training_mode") || node.GetInt("training_mode") == 0;
  const auto subgraphs = node.Subgraphs();
  for (const Graph* subgraph : subgraphs) {
    for (const Node& inner : subgraph->nodes()) {
      if (!IsPure(inner)) return false;
    }
  }
  return node.op().traits.pure || !subgraphs.empty();
}

}  // namespace ortopt
