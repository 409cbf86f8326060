// Kernels that make, move or repeat elements. Nearly all give lazy tensors.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "graph/eval/kernel.h"
#include "graph/tensor_ops.h"

namespace ortopt::eval {
namespace {

Outputs ShapeOf(const Call& call) {
  const Ints& dims = call.input(0)->dims();
  const int64_t rank = std::ssize(dims);
  const auto clamp = [=](int64_t axis) { return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank); };
  const int64_t start = clamp(call.GetInt("start").value_or(0));
  const int64_t count = std::max<int64_t>(clamp(call.GetInt("end").value_or(rank)) - start, 0);
  return TensorFromInts(DType::kInt64, {count}, std::span(dims).subspan(start, count));
}

Outputs Reshape(const Call& call) {
  const TensorPtr data = call.input(0);
  std::optional<Ints> dims = call.GetInts("shape");
  if (!dims || call.input(1)->rank() != 1) return {};
  for (int i = 0; i < std::ssize(*dims); ++i) {
    if ((*dims)[i] != 0 || call.GetFlag("allowzero")) continue;
    if (i >= data->rank()) return {};
    (*dims)[i] = data->dims()[i];
  }
  if (const auto rest = std::ranges::find(*dims, -1); rest != dims->end()) {
    *rest = 1;
    const int64_t others = CountElements(*dims).value_or(0);
    if (others == 0) return {};
    *rest = data->num_elements() / others;
  }
  return CountElements(*dims) == data->num_elements() ? Reshaped(data, *dims) : nullptr;
}

Outputs Flatten(const Call& call) {
  const TensorPtr data = call.input(0);
  const std::optional<int> axis = call.GetInt("axis") == data->rank() ? data->rank() : call.GetAxis(data->rank());
  return axis ? Reshaped(data, {Product(data->dims(), 0, *axis), Product(data->dims(), *axis)}) : nullptr;
}

Outputs Squeeze(const Call& call) {
  const TensorPtr data = call.input(0);
  const std::optional<Ints> axes = call.GetAxes(data->rank(), Ints());
  // Runtimes disagree on whether an empty list means none or all.
  if (!axes || (axes->empty() && call.Has("axes"))) return {};
  Ints dims;
  for (int i = 0; i < data->rank(); ++i) {
    const bool dropped = axes->empty() ? data->dims()[i] == 1 : std::ranges::count(*axes, i) > 0;
    if (!dropped) dims.push_back(data->dims()[i]);
    if (dropped && data->dims()[i] != 1) return {};
  }
  return Reshaped(data, dims);
}

Outputs Unsqueeze(const Call& call) {
  Ints dims = call.input(0)->dims();
  std::optional<Ints> axes = call.GetInts("axes");
  if (axes) axes = call.GetAxes(static_cast<int>(dims.size() + axes->size()));
  if (!axes) return {};
  std::ranges::sort(*axes);
  for (const int64_t axis : *axes) dims.insert(dims.begin() + axis, 1);
  return Reshaped(call.input(0), dims);
}

Outputs Transpose(const Call& call) {
  const Ints all = Iota(call.input(0)->rank());
  const Ints perm = call.GetInts("perm").value_or(Ints(all.rbegin(), all.rend()));
  return std::ranges::is_permutation(perm, all) ? Transposed(call.input(0), perm) : nullptr;
}

Outputs Slice(const Call& call) {
  TensorPtr data = call.input(0);
  const Ints dims = data->dims();
  const std::optional<Ints> starts = call.GetInts("starts");
  const std::optional<Ints> ends = call.GetInts("ends");
  if (!starts || !ends) return {};
  const size_t count = starts->size();
  const std::optional<Ints> axes = call.GetAxes(data->rank(), Iota(std::ssize(*starts)));
  const std::optional<Ints> steps = call.Has("steps") ? call.GetInts("steps") : Ints(count, 1);
  if (!axes || !steps || ends->size() != count || axes->size() != count || steps->size() != count) return {};
  for (size_t i = 0; i < count; ++i) {
    const int64_t size = dims[(*axes)[i]];
    const int64_t step = std::clamp((*steps)[i], -size - 1, size + 1);
    // Going backward, ONNX Runtime reads the largest integer as "to the front", and ONNX as "nothing".
    if (step == 0 || (step < 0 && ((*ends)[i] == INT64_MAX || (*ends)[i] == INT32_MAX))) return {};
    if (size == 0) continue;
    const auto place = [=](int64_t at, int64_t low) {
      return std::clamp(at < 0 ? at + size : at, low, step > 0 ? size : size - 1);
    };
    const int64_t start = place((*starts)[i], 0);
    const int64_t end = place((*ends)[i], step > 0 ? 0 : -1);
    const int64_t length = std::max<int64_t>((end - start + step + (step > 0 ? -1 : 1)) / step, 0);
    data = Sliced(data, static_cast<int>((*axes)[i]), start, length, step);
  }
  return data;
}

Outputs Concat(const Call& call) {
  const std::optional<int> axis = call.GetAxis(call.input(0)->rank());
  if (!axis) return {};
  Ints dims = call.input(0)->dims();
  for (const TensorPtr& part : call.inputs) {
    if (part->rank() != std::ssize(dims)) return {};
    dims[*axis] = part->dims()[*axis];
    if (part->dims() != dims) return {};
  }
  return Concatenated({call.inputs.begin(), call.inputs.end()}, *axis);
}

Outputs Split(const Call& call) {
  const TensorPtr data = call.input(0);
  const std::optional<int> axis = call.GetAxis(data->rank());
  const int64_t count = std::ssize(call.node.outputs());
  if (!axis || count == 0) return {};
  const int64_t size = data->dims()[*axis];
  Ints sizes(count, (size + count - 1) / count);
  if (call.GetInt("num_outputs") == count) sizes.back() = size - (count - 1) * sizes[0];
  if (call.Has("split")) sizes = call.GetInts("split").value_or(Ints());
  std::vector<TensorPtr> parts;
  int64_t start = 0;
  for (const int64_t length : sizes) {
    if (length < 0 || length > size - start) return {};
    parts.push_back(Sliced(data, *axis, start, length));
    start += length;
  }
  return start == size ? parts : Outputs();
}

Outputs Expand(const Call& call) {
  std::optional<Ints> dims = call.GetInts("shape");
  if (dims) dims = BroadcastDims(call.input(0)->dims(), *dims);
  return dims ? Expanded(call.input(0), *dims) : nullptr;
}

Outputs Tile(const Call& call) {
  const TensorPtr data = call.input(0);
  const std::optional<Ints> repeats = call.GetInts("repeats");
  if (!repeats || std::ssize(*repeats) != data->rank()) return {};
  Ints spaced;
  Ints repeated;
  for (int i = 0; i < data->rank(); ++i) {
    spaced.insert(spaced.end(), {1, data->dims()[i]});
    repeated.insert(repeated.end(), {(*repeats)[i], data->dims()[i]});
  }
  if (!CountElements(repeated)) return {};
  Ints dims = data->dims();
  for (int i = 0; i < data->rank(); ++i) dims[i] *= (*repeats)[i];
  return Reshaped(Expanded(Reshaped(data, spaced), repeated), dims);
}

// What Pad puts before or after `data` along one axis.
TensorPtr Border(const TensorPtr& data, int axis, int64_t count, bool after, std::string_view mode,
                 const TensorPtr& fill) {
  const int64_t size = data->dims()[axis];
  Ints dims = data->dims();
  dims[axis] = count;
  if (mode == "constant" || count == 0) return Expanded(fill, dims);
  if (mode == "edge" && size > 0) return Expanded(Sliced(data, axis, after ? size - 1 : 0, 1), dims);
  if (mode == "reflect" && count < size) return Sliced(data, axis, after ? size - 2 : count, count, -1);
  if (mode == "wrap" && count <= size) return Sliced(data, axis, after ? 0 : size - count, count);
  return nullptr;
}

Outputs Pad(const Call& call) {
  TensorPtr data = call.input(0);
  const std::string_view mode = call.node.GetString("mode");
  const std::optional<Ints> pads = call.GetInts("pads");
  const std::optional<Ints> axes = call.GetAxes(data->rank(), Iota(data->rank()));
  TensorPtr fill = call.input(2) ? call.input(2) : Zeros(data->dtype(), {});
  if (const auto* value = call.node.Get<float>("value")) fill = TensorFromDoubles(data->dtype(), {}, {{*value}});
  if (!pads || !axes || pads->size() != 2 * axes->size() || !fill || fill->num_elements() != 1) return {};
  fill = Reshaped(fill, {});
  for (size_t i = 0; i < axes->size() && data; ++i) {
    const int axis = static_cast<int>((*axes)[i]);
    const int64_t size = data->dims()[axis];
    const int64_t before = (*pads)[i];
    const int64_t after = (*pads)[i + axes->size()];
    if (before == 0 && after == 0) continue;
    if (std::min(before, after) < (mode == "constant" ? -size : 0)) return {};
    const int64_t start = std::max<int64_t>(-before, 0);
    const int64_t kept = size - start + std::min<int64_t>(after, 0);
    if (kept < 0) return {};
    data = Concatenated(
        {Border(data, axis, std::max<int64_t>(before, 0), false, mode, fill), Sliced(data, axis, start, kept),
         Border(data, axis, std::max<int64_t>(after, 0), true, mode, fill)},
        axis);
  }
  return data;
}

// DepthToSpace and SpaceToDepth.
Outputs MoveBlocks(const Call& call) {
  const TensorPtr data = call.input(0);
  const int64_t block = call.GetInt("blocksize").value_or(0);
  if (data->rank() != 4 || data->num_elements() == 0 || block < 1 || block > INT32_MAX) return {};
  const auto [n, c, h, w] = std::tuple(data->dims()[0], data->dims()[1], data->dims()[2], data->dims()[3]);
  const bool channel_first = call.node.GetString("mode") == "CRD";
  if (call.node.Is("SpaceToDepth")) {
    if (h % block != 0 || w % block != 0) return {};
    const TensorPtr split = Reshaped(data, {n, c, h / block, block, w / block, block});
    return Reshaped(Transposed(split, channel_first ? Ints{0, 1, 3, 5, 2, 4} : Ints{0, 3, 5, 1, 2, 4}),
                    {n, c * block * block, h / block, w / block});
  }
  if (c % (block * block) != 0) return {};
  const int64_t depth = c / (block * block);
  const TensorPtr moved = channel_first
                              ? Transposed(Reshaped(data, {n, depth, block, block, h, w}), {0, 1, 4, 2, 5, 3})
                              : Transposed(Reshaped(data, {n, block, block, depth, h, w}), {0, 3, 4, 1, 5, 2});
  return Reshaped(moved, {n, depth, h * block, w * block});
}

Outputs ConstantOfShape(const Call& call) {
  const std::optional<Ints> dims = call.GetInts("input");
  const auto* value = call.node.Get<TensorPtr>("value");
  if (!dims || call.input(0)->rank() != 1 || (value && (*value)->num_elements() != 1)) return {};
  return value ? Expanded(Reshaped(*value, {}), *dims) : Zeros(DType::kFloat, *dims);
}

Outputs Range(const Call& call) {
  const DType dtype = call.input(0)->dtype();
  const std::optional<double> start = call.GetFloat("start");
  const std::optional<double> limit = call.GetFloat("limit");
  const std::optional<double> delta = call.GetFloat("delta");
  if (!start || !limit || !delta || *delta == 0) return {};
  const double steps = std::ceil((*limit - *start) / *delta);
  if (!(std::abs(*start) + std::abs(*limit) + std::abs(steps) < kExactIntegerLimit)) return {};
  const int64_t count = std::max<int64_t>(static_cast<int64_t>(steps), 0);
  if (IsInteger(dtype)) {
    const TensorPtr offsets = Multiplied(Converted(Counting(count), dtype), Reshaped(call.input(2), {}));
    return Added(offsets, Reshaped(call.input(0), {}));
  }
  if (count > kMaxHeldElements || (dtype != DType::kFloat && dtype != DType::kDouble)) return {};
  // Older releases of ONNX Runtime round the distance to float, which can change the count.
  if (dtype == DType::kFloat && std::ceil(static_cast<float>(*limit - *start) / *delta) != steps) return {};
  // Rounding builds up from step to step, as it does in ONNX Runtime.
  std::vector<double> values(count, *start);
  for (int64_t i = 1; i < count; ++i) {
    const double next = values[i - 1] + *delta;
    values[i] = dtype == DType::kFloat ? static_cast<float>(next) : next;
  }
  return TensorFromDoubles(dtype, {count}, values);
}

// A bool matrix: whether column - row is within [low, high].
TensorPtr Band(int64_t rows, int64_t columns, int64_t low, int64_t high) {
  return Mapped(DType::kBool, {Reshaped(Counting(rows), {rows, 1}), Counting(columns)},
                [=](auto in, std::byte* out, int64_t count) {
                  for (int64_t i = 0; i < count; ++i) {
                    int64_t row = 0;
                    int64_t column = 0;
                    std::memcpy(&row, in[0] + i * sizeof(row), sizeof(row));
                    std::memcpy(&column, in[1] + i * sizeof(column), sizeof(column));
                    out[i] = std::byte{low <= column - row && column - row <= high};
                  }
                });
}

Outputs Trilu(const Call& call) {
  const TensorPtr data = call.input(0);
  const std::optional<int64_t> k = call.Has("k") ? call.GetInt("k") : 0;
  if (!k || data->rank() < 2) return {};
  const bool upper = call.GetFlag("upper");
  const TensorPtr kept =
      Band(data->dims()[data->rank() - 2], data->dims().back(), upper ? *k : INT64_MIN, upper ? INT64_MAX : *k);
  return Selected(kept, data, Zeros(data->dtype(), {}));
}

Outputs EyeLike(const Call& call) {
  const TensorPtr data = call.input(0);
  const int64_t k = call.GetInt("k").value_or(0);
  const auto dtype = static_cast<DType>(call.GetInt("dtype").value_or(static_cast<int64_t>(data->dtype())));
  return data->rank() == 2 ? Converted(Band(data->dims()[0], data->dims()[1], k, k), dtype) : nullptr;
}

}  // namespace

void AddMovementKernels(KernelTable& table) {
  table["Identity"] = [](const Call& call) { return call.input(0); };
  table["Size"] = [](const Call& call) { return TensorFromInts(DType::kInt64, {}, {{call.input(0)->num_elements()}}); };
  table["Shape"] = ShapeOf;
  table["Reshape"] = Reshape;
  table["Flatten"] = Flatten;
  table["Squeeze"] = Squeeze;
  table["Unsqueeze"] = Unsqueeze;
  table["Transpose"] = Transpose;
  table["Slice"] = Slice;
  table["Concat"] = Concat;
  table["Split"] = Split;
  table["Expand"] = Expand;
  table["Tile"] = Tile;
  table["Pad"] = Pad;
  table["DepthToSpace"] = table["SpaceToDepth"] = MoveBlocks;
  table["ConstantOfShape"] = ConstantOfShape;
  table["Range"] = Range;
  table["Trilu"] = Trilu;
  table["EyeLike"] = EyeLike;
}

}  // namespace ortopt::eval
