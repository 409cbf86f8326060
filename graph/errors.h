// Statuses with formatted messages.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace ortopt {

// What the user asked for cannot be done.
template <typename... Args>
absl::Status Refusal(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// Something in the graph stands in the way of a rewrite.
template <typename... Args>
absl::Status Objection(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::FailedPreconditionError(absl::StrFormat(format, args...));
}

}  // namespace ortopt
