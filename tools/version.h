#pragma once

#include <string_view>

namespace ortopt {

// "0.1.0"
std::string_view Version();

}  // namespace ortopt
