// Gather, GatherND and ScatterND whose indices make them something simpler.
#include <algorithm>

#include "graph/layout.h"
#include "graph/tensor_ops.h"
#include "passes/match.h"
#include "passes/simplify/runs.h"
#include "passes/simplify/shape_rules.h"

namespace ortopt {
namespace {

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
    return BypassSelection(node, rw);
  }
  const std::optional<Run> run = RunOf(node.output());
  if (!run || !run->size().is_constant() || IsBetweenQuantizers(node)) return Outcome::kNoMatch;
  const Dim end = run->start + run->count;
  if (run->count == 1 || node.input(0)->facts().contents || run->start.offset() < 0) return Outcome::kNoMatch;
  if (!ProvedLessOrEqual(end, run->size())) return Outcome::kNoMatch;
  return rw.Replace(node.output(), AddSlice(run->data, {{run->axis, run->start.offset(), end.offset(), 1}}, rw));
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

}  // namespace

std::vector<Rule> GatherRules() {
  return {
      {"gather-to-slice", {"Gather"}, SliceForGather},
      {"gather-of-transpose", {"Gather"}, GatherBeforeTranspose},
      {"gather-nd", {"GatherND"}, GatherForGatherNd},
      {"full-scatter", {"ScatterND"}, DropScatterOnGrid},
  };
}

}  // namespace ortopt
