#include "passes/simplify/fold_constants.h"

#include <algorithm>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "graph/evaluate.h"
#include "graph/tensor_ops.h"

namespace ortopt {
namespace {

// A result this small takes no more room than the node that it replaces.
constexpr int64_t kFreeGrowthBytes = 128;
// Bounds the work at each node.
constexpr size_t kMaxGroupNodes = 16;
// More 8-bit or 4-bit integers than this, cast to floats, are a quantized weight.
constexpr int64_t kMaxDequantizedElements = 256;

bool Dequantizes(const Node& node, const TensorPtr& input, const TensorPtr& output) {
  return (node.Is("Cast") || node.Is("CastLike")) && BitWidth(input->dtype()) <= 8 && input->dtype() != DType::kBool &&
         IsFloat(output->dtype()) && input->num_elements() > kMaxDequantizedElements;
}

// On a CPU the runtime computes a chain of float16 nodes in float, and rounds once. So does folding, for small tensors.
class Evaluator {
 public:
  std::optional<std::vector<TensorPtr>> Run(const Node& node, std::vector<TensorPtr> inputs) {
    std::optional<std::vector<TensorPtr>> outputs = Evaluate(node, inputs);
    const auto is_small = [](const TensorPtr& tensor) { return !tensor || tensor->num_elements() <= kMaxUnrounded; };
    if (!outputs || outputs->size() != 1 || outputs->front()->dtype() != DType::kFloat16 ||
        !is_small(outputs->front()) || !std::ranges::all_of(inputs, is_small)) {
      return outputs;
    }
    bool any_rounded = false;
    for (TensorPtr& input : inputs) {
      if (!input || input->dtype() != DType::kFloat16) continue;
      const auto found = unrounded_.find(input);
      any_rounded |= found != unrounded_.end();
      input = found != unrounded_.end() ? found->second : Converted(input, DType::kFloat);
    }
    // What a Cast rounds stays rounded.
    const auto wide = node.Is("CastLike") ? std::nullopt : Evaluate(node, inputs);
    if (!wide || wide->front()->dtype() != DType::kFloat) return outputs;
    if (any_rounded) outputs->front() = Converted(wide->front(), DType::kFloat16);
    unrounded_.emplace(outputs->front(), wide->front());
    return outputs;
  }

 private:
  static constexpr int64_t kMaxUnrounded = 1 << 14;

  absl::flat_hash_map<TensorPtr, TensorPtr> unrounded_;
};

// Nodes that are folded together. One alone may grow the model where several do not: a large Expand under a Slice, or
// three Slices that share out one weight.
class Group {
 public:
  Group(const absl::flat_hash_set<const Node*>& too_large, Evaluator& evaluator)
      : too_large_(too_large), evaluator_(evaluator) {}

  // Evaluates the node, and first those of its producers that were too large to fold alone.
  bool AddRoot(Node& node) {
    if (std::ranges::count(roots_, &node) > 0) return true;
    roots_.push_back(&node);
    return Add(node, 0);
  }

  // Adds the other readers of the constant that takes the most room.
  bool AddSiblings() {
    const Value* largest = nullptr;
    for (const Value* input : roots_[0]->inputs()) {
      if (!input || !input->constant()) continue;
      if (!largest || input->constant()->num_bytes() > largest->constant()->num_bytes()) largest = input;
    }
    if (!largest || largest->has_one_use() || largest->uses().size() > kMaxGroupNodes) return false;
    std::vector<Node*> readers;
    for (const Use& use : largest->uses()) readers.push_back(use.node);
    std::ranges::sort(readers, {}, &Node::id);
    return std::ranges::all_of(readers, [&](Node* reader) { return !reader->is_sink() && AddRoot(*reader); });
  }

  // The values to replace.
  std::vector<Value*> Outputs() const {
    std::vector<Value*> outputs;
    for (const Node* root : roots_) {
      for (Value* output : root->outputs()) {
        if (output && !output->uses().empty()) outputs.push_back(output);
      }
    }
    return outputs;
  }

  const TensorPtr& TensorOf(const Value* value) const { return results_.at(value); }

  // The constant input that `output` merely repeats, if there is one.
  Value* Original(const Value* output) const {
    Value* input = output->producer()->input(0);
    return input && input->constant() == TensorOf(output) ? input : nullptr;
  }

  int64_t Growth() const {
    int64_t growth = 0;
    absl::flat_hash_map<const Value*, int64_t> lost_uses;
    for (const Value* output : Outputs()) {
      lost_uses[output] = std::ssize(output->uses());
      if (const Value* original = Original(output)) {
        --lost_uses[original];
      } else {
        growth += TensorOf(output)->num_bytes();
      }
    }
    const auto is_dead = [&](const Value* value) { return !value || lost_uses[value] >= std::ssize(value->uses()); };
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      if (!std::ranges::all_of((*node)->outputs(), is_dead)) continue;
      for (const Value* input : (*node)->inputs()) {
        if (input && ++lost_uses[input] == std::ssize(input->uses()) && input->constant()) {
          growth -= input->constant()->num_bytes();
        }
      }
    }
    return growth;
  }

  bool dequantizes() const { return dequantizes_; }

 private:
  bool Add(Node& node, size_t depth) {
    if (std::ranges::count(nodes_, &node) > 0) return true;
    if (nodes_.size() + depth >= kMaxGroupNodes || !CanEvaluate(node)) return false;
    std::vector<TensorPtr> inputs;
    for (const Value* input : node.inputs()) {
      if (input && !input->constant() &&
          !(too_large_.contains(input->producer()) && Add(*input->producer(), depth + 1))) {
        return false;
      }
      inputs.push_back(!input ? nullptr : input->constant() ? input->constant() : TensorOf(input));
    }
    const std::optional<std::vector<TensorPtr>> outputs = evaluator_.Run(node, inputs);
    if (!outputs) return false;
    for (size_t slot = 0; slot < outputs->size(); ++slot) results_[node.output(slot)] = (*outputs)[slot];
    dequantizes_ |= Dequantizes(node, inputs[0], outputs->front());
    nodes_.push_back(&node);
    return true;
  }

  const absl::flat_hash_set<const Node*>& too_large_;
  Evaluator& evaluator_;
  std::vector<Node*> roots_;
  std::vector<Node*> nodes_;  // Each after its producers.
  absl::flat_hash_map<const Value*, TensorPtr> results_;
  bool dequantizes_ = false;
};

int64_t WeightBytes(Model& model) {
  int64_t bytes = 0;
  ForEachGraph(model.graph(), [&](Graph& graph) {
    for (const Value* value : graph.initializers()) {
      if (value->initializer()) bytes += value->initializer()->num_bytes();
    }
  });
  return bytes;
}

class Folder {
 public:
  explicit Folder(FoldLimits limits) : limits_(limits) {}

  Outcome Fold(Node& node, Rewriter& rw) {
    const auto is_known = [&](const Value* input) {
      return !input || input->constant() || too_large_.contains(input->producer());
    };
    // An Identity that is still there gives a graph output its name, and the writer would put it back.
    if (node.inputs().empty() || node.Is("Identity") || !std::ranges::all_of(node.inputs(), is_known)) {
      return Outcome::kNoMatch;
    }
    Group group(too_large_, evaluator_);
    if (!group.AddRoot(node)) return Outcome::kNoMatch;
    if (group.dequantizes()) return rw.Decline("quantized weights stay quantized");

    FillInLimits(rw.model());
    const int64_t growth_alone = group.Growth();
    if (!Allows(growth_alone) && !(group.AddSiblings() && !group.dequantizes() && Allows(group.Growth()))) {
      too_large_.insert(&node);
      return rw.Decline("the result would add %d bytes; the limit is %d for one node, and %d are left in all",
                        growth_alone, *limits_.max_growth_bytes, *limits_.max_total_growth_bytes - total_growth_);
    }

    const int64_t growth = group.Growth();
    std::vector<Replacement> replacements;
    for (Value* output : group.Outputs()) {
      Value* original = group.Original(output);
      replacements.push_back({output, original ? original : rw.Constant(group.TensorOf(output))});
    }
    const Outcome outcome = rw.Replace(replacements, SameShape::kByConstruction);
    if (outcome == Outcome::kRewritten && (growth < 0 || growth > kFreeGrowthBytes)) {
      total_growth_ = std::max<int64_t>(total_growth_ + growth, 0);
    }
    return outcome;
  }

 private:
  void FillInLimits(Model& model) {
    if (limits_.max_growth_bytes && limits_.max_total_growth_bytes) return;
    const int64_t weights = WeightBytes(model);
    const int64_t each = limits_.max_growth_bytes.value_or(std::clamp<int64_t>(weights / 200, 16 << 10, 1 << 20));
    const int64_t total = std::max(weights / 50, std::min(each, INT64_MAX / 4) * 4);
    limits_ = {each, limits_.max_total_growth_bytes.value_or(total)};
  }

  bool Allows(int64_t growth) const {
    return growth <= kFreeGrowthBytes ||
           growth <= std::min(*limits_.max_growth_bytes, *limits_.max_total_growth_bytes - total_growth_);
  }

  FoldLimits limits_;
  Evaluator evaluator_;
  int64_t total_growth_ = 0;
  absl::flat_hash_set<const Node*> too_large_;
};

}  // namespace

std::vector<Rule> FoldConstantRules(FoldLimits limits) {
  const auto folder = std::make_shared<Folder>(limits);
  return {{"fold-constants", {}, [folder](Node& node, Rewriter& rw) { return folder->Fold(node, rw); }}};
}

}  // namespace ortopt
