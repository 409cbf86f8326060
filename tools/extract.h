#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "graph/model.h"

namespace ortopt {

// Cuts the model down to what computes `outputs` from `inputs`, which name values of the main graph. With no outputs,
// the model's own stay. The model's own inputs stay where they are still needed. The model must be inferred.
absl::Status Extract(Model& model, const std::vector<std::string>& inputs, const std::vector<std::string>& outputs);

}  // namespace ortopt
