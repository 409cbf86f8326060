// Reshapes that the node before them can do itself.
#include <algorithm>
#include <utility>

#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/shape_builder.h"
#include "passes/simplify/runs.h"
#include "passes/simplify/shape_rules.h"

namespace ortopt {
namespace {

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

}  // namespace

std::vector<Rule> AbsorbedReshapeRules() {
  const std::vector<std::string_view> reshapes = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"};
  return {
      {"reshaped-gather", reshapes, ReshapeIndices},
      {"keepdims", reshapes, ChangeKeepDims},
  };
}

}  // namespace ortopt
