// warm_call SOURCE RESULT RUNS: prints the seconds that each call of the C++ library takes.
#include <filesystem>
#include <iostream>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "passes/stopwatch.h"
#include "tools/optimize.h"

namespace {

absl::Status TimeCalls(const std::filesystem::path& source, const std::filesystem::path& result, int runs) {
  ortopt::OptimizeOptions options;
  ABSL_ASSIGN_OR_RETURN(options.pipeline, ortopt::LoadPipeline("default"));
  for (int run = 0; run < runs; ++run) {
    std::error_code ignored;
    std::filesystem::remove(result, ignored);
    const ortopt::Stopwatch stopwatch;
    ABSL_RETURN_IF_ERROR(ortopt::OptimizeFile(source, result, options).status());
    std::cout << stopwatch.seconds() << "\n";
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  int runs = 0;
  const absl::Status status = argc == 4 && absl::SimpleAtoi(argv[3], &runs)
                                  ? TimeCalls(argv[1], argv[2], runs)
                                  : absl::InvalidArgumentError("usage: warm_call SOURCE RESULT RUNS");
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
