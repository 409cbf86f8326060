#include "tools/optimize.h"

#include <algorithm>
#include <cmath>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "graph/errors.h"
#include "graph/infer.h"
#include "passes/stopwatch.h"
#include "tools/files.h"
#include "tools/inspect.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;

absl::Status Announce(const OptimizeOptions& options, const Progress& progress) {
  return !options.progress || options.progress(progress) ? absl::OkStatus() : absl::CancelledError("cancelled");
}

absl::StatusOr<std::vector<ModelFile>> Write(LoadedModel& source, const fs::path& output, std::string_view stage,
                                             const OptimizeOptions& options) {
  const auto announce = [&](int64_t done_bytes, int64_t total_bytes) {
    return Announce(options, {stage, done_bytes, total_bytes, /*needs_clean_up=*/true});
  };
  ABSL_RETURN_IF_ERROR(announce(0, 0));
  return WriteModel(*source.model, output,
                    {source.files, [&](int64_t done, int64_t total) { return announce(done, total).ok(); }});
}

absl::Status Dump(Model& model, const fs::path& folder, int index, std::string_view name) {
  if (folder.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const std::string text, PrintModelText(model));
  ABSL_RETURN_IF_ERROR(Validate(model));  // Printing may add an Identity to name an output.
  return WriteTextFile(folder / absl::StrFormat("%02d-%s.onnxtxt", index, name), text);
}

struct Plan {
  Target target;
  std::vector<Step> steps;
};

// Infers the model.
absl::StatusOr<Plan> MakePlan(Model& model, const Pipeline& pipeline) {
  InferModel(model);
  ABSL_ASSIGN_OR_RETURN(const Target target,
                        Target::Resolve(pipeline.target.empty() ? "auto" : pipeline.target, pipeline.provider, model));
  Plan plan{target, pipeline.steps};
  // What these passes leave can meet faults of the runtime that the source did not.
  const auto rewrites = [](const Step& step) {
    return step.pass->name == "simplify" || step.pass->name == "fuse" || step.pass->name == "convert-opset";
  };
  const bool needs_fitting = !target.is_auto() || std::ranges::any_of(plan.steps, rewrites);
  if (needs_fitting && (plan.steps.empty() || plan.steps.back().pass->name != "fit-target")) {
    ABSL_ASSIGN_OR_RETURN(plan.steps.emplace_back(), MakeStep("fit-target"));
  }
  return plan;
}

void NoteStatedSizes(const Model& model, const Pipeline& pipeline, Report& report) {
  const int64_t heads = pipeline.stated_heads, hidden_size = pipeline.stated_hidden_size;
  if (heads <= 0 && hidden_size <= 0) return;
  std::vector<AttentionGroup> groups = FindArchitecture(model).attention;
  std::erase_if(groups, [](const AttentionGroup& group) { return group.heads == 0 || group.head_size == 0; });
  const auto agrees = [&](const AttentionGroup& group) {
    return (heads <= 0 || heads == group.heads) && (hidden_size <= 0 || hidden_size == group.heads * group.head_size);
  };
  if (groups.empty() || std::ranges::any_of(groups, agrees)) return;
  report.notes.push_back(
      absl::StrFormat("num_heads is %d and hidden_size %d, but the graph has %d heads of size %d; the graph wins",
                      heads, hidden_size, groups[0].heads, groups[0].head_size));
}

// Leaves what the report says of the result to DescribeResult.
absl::StatusOr<Report> RunPipeline(Model& model, const OptimizeOptions& options) {
  const Pipeline& pipeline = options.pipeline;
  ABSL_ASSIGN_OR_RETURN(const Plan plan, MakePlan(model, pipeline));
  Report report{pipeline.name, plan.target.name(), pipeline.provider};
  report.before = options.with_source_runtime ? CollectStats(model, pipeline.provider) : CountParts(model);
  report.notes = pipeline.notes;
  NoteStatedSizes(model, pipeline, report);
  if (options.with_blocks) report.block_before = FindRepeatedBlock(model);
  int index = 0;
  ABSL_RETURN_IF_ERROR(Dump(model, options.dump_folder, index, "source"));
  RunHooks hooks;
  hooks.before = [&](const Step& step) { return ++index, Announce(options, {step.pass->name}); };
  hooks.after = [&](const PassResult& pass) {
    return pass.changed ? Dump(model, options.dump_folder, index, pass.name) : absl::OkStatus();
  };
  ABSL_ASSIGN_OR_RETURN(report.passes, RunSteps(model, plan.steps, plan.target, hooks));
  return report;
}

void DescribeResult(const Model& model, const OptimizeOptions& options, Report& report) {
  report.after = CollectStats(model, options.pipeline.provider);
  report.defects = ListDefects(model);
  if (options.with_blocks) report.block_after = FindRepeatedBlock(model);
}

// Runs the pipeline again, verifying after each pass, and says in a sentence where the outputs first diverge.
absl::StatusOr<std::string> Blame(const fs::path& input, const OptimizeOptions& options, Verifier& verifier,
                                  const fs::path& scratch) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel source, ReadModel(input));
  ABSL_ASSIGN_OR_RETURN(const Plan plan, MakePlan(*source.model, options.pipeline));
  fs::path last_good = input;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(const auto passes, RunSteps(*source.model, {&plan.steps[i], 1}, plan.target));
    if (!passes[0].changed) continue;
    const fs::path candidate = scratch / (last_good == scratch / "a.onnx" ? "b.onnx" : "a.onnx");
    ABSL_RETURN_IF_ERROR(Write(source, candidate, "verifying", options).status());
    ABSL_RETURN_IF_ERROR(Validate(*source.model));
    ABSL_ASSIGN_OR_RETURN(const Verification verification, verifier.Compare(candidate));
    if (verification.verdict == Verification::Verdict::kMismatch) {
      ABSL_ASSIGN_OR_RETURN(const std::string value, verifier.FindDivergence(last_good, candidate, scratch));
      return absl::StrCat("The first pass that diverges is '", passes[0].name, "' (step ", i + 1, ").",
                          value.empty() ? "" : absl::StrCat("\nThe first value is ", value, "."));
    }
    last_good = candidate;
  }
  return "No edit of the graph diverges on its own.";
}

absl::StatusOr<Verification> Verify(LoadedModel& source, const OptimizeOptions& options, Verifier& verifier) {
  ABSL_RETURN_IF_ERROR(Announce(options, {.stage = "verifying", .needs_clean_up = true}));
  ABSL_ASSIGN_OR_RETURN(const fs::path scratch, MakeScratchFolder());
  const absl::Cleanup remove_scratch = [&] {
    std::error_code ignored;
    fs::remove_all(scratch, ignored);
  };
  ABSL_RETURN_IF_ERROR(Write(source, scratch / "b.onnx", "verifying", options).status());
  ABSL_ASSIGN_OR_RETURN(Verification verification, verifier.Compare(scratch / "b.onnx"));
  if (verification.verdict != Verification::Verdict::kMismatch) return verification;
  const absl::StatusOr<std::string> blame = Blame(source.files[0].path, options, verifier, scratch);
  if (absl::IsCancelled(blame.status())) return blame.status();
  std::string message =
      absl::StrCat(FormatVerdict(verification), ".\n",
                   blame.ok() ? *blame : absl::StrCat("The pass was not found: ", blame.status().message()),
                   "\nNothing was written.");
  const auto is_finite = [](const OutputError& error) { return std::isfinite(error.largest_error); };
  if (!verification.outputs.empty() && std::ranges::all_of(verification.outputs, is_finite)) {
    absl::StrAppendFormat(&message, " If the pass is meant to lose precision, raise --rtol (%g) or --atol (%g).",
                          verification.tolerance.rtol, verification.tolerance.atol);
  }
  return absl::DataLossError(message);
}

absl::StatusOr<Report> RunAndVerify(LoadedModel& source, const OptimizeOptions& options) {
  if (!options.verify) return RunPipeline(*source.model, options);
  if (source.files.empty()) return absl::InvalidArgumentError("verifying needs a source that was read from a file");
  VerifyOptions verify = *options.verify;
  for (const Step& step : options.pipeline.steps) verify.allow_fewer_outputs |= step.pass->name == "extract";
  ABSL_ASSIGN_OR_RETURN(Verifier verifier, Verifier::Create(source.files[0].path, verify, options.progress));
  ABSL_ASSIGN_OR_RETURN(Report report, RunPipeline(*source.model, options));
  ABSL_ASSIGN_OR_RETURN(report.verification, Verify(source, options, verifier));
  return report;
}

}  // namespace

absl::StatusOr<Report> Optimize(Model& model, const OptimizeOptions& options) {
  if (options.verify) return absl::InvalidArgumentError("verifying needs a source that was read from a file");
  const Stopwatch stopwatch;
  ABSL_ASSIGN_OR_RETURN(Report report, RunPipeline(model, options));
  DescribeResult(model, options, report);
  report.seconds = stopwatch.seconds();
  return report;
}

absl::StatusOr<Report> OptimizeAndWrite(LoadedModel& source, const fs::path& output, const OptimizeOptions& options) {
  const Stopwatch stopwatch;
  absl::StatusOr<Report> report = RunAndVerify(source, options);
  if (!report.ok()) {
    if (source.files.empty()) return report;
    const absl::Status& status = report.status();
    return InContext(source.files[0].path.string(), status);
  }
  ABSL_ASSIGN_OR_RETURN(std::vector<ModelFile> files, Write(source, output, "writing", options));
  DescribeResult(*source.model, options, *report);  // Writing may add an Identity to name an output.
  report->before.files = source.files;
  report->after.files = std::move(files);
  report->seconds = stopwatch.seconds();
  return report;
}

absl::StatusOr<Report> OptimizeFile(const fs::path& input, const fs::path& output, const OptimizeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel source, ReadModel(input));
  return OptimizeAndWrite(source, output, options);
}

}  // namespace ortopt
