// Right graphs that the runtime's optimizer would get wrong on loading.
#include <algorithm>
#include <optional>
#include <utility>

#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/repair/fault_rules.h"
#include "passes/runtime/kernels.h"
#include "passes/shape_builder.h"

namespace ortopt {
namespace {

using Values = std::vector<Value*>;

// A scale that is an input can be declared with any size.
constexpr int64_t kMaxZeros = 1 << 24;

bool IsMatMul(const Node* node) { return node && (node->Is("MatMul") || node->Is("com.microsoft.FusedMatMul")); }

// On loading, the runtime folds a factor of one element into the MatMul beside it, even if the factor raises the rank.
// An Unsqueeze raises it first.
Outcome RaiseRankBeforeScaling(Node& node, Rewriter& rw) {
  for (int slot = 0; slot < 2; ++slot) {
    Value* data = node.input(slot);
    const Value* factor = node.input(1 - slot);
    if (!data->shape() || factor->rank() <= data->rank() || !SingleNumber(factor)) continue;
    if (!IsMatMul(data->producer()) && std::ranges::none_of(node.output()->uses(), IsMatMul, &Use::node)) continue;
    Value* raised = rw.Add("Unsqueeze", {data}, {{"axes", ConsecutiveAxes(*factor->rank() - *data->rank())}});
    return rw.ReplaceNode(node, rw.AddCopy(node, InputsWith(node, slot, raised)));
  }
  return Outcome::kNoMatch;
}

// The optimizer of older releases reads a layer norm's bias without checking that it has one, and can crash.
Outcome AddZeroBias(Node& norm, Rewriter& rw) {
  const Value& scale = *norm.input(1);
  const std::optional<Ints> dims = scale.shape() ? ConstantInts(*scale.shape()) : std::nullopt;
  if (norm.input(2) || !Includes(rw.target(), Releases::Before(20))) return Outcome::kNoMatch;
  if (!dims || !IsFloat(scale.dtype()) || CountElements(*dims).value_or(INT64_MAX) > kMaxZeros) {
    return Outcome::kNoMatch;
  }
  norm.SetInput(2, rw.Constant(FilledTensor(scale.dtype(), *dims, 0)));
  return Outcome::kRewritten;
}

// The runtime lets a PRelu's slope enlarge its input, which ONNX forbids, and then infers the wrong shape for it.
Outcome SpellOutEnlargingPRelu(Node& prelu, Rewriter& rw) {
  Value* x = prelu.input(0);
  if (!x->shape() || !prelu.output()->shape()) return Outcome::kNoMatch;
  const auto stays = [](Dim before, Dim after) { return before != 1 || after == 1; };
  if (std::ranges::equal(*x->shape(), *prelu.output()->shape(), stays)) return Outcome::kNoMatch;
  Value* is_negative = rw.Add("Less", {x, rw.Scalar(x->dtype(), 0)});
  Value* result = rw.Add("Where", {is_negative, rw.Add("Mul", {x, prelu.input(1)}), x});
  return rw.Replace(prelu.output(), result, SameShape::kByConstruction);
}

// The optimizer takes an empty constant for a neutral element, and drops the node. The result is empty, so any operator
// that broadcasts gives it.
Outcome KeepEmptyOperand(Node& node, Rewriter& rw) {
  const auto is_empty = [](const Value* input) { return input->constant() && input->constant()->num_elements() == 0; };
  if (std::ranges::none_of(node.inputs(), is_empty)) return Outcome::kNoMatch;
  return rw.Replace(node.output(), rw.Add("Max", InputsOf(node)), SameShape::kByConstruction);
}

// 1.16 removes a Cast back to an earlier type, and overlooks the subgraphs that read it. They read a Reshape instead.
Outcome ShieldCapturedCast(Node& cast, Rewriter& rw) {
  const Node* first = ProducedBy(cast.input(0), "Cast");
  Value* result = cast.output();
  if (!first || first->input(0)->dtype() != result->dtype() || !Includes(rw.target(), Releases::Before(17))) {
    return Outcome::kNoMatch;
  }
  std::vector<Use> captures(result->uses().begin(), result->uses().end());
  std::erase_if(captures, [&](const Use& use) { return &use.node->graph() == &cast.graph(); });
  if (captures.empty()) return Outcome::kNoMatch;
  rw.InsertBefore(*cast.next());
  Value* copy = rw.Add("Reshape", {result, rw.Add("Shape", {result})});
  Outcome outcome = Outcome::kNoMatch;
  for (const Use& use : captures) outcome = rw.ReplaceInput(*use.node, use.slot, copy, SameShape::kByConstruction);
  return outcome;
}

// It also skips a Cast that cuts numbers short, if the next goes back to integers or on to bool. A Reshape stands
// between them.
Outcome ShieldNarrowedCast(Node& cast, Rewriter& rw) {
  Value* narrow = cast.input(0);
  const Node* first = SolelyProducedBy(narrow, "Cast");
  if (!first || !IsInteger(narrow->dtype()) || !Includes(rw.target(), Releases::Before(17))) return Outcome::kNoMatch;
  const DType from = first->input(0)->dtype(), to = cast.output()->dtype();
  const bool cuts = IsFloat(from) || (IsInteger(from) && BitWidth(narrow->dtype()) < BitWidth(from));
  if (!cuts || !(to == DType::kBool || (to == from && IsInteger(to)))) return Outcome::kNoMatch;
  return rw.ReplaceInput(cast, 0, rw.Add("Reshape", {narrow, rw.Add("Shape", {narrow})}), SameShape::kByConstruction);
}

// Older releases fuse a Transpose into a MatMul of doubles, even through a Cast, and then have no kernel for it.
bool WouldFuseWithoutKernel(const Value* operand, const Target& target) {
  if (operand->dtype() != DType::kDouble || !target.includes_cpu()) return false;
  const Node* cast = ProducedBy(operand, "Cast");
  const Op& fused = operand->graph().model().FindOp("com.microsoft.FusedMatMul");
  return ProducedBy(cast ? cast->input(0) : operand, "Transpose") &&
         Includes(target, Releases::All() - HasCpuKernel(fused, DType::kDouble));
}

// Several releases crash on fusing a float16 Transpose of batch axes, which fp16 can leave.
bool WouldCrashOnFusing(const Value* operand, const Target& target) {
  const Node* transpose = operand->dtype() == DType::kFloat16 ? ProducedBy(operand, "Transpose") : nullptr;
  const Ints perm = transpose ? transpose->GetInts("perm").value_or(Ints()) : Ints();
  return target.includes_cpu() && perm.size() >= 3 && perm.back() == std::ssize(perm) - 1 && perm.end()[-2] == 0;
}

bool NeedsHiding(const Value* operand, const Target& target) {
  return WouldFuseWithoutKernel(operand, target) || WouldCrashOnFusing(operand, target);
}

Outcome HideTranspose(Node& matmul, Rewriter& rw) {
  Outcome outcome = Outcome::kNoMatch;
  for (int slot = 0; slot < 2; ++slot) {
    if (!NeedsHiding(matmul.input(slot), rw.target())) continue;
    outcome = rw.ReplaceInput(matmul, slot, rw.Add("Sum", {matmul.input(slot)}), SameShape::kByConstruction);
  }
  return outcome;
}

// They do the same to x * Sigmoid(x) of doubles.
Outcome HideSigmoid(Node& product, Rewriter& rw) {
  if (product.output()->dtype() != DType::kDouble || !rw.target().includes_cpu()) return Outcome::kNoMatch;
  for (int slot = 0; slot < 2; ++slot) {
    if (SolelyProducedBy(product.input(slot), "Sigmoid")) return HideFromReader(product.input(slot), rw);
  }
  return Outcome::kNoMatch;
}

// And to a Gemm of doubles and its activation. They make one of a MatMul and an Add too.
Outcome HideGemm(Node& activation, Rewriter& rw) {
  Value* x = activation.input(0);
  if (x->dtype() != DType::kDouble || !Includes(rw.target(), Releases::Before(18))) return Outcome::kNoMatch;
  const Node* sum = SolelyProducedBy(x, "Add");
  const bool adds_bias = sum && std::ranges::any_of(sum->inputs(), IsMatMul, &Value::producer);
  return adds_bias || SolelyProducedBy(x, "Gemm") ? HideFromReader(x, rw) : Outcome::kNoMatch;
}

// The Add of a mean that is then a divisor under a square root, which the runtime takes for part of a norm.
Node* AddOfEpsilon(const Node& mean) {
  Node* sum = SoleReader(mean.output());
  const Node* root = sum && sum->Is("Add") ? SoleReader(sum->output()) : nullptr;
  const Node* quotient = root && root->Is("Sqrt") ? SoleReader(root->output()) : nullptr;
  return quotient && (quotient->Is("Div") || quotient->Is("Reciprocal")) ? sum : nullptr;
}

// It does so even if the mean drops its axes or, on 1.16, the power is another.
Outcome HideMeanFromNorm(Node& mean, Rewriter& rw) {
  const Node* power = ProducedBy(mean.input(0), "Pow");
  const bool is_no_norm = mean.GetInt("keepdims") == 0 || (power && SingleNumber(power->input(1)) != 2);
  return is_no_norm && AddOfEpsilon(mean) ? HideFromReader(mean.output(), rw) : Outcome::kNoMatch;
}

// Older releases find the epsilon only in second place, and otherwise take a default.
Outcome PutEpsilonSecond(Node& mean, Rewriter&) {
  Node* sum = AddOfEpsilon(mean);
  if (!sum || !sum->input(0)->constant()) return Outcome::kNoMatch;
  sum->SetInputs(Values{sum->input(1), sum->input(0)});
  return Outcome::kRewritten;
}

// It fuses a GELU of rank 0 into FastGelu, which then rejects that rank.
Outcome HideScalarTanh(Node& tanh, Rewriter& rw) {
  const Node* sum =
      tanh.output()->rank() == 0 && ProducedBy(tanh.input(0), "Mul") ? SoleReader(tanh.output()) : nullptr;
  return sum && sum->Is("Add") ? HideFromReader(tanh.output(), rw) : Outcome::kNoMatch;
}

// Its fusion of a Relu into a Clip fails for doubles and integers.
Outcome KeepReluFromClip(Node& clip, Rewriter& rw) {
  const Node* relu = ProducedBy(clip.input(0), "Relu");
  const DType dtype = clip.input(0)->dtype();
  if (!relu || !clip.input(1) || !(dtype == DType::kDouble || IsInteger(dtype))) return Outcome::kNoMatch;
  return rw.ReplaceInput(clip, 0, rw.Add("Clip", {relu->input(0), rw.Scalar(dtype, 0)}), SameShape::kByConstruction);
}

// The runtime takes a shape of any rank for an Expand, which ONNX forbids, until it infers the node at an older opset.
Outcome FlattenExpandShape(Node& expand, Rewriter& rw) {
  Value* shape = expand.input(1);
  if (shape->rank().value_or(1) == 1) return Outcome::kNoMatch;
  Value* list = rw.Add("Reshape", {shape, rw.IntList({-1})});
  return rw.ReplaceNode(expand, rw.AddCopy(expand, InputsWith(expand, 1, list)), SameShape::kByConstruction);
}

// The Gather of `Unsqueeze(Gather(Shape(x), axis))`, which in a Reshape's target the runtime turns into a 0.
const Node* GatherOfSize(const Value* piece, int64_t axis) {
  const Node* unsqueeze = ProducedBy(piece, "Unsqueeze");
  const Node* gather = unsqueeze ? ProducedBy(unsqueeze->input(0), "Gather") : nullptr;
  return gather && ProducedBy(gather->input(0), "Shape") && SingleNumber(gather->input(1)) == axis ? gather : nullptr;
}

// The runtime writes -1 for the only size of a Reshape's target that it cannot make a constant. That fails if a copied
// size is 0. So a copied size is computed too, and it leaves both alone.
Outcome ComputeCopiedSize(Node& reshape, Rewriter& rw) {
  const Node* concat = ProducedBy(reshape.input(1), "Concat");
  Value* data = reshape.input(0);
  if (!concat || reshape.GetInt("allowzero") > 0) return Outcome::kNoMatch;
  ShapeBuilder shapes(rw);
  const auto may_be_zero = [&](int64_t axis) {
    return !(axis < data->rank() && shapes.IsNonZero((*data->shape())[axis]));
  };
  struct Copied {
    int piece;
    int64_t index;  // Within the piece.
    int64_t axis;
  };
  std::optional<Copied> copied;
  int num_computed = 0;
  int64_t axis = 0;
  for (int piece = 0; piece < std::ssize(concat->inputs()); ++piece) {
    const Value* part = concat->input(piece);
    if (!part->constant() && part->shape() != Shape{1}) return Outcome::kNoMatch;
    const Ints numbers =
        part->constant() ? ReadInts(*part->constant()).value_or(Ints{-1}) : Ints{GatherOfSize(part, axis) ? 0 : -1};
    for (int64_t index = 0; index < std::ssize(numbers); ++index, ++axis) {
      if (numbers[index] == -1) num_computed += part->constant() ? 2 : 1;
      if (numbers[index] == 0 && !copied && may_be_zero(axis)) copied = {piece, index, axis};
    }
  }
  if (num_computed != 1 || !copied) return Outcome::kNoMatch;

  Values parts = InputsOf(*concat);
  const Node* gather = GatherOfSize(parts[copied->piece], copied->axis);
  shapes.AddSource(*data);
  // A Gather may measure another tensor than the one that is reshaped.
  Value* size = !gather && copied->axis < data->rank() ? shapes.List({{(*data->shape())[copied->axis]}}) : nullptr;
  if (!size || size->constant() || GatherOfSize(size, copied->axis)) {
    size = rw.Add("Gather", {gather ? gather->input(0) : rw.Add("Shape", {data}), rw.IntList({copied->axis})});
  }
  Values pieces = {size};
  if (!gather) {
    const Ints numbers = ReadInts(*parts[copied->piece]->constant()).value_or(Ints{0});
    const auto at = numbers.begin() + copied->index;
    if (at != numbers.begin()) pieces.insert(pieces.begin(), rw.IntList({numbers.begin(), at}));
    if (at + 1 != numbers.end()) pieces.push_back(rw.IntList({at + 1, numbers.end()}));
  }
  parts.insert(parts.erase(parts.begin() + copied->piece), pieces.begin(), pieces.end());
  return rw.ReplaceInput(reshape, 1, rw.AddCopy(*concat, std::move(parts)).output());
}

}  // namespace

bool HidesTranspose(const Node& sum, const Target& target) {
  return NeedsHiding(sum.input(0), target) && std::ranges::any_of(sum.output()->uses(), IsMatMul, &Use::node);
}

std::vector<Rule> OptimizerFaultRules() {
  return {
      {"keep-empty-operand", {"Add", "Sub", "Mul", "Div"}, KeepEmptyOperand},
      {"rank-of-scale", {"Mul", "Div"}, RaiseRankBeforeScaling},
      {"zero-norm-bias", {"LayerNormalization"}, AddZeroBias},
      {"enlarging-prelu", {"PRelu"}, SpellOutEnlargingPRelu},
      {"shield-captured-cast", {"Cast"}, ShieldCapturedCast},
      {"shield-narrowed-cast", {"Cast"}, ShieldNarrowedCast},
      {"hide-transpose", {"MatMul"}, HideTranspose},
      {"hide-sigmoid", {"Mul"}, HideSigmoid},
      {"hide-gemm",
       {"Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Tanh",
        "ThresholdedRelu"},
       HideGemm},
      {"hide-mean", {"ReduceMean"}, HideMeanFromNorm},
      {"epsilon-second", {"ReduceMean"}, PutEpsilonSecond},
      {"hide-tanh", {"Tanh"}, HideScalarTanh},
      {"relu-as-clip", {"Clip"}, KeepReluFromClip},
      {"flatten-shape", {"Expand"}, FlattenExpandShape},
      {"compute-copied-size", {"Reshape"}, ComputeCopiedSize},
  };
}

}  // namespace ortopt
