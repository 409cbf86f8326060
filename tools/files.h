// The small files beside models: reports, dumps and scratch space.
#pragma once

#include <filesystem>
#include <string_view>

#include "absl/status/statusor.h"

namespace ortopt {

// Whether WriteTextFile is likely to succeed, to ask before long work. Creates nothing.
absl::Status CheckWritable(const std::filesystem::path& path);

// Creates folders as needed. The file is replaced whole or not at all. It is never executable, and has no
// permission beyond `permissions` and what the umask allows.
absl::Status WriteTextFile(const std::filesystem::path& path, std::string_view text,
                           std::filesystem::perms permissions = std::filesystem::perms::all);

// A new, private folder under TMPDIR, for the caller to remove.
absl::StatusOr<std::filesystem::path> MakeScratchFolder();

}  // namespace ortopt
