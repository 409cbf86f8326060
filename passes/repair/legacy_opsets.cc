// Operators of the opsets below 7, when broadcasting and test mode were attributes, and the experimental ones that
// ONNX Runtime runs up to opset 9.
#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/ascii.h"
#include "passes/repair/lowerings.h"
#include "passes/repair/opset_changes.h"

namespace ortopt {
namespace {

// A second operand with `broadcast` lines up with the first from `axis` on, not from the end.
Lowered AlignOperand(Node& node, Builder& b, int64_t axis) {
  const std::optional<int> rank = node.input(0)->rank();
  const std::optional<int> operand_rank = node.input(1)->rank();
  if (!rank || !operand_rank) return Unsupported("the ranks of its inputs are unknown");
  const std::optional<int> first = NormalizeAxis(axis, *rank);
  if (!first || *first + *operand_rank >= *rank) return Values();
  const Ints axes = ConsecutiveAxes(*rank - *first - *operand_rank, *operand_rank);
  node.SetInput(1, b.Unsqueeze(node.input(1), axes));
  return Values();
}

// The experimental operators have no signatures, so their defaults are written here. Only float has kernels.
Value* Factor(const Node& node, Builder& b, std::string_view name, float otherwise) {
  const auto* number = Written<float>(node, name);
  return b.Scalar(DType::kFloat, number ? *number : otherwise);
}

Lowered LowerAffine(Node& node, Builder& b) {
  Value* scaled = b.Mul(node.input(0), Factor(node, b, "alpha", 1));
  return Values{b.Add(scaled, Factor(node, b, "beta", 0))};
}

Lowered LowerScale(Node& node, Builder& b) { return Values{b.Mul(node.input(0), Factor(node, b, "scale", 1))}; }

Lowered LowerImageScaler(Node& node, Builder& b) {
  Value* scaled = b.Mul(node.input(0), Factor(node, b, "scale", 1));
  const auto* bias = Written<std::vector<float>>(node, "bias");
  if (!bias || bias->empty()) return Values{scaled};
  const std::vector<double> numbers(bias->begin(), bias->end());
  return Values{b.Add(scaled, b.Constant(TensorFromDoubles(DType::kFloat, {std::ssize(numbers), 1, 1}, numbers)))};
}

// alpha * f(beta * x)
Lowered LowerScaledActivation(Node& node, Builder& b) {
  Value* inner = b.Mul(node.input(0), Factor(node, b, "beta", 1));
  Value* activated = b.Op(node.op().type == "ScaledTanh" ? "Tanh" : "Softplus", {inner});
  return Values{b.Mul(activated, Factor(node, b, "alpha", 1))};
}

// `border` is left, top, right and bottom. `scale` is a height and a width, and overrides the last two.
Lowered LowerCrop(Node& node, Builder& b) {
  const Ints* border = Written<Ints>(node, "border");
  const Ints* size = Written<Ints>(node, "scale");
  if (!border || border->size() != 4 || (size && size->size() != 2)) return Unsupported("its border or scale is wrong");
  Value* x = node.input(0);
  for (const int axis : {0, 1}) {
    const int64_t start = (*border)[1 - axis];
    const int64_t margin = (*border)[3 - axis];
    x = b.Slice(x, 2 + axis, start, size ? start + (*size)[axis] : margin > 0 ? -margin : Builder::kEnd);
  }
  return Values{x};
}

Lowered LowerDynamicSlice(Node& node, Builder& b) { return Values{b.Op("Slice", InputsOf(node))}; }

constexpr auto kExperimental = std::to_array<NamedLowering>({
    {"Affine", LowerAffine},
    {"Crop", LowerCrop},
    {"DynamicSlice", LowerDynamicSlice},
    {"ImageScaler", LowerImageScaler},
    {"ParametricSoftplus", LowerScaledActivation},
    {"Scale", LowerScale},
    {"ScaledTanh", LowerScaledActivation},
});

}  // namespace

Lowering FindExperimentalLowering(const Node& node) {
  const auto* found = std::ranges::find(kExperimental, node.op().name, &NamedLowering::op);
  return found != kExperimental.end() && node.input(0) ? found->lower : nullptr;
}

Lowered AdaptLegacyNode(Node& node, Builder& b, int64_t from) {
  const std::string& op = node.op().name;
  const auto number = [&](std::string_view name, int64_t otherwise) {
    return Written<int64_t>(node, name) ? *Written<int64_t>(node, name) : otherwise;
  };
  if (op == "Tile" && from < 6) return Unsupported("Tile took other inputs then");
  if (op == "Concat") node.SetAttribute({"axis", number("axis", 1)});
  if (op == "Pad") RenameAttribute(node, "paddings", "pads");
  if (const auto* name = op == "Cast" ? Written<std::string>(node, "to") : nullptr) {
    node.SetAttribute({"to", static_cast<int64_t>(DTypeNamed(absl::AsciiStrToLower(*name)).value_or(DType::kUnknown))});
  }
  if (const auto* power = op.ends_with("LpPool") ? Written<float>(node, "p") : nullptr) {
    if (*power != 1 && *power != 2) return Unsupported("its p is neither 1 nor 2");
    node.SetAttribute({"p", static_cast<int64_t>(*power)});
  }
  if (const auto *height = Written<float>(node, "height_scale"), *width = Written<float>(node, "width_scale");
      height && width) {
    node.SetAttribute({"scales", std::vector<float>{1, 1, *height, *width}});
  }
  if (op == "BatchNormalization" && number("is_test", 0) == 0 && node.outputs().size() > 1) {
    return Unsupported("it is in training mode");
  }

  const bool binary = node.input(0) && node.input(1);
  const bool has_axis = binary && number("broadcast", 0) != 0 && Written<int64_t>(node, "axis");
  const bool per_channel = binary && op == "PRelu" && node.input(1)->rank() == 1;
  const int64_t axis = number("axis", 1);
  if (node.op().traits.elementwise) node.RemoveAttribute("axis");
  for (const char* name :
       {"broadcast", "consumed_inputs", "is_test", "output_sequence", "height_scale", "width_scale"}) {
    node.RemoveAttribute(name);
  }
  return has_axis || per_channel ? AlignOperand(node, b, axis) : Values();
}

}  // namespace ortopt
