// From the IR to the bytes of a model file. Protobuf serializes the structure, and the tensors are spliced in.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/model.h"
#include "io/file_image.h"

namespace ortopt {

// A numeric tensor that the model stores.
struct StoredTensor {
  TensorPtr tensor;
  const Value* value = nullptr;  // The initializer or Constant output that it is; null for any other tensor.
};

struct Placement {
  int file = 0;
  int64_t offset = 0;
};

class EncodedModel {
 public:
  // The model's values must have their names.
  explicit EncodedModel(const Model& model);
  ~EncodedModel();

  const std::vector<StoredTensor>& tensors() const;

  // `placements` has an entry for each tensor, empty for one that stays inline. `locations` names the data files.
  // The image may be larger than protobuf can read.
  absl::StatusOr<FileImage> Serialize(std::span<const std::optional<Placement>> placements,
                                      std::span<const std::string> locations);

  // As ONNX's text, with a reference in place of each larger tensor.
  absl::StatusOr<std::string> Print(int64_t max_tensor_bytes);

 private:
  class Encoder;
  std::unique_ptr<Encoder> encoder_;
};

}  // namespace ortopt
