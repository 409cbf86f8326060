// Memory for arenas. Faulting a large graph in, 4 KiB at a time, takes a fifth of a run; huge pages avoid that.
#pragma once

#include <memory_resource>

namespace ortopt {

// The upstream of an arena. A block of a MiB or more asks the kernel for huge pages.
std::pmr::memory_resource* PageResource();

}  // namespace ortopt
