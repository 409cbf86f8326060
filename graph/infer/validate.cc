// Tells the defects that a pass made from those that the model came with, and checks the IR's invariants.
#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "graph/infer/inference.h"

namespace ortopt {
namespace {

// Visits the sinks too.
void ForEachDefect(const Graph& graph, absl::FunctionRef<void(const Node&)> visit) {
  for (const Node& node : graph.nodes()) {
    for (const Graph* subgraph : node.Subgraphs()) ForEachDefect(*subgraph, visit);
    if (node.defective) visit(node);
  }
  if (graph.sink().defective) visit(graph.sink());
}

bool NeverRuns(const Node& node) {
  for (const Graph* graph = &node.graph(); graph->owner(); graph = &graph->owner()->graph()) {
    const Graph* taken = TakenBranch(*graph->owner());
    if (taken && taken != graph) return true;
  }
  return false;
}

std::string DescribeDefect(const Node& node) {
  const auto& defects = node.graph().model().defects;
  const auto found = defects.find(node.id());
  return absl::StrCat(node.Describe(), ": ", found == defects.end() ? "defective" : found->second);
}

// Also forgets the defects of nodes that are gone, and the excuses of those that are repaired.
absl::Status CheckForNewDefects(Model& model) {
  InferenceState& state = StateOf(model);
  absl::Status status;
  absl::flat_hash_set<int> remaining;
  if (!model.defects.empty()) {
    ForEachDefect(model.graph(), [&](const Node& node) {
      remaining.insert(node.id());
      if (status.ok() && !state.excused_defects.contains(node.id())) status = absl::InternalError(DescribeDefect(node));
    });
  }
  absl::erase_if(model.defects, [&](const auto& entry) { return !remaining.contains(entry.first); });
  absl::erase_if(state.excused_defects, [&](int id) { return !remaining.contains(id); });
  return status;
}

absl::Status CheckOutputShapes(Model& model) {
  const InferenceState& state = StateOf(model);
  const Graph& graph = model.graph();
  for (size_t slot = 0; slot < graph.output_ports.size(); ++slot) {
    const std::string& name = graph.output_ports[slot].name;
    const Value* output = graph.sink().input(slot);
    if (!output) return absl::InternalError(absl::StrCat("nothing computes output '", name, "'"));
    const auto source = state.source_output_shapes.find(name);
    if (source == state.source_output_shapes.end() || !output->shape()) continue;
    if (std::ranges::equal(source->second, *output->shape(), [](Dim a, Dim b) { return !ProvedDifferent(a, b); })) {
      continue;
    }
    return absl::InternalError(absl::StrCat("output '", name, "' had shape ", ToString(source->second),
                                            ", and now has ", ToString(*output->shape())));
  }
  return absl::OkStatus();
}

// Each use must be an input, and as many inputs as uses then show that each input is a use.
class StructureChecker {
 public:
  absl::Status Check(const Graph& main) {
    ABSL_RETURN_IF_ERROR(CheckGraph(main));
    if (num_inputs_ != num_uses_) return absl::InternalError("the use lists do not match the nodes' inputs");
    return absl::OkStatus();
  }

 private:
  static absl::Status Broken(const Node& node, std::string_view what) {
    return absl::InternalError(absl::StrCat(node.Describe(), ": ", what));
  }

  absl::Status CheckGraph(const Graph& graph) {
    for (const Value* input : graph.inputs()) ABSL_RETURN_IF_ERROR(CheckValue(*input, graph.sink()));
    for (const Value* value : graph.initializers()) {
      if (value->is_input()) continue;
      ABSL_RETURN_IF_ERROR(CheckValue(*value, graph.sink()));
    }
    for (Node& node : graph.nodes()) ABSL_RETURN_IF_ERROR(CheckNode(node));
    if (graph.outputs().size() != graph.output_ports.size()) return Broken(graph.sink(), "one has no declaration");
    return CheckNode(graph.sink());
  }

  absl::Status CheckNode(Node& node) {
    if (node.previous() && !node.previous()->Precedes(node)) return Broken(node, "it is out of order");
    for (const Value* input : node.inputs()) {
      if (!input) continue;
      ++num_inputs_;
      if (!node.Sees(*input)) {
        return Broken(node, absl::StrCat("it reads '", input->name, "', which is not defined there"));
      }
    }
    for (const Value* output : node.outputs()) {
      if (!output) continue;
      if (output->producer() != &node) return Broken(node, "an output has another producer");
      ABSL_RETURN_IF_ERROR(CheckValue(*output, node));
    }
    for (const Graph* subgraph : node.Subgraphs()) {
      if (subgraph->owner() != &node) return Broken(node, "its subgraph belongs to another node");
      ABSL_RETURN_IF_ERROR(CheckGraph(*subgraph));
    }
    return absl::OkStatus();
  }

  absl::Status CheckValue(const Value& value, const Node& place) {
    if (value.removed() || &value.graph() != &place.graph()) {
      return Broken(place, absl::StrCat("'", value.name, "' is not in this graph"));
    }
    for (const Use& use : value.uses()) {
      if (use.node->removed() || use.node->input(use.slot) != &value) {
        return Broken(*use.node, absl::StrCat("it is wrongly listed as a reader of '", value.name, "'"));
      }
      ++num_uses_;
    }
    return absl::OkStatus();
  }

  int64_t num_inputs_ = 0;
  int64_t num_uses_ = 0;
};

}  // namespace

absl::Status Validate(Model& model) {
  UpdateStaleFacts(model.graph());
  ABSL_RETURN_IF_ERROR(CheckForNewDefects(model));
  ABSL_RETURN_IF_ERROR(CheckOutputShapes(model));
  StateOf(model).num_validated_nodes = model.num_node_ids();
  return absl::OkStatus();
}

absl::Status Audit(Model& model) {
  ABSL_RETURN_IF_ERROR(StructureChecker().Check(model.graph()));
  MarkAllStale(model.graph());
  return Validate(model);
}

std::vector<std::string> ListDefects(const Model& model) {
  std::vector<std::string> defects;
  if (model.defects.empty()) return defects;
  ForEachDefect(model.graph(), [&](const Node& node) {
    if (!NeverRuns(node) || !model.inference->shape_defects.contains(node.id())) {
      defects.push_back(DescribeDefect(node));
    }
  });
  return defects;
}

}  // namespace ortopt
