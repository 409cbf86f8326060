// Elementwise kernels. Floats are computed as doubles and rounded once; integers stay integers.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "graph/elements.h"
#include "graph/eval/kernel.h"
#include "graph/tensor_ops.h"

namespace ortopt::eval {
namespace {

template <typename T>
using Function = std::function<T(T, T)>;

// A unary function has no `b`, and ignores its second argument.
template <typename T>
TensorPtr Apply(DType dtype, const TensorPtr& a, const TensorPtr& b, Function<T> function) {
  const DType first = a->dtype();
  const DType second = b ? b->dtype() : DType::kUnknown;
  if (!IsNumeric(first) || (b && !IsNumeric(second))) return nullptr;
  return Mapped(dtype, b ? std::vector{a, b} : std::vector{a}, [=](auto in, std::byte* out, int64_t count) {
    std::array<T, 256> x;
    std::array<T, 256> y{};
    for (int64_t done = 0; done < count; done += std::ssize(x)) {
      const size_t run = std::min(std::ssize(x), count - done);
      Decode<T>(first, in[0] + done * ElementSize(first), {x.data(), run});
      if (in.size() > 1) Decode<T>(second, in[1] + done * ElementSize(second), {y.data(), run});
      for (size_t i = 0; i < run; ++i) x[i] = function(x[i], y[i]);
      Encode<T>(dtype, {x.data(), run}, out + done * ElementSize(dtype));
    }
  });
}

// An operator's forms. One that is missing is not evaluated.
struct Forms {
  Function<double> real;
  Function<int64_t> integer;
  Function<int64_t> uint64;  // If `integer` would misread its top bit.
  bool gives_bool = false;

  TensorPtr operator()(const TensorPtr& a, const TensorPtr& b) const {
    if (!a) return nullptr;
    const DType dtype = gives_bool ? DType::kBool : a->dtype();
    if (IsFloat(a->dtype())) return real ? Apply(dtype, a, b, real) : nullptr;
    if (a->dtype() == DType::kUint64 && uint64) return Apply(dtype, a, b, uint64);
    return integer ? Apply(dtype, a, b, integer) : nullptr;
  }
  Outputs operator()(const Call& call) const { return (*this)(call.input(0), call.input(1)); }
};

// For a function that is right as it stands in every type.
template <typename F>
Forms InAllTypes(F f, bool gives_bool = false) {
  return {f, f, [=](uint64_t a, uint64_t b) { return f(a, b); }, gives_bool};
}

// For arithmetic in which integers wrap.
template <typename F>
Forms Wrapping(F f) {
  return {f, [=](uint64_t a, uint64_t b) { return f(a, b); }};
}

// NaN wins in both.
Forms Maximum() {
  return InAllTypes([](auto a, auto b) { return a < b || std::isnan(b) ? b : a; });
}
Forms Minimum() {
  return InAllTypes([](auto a, auto b) { return b < a || std::isnan(b) ? b : a; });
}

bool AllInts(const TensorPtr& tensor, const std::function<bool(int64_t)>& holds) {
  const std::optional<Ints> values = HeldInts(tensor);
  return values && std::ranges::all_of(*values, holds);
}

// The processor traps on a zero divisor, and on the lowest integer over -1.
bool IsDivisionDefined(const TensorPtr& a, const TensorPtr& b) {
  if (IsFloat(a->dtype())) return true;
  const int64_t lowest = std::numeric_limits<int64_t>::min() >> (64 - BitWidth(a->dtype()));
  return AllInts(b, [](int64_t y) { return y != 0; }) &&
         (AllInts(b, [](int64_t y) { return y != -1; }) || AllInts(a, [=](int64_t x) { return x != lowest; }));
}

Outputs Div(const Call& call) {
  return IsDivisionDefined(call.input(0), call.input(1)) ? InAllTypes(std::divides<>())(call) : Outputs();
}

Outputs Mod(const Call& call) {
  if (!IsDivisionDefined(call.input(0), call.input(1))) return {};
  const auto unsigned_mod = std::modulus<uint64_t>();
  if (!call.GetFlag("fmod")) {
    const auto floored = [](int64_t a, int64_t b) { return a % b != 0 && (a < 0) != (b < 0) ? a % b + b : a % b; };
    return Forms{nullptr, floored, unsigned_mod}(call);
  }
  // ONNX Runtime takes fmod of integers through doubles in some releases, so only where that changes nothing.
  const auto exact = [](int64_t x) { return std::abs(static_cast<double>(x)) < kExactIntegerLimit; };
  if (IsInteger(call.input(0)->dtype()) && !(AllInts(call.input(0), exact) && AllInts(call.input(1), exact))) return {};
  return Forms{[](double a, double b) { return std::fmod(a, b); }, std::modulus<int64_t>(), unsigned_mod}(call);
}

// Casting a float that the integer type cannot hold is undefined.
TensorPtr CastIfDefined(const TensorPtr& tensor, DType dtype, double limit = INFINITY) {
  if (tensor && IsFloat(tensor->dtype()) && IsInteger(dtype)) {
    const std::optional<std::vector<double>> values = HeldDoubles(tensor);
    const auto fits = [=](double value) { return FitsInteger(value, dtype) && std::abs(value) < limit; };
    if (!values || !std::ranges::all_of(*values, fits)) return nullptr;
  }
  return Converted(tensor, dtype);
}

Outputs Cast(const Call& call) {
  const int64_t code = call.GetInt("to").value_or(0);
  return code > 0 && code <= UINT8_MAX ? CastIfDefined(call.input(0), static_cast<DType>(code)) : nullptr;
}

// An integer power is folded only where going through a double, as ONNX Runtime does, is exact.
Outputs Pow(const Call& call) {
  const DType dtype = call.input(0)->dtype();
  const TensorPtr power = Apply<double>(IsFloat(dtype) ? dtype : DType::kDouble, call.input(0), call.input(1),
                                        [](double a, double b) { return std::pow(a, b); });
  return CastIfDefined(power, dtype, kExactIntegerLimit);
}

Outputs BitShift(const Call& call) {
  const DType dtype = call.input(0)->dtype();
  if (IsSignedInteger(dtype) || !AllInts(call.input(1), [=](int64_t n) { return n >= 0 && n < BitWidth(dtype); })) {
    return {};
  }
  const std::string_view direction = call.node.GetString("direction");
  if (direction != "LEFT" && direction != "RIGHT") return {};
  return Forms{nullptr, [left = direction == "LEFT"](uint64_t a, uint64_t n) { return left ? a << n : a >> n; }}(call);
}

bool MayContain(const TensorPtr& tensor, double value) {
  const std::optional<std::vector<double>> values = HeldDoubles(tensor);
  return !values || std::ranges::count(*values, value) > 0;
}

Outputs Clip(const Call& call) {
  TensorPtr result = call.input(0);
  const DType dtype = result->dtype();
  for (const auto& [name, slot, forms] : {std::tuple("min", 1, Maximum()), std::tuple("max", 2, Minimum())}) {
    TensorPtr bound = call.input(slot);
    if (const auto* attribute = call.node.Get<float>(name)) bound = TensorFromDoubles(dtype, {}, {{*attribute}});
    // A missing bound is the type's largest finite number, so it still clips an infinity.
    if (!bound && (dtype == DType::kFloat || dtype == DType::kDouble)) {
      const double largest =
          dtype == DType::kFloat ? std::numeric_limits<float>::max() : std::numeric_limits<double>::max();
      bound = TensorFromDoubles(dtype, {}, {{slot == 1 ? -largest : largest}});
    }
    // For 16-bit floats, only some releases of ONNX Runtime do that.
    if (!bound && IsFloat(dtype) && MayContain(result, slot == 1 ? -INFINITY : INFINITY)) return {};
    if (!bound) continue;
    if (bound->num_elements() != 1 || std::isnan(UniformValue(*bound).value_or(NAN))) return {};
    result = forms(result, Reshaped(bound, {}));
  }
  return result;
}

TensorPtr Accumulate(const Call& call, const std::function<TensorPtr(const TensorPtr&, const TensorPtr&)>& combine) {
  TensorPtr result = call.input(0);
  for (const TensorPtr& input : call.inputs.subspan(1)) result = combine(result, input);
  return result;
}

Outputs Mean(const Call& call) {
  const TensorPtr count = TensorFromInts(call.input(0)->dtype(), {}, {{std::ssize(call.inputs)}});
  return Forms{std::divides<double>()}(Accumulate(call, Added), count);
}

Outputs PRelu(const Call& call) {
  if (BroadcastDims(call.input(0)->dims(), call.input(1)->dims()) != call.input(0)->dims()) return {};
  return Forms{[](double x, double slope) { return x < 0 ? x * slope : x; }}(call);
}

Outputs IsInf(const Call& call) {
  const bool negative = call.GetFlag("detect_negative");
  const bool positive = call.GetFlag("detect_positive");
  return Forms{.real = [=](double x, double) { return std::isinf(x) && (x < 0 ? negative : positive); },
               .gives_bool = true}(call);
}

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double Softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

Outputs Gelu(const Call& call) {
  const bool approximate = call.node.GetString("approximate") == "tanh";
  return Forms{[=](double x, double) {
    const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
    return 0.5 * x * (1 + (approximate ? std::tanh(inner) : std::erf(x / std::numbers::sqrt2)));
  }}(call);
}

void AddRealFunctions(KernelTable& table) {
  const std::pair<std::string_view, double (*)(double)> functions[] = {
      {"Acos", std::acos},
      {"Acosh", std::acosh},
      {"Asin", std::asin},
      {"Asinh", std::asinh},
      {"Atan", std::atan},
      {"Atanh", std::atanh},
      {"Ceil", std::ceil},
      {"Cos", std::cos},
      {"Cosh", std::cosh},
      {"Erf", std::erf},
      {"Exp", std::exp},
      {"Floor", std::floor},
      {"HardSwish", [](double x) { return x * std::clamp(x / 6 + 0.5, 0.0, 1.0); }},
      {"Log", std::log},
      {"Mish", [](double x) { return x * std::tanh(Softplus(x)); }},
      {"Reciprocal", [](double x) { return 1 / x; }},
      {"Round", std::nearbyint},
      {"Sigmoid", Sigmoid},
      {"Sin", std::sin},
      {"Sinh", std::sinh},
      {"Softplus", Softplus},
      {"Softsign", [](double x) { return x / (1 + std::abs(x)); }},
      {"Sqrt", std::sqrt},
      {"Tan", std::tan},
      {"Tanh", std::tanh},
  };
  for (const auto& [name, function] : functions) {
    table[name] = Forms{[f = function](double x, double) { return f(x); }};
  }
}

void AddActivations(KernelTable& table) {
  // `a` and `b` are the two attributes named.
  const auto add = [&](std::string_view name, std::string_view first, std::string_view second,
                       double (*function)(double x, double a, double b)) {
    table[name] = [=](const Call& call) {
      const double a = call.GetFloat(first).value_or(0);
      const double b = call.GetFloat(second).value_or(0);
      return Forms{[=](double x, double) { return function(x, a, b); }}(call);
    };
  };
  add("Celu", "alpha", "",
      [](double x, double a, double) { return std::max(x, 0.0) + std::min(0.0, a * std::expm1(x / a)); });
  add("Elu", "alpha", "", [](double x, double a, double) { return x < 0 ? a * std::expm1(x) : x; });
  add("HardSigmoid", "alpha", "beta", [](double x, double a, double b) { return std::clamp(a * x + b, 0.0, 1.0); });
  add("LeakyRelu", "alpha", "", [](double x, double a, double) { return x < 0 ? a * x : x; });
  add("Selu", "alpha", "gamma", [](double x, double a, double b) { return b * (x > 0 ? x : a * std::expm1(x)); });
  add("Shrink", "lambd", "bias", [](double x, double a, double b) { return x < -a ? x + b : x > a ? x - b : 0; });
  add("Swish", "alpha", "", [](double x, double a, double) { return x * Sigmoid(a * x); });
  add("ThresholdedRelu", "alpha", "", [](double x, double a, double) { return x > a ? x : 0; });
  table["Gelu"] = Gelu;
  table["PRelu"] = PRelu;
  table["Relu"] = InAllTypes([](auto x, auto) { return std::max(x, {}); });
}

void AddLogic(KernelTable& table) {
  table["Equal"] = InAllTypes(std::equal_to<>(), true);
  table["Greater"] = InAllTypes(std::greater<>(), true);
  table["GreaterOrEqual"] = InAllTypes(std::greater_equal<>(), true);
  table["Less"] = InAllTypes(std::less<>(), true);
  table["LessOrEqual"] = InAllTypes(std::less_equal<>(), true);
  table["IsInf"] = IsInf;
  table["IsNaN"] = Forms{.real = [](double x, double) { return std::isnan(x); }, .gives_bool = true};
  table["And"] = table["BitwiseAnd"] = Forms{.integer = std::bit_and<int64_t>()};
  table["Or"] = table["BitwiseOr"] = Forms{.integer = std::bit_or<int64_t>()};
  table["Xor"] = table["BitwiseXor"] = Forms{.integer = std::bit_xor<int64_t>()};
  table["Not"] = Forms{.integer = [](int64_t x, int64_t) { return x == 0; }};
  table["BitwiseNot"] = Forms{.integer = [](int64_t x, int64_t) { return ~x; }};
  table["BitShift"] = BitShift;
  table["Where"] = [](const Call& call) { return Selected(call.input(0), call.input(1), call.input(2)); };
}

}  // namespace

void AddElementwiseKernels(KernelTable& table) {
  table["Add"] = table["Sum"] = [](const Call& call) { return Accumulate(call, Added); };
  table["Mul"] = [](const Call& call) { return Accumulate(call, Multiplied); };
  table["Max"] = [](const Call& call) { return Accumulate(call, Maximum()); };
  table["Min"] = [](const Call& call) { return Accumulate(call, Minimum()); };
  table["Sub"] = Wrapping(std::minus<>());
  table["Neg"] = Wrapping([](auto x, auto) { return -x; });
  table["Abs"] = Forms{[](double x, double) { return std::abs(x); },
                       [](int64_t x, int64_t) { return x < 0 ? -static_cast<uint64_t>(x) : static_cast<uint64_t>(x); },
                       [](int64_t x, int64_t) { return x; }};
  table["Sign"] =
      InAllTypes([]<typename T>(T x, T) { return std::isnan(x) ? x : static_cast<T>((x > T{}) - (x < T{})); });
  table["Div"] = Div;
  table["Mod"] = Mod;
  table["Pow"] = Pow;
  table["Mean"] = Mean;
  table["Clip"] = Clip;
  table["Cast"] = Cast;
  table["CastLike"] = [](const Call& call) { return CastIfDefined(call.input(0), call.input(1)->dtype()); };
  AddRealFunctions(table);
  AddActivations(table);
  AddLogic(table);
}

}  // namespace ortopt::eval
