// Finds the tensors in a serialized model, at any size, without parsing the rest. Reading cuts their payloads out
// before protobuf sees the model, and writing splices them in after it has.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "io/source_file.h"

namespace ortopt {

// Protobuf parses no larger message.
inline constexpr int64_t kMaxProtobufBytes = (int64_t{1} << 31) - 32;
// Subgraphs within subgraphs. Protobuf nests 100 messages and each level takes three, so no runtime loads more.
inline constexpr int kMaxGraphNesting = 31;

absl::Status NestingError();

// The numbers of TensorProto's fields.
enum TensorField : uint8_t {
  kFloatData = 4,
  kInt32Data = 5,
  kStringData = 6,
  kInt64Data = 7,
  kRawData = 9,
  kDoubleData = 10,
  kUint64Data = 11,
  kExternalData = 13,
};

struct WireField {
  uint32_t number = 0;
  bool has_length = false;  // A string, a message or a packed list.
  int64_t start = 0;        // Of the tag.
  int64_t begin = 0;        // Of the contents.
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// Takes a varint off the front of `bytes`, if a whole one is there.
std::optional<uint64_t> TakeVarint(std::string_view& bytes);
// The tag and length that come before the contents of a field.
std::string FieldHeader(uint32_t number, int64_t size);

absl::Status ForEachField(ReadBuffer& bytes, const WireField& message,
                          absl::FunctionRef<absl::Status(const WireField&)> visit);

// The bytes from `start` to `end` give way to `text`, followed by those of `tensor` if there is one.
struct WireEdit {
  int64_t start = 0;
  int64_t end = 0;
  std::string text;
  TensorPtr tensor;

  int64_t growth() const { return std::ssize(text) + (tensor ? tensor->num_bytes() : 0) - (end - start); }
};

// Offers each TensorProto of at least `min_bytes` to `edit`. Returns the edits in order, with those that keep the
// lengths of the enclosing messages right. A model that is cut short gives an OutOfRange error.
absl::StatusOr<std::vector<WireEdit>> EditTensors(
    ReadBuffer& model, int64_t min_bytes,
    absl::FunctionRef<absl::StatusOr<std::optional<WireEdit>>(const WireField& tensor)> edit);

// The locations of a model file's external data, as written, with repeats.
absl::StatusOr<std::vector<std::string>> FindLocations(const Tensor& model);

}  // namespace ortopt
