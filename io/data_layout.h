// Decides which tensors leave the model file, and where they go.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/model.h"
#include "io/encode.h"
#include "io/file_image.h"

namespace ortopt {

struct DataLayout {
  std::vector<std::optional<Placement>> placements;  // For each tensor.
  std::vector<FileImage> files;
  std::vector<std::string> suffixes;  // For each file, what follows "model.onnx_data" in its name.
};

// Some tensors stay inline at any size, because runtimes do not look for them elsewhere. With `last_resort` they too
// follow the threshold.
DataLayout PlanDataLayout(std::span<const StoredTensor> tensors, const Storage& storage, bool last_resort);

}  // namespace ortopt
