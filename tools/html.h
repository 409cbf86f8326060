#pragma once

#include <string>

#include "tools/report.h"

namespace ortopt {

// One page, with no script and no link to anything else.
std::string ToHtml(const Report& report);

}  // namespace ortopt
