#pragma once

#include <cstdlib>
#include <iostream>
#include <string_view>

#include "absl/status/status.h"

namespace ortopt {

// Ends the run with a finding, unless the property holds.
inline void Require(bool holds, std::string_view property) {
  if (holds) return;
  std::cerr << "This does not hold: " << property << '\n';
  std::abort();
}

inline void Require(const absl::Status& status, std::string_view property) {
  if (!status.ok()) std::cerr << status << '\n';
  Require(status.ok(), property);
}

}  // namespace ortopt
