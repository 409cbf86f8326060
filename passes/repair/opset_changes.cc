#include "passes/repair/opset_changes.h"

#include <algorithm>
#include <array>
#include <utility>

#include "graph/opaque.h"
#include "passes/match.h"
#include "passes/repair/lowerings.h"

namespace ortopt {
namespace {

using enum OpsetChange::Direction;

// What a step returns when the node stays.
Lowered Kept() { return Values(); }

Value* NoFloats(Builder& b) { return b.Constant(TensorFromDoubles(DType::kFloat, {0}, {})); }

bool IsEmpty(const Value* value) { return !value || (value->shape() && ElementCount(*value->shape()) == Dim(0)); }

Lowered RefuseNewerModes(Node& node, Builder&) {
  for (const std::string_view attribute : {"mode", "reduction", "coordinate_transformation_mode"}) {
    const std::string_view value = node.GetString(attribute);
    if (value == "wrap" || value == "max" || value == "min" || value == "half_pixel_symmetric") {
      return Unsupported("its ", attribute, " is '", value, "'");
    }
  }
  return Kept();
}

// Resize-10 and Upsample sample at floor(x / scale), or at the ceiling where they shrink.
Lowered ResizeUpTo11(Node& node, Builder& b) {
  Value* scales = node.input(1);
  if (!scales) return Unsupported("it has no scales");
  const auto factors = scales->constant() ? ReadDoubles(*scales->constant()) : std::nullopt;
  const auto any = [&](auto holds) { return factors && std::ranges::any_of(*factors, holds); };
  const bool shrinks = any([](double factor) { return factor < 1; });
  if (node.GetString("mode") == "nearest" && shrinks && any([](double factor) { return factor > 1; })) {
    return Unsupported("it both shrinks and grows, and no rounding mode does that alike");
  }
  if (node.GetString("mode") == "nearest" && !factors && !Written<std::string>(node, "nearest_mode")) {
    return Unsupported("its scales are not constant, and its rounding depends on them");
  }
  node.SetInputs({{node.input(0), NoFloats(b), scales}});
  node.SetAttribute({"coordinate_transformation_mode", std::string("asymmetric")});
  node.SetAttribute({"nearest_mode", std::string(shrinks ? "ceil" : "floor")});
  return Kept();
}

// Upsample never shrinks. The result says so in an attribute of opset 11, which the next step goes to.
Lowered UpsampleToResize(Node& node, Builder& b) {
  const auto* mode = Written<std::string>(node, "mode");
  Value* result = b.Op("Resize", InputsOf(node),
                       {{"mode", !mode                 ? "nearest"
                                 : *mode == "bilinear" ? "linear"
                                                       : *mode}});
  result->producer()->SetAttribute({"nearest_mode", std::string("floor")});
  return Values{result};
}

Lowered ScatterToElements(Node& node, Builder& b) {
  return Values{b.Op("ScatterElements", InputsOf(node), node.attributes())};
}

Lowered RefuseBatchedScan(Node&, Builder&) { return Unsupported("Scan lost its batch axis"); }

Lowered RefuseUsedMask(Node& node, Builder&) {
  if (IsRead(node.output(1))) {
    return Unsupported("its mask is used, and the meaning of that changed");
  }
  return Kept();
}

Lowered TopKUpTo10(Node& node, Builder& b) {
  if (const auto* k = Written<int64_t>(node, "k")) node.SetInput(1, b.List({*k}));
  node.RemoveAttribute("k");
  return Kept();
}

Lowered PadUpTo11(Node& node, Builder&) {
  RenameAttribute(node, "value", "constant_value");
  return Kept();
}

Lowered ConstantAsTensor(Node& node, Builder&) {
  const TensorPtr tensor = node.output()->constant();
  if (!tensor || node.Has("value")) return Kept();
  node.RemoveAttribute(std::string(node.attributes().front().name));
  node.SetAttribute({"value", tensor});
  return Kept();
}

Lowered DropoutDownTo11(Node& node, Builder& b) {
  if (node.Has("training_mode") && node.GetInt("training_mode") != 0) return Unsupported("it may be training");
  node.SetInputs({{node.input(0)}});
  node.RemoveAttribute("seed");
  return RefuseUsedMask(node, b);
}

Lowered PowInOneType(Node& node, Builder& b) {
  Value* base = node.input(0);
  if (base->dtype() == DType::kUnknown || node.input(1)->dtype() == DType::kUnknown) return Kept();
  if (base->dtype() == node.input(1)->dtype() && !IsInteger(base->dtype())) return Kept();
  const DType dtype = IsInteger(base->dtype()) ? DType::kDouble : base->dtype();
  return Values{b.CastLike(b.Op("Pow", {b.Cast(base, dtype), b.Cast(node.input(1), dtype)}), base)};
}

// The last index of the extreme is found as the first in the reverse order.
Lowered SelectFirstIndex(Node& node, Builder& b) {
  if (node.GetInt("select_last_index") == 0) return Kept();
  const int64_t axis = node.GetInt("axis").value_or(0);
  Value* reversed = b.Slice(node.input(0), axis, -1, -Builder::kEnd, -1);
  Value* index = b.Op(node.op().name, {reversed}, AttributesWithout(node, {"select_last_index"}));
  Value* size = b.Gather(b.Op("Shape", {node.input(0)}), b.Scalar(DType::kInt64, static_cast<double>(axis)), 0);
  return Values{b.Sub(b.Sub(size, b.Scalar(DType::kInt64, 1)), index)};
}

// Below opset 13 these work on all axes from `axis` on, as one. On the last axis the two meanings agree.
Lowered SoftmaxOnLastAxis(Node& node, Builder& b) {
  Value* x = node.input(0);
  const int64_t axis = node.GetInt("axis").value_or(-1);
  if (axis == -1 || x->rank() == axis + 1) return Kept();
  const Attributes last = {{"axis", int64_t{-1}}};
  if (node.op().signature->since_version < 13) {
    return Values{b.ReshapeLike(b.Op(node.op().name, {b.Op("Flatten", {x}, {{"axis", axis}})}, last), x)};
  }
  const std::optional<int> index = NormalizeAxis(axis, x->rank().value_or(0));
  if (!index) return Unsupported("the rank of its input is unknown");
  Ints perm = ConsecutiveAxes(*x->rank());
  std::swap(perm[*index], perm.back());
  return Values{b.Transpose(b.Op(node.op().name, {b.Transpose(x, perm)}, last), perm)};
}

Lowered RefuseHalfPixelForNearest(Node& node, Builder&) {
  const std::string_view mode = node.GetString("coordinate_transformation_mode");
  return mode == "tf_half_pixel_for_nn" ? Unsupported("the mode '", mode, "' was withdrawn") : Kept();
}

Lowered ResizeWithAllInputs(Node& node, Builder& b) {
  for (const size_t slot : {1, 2}) {
    if (!node.input(slot)) node.SetInput(slot, NoFloats(b));
  }
  return Kept();
}

Lowered QuantizePerTensor(Node& node, Builder& b) {
  Value* x = node.input(0);
  Value* scale = node.input(1);
  if (scale->shape() && ElementCount(*scale->shape()) == Dim(1)) {
    node.RemoveAttribute("axis");
    return Kept();
  }
  const std::optional<int> axis = NormalizeAxis(node.GetInt("axis").value_or(1), x->rank().value_or(0));
  if (!axis || node.Is("QuantizeLinear")) return Unsupported("it has a scale for each channel");
  std::vector<Size> sizes(*x->rank() - *axis, 1);
  sizes[0] = -1;
  Value* zero_point = node.input(2) ? b.Widen(b.Reshape(node.input(2), sizes)) : nullptr;
  Value* centred = b.Sub(b.Widen(x), zero_point);
  return Values{b.Mul(centred, b.Reshape(scale, sizes))};
}

// Empty axes mean all of them, or with noop_with_empty_axes none. Reducing an added axis is right for every reduction.
Lowered ReduceWithPlainAxes(Node& node, Builder& b) {
  const bool has_axes = !IsEmpty(node.input(1));
  if (has_axes && !node.GetInts("axes")) return Unsupported("its axes are not constant");
  if (!has_axes && node.GetInt("noop_with_empty_axes") != 0) {
    return Values{
        b.Op(node.op().name, {b.Unsqueeze(node.input(0), {0})}, {{"axes", Ints{0}}, {"keepdims", int64_t{0}}})};
  }
  if (!has_axes) node.SetInputs({{node.input(0)}});
  node.RemoveAttribute("noop_with_empty_axes");
  return Kept();
}

Lowered ReshapeWithoutAllowZero(Node& node, Builder& b) {
  return node.GetInt("allowzero") == 0 ? Kept() : Values{b.ReshapeWithoutAllowZero(node.input(0), node.input(1))};
}

Lowered RefuseTraining(Node& node, Builder&) {
  const bool has_statistics = std::ranges::any_of(node.outputs().subspan(1), std::identity());
  return has_statistics ? Unsupported("it is in training mode, whose outputs changed") : Kept();
}

Lowered ShapeWithoutRange(Node& node, Builder& b) {
  if (node.GetInt("start") == 0 && !node.Has("end")) return Kept();
  return Values{b.Slice(b.Op("Shape", {node.input(0)}), 0, node.GetInt("start").value_or(0),
                        node.GetInt("end").value_or(Builder::kEnd))};
}

Lowered RoiAlignUpTo16(Node& node, Builder&) {
  node.SetAttribute({"coordinate_transformation_mode", std::string("output_half_pixel")});
  return Kept();
}

Lowered RoiAlignDownTo15(Node& node, Builder&) {
  const auto* mode = Written<std::string>(node, "coordinate_transformation_mode");
  if (!mode || *mode != "output_half_pixel") return Unsupported("its coordinate_transformation_mode is 'half_pixel'");
  node.RemoveAttribute("coordinate_transformation_mode");
  return Kept();
}

Lowered SplitUpTo18(Node& node, Builder&) {
  if (!node.input(1)) node.SetAttribute({"num_outputs", std::ssize(node.outputs())});
  return Kept();
}

// With num_outputs the last part may be smaller.
Lowered SplitBySizes(Node& node, Builder& b) {
  if (!node.Has("num_outputs")) return Kept();
  const int count = static_cast<int>(node.outputs().size());
  Value* size = b.SizeOf(node.input(0), node.GetInt("axis").value_or(0));
  Value* part = b.Op("Div", {b.Add(size, b.List({count - 1})), b.List({count})});
  std::vector<Size> sizes(count, part);
  sizes.back() = b.Sub(size, b.Mul(part, b.List({count - 1})));
  return b.Op("Split", {node.input(0), b.List(sizes)}, AttributesWithout(node, {"num_outputs"}), count);
}

Lowered SplitAsSlices(Node& node, Builder& b) {
  if (!node.input(1) || node.GetInts("split")) return Kept();
  Values parts;
  Value* start = b.List({0});
  for (int64_t index = 0; index < std::ssize(node.outputs()); ++index) {
    Value* end = b.Add(start, b.Gather(node.input(1), b.List({index}), 0));
    parts.push_back(b.Slice(node.input(0), node.GetInt("axis").value_or(0), std::exchange(start, end), end));
  }
  return parts;
}

// `values` has `copies` runs with an element for each of `axes`. Gives runs with one for every axis, from `defaults`.
Lowered ForEveryAxis(Builder& b, Value* values, Value* defaults, const Ints& axes, int rank, int copies) {
  Ints indices;
  for (int copy = 0; copy < copies; ++copy) {
    for (const int64_t axis : axes) {
      const std::optional<int> index = NormalizeAxis(axis, rank);
      if (!index) return Unsupported("the rank of its input is unknown");
      indices.push_back(copy * rank + *index);
    }
  }
  Value* places = b.Constant(TensorFromInts(DType::kInt64, {std::ssize(indices)}, indices));
  return Values{b.Op("ScatterElements", {defaults, places, values})};
}

Lowered PadEveryAxis(Node& node, Builder& b) {
  if (!node.input(3)) return Kept();
  const std::optional<Ints> axes = node.GetInts("axes");
  if (!axes) return Unsupported("its axes are not constant");
  const int rank = node.input(0)->rank().value_or(0);
  const Lowered pads = ForEveryAxis(b, node.input(1), b.List(std::vector<Size>(2 * size_t(rank), 0)), *axes, rank, 2);
  return pads.ok() ? b.Copy(node, {node.input(0), pads->front(), node.input(2)}) : pads;
}

Lowered ResizeEveryAxis(Node& node, Builder& b) {
  const std::optional<Ints> axes = node.GetInts("axes");
  if (!axes || axes->empty()) return node.RemoveAttribute("axes"), Kept();  // An empty list means all.
  if (!IsEmpty(node.input(1))) return Unsupported("it has both axes and a region of interest");
  const int rank = node.input(0)->rank().value_or(0);
  const size_t slot = IsEmpty(node.input(2)) ? 3 : 2;
  if (!node.input(slot)) return Unsupported("it has neither scales nor sizes");
  Value* defaults = slot == 3 ? b.Op("Shape", {node.input(0)})
                              : b.Constant(TensorFromDoubles(DType::kFloat, {rank}, std::vector<double>(rank, 1)));
  Lowered full = ForEveryAxis(b, node.input(slot), defaults, *axes, rank, 1);
  if (!full.ok()) return full;
  Values inputs = InputsOf(node);
  inputs[slot] = full->front();
  return Values{b.Op("Resize", inputs, AttributesWithout(node, {"axes"}))};
}

Lowered DropUnitDilations(Node& node, Builder&) {
  if (AllAre(node.GetInts("dilations").value_or(Ints()), 1)) node.RemoveAttribute("dilations");
  return Kept();
}

// Where a stride exceeds the window, SAME can call for less than no padding, which older kernels refuse.
Lowered AveragePoolBelow19(Node& node, Builder& b) {
  const Ints kernel = node.GetInts("kernel_shape").value_or(Ints());
  const Ints strides = node.GetInts("strides").value_or(kernel);
  if (node.GetString("auto_pad").starts_with("SAME") && !std::ranges::equal(strides, kernel, std::less_equal())) {
    return Unsupported("it has both auto_pad and a stride that exceeds its window");
  }
  return DropUnitDilations(node, b);
}

// From opset 22, ceil_mode adds no window that starts in the padding, and an average does not count what lies beyond
// the padding. Older runtimes do both. More padding at the end gives the same windows without ceil_mode.
Lowered PoolWithoutCeilMode(Node& node, Builder& b) {
  if (node.GetInt("ceil_mode") == 0 || node.GetString("auto_pad").starts_with("SAME")) return Kept();
  const Ints kernel = node.GetInts("kernel_shape").value_or(Ints());
  const size_t count = kernel.size();
  const Ints strides = node.GetInts("strides").value_or(Ints(count, 1));
  const Ints dilations = node.GetInts("dilations").value_or(Ints(count, 1));
  Ints pads = node.GetInts("pads").value_or(Ints(2 * count, 0));
  if (strides.size() != count || dilations.size() != count || pads.size() != 2 * count) return Kept();

  const bool counts_padding = node.GetInt("count_include_pad") > 0;
  bool differs = counts_padding;
  Ints counted(2 * (count + 2), 0);  // As Pad takes them.
  for (size_t axis = 0; axis < count; ++axis) {
    int64_t& end = pads[count + axis];
    const int64_t extent = (kernel[axis] - 1) * dilations[axis] + 1;
    const int64_t new_end = std::min(end + strides[axis], extent) - 1;
    differs |= end + strides[axis] > extent;
    if (counts_padding) {
      counted[2 + axis] = std::exchange(pads[axis], 0);
      counted[count + 4 + axis] = end;
    }
    end = new_end - counted[count + 4 + axis];
  }
  if (!differs) return Kept();
  if (!std::ranges::equal(std::span(pads).last(count), kernel, std::less())) {
    return Unsupported("it has both ceil_mode and dilations");
  }
  Value* x = node.input(0);
  if (std::ranges::any_of(counted, std::identity())) x = b.Op("Pad", {x}, {{"pads", counted}});
  Attributes attributes = AttributesWithout(node, {"ceil_mode", "count_include_pad", "auto_pad", "pads"});
  attributes.push_back({"pads", pads});
  return b.Op(node.op().name, {x}, attributes, static_cast<int>(node.outputs().size()));
}

// These apply only to float8 types, which the older opset refuses anyway.
Lowered DropSaturate(Node& node, Builder&) { return node.RemoveAttribute("saturate"), Kept(); }
Lowered DropRoundMode(Node& node, Builder&) { return node.RemoveAttribute("round_mode"), Kept(); }

Lowered GridSampleUpTo20(Node& node, Builder&) {
  const std::string_view mode = node.GetString("mode");
  node.SetAttribute({"mode", std::string(mode.starts_with("bi") ? mode.substr(2) : mode)});
  return Kept();
}

Lowered GridSampleDownTo19(Node& node, Builder&) {
  if (node.input(0)->rank() != 4) return Unsupported("its input is not known to have rank 4");
  const std::string_view mode = node.GetString("mode");
  if (mode == "linear" || mode == "cubic") node.SetAttribute({"mode", absl::StrCat("bi", mode)});
  return Kept();
}

Lowered DftUpTo20(Node& node, Builder&) {
  if (!Written<int64_t>(node, "axis")) node.SetAttribute({"axis", int64_t{1}});
  return Kept();
}

Lowered DftWithAxis(Node& node, Builder& b) {
  const std::optional<int64_t> axis = node.Has("axis") ? node.GetInt("axis") : -2;
  if (!axis || *axis >= 0) return Kept();
  if (!node.input(0)->rank()) return Unsupported("the rank of its input is unknown");
  node.SetInput(2, b.Scalar(DType::kInt64, static_cast<double>(*axis + *node.input(0)->rank())));
  return Kept();
}

Lowered SpellOutNode(Node& node, Builder& b) { return FindLowering(node.op())(node, b); }

Lowered DequantizeThenCast(Node& node, Builder& b) {
  if (node.GetInt("output_dtype") == 0) return Kept();
  Value* scale = b.Widen(node.input(1));
  Value* result =
      b.Op("DequantizeLinear", {node.input(0), scale, node.input(2)}, AttributesWithout(node, {"output_dtype"}));
  return Values{b.CastLike(result, node.output())};
}

// From opset 24 a mask may be shorter than the keys, which opset 23 would broadcast or reject.
Lowered SpellOutMaskedAttention(Node& node, Builder& b) {
  return node.input(3) || node.input(6) ? SpellOutNode(node, b) : Kept();
}

Lowered SpellOutBatchFirst(Node& node, Builder& b) {
  return node.GetInt("layout") == 0 ? Kept() : SpellOutNode(node, b);
}

Lowered GetElementOfOptionalOnly(Node& node, Builder&) {
  return PartsOfType(node.input(0)->facts().container).has_optional ? Kept() : Values{node.input(0)};
}

// What the opsets after 26 changed without a new attribute or type to show it.
Lowered RefuseNewerMeaning(Node& node, Builder&) {
  const bool from_29 = node.graph().model().opset() >= 29;
  if (node.Is("Mod") && IsFloat(node.input(0)->dtype()) && node.GetInt("fmod") == 0) {
    return Unsupported("it floors floats");
  }
  if (node.GetString("reduction") == "mean") return Unsupported("its reduction is 'mean'");
  if (from_29 && node.Is("Gemm") && node.input(0)->rank() != 2) return Unsupported("its input may not be a matrix");
  if (from_29 && node.Is("HammingWindow")) return Unsupported("its coefficients changed");
  if (from_29 && node.Is("MeanVarianceNormalization")) return Unsupported("its epsilon changed");
  return Kept();
}

constexpr auto kChanges = std::to_array<OpsetChange>({
    {"Scan", 9, kUp, RefuseBatchedScan},
    {"Dropout", 10, kUp, RefuseUsedMask},
    {"TopK", 10, kUp, nullptr, TopKUpTo10},
    {"Upsample", 10, kUp, nullptr, UpsampleToResize},
    {"Pad", 11, kUp, nullptr, PadUpTo11},
    {"Resize", 11, kUp, nullptr, ResizeUpTo11},
    {"Scatter", 11, kUp, nullptr, ScatterToElements},
    {"Hardmax", 13, kUp, SoftmaxOnLastAxis},
    {"LogSoftmax", 13, kUp, SoftmaxOnLastAxis},
    {"Resize", 13, kUp, RefuseHalfPixelForNearest},
    {"Softmax", 13, kUp, SoftmaxOnLastAxis},
    {"BatchNormalization", 14, kUp, RefuseTraining},
    {"RoiAlign", 16, kUp, nullptr, RoiAlignUpTo16},
    {"Split", 18, kUp, nullptr, SplitUpTo18},
    {"DFT", 20, kUp, nullptr, DftUpTo20},
    {"GridSample", 20, kUp, nullptr, GridSampleUpTo20},
    {"GroupNormalization", 21, kUp, SpellOutNode},

    {"ArgMax", 12, kDown, SelectFirstIndex},
    {"ArgMin", 12, kDown, SelectFirstIndex},
    {"Constant", 12, kDown, ConstantAsTensor},
    {"Dropout", 12, kDown, DropoutDownTo11},
    {"Pow", 12, kDown, PowInOneType},
    {"DequantizeLinear", 13, kDown, QuantizePerTensor},
    {"Hardmax", 13, kDown, SoftmaxOnLastAxis},
    {"LogSoftmax", 13, kDown, SoftmaxOnLastAxis},
    {"QuantizeLinear", 13, kDown, QuantizePerTensor},
    {"Reduce", 13, kDown, ReduceWithPlainAxes},
    {"Resize", 13, kDown, ResizeWithAllInputs},
    {"Softmax", 13, kDown, SoftmaxOnLastAxis},
    {"Split", 13, kDown, SplitAsSlices},
    {"GRU", 14, kDown, SpellOutBatchFirst},
    {"LSTM", 14, kDown, SpellOutBatchFirst},
    {"RNN", 14, kDown, SpellOutBatchFirst},
    {"Reshape", 14, kDown, ReshapeWithoutAllowZero},
    {"Shape", 15, kDown, ShapeWithoutRange},
    {"RoiAlign", 16, kDown, nullptr, RoiAlignDownTo15},
    {"LpPool", 18, kDown, DropUnitDilations},
    {"OptionalGetElement", 18, kDown, GetElementOfOptionalOnly},
    {"Pad", 18, kDown, PadEveryAxis},
    {"Reduce", 18, kDown, ReduceWithPlainAxes},
    {"Resize", 18, kDown, ResizeEveryAxis},
    {"ScatterElements", 18, kDown, RefuseNewerModes},
    {"ScatterND", 18, kDown, RefuseNewerModes},
    {"Split", 18, kDown, SplitBySizes},
    {"AveragePool", 19, kDown, AveragePoolBelow19},
    {"Cast", 19, kDown, DropSaturate},
    {"CastLike", 19, kDown, DropSaturate},
    {"Pad", 19, kDown, RefuseNewerModes},
    {"QuantizeLinear", 19, kDown, DropSaturate},
    {"Resize", 19, kDown, RefuseNewerModes},
    {"DFT", 20, kDown, DftWithAxis},
    {"GridSample", 20, kDown, nullptr, GridSampleDownTo19},
    {"DequantizeLinear", 21, kDown, LowerBlockedQuantization},
    {"GroupNormalization", 21, kDown, SpellOutNode},
    {"QuantizeLinear", 21, kDown, LowerBlockedQuantization},
    {"AveragePool", 22, kDown, PoolWithoutCeilMode},
    {"LpPool", 22, kDown, PoolWithoutCeilMode},
    {"MaxPool", 22, kDown, PoolWithoutCeilMode},
    {"DequantizeLinear", 23, kDown, DequantizeThenCast},
    {"Attention", 24, kDown, SpellOutMaskedAttention},
    {"Cast", 24, kDown, DropRoundMode},
    {"CastLike", 24, kDown, DropRoundMode},
    {"Gemm", 27, kDown, RefuseNewerMeaning},
    {"HammingWindow", 27, kDown, RefuseNewerMeaning},
    {"MeanVarianceNormalization", 27, kDown, RefuseNewerMeaning},
    {"Mod", 27, kDown, RefuseNewerMeaning},
    {"ScatterElements", 27, kDown, RefuseNewerMeaning},
    {"ScatterND", 27, kDown, RefuseNewerMeaning},
});

}  // namespace

const OpsetChange* FindOpsetChange(std::string_view op, int64_t version, OpsetChange::Direction direction) {
  if (op == "ReduceSum" || (op.starts_with("Reduce") && version == 18)) op = "Reduce";
  const auto found = std::ranges::find_if(kChanges, [&](const OpsetChange& change) {
    return change.version == version && change.direction == direction && change.op == op;
  });
  return found == kChanges.end() ? nullptr : &*found;
}

}  // namespace ortopt
