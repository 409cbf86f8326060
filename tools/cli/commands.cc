#include "tools/cli/commands.h"

#include <cmath>
#include <cstdio>
#include <deque>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "tools/cli/progress_bar.h"
#include "tools/extract.h"
#include "tools/files.h"
#include "tools/html.h"
#include "tools/json.h"
#include "tools/merge.h"
#include "tools/optimize.h"
#include "tools/reference.h"
#include "tools/text.h"

namespace ortopt::cli {
namespace {

namespace fs = std::filesystem;

void Print(std::string_view text, std::FILE* stream = stdout) { std::fwrite(text.data(), 1, text.size(), stream); }

int Fail(const absl::Status& status) {
  Print(absl::StrCat("error: ", PrintableLines(status.message()), "\n"), stderr);
  return kFailed;
}

int PrintOrFail(const absl::StatusOr<std::string>& text) {
  return text.ok() ? (Print(*text), kDone) : Fail(text.status());
}

// Kept until the process ends: freeing a large graph piece by piece takes time, and gains nothing.
absl::StatusOr<LoadedModel*> Keep(absl::StatusOr<LoadedModel> model) {
  static auto& models = *new std::deque<LoadedModel>;
  ABSL_RETURN_IF_ERROR(model.status());
  return &models.emplace_back(*std::move(model));
}

// To look at a graph, its data files need not be there.
absl::StatusOr<LoadedModel*> ReadToView(const fs::path& path) {
  std::vector<std::string> problems;
  ABSL_ASSIGN_OR_RETURN(LoadedModel * loaded, Keep(ReadModel(path, {&problems})));
  if (!problems.empty()) {
    Print(absl::StrCat("warning: ", Printable(path.string()), " has problems; see `ortopt check`\n"), stderr);
  }
  InferModel(*loaded->model);
  return loaded;
}

std::string TargetOf(const Arguments& arguments) { return arguments.target.empty() ? "auto" : arguments.target; }

// Each Choose function fills in its last argument, or prints an error and returns the exit status.
// The command line wins over the file.
int ChoosePipeline(const Arguments& arguments, const std::string& preset, Pipeline& pipeline) {
  if (const absl::Status status = Target::CheckNames(TargetOf(arguments), arguments.provider); !status.ok())
    return WrongUsage(status.message());
  if (arguments.passes.empty()) {
    absl::StatusOr<Pipeline> loaded = LoadPipeline(arguments.pipeline.empty() ? preset : arguments.pipeline);
    if (absl::IsNotFound(loaded.status())) return WrongUsage(loaded.status().message());
    if (!loaded.ok()) return Fail(loaded.status());
    pipeline = *std::move(loaded);
  } else {
    absl::StatusOr<std::vector<Step>> steps = ParseSteps(arguments.passes, "--passes");
    if (!steps.ok()) return WrongUsage(steps.status().message());
    pipeline = {.name = arguments.passes, .steps = *std::move(steps)};
  }
  if (!arguments.input.empty()) pipeline.input = arguments.input;
  if (!arguments.input.empty() || !arguments.output.empty()) pipeline.output = arguments.output;
  if (!arguments.target.empty()) pipeline.target = arguments.target;
  if (!arguments.provider.empty()) pipeline.provider = arguments.provider;
  return kDone;
}

int ChooseVerifying(const Arguments& arguments, VerifyOptions& options) {
  for (const double tolerance : {arguments.rtol.value_or(0), arguments.atol.value_or(0)}) {
    if (!std::isfinite(tolerance) || tolerance < 0) return WrongUsage("--rtol and --atol must be numbers from 0");
  }
  if (arguments.timeout.value_or(1) < 1) return WrongUsage("--timeout must be at least 1");
  options = {{arguments.inputs.begin(), arguments.inputs.end()},
             arguments.runtime,
             arguments.rtol,
             arguments.atol,
             arguments.timeout.value_or(options.timeout_seconds)};
  return kDone;
}

int ChooseReports(const Arguments& arguments, OptimizeOptions& options) {
  for (const std::string& report : arguments.reports) {
    if (!report.ends_with(".json") && !report.ends_with(".html")) {
      return WrongUsage(absl::StrCat("the report '", report, "' must end in .json or .html"));
    }
    for (const fs::path& other : {options.pipeline.input, options.pipeline.output, fs::path(arguments.pipeline)}) {
      std::error_code ignored;
      if (fs::weakly_canonical(fs::absolute(report, ignored), ignored) !=
          fs::weakly_canonical(fs::absolute(other, ignored), ignored))
        continue;
      return WrongUsage(absl::StrCat("the report would overwrite '", other.string(), "'; give it another name"));
    }
    if (const absl::Status status = CheckWritable(report); !status.ok()) return Fail(status);
  }
  options.with_blocks = !arguments.reports.empty();
  options.dump_folder = arguments.dump;
  return kDone;
}

absl::StatusOr<Report> OptimizeWithProgress(LoadedModel& source, OptimizeOptions options, bool quiet) {
  ProgressBar bar(!quiet);
  options.progress = bar.callback();
  return OptimizeAndWrite(source, options.pipeline.output, options);
}

int OptimizeAndReport(absl::StatusOr<LoadedModel> source, const OptimizeOptions& options, const Arguments& arguments) {
  const absl::StatusOr<LoadedModel*> kept = Keep(std::move(source));
  if (!kept.ok()) return Fail(kept.status());
  const absl::StatusOr<Report> report = OptimizeWithProgress(**kept, options, arguments.quiet);
  if (!report.ok()) return Fail(report.status());
  for (const std::string& path : arguments.reports) {
    const absl::Status status = WriteTextFile(path, path.ends_with(".json") ? ToJson(*report) : ToHtml(*report));
    if (!status.ok()) return Fail(absl::InternalError(absl::StrCat(status.message(), "; the model was written")));
  }
  if (arguments.json) {
    Print(ToJson(*report));
  } else {
    if (!arguments.quiet) Print(FormatSummary(*report, arguments.explain));
    if (arguments.explain) Print((arguments.quiet ? "" : "\n") + FormatDeclines(*report));
  }
  std::fflush(stdout);
  Print(FormatWarnings(*report), stderr);
  return kDone;
}

absl::StatusOr<std::string> InspectText(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel * loaded, ReadToView(arguments.input));
  if (!arguments.text) return arguments.json ? ToJson(Inspect(*loaded)) : FormatInspection(Inspect(*loaded));
  ABSL_ASSIGN_OR_RETURN(const std::string text, PrintModelText(*loaded->model));
  return PrintableLines(text.ends_with('\n') ? text : text + "\n");
}

absl::StatusOr<std::string> DiffText(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const LoadedModel* a, Keep(ReadModel(arguments.input)));
  ABSL_ASSIGN_OR_RETURN(const LoadedModel* b, Keep(ReadModel(arguments.second_input)));
  InferModel(*a->model);
  InferModel(*b->model);
  const Diff diff = DiffModels(*a, *b, arguments.weights);
  return arguments.json ? ToJson(diff) : FormatDiff(diff);
}

absl::StatusOr<std::string> ExtractText(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel * loaded, Keep(ReadModel(arguments.input)));
  InferModel(*loaded->model);
  if (const absl::Status status = Extract(*loaded->model, arguments.inputs, arguments.outputs); !status.ok()) {
    return absl::Status(status.code(), absl::StrCat(arguments.input, ": ", status.message()));
  }
  ABSL_ASSIGN_OR_RETURN(const Report report,
                        OptimizeWithProgress(*loaded, {{.output = arguments.output}}, arguments.quiet));
  loaded->files = report.after.files;
  return arguments.json ? ToJson(Inspect(*loaded)) : arguments.quiet ? "" : FormatInspection(Inspect(*loaded));
}

absl::StatusOr<Verification> VerifyWithProgress(const Arguments& arguments, const VerifyOptions& options) {
  ProgressBar bar(/*wanted=*/true);
  ABSL_ASSIGN_OR_RETURN(Verifier verifier, Verifier::Create(arguments.input, options, bar.callback()));
  return verifier.Compare(arguments.second_input);
}

}  // namespace

int WrongUsage(std::string_view message) {
  Print(absl::StrCat("error: ", PrintableLines(message), "\nRun `ortopt --help` for the usage.\n"), stderr);
  return kWrongUsage;
}

int RunOptimize(const Arguments& arguments) {
  OptimizeOptions options;
  if (const int status = ChoosePipeline(arguments, "default", options.pipeline)) return status;
  if (arguments.print_pipeline) return PrintOrFail(ToJson(options.pipeline));
  if (options.pipeline.input.empty()) return WrongUsage("no model to read; write `ortopt model.onnx -o out.onnx`");
  if (options.pipeline.output.empty()) return WrongUsage("no place for the result; add `-o out.onnx`");
  if (const int status = ChooseReports(arguments, options)) return status;
  if (const int status = arguments.verify ? ChooseVerifying(arguments, options.verify.emplace()) : kDone) return status;
  return OptimizeAndReport(ReadModel(options.pipeline.input), options, arguments);
}

int RunMerge(const Arguments& arguments) {
  OptimizeOptions options;
  if (const int status = ChoosePipeline(arguments, "copy", options.pipeline)) return status;
  if (const int status = ChooseReports(arguments, options)) return status;
  return OptimizeAndReport(ReadAndMerge(arguments.input, arguments.second_input), options, arguments);
}

int RunCheck(const Arguments& arguments) {
  const absl::StatusOr<CheckResult> result = CheckModel(arguments.input, TargetOf(arguments), arguments.provider);
  if (!result.ok()) return WrongUsage(result.status().message());
  Print(arguments.json ? ToJson(*result) : FormatCheck(*result));
  return result->problems.empty() ? kDone : kFailed;
}

int RunInspect(const Arguments& arguments) { return PrintOrFail(InspectText(arguments)); }

int RunDiff(const Arguments& arguments) { return PrintOrFail(DiffText(arguments)); }

int RunVerify(const Arguments& arguments) {
  VerifyOptions options;
  if (const int status = ChooseVerifying(arguments, options)) return status;
  const absl::StatusOr<Verification> result = VerifyWithProgress(arguments, options);
  if (!result.ok()) return Fail(result.status());
  Print(arguments.json ? ToJson(*result) : absl::StrCat(FormatOutputErrors(*result), FormatVerdict(*result), "\n"));
  return result->verdict == Verification::Verdict::kPassed ? kDone : kFailed;
}

int RunExtract(const Arguments& arguments) {
  if (arguments.inputs.empty() && arguments.outputs.empty())
    return WrongUsage("name values with --inputs or --outputs");
  return PrintOrFail(ExtractText(arguments));
}

int RunPasses(const Arguments& arguments) {
  const Registry& registry = BuiltInPasses();
  if (arguments.json) return PrintOrFail(PipelineSchema(registry));
  if (arguments.markdown) return PrintOrFail(FormatPassesPage(registry));
  if (arguments.pass.empty()) return PrintOrFail(FormatPassList(registry));
  if (const auto pass = registry.Find(arguments.pass)) return PrintOrFail(FormatPassHelp(*pass));
  return WrongUsage(MakeStep(arguments.pass).status().message());
}

}  // namespace ortopt::cli
