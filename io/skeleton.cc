#include "io/skeleton.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace ortopt {
namespace {

// Smaller payloads are those that passes read, and cost less to keep than to find again.
constexpr int64_t kMinPayloadBytes = 4096;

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

std::string_view Range(const Tensor& bytes, int64_t begin, int64_t end) {
  return {reinterpret_cast<const char*>(bytes.data()) + begin, static_cast<size_t>(end - begin)};
}

// Offers the fields of one number to `take`, and lists the runs of other fields. There is always a last run.
absl::Status TakeFields(ReadBuffer& bytes, const WireField& message, uint32_t number,
                        std::vector<std::string_view>& others, absl::FunctionRef<absl::Status(const WireField&)> take) {
  int64_t position = message.begin;
  ABSL_RETURN_IF_ERROR(ForEachField(bytes, message, [&](const WireField& field) {
    if (field.number != number || !field.has_length) return absl::OkStatus();
    if (position < field.start) others.push_back(Range(bytes.source(), position, field.start));
    position = field.end;
    return take(field);
  }));
  others.push_back(Range(bytes.source(), position, message.end));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelPieces> CutIntoPieces(const Tensor& model) {
  constexpr uint32_t kGraphField = 7;
  constexpr uint32_t kNodeField = 1;
  ModelPieces pieces{&model};
  ReadBuffer bytes(model);
  const auto take_node = [&](const WireField& node) {
    pieces.nodes.push_back(node);
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(TakeFields(
      bytes, {.end = model.num_bytes()}, kGraphField, pieces.model,
      [&](const WireField& graph) { return TakeFields(bytes, graph, kNodeField, pieces.graph, take_node); }));
  return pieces;
}

absl::Status CutNode(ReadBuffer& bytes, const WireField& node, NodePieces& pieces) {
  enum NodeField : uint8_t { kInput = 1, kOutput, kName, kOpType, kAttribute };
  for (auto* list : {&pieces.inputs, &pieces.outputs, &pieces.attributes}) list->clear();
  pieces.name = pieces.op_type = {};
  pieces.other_fields.clear();
  int64_t position = node.begin;
  ABSL_RETURN_IF_ERROR(ForEachField(bytes, node, [&](const WireField& field) {
    if (field.number > kAttribute || !field.has_length) return absl::OkStatus();
    const std::string_view contents = Range(bytes.source(), field.begin, field.end);
    if (field.number == kInput) pieces.inputs.push_back(contents);
    if (field.number == kOutput) pieces.outputs.push_back(contents);
    if (field.number == kName) pieces.name = contents;
    if (field.number == kOpType) pieces.op_type = contents;
    if (field.number == kAttribute) pieces.attributes.push_back(contents);
    if (field.number == kName && contents.empty()) return absl::OkStatus();  // The other fields remember it.
    if (position < field.start) pieces.other_fields += Range(bytes.source(), position, field.start);
    position = field.end;
    return absl::OkStatus();
  }));
  pieces.other_fields += Range(bytes.source(), position, node.end);
  return absl::OkStatus();
}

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
