// Right graphs that older releases' kernels or memory planner would get wrong.
#include <algorithm>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "graph/infer.h"
#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/repair/fault_rules.h"
#include "passes/repair/opset_changes.h"

namespace ortopt {
namespace {

// Otherwise the target has only releases that load the source, and a kernel that fails there fails for the source too.
bool IsNamed(const Target& target) { return !target.is_auto() && !target.standard_only(); }

// For a node with one output, of float16.
Outcome ComputeInFloat(Node& node, Rewriter& rw) {
  if (node.outputs().size() != 1 || node.output()->dtype() != DType::kFloat16) return Outcome::kNoMatch;
  Values inputs = InputsOf(node);
  for (Value*& input : inputs) {
    if (!input || input->dtype() != DType::kFloat16) continue;
    input = input->constant() ? rw.Constant(Converted(input->constant(), DType::kFloat))
                              : AddCast(input, DType::kFloat, rw);
  }
  Value* wide = rw.AddCopy(node, std::move(inputs)).output();
  return rw.Replace(node.output(), AddCast(wide, DType::kFloat16, rw), SameShape::kByConstruction);
}

// Up to 1.31, a Split by num_outputs fails if the axis has fewer elements than that.
Outcome SplitShortAxisBySizes(Node& split, Rewriter& rw) {
  if (!split.Has("num_outputs") || !IsNamed(rw.target()) || !Includes(rw.target(), Releases::Before(32))) {
    return Outcome::kNoMatch;
  }
  const std::optional<Shape>& shape = split.input(0)->shape();
  const std::optional<int> axis = NormalizeAxis(split.GetInt("axis").value_or(0), split.input(0)->rank().value_or(0));
  if (axis && (*shape)[*axis].lower_bound() >= std::ssize(split.outputs())) return Outcome::kNoMatch;
  const Lowering by_sizes = FindOpsetChange("Split", 18, OpsetChange::Direction::kDown)->prepare;
  return Builder(rw.model()).Lower(split, by_sizes).value_or(false) ? Outcome::kRewritten : Outcome::kNoMatch;
}

// Up to 1.19, a Min or Max of float16 writes past the end of its result if it broadcasts along only some axes. It does
// so for a single element too, if that has a lower rank and the result's last size is 1.
Outcome WidenBroadcastingExtreme(Node& node, Rewriter& rw) {
  const Value* result = node.output();
  if (result->dtype() != DType::kFloat16 || node.inputs().size() < 2 || !rw.target().includes_cpu() ||
      !Includes(rw.target(), Releases::Before(20))) {
    return Outcome::kNoMatch;
  }
  if (!result->shape()) return ComputeInFloat(node, rw);
  const bool may_end_in_one = result->rank() > 0 && !ProvedDifferent(result->shape()->back(), 1);
  Values inputs = InputsOf(node);
  for (Value*& input : inputs) {
    if (HaveSameShape(input, result)) continue;
    if (!input->shape() || ElementCount(*input->shape()) != 1) return ComputeInFloat(node, rw);
    if (input->rank() == result->rank() || !may_end_in_one) continue;
    if (!input->constant()) return ComputeInFloat(node, rw);
    input = rw.Constant(Reshaped(input->constant(), Ints(*result->rank(), 1)));
  }
  if (std::ranges::equal(inputs, node.inputs())) return Outcome::kNoMatch;
  return rw.ReplaceNode(node, rw.AddCopy(node, std::move(inputs)));
}

// 1.16 spells out a LayerNormalization of float16 with outputs that nothing reads, and then mixes up its buffers. Where
// the model may be meant for CUDA, the Casts would cost too much, and the source has the fault as well.
Outcome WidenHalfNorm(Node& norm, Rewriter& rw) {
  const Target& target = rw.target();
  const bool is_at_risk = target.includes_cpu() && Includes(target, Releases::Before(17)) &&
                          (IsNamed(target) || !target.includes_cuda()) && !norm.op().signature->is_contrib;
  return is_at_risk ? ComputeInFloat(norm, rw) : Outcome::kNoMatch;
}

// Up to 1.17, a ScatterElements of float16 cannot reduce by min or max.
Outcome WidenHalfScatter(Node& scatter, Rewriter& rw) {
  const std::string_view reduction = scatter.GetString("reduction");
  const bool fails = IsNamed(rw.target()) && rw.target().includes_cpu() && Includes(rw.target(), Releases::Before(18));
  return fails && (reduction == "min" || reduction == "max") ? ComputeInFloat(scatter, rw) : Outcome::kNoMatch;
}

// The numbers of elements of the values that are computed and read.
struct ElementCounts {
  explicit ElementCounts(Model& model) {
    ForEachNode(model.graph(), [&](const Node& node) {
      for (const Value* value : node.outputs()) {
        if (value && value->shape() && !value->uses().empty()) used.insert(ElementCount(*value->shape()));
      }
    });
  }
  absl::flat_hash_set<Dim> used;
};

}  // namespace

// Up to 1.18 the runtime frees an output that nothing reads, and still lends its buffer to a later value of the same
// size. From the second run on, that value can overlap another. A reader that takes no elements prevents it.
Outcome ReadSpareOutputs(Node& node, Rewriter& rw) {
  if (node.outputs().size() < 2) return Outcome::kNoMatch;
  Outcome outcome = Outcome::kNoMatch;
  for (Value* output : node.outputs()) {
    if (!output || !output->uses().empty() || !output->shape()) continue;
    const Dim count = ElementCount(*output->shape());
    // For a Scan, the runtime infers sizes that hold only if it has an iteration.
    if (count == 0 || !(node.Is("Scan") || rw.Shared<ElementCounts>().used.contains(count))) continue;
    Model& model = rw.model();
    const bool is_scalar = output->rank() == 0;
    const Op& op = model.FindOp(is_scalar ? "Expand" : "Slice");
    if (!rw.CanEmit(op.name, output->dtype())) continue;
    const bool takes_inputs = is_scalar || op.signature->FindInput("ends");
    Values inputs = {output};
    if (takes_inputs) inputs.resize(is_scalar ? 2 : 3, rw.IntList({0}));
    const Attributes bounds = takes_inputs ? Attributes() : Attributes{{"starts", Ints{0}}, {"ends", Ints{0}}};
    // The rewriter would take back a node that nothing reads.
    InferNode(node.graph().AddNode(*node.next(), op, inputs, bounds)).IgnoreError();
    outcome = Outcome::kRewritten;
  }
  return outcome;
}

std::vector<Rule> KernelFaultRules() {
  return {
      {"split-by-sizes", {"Split"}, SplitShortAxisBySizes},
      {"widen-extreme", {"Min", "Max"}, WidenBroadcastingExtreme},
      {"widen-norm", {"LayerNormalization"}, WidenHalfNorm},
      {"widen-scatter", {"ScatterElements"}, WidenHalfScatter},
  };
}

}  // namespace ortopt
