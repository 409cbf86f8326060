// Puts a model and its data files in place so that, whenever the process stops, the path holds a whole model.
//
// Everything is first written to a hidden staging folder beside the output. The data files are then renamed into
// place, and the model last. That will not do if the old model uses one of those names. Then an interim model is
// committed first, which finds the same data in the staging folder; the data is linked to its final names; and the
// final model replaces the interim one. The next run clears whatever a killed one left.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "io/io.h"
#include "io/source_file.h"

namespace ortopt {

class Destination {
 public:
  explicit Destination(const std::filesystem::path& path);
  Destination(const Destination&) = delete;
  // Removes all that was staged and that the output does not use.
  ~Destination();

  // Creates the folders and locks the output against other writers.
  absl::Status Open(std::span<const ModelFile> sources);

  // "model.onnx_data" with each suffix, unless a file of such a name is someone else's.
  std::vector<std::string> NameDataFiles(std::span<const std::string> suffixes);
  bool NeedsInterimModel(std::span<const std::string> data_names) const;

  // Where to write each file.
  std::filesystem::path StagedModel() const { return StagedData("model"); }
  std::filesystem::path StagedInterimModel() const { return StagedData("interim"); }
  std::filesystem::path StagedData(const std::string& name) const { return folder_ / InterimLocation(name); }
  // What the interim model calls a data file.
  std::string InterimLocation(const std::string& name) const;

  // Readies the written files, which can take long. Until Commit, the output is untouched.
  absl::Status Seal(std::span<const std::string> data_names) const;
  absl::Status Commit(std::span<const std::string> data_names);

 private:
  using FileId = std::pair<uint64_t, uint64_t>;  // Device and inode.
  using FileIds = std::set<FileId>;

  static std::optional<FileId> IdOfEntry(const std::filesystem::path& path);
  static bool Contains(const FileIds& ids, const std::filesystem::path& path);
  static void AddFile(const std::filesystem::path& path, FileIds& ids);
  bool AddDataOf(const std::filesystem::path& model, FileIds& ids) const;

  absl::Status CheckOutput(std::span<const ModelFile> sources);
  absl::Status CreateFolders();
  absl::Status Lock();
  bool IsNeededByOthers(const std::filesystem::path& path);
  bool MayReplace(const std::filesystem::path& path);
  void ClearStaging(const FileIds& keep);

  absl::Status Prepare(const std::filesystem::path& staged) const;
  absl::Status CommitDirectly(std::span<const std::string> data_names);
  absl::Status CommitThroughInterim(std::span<const std::string> data_names);
  void RemoveStaleData(std::span<const std::string> data_names);

  std::filesystem::path path_;
  std::filesystem::path folder_;
  std::string name_;
  std::string staging_name_;
  std::string run_name_;  // This run's folder in the staging folder.
  std::vector<std::filesystem::path> created_folders_;
  Descriptor lock_;
  std::optional<mode_t> old_mode_;  // Set if there is an old model.
  FileIds old_data_;
  FileIds left_by_killed_run_;  // What a staged model names, since not every file system keeps our mark.
  FileIds needed_by_others_;
  bool interrupted_before_ = false;  // The staging folder was there already.
  bool scanned_neighbours_ = false;
  bool keep_staged_ = false;  // The output is the interim model.
};

}  // namespace ortopt
