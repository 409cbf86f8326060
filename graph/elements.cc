#include "graph/elements.h"

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "graph/simd.h"

namespace ortopt {
namespace {

template <typename T>
constexpr bool kIsNarrowFloat = std::is_same_v<T, Eigen::half> || std::is_same_v<T, Eigen::bfloat16>;

template <typename To, typename From>
To CastElement(From value) {
  if constexpr (kIsNarrowFloat<From>) {
    return CastElement<To>(static_cast<float>(value));
  } else if constexpr (kIsNarrowFloat<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return value >= static_cast<From>(Limits::max()) ? Limits::max() : static_cast<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

template <typename From, typename To>
void CastRun(const std::byte* in, std::byte* out, size_t count) {
  if constexpr (std::is_same_v<From, To>) {
    std::copy_n(in, count * sizeof(From), out);
  } else if constexpr (std::is_same_v<From, Eigen::half> && std::is_same_v<To, float>) {
    HalvesToFloats(in, out, count);
  } else if constexpr (std::is_same_v<From, Eigen::bfloat16> && std::is_same_v<To, float>) {
    Bfloat16sToFloats(in, out, count);
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Eigen::half>) {
    FloatsToHalves(in, out, count);
  } else {
    for (size_t i = 0; i < count; ++i) {
      // A file may hold any byte where a bool belongs.
      std::conditional_t<std::is_same_v<From, bool>, uint8_t, From> stored;
      std::memcpy(static_cast<void*>(&stored), in + i * sizeof(From), sizeof(From));
      const To result = CastElement<To>(static_cast<From>(stored));
      std::memcpy(out + i * sizeof(To), &result, sizeof(To));
    }
  }
}

// Calls `visit` with a value of the C++ type that stores `dtype`.
template <typename Visitor>
void VisitStorage(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kFloat: return visit(float{});
    case DType::kDouble: return visit(double{});
    case DType::kFloat16: return visit(Eigen::half{});
    case DType::kBfloat16: return visit(Eigen::bfloat16{});
    case DType::kBool: return visit(bool{});
    case DType::kInt8: return visit(int8_t{});
    case DType::kInt16: return visit(int16_t{});
    case DType::kInt32: return visit(int32_t{});
    case DType::kInt64: return visit(int64_t{});
    case DType::kUint8: return visit(uint8_t{});
    case DType::kUint16: return visit(uint16_t{});
    case DType::kUint32: return visit(uint32_t{});
    case DType::kUint64: return visit(uint64_t{});
    default: return;
  }
}

template <typename T>
void ConvertThrough(DType from, const std::byte* in, DType to, std::byte* out, int64_t count) {
  std::array<T, 2048> buffer;
  for (int64_t done = 0; done < count; done += std::ssize(buffer)) {
    const std::span<T> run(buffer.data(), std::min(std::ssize(buffer), count - done));
    Decode(from, in + done * ElementSize(from), run);
    Encode<T>(to, run, out + done * ElementSize(to));
  }
}

}  // namespace

template <typename T>
void Decode(DType dtype, const std::byte* bytes, std::span<T> values) {
  VisitStorage(dtype, [&]<typename Stored>(Stored) {
    CastRun<Stored, T>(bytes, std::as_writable_bytes(values).data(), values.size());
  });
}

template <typename T>
void Encode(DType dtype, std::span<const T> values, std::byte* bytes) {
  VisitStorage(
      dtype, [&]<typename Stored>(Stored) { CastRun<T, Stored>(std::as_bytes(values).data(), bytes, values.size()); });
}

template void Decode(DType, const std::byte*, std::span<int64_t>);
template void Decode(DType, const std::byte*, std::span<float>);
template void Decode(DType, const std::byte*, std::span<double>);
template void Encode(DType, std::span<const int64_t>, std::byte*);
template void Encode(DType, std::span<const float>, std::byte*);
template void Encode(DType, std::span<const double>, std::byte*);

void ConvertElements(DType from, const std::byte* in, DType to, std::byte* out, int64_t count) {
  if (from == DType::kDouble || (from == DType::kUint64 && IsFloat(to))) {
    ConvertThrough<double>(from, in, to, out, count);
  } else if (IsFloat(from)) {
    ConvertThrough<float>(from, in, to, out, count);
  } else {
    ConvertThrough<int64_t>(from, in, to, out, count);
  }
}

}  // namespace ortopt
