// Runs a pipeline on a model. Calls on different models may run at the same time.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "io/io.h"
#include "passes/pipeline.h"
#include "tools/progress.h"
#include "tools/report.h"

namespace ortopt {

struct OptimizeOptions {
  // Its target and provider apply; its input and output are for the caller to use.
  Pipeline pipeline;
  ProgressCallback progress;
};

// In memory. After an error the model may be half rewritten.
absl::StatusOr<Report> Optimize(Model& model, const OptimizeOptions& options);

// Optimizes the model and writes it. After an error `output` is as it was.
absl::StatusOr<Report> OptimizeAndWrite(LoadedModel& source, const std::filesystem::path& output,
                                        const OptimizeOptions& options);

// Reads, optimizes and writes.
absl::StatusOr<Report> OptimizeFile(const std::filesystem::path& input, const std::filesystem::path& output,
                                    const OptimizeOptions& options);

}  // namespace ortopt
