#pragma once

#include "absl/status/statusor.h"
#include "graph/simd.h"
#include "graph/tensor.h"

namespace ortopt {

// Reads all of a numeric tensor, as floats, on several threads.
absl::StatusOr<Magnitude> MeasureMagnitude(const TensorPtr& tensor);

}  // namespace ortopt
