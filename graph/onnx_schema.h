// The one way to libonnx's schemas.
#pragma once

#include <cstdint>
#include <string_view>

namespace onnx {
class OpSchema;
}  // namespace onnx

namespace ortopt {

// The schema in force at `version`, which may be deprecated; null if there is none. The result lives as long as the
// program. Thread-safe.
const onnx::OpSchema* FindOnnxSchema(std::string_view domain, std::string_view type, int64_t version);

}  // namespace ortopt
