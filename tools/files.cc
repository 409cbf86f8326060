#include "tools/files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;

absl::Status CannotWrite(const fs::path& path, int error) {
  return absl::ErrnoToStatus(error, absl::StrCat(path.string(), ": cannot be written"));
}

}  // namespace

absl::Status CheckWritable(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return CannotWrite(path, EISDIR);
  fs::path folder = fs::absolute(path, ignored).parent_path();
  while (folder.has_relative_path() && !fs::exists(folder, ignored)) folder = folder.parent_path();
  return access((folder / ".").c_str(), W_OK) == 0 ? absl::OkStatus() : CannotWrite(path, errno);
}

absl::Status WriteTextFile(const fs::path& path, std::string_view text, fs::perms permissions) {
  std::error_code ignored;  // Opening the file reports a folder that is missing.
  fs::create_directories(path.parent_path(), ignored);
  const std::string temporary = absl::StrCat(path.string(), ".", gettid(), ".tmp");
  fs::remove(temporary, ignored);  // A killed process may have had this number.
  const mode_t mode = static_cast<mode_t>(permissions) & 0666;
  const int descriptor = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  std::FILE* file = descriptor < 0 ? nullptr : fdopen(descriptor, "w");
  if (!file) return CannotWrite(path, errno);
  const bool written = std::fwrite(text.data(), 1, text.size(), file) == text.size();
  if (std::fclose(file) == 0 && written && std::rename(temporary.c_str(), path.c_str()) == 0) return absl::OkStatus();
  const int error = errno;
  fs::remove(temporary, ignored);
  return CannotWrite(path, error);
}

absl::StatusOr<fs::path> MakeScratchFolder() {
  std::error_code error;
  std::string name = fs::temp_directory_path(error) / "ortopt-XXXXXX";
  if (!error && mkdtemp(name.data())) return name;
  return absl::ErrnoToStatus(error ? error.value() : errno, "cannot make a temporary folder; set TMPDIR");
}

}  // namespace ortopt
