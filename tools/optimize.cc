#include "tools/optimize.h"

#include <chrono>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/infer.h"

namespace ortopt {
namespace {

using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

absl::Status Announce(const OptimizeOptions& options, const Progress& progress) {
  return !options.progress || options.progress(progress) ? absl::OkStatus() : absl::CancelledError("cancelled");
}

absl::StatusOr<std::vector<ModelFile>> Write(LoadedModel& source, const std::filesystem::path& output,
                                             const OptimizeOptions& options) {
  const auto announce = [&](int64_t done_bytes, int64_t total_bytes) {
    return Announce(options, {"writing", done_bytes, total_bytes, /*needs_clean_up=*/true});
  };
  ABSL_RETURN_IF_ERROR(announce(0, 0));
  return WriteModel(*source.model, output,
                    {source.files, [&](int64_t done, int64_t total) { return announce(done, total).ok(); }});
}

}  // namespace

absl::StatusOr<Report> Optimize(Model& model, const OptimizeOptions& options) {
  const Clock::time_point start = Clock::now();
  const Pipeline& pipeline = options.pipeline;
  InferModel(model);
  ABSL_ASSIGN_OR_RETURN(const Target target,
                        Target::Resolve(pipeline.target.empty() ? "auto" : pipeline.target, pipeline.provider, model));
  Report report{pipeline.name, target.name(), pipeline.provider, CollectStats(model, pipeline.provider)};
  RunHooks hooks;
  hooks.before = [&](const Step& step) { return Announce(options, {step.pass->name}); };
  ABSL_ASSIGN_OR_RETURN(report.passes, RunSteps(model, pipeline.steps, target, hooks));
  report.after = CollectStats(model, pipeline.provider);
  report.defects = ListDefects(model);
  report.seconds = SecondsSince(start);
  return report;
}

absl::StatusOr<Report> OptimizeAndWrite(LoadedModel& source, const std::filesystem::path& output,
                                        const OptimizeOptions& options) {
  const Clock::time_point start = Clock::now();
  absl::StatusOr<Report> report = Optimize(*source.model, options);
  if (!report.ok()) {
    if (source.files.empty()) return report;
    return absl::Status(report.status().code(),
                        absl::StrCat(source.files[0].path.string(), ": ", report.status().message()));
  }
  report->before.files = source.files;
  ABSL_ASSIGN_OR_RETURN(report->after.files, Write(source, output, options));
  report->seconds = SecondsSince(start);
  return report;
}

absl::StatusOr<Report> OptimizeFile(const std::filesystem::path& input, const std::filesystem::path& output,
                                    const OptimizeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel source, ReadModel(input));
  return OptimizeAndWrite(source, output, options);
}

}  // namespace ortopt
