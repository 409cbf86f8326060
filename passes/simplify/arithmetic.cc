// Identities of elementwise arithmetic and logic.
#include <algorithm>
#include <array>
#include <limits>
#include <string_view>

#include "graph/elements.h"
#include "graph/evaluate.h"
#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/repair/runtime_faults.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

bool ProducedByAny(const Value* value, std::initializer_list<std::string_view> ops) {
  return std::ranges::any_of(ops, [&](std::string_view op) { return ProducedBy(value, op) != nullptr; });
}

// Replaces the node by an operand that has its elements, where the other operands only add to the shape.
Outcome KeepOperand(Node& node, Value* kept, Rewriter& rw) {
  const auto adds_no_shape = [&](const Value* other) { return other == kept || other->rank() == 0; };
  if (HaveSameShape(node.output(), kept) || std::ranges::all_of(node.inputs(), adds_no_shape)) {
    return rw.Replace(node.output(), kept, SameShape::kByConstruction);
  }
  if (node.inputs().size() != 2) return Outcome::kNoMatch;
  const Node* fill = SolelyProducedBy(node.input(node.input(0) == kept ? 1 : 0), "ConstantOfShape");
  if (!fill) return Outcome::kNoMatch;
  return rw.Replace(node.output(), rw.Add("Expand", {kept, fill->input(0)}), SameShape::kByConstruction);
}

// Whether `value` is x / Sqrt(...), perhaps cast.
bool IsNormalized(const Value* value) {
  if (const Node* cast = ProducedBy(value, "Cast")) value = cast->input(0);
  const Node* div = ProducedBy(value, "Div");
  const Node* sqrt = div ? ProducedBy(div->input(1), "Sqrt") : nullptr;
  const Node* add = sqrt ? ProducedBy(sqrt->input(0), "Add") : nullptr;
  return add && (ProducedBy(add->input(0), "ReduceMean") || ProducedBy(add->input(1), "ReduceMean"));
}

// ONNX Runtime fuses a spelled-out norm only if its scale and shift are there, even where they are all 1 and all 0.
bool IsAffinePartOfNorm(const Node& node, const Value* x, const Value* weight) {
  if (!weight->constant() || weight->rank() == 0) return false;
  if (node.Is("Mul")) return IsNormalized(x);
  const Node* mul = node.Is("Add") ? ProducedBy(x, "Mul") : nullptr;
  return mul && std::ranges::any_of(mul->inputs(), IsNormalized);
}

struct Unit {
  std::string_view op;
  std::optional<double> neutral;    // x op neutral = x
  std::optional<double> absorbing;  // x op absorbing = absorbing, unless x can be NaN or infinite.
  bool either_side = true;
  bool bool_only = false;
};

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::array kUnits = {
    Unit{"Add", 0},
    Unit{"Sub", 0, {}, false},
    Unit{"Sum", 0},
    Unit{"Mul", 1, 0},
    Unit{"And", 1, 0},
    Unit{"Div", 1, {}, false},
    Unit{"Or", 0, 1},
    Unit{"Xor", 0},
    Unit{"BitwiseOr", 0},
    Unit{"Pow", 1, {}, false},
    Unit{"BitwiseXor", 0},
    Unit{"BitShift", 0, {}, false},
    Unit{"Min", kInfinity},
    Unit{"Max", -kInfinity},
    Unit{"Equal", 1, {}, true, true},
};

// x + 0 = x, x * 1 = x, x and false = false, and their like.
Outcome DropNeutralElement(Node& node, Rewriter& rw) {
  const Unit& unit = *std::ranges::find(kUnits, node.op().name, &Unit::op);
  const DType dtype = node.input(0)->dtype();
  if (node.inputs().size() != 2 || (unit.bool_only && dtype != DType::kBool)) return Outcome::kNoMatch;
  for (int slot = 1; slot >= (unit.either_side ? 0 : 1); --slot) {
    Value* operand = node.input(slot);
    Value* x = node.input(1 - slot);
    const std::optional<double> number = UniformNumber(operand);
    if (!number) continue;
    if (number == unit.neutral && !IsAffinePartOfNorm(node, x, operand)) return KeepOperand(node, x, rw);
    if (number == unit.absorbing && IsIntegral(dtype)) return KeepOperand(node, operand, rw);
  }
  return Outcome::kNoMatch;
}

// Where(true, a, b) = Where(c, a, a) = a, and Where(c, true, false) = c.
Outcome DecideWhere(Node& node, Rewriter& rw) {
  if (node.input(1) == node.input(2)) return KeepOperand(node, node.input(1), rw);
  if (const auto condition = UniformNumber(node.input(0))) return KeepOperand(node, node.input(*condition ? 1 : 2), rw);
  if (node.output()->dtype() == DType::kBool && UniformNumber(node.input(1)) == 1 &&
      UniformNumber(node.input(2)) == 0) {
    return KeepOperand(node, node.input(0), rw);
  }
  return Outcome::kNoMatch;
}

// f(ConstantOfShape(s, v), scalars) = ConstantOfShape(s, f(v, scalars))
Outcome FoldIntoFill(Node& node, Rewriter& rw) {
  const auto varying = std::ranges::find_if(node.inputs(), [](const Value* v) { return v && !v->constant(); });
  const Node* fill = varying == node.inputs().end() ? nullptr : ProducedBy(*varying, "ConstantOfShape");
  if (!fill) return Outcome::kNoMatch;
  std::vector<TensorPtr> operands;
  for (const Value* input : node.inputs()) {
    if (input && input != fill->output() && !ScalarBeside(input, fill->output())) return Outcome::kNoMatch;
    operands.push_back(!input ? nullptr : input == fill->output() ? FillOf(*fill) : input->constant());
  }
  const auto results = Evaluate(node, operands);
  if (!results || results->front()->num_elements() != 1) return Outcome::kNoMatch;
  Value* folded = rw.Add("ConstantOfShape", {fill->input(0)}, {{"value", Reshaped(results->front(), {1})}});
  return rw.Replace(node.output(), folded, SameShape::kByConstruction);
}

// f(x, ConstantOfShape(s, v)) = f(x, v), where x has the whole shape.
Outcome BroadcastFill(Node& node, Rewriter& rw) {
  for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
    const Node* fill = ProducedBy(node.input(slot), "ConstantOfShape");
    const auto spans_result = [&](const Value* x) { return x != fill->output() && HaveSameShape(x, node.output()); };
    if (!fill || std::ranges::none_of(node.inputs(), spans_result)) continue;
    Value* scalar = rw.Constant(Reshaped(FillOf(*fill), {}));
    return rw.ReplaceNode(node, rw.AddCopy(node, InputsWith(node, slot, scalar)));
  }
  return Outcome::kNoMatch;
}

// f(f(x)) = x
Outcome CancelInvolution(Node& node, Rewriter& rw) {
  const Node* inner = ProducedBy(node.input(0), node.op().name);
  return inner ? rw.Replace(node.output(), inner->input(0), SameShape::kByConstruction) : Outcome::kNoMatch;
}

bool IsWhole(const Value* value) {
  const Node* cast = ProducedBy(value, "Cast");
  if (cast) return IsIntegral(cast->input(0)->dtype());
  return ProducedByAny(value, {"Ceil", "Floor", "Round", "Sign"});
}

// f(x) = x where x is already what f would make it, and f(x, x) = x.
Outcome DropIdempotent(Node& node, Rewriter& rw) {
  Value* x = node.input(0);
  bool idle = false;
  if (node.Is("Abs") || node.Is("Relu")) {
    idle = IsNonNegative(x);
  } else if (node.Is("Sign")) {
    idle = ProducedBy(x, "Sign") != nullptr;
  } else if (node.Is("Ceil") || node.Is("Floor") || node.Is("Round")) {
    idle = IsWhole(x);
  } else if (node.Is("Sum") || node.Is("Mean")) {
    idle = node.inputs().size() == 1 && !(node.Is("Sum") && HidesFromMatMul(node, rw.target()));
  } else {
    idle = std::ranges::count(node.inputs(), x) == std::ssize(node.inputs());
  }
  return idle ? rw.Replace(node.output(), x, SameShape::kByConstruction) : Outcome::kNoMatch;
}

// a + -b = a - b, a - -b = a + b, and |-a| = |a|.
Outcome AbsorbNegation(Node& node, Rewriter& rw) {
  for (int slot = std::ssize(node.inputs()) - 1; slot >= (node.Is("Sub") ? 1 : 0); --slot) {
    const Node* neg = SolelyProducedBy(node.input(slot), "Neg");
    if (!neg) continue;
    Value* result = node.Is("Abs") ? rw.Add("Abs", {neg->input(0)})
                                   : rw.Add(node.Is("Add") ? "Sub" : "Add", {node.input(1 - slot), neg->input(0)});
    return rw.Replace(node.output(), result, SameShape::kByConstruction);
  }
  return Outcome::kNoMatch;
}

// Where(not c, a, b) = Where(c, b, a)
Outcome SwapWhere(Node& node, Rewriter& rw) {
  const Node* negation = ProducedBy(node.input(0), "Not");
  if (!negation) return Outcome::kNoMatch;
  return rw.ReplaceNode(node, rw.AddCopy(node, {negation->input(0), node.input(2), node.input(1)}),
                        SameShape::kByConstruction);
}

// not (a < b) = a >= b, but not for floats: both comparisons are false for NaN.
Outcome InvertComparison(Node& node, Rewriter& rw) {
  static constexpr std::array<std::string_view, 4> kOrders = {"Less", "GreaterOrEqual", "Greater", "LessOrEqual"};
  for (size_t i = 0; i < kOrders.size(); ++i) {
    const Node* test = SolelyProducedBy(node.input(0), kOrders[i]);
    const std::string_view opposite = kOrders[i ^ 1];
    if (!test || !IsInteger(test->input(0)->dtype()) || !rw.CanEmit(opposite, test->input(0)->dtype())) continue;
    return rw.Replace(node.output(), rw.Add(opposite, {test->input(0), test->input(1)}), SameShape::kByConstruction);
  }
  return Outcome::kNoMatch;
}

// x + constant or x * constant, on integers that wrap.
struct IntegerStep {
  Value* x;
  uint64_t constant;
};

std::optional<IntegerStep> MatchIntegerStep(const Node* node, bool product) {
  if (!node || !(product ? node->Is("Mul") : node->Is("Add") || node->Is("Sub"))) return std::nullopt;
  for (int slot = 1; slot >= (node->Is("Sub") ? 1 : 0); --slot) {
    if (!ScalarBeside(node->input(slot), node->input(1 - slot))) continue;
    const std::optional<Ints> number = ReadInts(*node->input(slot)->constant());
    if (!number) continue;
    const auto constant = static_cast<uint64_t>(number->front());
    return IntegerStep{node->input(1 - slot), node->Is("Sub") ? -constant : constant};
  }
  return std::nullopt;
}

// (x + a) + b = x + (a + b), and the same for products. Floats would round differently.
Outcome ReassociateIntegers(Node& node, Rewriter& rw) {
  const DType dtype = node.output()->dtype();
  if (dtype != DType::kInt32 && dtype != DType::kInt64) return Outcome::kNoMatch;
  const bool product = node.Is("Mul");
  const auto outer = MatchIntegerStep(&node, product);
  const auto inner = outer && SoleReader(outer->x) ? MatchIntegerStep(outer->x->producer(), product) : std::nullopt;
  if (!inner) return Outcome::kNoMatch;
  const auto both =
      static_cast<int64_t>(product ? inner->constant * outer->constant : inner->constant + outer->constant);
  const int64_t wrapped = dtype == DType::kInt32 ? static_cast<int32_t>(both) : both;
  Value* constant = rw.Constant(TensorFromInts(dtype, {}, {&wrapped, 1}));
  return rw.Replace(node.output(), rw.Add(product ? "Mul" : "Add", {inner->x, constant}), SameShape::kByConstruction);
}

// The a of 1 / a.
Value* SoleReciprocalOf(const Value* value) {
  if (const Node* reciprocal = SolelyProducedBy(value, "Reciprocal")) return reciprocal->input(0);
  const Node* div = SolelyProducedBy(value, "Div");
  return div && ScalarBeside(div->input(0), div->input(1)) == 1 ? div->input(1) : nullptr;
}

// b * (1 / a) = b / a
Outcome DivideForReciprocal(Node& node, Rewriter& rw) {
  if (!IsFloat(node.output()->dtype())) return Outcome::kNoMatch;
  for (const int slot : {1, 0}) {
    Value* divisor = SoleReciprocalOf(node.input(slot));
    // ONNX Runtime takes a division by a root for an RMS norm, without checking all of it.
    if (!divisor || ProducedBy(divisor, "Sqrt")) continue;
    return rw.Replace(node.output(), rw.Add("Div", {node.input(1 - slot), divisor}), SameShape::kByConstruction);
  }
  return Outcome::kNoMatch;
}

}  // namespace

std::optional<double> UniformNumber(const Value* value) {
  constexpr int kMaxDepth = 8;
  for (int depth = 0; value && depth < kMaxDepth; ++depth) {
    if (value->constant()) return UniformValue(*value->constant());
    if (const Node* fill = ProducedBy(value, "ConstantOfShape")) return UniformValue(*FillOf(*fill));
    if (!ProducedByAny(value, {"Expand", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"})) break;
    value = value->producer()->input(0);
  }
  return std::nullopt;
}

bool IsNonNegative(const Value* value) {
  if (const Node* clip = ProducedBy(value, "Clip")) {
    return clip->GetFloat("min").value_or(-1) >= 0 && (!clip->Has("max") || clip->GetFloat("max").value_or(-1) >= 0);
  }
  // The absolute value of the lowest integer is that integer.
  return ProducedByAny(value, {"Relu", "Exp", "Softmax"}) || (ProducedBy(value, "Abs") && IsFloat(value->dtype()));
}

std::vector<Rule> ArithmeticRules() {
  std::vector<std::string_view> with_units;
  for (const Unit& unit : kUnits) with_units.push_back(unit.op);
  const std::vector<std::string_view> broadcasting = {
      "Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max",
      "Min", "Mul", "Or",  "Pow",   "Sub",     "Where",          "Xor"};
  std::vector<std::string_view> on_fills = broadcasting;
  on_fills.insert(on_fills.end(), {"Cast", "Neg", "Not"});
  return {
      {"neutral-element", with_units, DropNeutralElement},
      {"decided-where", {"Where"}, DecideWhere},
      {"fold-into-fill", on_fills, FoldIntoFill},
      {"broadcast-fill", broadcasting, BroadcastFill},
      {"involution", {"Not", "Neg", "BitwiseNot"}, CancelInvolution},
      {"idempotent",
       {"Abs", "Relu", "Sign", "Ceil", "Floor", "Round", "Sum", "Mean", "And", "Or", "Min", "Max"},
       DropIdempotent},
      {"negated-operand", {"Add", "Sub", "Abs"}, AbsorbNegation},
      {"where-not", {"Where"}, SwapWhere},
      {"not-comparison", {"Not"}, InvertComparison},
      {"integer-constants", {"Add", "Sub", "Mul"}, ReassociateIntegers},
      {"reciprocal-times", {"Mul"}, DivideForReciprocal},
  };
}

}  // namespace ortopt
