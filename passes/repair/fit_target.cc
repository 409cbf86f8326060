#include "passes/repair/fit_target.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "passes/dead_code.h"
#include "passes/inline.h"
#include "passes/match.h"
#include "passes/registry.h"
#include "passes/repair/convert_opset.h"
#include "passes/repair/downgrade_ir.h"
#include "passes/repair/lowerings.h"
#include "passes/repair/opset_changes.h"
#include "passes/repair/runtime_faults.h"
#include "passes/repair/unify_dtypes.h"
#include "passes/runtime/kernels.h"

namespace ortopt {
namespace {

// What a lowering builds may need fitting in turn, as a norm in a type that has no kernels does.
constexpr int kMaxRounds = 8;

bool IsContrib(const Op& op) {
  return op.domain.starts_with(kContribDomain) || (op.signature && op.signature->is_contrib);
}

// Under `auto`, what cannot be fitted is only noted.
absl::Status Tolerate(const absl::Status& status, const Target& target, PassReport& report) {
  if (status.ok() || !target.is_auto()) return status;
  report.notes.emplace_back(status.message());
  return absl::OkStatus();
}

// Some operators have kernels only for their older versions. Gives the newest opset at which all of the model's do.
int64_t NewestOpsetWithKernels(const Model& model, const Target& target) {
  int64_t newest = model.opset();
  if (!target.includes_cpu()) return newest;
  ForEachNode(model.graph(), [&](const Node& node) {
    if (!node.understood() || !node.op().domain.empty() || node.Is("Constant")) return;
    const auto runs_at = [&](int64_t opset) {
      return (target.runtimes().releases - RunsOnCpu(node, opset, Functions::kOfAnyType)).empty();
    };
    if (runs_at(newest)) return;
    for (int64_t opset = std::min(newest - 1, NewestKnownOpset()); opset >= ConvertOpset::kOldest; --opset) {
      const Signature* older = FindSignature("", node.op().type, opset);
      if (!older || older->is_contrib) return;
      if (runs_at(opset)) return void(newest = opset);
    }
  });
  return newest;
}

absl::Status FitOpset(Model& model, PassContext& context) {
  const Target& target = context.target;
  if (target.standard_only()) {
    // The lowerings need Range and the like. An experimental operator is spelled out on the way, or is standard there.
    const auto is_experimental = [](const Node& node) {
      const Op& op = node.op();
      return FindExperimentalLowering(node) || (op.name == "ThresholdedRelu" && !op.signature);
    };
    const bool too_old =
        model.opset() < ConvertOpset::kOldest && (NeedsOnnxRuntime(model) || AnyNode(model.graph(), is_experimental));
    return too_old ? ConvertOpset::Run(model, {ConvertOpset::kOldest}, context) : absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(ConvertOpset::Run(model, {}, context));
  const int64_t opset = NewestOpsetWithKernels(model, target);
  return opset == model.opset() ? absl::OkStatus() : ConvertOpset::Run(model, {opset}, context);
}

// An import above the limit fails the load even if nothing uses it.
absl::Status FitOtherImports(Model& model, const Target& target, PassReport& report) {
  for (const OpsetImport& import : std::vector(model.opsets())) {
    const int64_t limit = target.max_opset(import.domain);
    if (import.version <= limit) continue;
    // A domain may be imported twice.
    const int64_t version = std::min(model.opset(import.domain), limit);
    std::string blocker;
    const auto check = [&](const Node& node) {
      const Op& op = node.op();
      if (op.domain != import.domain || op.domain != kMlDomain) return;
      if (!op.signature || FindSignature(op.domain, op.type, version) != op.signature) blocker = node.Describe();
    };
    ForEachNode(model.graph(), check);
    for (const Function& function : model.functions) ForEachNode(*function.body, check);
    if (!blocker.empty()) {
      return Unsupported(blocker, " needs version ", import.version, " of ", import.domain, ", and ", target.name(),
                         " stops at ", limit, ". Choose a newer target");
    }
    std::vector<OpsetImport> opsets = model.opsets();
    for (OpsetImport& each : opsets) each.version = each.domain == import.domain ? version : each.version;
    model.SetOpsets(std::move(opsets));
    report.notes.push_back(
        absl::StrCat("lowered the import of '", import.domain, "' from ", import.version, " to ", version));
  }
  return absl::OkStatus();
}

class NodeFitter {
 public:
  NodeFitter(Model& model, const Target& target, PassReport& report)
      : target_(target), report_(report), builder_(model), first_new_id_(model.num_node_ids()) {}

  // Fails at the first node that cannot be fitted, unless the target is `auto`.
  absl::Status Sweep(Graph& graph) {
    for (Node& node : graph.nodes()) {
      if (node.stale()) InferNode(node).IgnoreError();
      for (Graph* subgraph : node.Subgraphs()) ABSL_RETURN_IF_ERROR(Sweep(*subgraph));
      const std::optional<std::string> reason = WhyItWillNotRun(node, target_);
      if (!reason && target_.standard_only() && node.id() >= first_new_id_) WidenIfWithoutKernel(node);
      if (!reason || given_up_.contains(&node)) continue;
      const absl::Status status = Fit(node);
      if (status.ok()) continue;
      const std::string problem = absl::StrCat(node.Describe(), ": ", *reason);
      if (!target_.is_auto()) {
        return Unsupported(
            problem, ", and it cannot be spelled out, because ", status.message(), ". Choose another target",
            target_.includes_cpu() && !target_.standard_only() ? ", or name the provider that runs it" : "");
      }
      given_up_.insert(&node);
      if (reasons_noted_.insert(*reason).second) report_.notes.push_back(problem);
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Fit(Node& node) {
    ABSL_RETURN_IF_ERROR(CheckUnderstood(node));
    if (!target_.standard_only()) {
      const Obstacle::Kind kind = WorstObstacle(node, target_.runtimes())->kind;
      // Unasked, we leave alone what may be meant for another provider.
      if (target_.is_auto() && kind < Obstacle::Kind::kFails) return Unsupported("no target is named");
      if (Mend(node, kind)) return ++report_.applied[absl::StrCat("adapt-", node.op().type)], absl::OkStatus();
    }
    ABSL_RETURN_IF_ERROR(SpellOut(node, builder_));
    ++report_.applied[absl::StrCat("spell-out-", node.op().type)];
    return absl::OkStatus();
  }

  // What a contrib operator is spelled out in must still load wherever the source did.
  void WidenIfWithoutKernel(Node& node) {
    const std::optional<Obstacle> obstacle = WorstObstacle(node, target_.runtimes());
    if (!obstacle || obstacle->kind != Obstacle::Kind::kNoKernel) return;
    ComputeInWiderType(node, builder_, [&](const Node& wide) { return !WorstObstacle(wide, target_.runtimes()); });
  }

  // Keeps the operator, where another form of it runs.
  bool Mend(Node& node, Obstacle::Kind kind) {
    const auto runs = [&](const Node& candidate) { return !WorstObstacle(candidate, target_.runtimes()); };
    const auto mend_nbits = [&](Node& root, Builder& b) { return MendMatMulNBits(root, b, target_.runtimes()); };
    if (kind == Obstacle::Kind::kNoKernel && ComputeInWiderType(node, builder_, runs)) return true;
    return builder_.Lower(node, mend_nbits).value_or(false) || builder_.Lower(node, MendSkipNorm).value_or(false) ||
           builder_.Lower(node, MendAttention).value_or(false);
  }

  const Target& target_;
  PassReport& report_;
  Builder builder_;
  int first_new_id_;
  absl::flat_hash_set<const Node*> given_up_;
  absl::flat_hash_set<std::string> reasons_noted_;
};

absl::Status FitNodes(Model& model, const Target& target, PassReport& report) {
  const auto unfit = [&](const Node& node) { return WhyItWillNotRun(node, target).has_value(); };
  const auto must_inline = [&](const Function& function) {
    return (target.standard_only() && function.domain.starts_with(kContribDomain)) || AnyNode(*function.body, unfit);
  };
  if (std::ranges::any_of(model.functions, must_inline)) {
    ABSL_RETURN_IF_ERROR(Tolerate(InlineAllFunctions(model, report), target, report));
  }
  if (!AnyNode(model.graph(), unfit)) return absl::OkStatus();
  RemoveDeadCode(model);
  NodeFitter fitter(model, target, report);
  for (int round = 0; round < kMaxRounds; ++round) {
    const int64_t revision = model.revision();
    ABSL_RETURN_IF_ERROR(fitter.Sweep(model.graph()));
    if (model.revision() == revision) break;
  }
  RemoveDeadCode(model);
  RemoveUnusedOpsets(model);
  return absl::OkStatus();
}

absl::Status RefuseTypeMismatch(const Model& model) {
  absl::Status status;
  if (model.defects.empty()) return status;
  ForEachNode(model.graph(), [&](const Node& node) {
    const std::optional<std::string> mismatch = node.defective ? DescribeTypeMismatch(node) : std::nullopt;
    if (!mismatch) return;
    status.Update(Unsupported(node.Describe(), ": ", *mismatch, ", which its operator does not allow. Run '",
                              UnifyDtypes::kName, "' first, with \"narrow\": true if no type holds both"));
  });
  return status;
}

}  // namespace

bool HasAmbiguousOverloads(const Model& model) {
  absl::flat_hash_set<std::pair<std::string_view, std::string_view>> names;
  return !std::ranges::all_of(model.functions,
                              [&](const Function& f) { return names.emplace(f.domain, f.name).second; });
}

std::optional<std::string> WhyItWillNotRun(const Node& node, const Target& target) {
  if (target.standard_only()) {
    if (node.Is("GroupNormalization") && node.op().signature->since_version < 21) return "ONNX withdrew this version";
    return IsContrib(node.op()) ? std::optional<std::string>("it is not a standard operator") : std::nullopt;
  }
  const std::optional<Obstacle> obstacle = WorstObstacle(node, target.runtimes());
  return obstacle ? std::optional(obstacle->ToString()) : std::nullopt;
}

// Under `auto` the model already runs where it did, or needs what a pass that the user named made it need. So only
// what fails or is wrong even on the newest release is mended, and nothing is refused.
absl::Status FitTarget::Run(Model& model, const Options&, PassContext& context) {
  const Target target = context.target.Raised();
  PassContext raised{target, context.report};
  if (!target.standard_only() && HasAmbiguousOverloads(model)) {
    ABSL_RETURN_IF_ERROR(Tolerate(InlineAllFunctions(model, context.report), target, context.report));
  }
  if (!target.is_auto()) {
    ABSL_RETURN_IF_ERROR(RefuseTypeMismatch(model));
    ABSL_RETURN_IF_ERROR(FitOpset(model, raised));
  }
  if (target.allows_contrib() || target.standard_only()) {
    ABSL_RETURN_IF_ERROR(FitNodes(model, target, context.report));
    if (!context.runs_again) AvoidRuntimeFaults(model, context);
  }
  ABSL_RETURN_IF_ERROR(Tolerate(FitOtherImports(model, target, context.report), target, context.report));
  return DowngradeIr::Run(model, {}, raised);
}

void AddRepairPasses(Registry& registry) {
  registry.Add<ConvertOpset>();
  registry.Add<DowngradeIr>();
  registry.Add<FitTarget>();
  registry.Add<UnifyDtypes>();
}

}  // namespace ortopt
