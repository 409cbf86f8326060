// Operators whose output has the shape of an input, or of several broadcast together; and integer arithmetic.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "graph/infer/rules.h"

namespace ortopt {
namespace {

using Element = std::optional<Dim>;

// A factor this large is a hash's, whose product is meant to wrap.
bool HasHashFactor(Dim value) {
  constexpr int64_t kLimit = 1 << 30;
  const auto is_large = [](const DimTerm& term) { return term.coefficient > kLimit || term.coefficient < -kLimit; };
  return !value.is_constant() && std::ranges::any_of(value.terms(), is_large);
}

// Sizes are taken to fit in 32 bits, and arithmetic on them not to overflow. Anything else must be proved to fit.
bool Fits(Dim value, DType dtype) {
  if (HasHashFactor(value)) return false;
  if (dtype == DType::kInt64) return true;
  if (!IsInteger(dtype) || dtype == DType::kUint64) return false;
  const int bits = BitWidth(dtype) - (IsSignedInteger(dtype) ? 1 : 0);
  const int64_t highest = (int64_t{1} << bits) - 1, lowest = IsSignedInteger(dtype) ? -highest - 1 : 0;
  if (dtype == DType::kInt32 && !value.is_constant()) {
    const auto is_size = [](Dim symbol) { return symbol.lower_bound() >= 0; };
    if (!std::ranges::all_of(SymbolsOf(value), is_size)) return false;
    // With every size at 1, what remains is the part that no input can keep small.
    value = Substitute(value,
                       [](Dim atom) { return atom.atom()->kind == Atom::Kind::kSymbol ? Element(1) : std::nullopt; });
  }
  return value.lower_bound() >= lowest && value.upper_bound() <= highest;
}

// Fills output 0 with `element(index)`, if that gives at least one. The others get symbols of their own.
void SetContents(Inference& ctx, size_t count, absl::FunctionRef<Element(size_t)> element) {
  absl::InlinedVector<Element, 8> elements;
  for (size_t index = 0; index < count; ++index) {
    const Element value = element(index);
    const bool fits = value && (ctx.out().dtype == DType::kBool || Fits(*value, ctx.out().dtype));
    elements.push_back(fits ? value : std::nullopt);
  }
  if (count > 0 && std::ranges::none_of(elements, &Element::has_value)) return;
  Contents& contents = ctx.out().contents.emplace();
  for (const Element& value : elements) {
    contents.push_back(value ? *value : ctx.FreshElement(static_cast<int>(contents.size())));
  }
}

void BroadcastAll(Inference& ctx) {
  absl::InlinedVector<int, 4> slots(ctx.num_inputs());
  std::iota(slots.begin(), slots.end(), 0);
  BroadcastInputs(ctx, slots);
}

// The inputs' contents, broadcast to the output's shape; empty unless all have some.
std::vector<Contents> OperandContents(Inference& ctx) {
  for (int slot = 0; slot < ctx.num_inputs(); ++slot) {
    if (!ctx.contents(slot)) return {};
  }
  const bool sound = ctx.out().shape && ctx.defect() == Inference::Defect::kNone;
  const std::optional<Ints> dims = sound ? SmallDims(*ctx.out().shape) : std::nullopt;
  std::vector<Contents> operands;
  for (int slot = 0; dims && slot < ctx.num_inputs(); ++slot) {
    operands.push_back(*BroadcastContents(ctx.in(slot), *dims));
  }
  return operands;
}

using Combine = Element (*)(Inference&, Dim, Dim);

void Fold(Inference& ctx, Combine combine) {
  BroadcastAll(ctx);
  const std::vector<Contents> operands = OperandContents(ctx);
  if (operands.empty()) return;
  SetContents(ctx, operands[0].size(), [&](size_t index) {
    Element result = operands[0][index];
    for (size_t slot = 1; result && slot < operands.size(); ++slot) {
      const Dim other = operands[slot][index];
      const bool numbers = result->is_constant() && other.is_constant();
      result = combine(ctx, *result, other);
      if (numbers && result && !result->is_constant()) result.reset();  // Overflow.
    }
    return result;
  });
}

template <Combine Function>
void Arithmetic(Inference& ctx) {
  Fold(ctx, Function);
}

void Map(Inference& ctx, absl::FunctionRef<Element(Dim)> function) {
  LikeFirstInput(ctx);
  if (const Contents* input = ctx.contents(0)) {
    SetContents(ctx, input->size(), [&](size_t index) { return function((*input)[index]); });
  }
}

// 1 for a value that is not negative, -1 for one that is not positive.
std::optional<int> SignOf(const Inference& ctx, Dim value) {
  if (ctx.LessOrEqual(0, value)) return 1;
  return ctx.LessOrEqual(value, 0) ? std::optional(-1) : std::nullopt;
}

// Integer Div rounds toward zero.
Element Quotient(Inference& ctx, Dim a, Dim b) {
  if (b == 0) return std::nullopt;
  if (const Element exact = ExactDiv(a, b)) return exact;
  const std::optional<int> sign_a = SignOf(ctx, a), sign_b = SignOf(ctx, b);
  if (!sign_a || !sign_b) return std::nullopt;
  return FloorDiv(a * *sign_a, b * *sign_b) * (*sign_a * *sign_b);
}

Element Remainder(Inference& ctx, Dim a, Dim b) {
  if (b == 0) return std::nullopt;
  const bool truncates = ctx.Int("fmod") != 0;
  // ONNX Runtime takes fmod of integers through doubles in some releases.
  if (truncates && (ExceedsDouble(a) || ExceedsDouble(b))) return std::nullopt;
  const Element quotient = truncates ? Quotient(ctx, a, b) : FloorDiv(a, b);
  return quotient ? Element(a - *quotient * b) : std::nullopt;
}

Element Sum(Inference&, Dim a, Dim b) { return a + b; }
Element Difference(Inference&, Dim a, Dim b) { return a - b; }
Element Product(Inference&, Dim a, Dim b) { return a * b; }
Element Least(Inference& ctx, Dim a, Dim b) { return ctx.Smaller(a, b); }
Element Greatest(Inference& ctx, Dim a, Dim b) { return ctx.Larger(a, b); }

Element AtMost(Inference& ctx, Dim a, Dim b) {
  if (ctx.LessOrEqual(a, b)) return 1;
  if (a.is_constant() && b.is_constant()) return 0;
  return ctx.LessOrEqual(b + 1, a) ? Element(0) : std::nullopt;
}

Element Negated(Element truth) { return truth && truth->is_constant() ? Element(*truth == 0) : std::nullopt; }
Element AtLeast(Inference& ctx, Dim a, Dim b) { return AtMost(ctx, b, a); }
Element Above(Inference& ctx, Dim a, Dim b) { return Negated(AtMost(ctx, a, b)); }
Element Below(Inference& ctx, Dim a, Dim b) { return Negated(AtMost(ctx, b, a)); }

Element Same(Inference& ctx, Dim a, Dim b) {
  if (a == b) return 1;
  return ProvedDifferent(a, b) || Above(ctx, a, b) == 1 || Below(ctx, a, b) == 1 ? Element(0) : std::nullopt;
}

Element Both(Inference&, Dim a, Dim b) { return a == 0 || b == 1 ? a : b == 0 || a == 1 ? Element(b) : std::nullopt; }
Element Either(Inference&, Dim a, Dim b) { return a == 1 || b == 0 ? a : b == 1 || a == 0 ? Element(b) : std::nullopt; }
Element Different(Inference& ctx, Dim a, Dim b) { return Negated(Same(ctx, a, b)); }

void InferWhere(Inference& ctx) {
  BroadcastAll(ctx);
  const std::vector<Contents> operands = OperandContents(ctx);
  if (operands.size() != 3) return;
  SetContents(ctx, operands[0].size(), [&](size_t index) -> Element {
    const Dim condition = operands[0][index], a = operands[1][index], b = operands[2][index];
    if (a != b && !condition.is_constant()) return std::nullopt;
    return condition == 0 ? b : a;
  });
}

void Convert(Inference& ctx) {
  const DType dtype = ctx.out().dtype;
  Map(ctx, [&](Dim value) { return dtype == DType::kBool ? Different(ctx, value, 0) : value; });
}

void InferCast(Inference& ctx) {
  TypeFromAttribute(ctx, "to");
  Convert(ctx);
}

void InferIdentity(Inference& ctx) {
  ctx.out() = ctx.in(0);
  ctx.out().constant = nullptr;
}

void InferClip(Inference& ctx) {
  const Element low = ctx.contents(1) ? ctx.Scalar(1) : std::nullopt;
  const Element high = ctx.contents(2) ? ctx.Scalar(2) : std::nullopt;
  Map(ctx, [&](Dim value) -> Element {
    if (ctx.has(1) != low.has_value() || ctx.has(2) != high.has_value()) return std::nullopt;
    if (low) value = ctx.Larger(value, *low);
    return high ? ctx.Smaller(value, *high) : value;
  });
}

void InferDropout(Inference& ctx) { ctx.out(0).shape = ctx.out(1).shape = ctx.in(0).shape; }

void InferQuantize(Inference& ctx) {
  LikeFirstInput(ctx);
  if (ctx.has(2)) return;
  ctx.out().dtype = DType::kUint8;
  TypeFromAttribute(ctx, "output_dtype");
}

void InferDequantize(Inference& ctx) {
  LikeFirstInput(ctx);
  ctx.out().dtype = ctx.in(1).dtype;
  TypeFromAttribute(ctx, "output_dtype");
}

void InferDynamicQuantize(Inference& ctx) {
  LikeFirstInput(ctx);
  for (const int slot : {1, 2}) ctx.out(slot).shape.emplace();
}

// For operators whose `dtype` defaults to the input's type.
void InferLike(Inference& ctx) {
  LikeFirstInput(ctx);
  ctx.out().dtype = ctx.in(0).dtype;
  TypeFromAttribute(ctx, "dtype");
}

}  // namespace

bool ExceedsDouble(Dim value) { return value.is_constant() && std::abs(static_cast<double>(value.offset())) >= 0x1p53; }

void LikeFirstInput(Inference& ctx) { ctx.out().shape = ctx.in(0).shape; }

void BroadcastInputs(Inference& ctx, std::span<const int> slots) {
  if (slots.empty() || !std::ranges::all_of(slots, [&](int slot) { return ctx.shape(slot) != nullptr; })) return;
  Shape& shape = ctx.out().shape.emplace(*ctx.shape(slots[0]));
  for (const int slot : slots.subspan(1)) {
    if (shape != *ctx.shape(slot)) shape = ctx.Broadcast(shape, *ctx.shape(slot));
  }
}

void TypeFromAttribute(Inference& ctx, std::string_view attribute, int slot) {
  const int64_t code = ctx.Int(attribute);
  if (code != 0) ctx.out(slot).dtype = code > 0 && code <= UINT8_MAX ? static_cast<DType>(code) : DType::kUnknown;
}

void AddElementwiseRules(ShapeRules& rules) {
  rules.Add({"Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh"},
            LikeFirstInput);
  rules.Add({"BitwiseNot", "Ceil", "Erf", "Exp", "Floor", "IsInf", "IsNaN", "Log", "Reciprocal", "RegexFullMatch",
             "Round", "Sign", "Sqrt"},
            LikeFirstInput);
  rules.Add({"Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Selu", "Shrink", "Sigmoid",
             "Softplus", "Softsign", "Swish", "ThresholdedRelu"},
            LikeFirstInput);
  rules.Add({"GroupNormalization", "Hardmax", "InstanceNormalization", "LRN", "LogSoftmax", "LpNormalization",
             "MeanVarianceNormalization", "Softmax"},
            LikeFirstInput);
  rules.Add(
      {"CumProd", "CumSum", "ReverseSequence", "Scatter", "ScatterElements", "ScatterND", "TensorScatter", "Trilu"},
      LikeFirstInput);
  rules.Add({"com.microsoft.BiasGelu", "com.microsoft.BiasSoftmax", "com.microsoft.BiasAdd", "com.microsoft.FastGelu",
             "com.microsoft.Gelu", "com.microsoft.GroupNorm", "com.microsoft.QLinearLeakyRelu",
             "com.microsoft.QLinearSigmoid", "com.microsoft.QLinearSoftmax", "com.microsoft.QuickGelu",
             "com.microsoft.Trilu", "com.microsoft.Inverse"},
            LikeFirstInput);
  rules.Add({"BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mean", "Pow", "PRelu", "StringConcat", "Sum"},
            BroadcastAll);
  rules.Add({"com.microsoft.QLinearAdd", "com.microsoft.QLinearMul"},
            [](Inference& ctx) { BroadcastInputs(ctx, {{0, 3}}); });
  rules.Add({"com.microsoft.QLinearWhere"}, [](Inference& ctx) { BroadcastInputs(ctx, {{0, 1, 4}}); });
  rules.Add({"Add"}, Arithmetic<Sum>);
  rules.Add({"Sub"}, Arithmetic<Difference>);
  rules.Add({"Mul"}, Arithmetic<Product>);
  rules.Add({"Div"}, Arithmetic<Quotient>);
  rules.Add({"Mod"}, Arithmetic<Remainder>);
  rules.Add({"Min"}, Arithmetic<Least>);
  rules.Add({"Max"}, Arithmetic<Greatest>);
  rules.Add({"Equal"}, Arithmetic<Same>);
  rules.Add({"Less"}, Arithmetic<Below>);
  rules.Add({"LessOrEqual"}, Arithmetic<AtMost>);
  rules.Add({"Greater"}, Arithmetic<Above>);
  rules.Add({"GreaterOrEqual"}, Arithmetic<AtLeast>);
  rules.Add({"And"}, Arithmetic<Both>);
  rules.Add({"Or"}, Arithmetic<Either>);
  rules.Add({"Xor"}, Arithmetic<Different>);
  rules.Add({"Not"}, [](Inference& ctx) { Map(ctx, Negated); });
  rules.Add({"Neg"}, [](Inference& ctx) { Map(ctx, [](Dim value) { return 0 - value; }); });
  rules.Add({"Abs"}, [](Inference& ctx) { Map(ctx, [&](Dim value) { return ctx.Larger(value, 0 - value); }); });
  rules.Add({"Relu"}, [](Inference& ctx) { Map(ctx, [&](Dim value) { return ctx.Larger(value, 0); }); });
  rules.Add({"Clip"}, InferClip);
  rules.Add({"Where"}, InferWhere);
  rules.Add({"Cast"}, InferCast);
  rules.Add({"CastLike"}, Convert);
  rules.Add({"Identity"}, InferIdentity);
  rules.Add({"Dropout"}, InferDropout);
  rules.Add({"QuantizeLinear", "com.microsoft.QuantizeLinear"}, InferQuantize);
  rules.Add({"DequantizeLinear", "com.microsoft.DequantizeLinear"}, InferDequantize);
  rules.Add({"DynamicQuantizeLinear"}, InferDynamicQuantize);
  rules.Add({"Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike"}, InferLike);
}

}  // namespace ortopt
