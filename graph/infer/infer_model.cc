// Infers a whole model, and learns its constraints.
//
// Reshape reads a 0 in its target as "copy this axis", so a target such as [batch, seq, 768] is the output's shape only
// if certain sizes are never 0 together. The first sweep assumes that they are not. Each assumption is then tested by
// inferring the model with those sizes: if that meets a contradiction, the model never accepted them.
#include <algorithm>
#include <utility>

#include "graph/infer.h"
#include "graph/infer/state.h"

namespace ortopt {
namespace {

// What one sweep learns can simplify earlier values, which the next may learn more from.
constexpr int kMaxLearningSweeps = 3;

Facts InputFacts(Model& model, const Value& input) {
  if (input.constant() || !input.declared) return input.facts();
  const Declaration& declared = *input.declared;
  Facts facts{.dtype = declared.dtype, .container = declared.container};
  if (!declared.shape || !declared.container.empty()) return facts;
  Shape& shape = facts.shape.emplace();
  for (const DeclaredDim& dim : *declared.shape) {
    if (dim.size && *dim.size >= 0) {
      shape.push_back(*dim.size);
      continue;
    }
    const int axis = static_cast<int>(shape.size());
    shape.push_back(dim.is_named() ? model.dims.Named(dim.name) : model.dims.UnknownSize(input.id(), axis, nullptr));
    StateOf(model).input_symbols.insert(shape.back());
  }
  return facts;
}

// Marks the nodes of the main graph up to `last`, which may be the sink.
void Restart(Model& model, const Node& last) {
  const Constraints& constraints = StateOf(model).constraints[&model.graph()];
  for (Value* input : model.graph().inputs()) {
    Facts facts = InputFacts(model, *input);
    for (size_t axis = 0; facts.shape && axis < facts.shape->size(); ++axis) {
      (*facts.shape)[axis] = constraints.Normalize((*facts.shape)[axis]);
    }
    input->SetFacts(std::move(facts));
  }
  for (Node& node : model.graph().nodes()) {
    if (last.Precedes(node)) break;
    // No constraint bears on a Constant, and a third of an exporter's nodes are those.
    if (!node.Is("Constant")) node.MarkStale();
    for (Graph* subgraph : node.Subgraphs()) MarkAllStale(*subgraph);
  }
}

// Returns the last node at which it learned something, or null. The nodes after that one have seen all the constraints,
// so the next sweep, given it as `last`, visits them only if their inputs change or it learns more.
const Node* Sweep(Model& model, bool learn, const Node& last) {
  InferenceState& state = StateOf(model);
  Graph& graph = model.graph();
  state.learning = learn;
  Restart(model, last);
  const Node* teacher = nullptr;
  for (Node& node : graph.nodes()) {
    state.learned_something = false;
    if (node.stale()) UpdateFacts(node);
    if (!state.learned_something) continue;
    if (!teacher && !last.is_sink()) MarkAllStale(graph);
    teacher = &node;
  }
  UpdateFacts(graph.sink());
  state.learning = false;
  return teacher;
}

// The outermost graph around the assumption's own that fails with its sizes; null if there is none.
const Graph* FindRejectingGraph(Model& model, const InferenceState::Assumption& assumption,
                                const absl::flat_hash_map<int, std::string>& source_defects) {
  InferenceState& state = StateOf(model);
  const Constraints saved = state.constraints[&model.graph()];
  for (const auto& [atom, value] : assumption.sizes) state.constraints[&model.graph()].AddEquality(atom, value);
  Restart(model, model.graph().sink());
  const auto fails = [&](Node& node) { return node.defective && !source_defects.contains(node.id()); };
  const Graph* rejecting = nullptr;
  for (Node& node : model.graph().nodes()) {
    UpdateFacts(node);
    if (!fails(node) || !node.IsUsed()) continue;
    rejecting = &model.graph();
    break;
  }
  const Graph* graph = rejecting ? nullptr : assumption.graph;
  for (; graph && graph->owner(); graph = &graph->owner()->graph()) {
    for (Node& node : graph->nodes()) {
      if (fails(node) && node.IsUsed()) rejecting = graph;
    }
  }
  state.constraints[&model.graph()] = saved;
  return rejecting;
}

// Replaces the constraints by the given ones and the assumptions that hold.
void TestAssumptions(Model& model, const Constraints& given) {
  InferenceState& state = StateOf(model);
  const std::vector<InferenceState::Assumption> assumptions = std::exchange(state.assumptions, {});
  const auto source_defects = model.defects;
  // What was learned meanwhile cannot help to prove them.
  state.constraints = {{&model.graph(), given}};
  for (const InferenceState::Assumption& assumption : assumptions) {
    const auto excludes = [&](const Graph& graph) { return state.constraints[&graph].Excludes(assumption.sizes); };
    if (excludes(model.graph()) || excludes(*assumption.graph)) continue;
    if (const Graph* graph = FindRejectingGraph(model, assumption, source_defects)) {
      state.constraints[graph].AddImpossible(assumption.sizes);
    }
  }
}

}  // namespace

void InferModel(Model& model, std::span<const Dim> non_zero) {
  InferenceState& state = StateOf(model) = {};
  Constraints given;
  for (const Dim size : non_zero) {
    if (size.atom()) given.AddImpossible({{size, 0}});
  }
  state.constraints[&model.graph()] = given;
  state.assuming = true;
  const Node* last_outdated = Sweep(model, /*learn=*/true, model.graph().sink());
  state.assuming = false;
  if (!state.assumptions.empty()) {
    TestAssumptions(model, given);
    last_outdated = &model.graph().sink();
  }
  for (int sweep = 1; last_outdated; ++sweep) {
    last_outdated = Sweep(model, /*learn=*/sweep <= kMaxLearningSweeps, *last_outdated);
  }

  for (const auto& [id, message] : model.defects) state.excused_defects.insert(id);
  state.num_validated_nodes = model.num_node_ids();
  const Graph& graph = model.graph();
  for (size_t slot = 0; slot < graph.output_ports.size(); ++slot) {
    const Value* output = graph.sink().input(slot);
    if (output && output->shape()) state.source_output_shapes[graph.output_ports[slot].name] = *output->shape();
  }
}

}  // namespace ortopt
