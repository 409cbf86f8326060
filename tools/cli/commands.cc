#include "tools/cli/commands.h"

#include <cmath>
#include <cstdio>
#include <deque>
#include <thread>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "graph/errors.h"
#include "graph/infer.h"
#include "passes/extract.h"
#include "tools/cli/progress_bar.h"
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

bool IsSamePath(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(a, ignored), ignored) ==
         fs::weakly_canonical(fs::absolute(b, ignored), ignored);
}

// Each Choose function fills in its last argument, or prints an error and returns the exit status.
int ChoosePipeline(const Arguments& arguments, const std::string& preset, Pipeline& pipeline) {
  if (arguments.passes.empty()) {
    absl::StatusOr<Pipeline> loaded = OpenPipeline(arguments.pipeline.empty() ? preset : arguments.pipeline);
    if (absl::IsNotFound(loaded.status())) {
      if (!ParseSteps(arguments.pipeline, "").ok()) return WrongUsage(loaded.status().message());
      return WrongUsage("--pipeline takes a preset or a file; give passes with --passes");
    }
    if (!loaded.ok()) return Fail(loaded.status());
    pipeline = *std::move(loaded);
  } else {
    absl::StatusOr<std::vector<Step>> steps = ParseSteps(arguments.passes, "--passes");
    if (!steps.ok()) {
      if (!OpenPipeline(arguments.passes).ok()) return WrongUsage(steps.status().message());
      return WrongUsage("--passes takes passes; give a preset or a file with --pipeline");
    }
    pipeline = {.name = arguments.passes, .steps = *std::move(steps)};
  }
  return kDone;
}

// The command line wins over the file.
int ChooseTargetAndFiles(const Arguments& arguments, Pipeline& pipeline) {
  if (const absl::Status status = Target::CheckNames(TargetOf(arguments), arguments.provider); !status.ok()) {
    return WrongUsage(status.message());
  }
  const std::string& input = arguments.models.empty() ? arguments.input : arguments.models[0];
  if (!input.empty()) pipeline.input = input;
  if (!input.empty() || !arguments.output.empty()) pipeline.output = arguments.output;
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
      if (!IsSamePath(report, other)) continue;
      return WrongUsage(absl::StrCat("the report would overwrite '", other.string(), "'; give it another name"));
    }
    if (const absl::Status status = CheckWritable(report); !status.ok()) return Fail(status);
  }
  options.with_blocks = !arguments.reports.empty();
  options.dump_folder = arguments.dump;
  return kDone;
}

absl::StatusOr<Report> OptimizeWithProgress(LoadedModel& source, OptimizeOptions options, const Arguments& arguments) {
  options.with_source_runtime = arguments.json || !arguments.reports.empty();
  ProgressBar bar(!arguments.quiet);
  options.progress = bar.callback();
  return OptimizeAndWrite(source, options.pipeline.output, options);
}

int OptimizeAndReport(absl::StatusOr<LoadedModel> source, const OptimizeOptions& options, const Arguments& arguments) {
  const absl::StatusOr<LoadedModel*> kept = Keep(std::move(source));
  if (!kept.ok()) return Fail(kept.status());
  const absl::StatusOr<Report> report = OptimizeWithProgress(**kept, options, arguments);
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

bool IsBatch(const Arguments& arguments, const Pipeline& pipeline) {
  std::error_code ignored;
  return arguments.models.size() > 1 || fs::is_directory(pipeline.input, ignored) || !pipeline.output.has_filename() ||
         fs::is_directory(pipeline.output, ignored);
}

absl::StatusOr<BatchReport> BatchWithProgress(OptimizeOptions options, const Arguments& arguments) {
  std::vector<fs::path> inputs(arguments.models.begin(), arguments.models.end());
  if (inputs.empty()) inputs = {options.pipeline.input};
  ABSL_ASSIGN_OR_RETURN(const BatchPlan plan, PlanBatch(inputs, options.pipeline.output));
  for (const std::string& report : arguments.reports) {
    if (!plan.Touches(report)) continue;
    return absl::InvalidArgumentError(absl::StrCat("the report would overwrite '", report, "'; give it another name"));
  }
  ABSL_RETURN_IF_ERROR(CheckWritable(options.pipeline.output / kBatchReportName));
  ProgressBar bar(!arguments.quiet);
  options.progress = bar.callback();
  // The runtime uses all cores, and loads the weights.
  const int jobs = arguments.jobs.value_or(options.verify ? 1 : static_cast<int>(std::thread::hardware_concurrency()));
  return RunBatch(plan, options, jobs, arguments.force);
}

int BatchAndReport(const OptimizeOptions& options, const Arguments& arguments) {
  if (options.pipeline.output.extension() == ".onnx") {
    return WrongUsage("the output of a batch is a folder, as in `-o out/`");
  }
  if (!arguments.dump.empty() ||
      std::ranges::any_of(arguments.reports, [](const std::string& r) { return r.ends_with(".html"); })) {
    return WrongUsage("--dump and HTML reports are for one model, not for a batch");
  }
  absl::StatusOr<BatchReport> report = BatchWithProgress(options, arguments);
  if (!report.ok()) return Fail(report.status());
  const std::string json = ToJson(*report);
  std::vector<fs::path> paths(arguments.reports.begin(), arguments.reports.end());
  if (paths.empty()) paths = {options.pipeline.output / kBatchReportName};
  for (const fs::path& path : paths) {
    if (const absl::Status status = WriteTextFile(path, json); !status.ok()) {
      report->errors.emplace_back(status.message());
    }
  }
  Print(arguments.json ? json : arguments.quiet ? "" : FormatBatch(*report));
  for (const BatchItem& item : report->models) {
    if (!arguments.explain || arguments.json || !item.report) continue;
    Print(absl::StrCat("\n", Printable(item.files.input.string()), ": ", FormatDeclines(*item.report)));
  }
  std::fflush(stdout);
  Print(FormatBatchProblems(*report), stderr);
  return report->ok() ? kDone : kFailed;
}

// Reads the pipeline's input, unless `source` is given.
int RunPipeline(Pipeline pipeline, const Arguments& arguments, std::optional<LoadedModel> source = {}) {
  if (const int status = ChooseTargetAndFiles(arguments, pipeline)) return status;
  if (arguments.print_pipeline) {
    for (const std::string& note : pipeline.notes) Print(absl::StrCat("note: ", Printable(note), "\n"), stderr);
    return PrintOrFail(ToJson(pipeline));
  }
  if (pipeline.input.empty()) return WrongUsage("no model to read; write `ortopt model.onnx -o out.onnx`");
  if (pipeline.output.empty()) return WrongUsage("no place for the result; give the output after -o");
  if (pipeline.output == "-") return WrongUsage("the result cannot go to standard output; give a file after -o");
  if (pipeline.output.extension() == ".json" && IsSamePath(pipeline.output, arguments.pipeline)) {
    return WrongUsage("the result would overwrite the pipeline file; give it another name");
  }
  if (arguments.jobs.value_or(1) < 1) return WrongUsage("--jobs must be at least 1");
  OptimizeOptions options{std::move(pipeline)};
  if (const int status = ChooseReports(arguments, options)) return status;
  if (const int status = arguments.verify ? ChooseVerifying(arguments, options.verify.emplace()) : kDone) return status;
  if (source) return OptimizeAndReport(*std::move(source), options, arguments);
  if (IsBatch(arguments, options.pipeline)) return BatchAndReport(options, arguments);
  return OptimizeAndReport(ReadModel(options.pipeline.input), options, arguments);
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
    return InContext(arguments.input, status);
  }
  ABSL_ASSIGN_OR_RETURN(const Report report, OptimizeWithProgress(*loaded, {{.output = arguments.output}}, arguments));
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
  Pipeline pipeline;
  if (const int status = ChoosePipeline(arguments, "default", pipeline)) return status;
  return RunPipeline(std::move(pipeline), arguments);
}

int RunOrtOptimizer(const Arguments& arguments) {
  absl::StatusOr<Pipeline> pipeline = OrtOptimizerPipeline(arguments.ort);
  return pipeline.ok() ? RunPipeline(*std::move(pipeline), arguments) : WrongUsage(pipeline.status().message());
}

int RunSimplify(const Arguments& given) {
  int check_n = 0;
  if (!absl::SimpleAtoi(given.check_n, &check_n)) {
    return WrongUsage(absl::StrCat("CHECK_N, after the input and the output, is a number, not '", given.check_n, "'"));
  }
  Arguments arguments = given;
  arguments.verify |= check_n > 0;
  SimplifyRequest request = arguments.simplify;
  for (const std::string& shape : arguments.shapes) {
    if (const absl::Status status = AddInputShape(shape, request.input_shapes); !status.ok()) {
      return WrongUsage(status.message());
    }
  }
  if (!arguments.max_folded_size.empty()) {
    request.max_folded_size = ParseByteSize(arguments.max_folded_size);
    if (!request.max_folded_size) {
      return WrongUsage(absl::StrCat("'", arguments.max_folded_size, "' is no size such as 1KB"));
    }
  }
  absl::StatusOr<LoadedModel> source = ReadModel(arguments.input);
  if (!source.ok()) return Fail(source.status());
  absl::StatusOr<Pipeline> pipeline = SimplifyPipeline(request, *source->model);
  if (!pipeline.ok()) return WrongUsage(pipeline.status().message());
  if (!arguments.test_shapes.empty()) {
    pipeline->notes.emplace_back("--test-input-shape has no effect: the check chooses several sizes itself");
  }
  if (!arguments.verify && (arguments.rtol || arguments.atol)) {
    pipeline->notes.emplace_back("--check-rtol and --check-atol have no effect without --model-check");
  }
  return RunPipeline(*std::move(pipeline), arguments, *std::move(source));
}

int RunMerge(const Arguments& arguments) {
  Pipeline pipeline;
  if (const int status = ChoosePipeline(arguments, "copy", pipeline)) return status;
  absl::StatusOr<LoadedModel> merged = ReadAndMerge(arguments.input, arguments.second_input);
  return merged.ok() ? RunPipeline(std::move(pipeline), arguments, *std::move(merged)) : Fail(merged.status());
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
  if (arguments.inputs.empty() && arguments.outputs.empty()) {
    return WrongUsage("name values with --inputs or --outputs");
  }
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
