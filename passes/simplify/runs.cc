#include "passes/simplify/runs.h"

#include <algorithm>
#include <utility>

#include "graph/layout.h"
#include "passes/simplify/shape_rules.h"

namespace ortopt {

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

Outcome BypassSelection(Node& node, Rewriter& rw) {
  if (IsBetweenQuantizers(node)) return Outcome::kNoMatch;
  return rw.Replace(node.output(), node.input(0), SameShape::kByConstruction);
}

}  // namespace ortopt
