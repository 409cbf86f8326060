// ReadModel and ParseModelText.
#include <exception>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "io/decode.h"
#include "io/file_kind.h"
#include "io/io.h"
#include "io/skeleton.h"
#include "onnx/defs/parser.h"

namespace ortopt {
namespace {

using google::protobuf::Arena;

// Before this version a model imported no opsets.
constexpr int64_t kFirstIrWithOpsets = 3;

// Exporters write the fields in order, so a model opens with the tag of ir_version.
bool OpensLikeModel(const Tensor& file) {
  std::byte first{};
  return file.Read(0, std::span(&first, 1)).ok() && first == std::byte{0x08};
}

// Says what the file is, given why it is not a model.
absl::Status Diagnose(const std::string& name, const Tensor& file, const absl::Status& cause) {
  if (!absl::IsOutOfRange(cause) && !absl::IsDataLoss(cause)) return InContext(name, cause);
  const bool like_model = OpensLikeModel(file);
  if (const auto description = DescribeForeignFile(file); description && !like_model) {
    return absl::InvalidArgumentError(absl::StrCat(name, " is ", *description));
  }
  if (!like_model) return absl::InvalidArgumentError(absl::StrCat(name, " is not an ONNX model. Give the .onnx file"));
  return absl::DataLossError(
      absl::StrCat(name, absl::IsOutOfRange(cause) ? " is truncated: " : " is not a valid model: ", cause.message(),
                   ". Download or export it again"));
}

// Returns where the payloads lie.
absl::StatusOr<std::vector<WireField>> ParseSkeleton(const Tensor& file, onnx::ModelProto& proto) {
  ABSL_ASSIGN_OR_RETURN(Skeleton skeleton, ReadSkeleton(file));
  if (!proto.ParseFromString(skeleton.bytes)) {
    // Protobuf gives no reason. A scan that skips no small message may find it.
    ABSL_RETURN_IF_ERROR(FindLocations(file).status());
    return absl::DataLossError("its structure is damaged");
  }
  if (!proto.has_graph()) return absl::DataLossError("it has no graph, and may be truncated");
  if (proto.opset_import().empty() && proto.ir_version() >= kFirstIrWithOpsets) {
    return absl::DataLossError("it imports no opset, and may be truncated");
  }
  return std::move(skeleton.payloads);
}

}  // namespace

absl::StatusOr<LoadedModel> ReadModel(const std::filesystem::path& path) {
  const std::string name = absl::StrCat("'", path.native(), "'");
  ABSL_ASSIGN_OR_RETURN(const TensorPtr file, SourceFile::Open(path));
  Arena arena;
  auto& proto = *Arena::Create<onnx::ModelProto>(&arena);
  const absl::StatusOr<std::vector<WireField>> payloads = ParseSkeleton(*file, proto);
  if (!payloads.ok()) return Diagnose(name, *file, payloads.status());

  DataFiles data_files(path);
  absl::StatusOr<std::unique_ptr<Model>> model = DecodeModel(proto, {file, *payloads, &data_files});
  if (!model.ok()) return InContext(name, model.status());
  if (const absl::Status usable = data_files.Check(); !usable.ok()) return InContext(name, usable);

  LoadedModel loaded = {*std::move(model), data_files.List()};
  loaded.files.insert(loaded.files.begin(), {path, file->num_bytes()});
  loaded.model->storage = data_files.Layout();
  return loaded;
}

absl::StatusOr<std::unique_ptr<Model>> ParseModelText(std::string_view text) {
  Arena arena;
  auto& proto = *Arena::Create<onnx::ModelProto>(&arena);
  try {
    const auto status = onnx::OnnxParser::Parse(proto, std::string(text).c_str());
    if (!status.IsOK()) return absl::InvalidArgumentError(status.ErrorMessage());
  } catch (const std::exception& error) {  // As for a number out of range.
    return absl::InvalidArgumentError(absl::StrCat("cannot parse the model text: ", error.what()));
  }
  return DecodeModel(proto, {});
}

}  // namespace ortopt
