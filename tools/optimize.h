// Runs a pipeline on a model. Calls on different models may run at the same time.
#pragma once

#include <filesystem>
#include <optional>

#include "absl/status/statusor.h"
#include "io/io.h"
#include "passes/pipeline.h"
#include "tools/progress.h"
#include "tools/report.h"
#include "tools/verify/verify.h"

namespace ortopt {

struct OptimizeOptions {
  // Its input and output are for the caller to use. If it names a target, fit-target runs last.
  Pipeline pipeline;
  // Compares the result with the source's file before writing it. A mismatch is an error that names the pass.
  std::optional<VerifyOptions> verify;
  // If set, receives the source and the result of each pass that edits it, as ONNX text.
  std::filesystem::path dump_folder;
  // Whether the report gets one repeated block, before and after.
  bool with_blocks = false;
  // Whether the report says which runtime the source needs. The summary does not show that.
  bool with_source_runtime = true;
  ProgressCallback progress;
};

// In memory, so it cannot verify. After an error the model may be half rewritten.
absl::StatusOr<Report> Optimize(Model& model, const OptimizeOptions& options);

// Optimizes the model and writes it. After an error `output` is as it was.
absl::StatusOr<Report> OptimizeAndWrite(LoadedModel& source, const std::filesystem::path& output,
                                        const OptimizeOptions& options);

// Reads, optimizes and writes.
absl::StatusOr<Report> OptimizeFile(const std::filesystem::path& input, const std::filesystem::path& output,
                                    const OptimizeOptions& options);

}  // namespace ortopt
