#include "tools/block.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace ortopt {
namespace {

constexpr size_t kMaxNodes = 300;
constexpr size_t kMaxPeriod = 64;

// A node that reads a matrix or filter of its own.
struct Anchor {
  const Node* node;
  int kind;  // Equal for one operator on weights of one shape.
};

std::vector<Anchor> FindAnchors(const Graph& graph) {
  std::vector<Anchor> anchors;
  absl::flat_hash_map<std::pair<int, Ints>, int> kinds;
  for (const Node& node : graph.nodes()) {
    // Tables and masks are often read by the first layer alone.
    if (node.op().traits.elementwise || node.Is("Gather") || node.Is("Slice") || node.Is("Identity")) continue;
    for (const Value* input : node.inputs()) {
      if (!input || !input->initializer()) continue;
      const Ints& dims = input->initializer()->dims();
      if (std::ranges::count_if(dims, [](int64_t size) { return size > 1; }) < 2) continue;
      anchors.push_back({&node, kinds.try_emplace({node.op().id, dims}, kinds.size()).first->second});
      break;
    }
  }
  return anchors;
}

struct Period {
  size_t start = 0;
  size_t length = 0;
  size_t repeats = 0;
};

// The one that covers the most anchors, and of those the shortest.
Period FindPeriod(const std::vector<Anchor>& anchors) {
  Period best;
  for (size_t length = 1; length <= kMaxPeriod; ++length) {
    for (size_t i = length, run = 0; i < anchors.size(); ++i) {
      run = anchors[i].kind == anchors[i - length].kind ? run + 1 : 0;
      const size_t repeats = run / length + 1;
      if (repeats > 1 && repeats * length > best.repeats * best.length) best = {i + 1 - run - length, length, repeats};
    }
  }
  return best;
}

}  // namespace

const Graph& LargestGraph(const Model& model) {
  const Graph* largest = &model.graph();
  ForEachGraph(model.graph(), [&](Graph& graph) {
    if (graph.num_nodes() > largest->num_nodes()) largest = &graph;
  });
  return *largest;
}

Block FindRepeatedBlock(const Model& model) {
  const Graph& graph = LargestGraph(model);
  const std::vector<Anchor> anchors = FindAnchors(graph);
  const Period period = FindPeriod(anchors);
  const Node *first = graph.sink().next(), *end = &graph.sink();
  absl::flat_hash_set<const Node*> roots;
  if (period.repeats > 0) {
    // The first layer also holds what all layers share, so take the second if a third marks its end.
    const size_t start = period.start + (period.repeats > 2 ? period.length : 0);
    first = anchors[start].node;
    end = anchors[start + period.length].node;
    for (size_t i = start; i < start + period.length; ++i) roots.insert(anchors[i].node);
  }
  Block block{static_cast<int64_t>(period.repeats)};
  absl::flat_hash_map<const Node*, int> index;
  for (const Node* node = first; node != end && block.nodes.size() < kMaxNodes; node = node->next()) {
    BlockNode drawn{node->op().name, node->name, node->output() ? ToString(node->output()->facts()) : ""};
    for (const Value* input : node->inputs()) {
      const auto source = index.find(input ? input->producer() : nullptr);
      if (source != index.end() && std::ranges::count(drawn.inputs, source->second) == 0) {
        drawn.inputs.push_back(source->second);
      }
    }
    if (node->Is("Constant") || (!roots.empty() && drawn.inputs.empty() && !roots.contains(node))) continue;
    index[node] = static_cast<int>(block.nodes.size());
    block.nodes.push_back(std::move(drawn));
  }
  return block;
}

}  // namespace ortopt
