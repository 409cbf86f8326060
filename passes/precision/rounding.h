// The quantizers' inner loops, in the widest vectors that this processor has. Each lane works on a column of its own,
// so the results do not depend on the width.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "graph/dtype.h"

namespace ortopt {

inline constexpr int kMaxBlockSize = 256;

// A weight is (code - zero) * scale, with one scale and one zero point for each block.
struct BlockFormat {
  int bits = 4;           // 4 or 8.
  int block_size = 32;    // A power of two, from 16 to kMaxBlockSize.
  bool symmetric = true;  // The zero point is then the middle code.
  bool search = true;     // Otherwise the scale just spans the block.
  DType scale_dtype = DType::kFloat;

  int block_bytes() const { return block_size * bits / 8; }
};

// Where the results for column 0 go. Those of each further column lie `blocks_per_column` blocks on.
struct BlockResults {
  std::byte* codes;
  float* scales;
  uint8_t* zeros;
  int64_t blocks_per_column;
};

// Quantizes one block of each column. `values` has block_size rows of `columns`, and `importance` a weight for the
// error in each row. False if a value is not finite.
bool QuantizeBlocks(const float* values, const float* importance, int64_t columns, const BlockFormat& format,
                    const BlockResults& results);

// Raises each of `largest` to the largest magnitude in its column. False if a value is not finite.
bool RaiseColumnMagnitudes(std::span<const float> values, std::span<float> largest);

// codes = round(values * factors) + zero, as bytes. Both inputs are floats, and the results must fit.
void RoundToBytes(const std::byte* values, const std::byte* factors, int zero, std::byte* codes, size_t count);

}  // namespace ortopt
