// Slice, Gather, Split and Concat: those that do nothing, chains of them, and siblings that are one Split.
#include <algorithm>
#include <limits>
#include <ranges>

#include "graph/layout.h"
#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/shape_builder.h"
#include "passes/simplify/shape_rules.h"

namespace ortopt {
namespace {

constexpr int64_t kToTheEnd = std::numeric_limits<int64_t>::max();
// These keep a sweep linear in the size of the graph.
constexpr size_t kMaxOperands = 64;
constexpr int64_t kMaxIndices = 1 << 16;

// The operands of a Slice for one axis.
struct Cut {
  int axis;
  int64_t start;
  int64_t end;
  int64_t step;
};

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

Value* AddSlice(Value* data, const std::vector<Cut>& cuts, Rewriter& rw) {
  const auto column = [&](auto Cut::* member) {
    Ints numbers;
    for (const Cut& cut : cuts) numbers.push_back(cut.*member);
    return numbers;
  };
  Attributes operands = {{"starts", column(&Cut::start)}, {"ends", column(&Cut::end)}, {"axes", column(&Cut::axis)}};
  if (std::ranges::count(cuts, 1, &Cut::step) != std::ssize(cuts)) operands.push_back({"steps", column(&Cut::step)});
  return rw.Add("Slice", {data}, std::move(operands));
}

std::optional<int> AxisOf(const Node& node) {
  const std::optional<int> rank = node.input(0)->rank();
  return rank ? NormalizeAxis(node.GetInt("axis").value_or(0), *rank) : std::nullopt;
}

// Neighbouring positions along one axis of a tensor.
struct Run {
  Value* data;
  int axis;
  Dim start;
  Dim count;

  Dim size() const { return (*data->shape())[axis]; }
};

// A scalar index counts as a run of one.
std::optional<Run> RunOfGather(const Node& node) {
  const std::optional<int> axis = AxisOf(node);
  const TensorPtr& constant = node.input(1)->constant();
  if (!axis || !constant || constant->rank() > 1 || constant->num_elements() > kMaxIndices) return std::nullopt;
  const Ints indices = ReadInts(*constant).value_or(Ints());
  const auto has_gap = [](int64_t a, int64_t b) { return a == -1 || Dim(a) + 1 != b; };
  if (indices.empty() || std::ranges::adjacent_find(indices, has_gap) != indices.end()) return std::nullopt;
  const Dim size = (*node.input(0)->shape())[*axis];
  return Run{node.input(0), *axis, indices[0] + (indices[0] < 0 ? size : 0), std::ssize(indices)};
}

// The run that `value` is, if a Slice, a Split or a Gather of a list takes it.
std::optional<Run> RunOf(const Value* value) {
  const Node* node = value ? value->producer() : nullptr;
  if (!node || !value->shape()) return std::nullopt;
  if (node->Is("Gather")) return node->input(1)->rank() == 1 ? RunOfGather(*node) : std::nullopt;
  if (node->Is("Split")) {
    const std::optional<int> axis = AxisOf(*node);
    if (!axis || node->outputs().size() > kMaxOperands) return std::nullopt;
    Run run{node->input(0), *axis, 0, (*value->shape())[*axis]};
    for (const Value* earlier : node->outputs().first(value->output_slot())) {
      if (!earlier || !earlier->shape()) return std::nullopt;
      run.start = run.start + (*earlier->shape())[*axis];
    }
    return run;
  }
  std::optional<std::vector<SlicedAxis>> cuts = node->Is("Slice") ? SlicedAxes(*node) : std::nullopt;
  if (!cuts) return std::nullopt;
  std::erase_if(*cuts, [&](const SlicedAxis& cut) {
    return cut.step == 1 && (*node->input(0)->shape())[cut.axis] == (*value->shape())[cut.axis];
  });
  if (cuts->size() != 1 || cuts->front().step != 1) return std::nullopt;
  return Run{node->input(0), cuts->front().axis, cuts->front().start, (*value->shape())[cuts->front().axis]};
}

Outcome Bypass(Node& node, Rewriter& rw) {
  if (IsBetweenQuantizers(node)) return Outcome::kNoMatch;
  return rw.Replace(node.output(), node.input(0), SameShape::kByConstruction);
}

// Going forward, a Slice that keeps the shape keeps every element in its place.
Outcome DropIdleSlice(Node& node, Rewriter& rw) {
  const Ints steps = node.Has("steps") ? node.GetInts("steps").value_or(Ints{0}) : Ints();
  const bool forward = std::ranges::all_of(steps, [](int64_t step) { return step > 0; });
  return forward && HaveSameShape(node.input(0), node.output()) ? Bypass(node, rw) : Outcome::kNoMatch;
}

Outcome DropIdleSplit(Node& node, Rewriter& rw) {
  return node.outputs().size() == 1 ? Bypass(node, rw) : Outcome::kNoMatch;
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

// Whether the elements of `value` are 0, 1, ..., count - 1.
bool CountsTo(const Value& value, Dim count) {
  if (!value.shape() || ElementCount(*value.shape()) != count) return false;
  if (const Node* range = ProducedBy(&value, "Range")) {
    return SingleInteger(range->input(0)) == Dim(0) && SingleInteger(range->input(2)) == Dim(1);
  }
  const std::optional<Ints> numbers =
      value.constant() && count.offset() <= kMaxIndices ? ReadInts(*value.constant()) : std::nullopt;
  int64_t next = 0;
  return numbers && std::ranges::all_of(*numbers, [&](int64_t number) { return number == next++; });
}

// Assignment to a full slice is exported as a grid of indices, each component a range that is expanded.
Outcome DropScatterOnGrid(Node& node, Rewriter& rw) {
  const Node* grid = ProducedBy(node.input(1), "Concat");
  if (!grid || !HaveSameShape(node.input(0), node.input(2))) return Outcome::kNoMatch;
  const int rank = static_cast<int>(grid->inputs().size());
  const bool overwrites = !node.Has("reduction") || node.GetString("reduction") == "none";
  if (!overwrites || AxisOf(*grid) != rank || node.input(0)->rank() < rank) return Outcome::kNoMatch;
  Shape shape(node.input(0)->shape()->begin(), node.input(0)->shape()->begin() + rank);
  shape.push_back(1);
  for (int axis = 0; axis < rank; ++axis) {
    Value& component = *grid->inputs()[axis];
    if (component.shape() != shape) return Outcome::kNoMatch;
    Shape line(shape.size(), 1);
    line[axis] = shape[axis];
    const View view = TraceView(component, [](const Node& inner) { return MovementOf(inner) != Movement::kNone; });
    if (view.layout != Layout::Of(line).Expanded(shape) || !CountsTo(*view.source, shape[axis])) {
      return Outcome::kNoMatch;
    }
  }
  return rw.Replace(node.output(), node.input(2));
}

// GatherND with indices of one component, if those can be had without the axis for it.
Outcome GatherForGatherNd(Node& node, Rewriter& rw) {
  const Value& indices = *node.input(1);
  Shape shape = indices.shape().value_or(Shape());
  if (shape.empty() || shape.back() != 1 || node.GetInt("batch_dims").value_or(0) != 0) return Outcome::kNoMatch;
  shape.pop_back();
  const Node* inner = indices.producer();
  Value* plain = nullptr;
  if (indices.constant()) {
    plain = rw.Constant(Reshaped(indices.constant(), *ConstantInts(shape)));
  } else if (inner && MovementOf(*inner) == Movement::kReshape && inner->input(0)->shape() == shape) {
    plain = inner->input(0);
  }
  return plain ? rw.Replace(node.output(), rw.Add("Gather", {node.input(0), plain})) : Outcome::kNoMatch;
}

// Slice copies a run at once, where Gather copies it index by index.
Outcome SliceForGather(Node& node, Rewriter& rw) {
  const std::optional<int> axis = AxisOf(node);
  if (axis && node.input(1)->rank() == 1 && CountsTo(*node.input(1), (*node.input(0)->shape())[*axis])) {
    return Bypass(node, rw);
  }
  const std::optional<Run> run = RunOf(node.output());
  if (!run || !run->size().is_constant() || IsBetweenQuantizers(node)) return Outcome::kNoMatch;
  const Dim end = run->start + run->count;
  if (run->count == 1 || node.input(0)->facts().contents || run->start.offset() < 0) return Outcome::kNoMatch;
  if (!ProvedLessOrEqual(end, run->size())) return Outcome::kNoMatch;
  return rw.Replace(node.output(), AddSlice(run->data, {{run->axis, run->start.offset(), end.offset(), 1}}, rw));
}

// A Gather gives the shape of its indices to its result, so constant indices can take in a Reshape.
Outcome ReshapeIndices(Node& node, Rewriter& rw) {
  Node* inner = node.input(0)->producer();
  if (!inner || SoleReader(node.input(0)) != &node || !node.output()->shape()) return Outcome::kNoMatch;
  if (HoldsIntegers(*node.output())) return Outcome::kNoMatch;  // Shape arithmetic is rebuilt as a whole.
  TensorPtr indices = inner->Is("Gather") && inner->input(1)->has_one_use() ? inner->input(1)->constant() : nullptr;
  std::optional<int> axis = inner->Is("Gather") ? AxisOf(*inner) : std::nullopt;
  if (const std::optional<int64_t> index = inner->Is("Gather") ? inner->GetInt("indices") : std::nullopt) {
    indices = TensorFromInts(DType::kInt64, {}, {&*index, 1});
  } else if (const std::optional<Run> run = inner->Is("Slice") ? RunOf(inner->output()) : std::nullopt) {
    // Gather is slower than Slice at single elements.
    const bool is_fast = run->axis + 1 < run->data->rank() || run->data->rank() == 1;
    if (run->count != 1 || !run->start.is_constant() || !is_fast) return Outcome::kNoMatch;
    indices = TensorFromInts(DType::kInt64, {}, {{run->start.offset()}});
    axis = run->axis;
  }
  if (!indices || !axis || ProducedBy(inner->input(0), "DequantizeLinear")) return Outcome::kNoMatch;

  const Shape& data = *inner->input(0)->shape();
  const Shape& result = *node.output()->shape();
  const auto after = std::ssize(data) - *axis - 1;
  if (result.size() + 1 < data.size() || !std::equal(data.begin(), data.begin() + *axis, result.begin()) ||
      !std::equal(data.end() - after, data.end(), result.end() - after)) {
    return Outcome::kNoMatch;
  }
  const std::optional<Ints> dims = ConstantInts({result.begin() + *axis, result.end() - after});
  if (!dims || CountElements(*dims) != indices->num_elements()) return Outcome::kNoMatch;
  Value* reshaped = rw.Constant(Reshaped(indices, *dims));
  return rw.Replace(node.output(), rw.Add("Gather", {inner->input(0), reshaped}, {{"axis", int64_t{*axis}}}));
}

// One position along an axis needs no Transpose that moves that axis alone.
Outcome GatherBeforeTranspose(Node& node, Rewriter& rw) {
  const Node* transpose = ProducedBy(node.input(0), "Transpose");
  const std::optional<int> axis = AxisOf(node);
  std::optional<Ints> perm = transpose ? transpose->GetInts("perm") : std::nullopt;
  const std::optional<int64_t> index = node.GetInt("indices");
  if (!perm || !axis || !index || node.input(1)->rank() > 1) return Outcome::kNoMatch;
  const int64_t source_axis = (*perm)[*axis];
  perm->erase(perm->begin() + *axis);
  // The axis that a list keeps takes an Unsqueeze, which must be able to merge with the reader.
  const bool keeps_axis = node.input(1)->rank() == 1;
  const Node* reader = SoleReader(node.output());
  if (!std::ranges::is_sorted(*perm) || (keeps_axis && !(reader && reader->Is("Transpose")))) return Outcome::kNoMatch;
  Value* scalar = rw.Constant(TensorFromInts(DType::kInt64, {}, {&*index, 1}));
  Value* result = rw.Add("Gather", {transpose->input(0), scalar}, {{"axis", source_axis}});
  return rw.Replace(node.output(), keeps_axis ? rw.Add("Unsqueeze", {result}, {{"axes", Ints{*axis}}}) : result);
}

// A reduction can keep or drop its axes by itself.
Outcome ChangeKeepDims(Node& node, Rewriter& rw) {
  const Node* reduce = node.input(0)->producer();
  if (!reduce || SoleReader(node.input(0)) != &node || !reduce->understood()) return Outcome::kNoMatch;
  const bool has_axis = reduce->Is("ArgMax") || reduce->Is("ArgMin");
  if (!has_axis && !reduce->op().name.starts_with("Reduce")) return Outcome::kNoMatch;
  const std::optional<Ints> axes = has_axis ? Ints{reduce->GetInt("axis").value_or(0)} : reduce->GetInts("axes");
  const std::optional<Shape>& input = reduce->input(0)->shape();
  if (!axes || axes->empty() || !input || ProducedBy(reduce->input(0), "DequantizeLinear")) return Outcome::kNoMatch;

  const bool keep = reduce->GetInt("keepdims") == 0;
  const int64_t rank = std::ssize(*input);
  Shape shape;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const bool reduced = std::ranges::count(*axes, axis) + std::ranges::count(*axes, axis - rank) > 0;
    if (!reduced || keep) shape.push_back(reduced ? 1 : (*input)[axis]);
  }
  if (shape != node.output()->shape()) return Outcome::kNoMatch;
  Attributes attributes = AttributesWithout(*reduce, {"keepdims"});
  attributes.push_back({"keepdims", int64_t{keep}});
  return rw.Replace(node.output(), rw.Add(reduce->op().name, InputsOf(*reduce), std::move(attributes)));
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
  if (node.inputs().size() == 1) return Bypass(node, rw);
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
  const std::vector<std::string_view> reshapes = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"};
  return {
      {"idle-slice", {"Slice"}, DropIdleSlice},
      {"idle-split", {"Split"}, DropIdleSplit},
      {"slice-chain", {"Slice"}, MergeSlices},
      {"slice-of-concat", {"Slice", "Gather", "Split"}, SelectFromConcat},
      {"slice-of-concat", {"Slice"}, SliceBeforeFunction},
      {"split-to-slices", {"Split"}, SliceUsedParts},
      {"slices-to-split", {"Slice", "Gather"}, JoinIntoSplit},
      {"gather-to-slice", {"Gather"}, SliceForGather},
      {"gather-of-transpose", {"Gather"}, GatherBeforeTranspose},
      {"gather-nd", {"GatherND"}, GatherForGatherNd},
      {"full-scatter", {"ScatterND"}, DropScatterOnGrid},
      {"reshaped-gather", reshapes, ReshapeIndices},
      {"keepdims", reshapes, ChangeKeepDims},
      {"concat-operands", {"Concat"}, SimplifyConcat},
  };
}

}  // namespace ortopt
