// What inference has proved about a value.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "graph/dim.h"
#include "graph/dtype.h"
#include "graph/tensor.h"

namespace ortopt {

using Shape = absl::InlinedVector<Dim, 4>;

struct Facts {
  // Larger tensors have no symbolic contents.
  static constexpr int kMaxContents = 64;

  DType dtype = DType::kUnknown;  // Unknown for a container too.
  // Set for the output of a Constant node, and for an initializer that no caller can override.
  TensorPtr constant;
  // Absent if the rank is unknown. An unknown size is a symbol of its own.
  std::optional<Shape> shape;
  // The elements of a small integer or bool tensor, in row-major order.
  std::optional<std::vector<Dim>> contents;
  // For a sequence, optional, map or sparse tensor: its serialized TypeProto.
  std::string container;

  friend bool operator==(const Facts&, const Facts&) = default;
};

Facts ConstantFacts(const TensorPtr& tensor);

// The product of the dimensions.
Dim ElementCount(std::span<const Dim> dims);
// The numbers, if every one is constant.
std::optional<Ints> ConstantInts(std::span<const Dim> dims);
// An axis counted from the front, if it is within [-rank, rank).
std::optional<int> NormalizeAxis(int64_t axis, int rank);

// "[batch, 8]"
std::string ToString(std::span<const Dim> dims);
// "float[batch, 8]"
std::string ToString(const Facts& facts);

}  // namespace ortopt
