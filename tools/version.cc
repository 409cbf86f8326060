#include "tools/version.h"

namespace ortopt {

std::string_view Version() { return ORTOPT_VERSION; }

}  // namespace ortopt
