#include "io/sort_nodes.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace ortopt {
namespace {

// The nodes of `graph` whose outputs `reader` or its subgraphs read.
void CollectProducers(const Node& reader, const Graph& graph, std::vector<Node*>& producers) {
  for (const Value* input : reader.inputs()) {
    if (input && input->producer() && &input->graph() == &graph) producers.push_back(input->producer());
  }
  for (const Graph* subgraph : reader.Subgraphs()) {
    for (const Node& inner : subgraph->nodes()) CollectProducers(inner, graph, producers);
    CollectProducers(subgraph->sink(), graph, producers);
  }
}

// A node on the path of the depth-first search.
struct Visit {
  explicit Visit(Node& visited) : node(&visited) {
    CollectProducers(visited, visited.graph(), producers);
    std::ranges::sort(producers, std::greater(), &Node::id);
  }

  Node* node;
  std::vector<Node*> producers;  // Yet to be visited, the earliest last.
};

}  // namespace

std::vector<const Node*> SortNodes(Graph& graph) {
  std::vector<const Node*> in_cycles;
  std::vector<Node*> sorted;
  absl::flat_hash_map<const Node*, bool> finished;  // False while the node is on the path.
  std::vector<Visit> path;
  for (Node& root : graph.nodes()) {
    if (finished.try_emplace(&root, false).second) path.emplace_back(root);
    while (!path.empty()) {
      Visit& visit = path.back();
      if (visit.producers.empty()) {
        finished[visit.node] = true;
        sorted.push_back(visit.node);
        path.pop_back();
        continue;
      }
      Node& producer = *visit.producers.back();
      visit.producers.pop_back();
      const auto [entry, is_new] = finished.try_emplace(&producer, false);
      if (is_new) {
        path.emplace_back(producer);
      } else if (!entry->second) {
        in_cycles.push_back(&producer);
        entry->second = true;  // Report it once.
      }
    }
  }
  if (!in_cycles.empty()) return in_cycles;
  for (Node* node : sorted) graph.MoveNode(*node, graph.sink());
  return {};
}

}  // namespace ortopt
