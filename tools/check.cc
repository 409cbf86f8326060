#include "tools/check.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "graph/infer.h"
#include "passes/repair/diagnose.h"
#include "tools/optimize.h"
#include "tools/text.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRepairPasses = "unify-dtypes,infer-shapes";

// The reader gives one fault, or a count and then a fault to a line.
std::vector<Problem> ReadingProblems(std::string_view message, const fs::path& path) {
  absl::ConsumePrefix(&message, absl::StrCat("'", path.string(), "': "));
  std::vector<std::string_view> lines = absl::StrSplit(message, "\n  ");
  if (lines.size() > 1) lines.erase(lines.begin());
  std::vector<Problem> problems;
  for (const std::string_view line : lines) {
    problems.push_back({"the file", std::string(absl::StripAsciiWhitespace(line))});
  }
  return problems;
}

// Tries the repair in memory, so that a command is offered only for what it does mend.
void FindRepair(const fs::path& path, const Target& target, std::string_view provider, CheckResult& result) {
  const absl::StatusOr<LoadedModel> loaded = ReadModel(path);
  const absl::StatusOr<std::vector<Step>> steps = ParseSteps(kRepairPasses, "");
  if (!loaded.ok() || !steps.ok()) return;
  InferModel(*loaded->model);
  const bool too_new = target.is_auto() && !OldestRuntime(*loaded->model);
  const std::string name = too_new ? "ort" : target.is_auto() ? "" : target.name();
  const auto repair = Optimize(*loaded->model, {{.target = name, .provider = std::string(provider), .steps = *steps}});
  if (!repair.ok()) {
    result.refusal = repair.status().message();
    return;
  }

  const std::vector<LoadProblem> remaining = WhyItWillNotLoad(*loaded->model, target);
  if (remaining.size() >= result.problems.size()) return;
  absl::flat_hash_set<std::string_view> places;
  for (const LoadProblem& problem : remaining) places.insert(problem.place);
  const std::string model = path.string().starts_with('-') ? "./" + path.string() : path.string();
  const std::string command =
      absl::StrCat("ortopt ", ShellWord(model), " -o ",
                   ShellWord(fs::path(model).replace_extension("fixed.onnx").string()), " --passes ", kRepairPasses,
                   name.empty() ? "" : " --target ", name, provider.empty() ? "" : " --provider ", provider);
  for (Problem& problem : result.problems) {
    if (!places.contains(problem.place)) problem.command = command;
  }
}

}  // namespace

absl::StatusOr<CheckResult> CheckModel(const fs::path& path, std::string_view target_name, std::string_view provider) {
  ABSL_RETURN_IF_ERROR(Target::CheckNames(target_name, provider));
  CheckResult result{path.string()};
  std::vector<std::string> file_problems;
  const absl::StatusOr<LoadedModel> loaded = ReadModel(path, {&file_problems});
  if (!loaded.ok()) result.problems = ReadingProblems(loaded.status().message(), path);
  for (std::string& problem : file_problems) result.problems.push_back({"the file", std::move(problem)});
  if (!loaded.ok()) return result;

  InferModel(*loaded->model);
  ABSL_ASSIGN_OR_RETURN(const Target target, Target::Resolve(target_name, provider, *loaded->model));
  ABSL_ASSIGN_OR_RETURN(const Target newest, Target::Resolve("ort", provider, *loaded->model));
  result.target = (target.is_auto() ? newest : target).name();
  for (LoadProblem& problem : WhyItWillNotLoad(*loaded->model, target)) {
    result.problems.push_back({std::move(problem.place), std::move(problem.message), std::move(problem.fix)});
  }
  if (!result.problems.empty()) FindRepair(path, target, provider, result);
  return result;
}

std::string FormatCheck(const CheckResult& result) {
  constexpr size_t kMaxListed = 100;
  const std::string title = Printable(result.model) + (result.target.empty() ? "" : " (target " + result.target + ")");
  if (result.problems.empty()) return title + ": no problems.\n";
  std::string text = absl::StrCat(title, ": ", Plural(std::ssize(result.problems), "problem"), ".\n\n");
  std::string command;
  size_t listed = 0, mended = 0;
  for (const Problem& problem : result.problems) {
    if (!problem.command.empty()) command = problem.command, ++mended;
    if (++listed > kMaxListed) continue;
    absl::StrAppend(&text, "  ", Printable(problem.place), ": ", Printable(problem.message), "\n");
    if (problem.command.empty() && !problem.advice.empty() && result.refusal.empty()) {
      absl::StrAppend(&text, "      to mend it: ", Printable(problem.advice), "\n");
    }
  }
  if (listed > kMaxListed) absl::StrAppend(&text, "  and ", listed - kMaxListed, " more; --json has them all\n");
  if (!result.refusal.empty()) {
    absl::StrAppend(&text, "\nIt cannot be mended for this target. ", PrintableLines(result.refusal), "\n");
  }
  if (mended == 0) return text;
  return absl::StrCat(text, "\nThis mends ",
                      mended < listed ? "the others"
                      : mended == 1   ? "it"
                                      : "them all",
                      ":\n  ", Printable(command), "\n");
}

}  // namespace ortopt
