#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace ortopt {

struct Progress {
  std::string_view stage;  // A pass, "writing" or "verifying".
  int64_t done_bytes = 0;
  int64_t total_bytes = 0;      // 0 where the work is not measured in bytes.
  bool needs_clean_up = false;  // Whether ending the process now could leave temporary files.
};

// Called now and then, from one thread at a time. Returning false cancels the work, which then cleans up.
using ProgressCallback = std::function<bool(const Progress&)>;

}  // namespace ortopt
