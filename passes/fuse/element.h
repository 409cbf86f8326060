// Evaluates one element of a tensor at a symbolic index. Masks are built from ranges, comparisons and a padding input,
// so this tells what a mask holds for whole regions of queries and keys at once.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/graph.h"

namespace ortopt {

// An integer or bool, a float, or neither if the value is not known.
struct Element {
  std::optional<Dim> integer;
  std::optional<double> number;
  bool finite = false;      // Said of an unknown element, so that 0 times it is 0.
  bool is_padding = false;  // An element of a padding input that is not bool, as it was given.
};

// A constant matrix that holds one value along each diagonal, as a triangular mask does.
struct Diagonals {
  struct Run {
    int64_t first;  // Column minus row. A run lasts until the next one.
    double value;
  };
  std::vector<Run> runs;  // Empty if the matrix is not like that.
};

// Reading a large constant takes time, and every layer asks about the same one.
struct DiagonalsCache {
  explicit DiagonalsCache(const Model&) {}
  absl::flat_hash_map<TensorPtr, Diagonals> by_tensor;
};

class ElementEvaluator {
 public:
  // A matrix that is read at [batch, key], and that is bool or has no producer, is taken for the padding mask.
  ElementEvaluator(Dim batch_size, Dim batch, Dim key, DiagonalsCache& diagonals)
      : batch_size_(batch_size), batch_(batch), key_(key), diagonals_(diagonals) {}

  // What the padding mask is taken to hold from here on.
  void SetPadding(bool attends) { attends_ = attends; }
  // The element of `value` that lands at `index` when it is broadcast to `shape`.
  Element Broadcast(Value& value, const Shape& shape, const Shape& index);

  Value* padding() const { return padding_; }
  // False once a result has rested on the padding being 0 or 1, or on a size that might be broadcast not being 1.
  bool exact() const { return exact_; }
  // The differences whose sign could not be told.
  const std::vector<Dim>& undecided() const { return undecided_; }

 private:
  Element At(Value& value, const Shape& index);
  Element Compute(const Node& node, const Shape& index);
  Element OfConstant(const TensorPtr& tensor, const Shape& index);
  Element OfElementwise(const Node& node, const Shape& index);
  Element OfReshape(Value& value, const Shape& index);
  Element OfGather(const Node& node, const Shape& index);
  Element OfGatherNd(const Node& node, const Shape& index);
  Element OfConcat(const Node& node, Shape index);
  Element OfTrilu(const Node& node, const Shape& index);
  Element Compare(const Node& node, const Element& a, const Element& b);
  std::optional<bool> IsAtLeast(Dim a, Dim b);

  Dim batch_size_;
  Dim batch_;
  Dim key_;
  DiagonalsCache& diagonals_;
  bool attends_ = true;
  Value* padding_ = nullptr;
  bool exact_ = true;
  std::vector<Dim> undecided_;
  int depth_ = 0;
  int steps_ = 0;
};

}  // namespace ortopt
