// Kernels that pick or place elements by index. Each works out offsets into the data, and then copies runs of bytes.
#include <algorithm>
#include <cmath>

#include "graph/elements.h"
#include "graph/eval/kernel.h"
#include "graph/tensor_ops.h"

namespace ortopt::eval {
namespace {

// Up to this many indices, Gather slices, and so reads no more of a large table than it needs.
constexpr int64_t kMaxSlices = 64;

// Runs of `length` elements in the data, and the shape that they make together.
struct Runs {
  Ints offsets;
  int64_t length = 1;
  Ints dims;
};

bool CanHold(const Ints& dims) { return CountElements(dims).value_or(INT64_MAX) <= kMaxHeldElements; }

std::optional<std::string> HeldBytes(const TensorPtr& tensor) {
  if (ElementSize(tensor->dtype()) == 0 || !CanHold(tensor->dims())) return std::nullopt;
  absl::StatusOr<std::string> bytes = ReadBytes(*tensor);
  return bytes.ok() ? std::optional(*std::move(bytes)) : std::nullopt;
}

// Counts a negative index from the end. False if it is out of range.
bool Wrap(int64_t& index, int64_t size) {
  if (index < 0) index += size;
  return index >= 0 && index < size;
}

// Steps to the next position in row-major order.
void Advance(Ints& position, const Ints& dims) {
  for (int64_t i = std::ssize(dims) - 1; i >= 0 && ++position[i] == dims[i]; --i) position[i] = 0;
}

TensorPtr Picked(const TensorPtr& data, const std::optional<Runs>& runs) {
  const std::optional<std::string> source = runs && CanHold(runs->dims) ? HeldBytes(data) : std::nullopt;
  if (!source) return nullptr;
  const int64_t size = ElementSize(data->dtype());
  std::string bytes;
  for (const int64_t offset : runs->offsets) bytes.append(*source, offset * size, runs->length * size);
  return TensorFromBytes(data->dtype(), runs->dims, std::move(bytes));
}

// `shape` takes the place of the axis.
TensorPtr Gathered(const TensorPtr& data, int axis, Ints indices, const Ints& shape) {
  const int64_t size = data->dims()[axis];
  Runs runs = {{}, Product(data->dims(), axis + 1), data->dims()};
  runs.dims.insert(runs.dims.erase(runs.dims.begin() + axis), shape.begin(), shape.end());
  if (!CountElements(runs.dims) || !std::ranges::all_of(indices, [=](int64_t& index) { return Wrap(index, size); })) {
    return nullptr;
  }
  if (CountElements(runs.dims) == 0) return Zeros(data->dtype(), runs.dims);

  std::vector<TensorPtr> slices;
  size_t next = 0;
  while (next < indices.size() && std::ssize(slices) < kMaxSlices) {
    const size_t first = next++;
    while (next < indices.size() && indices[next] == indices[next - 1] + 1) ++next;
    slices.push_back(Sliced(data, axis, indices[first], static_cast<int64_t>(next - first)));
  }
  if (next == indices.size()) return Reshaped(Concatenated(slices, axis), runs.dims);

  if (!CanHold(runs.dims)) return nullptr;
  for (int64_t outer = 0, count = Product(data->dims(), 0, axis); outer < count; ++outer) {
    for (const int64_t index : indices) runs.offsets.push_back((outer * size + index) * runs.length);
  }
  return Picked(data, runs);
}

Outputs Gather(const Call& call) {
  const std::optional<int> axis = call.GetAxis(call.input(0)->rank());
  std::optional<Ints> indices = HeldInts(call.input(1));
  return axis && indices ? Gathered(call.input(0), *axis, *std::move(indices), call.input(1)->dims()) : nullptr;
}

Outputs Compress(const Call& call) {
  const TensorPtr data = call.Has("axis") ? call.input(0) : Reshaped(call.input(0), {call.input(0)->num_elements()});
  const std::optional<int> axis = call.Has("axis") ? call.GetAxis(data->rank()) : 0;
  const std::optional<Ints> condition = call.GetInts("condition");
  if (!data || !axis || !condition) return {};
  Ints indices = Iota(std::min(std::ssize(*condition), data->dims()[*axis]));
  std::erase_if(indices, [&](int64_t index) { return (*condition)[index] == 0; });
  return Gathered(data, *axis, indices, {std::ssize(indices)});
}

// For GatherElements and ScatterElements.
std::optional<Runs> ElementRuns(const Call& call) {
  const Ints& dims = call.input(0)->dims();
  const std::optional<int> axis = call.GetAxis(call.input(0)->rank());
  std::optional<Ints> indices = HeldInts(call.input(1));
  Runs runs = {{}, 1, call.input(1)->dims()};
  if (!axis || !indices || runs.dims.size() != dims.size()) return std::nullopt;
  Ints position(dims.size());
  for (const int64_t index : *indices) {
    int64_t offset = 0;
    for (int i = 0; i < std::ssize(dims); ++i) {
      int64_t at = i == *axis ? index : position[i];
      if (!Wrap(at, dims[i])) return std::nullopt;
      offset = offset * dims[i] + at;
    }
    runs.offsets.push_back(offset);
    Advance(position, runs.dims);
  }
  return runs;
}

// For GatherND and ScatterND.
std::optional<Runs> TupleRuns(const Call& call) {
  const Ints& dims = call.input(0)->dims();
  const Ints& index_dims = call.input(1)->dims();
  const int64_t batch_rank = call.GetInt("batch_dims").value_or(0);
  const std::optional<Ints> indices = HeldInts(call.input(1));
  if (!indices || batch_rank < 0 || batch_rank >= std::ssize(index_dims)) return std::nullopt;
  const int64_t depth = index_dims.back();
  if (depth < 1 || batch_rank + depth > std::ssize(dims) ||
      !std::equal(dims.begin(), dims.begin() + batch_rank, index_dims.begin())) {
    return std::nullopt;
  }
  Runs runs = {{}, Product(dims, batch_rank + depth), {index_dims.begin(), index_dims.end() - 1}};
  runs.dims.insert(runs.dims.end(), dims.begin() + batch_rank + depth, dims.end());
  const int64_t per_batch = Product(index_dims, batch_rank);
  for (int64_t first = 0; first < std::ssize(*indices); first += depth) {
    int64_t offset = first / per_batch;
    for (int64_t i = 0; i < depth; ++i) {
      int64_t at = (*indices)[first + i];
      if (!Wrap(at, dims[batch_rank + i])) return std::nullopt;
      offset = offset * dims[batch_rank + i] + at;
    }
    runs.offsets.push_back(offset * runs.length);
  }
  return runs;
}

// The updates that land on one place are combined in order. Integers are folded only while a double is exact.
TensorPtr ScatteredWith(std::string_view reduction, const TensorPtr& data, const TensorPtr& updates, const Runs& runs) {
  const DType dtype = data->dtype();
  std::optional<std::vector<double>> values = HeldDoubles(data);
  const std::optional<std::vector<double>> changes = HeldDoubles(updates);
  const auto exact = [=](double value) {
    return IsFloat(dtype) ? !std::isnan(value) : std::abs(value) < kExactIntegerLimit && FitsInteger(value, dtype);
  };
  const bool known = reduction == "add" || reduction == "mul" || reduction == "max" || reduction == "min";
  if (!known || !values || !changes || !std::ranges::all_of(*values, exact)) return nullptr;
  for (int64_t i = 0; i < std::ssize(*changes); ++i) {
    double& value = (*values)[runs.offsets[i / runs.length] + i % runs.length];
    const double change = (*changes)[i];
    value = reduction == "add"   ? value + change
            : reduction == "mul" ? value * change
            : reduction == "max" ? std::max(value, change)
                                 : std::min(value, change);
    if (!exact(change) || !exact(value)) return nullptr;
  }
  return TensorFromDoubles(dtype, data->dims(), *values);
}

Outputs Scatter(const Call& call, const std::optional<Runs>& runs) {
  const TensorPtr data = call.input(0);
  if (!runs || runs->dims != call.input(2)->dims()) return {};
  const std::string_view reduction = call.node.GetString("reduction");
  if (!reduction.empty() && reduction != "none") return ScatteredWith(reduction, data, call.input(2), *runs);

  std::optional<std::string> bytes = HeldBytes(data);
  const std::optional<std::string> updates = HeldBytes(call.input(2));
  if (!bytes || !updates) return {};
  const int64_t size = ElementSize(data->dtype());
  const int64_t run = runs->length * size;
  for (size_t i = 0; i < runs->offsets.size(); ++i) {
    bytes->replace(runs->offsets[i] * size, run, *updates, i * run, run);
  }
  // Which of two different updates to one place wins is undefined.
  for (size_t i = 0; i < runs->offsets.size(); ++i) {
    if (bytes->compare(runs->offsets[i] * size, run, *updates, i * run, run) != 0) return {};
  }
  return TensorFromBytes(data->dtype(), data->dims(), *std::move(bytes));
}

Outputs NonZero(const Call& call) {
  const Ints& dims = call.input(0)->dims();
  const std::optional<Ints> set = HeldInts(Converted(call.input(0), DType::kBool));
  // For a scalar, ONNX Runtime and ONNX disagree on the shape.
  if (!set || dims.empty()) return {};
  const Ints result_dims = {std::ranges::count(*set, 1), std::ssize(dims)};
  if (!CanHold(result_dims)) return {};
  Ints found;
  Ints position(dims.size());
  for (const int64_t is_set : *set) {
    if (is_set != 0) found.insert(found.end(), position.begin(), position.end());
    Advance(position, dims);
  }
  return Transposed(TensorFromInts(DType::kInt64, result_dims, found), {1, 0});
}

Outputs OneHot(const Call& call) {
  const TensorPtr off_and_on = call.input(2);
  const std::optional<int> axis = call.GetAxis(call.input(0)->rank() + 1);
  const std::optional<std::vector<double>> indices = HeldDoubles(call.input(0));
  const double depth = std::trunc(call.GetFloat("depth").value_or(0));
  if (!axis || !indices || !(depth >= 1 && depth <= kMaxHeldElements) || off_and_on->dims() != Ints{2}) return {};
  Ints dims = call.input(0)->dims();
  const int64_t inner = Product(dims, *axis);
  dims.insert(dims.begin() + *axis, static_cast<int64_t>(depth));
  if (!CanHold(dims)) return {};
  std::string hot(*CountElements(dims), '\0');
  for (int64_t i = 0; i < std::ssize(*indices); ++i) {
    const double index = (*indices)[i];
    // Negative indices count from the end only from opset 11 on, and runtimes differ on fractions.
    if (index != std::trunc(index) || (index < 0 && call.node.op().signature->since_version < 11)) return {};
    if (index < -depth || index >= depth) continue;
    hot[(i / inner * dims[*axis] + static_cast<int64_t>(index < 0 ? index + depth : index)) * inner + i % inner] = 1;
  }
  return Selected(TensorFromBytes(DType::kBool, dims, std::move(hot)), Sliced(off_and_on, 0, 1, 1),
                  Sliced(off_and_on, 0, 0, 1));
}

}  // namespace

void AddIndexingKernels(KernelTable& table) {
  table["Gather"] = Gather;
  table["Compress"] = Compress;
  table["GatherElements"] = [](const Call& call) { return Picked(call.input(0), ElementRuns(call)); };
  table["GatherND"] = [](const Call& call) { return Picked(call.input(0), TupleRuns(call)); };
  table["Scatter"] = table["ScatterElements"] = [](const Call& call) { return Scatter(call, ElementRuns(call)); };
  table["ScatterND"] = [](const Call& call) { return Scatter(call, TupleRuns(call)); };
  table["NonZero"] = NonZero;
  table["OneHot"] = OneHot;
}

}  // namespace ortopt::eval
