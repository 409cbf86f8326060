// Lazy tensors: each computes the bytes that are asked for from its operands, and holds none. They compose, so a
// rewrite of the weights costs nothing until the model is written. A small result is computed at once instead.
//
// Arguments must be consistent (axes in range, shapes that fit). Null means that the element type is not supported,
// and a null operand gives null.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/tensor.h"

namespace ortopt {

TensorPtr Reshaped(const TensorPtr& tensor, Ints dims);
TensorPtr Transposed(const TensorPtr& tensor, const Ints& perm);
// `count` positions along `axis`, from `start` in steps of `step`, which may be negative.
TensorPtr Sliced(const TensorPtr& tensor, int axis, int64_t start, int64_t count, int64_t step = 1);
// Broadcast to `dims`.
TensorPtr Expanded(const TensorPtr& tensor, Ints dims);
TensorPtr Concatenated(const std::vector<TensorPtr>& parts, int axis);
// As ONNX's Cast.
TensorPtr Converted(const TensorPtr& tensor, DType dtype);

// Elementwise, on operands of one type, with broadcasting.
TensorPtr Added(const TensorPtr& a, const TensorPtr& b);
TensorPtr Multiplied(const TensorPtr& a, const TensorPtr& b);

}  // namespace ortopt
