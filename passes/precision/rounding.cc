#include "passes/precision/rounding.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "graph/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "passes/precision/rounding.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ortopt::HWY_NAMESPACE {  // NOLINT(readability-identifier-naming)

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kMaxLanes = 16;
using Floats = hn::CappedTag<float, kMaxLanes>;
using Vector = hn::Vec<Floats>;

// How many steps more than it has, or fewer, a block's range is stretched over. 0 is plain rounding.
constexpr std::array kStretches = {0.0F, -0.2F, 0.2F, -0.4F, 0.4F,  -0.6F, 0.6F,  -0.8F,
                                   0.8F, -1.0F, 1.0F, -1.2F, -1.4F, -1.6F, -1.8F, -2.0F};

// 1 / x, or 0 where that would not be finite.
HWY_INLINE Vector Inverse(Floats d, Vector x) {
  return hn::IfThenElseZero(hn::Gt(hn::Abs(x), hn::Set(d, 1e-35F)), hn::Div(hn::Set(d, 1), x));
}

// The code less the zero point.
HWY_INLINE Vector Steps(Vector x, Vector factor, Vector lowest, Vector highest) {
  return hn::Clamp(hn::Round(hn::Mul(x, factor)), lowest, highest);
}

HWY_INLINE Vector RoundedTo(Floats d, DType dtype, Vector x) {
  if (dtype == DType::kFloat16) return hn::PromoteTo(d, hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), x));
  if (dtype == DType::kBfloat16) return hn::PromoteTo(d, hn::DemoteTo(hn::Rebind<hwy::bfloat16_t, Floats>(), x));
  return x;
}

// importance * (1 + x^2 / mean(x^2)). The plain squared error is least if outliers are cut off, but models lean on
// them.
HWY_INLINE void WeighErrors(const float* block, const float* importance, int rows, float* weights) {
  const Floats d;
  Vector sum = hn::Zero(d);
  for (int row = 0; row < rows; ++row) {
    const Vector x = hn::Load(d, block + row * kMaxLanes);
    sum = hn::MulAdd(x, x, sum);
  }
  const Vector factor = hn::Mul(Inverse(d, sum), hn::Set(d, static_cast<float>(rows)));
  for (int row = 0; row < rows; ++row) {
    const Vector x = hn::Load(d, block + row * kMaxLanes);
    const Vector emphasis = hn::MulAdd(hn::Mul(x, x), factor, hn::Set(d, 1));
    hn::Store(hn::Mul(emphasis, hn::Set(d, importance[row])), d, weights + row * kMaxLanes);
  }
}

// Each stretch gives the block other codes. For given codes the best scale has a closed form, and so has its error.
HWY_INLINE void ChooseGrid(const float* block, const float* weights, const BlockFormat& format, Vector& scale,
                           Vector& zero) {
  const Floats d;
  Vector least = hn::Zero(d);
  Vector most = hn::Zero(d);
  for (int row = 0; row < format.block_size; ++row) {
    least = hn::Min(least, hn::Load(d, block + row * kMaxLanes));
    most = hn::Max(most, hn::Load(d, block + row * kMaxLanes));
  }
  const Vector last_code = hn::Set(d, static_cast<float>((1 << format.bits) - 1));
  const Vector middle_code = hn::Set(d, static_cast<float>(1 << (format.bits - 1)));
  // A symmetric grid has one more code below zero than above, so its sign puts the largest magnitude there.
  const Vector span =
      format.symmetric ? hn::Neg(hn::IfThenElse(hn::Gt(most, hn::Neg(least)), most, least)) : hn::Sub(most, least);
  const Vector steps = format.symmetric ? middle_code : last_code;
  const Vector inverse_span = Inverse(d, span);

  Vector best_gain = hn::Zero(d);
  scale = hn::Div(span, steps);
  zero = middle_code;
  for (const float stretch : kStretches) {
    const Vector factor = hn::Mul(hn::Add(steps, hn::Set(d, stretch)), inverse_span);
    const Vector offset = hn::Round(hn::NegMulAdd(least, factor, hn::Set(d, -stretch / 2)));
    const Vector candidate_zero = format.symmetric ? middle_code : hn::Clamp(offset, hn::Zero(d), last_code);
    if (stretch == 0) zero = candidate_zero;
    if (!format.search) return;

    const Vector lowest = hn::Neg(candidate_zero);
    const Vector highest = hn::Sub(last_code, candidate_zero);
    Vector sum_xq = hn::Zero(d);
    Vector sum_qq = hn::Zero(d);
    for (int row = 0; row < format.block_size; ++row) {
      const Vector x = hn::Load(d, block + row * kMaxLanes);
      const Vector q = Steps(x, factor, lowest, highest);
      const Vector wq = hn::Mul(q, hn::Load(d, weights + row * kMaxLanes));
      sum_xq = hn::MulAdd(x, wq, sum_xq);
      sum_qq = hn::MulAdd(q, wq, sum_qq);
    }
    const Vector fitted = hn::Mul(sum_xq, Inverse(d, sum_qq));
    const Vector gain = hn::Mul(fitted, sum_xq);  // A constant, less the weighted squared error.
    const auto better = hn::Gt(gain, best_gain);
    best_gain = hn::IfThenElse(better, gain, best_gain);
    scale = hn::IfThenElse(better, fitted, scale);
    zero = hn::IfThenElse(better, candidate_zero, zero);
  }
}

// Packs each lane's codes into words, the first in the lowest bits.
HWY_INLINE void PackCodes(const float* block, const BlockFormat& format, Vector scale, Vector zero, int32_t* words) {
  const Floats d;
  const hn::RebindToSigned<Floats> ints;
  const Vector factor = Inverse(d, scale);
  const Vector highest = hn::Sub(hn::Set(d, static_cast<float>((1 << format.bits) - 1)), zero);
  for (int word = 0; word < format.block_bytes() / 4; ++word) {
    auto packed = hn::Zero(ints);
    for (int shift = 0; shift < 32; shift += format.bits, block += kMaxLanes) {
      const Vector code = hn::Add(Steps(hn::Load(d, block), factor, hn::Neg(zero), highest), zero);
      packed = hn::Or(packed, hn::ShiftLeftSame(hn::ConvertTo(ints, code), shift));
    }
    hn::Store(packed, ints, words + word * kMaxLanes);
  }
}

bool QuantizeBlocks(const float* values, const float* importance, int64_t columns, const BlockFormat& format,
                    const BlockResults& results) {
  const Floats d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  HWY_ALIGN float block[kMaxBlockSize * kMaxLanes];
  HWY_ALIGN float weights[kMaxBlockSize * kMaxLanes];
  HWY_ALIGN int32_t words[kMaxBlockSize / 4 * kMaxLanes];
  HWY_ALIGN float scales[kMaxLanes];
  HWY_ALIGN float zeros[kMaxLanes];
  const int block_bytes = format.block_bytes();
  for (int64_t first = 0; first < columns; first += lanes) {
    const int64_t count = std::min(lanes, columns - first);
    auto finite = hn::FirstN(d, lanes);
    for (int row = 0; row < format.block_size; ++row) {
      const Vector x = hn::LoadN(d, values + row * columns + first, count);
      finite = hn::And(finite, hn::IsFinite(x));
      hn::Store(x, d, block + row * kMaxLanes);
    }
    if (!hn::AllTrue(d, finite)) return false;

    Vector scale;
    Vector zero;
    WeighErrors(block, importance, format.block_size, weights);
    ChooseGrid(block, weights, format, scale, zero);
    scale = RoundedTo(d, format.scale_dtype, scale);
    PackCodes(block, format, scale, zero, words);
    hn::Store(scale, d, scales);
    hn::Store(zero, d, zeros);
    for (int64_t lane = 0; lane < count; ++lane) {
      const int64_t place = (first + lane) * results.blocks_per_column;
      results.scales[place] = scales[lane];
      results.zeros[place] = static_cast<uint8_t>(zeros[lane]);
      std::byte* codes = results.codes + place * block_bytes;
      for (int word = 0; word < block_bytes / 4; ++word) {
        std::memcpy(codes + word * 4, &words[word * kMaxLanes + lane], 4);
      }
    }
  }
  return true;
}

bool RaiseColumnMagnitudes(std::span<const float> values, std::span<float> largest) {
  const Floats d;
  auto finite = hn::FirstN(d, hn::Lanes(d));
  for (size_t row = 0; row < values.size(); row += largest.size()) {
    for (size_t i = 0; i < largest.size(); i += hn::Lanes(d)) {
      const size_t rest = largest.size() - i;
      const Vector x = hn::LoadN(d, values.data() + row + i, rest);
      finite = hn::And(finite, hn::IsFinite(x));
      hn::StoreN(hn::Max(hn::Abs(x), hn::LoadN(d, largest.data() + i, rest)), d, largest.data() + i, rest);
    }
  }
  return hn::AllTrue(d, finite);
}

void RoundToBytes(const std::byte* values, const std::byte* factors, int zero, std::byte* codes, size_t count) {
  const Floats d;
  const hn::RebindToUnsigned<Floats> words;
  const hn::Rebind<uint8_t, Floats> bytes;
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    const Vector product = hn::Mul(hn::LoadN(d, reinterpret_cast<const float*>(values) + i, count - i),
                                   hn::LoadN(d, reinterpret_cast<const float*>(factors) + i, count - i));
    const auto code = hn::Add(hn::BitCast(words, hn::NearestInt(product)), hn::Set(words, zero));
    hn::StoreN(hn::TruncateTo(bytes, code), bytes, reinterpret_cast<uint8_t*>(codes) + i, count - i);
  }
}

}  // namespace ortopt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortopt {

HWY_EXPORT(QuantizeBlocks);
HWY_EXPORT(RaiseColumnMagnitudes);
HWY_EXPORT(RoundToBytes);

bool QuantizeBlocks(const float* values, const float* importance, int64_t columns, const BlockFormat& format,
                    const BlockResults& results) {
  return HWY_DYNAMIC_DISPATCH(QuantizeBlocks)(values, importance, columns, format, results);
}
bool RaiseColumnMagnitudes(std::span<const float> values, std::span<float> largest) {
  return HWY_DYNAMIC_DISPATCH(RaiseColumnMagnitudes)(values, largest);
}
void RoundToBytes(const std::byte* values, const std::byte* factors, int zero, std::byte* codes, size_t count) {
  HWY_DYNAMIC_DISPATCH(RoundToBytes)(values, factors, zero, codes, count);
}

}  // namespace ortopt
#endif
