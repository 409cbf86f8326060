// The external data files of a model that is being read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "io/io.h"
#include "io/source_file.h"

namespace ortopt {

// The folder that a model's locations are relative to.
std::filesystem::path FolderOf(const std::filesystem::path& model_path);
// The path that a location stands for, whichever system wrote it.
std::filesystem::path ResolveLocation(const std::filesystem::path& folder, std::string_view location);

// These two take paths whose links are resolved. Nothing is within an empty path.
bool IsWithin(const std::filesystem::path& path, const std::filesystem::path& folder);
// Whether `folder` is in a snapshot of a Hugging Face cache, and `path` among the blobs that its links lead to.
bool IsCacheBlobFor(const std::filesystem::path& path, const std::filesystem::path& folder);

// Problems are collected, so that one error can list them all.
class DataFiles {
 public:
  explicit DataFiles(const std::filesystem::path& model_path);

  // The file at `location`, of which the model needs the first `end` bytes. If it has a problem, reading fails.
  TensorPtr Find(std::string_view location, int64_t end);

  // A line for each file that is missing, short or out of bounds.
  std::vector<std::string> Problems() const;
  // The locations that only Windows understands.
  std::vector<std::string> WindowsLocations() const;

  std::vector<ModelFile> List() const;
  // The layout that these files are in.
  Storage Layout() const;

 private:
  struct Entry {
    std::string location;
    std::filesystem::path path;
    std::shared_ptr<const SourceFile> file;  // Null if it has a problem.
    std::string problem;
    int64_t needed_bytes = 0;
  };

  void Open(Entry& entry) const;
  static std::string FindProblem(const Entry& entry);

  std::filesystem::path folder_;
  // With links resolved. The two differ if the model is a link.
  std::filesystem::path real_folder_;
  std::filesystem::path folder_of_real_model_;
  std::vector<Entry> entries_;
  absl::flat_hash_map<std::string, size_t> by_location_;
};

}  // namespace ortopt
