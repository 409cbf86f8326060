#pragma once

#include <optional>
#include <string_view>

#include "graph/op.h"

namespace ortopt {

// The signature of one of ONNX Runtime's own operators, by its qualified name. FindSignature keeps the results.
std::optional<Signature> ParseContribSignature(std::string_view name);

}  // namespace ortopt
