#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace ortopt {

// Starts the jobs 0 to count - 1 in order, on a few threads. After a failure no more start, and the first by number is
// returned. The threads are capped, since each holds megabytes of weights.
absl::Status ParallelFor(int64_t count, absl::FunctionRef<absl::Status(int64_t job)> run);

}  // namespace ortopt
