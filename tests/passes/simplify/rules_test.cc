// Each case is a graph body and what one family of rules makes of it. A case without a result must stay as it is.
#include "passes/simplify/rules.h"

#include <string>

#include "absl/strings/substitute.h"
#include "catch2/catch_test_macros.hpp"
#include "passes/simplify/sharing.h"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

constexpr std::string_view kModel = R"(
  <ir_version: 9, opset_import: ["" : $0, "custom" : 1, "ai.onnx.ml" : 3]>
  g (float[N,4] x, float[N,4] z, float[N,1] column, float[] unranked, float16[N,4] h, double[N,4] d, int32[N,4] i,
     int64[N,4] l, bool[N,4] p, bool[N,4] q, bool flag, int64 count, float[N,2,6,6] image, uint8[N,2,6,6] pixels,
     float[B,3,4] a3, float[B,4,5] b3, float[B,5,4] c3, float[B,1,5] thin, float[2,4] rows, float[2,4] others) => (y)
  <float zero = {0}, float one = {1}, float two = {2}, float three = {3}, float six = {6}, float minus = {-1},
   float tiny = {1e-9}, float[4] zeros = {0,0,0,0}, float[4] ones = {1,1,1,1}, float[4] mixed = {1,1,1,2},
   float[1,1,1] deep_one = {1}, int64 k0 = {0}, int64 k1 = {1}, int64 k2 = {2}, int64 k5 = {5}, int64 k7 = {7},
   int64 k10 = {10}, int64 last = {-1}, bool yes = {1}, bool no = {0}, int64[1] axis0 = {0}, int64[1] axis1 = {1},
   float[1,2,1,1] w = {1,2}, uint8[1,2,1,1] qw = {1,2}, uint8 point = {3}, int64[8] border = {0,0,1,1,0,0,1,1}>
  { $1 })";

struct Case {
  std::string_view before;
  std::string_view after;
  int opset = 18;
};

void Check(std::vector<Rule> (*family)(), std::initializer_list<Case> cases) {
  for (const auto& [before, after, opset] : cases) {
    INFO(before);
    const TestRun run = RunRules(family(), absl::Substitute(kModel, opset, before), "ort", "cpu");
    CHECK_THAT(run.model, IsSameGraphAs(absl::Substitute(kModel, opset, after.empty() ? before : after)));
  }
}

TEST_CASE("Neutral and absorbing elements go only where the shape stays") {
  Check(ArithmeticRules,
        {{"t = Add(zeros, x)  y = Tanh(t)", "y = Tanh(x)"},
         {"t = Sub(x, zero)  u = Div(t, ones)  v = Pow(u, one)  y = Tanh(v)", "y = Tanh(x)"},
         {"t = Mul(unranked, one)  y = Tanh(t)", "y = Tanh(unranked)"},
         {"t = And(p, yes)  u = Or(no, t)  v = Equal(u, yes)  y = Not(v)", "y = Not(p)"},
         {"s = Shape(x)  o = ConstantOfShape(s)  t = Add(x, o)  y = Tanh(t)", "y = Tanh(x)"},
         {"s = Shape(x)  o = Expand(one, s)  t = Mul(x, o)  y = Tanh(t)", "y = Tanh(x)"},
         {"s = Shape(x)  o = ConstantOfShape(s)  y = Add(column, o)", "s = Shape(x)  y = Expand(column, s)"},
         {"s = Shape(p)  o = Expand(no, s)  y = And(p, o)", "s = Shape(p)  y = Expand(no, s)"},
         {"y = Sub(zero, x)"},
         {"y = Div(one, x)"},
         {"y = Add(x, tiny)"},
         {"y = Mul(x, mixed)"},
         {"y = Mul(x, deep_one)"},
         {"y = Mul(unranked, ones)"},
         {"y = Add(column, zeros)"},
         {"y = Equal(l, k1)"},
         {"s = Shape(x)  o = Expand(zero, s)  y = Mul(x, o)"},
         {"s = Mul(x, x)  m = ReduceMean(s, axis1)  e = Add(m, tiny)  r = Sqrt(e)  n = Div(x, r)  t = Mul(n, ones)"
          "y = Add(t, zeros)"}});
}

TEST_CASE("A Where whose choice is known goes") {
  Check(ArithmeticRules, {{"t = Where(yes, x, z)  y = Tanh(t)", "y = Tanh(x)"},
                          {"t = Where(no, x, z)  y = Tanh(t)", "y = Tanh(z)"},
                          {"t = Where(p, x, x)  y = Tanh(t)", "y = Tanh(x)"},
                          {"n = Not(p)  y = Where(n, x, z)", "y = Where(p, z, x)"},
                          {"y = Where(yes, column, z)"},
                          {"y = Where(p, column, column)"}});
}

TEST_CASE("Work on a fill is done on its one value") {
  Check(ArithmeticRules,
        {{"s = Shape(x)  o = ConstantOfShape<value = int64[1] {3}>(s)  c = Cast<to = 1>(o)  y = Mul(c, two)",
          "s = Shape(x)  y = ConstantOfShape<value = float[1] {6}>(s)"},
         {"s = Shape(x)  o = ConstantOfShape<value = float[1] {2}>(s)  y = Where(p, x, o)", "y = Where(p, x, two)"},
         {"s = Shape(x)  o = ConstantOfShape<value = float[1] {2}>(s)  y = Mul(column, o)"},
         {"s = Shape(x)  o = ConstantOfShape<value = float[1] {2}>(s)  y = Mul(o, mixed)"}});
}

TEST_CASE("Repeated, negated and inverted operators are merged") {
  Check(ArithmeticRules, {{"t = Neg(x)  u = Neg(t)  y = Tanh(u)", "y = Tanh(x)"},
                          {"t = Not(p)  u = Not(t)  y = And(u, q)", "y = And(p, q)"},
                          {"t = Floor(x)  y = Ceil(t)", "y = Floor(x)"},
                          {"t = Exp(x)  u = Abs(t)  y = Relu(u)", "y = Exp(x)"},
                          {"t = Max(x, x)  y = Tanh(t)", "y = Tanh(x)"},
                          {"t = Neg(z)  y = Add(t, x)", "y = Sub(x, z)"},
                          {"t = Neg(z)  y = Sub(x, t)", "y = Add(x, z)"},
                          {"t = Less(l, k5)  y = Not(t)", "y = GreaterOrEqual(l, k5)"},
                          {"t = Reciprocal(z)  y = Mul(t, x)", "y = Div(x, z)"},
                          {"t = Div(one, z)  y = Mul(x, t)", "y = Div(x, z)"},
                          {"t = Add(k2, l)  y = Add(t, k5)", "y = Add(l, k7)"},
                          {"t = Add(l, k7)  y = Sub(t, k2)", "y = Add(l, k5)"},
                          {"t = Mul(l, k2)  y = Mul(k5, t)", "y = Mul(l, k10)"},
                          {"t = Floor(x)  y = Sign(t)"},
                          {"t = Abs(i)  y = Relu(t)"},
                          {"y = Sum(x, x)"},
                          {"t = Neg(z)  y = Sub(t, x)"},
                          {"t = Less(x, z)  y = Not(t)"},
                          {"t = Less(l, k5)  y = Not(t)", "", 11},
                          {"t = Div(k1, l)  y = Mul(l, t)"},
                          {"t = Div(two, z)  y = Mul(x, t)"},
                          {"t = Sub(k2, l)  y = Add(t, k5)"},
                          {"t = Add(x, two)  y = Add(t, three)"}});
}

TEST_CASE("Clamps compose in order") {
  Check(ClampRules, {{"t = Relu(x)  y = Clip(t, minus, six)", "y = Clip(x, zero, six)"},
                     {"t = Relu(x)  y = Clip(t, minus)", "y = Clip(x, zero)"},
                     {"t = Clip(x, minus, zero)  y = Clip(t, one, two)", "y = Clip(x, one, one)"},
                     {"t = Max(one, x)  y = Min(t, six)", "y = Clip(x, one, six)"},
                     {"t = Min(x, six)  y = Min(t, two)", "y = Min(x, two)"},
                     {"t = Max(x, one)  y = Relu(t)", "y = Max(x, one)"},
                     {"t = Max(l, k1)  y = Min(t, k5)", "y = Clip(l, k1, k5)"},
                     {"t = Relu(x)  y = Min(t, six)", "y = Clip<min = 0.0, max = 6.0>(x)", 10},
                     {"t = Clip(x, two, one)  y = Relu(t)"},
                     {"t = Max(x, mixed)  y = Min(t, six)"},
                     {"t = Max(x, deep_one)  y = Min(t, six)"},
                     {"m = ReduceMax<keepdims = 0>(z)  t = Clip(x, zero, m)  y = Min(t, six)"},
                     {"t = Relu(x)  u = Min(t, six)  y = Add(t, u)"}});
}

TEST_CASE("Activations are joined from their parts") {
  Check(ClampRules,
        {{"t = Add(x, three)  u = Clip(t, zero, six)  y = Div(u, six)", "y = HardSigmoid<alpha = 0.16666667>(x)"},
         {"t = Add(x, three)  u = Clip(t, zero, six)  v = Mul(x, u)  y = Div(v, six)", "y = HardSwish(x)"},
         {"t = Add(x, three)  u = Clip(t, zero, six)  v = Mul(x, u)  y = Div(v, six)",
          "t = HardSigmoid<alpha = 0.16666667>(x)  y = Mul(x, t)", 13},
         {"t = Softmax<axis = 0>(x)  y = Log(t)", "y = LogSoftmax<axis = 0>(x)"},
         {"t = Add(x, three)  u = Clip(t, zero, six)  y = Div(u, three)"},
         {"t = Add(x, three)  u = Clip(t, one, six)  y = Div(u, six)"},
         {"t = HardSigmoid(x)  y = Mul(x, t)"},
         {"t = HardSigmoid<alpha = 0.16666667>(z)  y = Mul(x, t)"},
         {"t = Softmax(x)  u = Log(t)  y = Mul(t, u)"}});
}

TEST_CASE("Only a lossless Cast is dropped") {
  Check(IdleNodeRules, {{"t = Cast<to = 1>(x)  y = Tanh(t)", "y = Tanh(x)"},
                        {"t = Cast<to = 7>(i)  u = Cast<to = 6>(t)  y = Abs(u)", "y = Abs(i)"},
                        {"t = Cast<to = 7>(p)  y = Cast<to = 1>(t)", "y = Cast<to = 1>(p)"},
                        {"y = CastLike(x, d)", "y = Cast<to = 11>(x)"},
                        {"t = Cast<to = 6>(x)  y = Shape(t)", "y = Shape(x)"},
                        {"t = Cast<to = 10>(x)  y = Cast<to = 1>(t)"},
                        {"t = Cast<to = 1>(l)  y = Cast<to = 7>(t)"},
                        {"t = Cast<to = 11>(i)  y = Cast<to = 2>(t)"},
                        {"t = Cast<to = 1>(p)  y = Cast<to = 8>(t)"},
                        {"t = custom.Op(x)  y = CastLike(x, t)"}});
}

TEST_CASE("Nodes that change nothing go") {
  Check(IdleNodeRules,
        {{"t = Identity(x)  u, mask = Dropout(t)  v = Tanh(u)  y = Identity(v)", "y = Tanh(x)"},
         {"t, mask = Dropout(x)  y = Where(mask, t, z)", "t, mask = Dropout(x)  y = Where(mask, x, z)"},
         {"t = Resize(image, , ones)  y = Tanh(t)", "y = Tanh(image)"},
         {"s = Shape(image)  t = Resize(image, , , s)  y = Tanh(t)", "y = Tanh(image)"},
         {"s = Constant<value_ints = [0,0,0,0]>()  t = Pad(x, s)  y = Tanh(t)", "y = Tanh(x)"},
         {"t = MaxPool<kernel_shape = [1,1]>(image)  y = Tanh(t)", "y = Tanh(image)"},
         {"t = ReduceSum(column, axis1)  y = Tanh(t)", "y = Tanh(column)"},
         {"s = Constant<value = int64[2,1] {0,1}>()  t = ScatterND(rows, s, others)  y = Tanh(t)", "y = Tanh(others)"},
         {"y, at = MaxPool<kernel_shape = [2,2]>(image)", "y = MaxPool<kernel_shape = [2,2]>(image)"},
         {"y = Identity(x)"},
         {"y = Dropout(x, tiny, yes)"},
         {"y = Dropout(x, tiny, flag)"},
         {"s = Constant<value_floats = [1.0,1.0,1.1,1.1]>()  y = Resize(image, , s)"},
         {"y = Resize<coordinate_transformation_mode = \"tf_half_pixel_for_nn\">(image, zeros, ones)", "", 11},
         {"s = Constant<value_ints = [0,1,0,-1]>()  y = Pad(x, s)"},
         {"y = MaxPool<kernel_shape = [1,1], strides = [2,2]>(image)"},
         {"y = ReduceSum(column, axis0)"},
         {"s = Constant<value = int64[2,1] {1,0}>()  y = ScatterND(rows, s, others)"},
         {"s = Constant<value = int64[2,1] {0,1}>()  y = ScatterND<reduction = \"add\">(rows, s, others)"}});
}

TEST_CASE("A Pad goes into a reader whose own border is filled alike") {
  Check(PaddingRules,
        {{"t = Pad(image, border)  y = Conv<pads = [1,0,0,2]>(t, w)", "y = Conv<pads = [2,1,1,3]>(image, w)"},
         {"s = Constant<value_ints = [1,2]>()  a = Constant<value_ints = [-1]>()  t = Pad(image, s, , a)"
          "y = Conv<auto_pad = \"VALID\">(t, w)",
          "y = Conv<pads = [0,1,0,2]>(image, w)"},
         {"t = Pad<pads = [0,0,1,1,0,0,1,1]>(image)  y = Conv(t, w)", "y = Conv<pads = [1,1,1,1]>(image, w)", 10},
         {"t = Pad(pixels, border, point)  y = ConvInteger(t, qw, point)",
          "y = ConvInteger<pads = [1,1,1,1]>(pixels, qw, point)"},
         {"t = Pad(image, border)  y = AveragePool<kernel_shape = [3,3]>(t)",
          "y = AveragePool<kernel_shape = [3,3], pads = [1,1,1,1], count_include_pad = 1>(image)"},
         {"r = Relu(image)  t = Pad(r, border)  y = MaxPool<kernel_shape = [3,3]>(t)",
          "r = Relu(image)  y = MaxPool<kernel_shape = [3,3], pads = [1,1,1,1]>(r)"},
         {"t = Pad(image, border, one)  y = Conv(t, w)"},
         {"t = Pad<mode = \"reflect\">(image, border)  y = Conv(t, w)"},
         {"t = Pad(image, border)  y = Conv<auto_pad = \"SAME_UPPER\">(t, w)"},
         {"s = Constant<value_ints = [0,0,-1,0,0,0,0,0]>()  t = Pad(image, s)  y = Conv<pads = [1,0,0,0]>(t, w)"},
         {"s = Constant<value_ints = [1,0,0,0,0,0,0,0]>()  t = Pad(image, s)  y = Conv(t, w)"},
         {"t = Pad(pixels, border)  y = ConvInteger(t, qw, point)"},
         {"t = Pad(image, border)  y = MaxPool<kernel_shape = [3,3]>(t)"},
         {"t = Pad(image, border)  y = AveragePool<kernel_shape = [3,3], pads = [1,1,1,1]>(t)"},
         {"t = Pad(image, border)  y = AveragePool<kernel_shape = [3,3], ceil_mode = 1>(t)"},
         {"t = Pad(image, border)  y = AveragePool<kernel_shape = [1,1]>(t)"}});
}

TEST_CASE("A Pad stays before a strided average whose window may be larger than its input") {
  Check(PaddingRules,
        {{"u = Transpose<perm = [1,2,0]>(a3)  t = Pad<pads = [0,0,0,0,0,1]>(u)  y = AveragePool<kernel_shape = [3]>(t)",
          "u = Transpose<perm = [1,2,0]>(a3)  y = AveragePool<kernel_shape = [3], pads = [0,1], count_include_pad = "
          "1>(u)",
          10},
         {"u = Transpose<perm = [1,2,0]>(a3)  t = Pad<pads = [0,0,0,0,0,1]>(u)"
          "y = AveragePool<kernel_shape = [3], strides = [2]>(t)",
          "", 10}});
}

TEST_CASE("An Einsum becomes a MatMul or a Transpose") {
  Check(EinsumRules,
        {{"y = Einsum<equation = \"bij,bjk->bik\">(a3, b3)", "y = MatMul(a3, b3)"},
         {"y = Einsum<equation = \"...jk, ...ij\">(b3, a3)", "y = MatMul(a3, b3)"},
         {"y = Einsum<equation = \"bid,bjd->bij\">(a3, c3)", "t = Transpose<perm = [0,2,1]>(c3)  y = MatMul(a3, t)"},
         {"y = Einsum<equation = \"bid,jd->bij\">(a3, rows)", "t = Transpose<perm = [1,0]>(rows)  y = MatMul(a3, t)"},
         {"y = Einsum<equation = \"abc->cab\">(a3)", "y = Transpose<perm = [2,0,1]>(a3)"},
         {"y = Einsum<equation = \"bij,bjk->ik\">(a3, b3)"},
         {"y = Einsum<equation = \"bij,bjk->bik\">(a3, thin)"},
         {"y = Einsum<equation = \"ij,ij->ij\">(x, z)"},
         {"y = Einsum<equation = \"abii->abi\">(image)"},
         {"y = Einsum<equation = \"ij->i\">(x)"},
         {"y = Einsum<equation = \"ij->ji\">(unranked)"}});
}

TEST_CASE("Equal constants and pure twins are shared") {
  Check(SharingRules,
        {{"a = Add(x, z)  b = Add(z, x)  y = Mul(a, b)", "a = Add(x, z)  y = Mul(a, a)"},
         {"a = Elu(x)  b = Elu<alpha = 1.0>(x)  y = Mul(a, b)", "a = Elu(x)  y = Mul(a, a)"},
         {"a = Tanh(x)  y = If<then_branch = t () => (u) { b = Tanh(x)  u = Neg(b) },"
          "                    else_branch = e () => (v) { v = Abs(a) }>(flag)",
          "a = Tanh(x)  y = If<then_branch = t () => (u) { u = Neg(a) }, else_branch = e () => (v) { v = Abs(a) "
          "}>(flag)"},
         {"y = If<then_branch = t () => (u) { u = Tanh(x) }, else_branch = e () => (v) { v = Tanh(x) }>(flag)"},
         {"a = Sub(x, z)  b = Sub(z, x)  y = Mul(a, b)"},
         {"a = Elu(x)  b = Elu<alpha = 0.5>(x)  y = Mul(a, b)"},
         {"a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b)"},
         {"a = custom.Op(x)  b = custom.Op(x)  y = Sub(a, b)"},
         {"a = DequantizeLinear(pixels, two)  b = DequantizeLinear(pixels, two)  y = Sub(a, b)"},
         {"a, b = Split<axis = 1>(x)  c, e, f, k = Split<axis = 1>(x)  y = Sub(a, c)", "", 13}});
}

TEST_CASE("An If loses what its condition does not decide") {
  Check(
      ControlFlowRules,
      {{"y = If<then_branch = t () => (u) { u = Tanh(x) }, else_branch = e () => (v) { v = Abs(z) }>(no)",
        "y = Abs(z)"},
       {"a = If<then_branch = t () => (u) { u = Identity(x) }, else_branch = e () => (v) { v = Identity(x) }>(flag)"
        "y = Tanh(a)",
        "y = Tanh(x)"},
       {"n = Not(flag)  y = If<then_branch = t () => (u) { u = Tanh(x) }, else_branch = e () => (v) { v = Abs(z) }>(n)",
        "y = If<then_branch = e () => (v) { v = Abs(z) }, else_branch = t () => (u) { u = Tanh(x) }>(flag)"},
       {"a, y = If<then_branch = t () => (m, u) { m = Neg(x)  u = Tanh(x) },"
        "          else_branch = e () => (n, v) { n = Exp(x)  v = Abs(z) }>(flag)",
        "y = If<then_branch = t () => (u) { u = Tanh(x) }, else_branch = e () => (v) { v = Abs(z) }>(flag)"},
       {"y = If<then_branch = t () => (u) { u = Identity(x) }, else_branch = e () => (v) { v = Identity(z) }>(flag)"}});
}

TEST_CASE("A Loop loses the trips and values that make no difference") {
  const auto loop = [](std::string_view outputs, std::string_view inputs) {
    return absl::Substitute(
        "$0 = Loop<body = b (int64 n, bool go, s) => (again, next, seen) {"
        "  again = Identity(go)  next = Tanh(s)  seen = Abs(s) }>($1)  y = Neg(r)",
        outputs, inputs);
  };
  Check(ControlFlowRules,
        {{loop("r, all", "k0, yes, x"), "y = Neg(x)"},
         {loop("r, all", "count, no, x"), "y = Neg(x)"},
         {loop("r, all", "k1, , x"), "r = Tanh(x)  y = Neg(r)"},
         {loop("end, r", "k1, yes, x"), "a = Abs(x)  r = Unsqueeze(a, axis0)  y = Neg(r)"},
         {loop("end, r", "k1, flag, x")},
         {loop("end, r", "k2, yes, x")},
         {loop("end, r", "k0, yes, x")},
         {"y, b, c = Loop<body = b (int64 n, bool go, s, t, u) => (again, s2, t2, u2) {"
          "  again = Identity(go)  s2 = Add(s, t)  t2 = Tanh(t)  u2 = Mul(u, s) }>(count, yes, x, z, column)",
          "y, b = Loop<body = b (int64 n, bool go, s, t) => (again, s2, t2) {"
          "  again = Identity(go)  s2 = Add(s, t)  t2 = Tanh(t) }>(count, yes, x, z)"},
         {"y, b = Loop<body = b (int64 n, bool go, s, t) => (again, s2, t2) {"
          "  again = Identity(go)  s2 = Add(s, t)  t2 = Identity(t) }>(count, yes, x, z)",
          "y = Loop<body = b (int64 n, bool go, s) => (again, s2) { again = Identity(go)  s2 = Add(s, z) }>(count, "
          "yes, x)"},
         {"y, b = Loop<body = b (int64 n, bool go, s, t) => (again, s2, t2) {"
          "  t2 = Add(t, one)  again = Less(t2, six)  s2 = Tanh(s) }>(count, yes, x, zero)"}});
}

TEST_CASE("Known sequences become tensors") {
  Check(SequenceRules,
        {{"s = SequenceConstruct(x, z)  t = SequenceAt(s, last)  y = Tanh(t)", "y = Tanh(z)"},
         {"s = SequenceConstruct(x, z)  t = SequenceLength(s)  y = Add(l, t)", "y = Add(l, k2)"},
         {"s = SequenceEmpty()  t = SequenceInsert(s, x)  u = SequenceInsert(t, z, k0)  v = SequenceInsert(u, column)"
          "e = SequenceErase(v, k1)  y = ConcatFromSequence<axis = 1>(e)",
          "y = Concat<axis = 1>(z, column)"},
         {"s = SequenceConstruct(x, z)  y = ConcatFromSequence<axis = 1, new_axis = 1>(s)",
          "a = Unsqueeze(x, axis1)  b = Unsqueeze(z, axis1)  y = Concat<axis = 1>(a, b)"},
         {"s = SplitToSequence<axis = 1>(b3, k2)  y = SequenceAt(s, k1)",
          "n = Constant<value_ints = [2,2]>()  a, y = Split<axis = 1>(b3, n)"},
         {"s = SplitToSequence<keepdims = 0>(rows)  y = SequenceAt(s, k0)",
          "n = Constant<value_ints = [1,1]>()  a, b = Split(rows, n)  y = Squeeze(a, axis0)"},
         {"s = SequenceConstruct(x, z)  y = SequenceAt(s, count)"},
         {"s = SequenceConstruct(x, z)  y = SequenceAt(s, k2)"},
         {"s = SplitToSequence(x)  y = SequenceAt(s, k0)"},
         {"s = SplitToSequence(rows)  y = SequenceAt(s, count)"}});
}

TEST_CASE("A product of rows of a table is taken from the product of the table") {
  const std::string table = "t = Constant<value = float[3,2] {1,2,3,4,5,6}>()  ";
  const std::string both = table + "m = Constant<value = float[2,2] {1,1,0,2}>()  ";
  const std::string product = "t = Constant<value = float[3,2] {1,5,3,11,5,17}>()  ";
  const std::string end = "e = Unsqueeze(count, axis0)  ";
  Check(LookupRules,
        {{both + "a = Gather(t, l)  y = MatMul(a, m)", product + "y = Gather(t, l)"},
         {both + end + "a = Slice(t, axis0, e)  y = MatMul(a, m)", product + end + "y = Slice(t, axis0, e)"},
         {both + end + "a = Slice(t, axis0, e, axis0)  y = MatMul(a, m)",
          product + end + "y = Slice(t, axis0, e, axis0)"},
         {both + end + "a = Slice(t, axis0, e, axis1)  y = MatMul(a, m)"},
         {both + end + "a = Slice(t, axis0, e, e)  y = MatMul(a, m)"},
         {both + end + "f = Concat<axis = 0>(e, e)  a = Gather<axis = -1>(t, f)  y = MatMul(a, m)"},
         {both + "a = Gather(t, l)  b = MatMul(a, m)  y = Add(a, b)"},
         {both + "a = Gather(t, l)  b = MatMul(a, m)  c = Gather(t, count)  y = Add(b, c)"},
         {table + "a = Gather(t, l)  y = MatMul(a, rows)"},
         {table +
          "m = Constant<value = float[2,7] {1,2,3,4,5,6,7,1,2,3,4,5,6,7}>()  a = Gather(t, l)  y = MatMul(a, m)"}});
}

TEST_CASE("Two LabelEncoders become one") {
  const std::string first =
      R"(a = ai.onnx.ml.LabelEncoder<keys_int64s = [1,2,3], values_strings = ["a","b","c"], default_string = "d">(l) )";
  Check(LookupRules,
        {{first + R"(y = ai.onnx.ml.LabelEncoder<keys_strings = ["d","c","a"], values_int64s = [7,8,9]>(a))",
          "y = ai.onnx.ml.LabelEncoder<keys_int64s = [1,2,3], values_int64s = [9,-1,8], default_int64 = 7>(l)"},
         {first + R"(y = ai.onnx.ml.LabelEncoder<keys_strings = ["a","a"], values_int64s = [7,8]>(a))"},
         {first + R"(b = ai.onnx.ml.LabelEncoder<keys_strings = ["a"], values_strings = ["z"]>(a))"
                  "y = Concat<axis = 0>(a, b)"},
         {"a = ai.onnx.ml.LabelEncoder<keys_int64s = [1], values_floats = [2.0]>(l)"
          "y = ai.onnx.ml.LabelEncoder<keys_floats = [2.0], values_int64s = [3]>(a)"}});
}

}  // namespace
}  // namespace ortopt
