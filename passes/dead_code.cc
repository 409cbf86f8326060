#include "passes/dead_code.h"

namespace ortopt {
namespace {

// Backwards, so that one sweep removes whole chains.
int RemoveDeadNodes(Graph& graph) {
  int removed = 0;
  for (Node* node = graph.sink().previous(); node;) {
    Node* previous = node->previous();
    // An unknown operator without outputs can only be there for its side effect.
    if (node->IsUsed() || (!node->known() && node->outputs().empty())) {
      for (Graph* subgraph : node->Subgraphs()) removed += RemoveDeadNodes(*subgraph);
    } else {
      graph.RemoveNode(*node);
      ++removed;
    }
    node = previous;
  }
  // An initializer that a caller may override is part of the interface. IR 3 lists the others as inputs too.
  graph.EraseInputs([](const Value& input) { return input.uses().empty() && input.initializer() && input.constant(); });
  graph.EraseInitializers([](const Value& value) { return value.uses().empty() && !value.is_input(); });
  return removed;
}

}  // namespace

int RemoveDeadCode(Model& model) {
  if (model.revision() == model.pruned_revision) return 0;
  const int removed = RemoveDeadNodes(model.graph());
  model.pruned_revision = model.revision();
  return removed;
}

}  // namespace ortopt
