#include "passes/runner.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/errors.h"
#include "graph/infer.h"
#include "passes/repair/runtime_faults.h"
#include "passes/stopwatch.h"

namespace ortopt {
namespace {

absl::Status BrokenBy(std::string_view culprit, const absl::Status& cause) {
  return absl::InternalError(
      absl::StrCat(culprit, " broke the graph: ", cause.message(),
                   ". This is a fault in the pass; leave it out of the pipeline, and report it"));
}

absl::Status Timed(absl::Status (*check)(Model&), Model& model, PassResult& result) {
  const Stopwatch stopwatch;
  const absl::Status status = check(model);
  result.validation_seconds += stopwatch.seconds();
  result.seconds += stopwatch.seconds();
  return status;
}

// `fusions` is given for the last step.
absl::Status RunStep(Model& model, const Step& step, PassContext context, const WeightFusions* fusions,
                     PassResult& result) {
  const Stopwatch stopwatch;
  const int64_t revision = model.revision();
  if (const absl::Status status = step.pass->run(model, step.options, context); !status.ok()) {
    return InContext(result.name, status);
  }
  if (fusions) KeepWeightFusions(*fusions, model, context);
  result.seconds = stopwatch.seconds();
  if (const absl::Status status = Timed(Validate, model, result); !status.ok()) {
    return BrokenBy(absl::StrCat("pass '", result.name, "'"), status);
  }
  result.changed = model.revision() != revision;
  result.nodes_after = result.changed ? CountNodes(model) : result.nodes_before;
  return absl::OkStatus();
}

}  // namespace

int64_t CountNodes(const Model& model) {
  int64_t count = 0;
  ForEachGraph(model.graph(), [&](Graph& graph) { count += graph.num_nodes(); });
  return count;
}

absl::StatusOr<std::vector<PassResult>> RunSteps(Model& model, std::span<const Step> steps, const Target& target,
                                                 const RunHooks& hooks) {
  std::vector<PassResult> results;
  std::vector<std::string> editors;
  int64_t nodes = CountNodes(model);
  const WeightFusions fusions = FindWeightFusions(model);
  for (const Step& step : steps) {
    if (hooks.before) {
      ABSL_RETURN_IF_ERROR(hooks.before(step));
    }
    results.push_back({.name = step.pass->name, .nodes_before = nodes});
    PassResult& result = results.back();
    const auto is_same_pass = [&](const Step& other) { return other.pass->name == step.pass->name; };
    const bool runs_again = std::ranges::any_of(steps.subspan(results.size()), is_same_pass);
    ABSL_RETURN_IF_ERROR(
        RunStep(model, step, {target, result.report, runs_again}, &step == &steps.back() ? &fusions : nullptr, result));
    nodes = result.nodes_after;
    if (result.changed) editors.push_back(absl::StrCat("'", result.name, "'"));
    if (hooks.after) {
      ABSL_RETURN_IF_ERROR(hooks.after(result));
    }
  }
  if (editors.empty()) return results;
  if (const absl::Status status = Timed(Audit, model, results.back()); !status.ok()) {
    return BrokenBy(absl::StrCat("pass ", absl::StrJoin(editors, " or ")), status);
  }
  DeclareInferredTypes(model);
  return results;
}

}  // namespace ortopt
