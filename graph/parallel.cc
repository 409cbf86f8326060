#include "graph/parallel.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

namespace ortopt {

absl::Status ParallelFor(int64_t count, absl::FunctionRef<absl::Status(int64_t)> run) {
  constexpr int64_t kMaxThreads = 8;
  static const int64_t kCores = std::thread::hardware_concurrency();
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  int64_t failed_job = count;
  absl::Status failure;
  const auto work = [&] {
    for (int64_t job = next++; job < count; job = next++) {
      const absl::Status status = run(job);
      if (status.ok()) continue;
      next = count;
      const std::lock_guard lock(mutex);
      if (job < failed_job) failed_job = job, failure = status;
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (int64_t i = 1; i < std::min({count, kCores, kMaxThreads}); ++i) helpers.emplace_back(work);
    work();
  }
  return failure;
}

}  // namespace ortopt
