// Shape arithmetic becomes constants, and what must stay dynamic is computed once for each graph, from the inputs.
#include <algorithm>
#include <limits>
#include <ranges>

#include "passes/shape_builder.h"
#include "passes/simplify/shape_rules.h"

namespace ortopt {
namespace {

// Computing a tensor only to measure it is worse than this many nodes of shape arithmetic.
constexpr int kTensorNodeCost = 32;
// A few nodes can compute a long polynomial. Spelling many such out would take long, and gain nothing.
constexpr int64_t kMaxBuiltPerNode = 4;
constexpr int64_t kMinBuiltNodes = 1024;

Outcome FoldKnownContents(Node& node, Rewriter& rw) {
  if (node.Is("Identity")) return Outcome::kNoMatch;  // One that is left names an output.
  std::vector<Replacement> replacements;
  for (Value* output : node.outputs()) {
    if (!output || !output->facts().contents || !output->shape() || output->constant()) continue;
    const std::optional<Ints> numbers = ConstantInts(*output->facts().contents);
    const std::optional<Ints> dims = ConstantInts(*output->shape());
    if (!numbers || !dims || output->uses().empty()) continue;
    replacements.push_back({output, rw.Constant(TensorFromInts(output->dtype(), *dims, *numbers))});
  }
  return replacements.empty() ? Outcome::kNoMatch : rw.Replace(replacements);
}

Outcome MakeTargetConstant(Node& node, Rewriter& rw) {
  Value* data = node.input(0);
  const Value& target = *node.input(1);
  if (target.constant() || !node.output()->shape()) return Outcome::kNoMatch;
  const std::span<const Dim> from = data->shape() ? std::span(*data->shape()) : std::span<const Dim>();
  const Shape& to = *node.output()->shape();
  // A -1 stays, since later passes learn from it that the other sizes are not 0.
  const std::vector<Dim> contents = target.facts().contents.value_or(std::vector<Dim>());
  const auto free = std::ranges::find(contents, -1);
  const int free_axis = free == contents.end() ? -1 : static_cast<int>(free - contents.begin());

  ShapeBuilder builder(rw);
  Value* result = nullptr;
  if (const std::optional<Ints> constant = builder.ConstantTarget(from, to, free_axis)) {
    result = rw.Add("Reshape", {data, rw.IntList(*constant)});
  } else if (data->shape() && builder.IsConstantReshape(from, to) && !IsBetweenQuantizers(node)) {
    result = builder.Reshape(data, to);
  }
  return result ? rw.Replace(node.output(), result, SameShape::kByConstruction) : Outcome::kNoMatch;
}

Outcome MakeExpansionConstant(Node& node, Rewriter& rw) {
  const std::optional<Shape>& from = node.input(0)->shape();
  if (node.input(1)->constant() || !from || !node.output()->shape() || IsBetweenQuantizers(node))
    return Outcome::kNoMatch;
  const std::optional<Ints> operand = ConstantInts(ExpandOperand(*from, *node.output()->shape()));
  return operand ? rw.ReplaceNode(node, rw.AddCopy(node, {node.input(0), rw.IntList(*operand)})) : Outcome::kNoMatch;
}

// A number that means the same as `bound` in a Slice that goes forward along an axis of this size.
std::optional<int64_t> ConstantBound(Dim bound, Dim size) {
  if (bound.is_constant()) return bound.constant();
  if (ProvedLessOrEqual(size, bound)) return std::numeric_limits<int64_t>::max();
  return bound.lower_bound() >= 0 ? (bound - size).constant() : std::nullopt;
}

Outcome MakeBoundsConstant(Node& node, Rewriter& rw) {
  const std::optional<Shape>& shape = node.input(0)->shape();
  const std::optional<Ints> axes = node.GetInts("axes");
  const Ints steps = node.Has("steps") ? node.GetInts("steps").value_or(Ints{0}) : Ints();
  if (!shape || !axes || std::ranges::any_of(steps, [](int64_t step) { return step <= 0; })) return Outcome::kNoMatch;
  for (const int slot : {1, 2}) {
    const Value* bounds = node.input(slot);
    if (!bounds || bounds->constant() || !HoldsIntegers(*bounds)) continue;
    Ints numbers;
    for (size_t i = 0; i < axes->size() && i < bounds->facts().contents->size(); ++i) {
      const std::optional<int> axis = NormalizeAxis((*axes)[i], static_cast<int>(shape->size()));
      const auto number = axis ? ConstantBound((*bounds->facts().contents)[i], (*shape)[*axis]) : std::nullopt;
      if (number) numbers.push_back(*number);
    }
    if (numbers.size() == axes->size()) return rw.ReplaceInput(node, slot, rw.IntList(numbers));
  }
  return Outcome::kNoMatch;
}

bool Measures(const Node& node) { return node.Is("Shape") || node.Is("Size"); }

// Whether inference has followed the node exactly, so that its result can be had in any other way.
bool IsArithmetic(const Node& node) {
  if (node.outputs().size() != 1 || !node.output() || !node.output()->facts().contents) return false;
  if (!node.understood() || !node.op().traits.pure || node.inputs().empty()) return false;
  if (node.Is("Identity")) return false;  // One that is left names an output.
  if (Measures(node)) return node.input(0)->shape().has_value();
  absl::flat_hash_set<Dim> symbols;
  for (const Value* input : node.inputs()) {
    if (!input) continue;
    if (!input->facts().contents) return false;
    for (const Dim dim : *input->facts().contents) {
      for (const Dim symbol : SymbolsOf(dim)) symbols.insert(symbol);
    }
  }
  return std::ranges::all_of(*node.output()->facts().contents, [&](Dim dim) {
    return std::ranges::all_of(SymbolsOf(dim), [&](Dim symbol) { return symbols.contains(symbol); });
  });
}

// Computes afresh every integer that the shape arithmetic of one graph hands to the rest. The graph is judged as a
// whole, because the first reader of a size pays for all the others.
class Rebuild {
 public:
  Rebuild(Graph& graph, Rewriter& rw) : rw_(rw) {
    for (Node* node = graph.sink().previous(); node; node = node->previous()) {
      if (!IsArithmetic(*node) || (!HoldsIntegers(*node->output()) && IsReadOutside(*node))) continue;
      nodes_.push_back(node);
      members_.insert(node);
    }
    std::ranges::reverse(nodes_);
  }

  Outcome Run() {
    // Measuring an inner tensor keeps other rules from removing it, so it is the second choice.
    for (const bool prefer_sources : {false, true}) {
      first_new_id_ = rw_.model().num_node_ids();
      const std::vector<Replacement> replacements = Build(prefer_sources);
      const Tally added = CountAdded(replacements);
      const Tally freed = CountFreed(replacements);
      if (added < freed) return Commit(replacements);
      for (const Replacement& replacement : replacements) rw_.RemoveIfDead(replacement.new_value->producer());
      if (freed.inner_measures == 0) break;
    }
    return Outcome::kNoMatch;
  }

 private:
  struct Tally {
    int cost = 0;
    int inner_measures = 0;
    void Add(const Node& node, int node_cost) {
      cost += node_cost;
      inner_measures += Measures(node) && !node.input(0)->is_input() ? 1 : 0;
    }
    bool operator<(const Tally& other) const {
      return std::pair(cost, inner_measures) < std::pair(other.cost, other.inner_measures);
    }
  };

  Outcome Commit(const std::vector<Replacement>& replacements) {
    ShapeBuilder builder(rw_);
    for (const Replacement& replacement : replacements) builder.Remember(*replacement.new_value);
    return rw_.Replace(replacements);
  }

  bool IsReadOutside(const Node& node) const {
    return std::ranges::any_of(node.output()->uses(), [&](const Use& use) { return !members_.contains(use.node); });
  }

  std::vector<Replacement> Build(bool prefer_sources) {
    std::vector<bool> is_wanted;
    for (const Node* node : nodes_) is_wanted.push_back(IsReadOutside(*node));
    ShapeBuilder builder(rw_);
    builder.StartAfresh(prefer_sources);
    std::vector<Replacement> replacements;
    const int64_t budget = kMinBuiltNodes + kMaxBuiltPerNode * std::ssize(nodes_);
    for (size_t i = 0; i < nodes_.size() && rw_.model().num_node_ids() - first_new_id_ < budget; ++i) {
      Node& node = *nodes_[i];
      for (Value* input : node.inputs()) {
        if (!input || input->constant() || members_.contains(input->producer())) continue;
        if (!Measures(node)) {
          builder.Remember(*input);
        } else if (!prefer_sources || !input->has_one_use()) {
          builder.AddSource(*input);
        }
      }
      if (!is_wanted[i]) continue;
      rw_.InsertBefore(node);
      Value& old_value = *node.output();
      const std::vector<Dim>& contents = *old_value.facts().contents;
      Value* value = old_value.rank() == 0 ? builder.Scalar(contents[0]) : builder.List(contents);
      if (value) {
        replacements.push_back({&old_value, value});
      } else {
        builder.Remember(old_value);
      }
    }
    return replacements;
  }

  Tally CountAdded(const std::vector<Replacement>& replacements) const {
    Tally tally;
    absl::flat_hash_set<const Node*> seen;
    std::vector<const Value*> pending;
    for (const Replacement& replacement : replacements) pending.push_back(replacement.new_value);
    while (!pending.empty()) {
      const Node* node = pending.back() ? pending.back()->producer() : nullptr;
      pending.pop_back();
      if (!node || node->id() < first_new_id_ || !seen.insert(node).second) continue;
      tally.Add(*node, 1);
      pending.insert(pending.end(), node->inputs().begin(), node->inputs().end());
    }
    return tally;
  }

  Tally CountFreed(const std::vector<Replacement>& replacements) const {
    absl::flat_hash_map<const Value*, size_t> lost_uses;
    std::vector<const Node*> pending;
    for (const auto& [old_value, new_value] : replacements) {
      pending.push_back(old_value->producer());
      // These two are never freed by a count: the one is freed already, and the other gains readers.
      lost_uses[old_value] = old_value->uses().size();
      lost_uses[new_value] = new_value->uses().size();
    }
    Tally tally;
    while (!pending.empty()) {
      const Node& node = *pending.back();
      pending.pop_back();
      tally.Add(node, node.output() && node.output()->facts().contents ? 1 : kTensorNodeCost);
      for (const Value* input : node.inputs()) {
        if (!input || !input->producer() || ++lost_uses[input] != input->uses().size()) continue;
        if (input->producer()->outputs().size() == 1) pending.push_back(input->producer());
      }
    }
    return tally;
  }

  Rewriter& rw_;
  std::vector<Node*> nodes_;
  absl::flat_hash_set<const Node*> members_;
  int first_new_id_ = 0;
};

// Runs once in a sweep over a graph, at its last measurement.
Outcome ShareShapeArithmetic(Node& node, Rewriter& rw) {
  for (const Node* later = node.next(); !later->is_sink(); later = later->next()) {
    if (Measures(*later)) return Outcome::kNoMatch;
  }
  return Rebuild(node.graph(), rw).Run();
}

}  // namespace

std::vector<Rule> ShapeArithmeticRules() {
  return {
      {"known-contents", {}, FoldKnownContents},
      {"constant-reshape", {"Reshape"}, MakeTargetConstant},
      {"constant-expand", {"Expand"}, MakeExpansionConstant},
      {"constant-slice", {"Slice"}, MakeBoundsConstant},
      {"shared-shapes", {"Shape", "Size"}, ShareShapeArithmetic},
  };
}

}  // namespace ortopt
