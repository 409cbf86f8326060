#include "tools/cli/heap.h"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cstdint>
#include <cstdlib>

namespace ortopt::cli {
namespace {

constexpr int kHugePageBytes = 2 << 20;
constexpr int kHeapBytes = 128 << 20;  // Only addresses, until they are used. Enough for 100,000 nodes.
constexpr int kMaxBlockBytes = 32 << 20;
constexpr int kDefaultPadBytes = 128 << 10;
constexpr int kFillerBytes = 2 * kDefaultPadBytes;

}  // namespace

// All of this is only advice, so a refusal is no error.
void PutHeapInHugePages() {
  rlimit addresses{};
  if (getrlimit(RLIMIT_AS, &addresses) != 0 || addresses.rlim_cur != RLIM_INFINITY) return;  // Threads need them more.
  mallopt(M_MMAP_THRESHOLD, kMaxBlockBytes);
  mallopt(M_TRIM_THRESHOLD, 2 * kHeapBytes);
  mallopt(M_TOP_PAD, kHeapBytes);
  static void* filler = std::malloc(kFillerBytes);  // The heap grows to hold it.
  mallopt(M_TOP_PAD, kDefaultPadBytes);
  if (!filler) return;
  // It goes on to take up the rest of the huge page where it ends, since malloc has touched that one already.
  const size_t size =
      kFillerBytes + kHugePageBytes - (reinterpret_cast<uintptr_t>(filler) + kFillerBytes) % kHugePageBytes;
  madvise(static_cast<char*>(filler) + size, kHeapBytes - kHugePageBytes, MADV_HUGEPAGE);
  filler = std::realloc(filler, size);
}

}  // namespace ortopt::cli
