// A tensor is not written out where its reader would broadcast it anyway.
#include <algorithm>

#include "passes/emit.h"
#include "passes/match.h"
#include "passes/shape_builder.h"
#include "passes/simplify/shape_rules.h"

namespace ortopt {
namespace {

// Whether `value` is a smaller tensor, broadcast.
bool IsExpanded(const Value* value) {
  const Node* node = value ? value->producer() : nullptr;
  if (!node || !value->shape()) return false;
  if (node->Is("Expand")) return true;
  return node->Is("Tile") && node->input(0)->shape() &&
         std::ranges::equal(*node->input(0)->shape(), *value->shape(), [](Dim a, Dim b) { return a == b || a == 1; });
}

Value* Compact(const Value* expanded) { return expanded->producer()->input(0); }

// Whether the node's result keeps its shape if input `slot` has this one.
bool BroadcastsAnyway(const Node& node, size_t slot, const std::optional<Shape>& compact) {
  Shape result;
  for (size_t i = 0; i < node.inputs().size(); ++i) {
    if (!node.input(i)) continue;
    const std::optional<Shape>& shape = i == slot ? compact : node.input(i)->shape();
    if (!shape) return false;
    if (shape->size() > result.size()) result.insert(result.begin(), shape->size() - result.size(), 1);
    std::transform(shape->rbegin(), shape->rend(), result.rbegin(), result.rbegin(), Broadcast);
  }
  return result == node.output()->shape();
}

// Whether no more nodes are left once an Expand has moved below `reader`, and below its other reader in turn.
bool CanSink(const Value& expanded, const Node& reader) {
  if (&expanded.graph() != &reader.graph() || expanded.uses().size() > 2) return false;
  const Node* next = SoleReader(reader.output());
  return std::ranges::all_of(expanded.uses(), [&](const Use& use) {
    return use.node == &reader || (use.node == next && BroadcastsFreely(*next));
  });
}

// f(Expand(x, s), y) = Expand(f(x, y), s), which does less work, and the Expand goes if y has those sizes.
Outcome BroadcastInstead(Node& node, Rewriter& rw) {
  constexpr size_t kMaxOperands = 8;
  if (!node.op().traits.elementwise || node.inputs().size() > kMaxOperands) return Outcome::kNoMatch;
  if (std::ranges::none_of(node.inputs(), IsExpanded) || !BroadcastsFreely(node)) return Outcome::kNoMatch;
  std::vector<Value*> inputs = InputsOf(node);
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    if (!IsExpanded(inputs[slot]) || !BroadcastsAnyway(node, slot, Compact(inputs[slot])->shape())) continue;
    inputs[slot] = Compact(inputs[slot]);
    return rw.ReplaceNode(node, rw.AddCopy(node, std::move(inputs)));
  }
  for (Value*& input : inputs) {
    if (!IsExpanded(input) || !CanSink(*input, node) || (node.Is("Clip") && input != node.input(0))) continue;
    // An Expand to nothing hides elements that the node may fail on.
    if (!IsFloat(input->dtype()) && (node.Is("Div") || node.Is("Mod"))) continue;
    Value* shape = input->producer()->input(1);  // The repeats of such a Tile serve as well.
    input = Compact(input);
    Value* result = rw.Add("Expand", {rw.AddCopy(node, std::move(inputs)).output(), shape});
    return rw.Replace(node.output(), result, SameShape::kByConstruction);
  }
  return Outcome::kNoMatch;
}

// Rows are looked up once, if the reader broadcasts them as the indices were.
Outcome BroadcastRows(Node& node, Rewriter& rw) {
  constexpr size_t kMaxOperands = 3;
  const Value* indices = node.input(1);
  Node* reader = SoleReader(node.output());
  if (!IsExpanded(indices) || !reader || !BroadcastsFreely(*reader) || reader->inputs().size() > kMaxOperands) {
    return Outcome::kNoMatch;
  }
  const bool is_nd = node.Is("GatherND");
  std::optional<Shape> compact = Compact(indices)->shape();
  if (node.GetInt(is_nd ? "batch_dims" : "axis").value_or(0) != 0 || !compact || !node.output()->shape()) {
    return Outcome::kNoMatch;
  }
  // Where the expanded indices are empty, the others need not be in range.
  const ShapeBuilder builder(rw);
  const auto is_non_zero = [&](Dim size) { return builder.IsNonZero(size); };
  if (!std::ranges::all_of(ExpandOperand(*compact, *indices->shape()), is_non_zero)) return Outcome::kNoMatch;
  if (is_nd && (compact->empty() || compact->back() != indices->shape()->back())) return Outcome::kNoMatch;
  if (is_nd) compact->pop_back();
  const Shape& result = *node.output()->shape();
  compact->insert(compact->end(), result.begin() + *indices->rank() - (is_nd ? 1 : 0), result.end());

  const int slot = node.output()->uses().front().slot;
  if (!BroadcastsAnyway(*reader, slot, compact)) return Outcome::kNoMatch;
  Value* rows = rw.AddCopy(node, {node.input(0), Compact(indices)}).output();
  rw.InsertBefore(*reader);
  return rw.ReplaceNode(*reader, rw.AddCopy(*reader, InputsWith(*reader, slot, rows)));
}

// MatMul broadcasts its batch axes.
Outcome BroadcastBatches(Node& node, Rewriter& rw) {
  for (const int slot : {0, 1}) {
    const Node* expand = ProducedBy(node.input(slot), "Expand");
    const Value* other = node.input(1 - slot);
    if (!expand || expand->input(0)->rank() < 2 || !expand->output()->shape()) continue;
    const Shape& small = *expand->input(0)->shape();
    const Shape& large = *expand->output()->shape();
    if (!std::equal(small.end() - 2, small.end(), large.end() - 2) || other->rank() != std::ssize(large)) continue;
    if (!std::equal(large.begin(), large.end() - 2, other->shape()->begin())) continue;
    // ONNX Runtime 1.16 does not broadcast along a batch axis that is empty.
    const ShapeBuilder builder(rw);
    if (!std::all_of(large.begin(), large.end() - 2, [&](Dim size) { return builder.IsNonZero(size); })) continue;
    return rw.ReplaceNode(node, rw.AddCopy(node, InputsWith(node, slot, expand->input(0))));
  }
  return Outcome::kNoMatch;
}

}  // namespace

bool BroadcastsFreely(const Node& node) {
  if (!node.understood() || !node.op().traits.elementwise || !node.op().domain.empty()) return false;
  constexpr int kFirstVersionThatBroadcasts = 7;
  const bool has_equal_operands = node.op().signature->since_version < kFirstVersionThatBroadcasts;
  return node.output() && !node.Is("PRelu") && !node.Is("Identity") &&
         (node.inputs().size() == 1 || !has_equal_operands);
}

std::vector<Rule> BroadcastRules() {
  return {
      {"needless-expand", {}, BroadcastInstead},
      {"needless-expand", {"Gather", "GatherND"}, BroadcastRows},
      {"needless-expand", {"MatMul"}, BroadcastBatches},
  };
}

}  // namespace ortopt
