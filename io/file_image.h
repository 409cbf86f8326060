// What an output file will hold, described without reading any of it.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/tensor.h"

namespace ortopt {

struct FileImage {
  // `size` bytes of `tensor`, from `from` on, go to `offset` in the file.
  struct Piece {
    int64_t offset = 0;
    TensorPtr tensor;
    int64_t from = 0;
    int64_t size = 0;
  };

  // The gap that `offset` may leave holds zeros.
  void Put(int64_t offset, const TensorPtr& tensor, int64_t from, int64_t count) {
    if (count > 0) pieces.push_back({offset, tensor, from, count});
    size = offset + count;
  }

  std::vector<Piece> pieces;  // In order.
  int64_t size = 0;
};

}  // namespace ortopt
