// Precompiled, and included before every file of a sanitized build.
#pragma once

// abseil and protobuf change their layouts and poison memory when they see a sanitizer. Their libraries were built
// without one, so their headers must not see it either.
#include "absl/base/config.h"
#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_LEAK_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER
// Checks indices within a container's own storage, where AddressSanitizer sees nothing wrong.
#undef ABSL_OPTION_HARDENED
#define ABSL_OPTION_HARDENED 1

#include <algorithm>
#include <cmath>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory_resource>
#include <numeric>
#include <ranges>
#include <set>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
