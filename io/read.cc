// The ways in: models from files, bytes and text, and tensors from files.
#include <algorithm>
#include <exception>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "io/decode.h"
#include "io/file_kind.h"
#include "io/io.h"
#include "io/names.h"
#include "io/skeleton.h"
#include "onnx/defs/parser.h"

namespace ortopt {
namespace {

using google::protobuf::Arena;

// Before this version a model imported no opsets.
constexpr int64_t kFirstIrWithOpsets = 3;
// Enough for the deepest subgraph. ONNX's text parser recurses at each bracket, with no limit of its own.
constexpr int64_t kMaxBracketDepth = 40;

// Of round and curly brackets outside strings and comments.
int64_t BracketDepth(std::string_view text) {
  int64_t depth = 0, deepest = 0;
  char closer = 0;  // What ends the string or comment, if in one.
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (closer) {
      if (closer == '"' && c == '\\') ++i;
      if (c == closer) closer = 0;
    } else if (c == '"' || c == '#') {
      closer = c == '#' ? '\n' : c;
    } else if (c == '(' || c == '{') {
      deepest = std::max(deepest, ++depth);
    } else if (c == ')' || c == '}') {
      --depth;
    }
  }
  return deepest;
}

// Exporters write the fields in order, so a model opens with the tag of ir_version.
bool OpensLikeModel(const Tensor& file) {
  std::byte first{};
  return file.num_bytes() > 0 && file.Read(0, std::span(&first, 1)).ok() && first == std::byte{0x08};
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

absl::Status DamageIn(const Tensor& file) {
  // Protobuf gives no reason. A scan that skips no small message may find it.
  ABSL_RETURN_IF_ERROR(FindLocations(file).status());
  return absl::DataLossError("its structure is damaged, or its types are nested too deep for protobuf");
}

// An error means that the file is no model at all. What is wrong with one that is goes into `faults`.
absl::StatusOr<std::unique_ptr<Model>> ParseModel(TensorSources sources, std::vector<std::string>& faults) {
  const Tensor& file = *sources.model_file;
  ABSL_ASSIGN_OR_RETURN(Skeleton skeleton, ReadSkeleton(file));
  sources.payloads = skeleton.payloads;
  const TensorPtr bytes = ByteTensor(std::move(skeleton.bytes));
  const absl::StatusOr<ModelPieces> pieces = CutIntoPieces(*bytes);
  Arena arena;
  auto& proto = *Arena::Create<onnx::ModelProto>(&arena);
  const auto merge_model = [&](std::string_view fields) { return proto.MergeFromString(fields); };
  const auto merge_graph = [&](std::string_view fields) { return proto.mutable_graph()->MergeFromString(fields); };
  if (!pieces.ok() || !std::ranges::all_of(pieces->model, merge_model) ||
      !std::ranges::all_of(pieces->graph, merge_graph)) {
    return DamageIn(file);
  }
  if (!proto.has_graph()) return absl::DataLossError("it has no graph, and may be truncated");
  if (proto.opset_import().empty() && proto.ir_version() >= kFirstIrWithOpsets) {
    return absl::DataLossError("it imports no opset, and may be truncated");
  }
  std::unique_ptr<Model> model = DecodeModel(proto, *pieces, sources, faults);
  if (!model) return DamageIn(file);
  return model;
}

// One fault is a sentence; several are a list.
std::string ListFaults(std::span<const std::string> faults) {
  if (faults.size() == 1) return faults.front();
  return absl::StrCat(faults.size(), " problems:\n  ", absl::StrJoin(faults, "\n  "));
}

// What runtimes refuse, and the writer mends.
void ListMended(const LoadedModel& loaded, const DataFiles& data_files, std::vector<std::string>& problems) {
  const auto add = [&](const auto&... parts) { problems.push_back(absl::StrCat(parts...)); };
  if (loaded.files.front().bytes > kMaxProtobufBytes) add("the file is larger than the 2 GiB that runtimes can parse");
  for (const std::string& location : data_files.WindowsLocations()) {
    add("the location '", location, "' has backslashes, which only Windows understands");
  }
  ForEachGraph(loaded.model->graph(), [&](Graph& graph) {
    absl::flat_hash_map<std::string_view, int> counts;
    for (const Node& node : graph.nodes()) {
      if (NeedsUniqueName(node) && ++counts[node.name] == 2) add("several nodes have the name '", node.name, "'");
    }
    for (const Value* output : graph.outputs()) {
      if (&output->graph() == &graph) continue;
      add("the output '", output->name, "' of graph '", graph.name, "' is a value of an outer graph");
    }
  });
}

}  // namespace

absl::StatusOr<LoadedModel> ReadModel(const std::filesystem::path& path, const ReadOptions& options) {
  const std::string name = absl::StrCat("'", path.native(), "'");
  ABSL_ASSIGN_OR_RETURN(const TensorPtr file, SourceFile::Open(path));
  DataFiles data_files(path);
  std::vector<std::string> faults;
  absl::StatusOr<std::unique_ptr<Model>> model = ParseModel({file, {}, &data_files, &options.weights}, faults);
  if (!model.ok()) return Diagnose(name, *file, model.status());
  LoadedModel loaded = {*std::move(model), data_files.List()};
  std::ranges::move(data_files.Problems(), std::back_inserter(options.problems ? *options.problems : faults));
  if (!faults.empty()) return absl::InvalidArgumentError(absl::StrCat(name, ": ", ListFaults(faults)));

  loaded.files.insert(loaded.files.begin(), {path, file->num_bytes()});
  loaded.model->storage = data_files.Layout();
  if (options.problems) ListMended(loaded, data_files, *options.problems);
  return loaded;
}

absl::StatusOr<LoadedModel> ReadModelBytes(const TensorPtr& bytes, const Weights& weights) {
  std::vector<std::string> faults;
  absl::StatusOr<std::unique_ptr<Model>> model = ParseModel({bytes, {}, nullptr, &weights}, faults);
  if (!model.ok()) return Diagnose("the input", *bytes, model.status());
  if (!faults.empty()) return absl::InvalidArgumentError(ListFaults(faults));
  return LoadedModel{*std::move(model)};
}

absl::StatusOr<NamedTensor> ReadTensorFile(const std::filesystem::path& path) {
  const std::string name = absl::StrCat("'", path.native(), "'");
  ABSL_ASSIGN_OR_RETURN(const TensorPtr file, SourceFile::Open(path));
  if (file->num_bytes() > kMaxProtobufBytes) {
    return absl::InvalidArgumentError(name + " passes protobuf's limit of 2 GiB");
  }
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, ReadBytes(*file));
  onnx::TensorProto proto;
  if (!proto.ParseFromString(bytes) || !proto.has_data_type()) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is ", DescribeFailedDownload(*file).value_or("not an ONNX tensor")));
  }
  DataFiles data_files(path);
  absl::StatusOr<TensorPtr> tensor = DecodeTensor(proto, {.data_files = &data_files});
  if (!tensor.ok()) return InContext(name, tensor.status());
  const std::vector<std::string> problems = data_files.Problems();
  if (!problems.empty()) return absl::InvalidArgumentError(absl::StrCat(name, ": ", ListFaults(problems)));
  return NamedTensor{proto.name(), *std::move(tensor)};
}

absl::StatusOr<std::unique_ptr<Model>> ParseModelText(std::string_view text) {
  if (BracketDepth(text) > kMaxBracketDepth) {
    return absl::InvalidArgumentError(
        absl::StrCat("the model text nests brackets more than ", kMaxBracketDepth, " deep"));
  }
  Arena arena;
  auto& proto = *Arena::Create<onnx::ModelProto>(&arena);
  try {
    const auto status = onnx::OnnxParser::Parse(proto, std::string(text).c_str());
    if (!status.IsOK()) return absl::InvalidArgumentError(status.ErrorMessage());
  } catch (const std::exception& error) {  // As for a number out of range.
    return absl::InvalidArgumentError(absl::StrCat("cannot parse the model text: ", error.what()));
  }
  std::vector<std::string> faults;
  std::unique_ptr<Model> model = DecodeModel(proto, {}, {}, faults);
  if (!faults.empty()) return absl::InvalidArgumentError(ListFaults(faults));
  return model;
}

}  // namespace ortopt
