// Nodes that hand on their input unchanged, casts that lose nothing, and outputs that nothing reads.
#include <algorithm>
#include <array>

#include "absl/container/flat_hash_map.h"
#include "graph/purity.h"
#include "passes/match.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

Outcome Bypass(Node& node, Rewriter& rw) {
  return rw.Replace(node.output(), node.input(0), SameShape::kByConstruction);
}

bool AllAre(const std::optional<Ints>& numbers, int64_t wanted) {
  return numbers && std::ranges::count(*numbers, wanted) == std::ssize(*numbers);
}

// Finds whether a value is an output of its own graph, without going through many uses more than once.
class OutputSlots {
 public:
  explicit OutputSlots(const Model&) {}

  bool IsOutput(const Value& value) {
    const Node& sink = value.graph().sink();
    if (const auto slot = slots_.find(&value); slot != slots_.end() && sink.input(slot->second) == &value) return true;
    const auto use = std::ranges::find(value.uses(), &sink, &Use::node);
    if (use == value.uses().end()) return false;
    slots_[&value] = use->slot;
    return true;
  }

 private:
  absl::flat_hash_map<const Value*, int> slots_;
};

// Each output of a graph needs a node of that graph to give it its name. Only such an Identity stays.
Outcome DropIdentity(Node& node, Rewriter& rw) {
  const Value* x = node.input(0);
  const auto names_an_output = [&](const Use& use) { return use.node == &node.graph().sink(); };
  const std::vector<Use> uses(node.output()->uses().begin(), node.output()->uses().end());
  if (std::ranges::none_of(uses, names_an_output)) return Bypass(node, rw);
  if (x->producer() && &x->graph() == &node.graph() && !rw.Shared<OutputSlots>().IsOutput(*x)) {
    return Bypass(node, rw);
  }
  Outcome outcome = Outcome::kNoMatch;
  for (const Use& use : uses) {
    if (!names_an_output(use))
      outcome = rw.ReplaceInput(*use.node, use.slot, node.input(0), SameShape::kByConstruction);
  }
  return outcome;
}

// Outside training. The node stays while its mask is read.
Outcome DropDropout(Node& node, Rewriter& rw) {
  if (!IsPure(node) || !node.output() || node.output()->uses().empty()) return Outcome::kNoMatch;
  return Bypass(node, rw);
}

Outcome DropIdleResize(Node& node, Rewriter& rw) {
  // These modes move the samples even at a scale of 1.
  if (node.GetString("coordinate_transformation_mode").starts_with("tf_")) return Outcome::kNoMatch;
  const Value* scales = node.FindInput("scales");
  const bool by_sizes = node.Has("sizes") && (!scales || (scales->shape() && ElementCount(*scales->shape()) == 0));
  const bool idle = by_sizes ? HaveSameShape(node.input(0), node.output()) &&
                                   node.GetString("keep_aspect_ratio_policy").find("not_") == std::string_view::npos
                             : UniformNumber(scales) == 1;
  return idle ? Bypass(node, rw) : Outcome::kNoMatch;
}

Outcome DropIdlePad(Node& node, Rewriter& rw) {
  return AllAre(node.GetInts("pads"), 0) ? Bypass(node, rw) : Outcome::kNoMatch;
}

// A window of one element that visits every position.
Outcome DropIdlePool(Node& node, Rewriter& rw) {
  const bool idle = node.outputs().size() == 1 && AllAre(node.GetInts("kernel_shape"), 1) &&
                    AllAre(node.GetInts("strides").value_or(Ints{}), 1) &&
                    AllAre(node.GetInts("pads").value_or(Ints{}), 0);
  return idle ? Bypass(node, rw) : Outcome::kNoMatch;
}

// A reduction that keeps the shape reduces only axes of size 1.
Outcome DropIdleReduction(Node& node, Rewriter& rw) {
  return HaveSameShape(node.input(0), node.output()) ? Bypass(node, rw) : Outcome::kNoMatch;
}

// Indices [[0], [1], ..., [n - 1]] overwrite every row.
Outcome DropFullScatter(Node& node, Rewriter& rw) {
  constexpr int64_t kMaxRows = 1 << 16;
  const TensorPtr& indices = node.input(1)->constant();
  if (!indices || indices->rank() != 2 || indices->dims()[1] != 1 || indices->num_elements() > kMaxRows) {
    return Outcome::kNoMatch;
  }
  if (node.Has("reduction") && node.GetString("reduction") != "none") return Outcome::kNoMatch;
  const std::optional<Ints> rows = HaveSameShape(node.input(0), node.input(2)) ? ReadInts(*indices) : std::nullopt;
  int64_t next = 0;
  if (!rows || !std::ranges::all_of(*rows, [&](int64_t row) { return row == next++; })) return Outcome::kNoMatch;
  return rw.Replace(node.output(), node.input(2));
}

// Only for operators whose other outputs do not depend on which are asked for. BatchNormalization's and the attention
// kernels' do.
Outcome DropUnusedOutputs(Node& node, Rewriter&) {
  int count = static_cast<int>(node.outputs().size());
  while (count > 1 && (!node.output(count - 1) || node.output(count - 1)->uses().empty())) --count;
  if (count == std::ssize(node.outputs())) return Outcome::kNoMatch;
  node.EraseOutputs([&](int slot) { return slot >= count; });
  return Outcome::kRewritten;
}

Outcome DropIdleCast(Node& node, Rewriter& rw) {
  const DType from = node.input(0)->dtype();
  // Saturation turns the infinities of a float8 type into numbers.
  if (from == DType::kUnknown || from == DType::kFloat8E5M2 || from != node.output()->dtype()) return Outcome::kNoMatch;
  return Bypass(node, rw);
}

// Other types have their own ways to round, saturate or print, which depend on the type that is cast from.
bool IsPlainNumber(DType dtype) { return IsFloat(dtype) || IsInteger(dtype) || dtype == DType::kBool; }

// A cast that loses nothing makes no difference to the next one.
Outcome SkipLosslessCast(Node& node, Rewriter& rw) {
  const Node* inner = ProducedBy(node.input(0), "Cast");
  if (!inner) return Outcome::kNoMatch;
  Value* x = inner->input(0);
  const DType middle = inner->output()->dtype();
  const DType to = node.output()->dtype();
  if (!std::ranges::all_of(std::array{x->dtype(), middle, to}, IsPlainNumber) || !IsLosslessCast(x->dtype(), middle)) {
    return Outcome::kNoMatch;
  }
  if (x->dtype() == to) return rw.Replace(node.output(), x, SameShape::kByConstruction);
  // An integer that is out of range wraps, and a float need not.
  if (IsFloat(middle) && !IsFloat(x->dtype()) && IsInteger(to) && !IsLosslessCast(x->dtype(), to)) {
    return Outcome::kNoMatch;
  }
  return rw.ReplaceNode(node, rw.AddCopy(node, {x}), SameShape::kByConstruction);
}

Outcome ResolveCastLike(Node& node, Rewriter& rw) {
  const DType to = node.input(1)->dtype();
  if (to == DType::kUnknown) return Outcome::kNoMatch;
  Attributes attributes = node.attributes();
  attributes.push_back({"to", static_cast<int64_t>(to)});
  return rw.Replace(node.output(), rw.Add("Cast", {node.input(0)}, attributes), SameShape::kByConstruction);
}

Outcome MeasureBeforeCast(Node& node, Rewriter& rw) {
  const Node* cast = ProducedBy(node.input(0), "Cast");
  if (!cast) return Outcome::kNoMatch;
  return rw.ReplaceNode(node, rw.AddCopy(node, {cast->input(0)}), SameShape::kByConstruction);
}

}  // namespace

std::vector<Rule> IdleNodeRules() {
  return {
      {"identity", {"Identity"}, DropIdentity},
      {"dropout", {"Dropout"}, DropDropout},
      {"idle-cast", {"Cast"}, DropIdleCast},
      {"cast-chain", {"Cast"}, SkipLosslessCast},
      {"cast-like", {"CastLike"}, ResolveCastLike},
      {"shape-of-cast", {"Shape", "Size"}, MeasureBeforeCast},
      {"idle-resize", {"Resize", "Upsample"}, DropIdleResize},
      {"idle-pad", {"Pad"}, DropIdlePad},
      {"idle-pool", {"MaxPool", "AveragePool"}, DropIdlePool},
      {"idle-reduction", {"ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin"}, DropIdleReduction},
      {"full-scatter", {"ScatterND"}, DropFullScatter},
      {"unused-outputs",
       {"Dropout", "MaxPool", "LayerNormalization", "Unique", "LSTM", "GRU", "RNN"},
       DropUnusedOutputs},
  };
}

}  // namespace ortopt
