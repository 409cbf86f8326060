// The loops that every weight passes through, in the widest vectors that this processor has. Bytes need no alignment.
#pragma once

#include <cstddef>

namespace ortopt {

inline constexpr float kLargestHalf = 65504;

void HalvesToFloats(const std::byte* in, std::byte* out, size_t count);
void Bfloat16sToFloats(const std::byte* in, std::byte* out, size_t count);
// Rounds to even.
void FloatsToHalves(const std::byte* in, std::byte* out, size_t count);

struct Magnitude {
  float largest = 0;  // Of the finite elements.
  bool all_finite = true;
};

Magnitude MagnitudeOfFloats(const std::byte* in, size_t count);

}  // namespace ortopt
