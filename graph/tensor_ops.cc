#include "graph/tensor_ops.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "absl/status/status_macros.h"
#include "graph/elements.h"
#include "graph/lazy_tensor.h"

namespace ortopt {
namespace {

constexpr int64_t kMaxEagerBytes = 8 << 10;
// Bounds the recursion of a read, and the work that a shared operand would double at every step.
constexpr int kMaxCost = 48;
// A tensor past that cost starts afresh in memory, if it is no larger than this.
constexpr int64_t kMaxRestartBytes = 1 << 20;
constexpr int64_t kMaxMappedElements = 128 << 10;

std::unique_ptr<std::byte[]> Buffer(int64_t size) { return std::make_unique_for_overwrite<std::byte[]>(size); }

template <typename Lazy, typename... Args>
TensorPtr Make(Args&&... args) {
  const auto lazy = std::make_shared<Lazy>(std::forward<Args>(args)...);
  const bool too_costly = lazy->cost() > kMaxCost;
  if (lazy->num_bytes() <= (too_costly ? kMaxRestartBytes : kMaxEagerBytes)) {
    absl::StatusOr<std::string> bytes = ReadBytes(*lazy);
    // After a failed read it stays lazy, for the writer to report.
    if (bytes.ok()) return TensorFromBytes(lazy->dtype(), lazy->dims(), *std::move(bytes));
  }
  return too_costly ? nullptr : lazy;
}

class Alias : public LazyTensor {
 public:
  Alias(TensorPtr source, Ints dims, int64_t offset)
      : LazyTensor(source->dtype(), dims, CostOf(*source) + 1, static_cast<int>(dims.size()) - 1),
        source_(std::move(source)),
        offset_(offset) {}

  static TensorPtr Of(const TensorPtr& source, Ints dims, int64_t offset) {
    const auto* inner = dynamic_cast<const Alias*>(source.get());
    return inner ? Make<Alias>(inner->source_, std::move(dims), inner->offset_ + offset)
                 : Make<Alias>(source, std::move(dims), offset);
  }

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    return source_->Read(offset_ + offset, out);
  }
  const std::byte* data() const override { return source_->data() ? source_->data() + offset_ : nullptr; }
  std::pair<const Tensor*, int64_t> alias() const override { return {source_.get(), offset_}; }

 private:
  TensorPtr source_;
  int64_t offset_;
};

// A slice, transpose or broadcast.
class View : public LazyTensor {
 public:
  // For each axis of the source: the view's axis that walks it, and how.
  struct Walk {
    int axis;
    int64_t start = 0;
    int64_t step = 1;
  };

  View(TensorPtr source, Ints dims, std::vector<Walk> walks)
      : LazyTensor(source->dtype(), std::move(dims), CostOf(*source) + 1, walks[StoredAxisOf(*source)].axis),
        source_(std::move(source)),
        walks_(std::move(walks)) {}

  absl::Status Fill(const Region& region) const override {
    Region request = {{}, region.out};
    for (const Walk& walk : walks_) {
      const Region::Axis& axis = region.axes[walk.axis];
      request.axes.push_back({walk.start + axis.start * walk.step, axis.count,
                              axis.count == 1 ? 1 : axis.step * walk.step, axis.out_stride});
    }
    return ReadRegion(*source_, request);
  }

  // The source, if transposing this view by `perm` gives it back; otherwise null.
  TensorPtr UndoneBy(const Ints& perm) const {
    for (int i = 0; i < rank(); ++i) {
      const Walk& walk = walks_[i];
      if (walk.axis != perm[i] || walk.step != 1 || dims()[walk.axis] != source_->dims()[i]) return nullptr;
    }
    return source_;
  }

  static std::vector<Walk> Identity(int rank) {
    std::vector<Walk> walks;
    for (int i = 0; i < rank; ++i) walks.push_back({i});
    return walks;
  }

 private:
  TensorPtr source_;
  std::vector<Walk> walks_;
};

const Tensor& Largest(const std::vector<TensorPtr>& tensors) {
  return **std::ranges::max_element(tensors, {}, &Tensor::num_elements);
}

class Concatenation : public LazyTensor {
 public:
  Concatenation(std::vector<TensorPtr> parts, Ints dims, int axis, int cost)
      : LazyTensor(parts[0]->dtype(), std::move(dims), cost, StoredAxisOf(Largest(parts))),
        parts_(std::move(parts)),
        axis_(axis) {
    for (const TensorPtr& part : parts_) starts_.push_back(starts_.back() + part->dims()[axis]);
  }

  absl::Status Fill(const Region& region) const override {
    const Region::Axis& axis = region.axes[axis_];
    for (int64_t done = 0; done < axis.count;) {
      const int64_t position = axis.start + done * axis.step;
      const size_t part = std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
      const int64_t edge = axis.step > 0 ? starts_[part + 1] - 1 : starts_[part];
      const int64_t count =
          std::min(axis.count - done, axis.step == 0 ? axis.count : (edge - position) / axis.step + 1);
      Region request = region.Part(axis_, done, count);
      request.axes[axis_].start -= starts_[part];
      ABSL_RETURN_IF_ERROR(ReadRegion(*parts_[part], request));
      done += count;
    }
    return absl::OkStatus();
  }

 private:
  std::vector<TensorPtr> parts_;
  int axis_;
  Ints starts_ = {0};
};

class Mapping : public LazyTensor {
 public:
  // The operands have the result's shape.
  Mapping(DType dtype, std::vector<TensorPtr> operands, ElementKernel kernel, int cost, int stored_axis)
      : LazyTensor(dtype, operands[0]->dims(), cost, stored_axis),
        operands_(std::move(operands)),
        kernel_(std::move(kernel)) {}

  absl::Status Fill(const Region& region) const override {
    const int64_t count = region.num_elements();
    if (count > kMaxMappedElements) return FillHalves(region);
    absl::InlinedVector<std::unique_ptr<std::byte[]>, 3> buffers;
    absl::InlinedVector<const std::byte*, 3> in;
    for (const TensorPtr& operand : operands_) {
      const int64_t size = ElementSize(operand->dtype());
      in.push_back(buffers.emplace_back(Buffer(count * size)).get());
      ABSL_RETURN_IF_ERROR(ReadRegion(*operand, region.PackedInto(buffers.back().get(), size)));
    }
    const auto result = Buffer(count * ElementSize(dtype()));
    kernel_(in, result.get(), count);
    Unpack(result.get(), ElementSize(dtype()), region);
    return absl::OkStatus();
  }

 private:
  // The stored axis is cut last, to keep the reads long.
  absl::Status FillHalves(const Region& region) const {
    int axis = 0;
    while (axis < rank() && (axis == stored_axis() || region.axes[axis].count == 1)) ++axis;
    if (axis == rank()) axis = stored_axis();
    const int64_t count = region.axes[axis].count;
    ABSL_RETURN_IF_ERROR(Fill(region.Part(axis, 0, count / 2)));
    return Fill(region.Part(axis, count / 2, count - count / 2));
  }

  std::vector<TensorPtr> operands_;
  ElementKernel kernel_;
};

class Counter : public LazyTensor {
 public:
  explicit Counter(int64_t count) : LazyTensor(DType::kInt64, {count}, 1, 0) {}

  absl::Status Fill(const Region& region) const override {
    const Region::Axis& axis = region.axes[0];
    for (int64_t i = 0; i < axis.count; ++i) {
      const int64_t value = axis.start + i * axis.step;
      std::memcpy(region.out + i * axis.out_stride, &value, sizeof(value));
    }
    return absl::OkStatus();
  }
};

bool IsPacked(DType dtype) { return BitWidth(dtype) % 8 != 0; }
bool IsPackedSigned(DType dtype) { return dtype == DType::kInt4 || dtype == DType::kInt2; }

// Gives each element of a packed tensor a byte of its own.
class Spread : public LazyTensor {
 public:
  explicit Spread(TensorPtr source)
      : LazyTensor(IsPackedSigned(source->dtype()) ? DType::kInt8 : DType::kUint8, source->dims(), CostOf(*source) + 1,
                   source->rank() - 1),
        source_(std::move(source)) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    const int bits = BitWidth(source_->dtype());
    const int64_t first = offset * bits / 8;
    std::vector<std::byte> packed(((offset + std::ssize(out)) * bits + 7) / 8 - first);
    ABSL_RETURN_IF_ERROR(source_->Read(first, packed));
    const int sign = dtype() == DType::kInt8 ? 1 << (bits - 1) : 0;
    for (int64_t i = 0; i < std::ssize(out); ++i) {
      const int64_t bit = (offset + i) * bits;
      const int code = (static_cast<int>(packed[bit / 8 - first]) >> (bit % 8)) & ((1 << bits) - 1);
      out[i] = static_cast<std::byte>((code ^ sign) - sign);
    }
    return absl::OkStatus();
  }

 private:
  TensorPtr source_;
};

// The reverse of Spread.
class Packing : public LazyTensor {
 public:
  Packing(TensorPtr source, DType dtype)
      : LazyTensor(dtype, source->dims(), CostOf(*source) + 1, source->rank() - 1), source_(std::move(source)) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    const int bits = BitWidth(dtype());
    const int64_t first = offset * 8 / bits;
    std::vector<std::byte> codes(std::clamp<int64_t>(num_elements() - first, 0, std::ssize(out) * 8 / bits));
    ABSL_RETURN_IF_ERROR(source_->Read(first, codes));
    std::ranges::fill(out, std::byte{0});
    const auto mask = static_cast<std::byte>((1 << bits) - 1);
    for (size_t i = 0; i < codes.size(); ++i) out[i * bits / 8] |= (codes[i] & mask) << (i * bits % 8);
    return absl::OkStatus();
  }

 private:
  TensorPtr source_;
};

// Null for a type without bytes.
TensorPtr InWholeBytes(const TensorPtr& tensor) {
  if (!tensor || BitWidth(tensor->dtype()) == 0) return nullptr;
  return IsPacked(tensor->dtype()) ? Make<Spread>(tensor) : tensor;
}

TensorPtr PackedAs(const TensorPtr& tensor, DType dtype) {
  return tensor && IsPacked(dtype) ? Make<Packing>(tensor, dtype) : tensor;
}

TensorPtr MakeView(const TensorPtr& tensor, Ints dims, std::vector<View::Walk> walks) {
  const TensorPtr source = InWholeBytes(tensor);
  if (!source || !CountElements(dims)) return nullptr;
  return PackedAs(Make<View>(source, std::move(dims), std::move(walks)), tensor->dtype());
}

template <typename T, typename Operation>
ElementKernel BinaryKernel(DType dtype, Operation operation) {
  return [=](std::span<const std::byte* const> in, std::byte* out, int64_t count) {
    std::array<T, 1024> a{};
    std::array<T, 1024> b{};
    for (int64_t done = 0; done < count; done += std::ssize(a)) {
      const size_t run = std::min(std::ssize(a), count - done);
      const int64_t offset = done * ElementSize(dtype);
      Decode<T>(dtype, in[0] + offset, {a.data(), run});
      Decode<T>(dtype, in[1] + offset, {b.data(), run});
      // With a fixed count the compiler vectorizes this.
      for (size_t i = 0; i < a.size(); ++i) a[i] = operation(a[i], b[i]);
      Encode<T>(dtype, {a.data(), run}, out + offset);
    }
  };
}

template <typename Operation>
TensorPtr Combined(const TensorPtr& a, const TensorPtr& b, Operation operation) {
  if (!a || !b || a->dtype() != b->dtype()) return nullptr;
  const DType dtype = a->dtype();
  if (dtype == DType::kDouble) return Mapped(dtype, {a, b}, BinaryKernel<double>(dtype, operation));
  if (IsFloat(dtype)) return Mapped(dtype, {a, b}, BinaryKernel<float>(dtype, operation));
  const auto wrapping = [=](uint64_t x, uint64_t y) { return static_cast<int64_t>(operation(x, y)); };
  return IsInteger(dtype) ? Mapped(dtype, {a, b}, BinaryKernel<int64_t>(dtype, wrapping)) : nullptr;
}

}  // namespace

TensorPtr Reshaped(const TensorPtr& tensor, Ints dims) {
  if (!tensor || dims == tensor->dims()) return tensor;
  if (CountElements(dims) != tensor->num_elements()) return nullptr;
  if (tensor->strings()) return TensorFromStrings(std::move(dims), *tensor->strings());
  return BitWidth(tensor->dtype()) == 0 ? nullptr : Alias::Of(tensor, std::move(dims), 0);
}

TensorPtr Transposed(const TensorPtr& tensor, const Ints& perm) {
  if (!tensor) return nullptr;
  if (const auto* view = dynamic_cast<const View*>(tensor.get())) {
    if (TensorPtr original = view->UndoneBy(perm)) return original;
  }
  Ints dims;
  Ints moved;  // The axes that are longer than 1.
  std::vector<View::Walk> walks(perm.size());
  for (int i = 0; i < std::ssize(perm); ++i) {
    dims.push_back(tensor->dims()[perm[i]]);
    if (dims.back() != 1) moved.push_back(perm[i]);
    walks[perm[i]] = {i};
  }
  if (std::ranges::is_sorted(moved)) return Reshaped(tensor, std::move(dims));
  return MakeView(tensor, std::move(dims), std::move(walks));
}

TensorPtr Sliced(const TensorPtr& tensor, int axis, int64_t start, int64_t count, int64_t step) {
  if (!tensor) return nullptr;
  if (count <= 1) step = 1;
  if (count == 0) start = 0;
  if (count == tensor->dims()[axis] && step == 1) return tensor;
  Ints dims = tensor->dims();
  dims[axis] = count;
  const int64_t row_bits = *CountElements(std::span(dims).subspan(axis + 1)) * BitWidth(tensor->dtype());
  const bool contiguous = step == 1 && CountElements(std::span(dims).first(axis)) == 1;
  if (contiguous && row_bits > 0 && row_bits % 8 == 0 && StoredAxisOf(*tensor) == tensor->rank() - 1) {
    return Alias::Of(tensor, std::move(dims), start * row_bits / 8);
  }
  std::vector<View::Walk> walks = View::Identity(tensor->rank());
  walks[axis] = {axis, start, step};
  return MakeView(tensor, std::move(dims), std::move(walks));
}

TensorPtr Expanded(const TensorPtr& tensor, Ints dims) {
  if (!tensor || BroadcastDims(tensor->dims(), dims) != dims) return nullptr;
  Ints padded = tensor->dims();
  padded.insert(padded.begin(), dims.size() - padded.size(), 1);
  const TensorPtr source = Reshaped(tensor, padded);
  if (padded == dims) return source;
  std::vector<View::Walk> walks = View::Identity(static_cast<int>(dims.size()));
  for (size_t i = 0; i < dims.size(); ++i) walks[i].step = padded[i] == 1 ? 0 : 1;
  return MakeView(source, std::move(dims), std::move(walks));
}

TensorPtr Concatenated(const std::vector<TensorPtr>& parts, int axis) {
  if (parts.empty() || !parts[0]) return nullptr;
  if (parts.size() == 1) return parts[0];
  Ints dims = parts[0]->dims();
  dims[axis] = 0;
  int cost = 0;
  std::vector<TensorPtr> sources;
  for (const TensorPtr& part : parts) {
    if (!part || part->dtype() != parts[0]->dtype() || !sources.emplace_back(InWholeBytes(part))) return nullptr;
    dims[axis] += part->dims()[axis];
    if (!CountElements(dims)) return nullptr;
    cost = std::max(cost, CostOf(*sources.back()) + 1);
  }
  return PackedAs(Make<Concatenation>(std::move(sources), std::move(dims), axis, cost), parts[0]->dtype());
}

TensorPtr Converted(const TensorPtr& tensor, DType dtype) {
  if (!tensor || tensor->dtype() == dtype) return tensor;
  const TensorPtr source = InWholeBytes(tensor);
  if (!source || tensor->dtype() == DType::kFloat4E2M1 || !IsNumeric(source->dtype()) || !IsNumeric(dtype)) {
    return nullptr;
  }
  return Mapped(dtype, {source}, [from = source->dtype(), dtype](auto in, std::byte* out, int64_t count) {
    ConvertElements(from, in[0], dtype, out, count);
  });
}

TensorPtr Added(const TensorPtr& a, const TensorPtr& b) { return Combined(a, b, std::plus<>()); }
TensorPtr Multiplied(const TensorPtr& a, const TensorPtr& b) { return Combined(a, b, std::multiplies<>()); }

TensorPtr Counting(int64_t count) { return CountElements({&count, 1}) ? Make<Counter>(count) : nullptr; }

TensorPtr Mapped(DType dtype, std::vector<TensorPtr> operands, ElementKernel kernel) {
  std::optional<Ints> dims = Ints();
  for (const TensorPtr& operand : operands) {
    if (!operand || ElementSize(operand->dtype()) == 0) return nullptr;
    dims = BroadcastDims(*dims, operand->dims());
    if (!dims) return nullptr;
  }
  const Tensor& largest = Largest(operands);
  const int stored_axis = StoredAxisOf(largest) + static_cast<int>(dims->size()) - largest.rank();
  int cost = 1;
  for (TensorPtr& operand : operands) {
    operand = Expanded(operand, *dims);
    if (!operand) return nullptr;
    cost += CostOf(*operand);
  }
  return Make<Mapping>(dtype, std::move(operands), std::move(kernel), cost, stored_axis);
}

std::optional<Ints> BroadcastDims(const Ints& a, const Ints& b) {
  if (a.size() < b.size()) return BroadcastDims(b, a);
  Ints dims = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& dim = dims[a.size() - b.size() + i];
    if (dim != b[i] && dim != 1 && b[i] != 1) return std::nullopt;
    if (dim == 1) dim = b[i];
  }
  return dims;
}

}  // namespace ortopt
