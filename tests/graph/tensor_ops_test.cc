#include "graph/tensor_ops.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>

#include "catch2/catch_test_macros.hpp"
#include "graph/lazy_tensor.h"

namespace ortopt {
namespace {

// Like a range of a file: int32 elements that count up, which can be had only through Read.
class StoredCounter : public Tensor {
 public:
  explicit StoredCounter(Ints dims) : Tensor(DType::kInt32, std::move(dims)), values_(num_elements()) {
    std::iota(values_.begin(), values_.end(), 0);
  }
  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    if (broken || offset < 0 || offset + std::ssize(out) > num_bytes()) return absl::DataLossError("short read");
    ++reads;
    bytes_read += std::ssize(out);
    std::copy_n(std::as_bytes(std::span(values_)).data() + offset, out.size(), out.data());
    return absl::OkStatus();
  }

  bool broken = false;
  mutable std::atomic<int64_t> reads = 0;
  mutable std::atomic<int64_t> bytes_read = 0;

 private:
  std::vector<int32_t> values_;
};

std::shared_ptr<StoredCounter> Stored(Ints dims) { return std::make_shared<StoredCounter>(std::move(dims)); }

std::string BytesByPieces(const Tensor& tensor) {
  std::string bytes(tensor.num_bytes(), '?');
  for (int64_t piece = CountPieces(tensor) - 1; piece >= 0; --piece) {
    REQUIRE(ProducePiece(tensor, piece, [&](int64_t offset, std::span<const std::byte> run) {
              std::memcpy(bytes.data() + offset, run.data(), run.size());
              return absl::OkStatus();
            }).ok());
  }
  return bytes;
}

// A plain array, rearranged one element at a time.
struct Reference {
  Ints dims;
  Ints values;

  // `source` turns a position of the result into one of this array.
  Reference Picked(const Ints& result_dims, absl::FunctionRef<Ints(Ints)> source) const {
    Reference result = {result_dims, Ints(*CountElements(result_dims))};
    Ints position(result_dims.size());
    for (int64_t& value : result.values) {
      const Ints from = source(position);
      int64_t index = 0;
      for (size_t i = 0; i < dims.size(); ++i) index = index * dims[i] + from[i];
      value = values[index];
      for (int i = 2; i >= 0 && ++position[i] == result_dims[i]; --i) position[i] = 0;
    }
    return result;
  }
};

void ApplyRandomStep(std::mt19937& random, TensorPtr& tensor, Reference& expected) {
  const int axis = static_cast<int>(random() % 3);
  Ints dims = expected.dims;
  const int64_t size = dims[axis];
  switch (random() % 6) {
    case 0: {
      Ints perm = {0, 1, 2};
      std::ranges::shuffle(perm, random);
      tensor = Transposed(tensor, perm);
      expected = expected.Picked({dims[perm[0]], dims[perm[1]], dims[perm[2]]}, [&](const Ints& at) {
        Ints from(3);
        for (int i = 0; i < 3; ++i) from[perm[i]] = at[i];
        return from;
      });
      break;
    }
    case 1: {
      const int64_t step = Ints{1, -1, 2, -2}[random() % 4];
      const int64_t start = step > 0 ? size / 5 : size - 1;
      dims[axis] = ((step > 0 ? size - 1 : 0) - start) / step + 1;
      tensor = Sliced(tensor, axis, start, dims[axis], step);
      expected = expected.Picked(dims, [&](Ints at) { return at[axis] = start + at[axis] * step, at; });
      break;
    }
    case 2:
      dims[axis] = size + (size + 1) / 2;
      tensor = Concatenated({tensor, Sliced(tensor, axis, 0, 0), Sliced(tensor, axis, 0, (size + 1) / 2)}, axis);
      expected = expected.Picked(dims, [&](Ints at) { return at[axis] %= size, at; });
      break;
    case 3:
      std::ranges::shuffle(expected.dims, random);
      tensor = Reshaped(tensor, expected.dims);
      break;
    case 4: {
      tensor = Added(tensor, Sliced(tensor, axis, size / 2, 1));
      const Reference plane = expected.Picked(dims, [&](Ints at) { return at[axis] = size / 2, at; });
      std::ranges::transform(expected.values, plane.values, expected.values.begin(), std::plus<>());
      break;
    }
    default: tensor = Converted(tensor, tensor->dtype() == DType::kInt32 ? DType::kInt64 : DType::kInt32);
  }
}

TEST_CASE("Stacked lazy tensors give the right bytes for any range") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 24; ++trial) {
    CAPTURE(trial);
    TensorPtr tensor = Stored(trial % 2 == 0 ? Ints{17, 23, 19} : Ints{3, 3, 1100});
    Reference expected = {tensor->dims(), *ReadInts(*tensor)};
    for (int step = 0; step < 5; ++step) ApplyRandomStep(random, tensor, expected);
    REQUIRE(tensor->dims() == expected.dims);
    REQUIRE(bool(ReadInts(*tensor) == expected.values));

    const std::string all = *ReadBytes(*tensor);
    for (int range = 0; range < 8; ++range) {
      const size_t offset = random() % all.size();
      std::string part(random() % (all.size() - offset), '?');
      REQUIRE(tensor->Read(offset, std::as_writable_bytes(std::span(part))).ok());
      REQUIRE(bool(part == all.substr(offset, part.size())));
    }
  }
}

TEST_CASE("The pieces of a transposed weight read its source once, in long runs") {
  const auto source = Stored({9000, 300});
  const TensorPtr transposed = Transposed(source, {1, 0});
  CHECK(source->reads == 0);
  CHECK(CountPieces(*transposed) > 1);
  const std::string bytes = BytesByPieces(*transposed);
  CHECK(source->bytes_read == source->num_bytes());
  CHECK(source->reads < 100);
  const auto* values = reinterpret_cast<const int32_t*>(bytes.data());
  int64_t wrong = 0;
  for (int i = 0; i < 9000 * 300; ++i) wrong += values[i] != i % 9000 * 300 + i / 9000;
  CHECK(wrong == 0);

  source->bytes_read = 0;
  CHECK(SameTensor(*TensorFromBytes(DType::kInt32, {300, 9000}, bytes), *transposed));
  CHECK(source->bytes_read == source->num_bytes());
  CHECK_FALSE(SameTensor(*Reshaped(source, {300, 9000}), *transposed));
}

TEST_CASE("Weights joined along their rows are read in long runs") {
  const auto source = Stored({700, 700});
  const TensorPtr joined = Concatenated({source, source, source}, 1);
  const std::string bytes = BytesByPieces(*joined);
  CHECK(source->bytes_read == joined->num_bytes());
  CHECK(source->reads < 60);
  CHECK(bool(bytes == *ReadBytes(*joined)));
}

TEST_CASE("Reshapes, leading slices and undone transposes lead back to the stored tensor") {
  const TensorPtr source = Stored({100, 200});
  CHECK(Sliced(Reshaped(source, {200, 100}), 0, 50, 100)->alias() == std::pair(source.get(), int64_t{50 * 100 * 4}));
  CHECK(Sliced(source, 1, 50, 100)->alias().first == nullptr);
  CHECK(Transposed(Transposed(source, {1, 0}), {1, 0}) == source);
}

TEST_CASE("A failed read reaches whoever reads the result") {
  const auto source = Stored({4, 4});
  source->broken = true;
  CHECK(ReadBytes(*Converted(Transposed(source, {1, 0}), DType::kFloat)).status().message() == "short read");
}

TEST_CASE("A long chain restarts in memory, or stops if it is large") {
  const TensorPtr one = TensorFromInts(DType::kInt32, {}, Ints{1});
  TensorPtr small = Stored({3000});
  TensorPtr large = Stored({300000});
  for (int i = 0; i < 200; ++i) small = Added(small, one), large = Added(large, one);
  CHECK(ReadInts(*small)->back() == 2999 + 200);
  CHECK(large == nullptr);
}

TEST_CASE("Packed elements move and widen") {
  // 1 -2 3 / -4 5 -6 / 7 -8 0
  const TensorPtr packed = TensorFromBytes(DType::kInt4, {3, 3}, std::string("\xe1\xc3\xa5\x87\x00", 5));
  const TensorPtr moved = Transposed(packed, {1, 0});
  CHECK(moved->dtype() == DType::kInt4);
  CHECK(ReadInts(*Converted(moved, DType::kInt32)) == Ints{1, -4, 7, -2, 5, -8, 3, -6, 0});
  CHECK(ReadInts(*Converted(Sliced(packed, 0, 1, 1), DType::kInt8)) == Ints{-4, 5, -6});
}

TEST_CASE("A shape that does not fit gives nothing") {
  const TensorPtr tensor = Stored({2, 3});
  CHECK(Reshaped(tensor, {7}) == nullptr);
  CHECK(Expanded(tensor, {3}) == nullptr);
  CHECK(Expanded(tensor, {4, 3}) == nullptr);
  CHECK(Expanded(tensor, {1, 3}) == nullptr);
}

TEST_CASE("Conversion rounds to even, and keeps all 64 bits of an integer") {
  const TensorPtr floats = TensorFromDoubles(DType::kFloat, {4}, std::vector{2049.0, 2051.0, 1e5, -2.7});
  CHECK(ReadDoubles(*Converted(floats, DType::kFloat16)) == std::vector<double>{2048, 2052, INFINITY, -2.69921875});
  CHECK(ReadInts(*Converted(floats, DType::kInt32)) == Ints{2049, 2051, 100000, -2});
  const Ints large = {std::numeric_limits<int64_t>::max() - 1, 256};
  const TensorPtr ints = TensorFromInts(DType::kInt64, {2}, large);
  CHECK(ReadInts(*Converted(Converted(ints, DType::kUint64), DType::kInt64)) == large);
  CHECK(ReadInts(*Converted(ints, DType::kBool)) == Ints{1, 1});
  CHECK(Converted(ints, DType::kString) == nullptr);
}

TEST_CASE("Tensors are compared by type, shape and every byte") {
  const TensorPtr a = Stored({50000});
  const TensorPtr copy = TensorFromBytes(DType::kInt32, {50000}, *ReadBytes(*a));
  std::string changed = *ReadBytes(*a);
  changed[30001] ^= 1;
  CHECK(SameTensor(*a, *copy));
  CHECK(Fingerprint(*a) == Fingerprint(*copy));
  CHECK_FALSE(SameTensor(*a, *TensorFromBytes(DType::kInt32, {50000}, changed)));
  CHECK_FALSE(SameTensor(*a, *Reshaped(a, {2, 25000})));

  const TensorPtr sevens = Expanded(Sliced(a, 0, 7, 1), {40000});
  CHECK(UniformValue(*sevens) == 7);
  CHECK_FALSE(UniformValue(*Concatenated({sevens, Sliced(a, 0, 8, 1)}, 0)));
  CHECK(CountElements(Ints{0, 5}) == 0);
  CHECK_FALSE(CountElements(Ints{0, int64_t{1} << 40, int64_t{1} << 40}));
}

}  // namespace
}  // namespace ortopt
