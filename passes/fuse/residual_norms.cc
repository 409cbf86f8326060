// A norm together with the residual sum before it.
#include <algorithm>

#include "passes/fuse/norms.h"
#include "passes/fuse/rules.h"
#include "passes/match.h"

namespace ortopt {
namespace {

constexpr int kSumOutput = 3;

// Whether only a layer norm reads `sum`, as one operator or spelled out.
bool FeedsLayerNormAlone(const Value& sum) {
  const auto is_read_by = [&](std::string_view op) {
    return std::ranges::any_of(sum.uses(), [&](const Use& use) { return use.slot == 0 && use.node->Is(op); });
  };
  if (sum.uses().size() == 2) return is_read_by("ReduceMean") && is_read_by("Sub");
  return sum.has_one_use() && is_read_by("LayerNormalization");
}

// From 1.30 the CPU's SkipLayerNormalization takes eight times as long as the two operators that it joins. The runtime
// would substitute it for an Add on loading, but not for a Sum.
Outcome KeepResidualApart(Node& add, Rewriter& rw) {
  const bool is_residual = add.output()->rank() == 3 && add.input(0)->rank() == 3 && add.input(1)->rank() == 3;
  if (!is_residual || !rw.target().includes_cpu() || !FeedsLayerNormAlone(*add.output())) return Outcome::kNoMatch;
  // A model in half precision is meant for a GPU. Before opset 8, Sum does not broadcast.
  if (add.output()->dtype() != DType::kFloat || rw.model().opset() < 8) return Outcome::kNoMatch;
  return rw.Replace(add.output(), rw.Add("Sum", {add.input(0), add.input(1)}), SameShape::kByConstruction);
}

// norm(x + bias + skip). The kernels broadcast little, and some do it wrongly, so x and skip have one shape.
Outcome FuseResidualNorm(Node& root, Rewriter& rw) {
  if (rw.target().includes_cpu() || !rw.target().allows_contrib()) return Outcome::kNoMatch;
  const std::optional<Norm> norm = AsNorm(&root);
  Node* add = norm ? norm->x->producer() : nullptr;
  if (!add || !(add->Is("Add") || add->Is("Sum")) || add->inputs().size() != 2 || &add->graph() != &root.graph()) {
    return Outcome::kNoMatch;
  }
  Value* x = add->input(0);
  Value* skip = add->input(1);
  if (x->rank() != 3 || norm->axis != 2 || !HaveSameShape(x, skip)) return Outcome::kNoMatch;

  Value* bias = nullptr;
  if (norm->centered || rw.target().Has(Capability::kSkipRmsNormBias)) {
    if (AsBiased(skip)) std::swap(x, skip);
    if (const std::optional<Biased> biased = AsBiased(x)) std::tie(x, bias) = std::pair(biased->x, biased->bias);
  }
  std::vector<Value*> inputs = {x, skip, norm->scale};
  if (norm->centered) inputs.push_back(norm->bias);
  inputs.push_back(bias);

  const bool keeps_sum = !norm->x->has_one_use();
  if (keeps_sum) rw.InsertBefore(*add);
  Node& fused = rw.AddNode(
      norm->centered ? "com.microsoft.SkipLayerNormalization" : "com.microsoft.SkipSimplifiedLayerNormalization",
      std::move(inputs), {{"epsilon", norm->epsilon}}, keeps_sum ? kSumOutput + 1 : 1);
  if (!keeps_sum) return rw.Replace(root.output(), fused.output());
  for (int slot = 1; slot < kSumOutput; ++slot) fused.OmitOutput(slot);
  return rw.Replace({{{root.output(), fused.output()}, {norm->x, fused.output(kSumOutput)}}});
}

}  // namespace

std::vector<Rule> ResidualNormRules() {
  return {{"residual-norm", {"LayerNormalization", "SimplifiedLayerNormalization"}, FuseResidualNorm},
          {"residual-sum", {"Add"}, KeepResidualApart}};
}

}  // namespace ortopt
