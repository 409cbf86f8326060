#include "graph/pages.h"

#include <sys/mman.h>

#include <new>

namespace ortopt {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;
constexpr size_t kCacheLineBytes = 64;

size_t AlignmentFor(size_t bytes) { return bytes >= kHugePageBytes / 2 ? kHugePageBytes : kCacheLineBytes; }

class Pages : public std::pmr::memory_resource {
  void* do_allocate(size_t bytes, size_t /*alignment*/) override {
    const size_t alignment = AlignmentFor(bytes);
    const size_t size = (bytes + alignment - 1) / alignment * alignment;
    void* block = ::operator new(size, std::align_val_t{alignment});
    if (alignment == kHugePageBytes) madvise(block, size, MADV_HUGEPAGE);  // Only advice, so a refusal is no error.
    return block;
  }
  void do_deallocate(void* block, size_t bytes, size_t /*alignment*/) override {
    ::operator delete(block, std::align_val_t{AlignmentFor(bytes)});
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace

std::pmr::memory_resource* PageResource() {
  static auto* const kPages = new Pages;
  return kPages;
}

}  // namespace ortopt
