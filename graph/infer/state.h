// What inference keeps in a model between calls, and the engine's inner entry points.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "graph/infer/constraints.h"
#include "graph/model.h"

namespace ortopt {

class Inference;

struct InferenceState {
  // Sizes that inference has assumed never to occur in a graph.
  struct Assumption {
    const Graph* graph;
    Assignment sizes;
  };

  absl::node_hash_map<const Graph*, Constraints> constraints;
  absl::flat_hash_set<Dim> input_symbols;

  // Only InferModel learns and assumes; afterwards the constraints stay as they are.
  bool learning = false;
  bool learned_something = false;
  bool assuming = false;
  std::vector<Assumption> assumptions;

  absl::flat_hash_set<int> excused_defects;  // The ids of nodes whose defect no pass made.
  absl::flat_hash_set<int> shape_defects;    // Those that fail only if they run; others stop a model from loading.
  int num_validated_nodes = 0;               // Nodes with lower ids have passed a validation.
  absl::flat_hash_map<std::string, Shape> source_output_shapes;

  std::vector<void (*)(Inference&)> rules_by_op;  // Null until the operator is met.

  int loop_depth = 0;
  std::vector<const Graph*> call_stack;
  int64_t call_budget = 0;  // The nodes of function bodies that may still be visited.
};

InferenceState& StateOf(Model& model);

// InferNode, returning only whether the node is free of defects.
bool UpdateFacts(Node& node);
// Updates the stale nodes, and then checks the graph's outputs.
void UpdateStaleFacts(const Graph& graph);
// Marks every node stale, at any depth.
void MarkAllStale(Graph& graph);

// The element type or container type alone. Declared shapes are only hints.
Facts DeclaredType(const Declaration& declared);

}  // namespace ortopt
