// Any bytes through the wire scanner, with protobuf's parser as the judge.
#include <cstring>
#include <string>

#include "absl/status/status_macros.h"
#include "io/io.h"
#include "io/wire.h"
#include "onnx/onnx_pb.h"
#include "tests/fuzz/require.h"

namespace ortopt {
namespace {

// Like a file, it must be read in ranges.
class Unmapped final : public Tensor {
 public:
  explicit Unmapped(std::string_view bytes) : Tensor(DType::kUint8, {std::ssize(bytes)}), bytes_(bytes) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    Require(offset >= 0 && offset + std::ssize(out) <= num_bytes(), "a read stays within the file");
    if (!out.empty()) std::memcpy(out.data(), bytes_.data() + offset, out.size());
    return absl::OkStatus();
  }

 private:
  std::string_view bytes_;
};

// Replaces every tensor by itself, which rewrites the lengths of the messages around it.
absl::StatusOr<std::string> Respliced(std::string_view bytes) {
  const Unmapped file(bytes);
  ReadBuffer buffer(file, /*read_ahead_bytes=*/32);
  const auto copy = [&](const WireField& tensor) -> absl::StatusOr<std::optional<WireEdit>> {
    return WireEdit{tensor.begin, tensor.end, std::string(bytes.substr(tensor.begin, tensor.size()))};
  };
  ABSL_ASSIGN_OR_RETURN(const std::vector<WireEdit> edits, EditTensors(buffer, 0, copy));
  std::string result;
  int64_t position = 0;
  for (const WireEdit& edit : edits) {
    Require(position <= edit.start && edit.end <= std::ssize(bytes), "edits are in order, and within the file");
    result.append(bytes, position, edit.start - position).append(edit.text);
    position = edit.end;
  }
  return result.append(bytes, position);
}

// What `ortopt --pipeline copy` would write.
absl::StatusOr<std::string> Copied(std::string_view bytes) {
  ABSL_ASSIGN_OR_RETURN(const LoadedModel loaded, ReadModelBytes(std::make_shared<Unmapped>(bytes)));
  ABSL_ASSIGN_OR_RETURN(const TensorPtr written, SerializeModel(*loaded.model));
  return ReadBytes(*written);
}

void Fuzz(std::string_view bytes) {
  FindLocations(Unmapped(bytes)).IgnoreError();
  const absl::StatusOr<std::string> respliced = Respliced(bytes), copied = Copied(bytes);
  onnx::ModelProto proto;
  if (copied.ok()) Require(proto.ParseFromString(*copied), "protobuf parses what we write");
  if (!proto.ParseFromString(bytes) || respliced.status() == NestingError()) return;

  const std::string canonical = proto.SerializeAsString();
  Require(respliced.status(), "the scanner accepts what protobuf does");
  Require(proto.ParseFromString(*respliced) && proto.SerializeAsString() == canonical, "edits keep the message");
  if (!copied.ok() || canonical == bytes) return;
  // Fields may be out of order, repeated or unpacked, and mean the same.
  Require(copied == Copied(canonical), "a model means to us what it means to protobuf");
}

}  // namespace
}  // namespace ortopt

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ortopt::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
