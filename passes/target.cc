#include "passes/target.h"

#include <algorithm>
#include <limits>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "passes/runtime/kernels.h"

namespace ortopt {
namespace {

constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();
constexpr std::string_view kOldestSupported = "ort-1.16.3";

// "ort", "ort-1.17", or "ort-1.17.3": patch releases do not differ in what they load.
std::optional<int> ParseRelease(std::string_view name) {
  if (name == "ort") return KnownReleases().back().minor;
  for (const Release& release : KnownReleases()) {
    std::string_view rest = name;
    if (!absl::ConsumePrefix(&rest, absl::StrCat("ort-", ReleaseName(release.minor)))) continue;
    const bool is_patch = rest.size() == 2 && rest[0] == '.' && absl::ascii_isdigit(rest[1]);
    if (rest.empty() || (is_patch && name >= kOldestSupported)) return release.minor;
  }
  return std::nullopt;
}

void ForEachNodeAnywhere(const Model& model, absl::FunctionRef<void(Node&)> visit) {
  ForEachNode(model.graph(), visit);
  for (const Function& function : model.functions) ForEachNode(*function.body, visit);
}

// The releases that accept the model's IR version and opsets. An import that none accepts counts only for the standard
// domain: for another, it is a mistake that no newer release would forgive.
Releases AcceptVersions(const Model& model) {
  const Release& newest = KnownReleases().back();
  const auto fits = [&](const Release& release) {
    return model.ir_version <= release.ir_version && model.opset() <= release.opset &&
           (model.opset(kMlDomain) <= release.ml_opset || model.opset(kMlDomain) > newest.ml_opset);
  };
  const auto oldest = std::ranges::find_if(KnownReleases(), fits);
  return oldest == KnownReleases().end() ? Releases() : Releases::From(oldest->minor);
}

// Those of them where no node meets an obstacle up to `mildest`, but for obstacles that no release would get past.
Releases AcceptModel(const Model& model, Runtimes runtimes, Obstacle::Kind mildest) {
  runtimes.releases = AcceptVersions(model);
  ForEachNodeAnywhere(model, [&](const Node& node) {
    if (mildest == Obstacle::Kind::kUnknownOperator && FeaturesOf(node.op()).empty()) return;
    for (const Obstacle& obstacle : FindObstacles(node, runtimes)) {
      const Releases rest = runtimes.releases - obstacle.releases;
      if (obstacle.kind <= mildest && !rest.empty()) runtimes.releases = rest;
    }
  });
  return runtimes.releases;
}

Runtimes OnProvider(std::string_view provider) { return {.cpu = provider != "cuda", .cuda = provider != "cpu"}; }

int FirstReleaseWith(Capability capability, bool cuda) {
  switch (capability) {
    case Capability::kAttentionUnidirectional: return cuda ? kFirstUnidirectionalOnCuda : 17;
    case Capability::kRotaryHeads: return 17;
    case Capability::kSkipRmsNormBias:
    case Capability::kGroupQuerySoftcap:
    case Capability::kGroupQueryAttention: return 20;
    case Capability::kGroupQueryWindowCountsSelf: return 24;
    case Capability::kAttentionBiasBroadcast: return 21;
  }
  return std::numeric_limits<int>::max();
}

}  // namespace

absl::Status Target::CheckNames(std::string_view name, std::string_view provider) {
  if (name != "auto" && name != "onnx" && !ParseRelease(name)) {
    return absl::InvalidArgumentError(absl::StrCat("unknown target '", name,
                                                   "'; use auto, onnx, ort, or ort-1.16 (from 1.16.3 on) to ort-",
                                                   ReleaseName(KnownReleases().back().minor)));
  }
  if (!provider.empty() && provider != "cpu" && provider != "cuda") {
    return absl::InvalidArgumentError(absl::StrCat("unknown provider '", provider, "'; use cpu or cuda"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Target> Target::Resolve(std::string_view name, std::string_view provider, const Model& source) {
  ABSL_RETURN_IF_ERROR(CheckNames(name, provider));
  Target target;
  target.runtimes_ = OnProvider(provider);
  target.source_opset_ = source.opset();
  if (const std::optional<int> minor = ParseRelease(name)) {
    target.runtimes_.releases = Releases::From(*minor);
    return target;
  }
  target.mode_ = name == "auto" ? Mode::kAuto : Mode::kStandardOnly;
  // CUDA may run the source on a release whose CPU cannot, and the result must work there too.
  const Obstacle::Kind mildest = target.includes_cuda() ? Obstacle::Kind::kUnknownOperator : Obstacle::Kind::kNoKernel;
  const Releases accepting = AcceptModel(source, target.runtimes_, mildest);
  target.newer_than_known_ = accepting.empty();
  target.runtimes_.releases = Releases::From(accepting.empty() ? KnownReleases().back().minor : accepting.oldest());
  return target;
}

Target Target::Unchecked() {
  Target target;
  target.mode_ = Mode::kUnchecked;
  return target;
}

std::string Target::name() const {
  return is_unlimited() ? "onnx" : absl::StrCat("ort-", ReleaseName(runtimes_.releases.oldest()));
}

int64_t Target::max_ir_version() const {
  return is_unlimited() ? kNoLimit : ReleaseNumbered(runtimes_.releases.oldest()).ir_version;
}

int64_t Target::max_opset(std::string_view domain) const {
  return is_unlimited() ? kNoLimit : ReleaseNumbered(runtimes_.releases.oldest()).MaxOpset(domain);
}

Target Target::Raised() const {
  Target raised = *this;
  if (is_auto()) raised.runtimes_.releases = Releases::From(KnownReleases().back().minor);
  return raised;
}

absl::Status Target::Accepts(const Node& node) const {
  const Op& op = node.op();
  if (!op.signature) return absl::FailedPreconditionError(absl::StrCat(op.name, " is unknown at this opset"));
  if (op.signature->is_contrib && !allows_contrib()) {
    return absl::FailedPreconditionError(absl::StrCat(op.name, " is not a standard operator at this opset"));
  }
  if (mode_ == Mode::kUnchecked) return absl::OkStatus();
  const std::vector<Obstacle> obstacles = FindObstacles(node, runtimes_);
  return obstacles.empty() ? absl::OkStatus() : absl::FailedPreconditionError(obstacles.front().ToString());
}

// Whether the operator exists for this target, and its signature allows the type.
bool Target::MayEmit(const Op& op, DType dtype) const {
  if (!op.signature || (op.signature->is_contrib && !allows_contrib())) return false;
  const Signature::Parameter* first = op.signature->inputs.empty() ? op.signature->output(0) : op.signature->input(0);
  if (!first || !op.signature->type_variables[first->type_variable].dtypes.Contains(dtype)) return false;
  const std::span<const ContribFeature> features = FeaturesOf(op);
  return features.empty() || !features[0].part.empty() || features[0].first_release <= runtimes_.releases.oldest();
}

bool Target::HasKernel(const Op& op, DType dtype) const {
  if (!MayEmit(op, dtype)) return false;
  if (!includes_cpu() && HasFusedCudaKernel(op, dtype)) return true;
  // The opset itself matters to a few kernels. The source's serves unless a pass has moved away from it.
  const bool unmoved = op.domain.empty() && FindSignature("", op.type, source_opset_) == op.signature;
  return (runtimes_.releases - RunsOnCpu(op, unmoved ? source_opset_ : op.signature->since_version, dtype)).empty();
}

bool Target::HasNativeKernel(const Op& op, DType dtype) const {
  if (!HasKernel(op, dtype)) return false;
  if (includes_cpu() && !(runtimes_.releases - HasCpuKernel(op, dtype)).empty()) return false;
  return !includes_cuda() || !op.signature->is_contrib || HasFusedCudaKernel(op, dtype);
}

bool Target::Has(Capability capability) const {
  return runtimes_.releases.oldest() >= FirstReleaseWith(capability, includes_cuda());
}

std::optional<std::string> OldestRuntime(const Model& model, std::string_view provider) {
  const Releases accepting = AcceptModel(model, OnProvider(provider), Obstacle::Kind::kWrong);
  return accepting.empty() ? std::nullopt : std::optional(ReleaseName(accepting.oldest()));
}

bool NeedsOnnxRuntime(const Model& model) {
  bool needs = false;
  ForEachNodeAnywhere(model, [&](const Node& node) {
    const Op& op = node.op();
    needs |= op.domain.starts_with(kContribDomain) || (op.signature && op.signature->is_contrib);
  });
  return needs;
}

}  // namespace ortopt
