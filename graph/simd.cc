#include "graph/simd.h"

#include "graph/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "graph/simd.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ortopt::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;

template <typename D>
HWY_INLINE hn::Vec<D> LoadBytes(D d, const std::byte* in, size_t count) {
  const hn::Repartition<uint8_t, D> bytes;
  const auto* from = reinterpret_cast<const uint8_t*>(in);
  return hn::BitCast(
      d, count >= hn::Lanes(d) ? hn::LoadU(bytes, from) : hn::LoadN(bytes, from, count * sizeof(hn::TFromD<D>)));
}

template <typename From, typename To>
HWY_INLINE void Convert(const std::byte* in, std::byte* out, size_t count) {
  const hn::Rebind<From, Floats> from;
  const hn::Rebind<To, Floats> to;
  const hn::Repartition<uint8_t, decltype(to)> bytes;
  for (size_t i = 0; i < count; i += hn::Lanes(from)) {
    const auto values = LoadBytes(from, in + i * sizeof(From), count - i);
    hn::Vec<decltype(bytes)> result;
    if constexpr (sizeof(From) < sizeof(To)) {
      auto wide = hn::PromoteTo(to, values);
      if constexpr (hwy::IsSame<From, hwy::float16_t>()) {
        // Where Highway emulates float16, it reads infinity and NaN as large numbers.
        wide = hn::Or(wide, hn::IfThenElseZero(hn::Gt(hn::Abs(wide), hn::Set(to, kLargestHalf)), hn::Inf(to)));
      }
      result = hn::BitCast(bytes, wide);
    } else {
      result = hn::BitCast(bytes, hn::DemoteTo(to, values));
    }
    auto* place = reinterpret_cast<uint8_t*>(out + i * sizeof(To));
    if (count - i >= hn::Lanes(from)) {
      hn::StoreU(result, bytes, place);
    } else {
      hn::StoreN(result, bytes, place, (count - i) * sizeof(To));
    }
  }
}

void HalvesToFloats(const std::byte* in, std::byte* out, size_t count) {
  Convert<hwy::float16_t, float>(in, out, count);
}
void Bfloat16sToFloats(const std::byte* in, std::byte* out, size_t count) {
  Convert<hwy::bfloat16_t, float>(in, out, count);
}
void FloatsToHalves(const std::byte* in, std::byte* out, size_t count) {
  Convert<float, hwy::float16_t>(in, out, count);
}

Magnitude MagnitudeOfFloats(const std::byte* in, size_t count) {
  const Floats d;
  auto largest = hn::Zero(d);
  auto all_finite = hn::FirstN(d, hn::Lanes(d));
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const auto values = LoadBytes(d, in + i * sizeof(float), count - i);
    const auto finite = hn::IsFinite(values);
    largest = hn::Max(largest, hn::IfThenElseZero(finite, hn::Abs(values)));
    all_finite = hn::And(all_finite, finite);
  }
  return {hn::ReduceMax(d, largest), hn::AllTrue(d, all_finite)};
}

}  // namespace ortopt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortopt {

HWY_EXPORT(HalvesToFloats);
HWY_EXPORT(Bfloat16sToFloats);
HWY_EXPORT(FloatsToHalves);
HWY_EXPORT(MagnitudeOfFloats);

void HalvesToFloats(const std::byte* in, std::byte* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(HalvesToFloats)(in, out, count);
}
void Bfloat16sToFloats(const std::byte* in, std::byte* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(Bfloat16sToFloats)(in, out, count);
}
void FloatsToHalves(const std::byte* in, std::byte* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(FloatsToHalves)(in, out, count);
}
Magnitude MagnitudeOfFloats(const std::byte* in, size_t count) {
  return HWY_DYNAMIC_DISPATCH(MagnitudeOfFloats)(in, count);
}

}  // namespace ortopt
#endif
