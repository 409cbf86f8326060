#include "tools/cli/commands.h"

#include <cstdio>
#include <cstdlib>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "tools/cli/progress_bar.h"
#include "tools/json.h"
#include "tools/optimize.h"
#include "tools/reference.h"
#include "tools/text.h"

namespace ortopt::cli {
namespace {

void Print(std::string_view text, std::FILE* stream = stdout) { std::fwrite(text.data(), 1, text.size(), stream); }

int Fail(const absl::Status& status) {
  Print(absl::StrCat("error: ", PrintableLines(status.message()), "\n"), stderr);
  return kFailed;
}

int PrintOrFail(const absl::StatusOr<std::string>& text) {
  return text.ok() ? (Print(*text), kDone) : Fail(text.status());
}

// Kept until the process ends: freeing a large graph piece by piece takes time, and gains nothing.
absl::StatusOr<LoadedModel*> Read(const std::filesystem::path& path) {
  static auto& models = *new std::deque<LoadedModel>;
  ABSL_ASSIGN_OR_RETURN(LoadedModel model, ReadModel(path));
  return &models.emplace_back(std::move(model));
}

// The command line wins over the file.
int ChoosePipeline(const Arguments& arguments, Pipeline& pipeline) {
  if (arguments.passes.empty()) {
    absl::StatusOr<Pipeline> loaded = LoadPipeline(arguments.pipeline.empty() ? "default" : arguments.pipeline);
    if (!loaded.ok())
      return absl::IsNotFound(loaded.status()) ? WrongUsage(loaded.status().message()) : Fail(loaded.status());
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

absl::StatusOr<Report> OptimizeWithProgress(OptimizeOptions options, bool quiet) {
  ProgressBar bar(!quiet);
  options.progress = bar.callback();
  ABSL_ASSIGN_OR_RETURN(LoadedModel * source, Read(options.pipeline.input));
  return OptimizeAndWrite(*source, options.pipeline.output, options);
}

}  // namespace

int WrongUsage(std::string_view message) {
  Print(absl::StrCat("error: ", PrintableLines(message), "\nRun `ortopt --help` for the usage.\n"), stderr);
  return kWrongUsage;
}

int RunOptimize(const Arguments& arguments) {
  OptimizeOptions options;
  if (const int status = ChoosePipeline(arguments, options.pipeline)) return status;
  if (arguments.print_pipeline) return PrintOrFail(ToJson(options.pipeline));
  if (options.pipeline.input.empty()) return WrongUsage("no model to read; write `ortopt model.onnx -o out.onnx`");
  if (options.pipeline.output.empty()) return WrongUsage("no place for the result; add `-o out.onnx`");

  const absl::StatusOr<Report> report = OptimizeWithProgress(options, arguments.quiet);
  if (!report.ok()) return Fail(report.status());
  if (arguments.json) {
    Print(ToJson(*report));
  } else {
    if (!arguments.quiet) Print(FormatSummary(*report));
    if (arguments.explain) Print((arguments.quiet ? "" : "\n") + FormatDeclines(*report));
  }
  std::fflush(stdout);
  Print(FormatDefects(*report), stderr);
  return kDone;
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
