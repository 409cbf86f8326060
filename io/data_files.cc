#include "io/data_files.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "io/file_kind.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kOutside =
    "leads outside the model's folder, where it could name a private file. Move the data into the folder";

class UnusableFile final : public Tensor {
 public:
  explicit UnusableFile(std::string location) : Tensor(DType::kUint8, {0}), location_(std::move(location)) {}

  absl::Status Read(int64_t /*offset*/, std::span<std::byte> /*out*/) const override {
    return absl::FailedPreconditionError(absl::StrCat("data file '", location_, "' cannot be used"));
  }

 private:
  std::string location_;
};

std::string WithSlashes(std::string_view location) { return absl::StrReplaceAll(location, {{"\\", "/"}}); }

bool SpellsWayOut(std::string_view location) {
  const fs::path path = fs::path(WithSlashes(location)).lexically_normal();
  const std::string& text = path.native();
  const bool has_drive = text.size() > 2 && absl::ascii_isalpha(text[0]) && text[1] == ':' && text[2] == '/';
  return has_drive || path.is_absolute() || *path.begin() == "..";
}

// model.onnx_data, model.onnx_data_1, ...
bool IsShardName(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  return name.ends_with(".onnx_data") || (stem.size() < name.size() && stem.ends_with(".onnx_data_"));
}

}  // namespace

fs::path FolderOf(const fs::path& model_path) { return model_path.has_parent_path() ? model_path.parent_path() : "."; }

fs::path ResolveLocation(const fs::path& folder, std::string_view location) {
  std::error_code error;
  const bool literal = !absl::StrContains(location, '\\') || fs::exists(folder / location, error);
  return literal ? folder / location : folder / WithSlashes(location);
}

bool IsWithin(const fs::path& path, const fs::path& folder) {
  return !folder.empty() && std::ranges::mismatch(folder, path).in1 == folder.end();
}

// The cache has links in <repository>/snapshots/<revision>/ to <repository>/blobs/, whose entries may link on to a
// blobs/ that all repositories share.
bool IsCacheBlobFor(const fs::path& path, const fs::path& folder) {
  for (fs::path above = folder.parent_path(); above.has_relative_path(); above = above.parent_path()) {
    if (above.filename() != "snapshots") continue;
    const fs::path repository = above.parent_path();
    const fs::path shared = repository.parent_path() / "blobs";
    std::error_code error;
    if (IsWithin(path, repository / "blobs")) return true;
    if (IsWithin(path, shared) && fs::exists(shared / ".huggingface-shared-blobs", error)) return true;
  }
  return false;
}

DataFiles::DataFiles(const fs::path& model_path) : folder_(FolderOf(model_path)) {
  std::error_code error;  // A folder that cannot be resolved is empty, and allows nothing.
  real_folder_ = fs::canonical(folder_, error);
  folder_of_real_model_ = fs::canonical(model_path, error).parent_path();
}

TensorPtr DataFiles::Find(std::string_view location, int64_t end) {
  const auto [position, is_new] = by_location_.try_emplace(location, entries_.size());
  if (is_new) Open(entries_.emplace_back(Entry{.location = std::string(location)}));
  Entry& entry = entries_[position->second];
  entry.needed_bytes = std::max(entry.needed_bytes, end);
  if (entry.file) return entry.file;
  return std::make_shared<UnusableFile>(entry.location);
}

void DataFiles::Open(Entry& entry) const {
  if (entry.location.empty() || absl::StrContains(entry.location, '\0')) {
    entry.problem = "is not a file name. Export the model again";
    return;
  }
  if (SpellsWayOut(entry.location)) {
    entry.problem = kOutside;
    return;
  }
  entry.path = ResolveLocation(folder_, entry.location);
  std::error_code error;
  const fs::path real = fs::canonical(entry.path, error);
  if (error == std::errc::no_such_file_or_directory) {
    entry.problem = "is missing. Download or copy it into the model's folder";
  } else if (error) {
    entry.problem = absl::StrCat("cannot be opened: ", error.message());
  } else if (!IsWithin(real, real_folder_) && !IsWithin(real, folder_of_real_model_) &&
             !IsCacheBlobFor(real, real_folder_)) {
    entry.problem = absl::StrCat("is a link that ", kOutside);
  } else if (auto file = SourceFile::Open(real); file.ok()) {
    entry.file = *std::move(file);
  } else {
    entry.problem = absl::StrCat("cannot be read: ", file.status().message());
  }
}

std::string DataFiles::FindProblem(const Entry& entry) {
  if (!entry.file) return entry.problem;
  const int64_t size = entry.file->num_bytes();
  if (size == entry.needed_bytes) return "";
  // A pointer or a page may well be longer than the small tensor that it stands in for.
  if (const auto description = DescribeFailedDownload(*entry.file)) return absl::StrCat("is ", *description);
  if (size > entry.needed_bytes) return "";
  return absl::StrCat("is truncated: it has ", size, " bytes of ", entry.needed_bytes, ". Download or copy it again");
}

std::vector<std::string> DataFiles::Problems() const {
  std::vector<std::string> problems;
  for (const Entry& entry : entries_) {
    const std::string problem = FindProblem(entry);
    if (!problem.empty()) problems.push_back(absl::StrCat("data file '", entry.location, "' ", problem));
  }
  return problems;
}

std::vector<std::string> DataFiles::WindowsLocations() const {
  std::vector<std::string> locations;
  for (const Entry& entry : entries_) {
    if (entry.file && entry.path != folder_ / entry.location) locations.push_back(entry.location);
  }
  return locations;
}

std::vector<ModelFile> DataFiles::List() const {
  std::vector<ModelFile> files;
  for (const Entry& entry : entries_) files.push_back({entry.path, entry.file ? entry.file->num_bytes() : 0});
  return files;
}

Storage DataFiles::Layout() const {
  if (entries_.empty()) return {};
  const bool sharded = entries_.size() > 1 &&
                       std::ranges::all_of(entries_, [](const Entry& entry) { return IsShardName(entry.location); });
  if (!sharded) return {.layout = Storage::Layout::kOneFile};
  return {.layout = Storage::Layout::kShards, .shard_count = static_cast<int>(entries_.size())};
}

}  // namespace ortopt
