// The machinery behind tensor_ops.h. A lazy tensor serves a region, a strided box of its elements, by asking its
// operands for regions. Slices, transposes and broadcasts only rewrite the request, so however they are stacked, the
// stored bytes are read in the order in which they lie, and moved once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "graph/tensor.h"

namespace ortopt {

// Elements to read, and where to put them. Only for types of whole bytes.
struct Region {
  struct Axis {
    int64_t start = 0;
    int64_t count = 1;
    int64_t step = 1;        // May be negative, or 0 to repeat one element.
    int64_t out_stride = 0;  // In bytes.
  };

  int64_t num_elements() const;
  // The same elements, bound for `buffer` in row-major order.
  Region PackedInto(std::byte* buffer, int64_t element_size) const;
  // `count` of the positions along `axis`, from the `first`.
  Region Part(int axis, int64_t first, int64_t count) const;

  absl::InlinedVector<Axis, 4> axes;
  std::byte* out = nullptr;
};

// For any tensor, lazy or stored.
absl::Status ReadRegion(const Tensor& tensor, const Region& region);
// Copies a region's elements from `packed`, where they are in row-major order, to their places.
void Unpack(const std::byte* packed, int64_t element_size, const Region& region);

class LazyTensor : public Tensor {
 public:
  // `cost` is the number of lazy tensors that an element passes through. `stored_axis` is the one along which the
  // stored bytes are neighbours.
  LazyTensor(DType dtype, Ints dims, int cost, int stored_axis)
      : Tensor(dtype, std::move(dims)), cost_(cost), stored_axis_(stored_axis) {}

  int cost() const { return cost_; }
  int stored_axis() const { return stored_axis_; }

  // Each of these two is written in terms of the other, so a subclass overrides at least one.
  absl::Status Read(int64_t offset, std::span<std::byte> out) const override;
  virtual absl::Status Fill(const Region& region) const;

 private:
  int cost_;
  int stored_axis_;
};

// For any tensor.
int CostOf(const Tensor& tensor);
int StoredAxisOf(const Tensor& tensor);

// Whether the tensor is large, and stored in another order than its own.
bool IsTiled(const Tensor& tensor);
// Compares such a tensor with one of the same type and shape, a tile at a time.
bool HaveSameTiles(const Tensor& tiled, const Tensor& other);

// For writers. A tensor's bytes come in pieces of a few megabytes, which may be produced in any order and on any
// thread. A piece of a transposed tensor is a tile, and reaches `write` as many runs; asking for such a tensor range by
// range would pass over all of its source for each range.
int64_t CountPieces(const Tensor& tensor);
absl::Status ProducePiece(const Tensor& tensor, int64_t index,
                          absl::FunctionRef<absl::Status(int64_t offset, std::span<const std::byte> bytes)> write);

}  // namespace ortopt
