#include "io/destination.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "io/data_files.h"
#include "io/wire.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;

// An extended attribute that marks a data file as ours, and holds the name of its model. No other file is deleted.
constexpr char kOwnerAttribute[] = "user.ortopt.model";

bool IsMarkedFor(const fs::path& path, const std::string& model_name) {
  std::string owner(model_name.size(), '\0');
  return lgetxattr(path.c_str(), kOwnerAttribute, owner.data(), owner.size()) == std::ssize(owner) &&
         owner == model_name;
}

// Whether replacing the entry would lose bytes that we did not write.
bool HoldsForeignData(const fs::path& path) {
  struct stat status = {};
  return lstat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0 &&
         lgetxattr(path.c_str(), kOwnerAttribute, nullptr, 0) < 0;
}

// Stops at the first error.
std::vector<fs::path> ListFolder(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  return paths;
}

// With the links of its folders resolved, but not its own.
fs::path RealEntry(const fs::path& path) {
  std::error_code error;
  return fs::weakly_canonical(fs::absolute(FolderOf(path), error), error) / path.filename();
}

// Whether replacing the entry `target` replaces the file that `path` leads to.
bool LeadsTo(const fs::path& path, const fs::path& target) {
  std::error_code error;
  return RealEntry(path) == target || fs::canonical(path, error) == target;
}

absl::Status Flush(const fs::path& path, const fs::path& shown) {
  const Descriptor fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  // Some file systems cannot flush a folder.
  if (fd.get() < 0 || (fsync(fd.get()) != 0 && errno != EINVAL)) return FileError("write", shown, errno);
  return absl::OkStatus();
}

absl::Status Rename(const fs::path& from, const fs::path& to) {
  return std::rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : FileError("write", to, errno);
}

}  // namespace

Destination::Destination(const fs::path& path)
    : path_(path),
      folder_(FolderOf(path)),
      name_(path.filename().native()),
      staging_name_(absl::StrCat(".", name_, ".ortopt")) {}

Destination::~Destination() {
  std::error_code error;
  if (lock_.get() >= 0 && !keep_staged_) {
    if (!run_name_.empty()) fs::remove_all(folder_ / staging_name_ / run_name_, error);
    rmdir((folder_ / staging_name_).c_str());
  }
  // This removes only what is empty, as after a failure.
  for (const fs::path& folder : created_folders_) rmdir(folder.c_str());
}

std::optional<Destination::FileId> Destination::IdOfEntry(const fs::path& path) {
  struct stat status = {};
  if (lstat(path.c_str(), &status) != 0) return std::nullopt;
  return FileId(status.st_dev, status.st_ino);
}

bool Destination::Contains(const FileIds& ids, const fs::path& path) {
  const std::optional<FileId> id = IdOfEntry(path);
  return id && ids.contains(*id);
}

// A file is needed together with each link that leads to it.
void Destination::AddFile(const fs::path& path, FileIds& ids) {
  std::error_code error;
  for (fs::path link = path; !error; link = link.parent_path() / fs::read_symlink(link, error)) {
    const std::optional<FileId> id = IdOfEntry(link);
    if (!id || !ids.insert(*id).second) return;
  }
}

// Returns false if the file could not be read, as opposed to being no model.
bool Destination::AddDataOf(const fs::path& model, FileIds& ids) const {
  const auto file = SourceFile::Open(model);
  if (!file.ok()) return absl::IsNotFound(file.status());
  const absl::StatusOr<std::vector<std::string>> locations = FindLocations(**file);
  if (!locations.ok()) return absl::IsDataLoss(locations.status()) || absl::IsOutOfRange(locations.status());
  for (const std::string& location : absl::flat_hash_set<std::string>(locations->begin(), locations->end())) {
    AddFile(ResolveLocation(folder_, location), ids);
  }
  return true;
}

absl::Status Destination::Open(std::span<const ModelFile> sources) {
  ABSL_RETURN_IF_ERROR(CheckOutput(sources));
  ABSL_RETURN_IF_ERROR(CreateFolders());
  ABSL_RETURN_IF_ERROR(Lock());
  if (!AddDataOf(path_, old_data_)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot read '", path_.native(), "' to learn which data files it uses. Remove it, or choose another output"));
  }
  const bool in_place = !sources.empty() && LeadsTo(sources.front().path, RealEntry(path_));
  for (const ModelFile& source : sources) {
    if (!in_place || !Contains(old_data_, source.path)) AddFile(source.path, needed_by_others_);
  }
  for (const fs::path& run : ListFolder(folder_ / staging_name_)) AddDataOf(run / "model", left_by_killed_run_);
  ClearStaging(old_data_);
  // Only those who may read the old model may look at what is staged.
  const mode_t readers = old_mode_.value_or(0777) & (S_IRGRP | S_IROTH);
  for (int run = 0; run_name_.empty(); ++run) {
    const fs::path run_folder = folder_ / staging_name_ / absl::StrCat(run);
    if (mkdir(run_folder.c_str(), S_IRWXU | readers | readers >> 1 | readers >> 2) == 0) {
      run_name_ = absl::StrCat(run);
    } else if (errno != EEXIST) {
      return FileError("write", path_, errno);
    }
  }
  return absl::OkStatus();
}

absl::Status Destination::CheckOutput(std::span<const ModelFile> sources) {
  struct stat status = {};
  const bool exists = stat(path_.c_str(), &status) == 0;
  if (name_.empty() || (exists && !S_ISREG(status.st_mode))) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot write '", path_.native(), "': it is ",
        name_.empty() || S_ISDIR(status.st_mode) ? "a folder" : "a device or pipe", ". Give the name of a file"));
  }
  if (absl::EndsWithIgnoreCase(name_, ".ort")) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot write '", path_.native(),
        "': ONNX Runtime would read it as its own .ort format, which ortopt does not write. End the name in .onnx"));
  }
  if (!exists) return absl::OkStatus();
  old_mode_ = status.st_mode & 0777;
  const fs::path entry = RealEntry(path_);
  for (const ModelFile& source : sources.subspan(std::min<size_t>(1, sources.size()))) {
    if (!LeadsTo(source.path, entry)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("cannot write '", path_.native(), "': the input needs that file. Choose another output"));
  }
  return absl::OkStatus();
}

absl::Status Destination::CreateFolders() {
  for (fs::path folder = folder_; folder.has_relative_path() && !IdOfEntry(folder); folder = folder.parent_path()) {
    created_folders_.push_back(folder);
  }
  std::error_code error;
  fs::create_directories(folder_, error);
  return error ? FileError("create the folder", folder_, error.value()) : absl::OkStatus();
}

absl::Status Destination::Lock() {
  const fs::path staging = folder_ / staging_name_;
  interrupted_before_ = mkdir(staging.c_str(), 0777) != 0;
  if (interrupted_before_ && errno != EEXIST) return FileError("write", path_, errno);
  Descriptor fd(open(staging.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (fd.get() < 0) return FileError("use the staging folder", staging, errno);
  // Some network file systems have no locks. A writer that has just finished has removed the folder.
  struct stat status = {};
  if ((flock(fd.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) ||
      (fstat(fd.get(), &status) == 0 && status.st_nlink == 0)) {
    return absl::UnavailableError(
        absl::StrCat("cannot write '", path_.native(), "': another run is writing it. Wait for that to finish"));
  }
  lock_ = std::move(fd);
  return absl::OkStatus();
}

// A copied or renamed model still uses the data files of the old name, so the models in the folder count too. They
// are read only when a file is at stake.
bool Destination::IsNeededByOthers(const fs::path& path) {
  if (!IdOfEntry(path)) return false;
  if (!std::exchange(scanned_neighbours_, true)) {
    const fs::path entry = RealEntry(path_);
    for (const fs::path& neighbour : ListFolder(folder_)) {
      const std::string name = neighbour.filename().native();
      const bool may_be_model =
          absl::StrContains(name, ".onnx") && !absl::StrContains(name, ".onnx_data") && !name.ends_with("data");
      if (may_be_model && !LeadsTo(neighbour, entry)) AddDataOf(neighbour, needed_by_others_);
    }
  }
  return Contains(needed_by_others_, path);
}

// Removes what earlier runs left.
void Destination::ClearStaging(const FileIds& keep) {
  for (const fs::path& run : ListFolder(folder_ / staging_name_)) {
    std::error_code error;
    if (run.filename() == run_name_ || fs::is_symlink(run, error)) continue;
    for (const fs::path& file : ListFolder(run)) {
      if (!Contains(keep, file) && !IsNeededByOthers(file)) unlink(file.c_str());
    }
    rmdir(run.c_str());
  }
}

std::vector<std::string> Destination::NameDataFiles(std::span<const std::string> suffixes) {
  for (int attempt = 0;; ++attempt) {
    const std::string stem =
        attempt == 0 ? absl::StrCat(name_, "_data") : absl::StrCat(name_, ".", attempt, ".onnx_data");
    std::vector<std::string> names;
    for (const std::string& suffix : suffixes) names.push_back(stem + suffix);
    if (std::ranges::all_of(names, [&](const std::string& name) { return MayReplace(folder_ / name); })) return names;
  }
}

// A file that the old output does not use may be the only copy of the weights of a model that was moved elsewhere.
bool Destination::MayReplace(const fs::path& path) {
  std::error_code error;
  if (IsNeededByOthers(path) || fs::is_directory(fs::symlink_status(path, error))) return false;
  return Contains(old_data_, path) || Contains(left_by_killed_run_, path) || !HoldsForeignData(path);
}

bool Destination::NeedsInterimModel(std::span<const std::string> data_names) const {
  return std::ranges::any_of(data_names, [&](const std::string& name) { return Contains(old_data_, folder_ / name); });
}

std::string Destination::InterimLocation(const std::string& name) const {
  return absl::StrCat(staging_name_, "/", run_name_, "/", name);
}

absl::Status Destination::Seal(std::span<const std::string> data_names) const {
  for (const std::string& name : data_names) {
    // Without the mark, the file is only left behind when a later result no longer uses it.
    setxattr(StagedData(name).c_str(), kOwnerAttribute, name_.data(), name_.size(), 0);
    ABSL_RETURN_IF_ERROR(Prepare(StagedData(name)));
  }
  return Prepare(StagedModel());
}

absl::Status Destination::Commit(std::span<const std::string> data_names) {
  ABSL_RETURN_IF_ERROR(NeedsInterimModel(data_names) ? CommitThroughInterim(data_names) : CommitDirectly(data_names));
  created_folders_.clear();
  // The old model's data goes only when the new model would survive a loss of power.
  if (old_mode_ && !Flush(folder_, path_).ok()) return absl::OkStatus();
  keep_staged_ = false;
  ClearStaging({});
  // Listing the folder for every new output would make a large batch take quadratic time.
  if (!old_data_.empty() || interrupted_before_ || scanned_neighbours_) RemoveStaleData(data_names);
  return absl::OkStatus();
}

// What replaces a model is as private as it was, and is on the disk before it goes. A new output replaces nothing, and
// like a copy is left to the system to flush.
absl::Status Destination::Prepare(const fs::path& staged) const {
  if (!old_mode_) return absl::OkStatus();
  chmod(staged.c_str(), *old_mode_ | S_IRUSR | S_IWUSR);  // Not every file system has modes.
  return Flush(staged, path_);
}

absl::Status Destination::CommitDirectly(std::span<const std::string> data_names) {
  absl::Status status;
  size_t moved = 0;
  while (moved < data_names.size() && status.ok()) {
    status = Rename(StagedData(data_names[moved]), folder_ / data_names[moved]);
    if (status.ok()) ++moved;
  }
  if (status.ok() && old_mode_ && moved > 0) status = Flush(folder_, path_);
  if (status.ok()) status = Rename(StagedModel(), path_);
  if (status.ok()) return status;
  for (const std::string& name : data_names.first(moved)) unlink((folder_ / name).c_str());
  return status;
}

absl::Status Destination::CommitThroughInterim(std::span<const std::string> data_names) {
  // All that takes space comes before the first commit.
  const auto second_name = [&](size_t index) { return StagedData(absl::StrCat("link-", index)); };
  for (size_t i = 0; i < data_names.size(); ++i) {
    if (link(StagedData(data_names[i]).c_str(), second_name(i).c_str()) == 0) continue;
    std::error_code error;  // exFAT and many network file systems have no hard links.
    if (!fs::copy_file(StagedData(data_names[i]), second_name(i), error)) {
      return FileError("write", path_, error.value());
    }
    ABSL_RETURN_IF_ERROR(Prepare(second_name(i)));
  }
  ABSL_RETURN_IF_ERROR(Prepare(StagedInterimModel()));
  for (const fs::path& folder : {folder_ / staging_name_ / run_name_, folder_ / staging_name_, folder_}) {
    ABSL_RETURN_IF_ERROR(Flush(folder, path_));
  }
  ABSL_RETURN_IF_ERROR(Rename(StagedInterimModel(), path_));
  keep_staged_ = true;

  absl::Status status = Flush(folder_, path_);
  for (size_t i = 0; i < data_names.size() && status.ok(); ++i) {
    status = Rename(second_name(i), folder_ / data_names[i]);
  }
  if (status.ok()) status = Flush(folder_, path_);
  if (status.ok()) status = Rename(StagedModel(), path_);
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(status.message(), ". The new model is whole, but its data is still in '",
                                      (folder_ / staging_name_).native(), "'. Run again to move it")};
}

void Destination::RemoveStaleData(std::span<const std::string> data_names) {
  const absl::flat_hash_set<std::string_view> in_use(data_names.begin(), data_names.end());
  for (const fs::path& path : ListFolder(folder_)) {
    const std::string name = path.filename().native();
    if (!name.starts_with(name_) || in_use.contains(name)) continue;
    const std::string_view rest = std::string_view(name).substr(name_.size());
    const bool named_as_ours = rest.starts_with("_data") || absl::StrContains(rest, ".onnx_data");
    if (named_as_ours && IsMarkedFor(path, name_) && !IsNeededByOthers(path)) unlink(path.c_str());
  }
}

}  // namespace ortopt
