// Element types.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

namespace ortopt {

// The values are ONNX's type codes. A code newer than this list is carried along as it is.
enum class DType : uint8_t {
  kUnknown = 0,
  kFloat,
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kInt32,
  kInt64,
  kString,
  kBool,
  kFloat16,
  kDouble,
  kUint32,
  kUint64,
  kComplex64,
  kComplex128,
  kBfloat16,
  kFloat8E4M3Fn,
  kFloat8E4M3Fnuz,
  kFloat8E5M2,
  kFloat8E5M2Fnuz,
  kUint4,
  kInt4,
  kFloat4E2M1,
  kFloat8E8M0,
  kUint2,
  kInt2,
};

// ONNX's spelling: "float16".
std::string_view Name(DType dtype);
std::optional<DType> DTypeNamed(std::string_view name);

// 0 for strings and for types that we do not know.
int BitWidth(DType dtype);

// float16, bfloat16, float or double: the types that models compute in.
bool IsFloat(DType dtype);
// Integers of 8 to 64 bits.
bool IsInteger(DType dtype);
bool IsSignedInteger(DType dtype);

// The gap between 1 and the next value of a type for which IsFloat holds; otherwise 0.
double Epsilon(DType dtype);

// Whether `to` holds every value of `from` exactly.
bool IsLosslessCast(DType from, DType to);

class DTypeSet {
 public:
  constexpr DTypeSet() = default;
  constexpr DTypeSet(std::initializer_list<DType> dtypes) {
    for (const DType dtype : dtypes) Insert(dtype);
  }
  constexpr void Insert(DType dtype) { bits_ |= Bit(dtype); }
  constexpr bool Contains(DType dtype) const { return (bits_ & Bit(dtype)) != 0; }
  constexpr bool empty() const { return bits_ == 0; }
  friend constexpr DTypeSet operator&(DTypeSet a, DTypeSet b) { return a.bits_ &= b.bits_, a; }
  friend constexpr DTypeSet operator|(DTypeSet a, DTypeSet b) { return a.bits_ |= b.bits_, a; }
  friend constexpr bool operator==(DTypeSet, DTypeSet) = default;

 private:
  static constexpr uint64_t Bit(DType dtype) {
    return static_cast<int>(dtype) < 64 ? uint64_t{1} << static_cast<int>(dtype) : 0;
  }
  uint64_t bits_ = 0;
};

}  // namespace ortopt
