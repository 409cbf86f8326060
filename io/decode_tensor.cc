// Tensors, in every place and encoding that ONNX allows for their elements.
#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "io/decode.h"
#include "io/skeleton.h"
#include "io/varint_tensor.h"
#include "onnx/onnx_pb.h"

namespace ortopt {
namespace {

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is used as it lies");

// Far beyond any file, and small enough to add.
constexpr int64_t kMaxOffset = int64_t{1} << 60;

// The field that holds elements of this type when raw_data does not.
TensorField TypedFieldOf(DType dtype) {
  if (dtype == DType::kFloat || dtype == DType::kComplex64) return kFloatData;
  if (dtype == DType::kDouble || dtype == DType::kComplex128) return kDoubleData;
  if (dtype == DType::kUint32 || dtype == DType::kUint64) return kUint64Data;
  return dtype == DType::kInt64 ? kInt64Data : kInt32Data;
}

// The low `width` bytes of each number.
template <typename T>
std::string Pack(const google::protobuf::RepeatedField<T>& numbers, size_t width) {
  std::string bytes(numbers.size() * width, '\0');
  for (int i = 0; i < numbers.size(); ++i) std::memcpy(&bytes[i * width], &numbers[i], width);
  return bytes;
}

std::string PackTypedField(const onnx::TensorProto& proto, DType dtype) {
  const TensorField field = TypedFieldOf(dtype);
  if (field == kFloatData) return Pack(proto.float_data(), sizeof(float));
  if (field == kDoubleData) return Pack(proto.double_data(), sizeof(double));
  if (field == kInt64Data) return Pack(proto.int64_data(), sizeof(int64_t));
  if (field == kUint64Data) return Pack(proto.uint64_data(), BytesPerVarint(dtype));
  return Pack(proto.int32_data(), BytesPerVarint(dtype));
}

std::string SerializeTypedFields(const onnx::TensorProto& proto) {
  onnx::TensorProto fields;
  *fields.mutable_float_data() = proto.float_data();
  *fields.mutable_double_data() = proto.double_data();
  *fields.mutable_int32_data() = proto.int32_data();
  *fields.mutable_int64_data() = proto.int64_data();
  *fields.mutable_uint64_data() = proto.uint64_data();
  return fields.SerializeAsString();
}

void ClearContents(onnx::TensorProto& proto) {
  proto.clear_dims();
  proto.clear_data_type();
  proto.clear_raw_data();
  proto.clear_float_data();
  proto.clear_double_data();
  proto.clear_int32_data();
  proto.clear_int64_data();
  proto.clear_uint64_data();
  proto.clear_string_data();
  proto.clear_external_data();
  proto.clear_data_location();
}

class TensorDecoder {
 public:
  TensorDecoder(onnx::TensorProto& proto, const TensorSources& sources)
      : proto_(proto),
        sources_(sources),
        dtype_(static_cast<DType>(proto.data_type())),
        dims_(proto.dims().begin(), proto.dims().end()) {}

  absl::StatusOr<TensorPtr> Decode() {
    if (proto_.data_type() <= 0 || proto_.data_type() > std::numeric_limits<uint8_t>::max()) {
      return absl::InvalidArgumentError(absl::StrCat(proto_.data_type(), " is not an element type"));
    }
    const std::optional<int64_t> count = CountElements(dims_);
    if (!count) return absl::InvalidArgumentError(absl::StrCat("its shape ", ShapeText(), " is negative or too large"));
    if (dtype_ == DType::kString) return DecodeStrings(*count);
    expected_bytes_ = (*count * BitWidth(dtype_) + 7) / 8;
    if (proto_.data_location() == onnx::TensorProto::EXTERNAL) return DecodeExternal();
    const WireField* payload = FindPayload();
    if (payload && HasSecondData()) {
      return absl::InvalidArgumentError("its data is given twice. Export the model again");
    }
    return payload ? DecodePayload(*payload) : DecodeHeld();
  }

 private:
  bool known_type() const { return BitWidth(dtype_) != 0; }
  std::string ShapeText() const { return absl::StrCat("[", absl::StrJoin(proto_.dims(), ", "), "]"); }

  absl::Status CheckSize(int64_t bytes) const {
    if (bytes == expected_bytes_ || !known_type()) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("it has ", bytes, " bytes of data, but ", Name(dtype_), ShapeText(),
                                                   " takes ", expected_bytes_, ". Export the model again"));
  }

  const WireField* FindPayload() const {
    for (const onnx::StringStringEntryProto& entry : proto_.external_data()) {
      size_t index = 0;
      if (entry.key() == kPayloadKey && absl::SimpleAtoi(entry.value(), &index) && index < sources_.payloads.size()) {
        return &sources_.payloads[index];
      }
    }
    return nullptr;
  }

  // Protobuf merges the messages of a field that is repeated, and the scanner has seen each alone.
  bool HasSecondData() const {
    return std::ranges::count(proto_.external_data(), kPayloadKey, &onnx::StringStringEntryProto::key) > 1 ||
           proto_.has_raw_data() || !PackTypedField(proto_, dtype_).empty();
  }

  absl::StatusOr<TensorPtr> DecodeStrings(int64_t count) {
    auto& strings = *proto_.mutable_string_data();
    if (strings.size() != count) {
      return absl::InvalidArgumentError(
          absl::StrCat("it has ", strings.size(), " strings, but its shape is ", ShapeText()));
    }
    return TensorFromStrings(std::move(dims_),
                             {std::move_iterator(strings.begin()), std::move_iterator(strings.end())});
  }

  absl::StatusOr<TensorPtr> DecodeHeld() {
    if (!known_type()) {
      const bool raw = proto_.has_raw_data();
      const TensorPtr bytes = ByteTensor(raw ? proto_.raw_data() : SerializeTypedFields(proto_));
      if (raw) return std::make_shared<RangeTensor>(dtype_, std::move(dims_), bytes, 0, bytes->num_bytes());
      return std::make_shared<UndecodedTensor>(dtype_, std::move(dims_), bytes, 0, bytes->num_bytes());
    }
    std::string bytes =
        proto_.raw_data().empty() ? PackTypedField(proto_, dtype_) : std::move(*proto_.mutable_raw_data());
    ABSL_RETURN_IF_ERROR(CheckSize(std::ssize(bytes)));
    return TensorFromBytes(dtype_, std::move(dims_), std::move(bytes));
  }

  absl::StatusOr<TensorPtr> DecodePayload(const WireField& field) {
    const TensorPtr& file = sources_.model_file;
    if (field.number != kRawData && !known_type()) {
      return std::make_shared<UndecodedTensor>(dtype_, std::move(dims_), file, field.start, field.end - field.start);
    }
    if (field.number != kRawData && field.number != TypedFieldOf(dtype_)) return WrongFieldError();
    TensorPtr tensor;
    if (field.number == kRawData || field.number == kFloatData || field.number == kDoubleData) {
      tensor = std::make_shared<RangeTensor>(dtype_, std::move(dims_), file, field.begin, field.size());
    } else {
      ABSL_ASSIGN_OR_RETURN(tensor, IndexVarints(dtype_, std::move(dims_), file, field));
    }
    ABSL_RETURN_IF_ERROR(CheckSize(tensor->num_bytes()));
    return tensor;
  }

  absl::Status WrongFieldError() const {
    return absl::InvalidArgumentError(absl::StrCat("its data is in a field that cannot hold ", Name(dtype_)));
  }

  absl::StatusOr<TensorPtr> DecodeExternal() {
    if (!sources_.data_files) {
      return absl::InvalidArgumentError("its data is external. Give the model's path, or the tensor itself");
    }
    std::string_view location;
    int64_t offset = 0;
    int64_t size = 0;
    for (const onnx::StringStringEntryProto& entry : proto_.external_data()) {
      if (entry.key() == "location") location = entry.value();
      int64_t* number = entry.key() == "offset" ? &offset : entry.key() == "length" ? &size : nullptr;
      if (!number || entry.value().empty()) continue;
      if (!absl::SimpleAtoi(entry.value(), number) || *number < 0 || *number > kMaxOffset) {
        return absl::InvalidArgumentError(
            absl::StrCat("the ", entry.key(), " of its external data, '", entry.value(), "', is not a size"));
      }
    }
    if (size == 0) size = expected_bytes_;  // The length is optional.
    ABSL_RETURN_IF_ERROR(CheckSize(size));
    if (size == 0 && known_type()) return TensorFromBytes(dtype_, std::move(dims_), "");
    TensorPtr file = sources_.data_files->Find(location, offset + size);
    if (size == 0) size = std::max<int64_t>(file->num_bytes() - offset, 0);
    return std::make_shared<RangeTensor>(dtype_, std::move(dims_), std::move(file), offset, size);
  }

  onnx::TensorProto& proto_;
  const TensorSources& sources_;
  DType dtype_;
  Ints dims_;
  int64_t expected_bytes_ = 0;
};

}  // namespace

absl::StatusOr<TensorPtr> DecodeTensor(onnx::TensorProto& proto, const TensorSources& sources) {
  absl::StatusOr<TensorPtr> tensor = TensorDecoder(proto, sources).Decode();
  if (!tensor.ok()) {
    return InContext(proto.name().empty() ? "unnamed tensor" : absl::StrCat("tensor '", proto.name(), "'"),
                     tensor.status());
  }
  ClearContents(proto);
  return tensor;
}

absl::StatusOr<TensorPtr> ReplaceTensor(onnx::TensorProto& proto, const TensorPtr& given) {
  if (proto.data_type() != static_cast<int>(given->dtype()) || !std::ranges::equal(proto.dims(), given->dims())) {
    return absl::InvalidArgumentError(absl::StrCat("the weight '", proto.name(), "' is ", Name(given->dtype()), "[",
                                                   absl::StrJoin(given->dims(), ", "), "], but the model declares ",
                                                   Name(static_cast<DType>(proto.data_type())), "[",
                                                   absl::StrJoin(proto.dims(), ", "), "]"));
  }
  ClearContents(proto);
  return given;
}

absl::StatusOr<std::shared_ptr<const SparseTensor>> DecodeSparseTensor(onnx::SparseTensorProto& proto,
                                                                       const TensorSources& sources) {
  auto sparse = std::make_shared<SparseTensor>();
  ABSL_ASSIGN_OR_RETURN(sparse->values, DecodeTensor(*proto.mutable_values(), sources));
  if (proto.has_indices()) {
    ABSL_ASSIGN_OR_RETURN(sparse->indices, DecodeTensor(*proto.mutable_indices(), sources));
  }
  sparse->dims.assign(proto.dims().begin(), proto.dims().end());
  if (!CountElements(sparse->dims)) {
    return absl::InvalidArgumentError(
        absl::StrCat("sparse tensor '", proto.values().name(), "': its shape is negative or too large"));
  }
  proto.clear_dims();
  sparse->other_fields = proto.SerializeAsString();
  return sparse;
}

}  // namespace ortopt
