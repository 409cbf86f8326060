#include "graph/dtype.h"

#include <array>
#include <cmath>

namespace ortopt {
namespace {

enum class Kind { kOther, kBool, kUnsigned, kSigned, kFloat };

struct Traits {
  std::string_view name;
  int bits;
  Kind kind = Kind::kOther;
  int digits = 0;  // Binary digits that a value holds exactly, without the sign.
};

constexpr std::array<Traits, 27> kTraits = {{
    {"undefined", 0},
    {"float", 32, Kind::kFloat, 24},
    {"uint8", 8, Kind::kUnsigned, 8},
    {"int8", 8, Kind::kSigned, 7},
    {"uint16", 16, Kind::kUnsigned, 16},
    {"int16", 16, Kind::kSigned, 15},
    {"int32", 32, Kind::kSigned, 31},
    {"int64", 64, Kind::kSigned, 63},
    {"string", 0},
    {"bool", 8, Kind::kBool, 1},
    {"float16", 16, Kind::kFloat, 11},
    {"double", 64, Kind::kFloat, 53},
    {"uint32", 32, Kind::kUnsigned, 32},
    {"uint64", 64, Kind::kUnsigned, 64},
    {"complex64", 64},
    {"complex128", 128},
    {"bfloat16", 16, Kind::kFloat, 8},
    {"float8e4m3fn", 8},
    {"float8e4m3fnuz", 8},
    {"float8e5m2", 8},
    {"float8e5m2fnuz", 8},
    {"uint4", 4},
    {"int4", 4},
    {"float4e2m1", 4},
    {"float8e8m0", 8},
    {"uint2", 2},
    {"int2", 2},
}};

const Traits& TraitsOf(DType dtype) {
  const auto code = static_cast<size_t>(dtype);
  return kTraits[code < kTraits.size() ? code : 0];
}

}  // namespace

std::string_view Name(DType dtype) { return TraitsOf(dtype).name; }

std::optional<DType> DTypeNamed(std::string_view name) {
  for (size_t code = 1; code < kTraits.size(); ++code) {
    if (kTraits[code].name == name) return static_cast<DType>(code);
  }
  return std::nullopt;
}

int BitWidth(DType dtype) { return TraitsOf(dtype).bits; }
bool IsFloat(DType dtype) { return TraitsOf(dtype).kind == Kind::kFloat; }
bool IsSignedInteger(DType dtype) { return TraitsOf(dtype).kind == Kind::kSigned; }
bool IsInteger(DType dtype) { return IsSignedInteger(dtype) || TraitsOf(dtype).kind == Kind::kUnsigned; }
double Epsilon(DType dtype) { return IsFloat(dtype) ? std::ldexp(1.0, 1 - TraitsOf(dtype).digits) : 0; }

bool IsLosslessCast(DType from, DType to) {
  if (from == to) return from != DType::kUnknown;
  const Traits& source = TraitsOf(from);
  const Traits& result = TraitsOf(to);
  if (source.kind == Kind::kOther || result.kind == Kind::kOther || source.digits > result.digits) return false;
  // float16 has more digits than bfloat16 but less range, so only a wider float will do.
  if (source.kind == Kind::kFloat) return result.kind == Kind::kFloat && result.bits > source.bits;
  return source.kind != Kind::kSigned || result.kind != Kind::kUnsigned;
}

}  // namespace ortopt
