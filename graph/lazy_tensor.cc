#include "graph/lazy_tensor.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "absl/status/status_macros.h"
#include "graph/elements.h"

namespace ortopt {
namespace {

// Fits a core's cache, so that staging costs little.
constexpr int64_t kMaxStagedBytes = 512 << 10;
// Reading through a gap this small is cheaper than another system call.
constexpr int64_t kMaxGapBytes = 2 << 10;
constexpr int64_t kPieceBytes = 2 << 20;
constexpr int64_t kTileBytes = 8 << 20;
constexpr int64_t kTileRunBytes = 4 << 10;  // Along the stored axis.
constexpr int64_t kTransposeBlock = 16;

// One level of a strided copy. Strides are in bytes.
struct Loop {
  int64_t count;
  int64_t in;
  int64_t out;
};
using Loops = absl::InlinedVector<Loop, 4>;

// Orders the loops as the source lies, outermost first, and joins those that are contiguous on both sides.
Loops Simplified(Loops loops) {
  std::ranges::sort(loops, [](const Loop& a, const Loop& b) {
    // Repeats go outside.
    const auto key = [](const Loop& loop) { return std::tuple(loop.in == 0, loop.in, loop.out); };
    return key(a) > key(b);
  });
  Loops result;
  for (const Loop& loop : loops) {
    if (loop.count == 1) continue;
    if (!result.empty() && result.back().in == loop.in * loop.count && result.back().out == loop.out * loop.count) {
      result.back() = {result.back().count * loop.count, loop.in, loop.out};
    } else {
      result.push_back(loop);
    }
  }
  return result;
}

// Calls `visit(in, out)` with the offsets of each iteration, until it returns false.
bool ForEachOffset(std::span<const Loop> loops, absl::FunctionRef<bool(int64_t, int64_t)> visit, int64_t in = 0,
                   int64_t out = 0) {
  if (loops.empty()) return visit(in, out);
  for (int64_t i = 0; i < loops[0].count; ++i) {
    if (!ForEachOffset(loops.subspan(1), visit, in + i * loops[0].in, out + i * loops[0].out)) return false;
  }
  return true;
}

// `inner` is the nearer to contiguous in the destination. Blocks keep the source's lines in the cache.
template <int kSize>
void CopyPlane(const std::byte* in, std::byte* out, Loop outer, Loop inner) {
  const int64_t block = inner.in > 64 ? kTransposeBlock * 4 / std::min(kSize, 4) : inner.count;
  for (int64_t first = 0; first < inner.count; first += block) {
    const int64_t count = std::min(block, inner.count - first);
    for (int64_t row = 0; row < outer.count; ++row) {
      const std::byte* from = in + row * outer.in + first * inner.in;
      std::byte* to = out + row * outer.out + first * inner.out;
      for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * inner.out, from + i * inner.in, kSize);
    }
  }
}

void CopyStrided(const std::byte* in, std::byte* out, Loops loops, int64_t size) {
  loops = Simplified(std::move(loops));
  if (loops.empty() || (loops.back().in == size && loops.back().out == size)) {
    if (!loops.empty()) size *= loops.back().count, loops.pop_back();
    ForEachOffset(loops, [&](int64_t from, int64_t to) { return std::memcpy(out + to, in + from, size), true; });
    return;
  }
  const auto nearest = std::ranges::min_element(loops, {}, [](const Loop& loop) { return std::abs(loop.out); });
  const Loop inner = *nearest;
  loops.erase(nearest);
  Loop outer = {1, 0, 0};
  if (!loops.empty()) outer = loops.back(), loops.pop_back();
  const auto copy = size == 1   ? CopyPlane<1>
                    : size == 2 ? CopyPlane<2>
                    : size == 4 ? CopyPlane<4>
                    : size == 8 ? CopyPlane<8>
                                : CopyPlane<16>;
  ForEachOffset(loops, [&](int64_t from, int64_t to) { return copy(in + from, out + to, outer, inner), true; });
}

// Reads a strided pattern through Tensor::Read, in few calls and bounded memory.
class StagedReader {
 public:
  explicit StagedReader(const Tensor& tensor) : tensor_(tensor), size_(ElementSize(tensor.dtype())) {}

  // `loops` are simplified, and none runs backward in the source.
  absl::Status Read(int64_t offset, std::byte* out, Loops loops) {
    if (loops.empty() || (loops.size() == 1 && loops[0].in == size_ && loops[0].out == size_)) {
      return tensor_.Read(offset, std::span(out, loops.empty() ? size_ : loops[0].count * size_));
    }
    // The inner loops with small gaps make one run of the source. The outer ones stack such runs in the stage.
    Loops staged = loops;
    Loops reads;
    int64_t run = size_;
    int64_t total = size_;
    for (int i = static_cast<int>(loops.size()) - 1; i >= 0; --i) {
      if (loops[i].in == 0) continue;
      if (reads.empty() && loops[i].in - run <= kMaxGapBytes) {
        total = run += (loops[i].count - 1) * loops[i].in;
      } else {
        reads.insert(reads.begin(), {loops[i].count, loops[i].in, total});
        staged[i].in = total;
        total *= loops[i].count;
      }
    }
    if (total > kMaxStagedBytes) return ReadHalves(offset, out, std::move(loops));

    if (total > capacity_) stage_ = std::make_unique_for_overwrite<std::byte[]>(capacity_ = total);
    absl::Status status;
    ForEachOffset(reads, [&](int64_t from, int64_t to) {
      status = tensor_.Read(offset + from, std::span(stage_.get() + to, run));
      return status.ok();
    });
    if (status.ok()) CopyStrided(stage_.get(), out, std::move(staged), size_);
    return status;
  }

 private:
  absl::Status ReadHalves(int64_t offset, std::byte* out, Loops loops) {
    Loop& outer = *std::ranges::max_element(loops, {}, &Loop::in);
    const int64_t count = outer.count;
    const int64_t half = outer.count = count / 2;
    ABSL_RETURN_IF_ERROR(Read(offset, out, Simplified(loops)));
    outer.count = count - half;
    return Read(offset + half * outer.in, out + half * outer.out, Simplified(loops));
  }

  const Tensor& tensor_;
  int64_t size_;
  std::unique_ptr<std::byte[]> stage_;
  int64_t capacity_ = 0;
};

absl::Status ReadRegionAsBytes(const Tensor& tensor, const Region& region) {
  const int64_t size = ElementSize(tensor.dtype());
  int64_t offset = 0;
  std::byte* out = region.out;
  Loops loops;
  int64_t stride = size;
  for (int i = tensor.rank() - 1; i >= 0; stride *= tensor.dims()[i--]) {
    const Region::Axis& axis = region.axes[i];
    offset += axis.start * stride;
    if (axis.count == 1) continue;
    Loop loop = {axis.count, axis.step * stride, axis.out_stride};
    if (loop.in < 0) {
      offset += (loop.count - 1) * loop.in;
      out += (loop.count - 1) * loop.out;
      loop = {loop.count, -loop.in, -loop.out};
    }
    loops.push_back(loop);
  }
  if (!tensor.data()) return StagedReader(tensor).Read(offset, out, Simplified(std::move(loops)));
  CopyStrided(tensor.data() + offset, out, std::move(loops), size);
  return absl::OkStatus();
}

// The longest region that starts at element `first` and holds the next elements, at most `count` of them.
Region LeadingRegion(const Ints& dims, int64_t first, int64_t count) {
  Region region;
  region.axes.resize(dims.size());
  bool whole_so_far = true;
  for (int i = static_cast<int>(dims.size()) - 1; i >= 0; --i) {
    Region::Axis& axis = region.axes[i];
    axis.start = first % dims[i];
    if (whole_so_far) axis.count = std::clamp<int64_t>(count, 1, dims[i] - axis.start);
    whole_so_far = whole_so_far && axis.count == dims[i];
    first /= dims[i];
    count /= dims[i];
  }
  return region;
}

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A reshape has the same bytes as its source, whose axes tell how they are best produced.
const Tensor& WithoutReshape(const Tensor& tensor) {
  const Tensor* source = tensor.alias().first;
  return source && source->num_bytes() == tensor.num_bytes() ? *source : tensor;
}

// The size of a tile along each axis; empty if plain ranges of bytes will do.
Ints TileDims(const Tensor& tensor) {
  const int stored = StoredAxisOf(tensor);
  const int64_t size = ElementSize(tensor.dtype());
  if (stored >= tensor.rank() - 1 || size == 0 || tensor.num_bytes() <= kPieceBytes) return {};
  Ints tile(tensor.rank());
  const int64_t row_bytes = *CountElements(std::span(tensor.dims()).subspan(stored + 1)) * size;
  tile[stored] = std::min(tensor.dims()[stored], std::max(kTileRunBytes / size, kPieceBytes / row_bytes));
  int64_t room = kTileBytes / size / tile[stored];
  for (int i = tensor.rank() - 1; i >= 0; --i) {
    if (i == stored) continue;
    tile[i] = std::clamp<int64_t>(room, 1, tensor.dims()[i]);
    room /= tile[i];
  }
  return tile;
}

Region TileAt(const Tensor& source, const Ints& tile, int64_t index) {
  Region region;
  region.axes.resize(source.rank());
  for (int i = source.rank() - 1; i >= 0; --i) {
    const int64_t tiles = CeilDiv(source.dims()[i], tile[i]);
    region.axes[i].start = index % tiles * tile[i];
    region.axes[i].count = std::min(tile[i], source.dims()[i] - region.axes[i].start);
    index /= tiles;
  }
  return region;
}

}  // namespace

int64_t Region::num_elements() const {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.count;
  return count;
}

Region Region::PackedInto(std::byte* buffer, int64_t element_size) const {
  Region packed = {axes, buffer};
  for (auto axis = packed.axes.rbegin(); axis != packed.axes.rend(); ++axis) {
    axis->out_stride = element_size;
    element_size *= axis->count;
  }
  return packed;
}

Region Region::Part(int axis, int64_t first, int64_t count) const {
  Region part = *this;
  part.axes[axis].start += first * axes[axis].step;
  part.axes[axis].count = count;
  part.out += first * axes[axis].out_stride;
  return part;
}

absl::Status ReadRegion(const Tensor& tensor, const Region& region) {
  if (region.num_elements() == 0) return absl::OkStatus();
  const auto* lazy = dynamic_cast<const LazyTensor*>(&tensor);
  return lazy ? lazy->Fill(region) : ReadRegionAsBytes(tensor, region);
}

void Unpack(const std::byte* packed, int64_t element_size, const Region& region) {
  const Region source = region.PackedInto(nullptr, element_size);
  Loops loops;
  for (size_t i = 0; i < region.axes.size(); ++i) {
    loops.push_back({region.axes[i].count, source.axes[i].out_stride, region.axes[i].out_stride});
  }
  CopyStrided(packed, region.out, std::move(loops), element_size);
}

absl::Status LazyTensor::Fill(const Region& region) const { return ReadRegionAsBytes(*this, region); }

absl::Status LazyTensor::Read(int64_t offset, std::span<std::byte> out) const {
  if (offset < 0 || std::ssize(out) > num_bytes() - offset) return absl::OutOfRangeError("read past a tensor's end");
  const int64_t size = ElementSize(dtype());
  while (!out.empty()) {
    int64_t done = 0;
    if (offset % size != 0 || std::ssize(out) < size) {
      std::byte element[16];
      ABSL_RETURN_IF_ERROR(Fill(LeadingRegion(dims(), offset / size, 1).PackedInto(element, size)));
      done = std::min(size - offset % size, std::ssize(out));
      std::copy_n(element + offset % size, done, out.data());
    } else {
      const Region region = LeadingRegion(dims(), offset / size, std::ssize(out) / size).PackedInto(out.data(), size);
      ABSL_RETURN_IF_ERROR(Fill(region));
      done = region.num_elements() * size;
    }
    offset += done;
    out = out.subspan(done);
  }
  return absl::OkStatus();
}

int CostOf(const Tensor& tensor) {
  const auto* lazy = dynamic_cast<const LazyTensor*>(&tensor);
  return lazy ? lazy->cost() : 0;
}

int StoredAxisOf(const Tensor& tensor) {
  const auto* lazy = dynamic_cast<const LazyTensor*>(&tensor);
  return lazy ? lazy->stored_axis() : tensor.rank() - 1;
}

bool IsTiled(const Tensor& tensor) { return !TileDims(tensor).empty(); }

bool HaveSameTiles(const Tensor& tiled, const Tensor& other) {
  const Ints tile = TileDims(tiled);
  const int64_t size = ElementSize(tiled.dtype());
  for (int64_t index = 0; index < CountPieces(tiled); ++index) {
    const Region region = TileAt(tiled, tile, index);
    std::vector<std::byte> a(region.num_elements() * size);
    std::vector<std::byte> b(a.size());
    if (!ReadRegion(tiled, region.PackedInto(a.data(), size)).ok() ||
        !ReadRegion(other, region.PackedInto(b.data(), size)).ok() || std::memcmp(a.data(), b.data(), a.size()) != 0) {
      return false;
    }
  }
  return true;
}

int64_t CountPieces(const Tensor& tensor) {
  const Tensor& source = WithoutReshape(tensor);
  const Ints tile = TileDims(source);
  if (tile.empty()) return CeilDiv(tensor.num_bytes(), kPieceBytes);
  int64_t count = 1;
  for (int i = 0; i < source.rank(); ++i) count *= CeilDiv(source.dims()[i], tile[i]);
  return count;
}

absl::Status ProducePiece(const Tensor& tensor, int64_t index,
                          absl::FunctionRef<absl::Status(int64_t, std::span<const std::byte>)> write) {
  const Tensor& source = WithoutReshape(tensor);
  const Ints tile = TileDims(source);
  if (tile.empty()) {
    const int64_t offset = index * kPieceBytes;
    const size_t size = std::min(kPieceBytes, source.num_bytes() - offset);
    if (source.data()) return write(offset, {source.data() + offset, size});
    const auto buffer = std::make_unique_for_overwrite<std::byte[]>(size);
    ABSL_RETURN_IF_ERROR(source.Read(offset, {buffer.get(), size}));
    return write(offset, {buffer.get(), size});
  }

  const int64_t size = ElementSize(source.dtype());
  Region region = TileAt(source, tile, index);
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(region.num_elements() * size);
  region = region.PackedInto(buffer.get(), size);
  ABSL_RETURN_IF_ERROR(ReadRegion(source, region));

  Loops loops;
  int64_t offset = 0;
  int64_t stride = size;
  for (int i = source.rank() - 1; i >= 0; stride *= source.dims()[i--]) {
    offset += region.axes[i].start * stride;
    loops.push_back({region.axes[i].count, region.axes[i].out_stride, stride});
  }
  loops = Simplified(std::move(loops));
  size_t run = size;
  if (!loops.empty() && loops.back().out == size) run *= loops.back().count, loops.pop_back();
  absl::Status status;
  ForEachOffset(loops, [&](int64_t from, int64_t to) {
    status = write(offset + to, {buffer.get() + from, run});
    return status.ok();
  });
  return status;
}

}  // namespace ortopt
