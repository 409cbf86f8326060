// Quantized operators. The weights stay quantized: the graph unpacks them, which a runtime does once, on loading.
#include <algorithm>
#include <array>

#include "absl/status/status_macros.h"
#include "graph/tensor_ops.h"
#include "passes/repair/lowerings.h"

namespace ortopt {
namespace {

// Splits each byte along the last axis into its codes, low bits first, and keeps `count` of them.
Value* UnpackCodes(Builder& b, Value* packed, int rank, int64_t bits, Size count) {
  if (bits < 8) {
    Ints shifts;
    for (int64_t shift = 0; shift < 8; shift += bits) shifts.push_back(shift);
    Value* amounts = b.Constant(TensorFromInts(DType::kUint8, {std::ssize(shifts)}, shifts));
    Value* shifted = b.Op("BitShift", {b.Unsqueeze(packed, {rank}), amounts}, {{"direction", std::string("RIGHT")}});
    std::vector<Size> sizes(rank, 0);
    sizes.back() = b.Mul(b.SizeOf(packed, rank - 1), b.List({8 / bits}));
    packed = b.Reshape(b.Op("Mod", {shifted, b.Scalar(DType::kUint8, 1 << bits)}), sizes);
  }
  return b.Slice(packed, rank - 1, 0, count);
}

// The block of each of `count` elements.
Value* BlockIndices(Builder& b, Size count, int64_t block_size) {
  return b.Op("Div", {b.Count(count), b.List({block_size})});
}

// (codes - zero_points) * scales, where the last two have an element for each block along `axis`.
Value* Dequantize(Builder& b, Value* codes, Value* scales, Value* zero_points, Value* blocks, int64_t axis) {
  scales = b.Widen(scales);
  zero_points = b.Widen(zero_points);
  if (zero_points && zero_points->rank() != 0) zero_points = b.Gather(zero_points, blocks, axis);
  Value* centred = b.Sub(b.Widen(codes), zero_points);
  return b.Mul(centred, b.Gather(scales, blocks, axis));
}

// Older opsets and most operators have no integers of under 8 bits.
Value* InWholeBytes(Builder& b, Value* x) {
  if (!x || !x->constant() || BitWidth(x->dtype()) >= 8) return x;
  const bool is_signed = x->dtype() == DType::kInt4 || x->dtype() == DType::kInt2;
  return b.Constant(Converted(x->constant(), is_signed ? DType::kInt8 : DType::kUint8), x->name);
}

struct NBits {
  int64_t k;
  int64_t n;
  int64_t bits;
  int64_t block_size;
  int64_t blocks() const { return (k + block_size - 1) / block_size; }
};

absl::StatusOr<NBits> ReadNBits(const Node& node) {
  ABSL_RETURN_IF_ERROR(CheckOnly(node, 6, {"K", "N", "bits", "block_size", "accuracy_level"}));
  const auto read = [&](std::string_view name) { return node.GetInt(name).value_or(0); };
  const NBits layout{read("K"), read("N"), read("bits"), read("block_size")};
  if (layout.bits != 2 && layout.bits != 4 && layout.bits != 8) return Unsupported("it has ", layout.bits, " bits");
  if (std::min({layout.k, layout.n, layout.block_size}) <= 0 ||
      std::max({layout.k, layout.n, layout.block_size}) > INT32_MAX) {
    return Unsupported("its K, N or block_size is out of range");
  }
  return layout;
}

// MatMulNBits' zero points as [N, blocks], or as a scalar.
Value* ZeroPoints(Builder& b, const Node& node, const NBits& layout) {
  if (!node.input(3)) return b.Scalar(DType::kFloat, 1 << (layout.bits - 1));
  Value* rows = b.Reshape(node.input(3), {layout.n, -1});
  return rows->dtype() == DType::kUint8 ? UnpackCodes(b, rows, 2, layout.bits, layout.blocks()) : rows;
}

Lowered LowerMatMulNBits(Node& node, Builder& b) {
  ABSL_ASSIGN_OR_RETURN(const NBits layout, ReadNBits(node));
  Value* codes = UnpackCodes(b, b.Reshape(node.input(1), {layout.n, -1}), 2, layout.bits, layout.k);
  Value* scales = b.Reshape(node.input(2), {layout.n, -1});
  Value* zero_points = ZeroPoints(b, node, layout);
  Value* blocks = node.input(4) ? b.Slice(node.input(4), 0, 0, layout.k) : BlockIndices(b, layout.k, layout.block_size);
  Value* weights = b.CastLike(Dequantize(b, codes, scales, zero_points, blocks, 1), node.input(0));
  return Values{b.Add(b.Op("MatMul", {node.input(0), b.Transpose(weights, {1, 0})}), node.input(5))};
}

// `tensor` as [N, blocks, ...] with one more block of zeros, and then in `dims`; null if its size is not as it should
// be.
TensorPtr WithEmptyBlock(const TensorPtr& tensor, const NBits& layout, int64_t block_elements, Ints dims) {
  const Ints blocked = {layout.n, layout.blocks(), block_elements};
  if (!tensor || CountElements(blocked) != tensor->num_elements()) return nullptr;
  const TensorPtr zeros = FilledTensor(tensor->dtype(), {layout.n, 1, block_elements}, 0);
  return Reshaped(Concatenated({Reshaped(tensor, blocked), zeros}, 1), std::move(dims));
}

// 1.16 does not pad each row of zero points to a whole byte. With an even number of blocks, nothing is padded.
absl::Status AddEmptyBlock(Builder& b, const NBits& layout, Values& inputs, Attributes& attributes) {
  const int64_t blocks = layout.blocks() + 1;
  const int64_t block_bytes = layout.block_size * layout.bits / 8;
  const TensorPtr codes = WithEmptyBlock(inputs[1]->constant(), layout, block_bytes, {layout.n, blocks, block_bytes});
  const TensorPtr scales = WithEmptyBlock(inputs[2]->constant(), layout, 1, {layout.n * blocks});
  const std::optional<int> rank = inputs[0]->rank();
  if (!codes || !scales || rank < 1) return Unsupported("its weights are not constant, or its rank is unknown");
  inputs[0] = b.PadEnd(inputs[0], *rank, *rank - 1, blocks * layout.block_size - layout.k);
  inputs[1] = b.Constant(codes, inputs[1]->name);
  inputs[2] = b.Constant(scales, inputs[2]->name);
  std::ranges::find(attributes, "K", &Attribute::name)->value = blocks * layout.block_size;
  return absl::OkStatus();
}

// GPTQ writes a g_idx even where it did not reorder the rows.
bool IsInBlockOrder(const Value& group_index, const NBits& layout) {
  const std::optional<Ints> blocks = group_index.constant() ? ReadInts(*group_index.constant()) : std::nullopt;
  if (!blocks || std::ssize(*blocks) < layout.k) return false;
  for (int64_t row = 0; row < layout.k; ++row) {
    if ((*blocks)[row] != row / layout.block_size) return false;
  }
  return true;
}

Lowered LowerGatherBlockQuantized(Node& node, Builder& b) {
  const int rank = node.input(0)->rank().value_or(0);
  const std::optional<int> gather_axis = NormalizeAxis(node.GetInt("gather_axis").value_or(0), rank);
  const std::optional<int> axis = NormalizeAxis(node.GetInt("quantize_axis").value_or(0), rank);
  const int64_t bits = node.GetInt("bits").value_or(0);
  const int64_t block_size = node.GetInt("block_size").value_or(0);
  const bool packed = node.input(0)->dtype() == DType::kUint8;
  if (!axis || !gather_axis || axis == gather_axis || !node.input(1)->rank() || (packed && axis != rank - 1)) {
    return Unsupported("it gathers along its quantized axis, or a rank is unknown");
  }
  if (block_size <= 0 || (bits != 2 && bits != 4 && bits != 8)) return Unsupported("its bits or block_size is wrong");

  const auto gather = [&](Value* x) { return x ? b.Gather(InWholeBytes(b, x), node.input(1), *gather_axis) : nullptr; };
  Value* codes = gather(node.input(0));
  Value* scales = gather(node.input(2));
  Value* zero_points = gather(node.input(3));
  const int result_rank = rank + *node.input(1)->rank() - 1;
  const int result_axis = *axis < *gather_axis ? *axis : *axis + result_rank - rank;
  if (packed) {
    codes = UnpackCodes(b, codes, result_rank, bits, Builder::kEnd);
    zero_points = zero_points ? UnpackCodes(b, zero_points, result_rank, bits, Builder::kEnd)
                              : b.Scalar(DType::kFloat, 1 << (bits - 1));
  }
  Value* blocks = BlockIndices(b, b.SizeOf(codes, result_axis), block_size);
  return Values{b.CastLike(Dequantize(b, codes, scales, zero_points, blocks, result_axis), scales)};
}

Value* ScaledProduct(Builder& b, const Values& operands, Value* left_scale, Value* right_scale, Value* bias) {
  Value* product = b.Cast(b.Op("MatMulInteger", operands), DType::kFloat);
  left_scale = b.Widen(left_scale);
  Value* scaled = b.Mul(product, b.Mul(left_scale, b.Widen(right_scale)));
  return b.Add(b.CastLike(scaled, right_scale), bias);
}

Lowered LowerDynamicQuantizeMatMul(Node& node, Builder& b) {
  const Values quantized = b.Op("DynamicQuantizeLinear", {node.input(0)}, {}, 3);
  const Values operands = {quantized[0], node.input(1), quantized[2], node.input(3)};
  return Values{ScaledProduct(b, operands, quantized[1], node.input(2), node.input(4))};
}

Lowered LowerMatMulIntegerToFloat(Node& node, Builder& b) {
  const Values operands = {node.input(0), node.input(1), node.input(4), node.input(5)};
  return Values{ScaledProduct(b, operands, node.input(2), node.input(3), node.input(6))};
}

// The three inputs from `slot` on are a tensor, its scale and its zero point.
Value* DequantizeAt(Builder& b, const Node& node, size_t slot, Attributes attributes = {}) {
  return b.Op("DequantizeLinear", {node.input(slot), node.input(slot + 1), node.input(slot + 2)},
              std::move(attributes));
}

Value* QuantizeAt(Builder& b, const Node& node, size_t slot, Value* x) {
  Value* zero_point = node.input(slot + 1) ? node.input(slot + 1) : b.Number(node.input(0), 0);
  return b.Op("QuantizeLinear", {x, node.input(slot), zero_point});
}

// QLinearX is X between DequantizeLinear and QuantizeLinear.
Lowered LowerQLinear(Node& node, Builder& b) {
  if (node.GetInt("channels_last") > 0) return Unsupported("it has the attribute 'channels_last'");
  if (node.GetInt("opset") > 0 && (node.GetInt("opset") >= 13) != (node.graph().model().opset() >= 13) &&
      node.GetInt("axis") != -1) {
    return Unsupported("its Softmax is of another opset than the model");
  }
  const std::string op = node.op().type.substr(std::string_view("QLinear").size());
  Attributes attributes = AttributesWithout(node, {"channels_last", "opset"});
  if (op == "Softmax" && attributes.empty()) attributes.push_back({"axis", int64_t{-1}});

  const bool is_concat = op == "Concat";
  const size_t count = is_concat ? node.inputs().size() / 3 : op == "Add" || op == "Mul" ? 2 : 1;
  Values operands;
  for (size_t index = 0; index < count; ++index) {
    operands.push_back(DequantizeAt(b, node, 3 * index + (is_concat ? 2 : 0)));
  }
  return Values{QuantizeAt(b, node, is_concat ? 0 : 3 * count, b.Op(op, operands, attributes))};
}

Lowered LowerQGemm(Node& node, Builder& b) {
  const auto operand = [&](size_t slot, std::string_view transpose) {
    return node.GetInt(transpose) == 1 ? b.Transpose(node.input(slot), {1, 0}) : node.input(slot);
  };
  Value* product = b.Op("MatMulInteger", {operand(0, "transA"), operand(3, "transB"), node.input(2), node.input(5)});
  Value* scale = b.Scale(b.Mul(node.input(1), node.input(4)), node.GetFloat("alpha").value_or(1));
  Value* y = b.Mul(b.Cast(b.Add(product, node.input(6)), DType::kFloat), scale);
  return Values{node.input(7) ? QuantizeAt(b, node, 7, y) : y};
}

constexpr auto kLowerings = std::to_array<NamedLowering>({
    {"com.microsoft.DynamicQuantizeMatMul", LowerDynamicQuantizeMatMul},
    {"com.microsoft.GatherBlockQuantized", LowerGatherBlockQuantized},
    {"com.microsoft.MatMulIntegerToFloat", LowerMatMulIntegerToFloat},
    {"com.microsoft.MatMulNBits", LowerMatMulNBits},
    {"com.microsoft.QGemm", LowerQGemm},
    {"com.microsoft.QLinearAdd", LowerQLinear},
    {"com.microsoft.QLinearAveragePool", LowerQLinear},
    {"com.microsoft.QLinearConcat", LowerQLinear},
    {"com.microsoft.QLinearGlobalAveragePool", LowerQLinear},
    {"com.microsoft.QLinearLeakyRelu", LowerQLinear},
    {"com.microsoft.QLinearMul", LowerQLinear},
    {"com.microsoft.QLinearSigmoid", LowerQLinear},
    {"com.microsoft.QLinearSoftmax", LowerQLinear},
});

}  // namespace

std::span<const NamedLowering> QuantizedLowerings() { return kLowerings; }

Lowered MendMatMulNBits(Node& node, Builder& b, const Runtimes& runtimes) {
  if (!node.Is("com.microsoft.MatMulNBits")) return Values();
  ABSL_ASSIGN_OR_RETURN(const NBits layout, ReadNBits(node));
  Values inputs = InputsOf(node);
  inputs.resize(6);
  Attributes attributes = AttributesWithout(node, {"weight_prepacked"});
  const auto suits = [&](const Value* result) { return !WorstObstacle(*result->producer(), runtimes); };

  Value* bias = std::exchange(inputs[5], nullptr);
  if (inputs[4] && IsInBlockOrder(*inputs[4], layout)) inputs[4] = nullptr;
  const bool packed = inputs[3] && inputs[3]->dtype() == DType::kUint8;
  if (packed && inputs[4]) inputs[3] = b.CastLike(ZeroPoints(b, node, layout), inputs[0]);
  Value* result = b.Op(node.op().name, inputs, attributes);
  if (suits(result)) return Values{b.Add(result, bias)};

  // The accuracy level only permits a kernel to lose precision.
  attributes = AttributesWithout(node, {"weight_prepacked", "accuracy_level"});
  result = b.Op(node.op().name, inputs, attributes);
  if (!suits(result) && packed && !inputs[4] && layout.blocks() % 2 == 1) {
    ABSL_RETURN_IF_ERROR(AddEmptyBlock(b, layout, inputs, attributes));
    result = b.Op(node.op().name, inputs, attributes);
  }
  return suits(result) ? Values{b.Add(result, bias)} : Values();
}

Lowered LowerBlockedQuantization(Node& node, Builder& b) {
  const int64_t block_size = node.GetInt("block_size").value_or(0);
  const int64_t axis = node.GetInt("axis").value_or(1);
  Value* x = node.input(0);
  if (node.Is("QuantizeLinear")) {
    if (block_size != 0) return Unsupported("it quantizes in blocks");
    if (node.GetInt("output_dtype") == 0) return Values();
    Value* zero_point = node.input(2);
    if (!zero_point) zero_point = b.CastLike(b.Op("ConstantOfShape", {b.Op("Shape", {node.input(1)})}), node.output());
    const Attributes attributes = AttributesWithout(node, {"output_dtype"});
    return Values{b.Op("QuantizeLinear", {x, node.input(1), zero_point}, attributes)};
  }
  Value* codes = InWholeBytes(b, x);
  Value* zero_points = InWholeBytes(b, node.input(2));
  if (block_size <= 0) return codes == x ? Values() : b.Copy(node, {codes, node.input(1), zero_points});
  Value* blocks = BlockIndices(b, b.SizeOf(codes, axis), block_size);
  return Values{b.CastLike(Dequantize(b, codes, node.input(1), zero_points, blocks, axis), node.input(1))};
}

}  // namespace ortopt
