// One algebra for the operators that only move elements: Reshape, Transpose, Expand, Slice and their relatives.
//
// A layout says where each element of a view lies in its source, as numpy's strides do, with two differences: sizes
// and strides are symbolic, and an axis may have several factors, so that a Reshape after a Transpose is still a view.
// Chains that move elements alike have equal layouts, however they were spelled.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "graph/graph.h"

namespace ortopt {

struct Factor {
  Dim size;
  Dim stride;  // In elements of the source, in row-major order. 0 repeats.

  bool repeats() const { return stride == 0; }
  friend bool operator==(const Factor&, const Factor&) = default;
  template <typename H>
  friend H AbslHashValue(H hash, const Factor& factor) {
    return H::combine(std::move(hash), factor.size, factor.stride);
  }
};

// Outermost first, with no factor of size 1, and no two neighbours that could be one.
using Factors = absl::InlinedVector<Factor, 2>;

struct Layout {
  std::vector<Factors> axes;
  Dim offset;  // Of the first element.

  // A tensor as a view of itself.
  static Layout Of(std::span<const Dim> shape);

  int rank() const { return static_cast<int>(axes.size()); }
  Dim size(int axis) const;
  Shape shape() const;
  // The factors of all axes, as if the view were reshaped to rank 1.
  Factors Flattened() const;
  // Whether the elements are in the source's order, with no gap or repeat.
  bool IsContiguous() const;
  // The indices into `factors`, without those that repeat, from the largest stride to the smallest. Nothing unless
  // they reach each element of a run of the source exactly once.
  static std::optional<std::vector<int>> SourceOrder(std::span<const Factor> factors);

  // Each gives nothing if the result is not proved to be a view.
  std::optional<Layout> Reshaped(std::span<const Dim> new_shape) const;
  Layout Transposed(std::span<const int64_t> perm) const;
  std::optional<Layout> Expanded(std::span<const Dim> new_shape) const;
  // `start` is counted from the front, and is in range unless `count` is 0.
  std::optional<Layout> Sliced(int axis, Dim start, Dim count, int64_t step = 1) const;
  // The layout of `value`, whose producer's first input has this layout.
  std::optional<Layout> Through(const Value& value) const;

  friend bool operator==(const Layout&, const Layout&) = default;
  template <typename H>
  friend H AbslHashValue(H hash, const Layout& layout) {
    return H::combine(std::move(hash), layout.axes, layout.offset);
  }
};

// The kinds of node that a layout can follow.
enum class Movement {
  kNone,
  kReshape,    // Reshape, Flatten, Squeeze, Unsqueeze, Identity, and a Cast or Concat that changes nothing.
  kTranspose,  // Transpose.
  kRepeat,     // Expand and Tile.
  kSelect,     // Slice, Split, and Gather of evenly spaced constant indices.
};

Movement MovementOf(const Node& node);
// The input whose elements the node passes on: the first, unless that is the constant factor of a product.
Value* MovedInput(const Node& node);

struct SlicedAxis {
  int axis;
  Dim start;  // From the front, unless the result is empty.
  int64_t step;
};
std::optional<std::vector<SlicedAxis>> SlicedAxes(const Node& slice);

struct View {
  Value* source = nullptr;
  Layout layout;
};

// `value`, whose rank must be known, as a view of the furthest value that can be reached through the moved inputs of
// nodes that `follow` accepts. An accepted node whose movement is kNone must leave every element in its place, as a
// multiplication by a scalar does. The walk stays in the value's graph.
View TraceView(Value& value, absl::FunctionRef<bool(const Node&)> follow);

}  // namespace ortopt
