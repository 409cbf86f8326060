#include "io/wire.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace ortopt {
namespace {

enum WireType : uint8_t { kVarint, kFixed64, kLengthDelimited, kGroupStart, kGroupEnd, kFixed32 };

constexpr int64_t kMaxVarintBytes = 10;

enum class Message : uint8_t { kModel, kFunction, kGraph, kNode, kAttribute, kSparseTensor, kTensor };

// The fields of onnx.proto that lead to a tensor.
struct Route {
  Message from;
  uint32_t field;
  Message to;
};
constexpr std::array<Route, 16> kRoutes = {{
    {Message::kModel, 7, Message::kGraph},              // graph
    {Message::kModel, 25, Message::kFunction},          // functions
    {Message::kFunction, 7, Message::kNode},            // node
    {Message::kFunction, 11, Message::kAttribute},      // attribute_proto
    {Message::kGraph, 1, Message::kNode},               // node
    {Message::kGraph, 5, Message::kTensor},             // initializer
    {Message::kGraph, 15, Message::kSparseTensor},      // sparse_initializer
    {Message::kNode, 5, Message::kAttribute},           // attribute
    {Message::kAttribute, 5, Message::kTensor},         // t
    {Message::kAttribute, 10, Message::kTensor},        // tensors
    {Message::kAttribute, 6, Message::kGraph},          // g
    {Message::kAttribute, 11, Message::kGraph},         // graphs
    {Message::kAttribute, 22, Message::kSparseTensor},  // sparse_tensor
    {Message::kAttribute, 23, Message::kSparseTensor},  // sparse_tensors
    {Message::kSparseTensor, 1, Message::kTensor},      // values
    {Message::kSparseTensor, 2, Message::kTensor},      // indices
}};

absl::Status DamagedError(int64_t position) {
  return absl::DataLossError(absl::StrCat("its structure is damaged at byte ", position));
}

// Most fields are strings or messages with one byte for the tag and one for the length.
bool ReadShortField(std::string_view bytes, int64_t position, WireField& field) {
  if (bytes.size() < 2) return false;
  const auto tag = static_cast<uint8_t>(bytes[0]), size = static_cast<uint8_t>(bytes[1]);
  if ((tag & 0x87U) != kLengthDelimited || tag < 8 || size >= 0x80) return false;
  field = {static_cast<uint32_t>(tag >> 3U), true, position, position + 2, position + 2 + size};
  return true;
}

// Reads one tag and what follows it. The field's end may lie past that of the bytes.
absl::StatusOr<WireType> ReadTagged(ReadBuffer& bytes, int64_t position, WireField& field) {
  ABSL_ASSIGN_OR_RETURN(const std::string_view all, bytes.Peek(position, 2 * kMaxVarintBytes));
  std::string_view rest = all;
  const std::optional<uint32_t> tag = TakeVarint(rest);  // Protobuf drops the higher bits too.
  const auto type = static_cast<WireType>(tag.value_or(0) & 7);
  const std::optional<uint64_t> number = type == kVarint || type == kLengthDelimited ? TakeVarint(rest) : 0;
  if (!tag || !number) {
    if (std::ssize(rest) >= kMaxVarintBytes) return DamagedError(position);
    field.end = bytes.source().num_bytes() + 1;
    return kVarint;
  }
  const uint64_t size = type == kLengthDelimited ? *number : type == kFixed64 ? 8 : type == kFixed32 ? 4 : 0;
  if (*tag < 8 || type > kFixed32 || size >> 56 != 0) {
    return DamagedError(position);
  }
  const int64_t begin = position + std::ssize(all) - std::ssize(rest);
  field = {*tag >> 3, type == kLengthDelimited, position, begin, begin + static_cast<int64_t>(size)};
  return type;
}

absl::Status OverrunError(const Tensor& source, const WireField& message, const WireField& field, int64_t position) {
  if (message.begin > 0) return DamagedError(position);
  return absl::OutOfRangeError(absl::StrCat("it has ", source.num_bytes(), " bytes of at least ", field.end));
}

class TensorEditor {
 public:
  using Edit = absl::FunctionRef<absl::StatusOr<std::optional<WireEdit>>(const WireField&)>;

  TensorEditor(ReadBuffer& bytes, int64_t min_bytes, Edit edit) : bytes_(bytes), min_bytes_(min_bytes), edit_(edit) {}

  // Returns by how much the contents of the message grow. `nesting` counts the graphs around it.
  absl::StatusOr<int64_t> Walk(Message kind, const WireField& message, int nesting) {
    if (kind == Message::kTensor) {
      ABSL_ASSIGN_OR_RETURN(std::optional<WireEdit> edit, edit_(message));
      return edit ? edits.emplace_back(*std::move(edit)).growth() : 0;
    }
    if (kind == Message::kGraph && nesting++ > kMaxGraphNesting) return NestingError();
    int64_t growth = 0;
    ABSL_RETURN_IF_ERROR(ForEachField(bytes_, message, [&](const WireField& field) -> absl::Status {
      if (!field.has_length || field.size() < min_bytes_) return absl::OkStatus();
      const auto* route =
          std::ranges::find_if(kRoutes, [&](const Route& r) { return r.from == kind && r.field == field.number; });
      if (route == kRoutes.end()) return absl::OkStatus();
      const size_t header = edits.size();
      edits.emplace_back();
      ABSL_ASSIGN_OR_RETURN(const int64_t inner_growth, Walk(route->to, field, nesting));
      if (edits.size() == header + 1) {
        edits.pop_back();
      } else {
        edits[header] = {field.start, field.begin, FieldHeader(field.number, field.size() + inner_growth)};
        growth += inner_growth + edits[header].growth();
      }
      return absl::OkStatus();
    }));
    return growth;
  }

  std::vector<WireEdit> edits;

 private:
  ReadBuffer& bytes_;
  int64_t min_bytes_;
  Edit edit_;
};

void AppendVarint(uint64_t value, std::string& out) {
  for (; value >= 0x80; value >>= 7) out.push_back(static_cast<char>(value | 0x80));
  out.push_back(static_cast<char>(value));
}

}  // namespace

absl::Status NestingError() {
  return absl::InvalidArgumentError(
      absl::StrCat("subgraphs are nested more than ", kMaxGraphNesting, " deep, which no runtime loads"));
}

std::optional<uint64_t> TakeVarint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int64_t i = 0; i < std::min(std::ssize(bytes), kMaxVarintBytes); ++i) {
    const auto byte = static_cast<uint8_t>(bytes[i]);
    value |= uint64_t{byte & 0x7fU} << (7 * i);
    if (byte < 0x80) return bytes.remove_prefix(i + 1), value;
  }
  return std::nullopt;
}

std::string FieldHeader(uint32_t number, int64_t size) {
  std::string header;
  AppendVarint(uint64_t{number} << 3 | kLengthDelimited, header);
  AppendVarint(size, header);
  return header;
}

absl::Status ForEachField(ReadBuffer& bytes, const WireField& message,
                          absl::FunctionRef<absl::Status(const WireField&)> visit) {
  int64_t open_groups = 0;  // ONNX has no groups, so what lies in one is an unknown field.
  for (int64_t position = message.begin; position < message.end;) {
    WireField field;
    WireType type = kLengthDelimited;
    if (!ReadShortField(bytes.HeldFrom(position), position, field)) {
      ABSL_ASSIGN_OR_RETURN(type, ReadTagged(bytes, position, field));
    }
    if (field.end > message.end) return OverrunError(bytes.source(), message, field, position);
    if (type == kGroupStart) ++open_groups;
    if (absl::Status status = open_groups == 0 ? visit(field) : absl::OkStatus(); !status.ok()) return status;
    if (type == kGroupEnd && --open_groups < 0) return DamagedError(position);
    position = field.end;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<WireEdit>> EditTensors(
    ReadBuffer& model, int64_t min_bytes,
    absl::FunctionRef<absl::StatusOr<std::optional<WireEdit>>(const WireField& tensor)> edit) {
  TensorEditor editor(model, min_bytes, edit);
  ABSL_RETURN_IF_ERROR(editor.Walk(Message::kModel, {.end = model.source().num_bytes()}, 0).status());
  return std::move(editor.edits);
}

absl::StatusOr<std::vector<std::string>> FindLocations(const Tensor& model) {
  constexpr int64_t kMaxPathBytes = 4096;
  ReadBuffer bytes(model);
  std::vector<std::string> locations;
  const auto read_entry = [&](const WireField& entry) -> absl::Status {
    if (entry.number != kExternalData || !entry.has_length) return absl::OkStatus();
    std::string key;
    std::string value;
    ABSL_RETURN_IF_ERROR(ForEachField(bytes, entry, [&](const WireField& field) -> absl::Status {
      if (field.number > 2 || field.size() > kMaxPathBytes) return absl::OkStatus();
      std::string& text = field.number == 1 ? key : value;
      text.resize(field.size());
      return bytes.Read(field.begin, std::as_writable_bytes(std::span(text)));
    }));
    if (key == "location") locations.push_back(std::move(value));
    return absl::OkStatus();
  };
  const auto read_tensor = [&](const WireField& tensor) -> absl::StatusOr<std::optional<WireEdit>> {
    ABSL_RETURN_IF_ERROR(ForEachField(bytes, tensor, read_entry));
    return std::nullopt;
  };
  ABSL_RETURN_IF_ERROR(EditTensors(bytes, 0, read_tensor).status());
  return locations;
}

}  // namespace ortopt
