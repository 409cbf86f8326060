// If and Loop whose course is known, and the parts of them that nothing needs.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "graph/infer.h"
#include "passes/emit.h"
#include "passes/inline.h"
#include "passes/match.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

// A Loop's inputs, and its body's, start with the trip count and the condition. The body's outputs start with the
// condition. Then come the carried values, and after them, among the outputs, the scanned ones.
constexpr int kLoopControlInputs = 2;
constexpr int kBodyControlOutputs = 1;

Graph& Subgraph(const Node& node, std::string_view attribute) { return **node.Get<Graph*>(attribute); }

std::optional<int64_t> KnownScalar(const Value* value) {
  const std::optional<Dim> element = SingleInteger(value);
  return element ? element->constant() : std::nullopt;
}

// What a subgraph's output stands for, past the Identity that gives it its name.
Value* Source(Value* output) {
  const Node* identity = ProducedBy(output, "Identity");
  return identity ? identity->input(0) : output;
}

// Copies the body to before `node`, and infers it there. Gives nothing if it then shows a contradiction.
std::optional<std::vector<Value*>> Unfold(const Graph& body, std::span<Value* const> inputs, Node& node) {
  if (AnyNode(body, [](const Node& inner) { return inner.defective; })) return std::nullopt;
  Graph& graph = node.graph();
  const Node* last = node.previous();
  std::vector<Value*> results = CopyNodes(body, inputs, node);
  bool sound = true;
  for (Node* copy = (last ? *last : graph.sink()).next(); copy != &node; copy = copy->next()) {
    sound &= InferNode(*copy).ok();
  }
  if (sound) return results;
  while (node.previous() != last) graph.RemoveNode(*node.previous());
  return std::nullopt;
}

// Null results are skipped.
Outcome ReplaceOutputs(Node& node, std::span<Value* const> results, Rewriter& rw) {
  std::vector<Replacement> replacements;
  for (size_t slot = 0; slot < results.size(); ++slot) {
    Value* output = node.output(slot);
    if (IsRead(output) && results[slot]) replacements.push_back({output, results[slot]});
  }
  return replacements.empty() ? Outcome::kNoMatch : rw.Replace(replacements, SameShape::kByConstruction);
}

Outcome InlineTakenBranch(Node& node, Rewriter& rw) {
  const std::optional<int64_t> condition = KnownScalar(node.input(0));
  if (!condition) return Outcome::kNoMatch;
  const auto results = Unfold(Subgraph(node, *condition ? "then_branch" : "else_branch"), {}, node);
  if (!results) return rw.Decline("the branch that is taken has a defect");
  return ReplaceOutputs(node, *results, rw);
}

// An output for which both branches give the same outer value is that value.
Outcome BypassBranches(Node& node, Rewriter& rw) {
  const auto then_outputs = Subgraph(node, "then_branch").outputs();
  const auto else_outputs = Subgraph(node, "else_branch").outputs();
  std::vector<Value*> results;
  for (size_t slot = 0; slot < then_outputs.size(); ++slot) {
    Value* source = Source(then_outputs[slot]);
    results.push_back(source == Source(else_outputs[slot]) ? source : nullptr);
  }
  return ReplaceOutputs(node, results, rw);
}

Outcome SwapBranches(Node& node, Rewriter& rw) {
  Node* negation = ProducedBy(node.input(0), "Not");
  if (!negation) return Outcome::kNoMatch;
  Graph* then_branch = &Subgraph(node, "then_branch");
  node.SetAttribute({"then_branch", &Subgraph(node, "else_branch")});
  node.SetAttribute({"else_branch", then_branch});
  node.SetInput(0, negation->input(0));
  rw.RemoveIfDead(negation);
  return Outcome::kRewritten;
}

Outcome DropUnusedBranchOutputs(Node& node, Rewriter&) {
  if (std::ranges::all_of(node.outputs(), IsRead)) return Outcome::kNoMatch;
  const auto is_unused = [&](int slot) { return !IsRead(node.output(slot)); };
  for (Graph* branch : node.Subgraphs()) branch->EraseOutputs(is_unused);
  node.EraseOutputs(is_unused);
  return Outcome::kRewritten;
}

int CountCarried(const Node& loop) { return static_cast<int>(loop.inputs().size()) - kLoopControlInputs; }

// Null unless the body has an input and an output for each of the node's.
Graph* RegularBody(const Node& loop) {
  Graph& body = Subgraph(loop, "body");
  const bool regular = CountCarried(loop) >= 0 && body.inputs().size() == loop.inputs().size() &&
                       body.outputs().size() == loop.outputs().size() + kBodyControlOutputs &&
                       CountCarried(loop) <= std::ssize(loop.outputs());
  return regular ? &body : nullptr;
}

// Scanned outputs stay: the runtime takes their empty shape from declarations.
Outcome SkipLoop(Node& loop, Rewriter& rw) {
  const bool never_runs = KnownScalar(loop.input(0)).value_or(1) <= 0 || KnownScalar(loop.input(1)) == 0;
  if (!never_runs || !RegularBody(loop)) return Outcome::kNoMatch;
  return ReplaceOutputs(loop, loop.inputs().subspan(kLoopControlInputs), rw);
}

bool RunsOnce(const Node& loop, const Graph& body) {
  if (loop.input(1) && KnownScalar(loop.input(1)) != 1) return false;
  if (KnownScalar(loop.input(0)) == 1) return true;
  const bool may_start = !loop.input(0) || KnownScalar(loop.input(0)).value_or(0) > 0;
  return may_start && loop.input(1) && KnownScalar(body.outputs().front()) == 0;
}

// The runtime passes the trip number and the condition as scalars or as vectors, whichever the body declares.
Value* ControlValue(const Value& body_input, DType dtype, int64_t number, Rewriter& rw) {
  const bool is_vector = body_input.declared && body_input.declared->shape && !body_input.declared->shape->empty();
  return rw.Constant(TensorFromInts(dtype, is_vector ? Ints{1} : Ints{}, {&number, 1}));
}

Outcome UnfoldSingleTrip(Node& loop, Rewriter& rw) {
  const Graph* body = RegularBody(loop);
  if (!body || !RunsOnce(loop, *body)) return Outcome::kNoMatch;
  std::vector<Value*> inputs = InputsOf(loop);
  inputs[0] = ControlValue(*body->inputs()[0], DType::kInt64, 0, rw);
  // Without a declared shape, the body's condition has that of the node's.
  const Value& condition = *body->inputs()[1];
  if (!inputs[1] || (condition.declared && condition.declared->shape)) {
    inputs[1] = ControlValue(condition, DType::kBool, 1, rw);
  }
  std::optional<std::vector<Value*>> outputs = Unfold(*body, inputs, loop);
  if (!outputs) return rw.Decline("the body has a defect");
  const std::span<Value*> results = std::span(*outputs).subspan(kBodyControlOutputs);
  for (Value*& scanned : results.subspan(CountCarried(loop))) {
    scanned = rw.Add("Unsqueeze", {scanned}, {{"axes", Ints{0}}});
  }
  return ReplaceOutputs(loop, results, rw);
}

// A carried value that the body hands on unchanged is its initial value, inside the loop and after it.
Outcome BypassInvariants(Node& loop, Rewriter&) {
  const Graph* body = RegularBody(loop);
  Outcome outcome = Outcome::kNoMatch;
  for (int i = 0; body && i < CountCarried(loop); ++i) {
    Value* initial = loop.input(kLoopControlInputs + i);
    Value* carried = body->inputs()[kLoopControlInputs + i];
    if (Source(body->outputs()[kBodyControlOutputs + i]) != carried) continue;
    if (carried->facts().container != initial->facts().container) continue;  // A tensor may start an optional.
    carried->ReplaceUsesWith(*initial);
    if (loop.output(i)) loop.output(i)->ReplaceUsesWith(*initial);
    outcome = Outcome::kRewritten;
  }
  return outcome;
}

// The values that the condition and the outputs that are read depend on, through any number of trips.
absl::flat_hash_set<const Value*> NeededInBody(const Node& loop, const Graph& body) {
  absl::flat_hash_map<const Value*, const Value*> next_trip;
  std::vector<const Value*> pending = {body.outputs().front()};
  for (int i = 0; i < std::ssize(loop.outputs()); ++i) {
    const Value* output = body.outputs()[kBodyControlOutputs + i];
    if (i < CountCarried(loop)) next_trip[body.inputs()[kLoopControlInputs + i]] = output;
    if (IsRead(loop.output(i))) pending.push_back(output);
  }
  const auto need_inputs = [&](const Node& node) {
    pending.insert(pending.end(), node.inputs().begin(), node.inputs().end());
  };
  absl::flat_hash_set<const Value*> needed;
  absl::flat_hash_set<const Node*> visited;
  // An unknown operator without outputs is there for its side effect.
  ForEachNode(body, [&](const Node& node) {
    if (node.outputs().empty()) need_inputs(node);
  });
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!value || !body.Encloses(value->graph()) || !needed.insert(value).second) continue;
    if (const auto next = next_trip.find(value); next != next_trip.end()) pending.push_back(next->second);
    const Node* producer = value->producer();
    if (!producer || !visited.insert(producer).second) continue;
    need_inputs(*producer);
    for (const Graph* subgraph : producer->Subgraphs()) need_inputs(subgraph->sink());
  }
  return needed;
}

Outcome DropUnusedLoopOutputs(Node& loop, Rewriter& rw) {
  Graph* body = RegularBody(loop);
  if (!body || std::ranges::all_of(loop.outputs(), IsRead)) return Outcome::kNoMatch;
  const auto needed = NeededInBody(loop, *body);
  const int carried = CountCarried(loop);
  std::vector<Value*> inputs = {loop.input(0), loop.input(1)};
  std::vector<bool> unused;
  absl::flat_hash_set<const Value*> unused_inputs;
  for (int i = 0; i < std::ssize(loop.outputs()); ++i) {
    Value* input = i < carried ? body->inputs()[kLoopControlInputs + i] : nullptr;
    unused.push_back(!IsRead(loop.output(i)) && !needed.contains(input));
    if (input && unused.back()) unused_inputs.insert(input);
    if (input && !unused.back()) inputs.push_back(loop.input(kLoopControlInputs + i));
  }
  // Before version 11, a Loop must carry something.
  if (std::ranges::count(unused, true) == 0 || (inputs.size() == 2 && loop.op().signature->since_version < 11)) {
    return Outcome::kNoMatch;
  }

  // What still reads an unused input is dead, or is about to be. Until then it can read the initial value.
  for (int slot = kLoopControlInputs; slot < std::ssize(loop.inputs()); ++slot) {
    if (unused_inputs.contains(body->inputs()[slot])) body->inputs()[slot]->ReplaceUsesWith(*loop.input(slot));
  }
  body->EraseOutputs([&](int slot) { return slot >= kBodyControlOutputs && unused[slot - kBodyControlOutputs]; });
  body->EraseInputs([&](const Value& input) { return unused_inputs.contains(&input); });
  loop.EraseOutputs([&](int slot) { return static_cast<bool>(unused[slot]); });
  loop.SetInputs(inputs);
  for (Node& node : body->nodes()) {
    if (!node.outputs().empty()) rw.RemoveIfDead(&node);
  }
  return Outcome::kRewritten;
}

}  // namespace

std::vector<Rule> ControlFlowRules() {
  return {
      {"known-if", {"If"}, InlineTakenBranch},
      {"equal-branches", {"If"}, BypassBranches},
      {"if-not", {"If"}, SwapBranches},
      {"unused-if-outputs", {"If"}, DropUnusedBranchOutputs},
      {"empty-loop", {"Loop"}, SkipLoop},
      {"single-trip-loop", {"Loop"}, UnfoldSingleTrip},
      {"loop-invariants", {"Loop"}, BypassInvariants},
      {"unused-loop-outputs", {"Loop"}, DropUnusedLoopOutputs},
  };
}

}  // namespace ortopt
