#include "passes/repair/diagnose.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "passes/repair/downgrade_ir.h"
#include "passes/repair/fit_target.h"
#include "passes/repair/unify_dtypes.h"
#include "passes/runtime/kernels.h"

namespace ortopt {
namespace {

constexpr std::string_view kModel = "the model";
constexpr std::string_view kUnify = "optimize it, which runs unify-dtypes";
constexpr std::string_view kCorrect = "correct the model where it was made";
constexpr int64_t kOldestLoadedOpset = 7;

std::string PathOf(const Node& node) {
  std::string path = node.Describe();
  for (const Node* owner = node.graph().owner(); owner; owner = owner->graph().owner()) {
    absl::StrAppend(&path, " in ", owner->Describe());
  }
  return path;
}

class Diagnosis {
 public:
  Diagnosis(const Model& model, const Target& target)
      : model_(model), target_(target), fit_(absl::StrCat("optimize with --target ", target.name())) {
    for (const Function& function : model.functions) functions_.emplace(function.domain, function.name);
  }

  void CheckVersions() {
    const std::string limit = absl::StrCat(", and ", target_.name(), " stops at ");
    if (model_.ir_version > target_.max_ir_version()) {
      Add(kModel, absl::StrCat("its IR version is ", model_.ir_version, limit, target_.max_ir_version()), fit_);
      for (std::string& reason : FindInexpressible(model_, target_.max_ir_version())) {
        Add(kModel, std::move(reason), absl::StrCat(fit_, ", which converts 4-bit weights; or use a newer runtime"));
      }
    }
    for (const OpsetImport& import : model_.opsets()) {
      if (import.version <= target_.max_opset(import.domain)) continue;
      const std::string what = import.domain.empty() ? "opset " : absl::StrCat(import.domain, " at version ");
      Add(kModel, absl::StrCat("it imports ", what, import.version, limit, target_.max_opset(import.domain)), fit_);
    }
    if (target_.standard_only()) return;
    if (model_.opset() > 0 && model_.opset() < kOldestLoadedOpset) {
      Add(kModel,
          absl::StrCat("it imports opset ", model_.opset(), ", and ONNX Runtime starts at ", kOldestLoadedOpset), fit_);
    }
    if (HasAmbiguousOverloads(model_)) {
      Add(kModel, "two of its functions differ only in their overload, which ONNX Runtime ignores", "optimize it");
    }
  }

  void CheckGraph(const Graph& graph) {
    for (const Node& node : graph.nodes()) {
      CheckNode(node);
      for (const Graph* subgraph : node.Subgraphs()) CheckGraph(*subgraph);
    }
    if (graph.sink().defective) Add(PathOf(graph.sink()), DefectOf(graph.sink()), kUnify);
  }

  std::vector<LoadProblem> problems;

 private:
  void Add(std::string_view place, std::string message, std::string_view fix) {
    problems.push_back({std::string(place), std::move(message), std::string(fix)});
  }

  std::string DefectOf(const Node& node) const {
    const auto found = model_.defects.find(node.id());
    return found == model_.defects.end() ? "it is defective" : found->second;
  }

  void CheckNode(const Node& node) {
    // Shapes that clash inside a branch or a body fail only if it runs.
    if (node.defective && DescribeTypeMismatch(node)) {
      Add(PathOf(node), DefectOf(node), kUnify);
    } else if (node.defective && !node.graph().owner()) {
      Add(PathOf(node), DefectOf(node), kCorrect);
    }
    for (const Value* output : node.outputs()) {
      if (!output || !HasWrongValueInfo(*output)) continue;
      Add(PathOf(node),
          absl::StrCat("value_info has '", output->name, "' as ", Name(output->declared->dtype), ", but it is ",
                       Name(output->dtype())),
          kUnify);
    }
    if (const std::optional<std::string> reason = WhyItWillNotRun(node, target_)) {
      Add(PathOf(node), *reason, fit_);
    } else if (node.op().signature) {
      CheckAttributes(node);
    } else if (!functions_.contains({node.op().domain, node.op().type})) {
      CheckUnknownOperator(node);
    }
  }

  void CheckUnknownOperator(const Node& node) {
    const Op& op = node.op();
    const int64_t opset = model_.opset(op.domain);
    if (op.domain.empty() && opset < kOldestLoadedOpset) return;
    if (op.domain.empty() && opset > NewestKnownOpset()) return CheckNewerOperator(node);
    if (opset == 0 && op.domain != kContribDomain) {
      Add(PathOf(node), absl::StrCat("the model does not import the domain '", op.domain, "'"), "add the import");
    } else if (op.domain != "com.microsoft.nchwc" && !HasCpuKernelAt(op.name, std::max<int64_t>(opset, 1))) {
      Add(PathOf(node), absl::StrCat("neither ONNX nor ONNX Runtime defines ", op.name, " at version ", opset),
          op.domain.empty() ? kCorrect : "register its library of custom operators with the runtime");
    }
  }

  // libonnx does not have it yet, but the runtime's registries may.
  void CheckNewerOperator(const Node& node) {
    if (target_.standard_only() || !target_.includes_cpu() || model_.opset() > target_.max_opset()) return;
    const Releases lacking = target_.runtimes().releases - RunsOnCpu(node, model_.opset(), Functions::kOfAnyType);
    if (lacking.empty()) return;
    Add(PathOf(node),
        absl::StrCat(lacking.ToString(), " has no CPU kernel for ", node.op().name, " at opset ", model_.opset()),
        "export the model at an older opset");
  }

  void CheckAttributes(const Node& node) {
    const Op& op = node.op();
    // The runtime checks no attribute of its own operators in the standard domain, and its Attention has more from
    // opset 25 on than libonnx knows.
    const bool lists_all = !op.domain.empty() || (!op.signature->is_contrib && model_.opset() <= NewestKnownOpset() &&
                                                  (op.type != "Attention" || model_.opset() < 25));
    for (const Attribute& attribute : node.attributes()) {
      const Signature::AttributeSpec* spec = op.signature->FindAttribute(attribute.name);
      if (!spec && lists_all && !attribute.name.starts_with("__")) {
        Add(PathOf(node), absl::StrCat("its operator has no attribute '", attribute.name, "'"), kCorrect);
      } else if (spec && !spec->Accepts(attribute.value)) {
        Add(PathOf(node), absl::StrCat("its attribute '", attribute.name, "' has the wrong type"), kCorrect);
      }
    }
  }

  const Model& model_;
  const Target& target_;
  std::string fit_;
  absl::flat_hash_set<std::pair<std::string_view, std::string_view>> functions_;
};

}  // namespace

std::vector<LoadProblem> WhyItWillNotLoad(const Model& model, const Target& target) {
  // Versions that are newer than we know are kept under `auto`, but no release that we know loads them.
  const std::string_view provider = !target.includes_cpu() ? "cuda" : !target.includes_cuda() ? "cpu" : "";
  const Target judge = target.is_auto() ? Target::Resolve("ort", provider, model).value_or(target) : target;
  Diagnosis diagnosis(model, judge);
  diagnosis.CheckVersions();
  diagnosis.CheckGraph(model.graph());
  for (const Function& function : model.functions) {
    ForEachNode(*function.body, [&](const Node& node) {
      if (const std::optional<std::string> reason = WhyItWillNotRun(node, judge)) {
        diagnosis.problems.push_back({absl::StrCat(PathOf(node), " in function '", function.name, "'"), *reason,
                                      absl::StrCat("optimize with --target ", judge.name())});
      }
    });
  }
  return std::move(diagnosis.problems);
}

}  // namespace ortopt
