// A norm together with the residual sum before it.
#include "passes/fuse/norms.h"
#include "passes/fuse/rules.h"
#include "passes/match.h"

namespace ortopt {
namespace {

constexpr int kSumOutput = 3;

// norm(x + bias + skip). The kernels broadcast little, and some do it wrongly, so x and skip have one shape.
Outcome FuseResidualNorm(Node& root, Rewriter& rw) {
  const std::optional<Norm> norm = AsNorm(&root);
  Node* add = norm ? ProducedBy(norm->x, "Add") : nullptr;
  if (!add || &add->graph() != &root.graph() || !rw.target().allows_contrib()) return Outcome::kNoMatch;
  // On the CPU of the newest releases, an Add and a plain norm are several times faster than the fused kernel.
  if (rw.target().includes_cpu()) return Outcome::kNoMatch;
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
  return {{"residual-norm", {"LayerNormalization", "SimplifiedLayerNormalization"}, FuseResidualNorm}};
}

}  // namespace ortopt
