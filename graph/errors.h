// Statuses with formatted messages.
#pragma once

#include <string_view>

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

// Puts `context` and a colon before the message.
inline absl::Status InContext(std::string_view context, const absl::Status& status) {
  return {status.code(), absl::StrFormat("%s: %s", context, status.message())};
}

}  // namespace ortopt
