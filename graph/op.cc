#include "graph/op.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace ortopt {
namespace {

// Lists of operator types, each with a space on both sides.
constexpr std::string_view kImpure =
    " Bernoulli Dropout If Loop Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike Scan"
    " SequenceMap ";
constexpr std::string_view kCommutative = " Add And BitwiseAnd BitwiseOr BitwiseXor Equal Max Mean Min Mul Or Sum Xor ";
constexpr std::string_view kOtherElementwise =
    " Abs Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseNot Cast Ceil Celu Clip Cos Cosh Div Elu Erf Exp Floor Gelu"
    " Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Mish Mod Neg"
    " Not Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Swish Tan Tanh"
    " ThresholdedRelu Where ";

// ONNX Runtime also has operators that draw random numbers or keep state, so only these are taken to be pure.
constexpr std::string_view kPureContrib =
    " Attention BiasAdd BiasGelu BiasSoftmax BiasSplitGelu CDist DequantizeLinear DynamicQuantizeLSTM"
    " DynamicQuantizeMatMul EmbedLayerNormalization ExpandDims FastGelu FusedConv FusedGemm FusedMatMul"
    " GatherBlockQuantized GatherND Gelu GemmFastGelu GridSample GroupNorm GroupQueryAttention Inverse MatMulBnb4"
    " MatMulInteger16 MatMulIntegerToFloat MatMulNBits MultiHeadAttention NhwcConv QAttention QEmbedLayerNormalization"
    " QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool QLinearLeakyRelu"
    " QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere QuantizeLinear QuickGelu RelativePositionBias"
    " RotaryEmbedding SkipGroupNorm SkipLayerNormalization SkipSimplifiedLayerNormalization TransposeMatMul Trilu ";
constexpr std::string_view kElementwiseContrib = " Gelu QuickGelu ";

bool Lists(std::string_view list, std::string_view type) {
  return absl::StrContains(list, absl::StrCat(" ", type, " "));
}

const Signature::Parameter* ParameterAt(const std::vector<Signature::Parameter>& parameters, int slot) {
  if (slot < 0 || parameters.empty()) return nullptr;
  if (slot < std::ssize(parameters)) return &parameters[slot];
  return parameters.back().arity >= Signature::Parameter::Arity::kVariadic ? &parameters.back() : nullptr;
}

}  // namespace

const Signature::Parameter* Signature::input(int slot) const { return ParameterAt(inputs, slot); }

const Signature::Parameter* Signature::output(int slot) const { return ParameterAt(outputs, slot); }

std::optional<int> Signature::FindInput(std::string_view name) const {
  const auto found = std::ranges::find(inputs, name, &Parameter::name);
  return found == inputs.end() ? std::nullopt : std::optional<int>(found - inputs.begin());
}

const Signature::AttributeSpec* Signature::FindAttribute(std::string_view name) const {
  const auto found = std::ranges::find(attributes, name, &AttributeSpec::name);
  return found == attributes.end() ? nullptr : &*found;
}

OpTraits TraitsOf(std::string_view name) {
  if (absl::ConsumePrefix(&name, "com.microsoft.")) {
    return {.pure = Lists(kPureContrib, name), .elementwise = Lists(kElementwiseContrib, name)};
  }
  const bool commutative = Lists(kCommutative, name);
  return {.pure = !Lists(kImpure, name),
          .elementwise = commutative || Lists(kOtherElementwise, name),
          .commutative = commutative};
}

}  // namespace ortopt
