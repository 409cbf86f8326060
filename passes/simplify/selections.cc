// Slice, Split and Concat: those that do nothing, chains of them, and siblings that are one Split.
#include <algorithm>
#include <limits>
#include <ranges>

#include "graph/layout.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/shape_builder.h"
#include "passes/simplify/runs.h"
#include "passes/simplify/shape_rules.h"

namespace ortopt {
namespace {

constexpr int64_t kToTheEnd = std::numeric_limits<int64_t>::max();

std::optional<std::vector<Cut>> ConstantCuts(const Node& slice) {
  const std::optional<Ints> starts = slice.GetInts("starts");
  const std::optional<Ints> ends = slice.GetInts("ends");
  const std::optional<int> rank = slice.input(0)->rank();
  if (!starts || !ends || !rank) return std::nullopt;
  const std::optional<Ints> axes = slice.Has("axes") ? slice.GetInts("axes") : ConsecutiveAxes(std::ssize(*starts));
  const std::optional<Ints> steps = slice.Has("steps") ? slice.GetInts("steps") : Ints(starts->size(), 1);
  if (!axes || !steps) return std::nullopt;
  std::vector<Cut> cuts;
  for (size_t i = 0; i < std::min({starts->size(), ends->size(), axes->size(), steps->size()}); ++i) {
    const std::optional<int> axis = NormalizeAxis((*axes)[i], *rank);
    if (!axis) return std::nullopt;
    cuts.push_back({*axis, (*starts)[i], (*ends)[i], (*steps)[i]});
  }
  std::erase_if(cuts, [](const Cut& cut) { return cut.start == 0 && cut.end == kToTheEnd && cut.step == 1; });
  return cuts;
}

// Going forward, a Slice that keeps the shape keeps every element in its place.
Outcome DropIdleSlice(Node& node, Rewriter& rw) {
  const Ints steps = node.Has("steps") ? node.GetInts("steps").value_or(Ints{0}) : Ints();
  const bool forward = std::ranges::all_of(steps, [](int64_t step) { return step > 0; });
  return forward && HaveSameShape(node.input(0), node.output()) ? BypassSelection(node, rw) : Outcome::kNoMatch;
}

Outcome DropIdleSplit(Node& node, Rewriter& rw) {
  return node.outputs().size() == 1 ? BypassSelection(node, rw) : Outcome::kNoMatch;
}

// The one cut that is `first` and then `second`, on an axis that has this size before them.
std::optional<Cut> Compose(Cut first, Cut second, Dim size) {
  if (first.step != 1 || second.step <= 0) return std::nullopt;
  const auto from_front = [](Cut& cut, int64_t length) {
    for (int64_t* bound : {&cut.start, &cut.end}) {
      *bound = std::clamp<int64_t>(*bound < 0 ? *bound + length : *bound, 0, length);
    }
  };
  if (const std::optional<int64_t> length = size.constant()) {
    from_front(first, *length);
    from_front(second, std::max<int64_t>(first.end - first.start, 0));
  }
  if (std::min({first.start, first.end, second.start, second.end}) < 0) return std::nullopt;
  const auto shifted = [&](int64_t bound) { return std::min(bound, kToTheEnd - first.start) + first.start; };
  return Cut{first.axis, shifted(second.start), std::min(first.end, shifted(second.end)), second.step};
}

Outcome MergeSlices(Node& node, Rewriter& rw) {
  const Node* inner = SolelyProducedBy(node.input(0), "Slice");
  std::optional<std::vector<Cut>> cuts = inner ? ConstantCuts(*inner) : std::nullopt;
  const std::optional<std::vector<Cut>> later = cuts ? ConstantCuts(node) : std::nullopt;
  if (!later) return Outcome::kNoMatch;
  for (const Cut& cut : *later) {
    const auto earlier = std::ranges::find(*cuts, cut.axis, &Cut::axis);
    if (earlier == cuts->end()) {
      cuts->push_back(cut);
    } else if (const std::optional<Cut> both = Compose(*earlier, cut, (*inner->input(0)->shape())[cut.axis])) {
      *earlier = *both;
    } else {
      return Outcome::kNoMatch;
    }
  }
  Value* result = cuts->empty() ? inner->input(0) : AddSlice(inner->input(0), *cuts, rw);
  return rw.Replace(node.output(), result, SameShape::kByConstruction);
}

// A run that lies within one operand of a Concat, or is some of its operands.
Outcome SelectFromConcat(Node& node, Rewriter& rw) {
  const Node* concat = ProducedBy(node.input(0), "Concat");
  if (!concat || concat->inputs().size() > kMaxOperands) return Outcome::kNoMatch;
  for (Value* output : node.outputs()) {
    const std::optional<Run> run = IsRead(output) ? RunOf(output) : std::nullopt;
    if (!run || AxisOf(*concat) != run->axis) continue;
    std::vector<Value*> parts;
    Dim position = 0;
    for (Value* part : concat->inputs()) {
      if (!part->shape()) break;
      const Dim size = (*part->shape())[run->axis];
      const std::optional<int64_t> start = (run->start - position).constant();
      if (start == 0 || !parts.empty()) parts.push_back(part);
      position = position + size;
      if (!parts.empty() && position == run->start + run->count && (parts.size() == 1 || !node.Is("Split"))) {
        return rw.Replace(output, parts.size() == 1 ? part : rw.AddCopy(*concat, parts).output());
      }
      const std::optional<int64_t> end = start >= 0 ? (*start + run->count).constant() : std::nullopt;
      if (end && ProvedLessOrEqual(*end, size) && !node.Is("Split")) {
        return rw.Replace(output, AddSlice(part, {{run->axis, *start, *end, 1}}, rw));
      }
    }
  }
  return Outcome::kNoMatch;
}

// Slice(f(Concat(a, b))) = f(a) or f(b), for an elementwise f.
Outcome SliceBeforeFunction(Node& node, Rewriter& rw) {
  constexpr size_t kMaxFunctions = 4;
  const auto is_one_number = [](const Value* value) { return !value || (value->constant() && value->rank() == 0); };
  std::vector<const Node*> functions;
  Value* data = node.input(0);
  for (; data->has_one_use() && functions.size() < kMaxFunctions; data = functions.back()->input(0)) {
    const Node* function = data->producer();
    if (!function || &function->graph() != &node.graph() || !BroadcastsFreely(*function)) break;
    if (!std::ranges::all_of(function->inputs().subspan(1), is_one_number)) break;
    functions.push_back(function);
  }
  const Node* concat = functions.empty() ? nullptr : ProducedBy(data, "Concat");
  const std::optional<Run> run = concat ? RunOf(node.output()) : std::nullopt;
  if (!run || AxisOf(*concat) != run->axis) return Outcome::kNoMatch;
  Value* part = run->start == 0 ? concat->inputs().front() : concat->inputs().back();
  if ((run->start != 0 && run->start + run->count != run->size()) || !HaveSameShape(part, node.output())) {
    return Outcome::kNoMatch;
  }
  for (const Node* function : std::views::reverse(functions)) {
    part = rw.AddCopy(*function, InputsWith(*function, 0, part)).output();
  }
  return rw.Replace(node.output(), part);
}

// Slices copy only what is needed. Besides, up to 1.18 the runtime frees an output that nothing reads while a later
// value still shares its buffer, and is wrong from the second run on.
Outcome SliceUsedParts(Node& split, Rewriter& rw) {
  if (std::ranges::all_of(split.outputs(), IsRead)) return Outcome::kNoMatch;
  ShapeBuilder shapes(rw);
  shapes.AddSource(*split.input(0));
  std::vector<Replacement> replacements;
  for (Value* part : split.outputs()) {
    if (!IsRead(part)) continue;
    const std::optional<Run> run = RunOf(part);
    if (!run) return Outcome::kNoMatch;
    const std::vector<Dim> bounds = {run->start, run->start + run->count};
    if (const std::optional<Ints> known = ConstantInts(bounds)) {
      replacements.push_back({part, AddSlice(run->data, {{run->axis, known->front(), known->back(), 1}}, rw)});
      continue;
    }
    Value* start = shapes.List({{bounds.front()}});
    Value* end = shapes.List({{bounds.back()}});
    if (!start || !end) return Outcome::kNoMatch;
    replacements.push_back({part, rw.Add("Slice", {run->data, start, end, rw.IntList({run->axis})})});
  }
  return rw.Replace(replacements, SameShape::kByConstruction);
}

// The Reshape that alone reads a Gather of one position, and so can drop the axis in its place.
const Node* ReshapeAfterPosition(const Node& node) {
  const Node* reader = node.Is("Gather") && node.input(1)->rank() == 0 ? SoleReader(node.output()) : nullptr;
  const bool reshapes = reader && MovementOf(*reader) == Movement::kReshape && reader->input(0) == node.output();
  return reshapes && reader->output()->shape() ? reader : nullptr;
}

std::optional<Run> RunForSplit(const Node& node) {
  return ReshapeAfterPosition(node) ? RunOfGather(node) : RunOf(node.output());
}

// Runs that are taken one by one, and together are the whole axis.
Outcome JoinIntoSplit(Node& node, Rewriter& rw) {
  const std::span<const Use> uses = node.input(0)->uses();
  if (uses.size() < 2 || uses.size() > kMaxOperands || node.input(0)->facts().contents) return Outcome::kNoMatch;
  const std::optional<Run> first = RunForSplit(node);
  if (!first || first->start != 0 || ProducedBy(first->data, "DequantizeLinear")) return Outcome::kNoMatch;
  std::vector<std::pair<Run, Node*>> siblings;
  for (const Use& use : uses) {
    if (use.slot != 0 || &use.node->graph() != &node.graph() || use.node->Is("Split")) continue;
    const std::optional<Run> run = RunForSplit(*use.node);
    if (run && run->axis == first->axis && run->count.constant() > 0) siblings.emplace_back(*run, use.node);
  }
  std::ranges::sort(siblings, [](const auto& a, const auto& b) { return a.second->Precedes(*b.second); });

  std::vector<Node*> parts;
  Ints sizes;
  for (Dim position = 0; position != first->size(); position = position + sizes.back()) {
    const auto next = std::ranges::find(siblings, position, [](const auto& sibling) { return sibling.first.start; });
    if (next == siblings.end()) return Outcome::kNoMatch;
    parts.push_back(next->second);
    sizes.push_back(next->first.count.offset());
  }
  if (parts.size() < 2) return Outcome::kNoMatch;
  rw.InsertBefore(**std::ranges::min_element(parts, [](const Node* a, const Node* b) { return a->Precedes(*b); }));
  const Node& split = rw.AddNode("Split", {first->data}, {{"axis", int64_t{first->axis}}, {"split", sizes}},
                                 static_cast<int>(parts.size()));
  std::vector<Replacement> replacements;
  ShapeBuilder shapes(rw);
  for (size_t i = 0; i < parts.size(); ++i) {
    const Node* reshape = ReshapeAfterPosition(*parts[i]);
    Value* result = reshape ? reshape->output() : parts[i]->output();
    Value* part = split.output(i);
    if (reshape && !(part->shape() && shapes.IsConstantReshape(*part->shape(), *result->shape()))) {
      return Outcome::kNoMatch;
    }
    replacements.push_back({result, reshape ? shapes.Reshape(part, *result->shape()) : part});
  }
  return rw.Replace(replacements);
}

// Puts a whole tensor in the place of the runs at the end of `parts` that make it up.
void RejoinRuns(std::vector<Value*>& parts, int axis) {
  std::optional<Run> run = RunOf(parts.back());
  if (!run || run->axis != axis || run->start + run->count != run->size()) return;
  size_t first = parts.size() - 1;
  for (; run->start != 0; --first) {
    const std::optional<Run> before = first > 0 ? RunOf(parts[first - 1]) : std::nullopt;
    if (!before || before->data != run->data || before->axis != axis) return;
    if (before->start + before->count != run->start) return;
    run = before;
  }
  parts.resize(first);
  parts.push_back(run->data);
}

Outcome SimplifyConcat(Node& node, Rewriter& rw) {
  if (node.inputs().size() == 1) return BypassSelection(node, rw);
  const std::optional<int> axis = AxisOf(node);
  if (!axis) return Outcome::kNoMatch;
  std::vector<Value*> parts;
  for (Value* part : node.inputs()) {
    if (part->shape() && (*part->shape())[*axis] == 0) continue;
    const Node* inner = SolelyProducedBy(part, "Concat");
    if (inner && AxisOf(*inner) == axis && inner->inputs().size() + node.inputs().size() <= kMaxOperands) {
      parts.insert(parts.end(), inner->inputs().begin(), inner->inputs().end());
    } else {
      parts.push_back(part);
      RejoinRuns(parts, *axis);
    }
  }
  if (parts.empty()) parts.push_back(node.input(0));
  if (std::ranges::equal(parts, node.inputs())) return Outcome::kNoMatch;
  Value* result = parts.size() == 1 ? parts[0] : rw.AddCopy(node, std::move(parts)).output();
  return rw.Replace(node.output(), result, SameShape::kByConstruction);
}

}  // namespace

std::vector<Rule> SelectionRules() {
  return {
      {"idle-slice", {"Slice"}, DropIdleSlice},
      {"idle-split", {"Split"}, DropIdleSplit},
      {"slice-chain", {"Slice"}, MergeSlices},
      {"slice-of-concat", {"Slice", "Gather", "Split"}, SelectFromConcat},
      {"slice-of-concat", {"Slice"}, SliceBeforeFunction},
      {"split-to-slices", {"Split"}, SliceUsedParts},
      {"slices-to-split", {"Slice", "Gather"}, JoinIntoSplit},
      {"concat-operands", {"Concat"}, SimplifyConcat},
  };
}

}  // namespace ortopt
