#include "passes/precision/block_weights.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/elements.h"
#include "graph/lazy_tensor.h"

namespace ortopt {
namespace {

constexpr int64_t kMaxKeptBytes = 64 << 20;
// Columns are quantized a panel at a time. This many make reads of 4 KiB from a row-major matrix of floats.
constexpr int64_t kPanelColumns = 1024;
constexpr int64_t kMaxPanelElements = 8 << 20;
// A panel is read a slab at a time, which stays in the cache.
constexpr int64_t kSlabElements = 128 << 10;

enum Part { kCodes, kScales, kZeros };
using Parts = std::array<std::vector<std::byte>, 3>;

class Quantizer {
 public:
  Quantizer(TensorPtr matrix, std::vector<float> importance, BlockFormat format, std::string name, KeptBytes kept_bytes)
      : matrix_(std::move(matrix)),
        importance_(std::move(importance)),
        format_(format),
        name_(std::move(name)),
        kept_bytes_(std::move(kept_bytes)),
        panel_columns_(std::clamp<int64_t>(kMaxPanelElements / rows() / 16 * 16, 16, kPanelColumns)),
        panels_((columns() + panel_columns_ - 1) / panel_columns_) {
    importance_.resize(blocks() * format_.block_size, 1);
  }

  int64_t rows() const { return matrix_->dims()[0]; }
  int64_t columns() const { return matrix_->dims()[1]; }
  int64_t blocks() const { return (rows() + format_.block_size - 1) / format_.block_size; }
  int64_t BytesPerColumn(Part part) const {
    if (part == kZeros) return format_.symmetric ? 0 : (blocks() * format_.bits + 7) / 8;
    return blocks() * (part == kCodes ? format_.block_bytes() : ElementSize(format_.scale_dtype));
  }

  // Threads that want the same panels share the work: each first takes those that no other is busy with.
  absl::Status Read(Part part, int64_t offset, std::span<std::byte> out) {
    const int64_t panel_bytes = panel_columns_ * BytesPerColumn(part);
    std::vector<int64_t> busy;
    for (int64_t index = offset / panel_bytes; index * panel_bytes < offset + std::ssize(out); ++index) {
      const std::unique_lock lock(panels_[index].mutex, std::try_to_lock);
      if (lock) {
        ABSL_RETURN_IF_ERROR(Serve(index, part, offset - index * panel_bytes, out));
      } else {
        busy.push_back(index);
      }
    }
    for (const int64_t index : busy) {
      const std::scoped_lock lock(panels_[index].mutex);
      ABSL_RETURN_IF_ERROR(Serve(index, part, offset - index * panel_bytes, out));
    }
    return absl::OkStatus();
  }

 private:
  struct Panel {
    std::mutex mutex;
    Parts kept;
    std::array<int64_t, 3> served_bytes = {};
  };

  // Fills the share of `out` that the panel has. `offset` is where `out` starts in the panel, and may be negative.
  absl::Status Serve(int64_t index, Part part, int64_t offset, std::span<std::byte> out) {
    Panel& panel = panels_[index];
    Parts parts = std::exchange(panel.kept, {});
    for (const auto& bytes : parts) *kept_bytes_ -= std::ssize(bytes);
    if (parts[part].empty()) {
      ABSL_ASSIGN_OR_RETURN(parts, Compute(index * panel_columns_));
    }
    const int64_t first = std::max<int64_t>(offset, 0);
    const int64_t count = std::min(offset + std::ssize(out), std::ssize(parts[part])) - first;
    std::copy_n(parts[part].data() + first, count, out.data() + (first - offset));
    panel.served_bytes[part] += count;

    for (const Part other : {kCodes, kScales, kZeros}) {
      const int64_t size = std::ssize(parts[other]);
      if (panel.served_bytes[other] >= size || *kept_bytes_ + size > kMaxKeptBytes) continue;
      *kept_bytes_ += size;
      panel.kept[other] = std::move(parts[other]);
    }
    return absl::OkStatus();
  }

  // The rows past the matrix's end, up to a whole block, are zeros.
  absl::Status ReadSlab(Region slab, std::vector<float>& values, std::vector<std::byte>& stored) const {
    const int64_t padded_rows = (slab.axes[0].count + format_.block_size - 1) / format_.block_size * format_.block_size;
    values.resize(padded_rows * slab.axes[1].count);
    std::fill(values.begin() + slab.num_elements(), values.end(), 0);
    const DType dtype = matrix_->dtype();
    if (dtype == DType::kFloat) {
      return ReadRegion(*matrix_, slab.PackedInto(std::as_writable_bytes(std::span(values)).data(), sizeof(float)));
    }
    stored.resize(slab.num_elements() * ElementSize(dtype));
    ABSL_RETURN_IF_ERROR(ReadRegion(*matrix_, slab.PackedInto(stored.data(), ElementSize(dtype))));
    Decode(dtype, stored.data(), std::span(values).first(slab.num_elements()));
    return absl::OkStatus();
  }

  absl::StatusOr<Parts> Compute(int64_t first_column) const {
    const int64_t width = std::min(panel_columns_, columns() - first_column);
    Parts parts;
    for (const Part part : {kCodes, kScales, kZeros}) parts[part].resize(width * BytesPerColumn(part));
    std::vector<float> scales(width * blocks());
    std::vector<uint8_t> zeros(width * blocks());

    // Slabs run along the stored axis.
    const int64_t slab_width = StoredAxisOf(*matrix_) == 0 ? 32 : width;
    const int64_t slab_rows =
        std::max<int64_t>(kSlabElements / slab_width / format_.block_size, 1) * format_.block_size;
    std::vector<float> values;
    std::vector<std::byte> stored;
    for (int64_t column = 0; column < width; column += slab_width) {
      for (int64_t row = 0; row < rows(); row += slab_rows) {
        const int64_t count = std::min(slab_width, width - column);
        const Region slab = {{{row, std::min(slab_rows, rows() - row)}, {first_column + column, count}}};
        ABSL_RETURN_IF_ERROR(ReadSlab(slab, values, stored));
        int64_t place = column * blocks() + row / format_.block_size;
        for (size_t start = 0; start < values.size(); start += count * format_.block_size, ++place) {
          const BlockResults results = {&parts[kCodes][place * format_.block_bytes()], &scales[place], &zeros[place],
                                        blocks()};
          if (QuantizeBlocks(&values[start], &importance_[row + start / count], count, format_, results)) continue;
          return absl::InvalidArgumentError(absl::StrCat(
              "weight '", name_, "' has an infinity or a NaN, and cannot be quantized; name it in exclude_nodes"));
        }
      }
    }

    Encode<float>(format_.scale_dtype, scales, parts[kScales].data());
    for (int64_t i = 0; i < std::ssize(zeros) && !format_.symmetric; ++i) {
      const int64_t bit = i % blocks() * format_.bits;
      parts[kZeros][i / blocks() * BytesPerColumn(kZeros) + bit / 8] |= std::byte{zeros[i]} << (bit % 8);
    }
    return parts;
  }

  TensorPtr matrix_;
  std::vector<float> importance_;
  BlockFormat format_;
  std::string name_;
  KeptBytes kept_bytes_;
  int64_t panel_columns_;
  std::vector<Panel> panels_;
};

class QuantizedPart : public Tensor {
 public:
  QuantizedPart(DType dtype, Ints dims, std::shared_ptr<Quantizer> quantizer, Part part)
      : Tensor(dtype, std::move(dims)), quantizer_(std::move(quantizer)), part_(part) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    if (offset < 0 || std::ssize(out) > num_bytes() - offset) return absl::OutOfRangeError("read past a tensor's end");
    return out.empty() ? absl::OkStatus() : quantizer_->Read(part_, offset, out);
  }

 private:
  std::shared_ptr<Quantizer> quantizer_;
  Part part_;
};

}  // namespace

BlockTensors QuantizeInBlocks(TensorPtr matrix, std::vector<float> importance, BlockFormat format, std::string name,
                              KeptBytes kept_bytes) {
  const auto quantizer = std::make_shared<Quantizer>(std::move(matrix), std::move(importance), format, std::move(name),
                                                     std::move(kept_bytes));
  const auto make = [&](Part part, DType dtype, Ints dims) -> TensorPtr {
    return std::make_shared<QuantizedPart>(dtype, std::move(dims), quantizer, part);
  };
  const int64_t columns = quantizer->columns();
  return {make(kCodes, DType::kUint8, {columns, quantizer->blocks(), format.block_bytes()}),
          make(kScales, format.scale_dtype, {columns, quantizer->blocks()}),
          format.symmetric ? nullptr : make(kZeros, DType::kUint8, {columns, quantizer->BytesPerColumn(kZeros)})};
}

}  // namespace ortopt
