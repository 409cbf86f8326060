#include "graph/tensor.h"

#include <xxhash.h>

#include <algorithm>
#include <cstring>

#include "absl/status/status_macros.h"
#include "graph/elements.h"
#include "graph/lazy_tensor.h"

namespace ortopt {
namespace {

constexpr int kWidestElementBits = 128;
constexpr int64_t kFirstChunkBytes = 4 << 10;
constexpr int64_t kMaxChunkBytes = 1 << 20;
constexpr int64_t kFingerprintBytes = 1 << 10;

class MemoryTensor : public Tensor {
 public:
  MemoryTensor(DType dtype, Ints dims, std::string bytes) : Tensor(dtype, std::move(dims)), bytes_(std::move(bytes)) {}

  // A type that we do not know has no width, but still has bytes.
  int64_t num_bytes() const override { return std::ssize(bytes_); }
  const std::byte* data() const override { return reinterpret_cast<const std::byte*>(bytes_.data()); }
  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    if (offset < 0 || std::ssize(out) > num_bytes() - offset) return absl::OutOfRangeError("read past a tensor's end");
    std::copy_n(data() + offset, out.size(), out.data());
    return absl::OkStatus();
  }

 private:
  std::string bytes_;
};

class StringTensor : public Tensor {
 public:
  StringTensor(Ints dims, std::vector<std::string> strings)
      : Tensor(DType::kString, std::move(dims)), strings_(std::move(strings)) {}

  const std::vector<std::string>* strings() const override { return &strings_; }
  absl::Status Read(int64_t, std::span<std::byte> out) const override {
    return out.empty() ? absl::OkStatus() : absl::OutOfRangeError("a string tensor has no raw bytes");
  }

 private:
  std::vector<std::string> strings_;
};

std::span<std::byte> BytesOf(std::string& text) { return std::as_writable_bytes(std::span(text)); }

template <typename T>
TensorPtr FromValues(DType dtype, Ints dims, std::span<const T> values) {
  if (!IsNumeric(dtype)) return nullptr;
  std::string bytes(values.size() * ElementSize(dtype), '\0');
  Encode(dtype, values, BytesOf(bytes).data());
  return TensorFromBytes(dtype, std::move(dims), std::move(bytes));
}

template <typename T>
std::optional<std::vector<T>> ReadValues(const Tensor& tensor) {
  absl::StatusOr<std::string> copy = tensor.data() ? std::string() : ReadBytes(tensor);
  if (!copy.ok()) return std::nullopt;
  std::vector<T> values(tensor.num_elements());
  Decode<T>(tensor.dtype(), tensor.data() ? tensor.data() : BytesOf(*copy).data(), values);
  return values;
}

// Whether `holds(offset, size)` is true of every chunk. Chunks start small, since most answers come at once.
template <typename Predicate>
bool AllChunks(int64_t num_bytes, Predicate holds) {
  int64_t size = kFirstChunkBytes;
  for (int64_t offset = 0; offset < num_bytes; offset += size, size = std::min(size * 4, kMaxChunkBytes)) {
    if (!holds(offset, std::min(size, num_bytes - offset))) return false;
  }
  return true;
}

// Null if the read fails.
const std::byte* View(const Tensor& tensor, int64_t offset, int64_t size, std::string& buffer) {
  if (tensor.data()) return tensor.data() + offset;
  buffer.resize(size);
  return tensor.Read(offset, BytesOf(buffer)).ok() ? BytesOf(buffer).data() : nullptr;
}

uint64_t HashSamples(const Tensor& tensor) {
  uint64_t hash = XXH3_64bits_withSeed(tensor.dims().data(), tensor.dims().size() * sizeof(int64_t),
                                       static_cast<uint64_t>(tensor.dtype()));
  const auto mix = [&](const void* bytes, size_t size) { hash = XXH3_64bits_withSeed(bytes, size, hash); };
  if (tensor.strings()) {
    for (const std::string& text : *tensor.strings()) mix(text.data(), text.size());
    return hash;
  }
  // Masks, tables and padded weights often start or end alike, and each sample of a file takes a read.
  const int64_t size = std::min(tensor.num_bytes(), kFingerprintBytes);
  std::string buffer;
  if (const std::byte* chunk = View(tensor, (tensor.num_bytes() - size) / 2, size, buffer)) mix(chunk, size);
  return hash;
}

}  // namespace

std::optional<int64_t> CountElements(std::span<const int64_t> dims) {
  // Zeros are left out of the check, so that no partial product of an empty tensor's dims overflows either.
  int64_t bits = kWidestElementBits;
  for (const int64_t dim : dims) {
    if (dim < 0 || __builtin_mul_overflow(bits, std::max<int64_t>(dim, 1), &bits)) return std::nullopt;
  }
  return std::ranges::count(dims, 0) > 0 ? 0 : bits / kWidestElementBits;
}

Tensor::Tensor(DType dtype, Ints dims)
    : dtype_(dtype), dims_(std::move(dims)), num_elements_(CountElements(dims_).value_or(0)) {}

TensorPtr TensorFromBytes(DType dtype, Ints dims, std::string bytes) {
  return std::make_shared<MemoryTensor>(dtype, std::move(dims), std::move(bytes));
}

TensorPtr TensorFromStrings(Ints dims, std::vector<std::string> strings) {
  return std::make_shared<StringTensor>(std::move(dims), std::move(strings));
}

TensorPtr TensorFromInts(DType dtype, Ints dims, std::span<const int64_t> values) {
  return FromValues(dtype, std::move(dims), values);
}

TensorPtr TensorFromDoubles(DType dtype, Ints dims, std::span<const double> values) {
  return FromValues(dtype, std::move(dims), values);
}

std::optional<Ints> ReadInts(const Tensor& tensor) {
  return IsIntegral(tensor.dtype()) ? ReadValues<int64_t>(tensor) : std::nullopt;
}

std::optional<std::vector<double>> ReadDoubles(const Tensor& tensor) {
  return IsNumeric(tensor.dtype()) ? ReadValues<double>(tensor) : std::nullopt;
}

absl::StatusOr<std::string> ReadBytes(const Tensor& tensor) {
  std::string bytes(tensor.num_bytes(), '\0');
  ABSL_RETURN_IF_ERROR(tensor.Read(0, BytesOf(bytes)));
  return bytes;
}

std::optional<double> UniformValue(const Tensor& tensor) {
  if (!IsNumeric(tensor.dtype()) || tensor.num_elements() == 0) return std::nullopt;
  const int64_t width = ElementSize(tensor.dtype());
  std::string first_buffer;
  std::string buffer;
  const std::byte* first = View(tensor, 0, width, first_buffer);
  if (!first) return std::nullopt;
  // Bytes are compared, since a double cannot tell large integers apart.
  const bool uniform = AllChunks(tensor.num_bytes(), [&](int64_t offset, int64_t size) {
    const std::byte* chunk = View(tensor, offset, size, buffer);
    return chunk && std::memcmp(chunk, first, width) == 0 && std::memcmp(chunk, chunk + width, size - width) == 0;
  });
  if (!uniform) return std::nullopt;
  double value = 0;
  Decode<double>(tensor.dtype(), first, {&value, 1});
  return value;
}

uint64_t Fingerprint(const Tensor& tensor) {
  if (tensor.fingerprint_ == 0) tensor.fingerprint_ = HashSamples(tensor);
  return tensor.fingerprint_;
}

bool SameTensor(const Tensor& a, const Tensor& b) {
  if (&a == &b) return true;
  if (a.dtype() != b.dtype() || a.dims() != b.dims() || a.num_bytes() != b.num_bytes()) return false;
  if (a.strings() || b.strings()) return a.strings() && b.strings() && *a.strings() == *b.strings();
  if (a.data() && b.data()) return std::memcmp(a.data(), b.data(), a.num_bytes()) == 0;
  if (IsTiled(a)) return HaveSameTiles(a, b);
  if (IsTiled(b)) return HaveSameTiles(b, a);
  std::string buffer_a;
  std::string buffer_b;
  return AllChunks(a.num_bytes(), [&](int64_t offset, int64_t size) {
    const std::byte* x = View(a, offset, size, buffer_a);
    const std::byte* y = View(b, offset, size, buffer_b);
    return x && y && std::memcmp(x, y, size) == 0;
  });
}

}  // namespace ortopt
