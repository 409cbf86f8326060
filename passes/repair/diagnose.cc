#include "passes/repair/diagnose.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "passes/repair/downgrade_ir.h"
#include "passes/repair/fit_target.h"
#include "passes/repair/unify_dtypes.h"

namespace ortopt {
namespace {

constexpr std::string_view kModel = "the model";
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
    if (graph.sink().defective)
      Add(PathOf(graph.sink()), DefectOf(graph.sink()), "optimize it, which runs unify-dtypes");
  }

  std::vector<LoadProblem> problems;

 private:
  void Add(std::string_view place, std::string message, std::string fix) {
    problems.push_back({std::string(place), std::move(message), std::move(fix)});
  }

  std::string DefectOf(const Node& node) const {
    const auto found = model_.defects.find(node.id());
    return found == model_.defects.end() ? "it is defective" : found->second;
  }

  void CheckNode(const Node& node) {
    const Op& op = node.op();
    if (node.defective) {
      Add(PathOf(node), DefectOf(node),
          DescribeTypeMismatch(node) ? "optimize it, which runs unify-dtypes" : "correct the model where it was made");
    }
    if (const std::optional<std::string> reason = WhyItWillNotRun(node, target_)) {
      Add(PathOf(node), *reason, fit_);
    } else if (model_.opset(op.domain) == 0) {
      Add(PathOf(node), absl::StrCat("the model does not import the domain '", op.domain, "'"), "add the import");
    } else if (op.domain.empty() && model_.opset() >= kOldestLoadedOpset && model_.opset() <= NewestKnownOpset()) {
      CheckIsDefined(node);
    }
  }

  void CheckIsDefined(const Node& node) {
    const Op& op = node.op();
    if (!op.signature && !functions_.contains({op.domain, op.type}) && FindSignature("", op.type, NewestKnownOpset())) {
      Add(PathOf(node), absl::StrCat("opset ", model_.opset(), " has no ", op.type),
          "export the model at a newer opset");
    }
    for (const Attribute& attribute : node.attributes()) {
      if (!op.signature || op.signature->is_contrib || op.signature->FindAttribute(attribute.name)) continue;
      Add(PathOf(node), absl::StrCat("at opset ", model_.opset(), " it has no attribute '", attribute.name, "'"),
          "correct the model where it was made");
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
