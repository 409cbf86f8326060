// Layer and RMS normalization. One rule finds the statistics; the others then take in the scale, bias and casts.
#include "passes/fuse/norms.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/formula.h"
#include "passes/fuse/rules.h"
#include "passes/match.h"

namespace ortopt {
namespace {

constexpr size_t kMaxReaders = 12;
// A fused norm may gain a scale and a bias of its normalized shape, which a model can declare to be of any size.
constexpr int64_t kMaxParameters = 1 << 24;

bool HasTooManyParameters(const Ints& dims) { return CountElements(dims).value_or(INT64_MAX) > kMaxParameters; }

// A ReduceMean or ReduceSum that keeps its axes.
struct Reduction {
  Value* result;
  Value* operand;
  Ints axes;       // From the front, in order.
  double to_mean;  // The mean is result * to_mean.

  Formula mean() const { return Formula(result) * to_mean; }
};

std::optional<Reduction> AsReduction(Value* value) {
  const Node* node = value->producer();
  if (!node || !(node->Is("ReduceMean") || node->Is("ReduceSum")) || node->GetInt("keepdims") != 1) return std::nullopt;
  Reduction reduction{value, node->input(0), node->GetInts("axes").value_or(Ints()), 1};
  if (reduction.axes.empty() || !reduction.operand->shape()) return std::nullopt;
  for (int64_t& axis : reduction.axes) {
    const std::optional<int> normal = NormalizeAxis(axis, *reduction.operand->rank());
    if (!normal) return std::nullopt;
    axis = *normal;
    if (node->Is("ReduceMean")) continue;
    const int64_t size = (*reduction.operand->shape())[axis].constant().value_or(0);
    if (size == 0) return std::nullopt;
    reduction.to_mean /= static_cast<double>(size);
  }
  std::ranges::sort(reduction.axes);
  return reduction;
}

std::vector<Reduction> ReductionsBefore(Value& value) {
  std::vector<Reduction> found;
  for (Value* operand : ArithmeticOperands(value)) {
    if (std::optional<Reduction> reduction = AsReduction(operand)) found.push_back(*std::move(reduction));
  }
  return found;
}

bool Computes(Value& value, const Formula& wanted, std::span<Value* const> variables) {
  const Formula formula = Formula::Expand(value, variables);
  return formula.IsNear(wanted, value.dtype()) && !formula.RaisesRankOf(*variables[0]);
}

// A way to read a value as variance + epsilon.
struct Statistics {
  Value* x;
  std::optional<Reduction> mean;  // Absent for an RMS norm.
  Ints axes;
  double epsilon;
};

std::optional<double> EpsilonIn(Value& value, const Formula& variance, std::span<Value* const> variables) {
  const double epsilon = Formula::Expand(value, variables).CoefficientOf(1);
  return epsilon >= 0 && Computes(value, variance + epsilon, variables) ? std::optional(epsilon) : std::nullopt;
}

// Offers the readings in which `squares` averages (x - mean)^2 or x^2, the centered ones first, until one is taken.
bool ReadStatistics(Value& value, const Reduction& squares, absl::FunctionRef<bool(const Statistics&)> take) {
  const std::optional<double> epsilon = EpsilonIn(value, squares.mean(), {{squares.result}});
  for (const Reduction& mean : ReductionsBefore(epsilon ? *squares.operand : value)) {
    Value* x = mean.operand;
    if (mean.axes != squares.axes || x->rank() != squares.operand->rank()) continue;
    const Formula centered = Formula(x) - mean.mean();
    if (epsilon && Computes(*squares.operand, centered * centered, {{x, mean.result}})) {
      if (take({x, mean, mean.axes, *epsilon})) return true;
    } else if (!epsilon && Computes(*squares.operand, Formula(x, 2), {{x}})) {
      const Formula variance = squares.mean() - mean.mean() * mean.mean();
      const std::optional<double> rest = EpsilonIn(value, variance, {{squares.result, mean.result}});
      if (rest && take({x, mean, mean.axes, *rest})) return true;
    }
  }
  return epsilon && std::ranges::any_of(ArithmeticOperands(*squares.operand), [&](Value* x) {
           return Computes(*squares.operand, Formula(x, 2), {{x}}) && take({x, {}, squares.axes, *epsilon});
         });
}

Value* Filled(Rewriter& rw, DType dtype, const Ints& dims, double value) {
  return rw.Constant(FilledTensor(dtype, dims, value));
}

bool IsFilledWith(const Value* value, double number) {
  return value->constant() && UniformValue(*value->constant()) == number;
}

Value* AddNorm(const Norm& norm, Rewriter& rw) {
  const std::string_view op = norm.centered                                     ? "LayerNormalization"
                              : rw.CanEmit("RMSNormalization", norm.x->dtype()) ? "RMSNormalization"
                                                                                : "SimplifiedLayerNormalization";
  // Without a bias, the optimizer of ONNX Runtime 1.16 can crash on loading.
  Value* bias = norm.centered && !norm.bias ? Filled(rw, norm.x->dtype(), norm.dims(), 0) : norm.bias;
  return rw.Add(op, {norm.x, norm.scale, bias},
                {{"axis", int64_t{norm.axis - *norm.x->rank()}}, {"epsilon", norm.epsilon}});
}

// A release without a kernel for the type runs the operator's definition in its place, which fails on an empty tensor
// and can be wrong from the second run on.
bool NeedsWidening(const Norm& norm, Rewriter& rw) {
  const DType dtype = norm.x->dtype();
  return norm.centered && BitWidth(dtype) == 16 &&
         !rw.target().HasNativeKernel(rw.model().FindOp("LayerNormalization"), dtype);
}

Outcome ReplaceByNorm(const Statistics& statistics, const Multiple& result, Rewriter& rw) {
  Value* x = statistics.x;
  const int axis = *x->rank() - static_cast<int>(statistics.axes.size());
  if (statistics.axes.front() != axis || std::ranges::adjacent_find(statistics.axes) != statistics.axes.end()) {
    return rw.Decline("it runs over axes [%s], not the last ones", absl::StrJoin(statistics.axes, ", "));
  }
  // The kernels keep their statistics in float.
  if (x->dtype() == DType::kDouble) return rw.Decline("the kernel is less precise than double");
  Norm norm{x, statistics.mean.has_value(), axis, static_cast<float>(statistics.epsilon)};
  rw.InsertBefore(*result.value->producer());
  if (const Ints dims = norm.dims(); !dims.empty() && CountElements(dims) > 0 && !HasTooManyParameters(dims)) {
    if (NeedsWidening(norm, rw)) norm.x = AddCast(x, DType::kFloat, rw);
    norm.scale = Filled(rw, norm.x->dtype(), dims, 1);
    return ReplaceMultiple(result, AddCast(AddNorm(norm, rw), x->dtype(), rw), rw);
  }
  // A group norm on [batch, groups, ...], for images of any size.
  const std::optional<int64_t> groups = norm.centered && axis == 2 ? (*x->shape())[1].constant() : std::nullopt;
  if (!groups || *groups > kMaxParameters) {
    return rw.Decline("the size of the axes that it runs over is not constant, or is above %d", kMaxParameters);
  }
  const std::vector<Value*> inputs = {x, Filled(rw, x->dtype(), {*groups}, 1), Filled(rw, x->dtype(), {*groups}, 0)};
  return ReplaceMultiple(result, rw.Add("InstanceNormalization", inputs, {{"epsilon", norm.epsilon}}), rw);
}

// The same mean may be computed twice with its axes written differently, once as part of a variance.
std::vector<Reduction> Twins(const Reduction& mean) {
  std::vector<Reduction> twins = {mean};
  const std::span<const Use> uses = mean.operand->uses();
  for (const Use& use : uses.first(std::min(uses.size(), kMaxReaders))) {
    const std::optional<Reduction> other = use.node->output() ? AsReduction(use.node->output()) : std::nullopt;
    if (other && other->result != mean.result && other->axes == mean.axes) twins.push_back(*other);
  }
  return twins;
}

// The value that is (x - mean) * inverse_deviation, or a multiple of it.
std::optional<Multiple> FindNormalized(const Statistics& statistics, Value& root, const Formula& inverse_deviation) {
  const Formula x(statistics.x);
  if (!statistics.mean) return FindMultiple(root, x * inverse_deviation, {{statistics.x, &root}});
  for (const Reduction& mean : Twins(*statistics.mean)) {
    const Formula wanted = (x - mean.mean()) * inverse_deviation;
    if (auto result = FindMultiple(root, wanted, {{statistics.x, &root, mean.result}})) return result;
  }
  return std::nullopt;
}

// The root is the square root of the variance, or its inverse.
Outcome FuseNorm(Node& root, Rewriter& rw) {
  const std::optional<double> exponent = root.Is("Sqrt") ? 0.5 : ScalarBeside(root.input(1), root.input(0));
  if (exponent != 0.5 && exponent != -0.5) return Outcome::kNoMatch;
  const Formula inverse_deviation(root.output(), exponent == 0.5 ? -1 : 1);
  Outcome outcome = Outcome::kNoMatch;
  const auto fuse = [&](const Statistics& statistics) {
    const std::optional<Multiple> result = FindNormalized(statistics, *root.output(), inverse_deviation);
    if (result) outcome = ReplaceByNorm(statistics, *result, rw);
    return result.has_value();
  };
  for (const Reduction& squares : ReductionsBefore(*root.input(0))) {
    if (ReadStatistics(*root.input(0), squares, fuse)) break;
  }
  return outcome;
}

// `operand` in the normalized shape, if it varies along no other axis.
Value* AsParameter(Value* operand, const Norm& norm, Rewriter& rw) {
  const Ints dims = norm.dims();
  const std::optional<Ints> given = operand->shape() ? ConstantInts(*operand->shape()) : std::nullopt;
  if (given == dims) return operand;
  if (!operand->constant() || operand->rank() > norm.x->rank()) return nullptr;
  Ints padded(*norm.x->rank() - given->size(), 1);
  padded.insert(padded.end(), given->begin(), given->end());
  for (int axis = 0; axis < std::ssize(padded); ++axis) {
    if (padded[axis] != 1 && (axis < norm.axis || padded[axis] != dims[axis - norm.axis])) return nullptr;
  }
  padded.erase(padded.begin(), padded.begin() + norm.axis);
  return rw.Constant(Expanded(Reshaped(operand->constant(), padded), dims), operand->name);
}

bool AbsorbFactor(Norm& norm, Value* factor, Rewriter& rw) {
  if (IsFilledWith(norm.scale, 1) && !norm.bias) return norm.scale = factor, true;
  if (!factor->constant() || !norm.scale->constant() || (norm.bias && !norm.bias->constant())) return false;
  if (norm.x->dtype() != DType::kFloat) return false;  // A narrower product could overflow where the source did not.
  for (Value** part : {&norm.scale, &norm.bias}) {
    if (*part) *part = rw.Constant(Multiplied((*part)->constant(), factor->constant()), (*part)->name);
  }
  return true;
}

bool AbsorbAddend(Norm& norm, Value* addend, Rewriter& rw) {
  if (!norm.centered) return false;
  if (!norm.bias) return norm.bias = addend, true;
  if (!addend->constant() || !norm.bias->constant()) return false;
  norm.bias = rw.Constant(Added(norm.bias->constant(), addend->constant()), norm.bias->name);
  return true;
}

// norm(x) * scale, or norm(x) + bias.
Outcome AbsorbAffine(Node& root, Rewriter& rw) {
  for (int slot = 0; slot < 2; ++slot) {
    const Value* input = root.input(slot);
    std::optional<Norm> norm = AsNorm(input->producer());
    if (!norm || &input->graph() != &root.graph()) continue;
    // Two norms of one value share all but their parameters. Each gets its own node back, which is less work.
    const bool is_bare = root.Is("Mul") && !norm->bias && input->uses().size() == 2 && IsFilledWith(norm->scale, 1);
    Value* operand = input->has_one_use() || is_bare ? AsParameter(root.input(1 - slot), *norm, rw) : nullptr;
    if (operand && (root.Is("Mul") ? AbsorbFactor : AbsorbAddend)(*norm, operand, rw)) {
      return rw.Replace(root.output(), AddNorm(*norm, rw));
    }
  }
  return Outcome::kNoMatch;
}

// A parameter in the narrower type, if it has the same values there.
Value* Narrowed(Value* parameter, DType dtype, Rewriter& rw) {
  const Node* cast = ProducedBy(parameter, "Cast");
  if (cast && cast->input(0)->dtype() == dtype) return cast->input(0);
  const TensorPtr narrow = Converted(parameter->constant(), dtype);
  if (!narrow || !SameTensor(*Converted(narrow, parameter->dtype()), *parameter->constant())) return nullptr;
  return rw.Constant(narrow, parameter->name);
}

// narrow(norm(widen(x))): the kernel widens by itself.
Outcome AbsorbCasts(Node& root, Rewriter& rw) {
  std::optional<Norm> norm = SoleReader(root.input(0)) ? AsNorm(root.input(0)->producer()) : std::nullopt;
  const Node* widen = norm ? ProducedBy(norm->x, "Cast") : nullptr;
  const DType dtype = root.output()->dtype();
  if (!widen || widen->input(0)->dtype() != dtype || !IsFloat(dtype) || BitWidth(dtype) != 16) return Outcome::kNoMatch;
  norm->x = widen->input(0);
  if (NeedsWidening(*norm, rw)) return Outcome::kNoMatch;
  for (Value** part : {&norm->scale, &norm->bias}) {
    if (*part && !(*part = Narrowed(*part, dtype, rw))) return Outcome::kNoMatch;
  }
  return rw.Replace(root.output(), AddNorm(*norm, rw));
}

}  // namespace

Ints Norm::dims() const { return ConstantInts(std::span(*x->shape()).subspan(axis)).value_or(Ints()); }

std::optional<Norm> AsNorm(const Node* node) {
  if (!node) return std::nullopt;
  const bool centered = node->Is("LayerNormalization");
  if (!centered && !node->Is("RMSNormalization") && !node->Is("SimplifiedLayerNormalization")) return std::nullopt;
  if (node->output(1) || node->output(2) || node->GetInt("stash_type") != 1) return std::nullopt;
  Value* x = node->input(0);
  const std::optional<int> axis = NormalizeAxis(node->GetInt("axis").value_or(-1), x->rank().value_or(0));
  if (!axis) return std::nullopt;
  Norm norm{x, centered, *axis, static_cast<float>(*node->GetFloat("epsilon")), node->input(1), node->input(2)};
  const Ints dims = norm.dims();
  for (const Value* part : {norm.scale, norm.bias}) {
    if (part && (part->dtype() != x->dtype() || part->shape() != Shape(dims.begin(), dims.end()))) return std::nullopt;
  }
  if (norm.bias && IsFilledWith(norm.bias, 0)) norm.bias = nullptr;
  return dims.empty() || HasTooManyParameters(dims) ? std::nullopt : std::optional(norm);
}

bool IsNormOperator(const Node& node) {
  return node.known() && (node.op().type.ends_with("LayerNormalization") || node.op().name == "RMSNormalization");
}

std::vector<Rule> NormRules() {
  return {{"norm", {"Sqrt", "Pow"}, FuseNorm},
          {"norm-parameters", {"Mul", "Add"}, AbsorbAffine},
          {"norm-casts", {"Cast"}, AbsorbCasts}};
}

}  // namespace ortopt
