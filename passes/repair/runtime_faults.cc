#include "passes/repair/runtime_faults.h"

#include <algorithm>
#include <iterator>

#include "absl/container/flat_hash_map.h"
#include "passes/dead_code.h"
#include "passes/repair/fault_rules.h"
#include "passes/simplify/rules.h"

namespace ortopt {

bool HidesFromMatMul(const Node& sum, const Target& target) {
  return HidesTranspose(sum, target) || HidesDequantizedWeight(sum);
}

void AvoidRuntimeFaults(Model& model, PassContext& context) {
  std::vector<Rule> rules = OptimizerFaultRules();
  for (const auto family : {KernelFaultRules, QuantizationFaultRules})
    std::ranges::copy(family(), std::back_inserter(rules));
  const bool lends_freed_buffers = Includes(context.target, Releases::Before(19));
  // For a pipeline without simplify. In spelling out a CastLike, those releases leave its second operand unread. They
  // also fail on a reduction that has nothing to do.
  std::ranges::copy_if(IdleNodeRules(), std::back_inserter(rules), [&](const Rule& rule) {
    return lends_freed_buffers && (rule.name == "cast-like" || rule.name == "idle-reduction");
  });
  absl::flat_hash_map<std::string_view, std::vector<const Rule*>> rules_by_root;
  for (const Rule& rule : rules) {
    for (const std::string_view root : rule.roots) rules_by_root[root].push_back(&rule);
  }
  const Rule read_spare{"read-spare-output", {}, ReadSpareOutputs};
  const int64_t revision = model.revision();
  Rewriter rewriter(model, context);
  // One sweep, since what a rule leaves needs no other.
  ForEachNode(model.graph(), [&](Node& node) {
    if (!node.understood() || !node.IsUsed()) return;
    if (lends_freed_buffers && node.outputs().size() > 1) rewriter.Apply(read_spare, node);
    const auto found = rules_by_root.find(node.op().name);
    if (found == rules_by_root.end()) return;
    for (const Rule* rule : found->second) {
      if (!node.removed()) rewriter.Apply(*rule, node);
    }
  });
  if (model.revision() != revision) RemoveDeadCode(model);
}

}  // namespace ortopt
