// The ways out: models to files, bytes and text, and tensors to memory.
#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/lazy_tensor.h"
#include "graph/parallel.h"
#include "io/data_layout.h"
#include "io/destination.h"
#include "io/encode.h"
#include "io/io.h"
#include "io/names.h"
#include "io/wire.h"

namespace ortopt {
namespace {

constexpr int64_t kMaxPrintedTensorBytes = 1024;

// A process may have only so many mappings.
constexpr int64_t kMinMappedBytes = 1 << 20;

struct Plan {
  DataLayout layout;
  std::vector<std::string> data_names;
  FileImage model;
};

// Follows `storage` if the model file then stays within protobuf's limit. Otherwise moves more and more out of it.
absl::StatusOr<Plan> MakePlan(EncodedModel& encoded, const Storage& storage, Destination& destination) {
  Storage external = storage;
  if (external.layout == Storage::Layout::kInline) external.layout = Storage::Layout::kOneFile;
  Storage lowered = external;
  lowered.min_external_bytes = std::min(storage.min_external_bytes, Storage().min_external_bytes);

  const std::pair<Storage, bool> attempts[] = {{storage, false}, {external, false}, {lowered, false}, {lowered, true}};
  for (const auto& [attempt, last_resort] : attempts) {
    Plan plan = {PlanDataLayout(encoded.tensors(), attempt, last_resort)};
    plan.data_names = destination.NameDataFiles(plan.layout.suffixes);
    ABSL_ASSIGN_OR_RETURN(plan.model, encoded.Serialize(plan.layout.placements, plan.data_names));
    if (plan.model.size <= kMaxProtobufBytes) return plan;
  }
  return absl::ResourceExhaustedError("the graph and its small tensors alone pass protobuf's limit of 2 GiB");
}

}  // namespace

absl::StatusOr<std::vector<ModelFile>> WriteModel(Model& model, const std::filesystem::path& path,
                                                  const WriteOptions& options) {
  Destination destination(path);
  ABSL_RETURN_IF_ERROR(destination.Open(options.sources));
  NameValuesAndNodes(model);
  EncodedModel encoded(model);
  ABSL_ASSIGN_OR_RETURN(Plan plan, MakePlan(encoded, model.storage, destination));

  std::vector<OutputFile> files = {{destination.StagedModel(), path, std::move(plan.model)}};
  std::vector<std::string> interim_locations;
  for (size_t i = 0; i < plan.data_names.size(); ++i) {
    const std::string& name = plan.data_names[i];
    files.push_back({destination.StagedData(name), path.parent_path() / name, std::move(plan.layout.files[i])});
    interim_locations.push_back(destination.InterimLocation(name));
  }
  std::vector<ModelFile> written;
  int64_t total_bytes = 0;
  for (const OutputFile& file : files) {
    total_bytes += written.emplace_back(ModelFile{file.shown, file.image.size}).bytes;
  }
  if (destination.NeedsInterimModel(plan.data_names)) {
    ABSL_ASSIGN_OR_RETURN(FileImage interim, encoded.Serialize(plan.layout.placements, interim_locations));
    files.push_back({destination.StagedInterimModel(), path, std::move(interim)});
  }

  ABSL_RETURN_IF_ERROR(WriteFiles(files, options.progress));
  ABSL_RETURN_IF_ERROR(destination.Seal(plan.data_names));
  if (options.progress && !options.progress(total_bytes, total_bytes)) return absl::CancelledError("cancelled");
  ABSL_RETURN_IF_ERROR(destination.Commit(plan.data_names));
  return written;
}

absl::StatusOr<TensorPtr> SerializeModel(Model& model) {
  NameValuesAndNodes(model);
  EncodedModel encoded(model);
  const std::vector<std::optional<Placement>> all_inline(encoded.tensors().size());
  ABSL_ASSIGN_OR_RETURN(FileImage image, encoded.Serialize(all_inline, {}));
  if (image.size <= kMaxProtobufBytes) return AsTensor(std::move(image));
  return absl::ResourceExhaustedError(
      absl::StrCat("the model takes ", image.size, " bytes, more than protobuf's limit of 2 GiB. Save it to a file"));
}

absl::StatusOr<std::shared_ptr<const std::byte>> ViewBytes(const TensorPtr& tensor) {
  if (tensor->strings()) return absl::InvalidArgumentError("a tensor of strings has no bytes");
  const int64_t size = tensor->num_bytes();
  const auto [origin, start] = FindOrigin(*tensor);
  if (origin->data()) return std::shared_ptr<const std::byte>(tensor, origin->data() + start);
  if (const auto* file = dynamic_cast<const SourceFile*>(origin); file && size >= kMinMappedBytes) {
    return file->Map(start, size);
  }
  const std::shared_ptr<std::byte[]> copy(new (std::nothrow) std::byte[size]);
  if (!copy) return absl::ResourceExhaustedError(absl::StrCat("there is no memory for a tensor of ", size, " bytes"));
  ABSL_RETURN_IF_ERROR(ParallelFor(CountPieces(*tensor), [&](int64_t piece) {
    return ProducePiece(*tensor, piece, [&](int64_t offset, std::span<const std::byte> bytes) {
      std::memcpy(copy.get() + offset, bytes.data(), bytes.size());
      return absl::OkStatus();
    });
  }));
  return std::shared_ptr<const std::byte>(copy, copy.get());
}

absl::StatusOr<std::string> PrintModelText(Model& model) {
  NameValues(model);
  return EncodedModel(model).Print(kMaxPrintedTensorBytes);
}

}  // namespace ortopt
