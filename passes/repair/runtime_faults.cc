#include "passes/repair/runtime_faults.h"

#include <algorithm>
#include <iterator>

#include "absl/container/flat_hash_map.h"
#include "passes/dead_code.h"
#include "passes/repair/fault_rules.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

// One sweep, since a rule might match what it leaves.
void ApplyOnce(std::span<const Rule> rules, Rewriter& rewriter) {
  absl::flat_hash_map<const Op*, std::vector<const Rule*>> rules_by_op;
  ForEachNode(rewriter.model().graph(), [&](Node& node) {
    if (!node.understood() || !node.IsUsed()) return;
    const auto [entry, is_new] = rules_by_op.try_emplace(&node.op());
    for (size_t i = 0; is_new && i < rules.size(); ++i) {
      const std::vector<std::string_view>& roots = rules[i].roots;
      if (roots.empty() || std::ranges::count(roots, node.op().name) > 0) entry->second.push_back(&rules[i]);
    }
    for (const Rule* rule : entry->second) {
      if (!node.removed()) rewriter.Apply(*rule, node);
    }
  });
}

}  // namespace

bool HidesFromMatMul(const Node& sum, const Target& target) {
  return HidesTranspose(sum, target) || HidesDequantizedWeight(sum);
}

void AvoidRuntimeFaults(Model& model, PassContext& context) {
  std::vector<Rule> rules = OptimizerFaultRules();
  std::ranges::copy(KernelFaultRules(), std::back_inserter(rules));
  const bool lends_freed_buffers = Includes(context.target, Releases::Before(19));
  // For a pipeline without simplify. In spelling out a CastLike, those releases leave its second operand unread. They
  // also fail on a reduction that has nothing to do.
  std::ranges::copy_if(IdleNodeRules(), std::back_inserter(rules), [&](const Rule& rule) {
    return lends_freed_buffers && (rule.name == "cast-like" || rule.name == "idle-reduction");
  });
  if (lends_freed_buffers) rules.insert(rules.begin(), {"read-spare-output", {}, ReadSpareOutputs});
  const int64_t revision = model.revision();
  Rewriter rewriter(model, context);
  ApplyOnce(rules, rewriter);
  ApplyOnce(QuantizationFaultRules(), rewriter);  // The others can put an Unsqueeze after a DequantizeLinear.
  if (model.revision() != revision) RemoveDeadCode(model);
}

}  // namespace ortopt
