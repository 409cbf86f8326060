// Runs models on ONNX Runtime's CPU provider, with the runtime's own graph optimizations off.
//
// The runtime is no build dependency. Its library is loaded in a child process, since a valid model can crash it.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/tensor.h"
#include "tools/progress.h"

namespace ortopt {

// Tensors by name. The parts of a sequence or map are named "y[0]", "y[1]"; an empty optional is "y[none]".
using Tensors = std::map<std::string, TensorPtr>;

// One set of inputs.
struct Feed {
  std::string label;  // Its file, or the sizes that it was generated with.
  Tensors tensors;
};

class OnnxRuntime {
 public:
  // `library` is a libonnxruntime, or a Python environment that has one. If it is empty, tries the variable
  // ORTOPT_ONNXRUNTIME, the active Python environment, the one that ortopt is installed or built in, and the system.
  static absl::StatusOr<OnnxRuntime> Find(const std::filesystem::path& library, int timeout_seconds,
                                          ProgressCallback progress = nullptr);

  const std::string& version() const { return version_; }

  // The outputs, or the runtime's error, for each feed. Fails if the model does not load, or on cancelling.
  absl::StatusOr<std::vector<absl::StatusOr<Tensors>>> Run(const std::filesystem::path& model,
                                                           std::span<const Feed> feeds) const;

 private:
  std::filesystem::path library_;
  std::string version_;
  int timeout_seconds_ = 0;
  ProgressCallback progress_;
};

}  // namespace ortopt
