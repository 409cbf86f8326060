#include "io/skeleton.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace ortopt {
namespace {

// Smaller payloads are those that passes read, and cost less to keep than to find again.
constexpr int64_t kMinPayloadBytes = 1024;

bool HoldsElements(uint32_t field) {
  return (field >= kFloatData && field <= kInt64Data) || (field >= kRawData && field <= kUint64Data);
}

std::string PayloadEntry(size_t index) {
  const std::string value = absl::StrCat(index);
  const std::string entry =
      absl::StrCat(FieldHeader(1, kPayloadKey.size()), kPayloadKey, FieldHeader(2, std::ssize(value)), value);
  return FieldHeader(kExternalData, std::ssize(entry)) + entry;
}

// Strings, and elements that are spread over several fields, are left to protobuf.
absl::StatusOr<std::optional<WireEdit>> CutPayload(ReadBuffer& bytes, const WireField& tensor,
                                                   std::vector<WireField>& payloads) {
  WireField payload;
  int64_t count = 0;
  ABSL_RETURN_IF_ERROR(ForEachField(bytes, tensor, [&](const WireField& field) {
    if (HoldsElements(field.number)) payload = field, ++count;
    return absl::OkStatus();
  }));
  if (count != 1 || payload.size() < kMinPayloadBytes || payload.number == kStringData) return std::nullopt;
  payloads.push_back(payload);
  return WireEdit{payload.start, payload.end, PayloadEntry(payloads.size() - 1)};
}

}  // namespace

absl::StatusOr<Skeleton> ReadSkeleton(const Tensor& file) {
  Skeleton skeleton;
  ReadBuffer bytes(file);
  ABSL_ASSIGN_OR_RETURN(std::vector<WireEdit> edits, EditTensors(bytes, kMinPayloadBytes, [&](const WireField& tensor) {
                          return CutPayload(bytes, tensor, skeleton.payloads);
                        }));
  edits.push_back({file.num_bytes(), file.num_bytes()});

  int64_t size = file.num_bytes();
  for (const WireEdit& edit : edits) size += edit.growth();
  if (size > kMaxProtobufBytes) {
    return absl::ResourceExhaustedError("what it holds beside its numeric tensors passes protobuf's limit of 2 GiB");
  }
  skeleton.bytes.reserve(size);
  int64_t position = 0;
  for (const WireEdit& edit : edits) {
    const int64_t kept = edit.start - position;
    skeleton.bytes.append(kept, '\0');
    ABSL_RETURN_IF_ERROR(bytes.Read(position, std::as_writable_bytes(std::span(skeleton.bytes).last(kept))));
    skeleton.bytes += edit.text;
    position = edit.end;
  }
  return skeleton;
}

}  // namespace ortopt
