// Many models in one run. The folder layout is kept, with the config and tokenizer files that lie beside the models.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/optimize.h"

namespace ortopt {

// What the command line calls the report that it leaves in the output folder.
inline constexpr std::string_view kBatchReportName = "ortopt-report.json";

struct FilePair {
  std::filesystem::path input;
  std::filesystem::path output;
};

struct BatchPlan {
  std::vector<FilePair> models;
  std::vector<FilePair> companions;
  std::vector<std::string> warnings;

  // Whether `file` is among the inputs or the outputs.
  bool Touches(const std::filesystem::path& file) const;
};

// `inputs` are models and folders. The contents of a folder go straight into `output`; with several folders, each gets
// one of its own name. Refuses two files with one destination, and a destination that is an input.
absl::StatusOr<BatchPlan> PlanBatch(const std::vector<std::filesystem::path>& inputs,
                                    const std::filesystem::path& output);

struct BatchItem {
  enum class State { kOptimized, kUpToDate, kFailed };
  FilePair files;
  State state = State::kFailed;
  std::string message;  // The error, or warnings.
  int64_t nodes_before = 0;
  int64_t nodes_after = 0;
  int64_t bytes_before = 0;
  int64_t bytes_after = 0;
  std::optional<Report> report;  // If it was optimized.
};

std::string_view Name(BatchItem::State state);

// Optimizes one model, unless a stamp in a hidden folder beside the output shows that neither its files nor the options
// have changed. Any process may call this, for any part of a plan.
BatchItem UpdateModel(const FilePair& files, const OptimizeOptions& options, bool force = false);
absl::Status CopyCompanion(const FilePair& files);

struct BatchReport {
  std::vector<BatchItem> models;  // In the plan's order.
  std::vector<std::string> copied;
  std::vector<std::string> warnings;
  std::vector<std::string> errors;  // Those that belong to no model.
  double seconds = 0;

  bool ok() const;
};

// On `jobs` threads. A model that fails does not stop the others, so the only error is cancelling.
absl::StatusOr<BatchReport> RunBatch(const BatchPlan& plan, const OptimizeOptions& options, int jobs,
                                     bool force = false);

// For a terminal: the table, and the errors and warnings.
std::string FormatBatch(const BatchReport& report);
std::string FormatBatchProblems(const BatchReport& report);

}  // namespace ortopt
