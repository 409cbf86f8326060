// Immutable tensors. Type and shape cost nothing; bytes are read on demand, in any range.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "graph/dtype.h"

namespace ortopt {

using Ints = std::vector<int64_t>;

// The product of `dims`, or nothing if one is negative or the size in bits could overflow.
std::optional<int64_t> CountElements(std::span<const int64_t> dims);

// Subclasses hold the bytes in memory, find them in a file (io/), or compute them (tensor_ops.h).
class Tensor {
 public:
  // CountElements(dims) must have a value.
  Tensor(DType dtype, Ints dims);
  virtual ~Tensor() = default;

  DType dtype() const { return dtype_; }
  const Ints& dims() const { return dims_; }
  int rank() const { return static_cast<int>(dims_.size()); }
  int64_t num_elements() const { return num_elements_; }
  virtual int64_t num_bytes() const { return (num_elements_ * BitWidth(dtype_) + 7) / 8; }

  // Fills `out` with the bytes from `offset` on, laid out as ONNX's raw_data. Safe to call from several threads, and
  // needs memory in proportion to `out`, not to the tensor.
  virtual absl::Status Read(int64_t offset, std::span<std::byte> out) const = 0;

  // All the bytes, if they are in memory; otherwise null.
  virtual const std::byte* data() const { return nullptr; }
  // The elements of a string tensor, which has no bytes to Read; otherwise null.
  virtual const std::vector<std::string>* strings() const { return nullptr; }
  // If this tensor is an unchanged run of another's bytes: that tensor, and where the run starts. The writer follows
  // these links to copy from file to file.
  virtual std::pair<const Tensor*, int64_t> alias() const { return {nullptr, 0}; }

 private:
  friend uint64_t Fingerprint(const Tensor& tensor);

  DType dtype_;
  Ints dims_;
  int64_t num_elements_;
  mutable std::atomic<uint64_t> fingerprint_ = 0;  // 0 until it is asked for.
};

using TensorPtr = std::shared_ptr<const Tensor>;

struct SparseTensor;  // Carried through untouched; see opaque.h.

// Tensors in memory. The number of bytes or values must fit `dims`.
TensorPtr TensorFromBytes(DType dtype, Ints dims, std::string bytes);
TensorPtr TensorFromStrings(Ints dims, std::vector<std::string> strings);
// These two convert to `dtype`, which is bool or a type for which IsFloat or IsInteger holds.
TensorPtr TensorFromInts(DType dtype, Ints dims, std::span<const int64_t> values);
TensorPtr TensorFromDoubles(DType dtype, Ints dims, std::span<const double> values);

// These read the whole tensor, so check its size first. They give nothing for another type or a failed read; a file
// that cannot be read is reported by the writer.
std::optional<Ints> ReadInts(const Tensor& tensor);                    // Integers and bool.
std::optional<std::vector<double>> ReadDoubles(const Tensor& tensor);  // Those and floats.
absl::StatusOr<std::string> ReadBytes(const Tensor& tensor);

// The value that every element has, if there is one. Stops reading at the first difference.
std::optional<double> UniformValue(const Tensor& tensor);

// Equal tensors have equal fingerprints. Covers the type, the shape and a bounded number of bytes.
uint64_t Fingerprint(const Tensor& tensor);
// Whether type, shape and bytes are equal. Stops reading at the first difference.
bool SameTensor(const Tensor& a, const Tensor& b);

}  // namespace ortopt
