// Operators that select parts of tensors, or join them.
#include <algorithm>
#include <limits>
#include <numeric>

#include "graph/infer/onnx_bridge.h"
#include "graph/infer/rules.h"

namespace ortopt {
namespace {

// The numbers of elements before, along and after an axis of a tensor with contents.
struct Blocks {
  int64_t outer = 1, size = 1, inner = 1;
};

Blocks BlocksAround(const Shape& shape, int axis) {
  const std::span<const Dim> dims = shape;
  return {ElementCount(dims.first(axis)).offset(), dims[axis].offset(), ElementCount(dims.subspan(axis + 1)).offset()};
}

// The input's contents at these positions along an axis.
Contents Take(const Facts& input, int axis, const Ints& positions) {
  Contents result;
  if (input.contents->empty()) return result;
  const auto [outer, size, inner] = BlocksAround(*input.shape, axis);
  for (int64_t block = 0; block < outer; ++block) {
    for (const int64_t position : positions) {
      const auto first = input.contents->begin() + (block * size + position) * inner;
      result.insert(result.end(), first, first + inner);
    }
  }
  return result;
}

Ints Progression(int64_t start, int64_t count, int64_t step) {
  Ints positions(count);
  for (int64_t index = 0; index < count; ++index) positions[index] = start + index * step;
  return positions;
}

void Gather(Inference& ctx, int64_t written_axis) {
  const Shape* data = ctx.shape(0);
  const Shape* indices = ctx.shape(1);
  const std::optional<int> axis = data && indices ? ctx.Axis(written_axis, data->size()) : std::nullopt;
  if (!axis) return;
  Shape& output = ctx.out().shape.emplace(data->begin(), data->begin() + *axis);
  output.insert(output.end(), indices->begin(), indices->end());
  output.insert(output.end(), data->begin() + *axis + 1, data->end());

  std::optional<Ints> positions = ctx.contents(1) ? ConstantInts(*ctx.contents(1)) : std::nullopt;
  if (!positions || positions->empty()) return;
  const Dim size = (*data)[*axis];
  if (!size.is_constant()) return ctx.RequireNonZero(size, "the size of the indexed axis");
  for (int64_t& position : *positions) {
    if (position < -size.offset() || position >= size.offset()) {
      return ctx.FailShape("index %d is out of range for size %d", position, size.offset());
    }
    if (position < 0) position += size.offset();
  }
  if (ctx.contents(0) && SmallDims(output)) ctx.out().contents = Take(ctx.in(0), *axis, *positions);
}

// A uint8 table packs several codes into each byte of its last axis.
void InferGatherBlockQuantized(Inference& ctx) {
  const Shape* data = ctx.shape(0);
  const Shape* indices = ctx.shape(1);
  const std::optional<int> axis = data && indices ? ctx.Axis(ctx.Int("gather_axis"), data->size()) : std::nullopt;
  const int64_t bits = ctx.Int("bits", 4);
  if (!axis || ctx.in(0).dtype == DType::kUnknown || bits < 1 || bits > 8) return;
  Shape output = *data;
  if (ctx.in(0).dtype == DType::kUint8) output.back() = output.back() * (8 / bits);
  output.insert(output.erase(output.begin() + *axis), indices->begin(), indices->end());
  ctx.out().shape = std::move(output);
}

void InferGatherNd(Inference& ctx) {
  const Shape* data = ctx.shape(0);
  const Shape* indices = ctx.shape(1, 1);
  if (!data || !indices || !indices->back().is_constant()) return;
  const int64_t batch = ctx.Int("batch_dims"), depth = indices->back().offset();
  if (batch < 0 || batch > std::ssize(*data) || depth > std::ssize(*data) - batch) {
    return ctx.FailShape("indices %s do not fit data %s", ToString(*indices), ToString(*data));
  }
  Shape& output = ctx.out().shape.emplace(indices->begin(), indices->end() - 1);
  output.insert(output.end(), data->begin() + batch + depth, data->end());
}

// Whether `bound` has the value `special` only where the axis is empty, so that any reading of it gives nothing.
bool OnlyIfEmpty(Inference& ctx, Dim bound, int64_t special, Dim size) {
  const auto cases = ZeroCases(special < 0 ? bound - special : special - bound);
  return cases && std::ranges::all_of(
                      *cases, [&](const Assignment& sizes) { return Assign(size, sizes) == 0 || ctx.Excludes(sizes); });
}

// A slice's bound, counted from the front but not yet clamped. Gives nothing if its sign is not known.
std::optional<Dim> FromFront(Inference& ctx, Dim bound, Dim size) {
  if (bound.is_constant() && bound.offset() >= DimPool::kMaxSize) return size;
  if (bound.is_constant() && bound.offset() < -DimPool::kMaxSize) return -1;
  if (ctx.LessOrEqual(0, bound)) return bound;
  if (ctx.LessOrEqual(bound, -1)) return bound + size;
  if (ctx.LessOrEqual(-1, bound) && OnlyIfEmpty(ctx, bound, -1, size)) return bound;
  if (ctx.LessOrEqual(bound, 0) && OnlyIfEmpty(ctx, bound, 0, size)) return bound + size;
  return std::nullopt;
}

struct Run {
  Dim start;
  Dim count;
};

std::optional<Run> SliceAxis(Inference& ctx, Dim size, Dim start, Dim end, int64_t step) {
  // Going backward, ONNX Runtime reads the largest integer as "to the beginning", and the specification does not.
  if (step < 0 && end.is_constant() && end.offset() >= std::numeric_limits<int32_t>::max()) return std::nullopt;
  const std::optional<Dim> first = FromFront(ctx, start, size), last = FromFront(ctx, end, size);
  if (!first || !last) return std::nullopt;
  const int64_t stride = std::abs(std::clamp(step, -DimPool::kMaxSize, DimPool::kMaxSize));
  Dim begin = ctx.Larger(*first, 0);
  if (step < 0) begin = ctx.Smaller(begin, size - 1);
  const Dim length = step > 0 ? ctx.Smaller(*last, size) - begin : begin - ctx.Larger(*last, -1);
  return Run{begin, FloorDiv(ctx.Larger(length, 0) + (stride - 1), stride)};
}

void InferSlice(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  if (!input) return;
  const std::optional<Contents> starts = ctx.Elements("starts"), ends = ctx.Elements("ends");
  std::optional<Ints> axes = ctx.node.GetInts("axes");
  if (!ctx.node.Has("axes") && starts) axes = Progression(0, std::ssize(*starts), 1);
  if (!axes) {
    ctx.out().shape = ctx.FreshShape(input->size());
    return;
  }
  const std::optional<Ints> steps = ctx.node.Has("steps") ? ctx.node.GetInts("steps") : Ints(axes->size(), 1);
  const bool known = starts && ends && steps && starts->size() == axes->size() && ends->size() == axes->size() &&
                     steps->size() == axes->size();
  Facts& output = ctx.out();
  output.shape = *input;
  output.contents = ctx.in(0).contents;
  for (size_t index = 0; index < axes->size(); ++index) {
    const std::optional<int> axis = ctx.Axis((*axes)[index], input->size());
    if (!axis) return;
    Dim& size = (*output.shape)[*axis];
    const int64_t step = known ? (*steps)[index] : 0;
    if (known && step == 0) ctx.FailShape("a step is 0");
    std::optional<Run> run;
    if (step != 0) {
      run = SliceAxis(ctx, ctx.Normalize(size), ctx.Normalize((*starts)[index]), ctx.Normalize((*ends)[index]), step);
    }
    if (!run || !run->start.is_constant() || !SmallDims({&run->count, 1})) output.contents.reset();
    if (output.contents) {
      output.contents = Take(output, *axis, Progression(run->start.offset(), run->count.offset(), step));
    }
    size = run ? run->count : ctx.Fresh(*axis);
  }
}

// Without `split`, the parts are equal, but from opset 18 on the last may be smaller.
std::optional<Contents> SplitSizes(Inference& ctx, Dim size) {
  std::optional<Contents> sizes = ctx.Elements("split");
  if (ctx.node.Has("split") && !(sizes && sizes->empty())) return sizes;
  const int count = ctx.num_outputs();
  if (!ctx.node.Has("num_outputs")) return Contents(count, FloorDiv(size, count));
  if (ctx.Int("num_outputs") != count) return std::nullopt;
  sizes = Contents(count, FloorDiv(size + (count - 1), count));
  sizes->back() = size - sizes->front() * (count - 1);
  return sizes;
}

void InferSplit(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  const std::optional<int> axis = input ? ctx.Axis(ctx.Int("axis"), input->size()) : std::nullopt;
  if (!axis || ctx.num_outputs() == 0) return;
  std::optional<Contents> sizes = SplitSizes(ctx, (*input)[*axis]);
  if (sizes && std::ssize(*sizes) != ctx.num_outputs()) {
    ctx.FailShape("%d sizes for %d outputs", sizes->size(), ctx.num_outputs());
    sizes.reset();
  }
  if (sizes) {
    const Dim total = std::accumulate(sizes->begin(), sizes->end(), Dim(0));
    if (ProvedDifferent(total, (*input)[*axis]) || total.is_constant()) {
      ctx.RequireEqual((*input)[*axis], total, "the size of the axis and the sum of its parts");
    }
  }
  const bool has_contents = ctx.contents(0) && sizes && ctx.defect() == Inference::Defect::kNone &&
                            std::ranges::all_of(*sizes, [](Dim size) { return SmallDims({&size, 1}).has_value(); });
  int64_t start = 0;
  for (int slot = 0; slot < ctx.num_outputs(); ++slot) {
    const Dim size = sizes ? (*sizes)[slot] : ctx.Fresh(*axis, slot);
    ctx.out(slot).shape.emplace(*input)[*axis] = size;
    if (!has_contents) continue;
    ctx.out(slot).contents = Take(ctx.in(0), *axis, Progression(start, size.offset(), 1));
    start += size.offset();
  }
}

// The specification ignores keepdims beside `split`, and ONNX Runtime does not.
void InferSplitToSequence(Inference& ctx) {
  // ONNX's rule would divide by it.
  if (ctx.shape(1, 0, 0) && ctx.Scalar(1) == Dim(0)) return ctx.FailShape("the size of its parts is 0");
  InferWithOnnx(ctx);
  if (ctx.has(1) && ctx.Int("keepdims", 1) == 0) ctx.out().container = WithoutShapes(ctx.out().container);
}

bool IsEmpty(const Shape& shape) { return std::ranges::count(shape, Dim(0)) > 0; }

void ConcatContents(Inference& ctx, std::span<const int> slots, int axis) {
  if (std::ranges::none_of(slots, [&](int slot) { return ctx.contents(slot) != nullptr; })) return;
  if (!SmallDims(*ctx.out().shape) || ctx.defect() != Inference::Defect::kNone) return;
  Contents result;
  const int64_t outer = BlocksAround(*ctx.out().shape, axis).outer;
  for (int64_t block = 0; block < outer; ++block) {
    for (const int slot : slots) {
      const std::optional<Contents> part = ctx.Elements(slot);
      if (!part) return;
      const int64_t length = std::ssize(*part) / outer;
      result.insert(result.end(), part->begin() + block * length, part->begin() + (block + 1) * length);
    }
  }
  ctx.out().contents = std::move(result);
}

void InferConcat(Inference& ctx) {
  absl::InlinedVector<int, 8> slots(ctx.num_inputs());
  std::iota(slots.begin(), slots.end(), 0);
  ConcatInputs(ctx, slots);
}

// The inputs are the output's scale and zero point, and then each part with its own.
void InferQuantizedConcat(Inference& ctx) {
  std::vector<int> slots;
  for (int slot = 2; slot < ctx.num_inputs(); slot += 3) slots.push_back(slot);
  ctx.out().dtype = ctx.in(1).dtype;
  ConcatInputs(ctx, slots);
}

void InferTopK(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  const std::optional<int> axis = input ? ctx.Axis(ctx.Int("axis", -1), input->size()) : std::nullopt;
  if (!axis) return;
  const std::optional<Dim> k = ctx.has(1) ? ctx.Scalar(1) : ctx.Int("k");
  Shape output = *input;
  output[*axis] = k ? *k : ctx.Fresh(*axis, ctx.node.output(0) ? 0 : 1);
  ctx.out(0).shape = ctx.out(1).shape = output;
}

void InferOneHot(Inference& ctx) {
  const Shape* indices = ctx.shape(0);
  const std::optional<int> axis = indices ? ctx.Axis(ctx.Int("axis", -1), indices->size() + 1) : std::nullopt;
  if (!axis) return;
  std::optional<Dim> depth = ctx.Scalar(1);
  const std::optional<double> real = depth ? std::nullopt : ctx.node.GetFloat("depth");
  if (real && *real >= 1 && *real <= DimPool::kMaxSize) depth = static_cast<int64_t>(*real);
  Shape& output = ctx.out().shape.emplace(*indices);
  output.insert(output.begin() + *axis, depth ? *depth : ctx.Fresh(*axis));
}

void InferNonZero(Inference& ctx) {
  const Shape* input = ctx.shape(0, 1);  // For a scalar, ONNX Runtime gives one row and the specification none.
  ctx.out().shape = Shape{input ? Dim(std::ssize(*input)) : ctx.Fresh(0), ctx.Fresh(1)};
}

void InferCompress(Inference& ctx) {
  const auto* written = ctx.node.Get<int64_t>("axis");
  if (!written) ctx.out().shape = ctx.FreshShape(1);
  const Shape* input = ctx.shape(0);
  if (const std::optional<int> axis = written && input ? ctx.Axis(*written, input->size()) : std::nullopt) {
    ctx.out().shape.emplace(*input)[*axis] = ctx.Fresh(*axis);
  }
}

}  // namespace

// ONNX Runtime does not look at the other axes of an empty part, and models rely on that.
void ConcatInputs(Inference& ctx, std::span<const int> slots) {
  const Shape* model = nullptr;
  bool all_ranked = true;
  for (const int slot : slots) {
    const Shape* part = ctx.shape(slot);
    all_ranked &= part != nullptr;
    if (part && (!model || (IsEmpty(*model) && !IsEmpty(*part)))) model = part;
  }
  if (!model || (!all_ranked && IsEmpty(*model))) return;
  const std::optional<int> axis = ctx.Axis(ctx.Int("axis"), model->size());
  if (!axis) return;
  Shape output = *model;
  output[*axis] = 0;
  for (const int slot : slots) {
    const Shape* part = ctx.shape(slot);
    if (!part) continue;
    if (part->size() != output.size()) {
      return ctx.FailShape("the ranks of %s and %s differ", ToString(*model), ToString(*part));
    }
    for (int other = 0; other < std::ssize(output) && !IsEmpty(*part); ++other) {
      if (other == *axis || output[other] == (*part)[other]) continue;
      output[other] = ctx.RequireEqual(output[other], (*part)[other], "the sizes of an axis that is not joined");
    }
    output[*axis] = output[*axis] + (*part)[*axis];
  }
  if (!all_ranked) output[*axis] = ctx.Fresh(*axis);
  ctx.out().shape = std::move(output);
  ConcatContents(ctx, slots, *axis);
}

void AddIndexingRules(ShapeRules& rules) {
  rules.Add({"Gather"}, [](Inference& ctx) { Gather(ctx, ctx.Int("axis")); });
  rules.Add({"GatherElements"}, [](Inference& ctx) { ctx.out().shape = ctx.in(1).shape; });
  rules.Add({"GatherND", "com.microsoft.GatherND"}, InferGatherNd);
  rules.Add({"com.microsoft.GatherBlockQuantized"}, InferGatherBlockQuantized);
  rules.Add({"Slice"}, InferSlice);
  rules.Add({"Split"}, InferSplit);
  rules.Add({"SplitToSequence"}, InferSplitToSequence);
  rules.Add({"Concat"}, InferConcat);
  rules.Add({"com.microsoft.QLinearConcat"}, InferQuantizedConcat);
  rules.Add({"TopK"}, InferTopK);
  rules.Add({"OneHot"}, InferOneHot);
  rules.Add({"NonZero"}, InferNonZero);
  rules.Add({"Compress"}, InferCompress);
}

}  // namespace ortopt
