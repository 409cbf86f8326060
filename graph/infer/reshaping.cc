// Operators that rearrange, repeat, pad or reduce the axes of one input.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/infer/rules.h"

namespace ortopt {
namespace {

// A Reshape's operands. Unless `allow_zero`, an entry of the target that is 0 at run time copies the input's size.
struct ReshapeOperands {
  const Shape* input;  // Null if the rank is unknown.
  Contents target;
  bool allow_zero;
  int inferred_axis = -1;  // Where the target is -1.
};

// With `sizes`, the input is empty and the output's `axis` is not. Whether the Reshape then always fails, or is never
// reached: it succeeds only if another axis is 0 in both the target and the input.
bool CannotStayEmpty(Inference& ctx, const ReshapeOperands& reshape, int axis, const Assignment& sizes) {
  const Shape& input = *reshape.input;
  for (int other = 0; other < std::ssize(reshape.target) && other < std::ssize(input); ++other) {
    if (other == axis) continue;
    const auto target_cases = ZeroCases(reshape.target[other], sizes);
    if (!target_cases) return ctx.Excludes(sizes);
    for (const Assignment& target_case : *target_cases) {
      const auto cases = ZeroCases(input[other], target_case);
      if (!cases) return ctx.Excludes(sizes);
      for (const Assignment& both : *cases) {
        if (Assign(input[axis], both) != 0 && !ctx.Excludes(both)) return false;
      }
    }
  }
  return true;
}

// Whether a symbolic entry of the target is the output's size, whenever the Reshape succeeds.
bool IsOutputSize(Inference& ctx, const ReshapeOperands& reshape, int axis) {
  const Dim size = reshape.target[axis];
  if (reshape.input && axis < std::ssize(*reshape.input) && ctx.Normalize((*reshape.input)[axis]) == size) return true;
  if (ctx.LessOrEqual(1, size)) return true;
  if (reshape.inferred_axis < 0 && !ctx.LessOrEqual(0, size)) {  // It may be the -1.
    const auto cases = ZeroCases(size + 1);
    if (!cases || !std::ranges::all_of(*cases, [&](const Assignment& sizes) { return ctx.Excludes(sizes); })) {
      return false;
    }
  }
  if (reshape.allow_zero || (reshape.input && axis >= std::ssize(*reshape.input))) return true;
  const auto cases = ZeroCases(size);
  return cases && std::ranges::all_of(*cases, [&](const Assignment& sizes) {
           if (!reshape.input) return ctx.Excludes(sizes);
           if (Assign((*reshape.input)[axis], sizes) == 0) return true;
           const bool empty = reshape.inferred_axis < 0 && Assign(ElementCount(*reshape.input), sizes) == 0;
           return empty ? CannotStayEmpty(ctx, reshape, axis, sizes) : ctx.Excludes(sizes);
         });
}

// Sizes that both shapes have cancel, unless they may be 0.
void RequireSameCount(Inference& ctx, Shape input, Shape output) {
  for (size_t axis = input.size(); axis-- > 0;) {
    const auto twin = std::ranges::find(output, input[axis]);
    if (twin == output.end() || !ctx.LessOrEqual(1, *twin)) continue;
    output.erase(twin);
    input.erase(input.begin() + axis);
  }
  const Dim before = ctx.Normalize(ElementCount(input)), after = ElementCount(output);
  if (before == after) return;
  int64_t divisor = 0;
  for (const Dim count : {before, after}) {
    if (count.offset() < -DimPool::kMaxSize) return;
    divisor = std::gcd(divisor, count.offset());
    for (const DimTerm& term : count.terms()) divisor = std::gcd(divisor, term.coefficient);
  }
  ctx.RequireEqual(FloorDiv(before, divisor), FloorDiv(after, divisor), "the sizes that the Reshape must keep");
}

// Finds the size for a -1, or checks that the number of elements stays.
void MatchElementCount(Inference& ctx, const ReshapeOperands& reshape, Shape& output) {
  const int axis = reshape.inferred_axis;
  const Dim given = ElementCount(output);  // With 1 in place of the -1.
  if (axis >= 0) {
    // With allowzero, newer runtimes accept a 0 beside the -1, and divide the sizes that are not 0.
    if (!reshape.allow_zero) ctx.RequireNonZero(given, "the product of the sizes beside -1");
    output[axis] = ctx.Fresh(axis);
  }
  if (!reshape.input || (axis >= 0 && given == 0)) return;
  const Dim count = ctx.Normalize(ElementCount(*reshape.input));
  if (count.is_constant() && given.is_constant() && (axis < 0 ? count != given : !ExactDiv(count, given))) {
    return ctx.FailShape("%s cannot be reshaped to %s", ToString(*reshape.input), ToString(reshape.target));
  }
  if (axis < 0) return RequireSameCount(ctx, *reshape.input, output);
  const std::optional<Dim> exact = ExactDiv(count, given);
  output[axis] = exact ? *exact : FloorDiv(count, given);
}

void InferReshape(Inference& ctx) {
  std::optional<Contents> target = ctx.Elements(1);
  if (!target) return;
  ReshapeOperands reshape{ctx.shape(0), std::move(*target), ctx.Int("allowzero") != 0};
  for (int axis = 0; axis < std::ssize(reshape.target); ++axis) {
    const Dim size = reshape.target[axis] = ctx.Normalize(reshape.target[axis]);
    const bool copies_nothing = size == 0 && !reshape.allow_zero && reshape.input && axis >= std::ssize(*reshape.input);
    if (copies_nothing || (size.is_constant() && size.offset() < -1) || (size == -1 && reshape.inferred_axis >= 0)) {
      ctx.out().shape = ctx.FreshShape(reshape.target.size());
      return ctx.FailShape("%s is not a valid target", ToString(reshape.target));
    }
    if (size == -1) reshape.inferred_axis = axis;
  }
  Shape& output = ctx.out().shape.emplace();
  for (int axis = 0; axis < std::ssize(reshape.target); ++axis) {
    const Dim size = reshape.target[axis];
    if (size == 0 && !reshape.allow_zero) {
      output.push_back(reshape.input ? ctx.Normalize((*reshape.input)[axis]) : ctx.Fresh(axis));
    } else if (size.is_constant()) {
      output.push_back(size == -1 ? 1 : size);
    } else {
      output.push_back(IsOutputSize(ctx, reshape, axis) ? size : ctx.Fresh(axis));
    }
  }
  MatchElementCount(ctx, reshape, output);
  ctx.out().contents = ctx.in(0).contents;
}

void InferFlatten(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  ctx.out().shape = input ? Shape{} : ctx.FreshShape(2);
  if (!input) return;
  const int64_t written = ctx.Int("axis", 1);
  const std::optional<int> axis = written == std::ssize(*input) ? written : ctx.Axis(written, input->size());
  const std::span<const Dim> dims = *input;
  ctx.out().shape =
      axis ? Shape{ElementCount(dims.first(*axis)), ElementCount(dims.subspan(*axis))} : ctx.FreshShape(2);
  ctx.out().contents = ctx.in(0).contents;
}

// A flag for each axis. Gives nothing, with a defect, if one is out of range.
std::optional<absl::InlinedVector<bool, 8>> SelectAxes(Inference& ctx, const Ints& axes, size_t rank) {
  absl::InlinedVector<bool, 8> selected(rank);
  for (const int64_t written : axes) {
    const std::optional<int> axis = ctx.Axis(written, rank);
    if (!axis) return std::nullopt;
    selected[*axis] = true;
  }
  return selected;
}

void InferSqueeze(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  const std::optional<Ints> axes = ctx.node.Has("axes") ? ctx.node.GetInts("axes") : Ints{};
  const auto selected = input && axes ? SelectAxes(ctx, *axes, input->size()) : std::nullopt;
  if (!selected) return;
  Shape output;
  for (size_t axis = 0; axis < input->size(); ++axis) {
    const Dim size = (*input)[axis];
    // An empty list squeezes every 1 in ONNX Runtime, and none by the specification.
    if (axes->empty() && (size != 1 || ctx.node.Has("axes")) && !ProvedDifferent(size, 1)) return;
    if ((*selected)[axis]) ctx.RequireEqual(size, 1, "the size of a squeezed axis and 1");
    if (axes->empty() ? size != 1 : !(*selected)[axis]) output.push_back(size);
  }
  ctx.out().shape = std::move(output);
  ctx.out().contents = ctx.in(0).contents;
}

void InferUnsqueeze(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  const std::optional<Ints> axes = ctx.node.GetInts("axes");
  const auto selected = input && axes ? SelectAxes(ctx, *axes, input->size() + axes->size()) : std::nullopt;
  if (!selected) return;
  if (std::ranges::count(*selected, true) != std::ssize(*axes)) return ctx.FailShape("an axis is listed twice");
  Shape& output = ctx.out().shape.emplace();
  const Dim* next = input->data();
  for (const bool is_new : *selected) output.push_back(is_new ? 1 : *next++);
  ctx.out().contents = ctx.in(0).contents;
}

void InferTranspose(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  const Ints* written = ctx.node.Get<Ints>("perm");
  if (!input) {
    if (written) ctx.out().shape = ctx.FreshShape(written->size());
    return;
  }
  Ints reversed(input->size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const Ints& perm = written ? *written : reversed;
  if (!std::ranges::is_permutation(perm, reversed)) {
    return ctx.FailShape("perm does not permute %d axes", input->size());
  }
  Shape& output = ctx.out().shape.emplace();
  for (const int64_t axis : perm) output.push_back((*input)[axis]);
  const std::optional<Ints> dims = ctx.contents(0) ? SmallDims(*input) : std::nullopt;
  if (!dims) return;
  const Ints input_strides = RowMajorStrides(*dims);
  Ints strides;
  for (const int64_t axis : perm) strides.push_back(input_strides[axis]);
  ctx.out().contents = ReadStrided(*ctx.contents(0), 0, *ConstantInts(output), strides);
}

void InferExpand(Inference& ctx) {
  const std::optional<Contents> target = ctx.Elements(1);
  if (!ctx.shape(0) || !target) return;
  const Shape& output = ctx.out().shape.emplace(ctx.Broadcast(*ctx.shape(0), *target));
  if (!ctx.contents(0) || ctx.defect() != Inference::Defect::kNone) return;
  if (const std::optional<Ints> dims = SmallDims(output)) ctx.out().contents = BroadcastContents(ctx.in(0), *dims);
}

void InferTile(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  const std::optional<Contents> repeats = ctx.Elements(1);
  if (!input || !repeats) {
    if (input || repeats) ctx.out().shape = ctx.FreshShape(input ? input->size() : repeats->size());
    return;
  }
  if (repeats->size() != input->size()) return ctx.FailShape("%d repeats for %d axes", repeats->size(), input->size());
  Shape& output = ctx.out().shape.emplace();
  for (size_t axis = 0; axis < input->size(); ++axis) output.push_back((*input)[axis] * (*repeats)[axis]);
  if (!ctx.contents(0) || ctx.contents(0)->empty() || input->size() != 1 || !SmallDims(output)) return;
  ctx.out().contents = ReadStrided(*ctx.contents(0), 0, {repeats->front().offset(), input->front().offset()}, {0, 1});
}

void InferDepthToSpace(Inference& ctx) {
  const Shape* x = ctx.shape(0, 4, 4);
  const Dim block = ctx.Int("blocksize");
  if (!x || block.offset() <= 0) return;
  ctx.out().shape = Shape{(*x)[0], FloorDiv((*x)[1], block * block), (*x)[2] * block, (*x)[3] * block};
}

void InferSpaceToDepth(Inference& ctx) {
  const Shape* x = ctx.shape(0, 4, 4);
  const Dim block = ctx.Int("blocksize");
  if (!x || block.offset() <= 0) return;
  ctx.out().shape = Shape{(*x)[0], (*x)[1] * block * block, FloorDiv((*x)[2], block), FloorDiv((*x)[3], block)};
}

// The axes that an operator with optional `axes` works on, counted from the front. An empty attribute means all.
std::optional<Ints> AffectedAxes(Inference& ctx, size_t rank) {
  std::optional<Ints> axes = Ints(rank);
  std::iota(axes->begin(), axes->end(), 0);
  const Ints* attribute = ctx.node.Get<Ints>("axes");
  if (attribute ? !attribute->empty() : ctx.node.Has("axes")) axes = ctx.node.GetInts("axes");
  for (size_t index = 0; axes && index < axes->size(); ++index) {
    const std::optional<int> axis = ctx.Axis((*axes)[index], rank);
    if (!axis) return std::nullopt;
    (*axes)[index] = *axis;
  }
  return axes;
}

void InferPad(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  if (!input) return;
  const std::optional<Ints> axes = AffectedAxes(ctx, input->size());
  const std::optional<Contents> pads = ctx.Elements("pads");
  Shape& output = ctx.out().shape.emplace(axes ? *input : ctx.FreshShape(input->size()));
  const bool known = axes && pads && pads->size() == 2 * axes->size();
  for (size_t index = 0; axes && index < axes->size(); ++index) {
    const int axis = static_cast<int>((*axes)[index]);
    output[axis] = known ? (*input)[axis] + (*pads)[index] + (*pads)[index + axes->size()] : ctx.Fresh(axis);
  }
}

// Runtimes multiply in float, which is exact for a whole factor or a power of two and the sizes that occur.
std::optional<Dim> Scaled(Dim size, double scale) {
  constexpr double kMaxFactor = 1 << 16;
  if (!(scale >= 1 / kMaxFactor && scale <= kMaxFactor)) return std::nullopt;
  if (scale == std::floor(scale)) return size * static_cast<int64_t>(scale);
  if (int exponent = 0; std::frexp(scale, &exponent) == 0.5) return FloorDiv(size, static_cast<int64_t>(1 / scale));
  if (!size.is_constant() || size.offset() > (1 << 24)) return std::nullopt;
  const auto in_float = static_cast<int64_t>(static_cast<float>(size.offset()) * static_cast<float>(scale));
  const auto in_double = static_cast<int64_t>(static_cast<double>(size.offset()) * scale);
  return in_float == in_double ? std::optional<Dim>(in_float) : std::nullopt;
}

std::optional<std::vector<double>> ResizeScales(const Node& node) {
  if (const auto* scales = node.Get<std::vector<float>>("scales")) {
    return std::vector<double>(scales->begin(), scales->end());
  }
  const Value* scales = node.FindInput("scales");
  if (!scales || !scales->constant() || scales->constant()->num_elements() > kMaxRank) return std::nullopt;
  // With a crop, the specification scales the region, and ONNX Runtime the whole input.
  if (node.GetString("coordinate_transformation_mode") == "tf_crop_and_resize") return std::nullopt;
  return ReadDoubles(*scales->constant());
}

void InferResize(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  if (!input) return;
  const std::optional<Ints> axes = AffectedAxes(ctx, input->size());
  Shape& output = ctx.out().shape.emplace(axes ? *input : ctx.FreshShape(input->size()));
  const std::string_view policy = ctx.node.GetString("keep_aspect_ratio_policy");
  const std::optional<Contents> sizes = policy.empty() || policy == "stretch" ? ctx.Elements("sizes") : std::nullopt;
  const std::optional<std::vector<double>> scales = ResizeScales(ctx.node);
  for (size_t index = 0; axes && index < axes->size(); ++index) {
    const int axis = static_cast<int>((*axes)[index]);
    std::optional<Dim> size;
    if (sizes && sizes->size() == axes->size()) size = (*sizes)[index];
    if (scales && scales->size() == axes->size()) size = Scaled((*input)[axis], (*scales)[index]);
    output[axis] = size ? *size : ctx.Fresh(axis);
  }
}

void InferReduce(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  if (!input) return;
  const bool keep = ctx.Int("keepdims", 1) != 0;
  std::optional<Ints> axes = ctx.node.Has("axes") ? ctx.node.GetInts("axes") : Ints{};
  if (const auto* axis = ctx.node.Get<int64_t>("axis")) axes = Ints{*axis};
  if (!axes && ctx.shape(1) && ElementCount(*ctx.shape(1)) == 0) axes.emplace();
  if (!axes && keep) ctx.out().shape = ctx.FreshShape(input->size());
  if (axes && input->empty()) ctx.out().shape = Shape{};  // Runtimes let a scalar's axes pass.
  const auto selected = axes && !input->empty() ? SelectAxes(ctx, *axes, input->size()) : std::nullopt;
  if (!selected) return;
  const bool all = axes->empty() && ctx.Int("noop_with_empty_axes") == 0;
  Shape& output = ctx.out().shape.emplace();
  for (size_t axis = 0; axis < input->size(); ++axis) {
    const bool reduced = all || (*selected)[axis];
    if (!reduced || keep) output.push_back(reduced ? 1 : (*input)[axis]);
  }
}

// For reductions of a list of sizes to one.
void InferIntegerReduce(Inference& ctx) {
  InferReduce(ctx);
  const Contents* input = ctx.contents(0);
  if (!input || input->empty() || ctx.in(0).dtype != DType::kInt64) return;
  if (!ctx.out().shape || ElementCount(*ctx.out().shape) != 1) return;
  const std::string& type = ctx.node.op().type;
  // Newer runtimes add and multiply integers in doubles.
  const bool may_round = type == "ReduceProd" || type == "ReduceSum";
  if (may_round && std::ranges::any_of(*input, ExceedsDouble)) return;
  Dim result = input->front();
  for (const Dim element : std::span(*input).subspan(1)) {
    if (type == "ReduceProd") result = result * element;
    if (type == "ReduceSum") result = result + element;
    if (type == "ReduceMin") result = ctx.Smaller(result, element);
    if (type == "ReduceMax") result = ctx.Larger(result, element);
    if (may_round && ExceedsDouble(result)) return;
  }
  if (result.is_constant() || !ConstantInts(*input)) ctx.out().contents = Contents{result};
}

}  // namespace

void AddReshapingRules(ShapeRules& rules) {
  rules.Add({"Reshape"}, InferReshape);
  rules.Add({"Flatten"}, InferFlatten);
  rules.Add({"Squeeze"}, InferSqueeze);
  rules.Add({"Unsqueeze"}, InferUnsqueeze);
  rules.Add({"Transpose"}, InferTranspose);
  rules.Add({"Expand"}, InferExpand);
  rules.Add({"Tile"}, InferTile);
  rules.Add({"DepthToSpace"}, InferDepthToSpace);
  rules.Add({"SpaceToDepth"}, InferSpaceToDepth);
  rules.Add({"Pad"}, InferPad);
  rules.Add({"Resize", "Upsample"}, InferResize);
  rules.Add(
      {"ArgMax", "ArgMin", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceSumSquare"},
      InferReduce);
  rules.Add({"ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"}, InferIntegerReduce);
}

}  // namespace ortopt
