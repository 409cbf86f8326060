// Inputs to verify with: read from files, or generated to suit the graph.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/model.h"
#include "tools/verify/onnx_runtime.h"

namespace ortopt {

// `path` is an .npz file, an ONNX test folder (input_0.pb, ...), or a folder of those.
absl::StatusOr<std::vector<Feed>> ReadFeeds(const std::filesystem::path& path, const Model& model);

// Candidates, of several sizes, not all of which the model need accept. The same model gives the same feeds. Sizes
// that `result` has fixed are kept to. Changes the declarations of `source`'s inputs, to try sizes by inference.
absl::StatusOr<std::vector<Feed>> GenerateFeeds(Model& source, const Model& result);

// The inputs that have no default.
std::vector<Value*> RequiredInputs(const Model& model);

}  // namespace ortopt
