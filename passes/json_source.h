// JSON as people write it, with the line of every value, so that an error can point there.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"

namespace ortopt {

struct JsonValue {
  struct Array {};
  struct Object {};

  template <typename T>
  const T* As() const {
    return std::get_if<T>(&value);
  }
  // The member of an object; null if there is none.
  const JsonValue* Find(std::string_view member) const;
  // For a message: `the string "2"`, `a list`.
  std::string Describe() const;

  std::variant<std::monostate, bool, int64_t, double, std::string, Array, Object> value;
  std::vector<JsonValue> children;  // Elements or members, in order.
  std::string key;                  // If this is a member.
  int line = 1;
};

// Takes UTF-8, with or without a byte-order mark, and allows comments. Refuses a key that an object has twice.
// An error begins "origin:line: ".
absl::StatusOr<JsonValue> ParseJson(std::string_view text, std::string_view origin);

}  // namespace ortopt
