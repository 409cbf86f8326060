// Converts runs of tensor elements. Arithmetic is written once for each compute type (int64_t, float, double), and
// these carry it to every element type.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "graph/dtype.h"

namespace ortopt {

// Bool, or a type for which IsInteger holds.
inline bool IsIntegral(DType dtype) { return dtype == DType::kBool || IsInteger(dtype); }
// The types that the functions below take.
inline bool IsNumeric(DType dtype) { return IsIntegral(dtype) || IsFloat(dtype); }

// The bytes in one element; 0 for strings and for types packed several to a byte.
inline int64_t ElementSize(DType dtype) { return BitWidth(dtype) / 8; }

// T is a compute type. Both convert as ONNX's Cast does: integers wrap, so int64_t carries the bits of a uint64. A
// float that an integer type cannot hold saturates, and NaN gives 0. The bytes need no alignment.
template <typename T>
void Decode(DType dtype, const std::byte* bytes, std::span<T> values);
template <typename T>
void Encode(DType dtype, std::span<const T> values, std::byte* bytes);

void ConvertElements(DType from, const std::byte* in, DType to, std::byte* out, int64_t count);

}  // namespace ortopt
