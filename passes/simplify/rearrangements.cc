// Chains of Reshape, Transpose and their relatives are rebuilt from their layout, in the fewest nodes. One that cannot
// be shortened may cancel against another, across the operators between them.
#include <algorithm>
#include <numeric>

#include "graph/tensor_ops.h"
#include "passes/match.h"
#include "passes/shape_builder.h"
#include "passes/simplify/shape_rules.h"

namespace ortopt {
namespace {

constexpr int kMaxChainNodes = 8;
constexpr size_t kMaxRegionNodes = 32;
constexpr size_t kMaxUses = 16;
constexpr int64_t kMaxCopiedElements = 4096;
constexpr int64_t kFirstOpsetWithSoftmaxOnOneAxis = 13;

// Every rewrite lowers the sum of these, so none undoes another. A Gemm counts as the MatMul and Add that it is.
constexpr int kNodeCost = 2;
constexpr int kTransposeCost = 3;

int CostOf(const Node& node) { return node.Is("Transpose") ? kTransposeCost : kNodeCost; }
int CostOf(ShapeBuilder::Cost cost) {
  return cost.nodes * kNodeCost + (cost.transposes ? kTransposeCost - kNodeCost : 0);
}

bool Rearranges(const Node& node) {
  const Movement movement = MovementOf(node);
  return (movement == Movement::kReshape || movement == Movement::kTranspose) && !node.Is("Identity");
}

// A way to get some arrangement of a value from further up its chain.
struct Shortcut {
  Value* source = nullptr;
  Layout layout;
  int cost = 0;  // Less that of the nodes that it frees.
  bool adds_transpose = false;
};

struct ChainSearch {
  bool is_freed = true;  // Whether the value loses all its readers.
  bool follows_repeats = false;
  int min_depth = 0;
};

std::optional<Shortcut> BestShortcut(Value& value, const ShapeBuilder& builder, ChainSearch search,
                                     absl::FunctionRef<std::optional<Layout>(const Layout&, const Value&)> arrange) {
  std::optional<Shortcut> best;
  absl::InlinedVector<Value*, kMaxChainNodes> chain = {&value};
  int freed = 0;
  bool frees_transpose = false;
  bool only_reshapes = true;
  for (int depth = 0; depth <= kMaxChainNodes && chain.back()->shape(); ++depth) {
    Value& source = *chain.back();
    std::optional<Layout> layout =
        depth >= search.min_depth ? std::optional(Layout::Of(*source.shape())) : std::nullopt;
    for (int i = depth; layout && i-- > 0;) layout = layout->Through(*chain[i]);
    if (layout) layout = arrange(*layout, source);
    if (const auto cost = layout ? builder.ViewCost(*source.shape(), *layout) : std::nullopt) {
      Shortcut shortcut{&source, *std::move(layout), CostOf(*cost) - freed, cost->transposes && !frees_transpose};
      // At the same cost, going around a shared Reshape lets it go once all its readers have.
      if (!best || shortcut.cost < best->cost || (shortcut.cost == best->cost && only_reshapes)) best = shortcut;
    }

    const Node* node = source.producer();
    if (!node || &node->graph() != &value.graph()) break;
    if (!Rearranges(*node) && !(search.follows_repeats && MovementOf(*node) == Movement::kRepeat)) break;
    search.is_freed &= depth == 0 || source.has_one_use();
    freed += search.is_freed ? CostOf(*node) : 0;
    frees_transpose |= search.is_freed && node->Is("Transpose");
    only_reshapes &= MovementOf(*node) == Movement::kReshape;
    chain.push_back(node->input(0));
  }
  return best;
}

// A Reshape whose target copies no size does not care what shape it is given.
Outcome SkipInnerReshape(Node& node, Rewriter& rw, const ShapeBuilder& builder) {
  const Node* inner = node.input(0)->producer();
  if (!node.Is("Reshape") || !inner || MovementOf(*inner) != Movement::kReshape) return Outcome::kNoMatch;
  const std::optional<std::vector<Dim>>& target = node.input(1)->facts().contents;
  const bool copies_nothing =
      node.GetInt("allowzero") == 1 ||
      (target && std::ranges::all_of(*target, [&](Dim size) { return builder.IsNonZero(size); }));
  if (!copies_nothing) return Outcome::kNoMatch;
  return rw.ReplaceNode(node, rw.AddCopy(node, {inner->input(0), node.input(1)}), SameShape::kByConstruction);
}

Outcome ShortenChain(Node& node, Rewriter& rw) {
  if (IsBetweenQuantizers(node)) return Outcome::kNoMatch;
  Value& result = *node.output();
  const bool keeps_order = !node.Is("Transpose") || std::ranges::is_sorted(node.GetInts("perm").value_or(Ints{1, 0}));
  if (keeps_order && (node.Is("Transpose") || HaveSameShape(node.input(0), &result))) {
    return rw.Replace(&result, node.input(0), SameShape::kByConstruction);
  }
  const Node* inner = node.input(0)->producer();
  const bool may_be_reshape = node.Is("Transpose") && result.shape() && std::ranges::count(*result.shape(), 1) > 0;
  if (!may_be_reshape && (!inner || MovementOf(*inner) == Movement::kNone)) return Outcome::kNoMatch;

  ShapeBuilder builder(rw);
  // No other node can be replaced by a cheaper one on its own.
  const ChainSearch search{.follows_repeats = true, .min_depth = may_be_reshape ? 1 : 2};
  const std::optional<Shortcut> best =
      BestShortcut(result, builder, search, [](const Layout& layout, const Value&) { return layout; });
  const bool goes_around = best && best->cost == 0 && best->source != node.input(0) &&
                           MovementOf(node) == Movement::kReshape && best->layout.IsContiguous() &&
                           builder.IsConstantReshape(*best->source->shape(), *result.shape());
  Value* view = best && (best->cost < 0 || goes_around) ? builder.View(best->source, best->layout) : nullptr;
  return view ? rw.Replace(&result, view) : SkipInnerReshape(node, rw, builder);
}

// Transposes the values of a region by `perm`, or else turns their leading sizes `from` into `to` and keeps the
// `kept` axes after them.
struct Change {
  Ints perm;
  Shape from;
  Shape to;
  int kept = 0;

  static std::optional<Change> Like(const Node& node) {
    if (!node.input(0)->shape() || !node.output()->shape()) return std::nullopt;
    if (node.Is("Transpose")) {
      std::optional<Ints> perm = node.GetInts("perm");
      return perm && !perm->empty() ? std::optional(Change{*std::move(perm)}) : std::nullopt;
    }
    Change change{.from = *node.input(0)->shape(), .to = *node.output()->shape()};
    for (; !change.from.empty() && !change.to.empty() && change.from.back() == change.to.back(); ++change.kept) {
      change.from.pop_back();
      change.to.pop_back();
    }
    return change;
  }

  bool transposes() const { return !perm.empty(); }
  int old_rank() const { return static_cast<int>(transposes() ? perm.size() : from.size() + kept); }
  int new_rank() const { return static_cast<int>(transposes() ? perm.size() : to.size() + kept); }

  Change Inverse() const {
    Change inverse{perm, to, from, kept};
    for (size_t i = 0; i < perm.size(); ++i) inverse.perm[perm[i]] = static_cast<int64_t>(i);
    return inverse;
  }

  // Whether the value has every axis that changes, rather than broadcasting along one.
  bool Covers(const Value* value) const {
    return value && value->rank() == old_rank() && std::equal(from.begin(), from.end(), value->shape()->begin());
  }

  std::optional<int64_t> NewAxis(std::optional<int64_t> old_axis) const {
    const std::optional<int> axis = old_axis ? NormalizeAxis(*old_axis, old_rank()) : std::nullopt;
    if (!axis || *axis < std::ssize(from)) return std::nullopt;
    return transposes() ? std::ranges::find(perm, *axis) - perm.begin() : *axis + new_rank() - old_rank();
  }

  std::optional<Layout> Apply(Layout layout) const {
    if (layout.rank() > old_rank()) return std::nullopt;
    layout.axes.insert(layout.axes.begin(), old_rank() - layout.rank(), Factors());
    if (transposes()) return layout.Transposed(perm);
    const Shape shape = layout.shape();
    Shape before = from;
    Shape after = to;
    for (Shape* whole : {&before, &after}) whole->insert(whole->end(), shape.end() - kept, shape.end());
    std::optional<Layout> changed = layout.Expanded(before);
    if (changed) changed = changed->Reshaped(after);
    for (int axis = 0; changed && axis < new_rank(); ++axis) {
      Factors& factors = changed->axes[axis];
      if (std::ranges::all_of(factors, &Factor::repeats)) factors.clear();
      if (std::ranges::any_of(factors, &Factor::repeats)) return std::nullopt;
    }
    return changed;
  }
};

// What a node needs in order to work on changed values.
struct Passage {
  size_t changed_inputs = 1;  // The first so many.
  std::optional<Attribute> operand;
};

std::optional<Passage> PassageWithAxes(const Node& node, const Change& change, bool must_be_trailing) {
  std::optional<Ints> axes = node.GetInts("axes");
  if (!axes || axes->empty()) return std::nullopt;
  for (int64_t& axis : *axes) {
    axis = change.NewAxis(axis).value_or(-1);
    if (axis < (must_be_trailing ? std::max<int64_t>(change.new_rank() - std::ssize(*axes), 0) : 0))
      return std::nullopt;
  }
  return Passage{1, Attribute{"axes", *std::move(axes)}};
}

std::optional<Passage> PassageOfPad(const Node& node, const Ints& perm) {
  const std::optional<Ints> pads = node.GetInts("pads");
  if (!pads || pads->size() != 2 * perm.size() || node.Has("axes") || node.GetString("mode") != "constant") return {};
  Ints moved;
  for (const size_t side : {size_t{0}, perm.size()}) {
    for (const int64_t axis : perm) moved.push_back((*pads)[side + axis]);
  }
  return Passage{1, Attribute{"pads", std::move(moved)}};
}

// Whether Gemm(a, b, c) is MatMul(a, b) + c for an `a` of any rank, at no cost in weights.
bool IsLinearLayer(const Node& gemm) {
  const Value& b = *gemm.input(1);
  const Value* c = gemm.input(2);
  const bool adds_to_rows = !c || (c->rank() && (*c->rank() < 2 || (*c->shape())[0] == 1));
  return gemm.GetInt("transA") == 0 && gemm.GetFloat("alpha") == 1 && gemm.GetFloat("beta") == 1 && adds_to_rows &&
         (gemm.GetInt("transB") == 0 || (b.constant() && b.has_one_use()));
}

std::optional<Passage> PassageOfProduct(const Node& node, const Change& change) {
  const int b_rank = node.input(1)->rank().value_or(0);
  if (change.transposes()) {
    const bool keeps_columns = change.perm.back() == change.old_rank() - 1 && change.Covers(node.input(0));
    const bool is_half = node.output()->dtype() == DType::kFloat16;  // It would undo half-transpose.
    return keeps_columns && b_rank == 2 && node.Is("MatMul") && !is_half ? std::optional(Passage()) : std::nullopt;
  }
  if (change.kept == 0 || change.new_rank() < 2 || node.input(0)->rank() < 2) return {};
  if (node.Is("Gemm")) return change.new_rank() > 2 && IsLinearLayer(node) ? std::optional(Passage()) : std::nullopt;
  if (b_rank == 2) return Passage();
  // ONNX Runtime 1.16 does not broadcast along a batch axis that is empty.
  const bool same_batches = change.Covers(node.input(0)) && change.Covers(node.input(1));
  return change.kept >= 2 && same_batches ? std::optional(Passage{2}) : std::nullopt;
}

// Reductions and Softmax are fastest along the last axes, and norms are fused there, so they never leave them.
std::optional<Passage> PassageOf(const Node& node, const Change& change) {
  if (!node.understood() || node.outputs().empty() || node.is_sink()) return std::nullopt;
  const auto is_plain = [&](const Value* value) { return change.Covers(value) && value->uses().size() <= kMaxUses; };
  const auto is_dequantized = [](const Value* value) { return ProducedBy(value, "DequantizeLinear") != nullptr; };
  if (node.inputs().size() > kMaxUses || !std::ranges::all_of(node.outputs(), is_plain) ||
      std::ranges::any_of(node.inputs(), is_dequantized)) {
    return std::nullopt;
  }
  if (BroadcastsFreely(node)) return Passage{node.Is("Clip") ? 1 : node.inputs().size()};
  if (node.Is("MatMul") || node.Is("Gemm")) return PassageOfProduct(node, change);
  if (node.Is("Slice")) return PassageWithAxes(node, change, false);
  if (node.Is("Pad")) return change.transposes() ? PassageOfPad(node, change.perm) : std::nullopt;
  if (node.op().name.starts_with("Reduce") && node.GetInt("keepdims") == 1) return PassageWithAxes(node, change, true);

  const bool normalizes = node.Is("Softmax") || node.Is("LogSoftmax") || node.Is("LayerNormalization");
  const bool gathers_list = node.Is("Gather") && node.input(1)->rank() == 1;
  if (!normalizes && !gathers_list && !node.Is("Concat") && !node.Is("Split")) return std::nullopt;
  const std::optional<int64_t> axis = change.NewAxis(node.GetInt("axis"));
  if (!axis) return std::nullopt;
  if (gathers_list && *axis == change.new_rank() - 1) return std::nullopt;  // It would copy single elements.
  if (normalizes) {
    const bool has_one_axis =
        !node.Is("LayerNormalization") && node.graph().model().opset() >= kFirstOpsetWithSoftmaxOnOneAxis;
    const bool was_last = NormalizeAxis(*node.GetInt("axis"), change.old_rank()) == change.old_rank() - 1;
    const auto is_vector = [](const Value* value) { return !value || value->rank() == 1; };
    if (*axis != change.new_rank() - 1 || !(has_one_axis || was_last)) return std::nullopt;
    if (!is_vector(node.input(1)) || !is_vector(node.input(2))) return std::nullopt;
  }
  return Passage{node.Is("Concat") ? node.inputs().size() : 1, Attribute{"axis", *axis}};
}

// Connected nodes that are to work on changed values. Each value that enters is changed, and each that leaves is
// changed back; the region is worth it if that cancels more than it adds.
class Region {
 public:
  struct Member {
    Node* node;
    Passage passage;
  };

  Region(std::span<const Member> members, const Change& change, Dim root_size, Rewriter& rw)
      : members_(members.begin(), members.end()), change_(change), root_size_(root_size), rw_(rw), builder_(rw) {
    std::ranges::sort(members_, [](const Member& a, const Member& b) { return a.node->Precedes(*b.node); });
  }

  // Nothing if the change is impossible, or might be slower.
  std::optional<int> Plan() {
    if (!LooksPromising()) return std::nullopt;
    for (const auto& [node, passage] : members_) {
      for (Value* input : node->inputs().first(passage.changed_inputs)) {
        if (!Find(input->producer()) && !entries_.contains(input) && !PlanEntry(*input)) return std::nullopt;
      }
      if (!std::ranges::all_of(node->outputs(), [&](Value* output) { return PlanExits(*output); })) return std::nullopt;
    }
    return cost_;
  }

  Outcome Build() {
    absl::flat_hash_map<const Value*, Value*> changed;
    std::vector<Replacement> replacements;
    for (const auto& [node, passage] : members_) {
      rw_.InsertBefore(*node);
      std::vector<Value*> inputs(node->inputs().begin(), node->inputs().end());
      for (Value*& input : std::span(inputs).first(passage.changed_inputs)) {
        Value*& known = changed[input];
        if (!known) known = BuildEntry(*input);
        if (!(input = known)) return Outcome::kNoMatch;
      }
      const Node& copy = BuildMember(*node, passage, std::move(inputs));
      for (const Value* output : node->outputs()) {
        Value* value = changed[output] = copy.output(output->output_slot());
        if (value->shape() != ChangedShape(*output)) return Outcome::kNoMatch;
        for (const auto& [old_value, layout] : exits_[output]) {
          replacements.push_back({old_value, builder_.View(value, layout)});
        }
      }
    }
    return rw_.Replace(replacements);
  }

 private:
  const Member* Find(const Node* node) const {
    const auto found = std::ranges::find(members_, node, &Member::node);
    return found == members_.end() ? nullptr : &*found;
  }

  bool IsInside(const Use& use) const {
    const Member* member = Find(use.node);
    return member && use.slot < static_cast<int>(member->passage.changed_inputs);
  }

  // Whether more of the border could cancel than could not, which takes no layouts to tell.
  bool LooksPromising() const {
    const auto cancels = [&](const Node& node) {
      return Rearranges(node) && node.Is("Transpose") == change_.transposes();
    };
    int balance = 0;
    absl::flat_hash_set<const Value*> seen;
    for (const auto& [node, passage] : members_) {
      for (const Value* input : node->inputs().first(passage.changed_inputs)) {
        const Node* producer = input->producer();
        if (input->constant() || Find(producer) || !seen.insert(input).second) continue;
        balance += producer && Rearranges(*producer) ? cancels(*producer) : -change_.Covers(input);
      }
      for (const Value* output : node->outputs()) {
        const auto is_plain = [&](const Use& use) { return !IsInside(use) && !Rearranges(*use.node); };
        balance += std::ranges::count_if(output->uses(), [&](const Use& use) { return cancels(*use.node); });
        balance -= std::ranges::any_of(output->uses(), is_plain);
      }
    }
    return balance > 0;
  }

  std::optional<Shape> ChangedShape(const Value& value) const {
    const std::optional<Layout> layout = change_.Apply(Layout::Of(*value.shape()));
    return layout ? std::optional(layout->shape()) : std::nullopt;
  }

  // A Transpose that is added must not be larger than the one that goes.
  bool Pay(int cost, bool adds_transpose, const Value& value) {
    cost_ += cost;
    return !adds_transpose || (change_.transposes() && ProvedLessOrEqual(ElementCount(*value.shape()), root_size_));
  }

  bool PlanEntry(Value& value) {
    const auto arrange = [&](const Layout& layout, const Value& source) -> std::optional<Layout> {
      std::optional<Layout> changed = Find(source.producer()) ? std::nullopt : change_.Apply(layout);
      if (!changed || change_.Covers(&value)) return changed;
      // Broadcasting supplies leading axes.
      Layout trimmed = *changed;
      while (trimmed.rank() > *source.rank() && trimmed.axes.front().empty()) trimmed.axes.erase(trimmed.axes.begin());
      return trimmed == Layout::Of(*source.shape()) ? trimmed : changed;
    };
    const bool is_freed = std::ranges::all_of(value.uses(), [&](const Use& use) { return IsInside(use); });
    const std::optional<Shortcut> best = BestShortcut(value, builder_, {.is_freed = is_freed}, arrange);
    if (!best) return false;
    entries_[&value] = *best;
    const TensorPtr& constant = value.constant();
    if (constant && (is_freed || constant->num_elements() <= kMaxCopiedElements)) return true;
    return Pay(best->cost, best->adds_transpose, value);
  }

  bool PlanExits(Value& value) {
    const auto is_inside = [&](const Use& use) { return IsInside(use); };
    if (change_.transposes() && std::ranges::all_of(value.uses(), is_inside)) return true;
    const std::optional<Shape> shape = ChangedShape(value);
    const std::optional<Layout> back = shape ? change_.Inverse().Apply(Layout::Of(*shape)) : std::nullopt;
    if (!back) return false;
    bool is_needed = false;
    for (const Use& use : value.uses()) {
      if (IsInside(use)) continue;
      Node& reader = *use.node;
      const bool merges = use.slot == 0 && &reader.graph() == &value.graph() && Rearranges(reader);
      const std::optional<Layout> layout = merges ? back->Through(*reader.output()) : std::nullopt;
      const auto cost = layout ? builder_.ViewCost(*shape, *layout) : std::nullopt;
      if (cost && CostOf(*cost) <= CostOf(reader)) {
        cost_ += CostOf(*cost) - CostOf(reader);
        exits_[&value].emplace_back(reader.output(), *layout);
      } else if (Find(&reader)) {
        return false;
      } else {
        is_needed = true;
      }
    }
    if (!is_needed) return true;
    exits_[&value].emplace_back(&value, *back);
    const auto cost = builder_.ViewCost(*shape, *back);
    return cost && Pay(CostOf(*cost), cost->transposes, value);
  }

  Value* BuildEntry(const Value& value) {
    const Shortcut& entry = entries_.at(&value);
    const TensorPtr& constant = value.constant();
    if (!constant || entry.layout == Layout::Of(*entry.source->shape()))
      return builder_.View(entry.source, entry.layout);
    const std::optional<Ints> dims = ConstantInts(entry.layout.shape());
    if (!dims) return nullptr;
    Ints padded = constant->dims();
    padded.insert(padded.begin(), change_.old_rank() - padded.size(), 1);
    const TensorPtr moved = change_.transposes() ? Transposed(Reshaped(constant, padded), change_.perm) : constant;
    return rw_.Constant(Reshaped(moved, *dims), value.name);
  }

  Node& BuildMember(const Node& node, const Passage& passage, std::vector<Value*> inputs) {
    if (node.Is("Gemm")) {
      Value* b = inputs[1];
      if (node.GetInt("transB") != 0) b = rw_.Constant(Transposed(b->constant(), {1, 0}), b->name);
      Value* product = rw_.Add("MatMul", {inputs[0], b});
      return *(node.input(2) ? rw_.Add("Add", {product, node.input(2)}) : product)->producer();
    }
    if (!passage.operand) return rw_.AddCopy(node, std::move(inputs));
    Attributes attributes = node.attributes();
    std::erase_if(attributes, [&](const Attribute& attribute) { return attribute.name == passage.operand->name; });
    attributes.push_back(*passage.operand);
    return rw_.AddNode(node.op().name, std::move(inputs), attributes, static_cast<int>(node.outputs().size()));
  }

  std::vector<Member> members_;
  const Change& change_;
  Dim root_size_;
  Rewriter& rw_;
  ShapeBuilder builder_;
  int cost_ = 0;
  absl::flat_hash_map<const Value*, Shortcut> entries_;
  absl::flat_hash_map<const Value*, std::vector<std::pair<Value*, Layout>>> exits_;
};

// Whether this may be where a rotary embedding joins its two halves. It is fused only on the last axis, up to rank 4.
bool JoinsRotatedHalves(const Node& node) {
  return node.Is("Concat") && (ProducedBy(node.input(0), "Neg") || ProducedBy(node.input(0), "Sub")) && node.input(1) &&
         IsFloat(node.input(0)->dtype()) && HaveSameShape(node.input(0), node.input(1));
}

// The nodes that the change can pass, nearest to `root` first.
std::vector<Region::Member> Flood(const Node& root, const Change& change) {
  std::vector<Region::Member> members;
  const bool hides_rotation =
      change.transposes() ? change.perm.back() != std::ssize(change.perm) - 1 : root.output()->rank() > 4;
  const auto visit = [&](Node* node) {
    if (!node || &node->graph() != &root.graph() || members.size() == kMaxRegionNodes) return;
    if (hides_rotation && JoinsRotatedHalves(*node)) return;
    if (std::ranges::count(members, node, &Region::Member::node) > 0) return;
    if (std::optional<Passage> passage = PassageOf(*node, change)) members.push_back({node, *std::move(passage)});
  };
  visit(root.input(0)->producer());
  for (size_t i = 0; i < members.size(); ++i) {
    const Node& node = *members[i].node;
    for (const Value* input : node.inputs().first(members[i].passage.changed_inputs)) visit(input->producer());
    for (const Value* output : node.outputs()) {
      std::vector<Node*> readers;
      for (const Use& use : output->uses()) readers.push_back(use.node);
      std::ranges::sort(readers, {}, &Node::id);
      std::ranges::for_each(readers, visit);
    }
  }
  return members;
}

Outcome CancelAcross(Node& node, Rewriter& rw) {
  const std::optional<Change> change = Change::Like(node);
  if (!change) return Outcome::kNoMatch;
  const std::vector<Region::Member> members = Flood(node, *change);
  // Regions of a few sizes are tried, the largest first.
  for (size_t size = members.size(); size > 0; size = size > 4 ? size / 2 : size - 1) {
    Region region({members.data(), size}, *change, ElementCount(*node.output()->shape()), rw);
    // A lesser gain would not pay for pulling a norm apart.
    if (region.Plan().value_or(0) <= -kNodeCost) return region.Build();
  }
  return Outcome::kNoMatch;
}

}  // namespace

bool IsBetweenQuantizers(const Node& node) {
  const Node* reader = SoleReader(node.output());
  return reader && reader->Is("QuantizeLinear") && ProducedBy(node.input(0), "DequantizeLinear");
}

std::vector<Rule> RearrangementRules() {
  return {
      {"movement-chain", {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}, ShortenChain},
      {"cancel-transposes", {"Transpose"}, CancelAcross},
      {"cancel-reshapes", {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}, CancelAcross},
  };
}

}  // namespace ortopt
