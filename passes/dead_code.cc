#include "passes/dead_code.h"

#include <algorithm>

namespace ortopt {
namespace {

// Whether the node takes no elements of an output that would have no reader otherwise. fit-target adds these for
// runtimes that mishandle such an output.
bool ReadsSpareOutput(const Node& node) {
  const Node* producer = node.Is("Slice") || node.Is("Expand") ? node.input(0)->producer() : nullptr;
  if (!producer || producer->outputs().size() < 2 || !node.input(0)->has_one_use()) return false;
  const auto is_needed = [](const Value* output) {
    return output && std::ranges::any_of(output->uses(),
                                         [](const Use& use) { return use.node->is_sink() || use.node->IsUsed(); });
  };
  const Value* result = node.output();
  return result && result->shape() && ElementCount(*result->shape()) == 0 &&
         std::ranges::any_of(producer->outputs(), is_needed);
}

// Backwards, so that one sweep removes whole chains.
int RemoveDeadNodes(Graph& graph) {
  int removed = 0;
  for (Node* node = graph.sink().previous(); node;) {
    Node* previous = node->previous();
    // An unknown operator without outputs can only be there for its side effect.
    if (node->IsUsed() || (!node->known() && node->outputs().empty()) || ReadsSpareOutput(*node)) {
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
