// Each case is a graph body and what the rules make of it. A case without a result must stay as it is.
#include "passes/simplify/shape_rules.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "catch2/catch_test_macros.hpp"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

constexpr std::string_view kModel = R"(
  <ir_version: 8, opset_import: ["" : $0]>
  g (float[B,S,8] x, float[B,S,8] z, float[B,P,8] past, float[B,S,2,4] heads, float[B,1,8] row, float[2,3,4] fixed,
     float[4,3,2] other, float[1,S,8] shared, float[] unranked, int64[S] ids, uint8[B,S,8] codes, bool flag,
     int64[2] given) => (y)
  <float one = {1}, int64 k0 = {0}, int64 k1 = {1}, int64 k2 = {2}, float[2] bias = {1,2},
   float[8,2] w = {1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16} $1> { $2 })";

// `#[1,2]` in a body stands for an int64 constant.
std::string ModelText(std::string_view text, int opset) {
  std::string body(text);
  std::string constants;
  for (size_t start = body.find('#'); start != std::string::npos; start = body.find('#')) {
    const size_t length = body.find(']', start) + 1 - start;
    const std::string numbers =
        absl::StrReplaceAll(body.substr(start + 2, length - 3), {{"END", "9223372036854775807"}});
    const std::string name = absl::StrCat("c", start);
    absl::StrAppend(&constants, ", int64[", std::ranges::count(numbers, ',') + 1, "] ", name, " = {", numbers, "}");
    body.replace(start, length, name);
  }
  return absl::Substitute(kModel, opset, constants, body);
}

struct Case {
  std::string_view before;
  std::string_view after;
  int opset = 14;
};

void Check(std::vector<Rule> (*family)(), std::initializer_list<Case> cases) {
  for (const auto& [before, after, opset] : cases) {
    INFO(before);
    const std::string expected = ModelText(after.empty() ? before : after, opset);
    CHECK_THAT(RunRules(family(), ModelText(before, opset)).model, IsSameGraphAs(expected));
    if (!after.empty()) CHECK(RunRules(family(), expected).applied.empty());
  }
}

TEST_CASE("A computed operand becomes a constant where that is safe for empty tensors too") {
  Check(ShapeArithmeticRules,
        {{"s = Shape(x)  d = Gather(s, #[2])  y = Tile(ids, d)", "y = Tile(ids, #[8])"},
         {"s = Shape(x)  y = Reshape(heads, s)", "y = Reshape(heads, #[0,0,8])"},
         {"s = Shape(x)  d = Gather(s, #[0,1])  t = Concat<axis = 0>(d, #[-1,4])  y = Reshape(x, t)",
          "y = Reshape(x, #[0,0,-1,4])"},
         // [0, 8, -1] would fail for an empty batch, unless the source does.
         {"s = Shape(x)  t = Gather(s, #[0,2,1])  y = Reshape<allowzero = 1>(x, t)"},
         {"a = Reshape(z, #[0,-1])  s = Shape(x)  t = Gather(s, #[0,2,1])  b = Reshape(x, t)  y = Einsum<equation = "
          "\"ab,acd->a\">(a, b)",
          "a = Reshape(z, #[0,-1])  b = Reshape(x, #[0,8,-1])  y = Einsum<equation = \"ab,acd->a\">(a, b)"},
         {"s = Shape(x)  t = Gather(s, #[1,0,2])  y = Reshape<allowzero = 1>(x, t)"},
         {"s = Shape(x)  t = Concat<axis = 0>(#[1], s)  y = Reshape<allowzero = 1>(x, t)", "y = Unsqueeze(x, #[0])"},
         {"s = Shape(x)  t = Concat<axis = 0>(#[3], s)  y = Expand(x, t)", "y = Expand(x, #[3,1,1,1])"},
         {"s = Shape(x)  y = Expand(row, s)"},
         {"s = Shape(x)  e = Gather(s, #[1])  y = Slice(x, #[1], e, #[1])", "y = Slice(x, #[1], #[END], #[1])"},
         {"s = Shape(x)  e = Gather(s, #[1])  y = Slice(past, #[1], e, #[1])"},
         // For S = 1, S - 2 counts from the end.
         {"s = Shape(x)  d = Gather(s, #[1])  e = Add(d, #[-2])  y = Slice(x, #[0], e, #[1])"},
         {"y = Reshape(x, given)"}});
}

TEST_CASE("What a branch rejects says nothing about the rest of the graph") {
  Check(ShapeArithmeticRules,
        {{"a = If(flag) <then_branch = t () => (r) { r = Reshape(z, #[0,-1]) }, else_branch = e () => (q) { q = "
          "Flatten(z) }>  s = Shape(x)  t = Gather(s, #[0,2,1])  b = Reshape<allowzero = 1>(x, t)"
          "  y = Einsum<equation = \"ab,acd->a\">(a, b)"}});
}

TEST_CASE("Sizes that stay dynamic are computed once, from the inputs, if that takes no more nodes") {
  Check(ShapeArithmeticRules,
        {{"a = Tanh(x)  s = Shape(a)  b = Gather(s, k0)  c = Gather(s, k1)  d = Unsqueeze(b, #[0])"
          "  e = Unsqueeze(c, #[0])  t = Concat<axis = 0>(d, e, #[8])  f = Expand(row, t)  u = Shape(f)"
          "  g = Expand(shared, u)  y = Sum(a, f, g)",
          "a = Tanh(x)  s = Shape(x)  f = Expand(row, s)  g = Expand(shared, s)  y = Sum(a, f, g)"},
         {"s = Shape(x)  b = Gather(s, k1)  t = Unsqueeze(b, #[0])  y = ConstantOfShape(t)",
          "t = Shape<start = 1, end = 2>(x)  y = ConstantOfShape(t)", 15},
         // The Concat is only measured.
         {"a = Concat<axis = 1>(past, x)  s = Shape(a)  n = Gather(s, k1)  y = Range(k0, n, k1)",
          "s = Shape(x)  a = Gather(s, k1)  t = Shape(past)  b = Gather(t, k1)  n = Add(a, b)  y = Range(k0, n, k1)"},
         {"a = Concat<axis = 1>(past, x)  s = Shape(a)  e = Expand(row, s)  y = Add(a, e)"},
         {"a = NonZero(ids)  s = Shape(a)  b = Gather(s, k1)  c = Unsqueeze(b, #[0])  t = Concat<axis = 0>(#[1], c)"
          "  y = ConstantOfShape(t)",
          "a = NonZero(ids)  s = Shape(a)  y = ConstantOfShape(s)"}});
}

TEST_CASE("A chain of movements is rebuilt in the fewest nodes") {
  Check(RearrangementRules,
        {{"a = Unsqueeze(x, #[0])  y = Unsqueeze(a, #[2])", "y = Unsqueeze(x, #[0,2])"},
         {"a = Reshape(x, #[0,0,2,4])  b = Reshape(a, #[0,0,8])  y = Tanh(b)", "y = Tanh(x)"},
         {"a = Transpose<perm = [0,2,1,3]>(heads)  y = Transpose<perm = [0,1,3,2]>(a)",
          "y = Transpose<perm = [0,2,3,1]>(heads)"},
         {"a = Transpose<perm = [1,0,2]>(row)  y = Tanh(a)", "a = Reshape(row, #[1,-1,8])  y = Tanh(a)"},
         {"a = Reshape(fixed, #[6,4])  b = Transpose(a)  y = Reshape(b, #[4,2,3])",
          "y = Transpose<perm = [2,0,1]>(fixed)"},
         {"a = Transpose<perm = [0,1]>(unranked)  b = Expand(x, #[1,8])  c = Tile(b, #[1,1,1])  y = Add(a, c)",
          "y = Add(unranked, x)"},
         {"a = Unsqueeze(fixed, #[0])  b = Expand(a, #[5,1,1,1])  c = Unsqueeze(b, #[0])  y = Expand(c, #[6,1,1,1,1])",
          "y = Expand(fixed, #[6,5,1,1,1])"},
         {"a = Flatten(unranked)  y = Reshape(a, #[-1,4])", "y = Reshape(unranked, #[-1,4])"},
         {"a = Flatten(unranked)  y = Reshape(a, #[0,4,-1])"},
         {"a = Transpose<perm = [0,2,1]>(fixed)  y = Reshape(a, #[2,3,4])"},
         {"a = DequantizeLinear(codes, one)  b = Reshape(a, #[0,0,8])  y = QuantizeLinear(b, one)"}});
}

TEST_CASE("Transposes cancel across the operators between them") {
  Check(RearrangementRules,
        {{"a = Transpose<perm = [0,2,1]>(x)  b = Sigmoid(a)  c = Mul(a, b)  y = Transpose<perm = [0,2,1]>(c)",
          "b = Sigmoid(x)  y = Mul(x, b)"},
         {"a = Transpose<perm = [1,2,0]>(fixed)  b = Add(a, bias)  y = Transpose<perm = [2,0,1]>(b)",
          "c = Constant<value = float[2,1,1] {1,2}>()  y = Add(fixed, c)"},
         {"a = Transpose<perm = [1,2,0]>(x)  b = Transpose<perm = [1,2,0]>(past)  c = Concat<axis = 0>(a, b)"
          "  d = Pad(c, #[1,2,3,4,5,6])  e = Slice(d, #[1], #[3], #[1])  f = Softmax<axis = 1>(e)"
          "  g = ReduceSum(f, #[1])  y = Transpose<perm = [2,0,1]>(g)",
          "c = Concat<axis = 1>(x, past)  d = Pad(c, #[3,1,2,6,4,5])  e = Slice(d, #[1], #[3], #[2])"
          "  f = Softmax<axis = 2>(e)  y = ReduceSum(f, #[2])"},
         {"a = Transpose<perm = [0,2,1]>(x)  b = Softmax(a)  y = Transpose<perm = [0,2,1]>(b)"},
         {"a = Transpose<perm = [0,2,1]>(x)  b = Softmax<axis = 1>(a)  y = Transpose<perm = [0,2,1]>(b)", "", 12},
         {"a = Transpose<perm = [0,2,1]>(x)  b = ReduceMax<axes = [2]>(a)  c = Sub(a, b)"
          "  y = Transpose<perm = [0,2,1]>(c)"},
         {"a = Add(fixed, fixed)  y = Transpose<perm = [2,1,0]>(a)"},
         {"a = Transpose<perm = [2,1,0]>(fixed)  b = Add(a, other)  y = Transpose<perm = [2,1,0]>(b)",
          "a = Transpose<perm = [2,1,0]>(other)  y = Add(fixed, a)"}});
}

TEST_CASE("Reshapes cancel across products and elementwise operators") {
  Check(RearrangementRules,
        {{"a = Reshape(x, #[-1,8])  b = Gemm(a, w, bias)  s = Shape(x)  d = Gather(s, #[0,1])"
          "  t = Concat<axis = 0>(d, #[2])  y = Reshape<allowzero = 1>(b, t)",
          "b = MatMul(x, w)  y = Add(b, bias)"},
         {"a = Reshape(x, #[-1,8])  b = Gemm<alpha = 2.0>(a, w, bias)  s = Shape(x)  d = Gather(s, #[0,1])"
          "  t = Concat<axis = 0>(d, #[2])  y = Reshape<allowzero = 1>(b, t)"},
         {"a = Reshape(fixed, #[6,4])  b = Softmax(a)  c = Mul(b, one)  y = Reshape(c, #[2,3,4])",
          "b = Softmax<axis = 2>(fixed)  y = Mul(b, one)"},
         {"a = Reshape(fixed, #[6,4])  b = Softmax<axis = 0>(a)  y = Reshape(b, #[2,3,4])"},
         {"a = Reshape(fixed, #[12,2])  b = Add(a, bias)  y = Reshape(b, #[8,3])"}});
}

TEST_CASE("Expand gives way to broadcasting") {
  Check(BroadcastRules,
        {{"s = Shape(x)  a = Expand(row, s)  b = Neg(a)  y = Add(b, z)", "b = Neg(row)  y = Add(b, z)"},
         {"s = Shape(x)  a = Expand(row, s)  y = Add(a, one)", "s = Shape(x)  a = Add(row, one)  y = Expand(a, s)"},
         {"s = Shape(x)  a = Expand(row, s)  b = IsNaN(a)  c = Where(b, one, a)  y = Mul(c, z)",
          "b = IsNaN(row)  c = Where(b, one, row)  y = Mul(c, z)"},
         {"s = Shape(x)  a = Expand(row, s)  y = PRelu(a, z)"},
         {"a = Expand(w, #[3,1,1])  b = Expand(shared, #[3,1,1])  y = MatMul(b, a)",
          "a = Expand(w, #[3,1,1])  y = MatMul(shared, a)"},
         {"a = Expand(ids, #[3,1])  b = Gather(w, a)  c = Expand(one, #[3,1,1])  y = Pow(c, b)",
          "b = Gather(w, ids)  c = Pow(one, b)  y = Expand(c, #[3,1,1])"},
         // With an empty batch, `ids` may hold anything.
         {"s = Shape(x)  t = Gather(s, #[0,1])  a = Expand(ids, t)  b = Gather(w, a)  c = Slice(x, #[0], #[2], #[2])"
          "  y = Add(b, c)"}});
}

TEST_CASE("Slices merge, and go where they take everything") {
  Check(SelectionRules,
        {{"a = Slice(x, #[0], #[END], #[1])  b = Split(a)  c = Concat<axis = 1>(b)  y = Tanh(c)", "y = Tanh(x)"},
         {"y = Slice(x, #[-1], #[-9], #[2], #[-1])"},
         {"y = Slice(x, #[0], #[100], #[1])"},
         {"a = Slice(x, #[1], #[9], #[1])  y = Slice(a, #[2,-3], #[END,8], #[1,2])",
          "y = Slice(x, #[3,-3], #[9,8], #[1,2])"},
         {"a = Slice(x, #[-6], #[-1], #[2])  y = Slice(a, #[-2], #[END], #[-1])", "y = Slice(x, #[5], #[7], #[2])"},
         {"a = Slice(x, #[-6], #[END], #[1])  y = Slice(a, #[1], #[3], #[1])"},
         {"a = Slice(x, #[0], #[8], #[2], #[2])  y = Slice(a, #[1], #[3], #[2])"},
         {"a = Slice(x, #[4], #[END], #[2])  b = Gather<axis = -1>(x, #[0,1,2,3])  y = Sub(a, b)",
          "b, a = Split<axis = 2>(x, #[4,4])  y = Sub(a, b)"},
         {"a = Slice(x, #[3], #[7], #[2])  b = Slice(x, #[0], #[4], #[2])  y = Sub(a, b)"}});
}

TEST_CASE("Gathers of single positions become a Split where Reshapes follow them anyway") {
  Check(SelectionRules,
        {{"a = Gather<axis = 2>(heads, k1)  b = Gather<axis = 2>(heads, k0)  c = Reshape(a, #[0,0,2,2])"
          "d = Reshape(b, #[0,0,2,2])  y = Sub(c, d)",
          "b, a = Split<axis = 2>(heads, #[1,1])  c = Reshape(a, #[0,0,2,2])  d = Reshape(b, #[0,0,2,2])"
          "y = Sub(c, d)"},
         {"a = Gather<axis = 2>(heads, k1)  b = Gather<axis = 2>(heads, k0)  y = Sub(a, b)"},
         {"a = Gather<axis = 2>(heads, k1)  b = Gather<axis = 2>(heads, k0)  c = Reshape(a, given)"
          "d = Reshape(b, given)  y = Sub(c, d)"},
         {"a = Gather<axis = 1>(fixed, k1)  b = Gather<axis = 1>(fixed, k0)  c = Reshape(a, #[8])  d = Reshape(b, #[8])"
          "y = Sub(c, d)"}});
}

TEST_CASE("Concat takes in Concats, and what is taken from it comes from its operands") {
  Check(SelectionRules,
        {{"a = Concat<axis = 1>(x, z)  b = Slice(x, #[0], #[0], #[1])  y = Concat<axis = -2>(past, b, a)",
          "y = Concat<axis = -2>(past, x, z)"},
         {"a = Concat<axis = 0>(x, z)  y = Concat<axis = 1>(a, a)"},
         {"a, b = Split<axis = 2>(x)  y = Concat<axis = 2>(z, a, b)", "y = Concat<axis = 2>(z, x)"},
         {"a, b = Split<axis = 2>(x)  y = Concat<axis = 2>(b, a)"},
         {"a = Concat<axis = 2>(x, z)  b = Slice(a, #[8], #[16], #[2])  y = Tanh(b)", "y = Tanh(z)"},
         {"a = Concat<axis = 2>(x, z)  y = Slice(a, #[9], #[11], #[2])", "y = Slice(z, #[1], #[3], #[2])"},
         {"a = Concat<axis = 2>(x, z)  b = Cos(a)  y = Slice(b, #[8], #[END], #[2])", "y = Cos(z)"},
         {"a = Concat<axis = 2>(x, z)  b = Cos(a)  y = Slice(b, #[1], #[9], #[2])"},
         {"a = Concat<axis = 2>(x, z)  y = Slice(a, #[7], #[11], #[2])"},
         {"a = Concat<axis = 1>(past, x)  s = Shape(past)  p = Gather(s, #[1])  b = Slice(a, p, #[END], #[1])"
          "  y = Tanh(b)",
          "y = Tanh(x)"}});
}

TEST_CASE("A Gather or a reduction takes in the Reshape after it") {
  Check(AbsorbedReshapeRules,
        {{"a = Gather<axis = 1>(x, k2)  y = Unsqueeze(a, #[1])", "y = Gather<axis = 1>(x, #[2])"},
         {"a = Gather<axis = 1>(x, k2)  y = Unsqueeze(a, #[0])"},
         {"a = Slice(fixed, #[1], #[2], #[1])  y = Squeeze(a, #[1])", "y = Gather<axis = 1>(fixed, k1)"},
         {"a = ReduceMax<axes = [1], keepdims = 0>(x)  y = Unsqueeze(a, #[1])", "y = ReduceMax<axes = [1]>(x)"},
         {"a = ReduceMax<axes = [1], keepdims = 0>(x)  y = Unsqueeze(a, #[2])"},
         {"a = ArgMax<axis = -1>(x)  y = Squeeze(a, #[2])", "y = ArgMax<axis = -1, keepdims = 0>(x)"}});
}

TEST_CASE("Gather and Scatter take their simplest form") {
  Check(GatherRules, {{"y = Gather<axis = 2>(x, #[-3,-2,-1])", "y = Slice(x, #[5], #[8], #[2])"},
                      {"y = Gather<axis = 2>(x, #[-1,0])"},
                      {"a = Transpose<perm = [2,0,1,3]>(heads)  y = Gather(a, k1)", "y = Gather<axis = 2>(heads, k1)"},
                      {"a = Transpose<perm = [2,1,0,3]>(heads)  y = Gather(a, k1)"},
                      {"a = Unsqueeze(ids, #[1])  y = GatherND(w, a)", "y = Gather(w, ids)"}});
  constexpr std::string_view kScatter = R"(
    s = Shape(x)  b = Gather(s, k0)  n = Gather(s, k1)  d = Gather(s, #[0,1])  t = Concat<axis = 0>(d, #[1])
    i = Range(k0, b, k1)  j = Range(k0, n, k1)  u = Unsqueeze(i, #[1,2])  v = Unsqueeze(j, #[1])
    p = Expand(u, t)  q = Expand(v, t)  grid = Concat<axis = -1>($0)  a = ScatterND(x, grid, z)  y = Tanh(a))";
  Check(GatherRules, {{absl::Substitute(kScatter, "p, q"), "y = Tanh(z)"}, {absl::Substitute(kScatter, "q, p")}});
}

}  // namespace
}  // namespace ortopt
