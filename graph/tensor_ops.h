// Lazy tensors: each computes the bytes that are asked for from its operands, and holds none. They compose, so a
// rewrite of the weights costs nothing until the model is written. A small result is computed at once instead.
//
// Arguments must be consistent (axes in range, shapes that fit). Null means that the element type is not supported,
// or that a large tensor has been through too many steps already, and a null operand gives null.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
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

// 0, 1, ... as int64, of rank 1.
TensorPtr Counting(int64_t count);

// Computes `count` elements from as many of each operand. It may run on several threads at once.
using ElementKernel = std::function<void(std::span<const std::byte* const> in, std::byte* out, int64_t count)>;
// Any elementwise function, with broadcasting. Null if the operands' shapes do not fit.
TensorPtr Mapped(DType dtype, std::vector<TensorPtr> operands, ElementKernel kernel);

// The shape to which both broadcast, if there is one.
std::optional<Ints> BroadcastDims(const Ints& a, const Ints& b);

}  // namespace ortopt
