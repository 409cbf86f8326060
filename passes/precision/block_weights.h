// A matrix quantized in blocks, as lazy tensors in the layout of MatMulNBits.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "graph/tensor.h"
#include "passes/precision/rounding.h"

namespace ortopt {

// For a [K, N] matrix with G blocks in each column.
struct BlockTensors {
  TensorPtr codes;   // uint8 [N, G, block_bytes]
  TensorPtr scales;  // [N, G]
  TensorPtr zeros;   // uint8 [N, G * bits / 8, rounded up]; null if symmetric.
};

// One search gives all three tensors, so what has not been asked for yet is kept until it is. The weights of a model
// share one of these, which bounds the bytes kept. Beyond that bound, the search is repeated.
using KeptBytes = std::shared_ptr<std::atomic<int64_t>>;

// `matrix` has a float type and is not empty. Reading fails, with `name`, if it has a value that is not finite.
// `importance` weighs the error in each row; if it is empty, all count the same.
BlockTensors QuantizeInBlocks(TensorPtr matrix, std::vector<float> importance, BlockFormat format, std::string name,
                              KeptBytes kept_bytes);

}  // namespace ortopt
