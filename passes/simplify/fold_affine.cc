// Folds constant scales and shifts into the weights of Conv, ConvTranspose, Gemm, MatMul and BatchNormalization.
#include <algorithm>
#include <cmath>

#include "graph/magnitude.h"
#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

// A weight that others read too is copied only if it is this small.
constexpr int64_t kMaxCopiedBytes = 16 << 10;
constexpr int64_t kMaxHeldElements = 1 << 20;
// A factor beyond this is a mask's, and could overflow a weight.
constexpr double kMaxScale = 1e10;
// Subtracting a larger mean after the sum, instead of before it, would cancel too many digits.
constexpr double kMaxInputOffset = 256;

using Numbers = std::vector<double>;

// x * scale + shift. Each has one number, or one for every position along `axis`.
struct Affine {
  Value* x = nullptr;
  Numbers scale = {1};
  Numbers shift = {0};
  std::optional<int> axis;

  bool scales() const {
    return std::ranges::any_of(scale, [](double factor) { return factor != 1; });
  }
  bool shifts() const {
    return std::ranges::any_of(shift, [](double term) { return term != 0; });
  }
  bool Fits(int channel_axis, int64_t channels) const {
    return !axis || (axis == channel_axis && std::max(std::ssize(scale), std::ssize(shift)) == channels);
  }
};

double At(const Numbers& numbers, int64_t channel) { return numbers[numbers.size() == 1 ? 0 : channel]; }

TensorPtr AsTensor(const Numbers& numbers) { return TensorFromDoubles(DType::kDouble, {std::ssize(numbers)}, numbers); }

std::optional<Numbers> NumbersOf(const Value* value) {
  if (!value || !value->constant() || !IsFloat(value->dtype())) return std::nullopt;
  const int64_t count = value->constant()->num_elements();
  return count > 0 && count <= kMaxHeldElements ? ReadDoubles(*value->constant()) : std::nullopt;
}

std::optional<Affine> MatchBatchNorm(const Node& node) {
  const bool training = node.GetInt("training_mode").value_or(0) != 0 ||
                        std::ranges::any_of(node.outputs().subspan(1), [](const Value* output) { return output; });
  if (training || node.GetInt("spatial") == 0 || node.input(0)->rank() < 2) return std::nullopt;
  std::vector<Numbers> parts;  // Scale, bias, mean and variance.
  for (const Value* input : node.inputs().subspan(1)) {
    std::optional<Numbers> numbers = NumbersOf(input);
    if (!numbers || input->rank() != 1 || !HaveSameShape(input, node.input(1))) return std::nullopt;
    parts.push_back(*std::move(numbers));
  }
  Affine affine = {node.input(0), parts[0], parts[1], 1};
  const double epsilon = node.GetFloat("epsilon").value_or(0);
  for (size_t i = 0; i < affine.scale.size(); ++i) {
    affine.scale[i] /= std::sqrt(parts[3][i] + epsilon);
    affine.shift[i] -= parts[2][i] * affine.scale[i];
  }
  return affine;
}

std::optional<Affine> MatchArithmetic(const Node& node) {
  const int slot = node.input(1)->constant() ? 1 : 0;
  Affine affine = {node.input(1 - slot)};
  const Value* constant = node.input(slot);
  if (!constant->constant() || affine.x->constant() || (node.Is("Div") && slot == 0)) return std::nullopt;
  const Ints& dims = constant->constant()->dims();
  if (std::ssize(dims) > affine.x->rank().value_or(0)) return std::nullopt;
  for (int i = 0; i < std::ssize(dims); ++i) {
    if (dims[i] == 1) continue;
    if (affine.axis) return std::nullopt;
    affine.axis = i + *affine.x->rank() - static_cast<int>(dims.size());
  }
  std::optional<Numbers> numbers = NumbersOf(constant);
  if (!numbers) return std::nullopt;
  for (double& number : *numbers) number = node.Is("Div") ? 1 / number : node.Is("Sub") && slot == 1 ? -number : number;
  if (node.Is("Sub") && slot == 0) affine.scale = {-1};
  (node.Is("Mul") || node.Is("Div") ? affine.scale : affine.shift) = *std::move(numbers);
  return affine;
}

bool IsArithmetic(const Node& node) { return node.Is("Add") || node.Is("Sub") || node.Is("Mul") || node.Is("Div"); }

std::optional<Affine> MatchAffine(const Node* node) {
  if (!node || !(IsArithmetic(*node) || node->Is("BatchNormalization")) || !node->output() ||
      !IsFloat(node->output()->dtype())) {
    return std::nullopt;
  }
  std::optional<Affine> affine = IsArithmetic(*node) ? MatchArithmetic(*node) : MatchBatchNorm(*node);
  const bool tame = affine && std::ranges::all_of(affine->scale, [](double x) { return std::abs(x) < kMaxScale; }) &&
                    std::ranges::all_of(affine->shift, [](double x) { return std::isfinite(x); });
  return tame ? affine : std::nullopt;
}

// A node with a constant weight in slot 1, seen as a grouped linear map.
struct Layer {
  Node* node = nullptr;
  Value* bias = nullptr;  // For MatMul, that of an Add after it.
  // The weight, reshaped to [groups, outputs, inputs, taps], or with the middle two swapped.
  Ints grouped_dims;
  bool inputs_first = false;

  Value* weight() const { return node->input(1); }
  int64_t outputs() const { return grouped_dims[0] * grouped_dims[inputs_first ? 2 : 1]; }
  int64_t inputs() const { return grouped_dims[0] * grouped_dims[inputs_first ? 1 : 2]; }
  // The axis that holds the channels of `value`, the layer's input or output; -1 if that is unknown.
  int ChannelAxis(const Value& value) const { return node->Is("MatMul") ? value.rank().value_or(0) - 1 : 1; }
};

std::optional<Layer> MatchLayer(Node* node) {
  if (!node || !node->input(1) || !node->input(1)->constant() || !IsFloat(node->input(1)->dtype())) return std::nullopt;
  const Tensor& weight = *node->input(1)->constant();
  const Ints& dims = weight.dims();
  if (weight.num_elements() == 0) return std::nullopt;
  if ((node->Is("Conv") || node->Is("ConvTranspose")) && dims.size() > 2) {
    const int64_t groups = node->GetInt("group").value_or(1);
    if (groups < 1 || dims[0] % groups != 0) return std::nullopt;
    const int64_t taps = weight.num_elements() / dims[0] / dims[1];
    return Layer{node, node->input(2), {groups, dims[0] / groups, dims[1], taps}, node->Is("ConvTranspose")};
  }
  if ((node->Is("Gemm") || node->Is("MatMul")) && dims.size() == 2) {
    return Layer{node, node->input(2), {1, dims[0], dims[1], 1}, node->GetInt("transB").value_or(0) == 0};
  }
  if (node->Is("BatchNormalization") && MatchBatchNorm(*node)) return Layer{node, node->input(2), {dims[0], 1, 1, 1}};
  return std::nullopt;
}

// The layer that computes `value` for one reader alone.
std::optional<Layer> LayerBehind(const Value* value) {
  if (!SoleReader(value)) return std::nullopt;
  const Node* add = ProducedBy(value, "Add");
  if (!add) return MatchLayer(value->producer());
  const int slot = add->input(1)->constant() ? 1 : 0;
  std::optional<Layer> layer = MatchLayer(SolelyProducedBy(add->input(1 - slot), "MatMul"));
  const std::optional<Affine> bias = layer ? MatchAffine(add) : std::nullopt;
  if (!bias || !bias->Fits(layer->ChannelAxis(*value), layer->outputs())) return std::nullopt;
  layer->bias = add->input(slot);
  return layer;
}

// The parts of a layer's replacement.
struct Refit {
  explicit Refit(const Layer& old)
      : layer(old),
        input(old.node->input(0)),
        alpha(old.node->GetFloat("alpha").value_or(1)),
        weight(old.weight()->constant()) {
    if (!old.bias) return;
    bias =
        Multiplied(Converted(old.bias->constant(), DType::kDouble), AsTensor({old.node->GetFloat("beta").value_or(1)}));
  }

  DType dtype() const { return layer.weight()->dtype(); }

  // By input channel or by output channel. Gemm takes one factor as an attribute, and so leaves its weight alone.
  void Scale(const Numbers& scale, bool of_inputs) {
    if (const double product = alpha * scale[0]; layer.node->Is("Gemm") && scale.size() == 1 &&
                                                 (dtype() == DType::kFloat || static_cast<float>(product) == product)) {
      alpha = product;
      return;
    }
    Ints dims = {1, 1, 1, 1};
    const int axis = of_inputs == layer.inputs_first ? 1 : 2;
    if (scale.size() > 1) dims[0] = layer.grouped_dims[0], dims[axis] = layer.grouped_dims[axis];
    // A matrix keeps its rank, so that a transpose beneath it still streams well.
    const bool matrix = weight->rank() == 2;
    const DType wide = dtype() == DType::kDouble ? DType::kDouble : DType::kFloat;
    const TensorPtr scaled = Multiplied(Converted(matrix ? weight : Reshaped(weight, layer.grouped_dims), wide),
                                        TensorFromDoubles(wide, matrix ? Ints{dims[1], dims[2]} : dims, scale));
    weight = Reshaped(Converted(scaled, dtype()), weight->dims());
  }

  void Shift(const Numbers& shift) { bias = bias ? Added(bias, AsTensor(shift)) : AsTensor(shift); }

  const Layer& layer;
  Value* input;
  double alpha;
  TensorPtr weight;
  TensorPtr bias;  // In double, with Gemm's beta applied. Null if there is none.
};

// Whether float16 holds the numbers, with digits to spare for the smaller ones.
bool SuitsHalf(const TensorPtr& tensor, double least) {
  const absl::StatusOr<Magnitude> magnitude = MeasureMagnitude(tensor);
  return magnitude.ok() && magnitude->all_finite && magnitude->largest >= least;
}

Outcome ReplaceLayer(Value* result, const Refit& refit, Rewriter& rw) {
  const Layer& layer = refit.layer;
  const Node& node = *layer.node;
  const bool is_product = node.Is("Gemm") || node.Is("MatMul");
  const bool new_weight = refit.weight != layer.weight()->constant();
  const TensorPtr bias = Converted(is_product ? refit.bias : Expanded(refit.bias, {layer.outputs()}), refit.dtype());
  if (!refit.weight || (layer.bias && !bias)) return rw.Decline("the weights have been through too many steps");
  for (const Value* copied : {new_weight ? layer.weight() : nullptr, layer.bias}) {
    if (copied && !copied->has_one_use() && copied->constant()->num_bytes() > kMaxCopiedBytes) {
      return rw.Decline("'%s' has other readers, so it would be stored twice", copied->name);
    }
  }
  if (refit.dtype() == DType::kFloat16 &&
      ((new_weight && !SuitsHalf(refit.weight, 0x1p-8)) || (bias && !SuitsHalf(bias, 0)))) {
    return rw.Decline("the new weights would not fit float16");
  }

  Value* new_bias = bias ? rw.Constant(bias, layer.bias ? layer.bias->name : "") : nullptr;
  std::vector<Value*> inputs = InputsOf(node);
  inputs.resize(std::max<size_t>(inputs.size(), 3));
  inputs[0] = refit.input;
  if (new_weight) inputs[1] = rw.Constant(refit.weight, layer.weight()->name);
  if (!node.Is("MatMul")) inputs[2] = new_bias;
  Node& copy = rw.AddCopy(node, inputs);
  if (node.Is("Gemm")) {
    copy.RemoveAttribute("beta");
    copy.RemoveAttribute("alpha");
    if (refit.alpha != 1) copy.SetAttribute({"alpha", static_cast<float>(refit.alpha)});
  }
  Value* output = node.Is("MatMul") && new_bias ? rw.Add("Add", {copy.output(), new_bias}) : copy.output();
  return rw.Replace(result, output, SameShape::kByConstruction);
}

// (W x + b) * scale + shift = (W * scale) x + (b * scale + shift)
Outcome FoldIntoLayerBefore(Node& root, Rewriter& rw) {
  const Value* x = root.input(root.input(0)->constant() ? 1 : 0);
  const std::optional<Layer> layer = LayerBehind(x);
  if (!layer || (layer->bias && !layer->bias->constant())) return Outcome::kNoMatch;
  const std::optional<Affine> affine = MatchAffine(&root);
  if (!affine || affine->x != x) return Outcome::kNoMatch;
  // MatMul has no place for a shift, so it would stay a node.
  if (layer->node->Is("MatMul") && !layer->bias && affine->shifts() && IsArithmetic(root)) return Outcome::kNoMatch;
  if (!affine->Fits(layer->ChannelAxis(*x), layer->outputs())) {
    return rw.Decline("the constant varies along another axis than the channels of %s", layer->node->Describe());
  }
  Refit refit(*layer);
  if (affine->scales()) {
    refit.Scale(affine->scale, false);
    refit.bias = Multiplied(refit.bias, AsTensor(affine->scale));
  }
  if (affine->shifts()) refit.Shift(affine->shift);
  return ReplaceLayer(root.output(), refit, rw);
}

// Whether `value` is a product or quotient of two variables, give or take scales and shifts. Those then belong to a
// spelled-out norm or activation, which would no longer be fused without them.
bool EndsFormula(const Value* value) {
  constexpr int kMaxSteps = 4;
  for (int step = 0; step < kMaxSteps && value->producer(); ++step) {
    const Node& node = *value->producer();
    if (!IsArithmetic(node) && !node.Is("Cast")) return false;
    if (!node.Is("Cast") && !node.input(0)->constant() && !node.input(1)->constant()) {
      return node.Is("Mul") || node.Is("Div");
    }
    value = node.input(node.input(0)->constant() && node.input(1) ? 1 : 0);
  }
  return false;
}

bool IsPadded(const Node& conv) {
  return conv.GetString("auto_pad").starts_with("SAME") || !AllAre(conv.GetInts("pads").value_or(Ints()), 0);
}

// W shift, for a layer in which every output sees all of its taps.
std::optional<Numbers> ResponseTo(const Affine& affine, const Layer& layer) {
  const bool whole = layer.node->Is("Gemm") || (layer.node->Is("Conv") && !IsPadded(*layer.node));
  if (!whole || BitWidth(layer.weight()->dtype()) < 32) return std::nullopt;
  for (int64_t channel = 0; channel < layer.inputs(); ++channel) {
    if (std::abs(At(affine.shift, channel)) > kMaxInputOffset * std::abs(At(affine.scale, channel))) {
      return std::nullopt;
    }
  }
  const std::optional<Numbers> weights = NumbersOf(layer.weight());
  if (!weights) return std::nullopt;
  const Ints& dims = layer.grouped_dims;
  const double alpha = layer.node->GetFloat("alpha").value_or(1);
  Numbers response(layer.outputs());
  for (int64_t i = 0; i < std::ssize(*weights); ++i) {
    int64_t output = i / dims[3] / dims[2];
    int64_t input = output / dims[1] * dims[2] + i / dims[3] % dims[2];
    if (layer.inputs_first) std::swap(output, input);
    response[output] += alpha * (*weights)[i] * At(affine.shift, input);
  }
  return response;
}

// W (x * scale + shift) + b = (W * scale) x + (W shift + b)
Outcome FoldIntoLayerAfter(Node& root, Rewriter& rw) {
  Value* scaled = root.input(0);
  const std::optional<Layer> layer = SoleReader(scaled) ? MatchLayer(&root) : std::nullopt;
  if (!layer || (layer->bias && !layer->bias->constant()) || root.GetInt("transA") == 1) return Outcome::kNoMatch;
  const std::optional<Affine> affine = MatchAffine(scaled->producer());
  if (!affine || !affine->Fits(layer->ChannelAxis(*scaled), layer->inputs()) || EndsFormula(affine->x)) {
    return Outcome::kNoMatch;
  }
  // The constant must not be what broadcasts one channel to many.
  if (affine->axis && (*affine->x->shape())[*affine->axis] != Dim(layer->inputs())) return Outcome::kNoMatch;
  Refit refit(*layer);
  refit.input = affine->x;
  if (affine->shifts()) {
    const std::optional<Numbers> response = ResponseTo(*affine, *layer);
    if (!response) return Outcome::kNoMatch;
    refit.Shift(*response);
  }
  if (affine->scales()) refit.Scale(affine->scale, true);
  return ReplaceLayer(root.output(), refit, rw);
}

bool IsBiasOptional(const Node& node) {
  return node.op().signature->input(2)->arity == Signature::Parameter::Arity::kOptional;
}

Outcome DropZeroBias(Node& node, Rewriter& rw) {
  const Value* bias = node.input(2);
  if (!bias || !bias->constant() || !IsBiasOptional(node) || UniformValue(*bias->constant()) != 0) {
    return Outcome::kNoMatch;
  }
  return rw.ReplaceNode(node, rw.AddCopy(node, {node.input(0), node.input(1)}), SameShape::kByConstruction);
}

}  // namespace

std::vector<Rule> FoldAffineRules() {
  return {
      {"fold-output-affine", {"BatchNormalization", "Mul", "Div", "Add", "Sub"}, FoldIntoLayerBefore},
      {"fold-input-affine", {"Conv", "ConvTranspose", "Gemm", "MatMul"}, FoldIntoLayerAfter},
      {"zero-bias", {"Conv", "ConvTranspose", "Gemm"}, DropZeroBias},
  };
}

}  // namespace ortopt
