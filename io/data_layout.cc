#include "io/data_layout.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "io/source_file.h"

namespace ortopt {
namespace {

// Windows maps files at multiples of 64 KiB. For small tensors the padding would cost too much, and a cache line does.
constexpr int64_t kLargeTensorBytes = 1 << 20;
constexpr int64_t kLargeAlignment = 64 << 10;
constexpr int64_t kSmallAlignment = 64;

// Integer lists this small may reach a shape operand through other nodes.
constexpr int64_t kMaxShapeBytes = 64 * sizeof(int64_t);
// Tensors this small are hashed whole, many from one read.
constexpr int64_t kMaxWholeSampleBytes = 8 << 10;
constexpr size_t kMaxSuffixLength = 100;

// A runtime's shape inference reads these operators' inputs from this slot on, and fails on external data.
int FirstShapeOperand(std::string_view op) {
  static constexpr std::string_view kAllInputs[] = {"BlackmanWindow",  "ConstantOfShape", "HammingWindow", "HannWindow",
                                                    "MelWeightMatrix", "OneHot",          "Range"};
  static constexpr std::string_view kLaterInputs[] = {
      "AffineGrid", "CenterCropPad", "Col2Im",    "DFT",     "Expand", "MaxUnpool",       "Pad",
      "Reshape",    "Resize",        "STFT",      "Slice",   "Split",  "SplitToSequence", "Squeeze",
      "Tile",       "TopK",          "Unsqueeze", "Upsample"};
  if (std::ranges::count(kAllInputs, op) > 0) return 0;
  return op.starts_with("Reduce") || std::ranges::count(kLaterInputs, op) > 0 ? 1 : -1;
}

bool MustStayInline(const StoredTensor& stored) {
  if (!stored.value) return true;
  const Tensor& tensor = *stored.tensor;
  if (tensor.rank() > 1) return false;
  const bool small = tensor.num_bytes() <= kMaxShapeBytes;
  if (small && (tensor.dtype() == DType::kInt64 || tensor.dtype() == DType::kInt32)) return true;
  return std::ranges::any_of(stored.value->uses(), [&](const Use& use) {
    const Op& op = use.node->op();
    // What lies beyond an output, a function or a contrib operator is not known here.
    if (!op.domain.empty()) return small;
    const int first = FirstShapeOperand(op.type);
    return first >= 0 && use.slot >= first;
  });
}

// 0 if the tensor cannot be read, which the writer reports.
uint64_t HashAllBytes(const Tensor& tensor) {
  constexpr int64_t kChunkBytes = 1 << 20;
  std::vector<std::byte> chunk;
  uint64_t hash = 0;
  for (int64_t offset = 0; offset < tensor.num_bytes(); offset += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, tensor.num_bytes() - offset));
    if (!tensor.Read(offset, chunk).ok()) return 0;
    hash = XXH3_64bits_withSeed(chunk.data(), chunk.size(), hash);
  }
  return hash;
}

// Finds equal tensors by ever dearer tests: type and shape, place in a file, a sample of the bytes, all the bytes.
class TwinFinder {
 public:
  explicit TwinFinder(std::span<const Tensor* const> tensors) : tensors_(tensors) {
    for (const Tensor* tensor : tensors) ++shape_counts_[ShapeOf(*tensor)];
  }

  // The first tensor that equals this one, which may be itself. Call it for each tensor in turn.
  size_t FindFirst(size_t index) {
    const Tensor& tensor = *tensors_[index];
    if (shape_counts_[ShapeOf(tensor)] == 1) return index;
    const auto [entry, is_new] = by_place_.try_emplace({FindOrigin(tensor), ShapeOf(tensor)}, index);
    if (is_new) entry->second = FindByContents(index);
    return entry->second;
  }

 private:
  using ShapeKey = std::tuple<DType, int64_t, absl::Span<const int64_t>>;
  static ShapeKey ShapeOf(const Tensor& tensor) { return {tensor.dtype(), tensor.num_bytes(), tensor.dims()}; }

  // Equal tensors give equal samples.
  uint64_t Sample(const Tensor& tensor) {
    std::array<std::byte, kMaxWholeSampleBytes> bytes;
    if (tensor.num_bytes() > kMaxWholeSampleBytes) return Fingerprint(tensor);
    const std::span<std::byte> all = std::span(bytes).first(tensor.num_bytes());
    return reader_.Read(tensor, 0, all).ok() ? absl::HashOf(ShapeOf(tensor), XXH3_64bits(all.data(), all.size())) : 0;
  }

  size_t FindByContents(size_t index) {
    const Tensor& tensor = *tensors_[index];
    const size_t by_sample = by_sample_.try_emplace(Sample(tensor), index).first->second;
    if (by_sample == index || SameTensor(*tensors_[by_sample], tensor)) return by_sample;
    // Comparing each pair of tensors that look alike would take quadratic time.
    const size_t by_hash = by_hash_.try_emplace({by_sample, HashAllBytes(tensor)}, index).first->second;
    return by_hash == index || SameTensor(*tensors_[by_hash], tensor) ? by_hash : index;
  }

  std::span<const Tensor* const> tensors_;
  SmallTensorReader reader_;
  absl::flat_hash_map<ShapeKey, int> shape_counts_;
  absl::flat_hash_map<std::pair<std::pair<const Tensor*, int64_t>, ShapeKey>, size_t> by_place_;
  absl::flat_hash_map<uint64_t, size_t> by_sample_;
  absl::flat_hash_map<std::pair<size_t, uint64_t>, size_t> by_hash_;
};

int64_t NextOffset(const FileImage& file, int64_t tensor_bytes) {
  const int64_t alignment = tensor_bytes >= kLargeTensorBytes ? kLargeAlignment : kSmallAlignment;
  return (file.size + alignment - 1) / alignment * alignment;
}

// Deals tensors into files, in order.
class Packer {
 public:
  Packer(const Storage& storage, int64_t total_bytes, int64_t num_tensors, DataLayout& layout)
      : storage_(storage), total_bytes_(total_bytes), tensors_left_(num_tensors), layout_(layout) {}

  Placement Add(const StoredTensor& stored) {
    const int64_t size = stored.tensor->num_bytes();
    if (layout_.files.empty() || StartsFile(size)) {
      layout_.suffixes.push_back(NextSuffix(stored));
      layout_.files.emplace_back();
    }
    FileImage& file = layout_.files.back();
    const int64_t offset = NextOffset(file, size);
    file.Put(offset, stored.tensor, 0, size);
    done_bytes_ += size;
    --tensors_left_;
    return {static_cast<int>(layout_.files.size()) - 1, offset};
  }

 private:
  bool StartsFile(int64_t size) const {
    if (storage_.layout != Storage::Layout::kShards) return storage_.layout == Storage::Layout::kFilePerTensor;
    if (storage_.max_shard_bytes > 0) return NextOffset(layout_.files.back(), size) + size > storage_.max_shard_bytes;
    // A given number of shards, of about one size: a tensor goes where its middle falls.
    const int64_t started = std::ssize(layout_.files);
    if (started >= storage_.shard_count) return false;
    return tensors_left_ <= storage_.shard_count - started ||
           done_bytes_ + size / 2 >= total_bytes_ / storage_.shard_count * started;
  }

  std::string NextSuffix(const StoredTensor& stored) {
    const size_t index = layout_.files.size();
    if (storage_.layout != Storage::Layout::kFilePerTensor) return index == 0 ? "" : absl::StrCat("_", index);
    // Safe on every file system, those that ignore case included. onnx refuses any name with "..".
    std::string suffix = "." + (stored.value ? stored.value->name.substr(0, kMaxSuffixLength) : "tensor");
    for (size_t i = 1; i < suffix.size(); ++i) {
      const bool lone_dot = suffix[i] == '.' && suffix[i - 1] != '.' && i + 1 < suffix.size();
      if (!absl::ascii_isalnum(suffix[i]) && !lone_dot) suffix[i] = '_';
    }
    // No suffix has a hyphen of its own.
    return lowercase_suffixes_.insert(absl::AsciiStrToLower(suffix)).second ? suffix : absl::StrCat(suffix, "-", index);
  }

  const Storage& storage_;
  int64_t total_bytes_;
  int64_t done_bytes_ = 0;
  int64_t tensors_left_;
  DataLayout& layout_;
  absl::flat_hash_set<std::string> lowercase_suffixes_;
};

}  // namespace

DataLayout PlanDataLayout(std::span<const StoredTensor> tensors, const Storage& storage, bool last_resort) {
  DataLayout layout;
  layout.placements.resize(tensors.size());
  if (storage.layout == Storage::Layout::kInline) return layout;

  std::vector<size_t> indices;
  std::vector<const Tensor*> external;
  for (size_t i = 0; i < tensors.size(); ++i) {
    // Runtimes fail on an empty tensor at the end of a file.
    if (tensors[i].tensor->num_bytes() < std::max<int64_t>(storage.min_external_bytes, 1)) continue;
    if (!last_resort && MustStayInline(tensors[i])) continue;
    indices.push_back(i);
    external.push_back(tensors[i].tensor.get());
  }

  TwinFinder twins(external);
  std::vector<size_t> firsts;
  int64_t distinct_bytes = 0;
  int64_t num_distinct = 0;
  for (size_t i = 0; i < external.size(); ++i) {
    if (firsts.emplace_back(twins.FindFirst(i)) != i) continue;
    distinct_bytes += external[i]->num_bytes();
    ++num_distinct;
  }

  Packer packer(storage, distinct_bytes, num_distinct, layout);
  for (size_t i = 0; i < external.size(); ++i) {
    layout.placements[indices[i]] =
        firsts[i] == i ? packer.Add(tensors[indices[i]]) : layout.placements[indices[firsts[i]]];
  }
  return layout;
}

}  // namespace ortopt
