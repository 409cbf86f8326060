#include "graph/infer.h"

#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/matchers/catch_matchers_string.hpp"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

using Catch::Matchers::ContainsSubstring;

// The constants i0, i1, ... are scalars, and l0, l1, ... lists of one element; `m` stands for a minus sign.
std::unique_ptr<Model> Build(std::string_view inputs, std::string_view body, int opset = 18) {
  return ParseModel(absl::StrCat(
      R"(<ir_version: 10, opset_import: ["" : )", opset, R"(, "com.microsoft" : 1, "my" : 1]>
    g ()",
      inputs, R"() => (int64 unused) <int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64 i3 = {3}, int64 im1 = {-1},
      int64 im2 = {-2}, int64[1] l0 = {0}, int64[1] l1 = {1}, int64[1] l2 = {2}, int64[1] l4 = {4}, int64[1] lm1 = {-1},
      int64[1] last = {9223372036854775807}, int64[1] first = {-9223372036854775807}, bool yes = {1}> {
    )",
      body, "\n unused = Size(y) }"));
}

Value& Find(Model& model, std::string_view name) {
  Value* found = nullptr;
  ForEachNode(model.graph(), [&](Node& node) {
    for (Value* output : node.outputs()) found = output && output->name == name ? output : found;
  });
  REQUIRE(found);
  return *found;
}

// A size that depends on a symbol without a name is "?".
std::string Show(std::span<const Dim> dims) {
  return absl::StrJoin(dims, ",", [](std::string* out, Dim dim) {
    const bool named = std::ranges::all_of(SymbolsOf(dim), [](Dim symbol) { return !symbol.atom()->name.empty(); });
    *out += named ? absl::StrReplaceAll(dim.ToString(), {{" ", ""}}) : "?";
  });
}

std::string Show(const Value& value) {
  const Facts& facts = value.facts();
  return absl::StrCat(Name(facts.dtype), facts.shape ? absl::StrCat("[", Show(*facts.shape), "]") : "",
                      facts.contents ? absl::StrCat("{", Show(*facts.contents), "}") : "");
}

struct Case {
  std::string_view inputs;
  std::string_view body;
  std::string_view expected;
  int opset = 18;
};

void CheckFactsOfY(const std::vector<Case>& cases) {
  for (const Case& test : cases) {
    INFO(test.body);
    const auto model = Build(test.inputs, test.body, test.opset);
    CHECK(Show(Find(*model, "y")) == test.expected);
    CHECK(ListDefects(*model).empty());
  }
}

TEST_CASE("Sizes flow through integer tensors") {
  constexpr std::string_view kX = "float[A,B,6] x";
  CheckFactsOfY({
      {kX, "y = Shape<start = -2>(x)", "int64[2]{B,6}"},
      {kX, "y = Size(x)", "int64[]{6*A*B}"},
      {kX, "s = Shape(x) y = ReduceProd<keepdims = 0>(s)", "int64[]{6*A*B}"},
      {kX, "s = Shape(x) y = Slice(s, lm1, first, l0, lm1)", "int64[3]{6,B,A}"},
      {kX, "s = Shape(x) a = Gather(s, im2) b = Unsqueeze(a, l0) y = Concat<axis = 0>(b, l4)", "int64[2]{B,4}"},
      {kX, "s = Shape(x) y = Cast<to = 6>(s)", "int32[3]{A,B,6}"},
      {kX, "s = Shape(x) y = Cast<to = 3>(s)", "int8[3]{?,?,6}"},
      {kX, "s = Shape(x) y = Equal(s, im1)", "bool[3]{0,0,0}"},
      {kX, "s = Shape(x) y = Less(s, i1)", "bool[3]{?,?,0}"},
      {kX, "y = Div(im1, i2)", "int64[]{0}"},
      {kX, "y = Mod(im1, i3)", "int64[]{2}"},
      {kX, "y = Mod<fmod = 1>(im1, i3)", "int64[]{-1}"},
      {kX, "y = Div(i1, i0)", "int64[]"},
      {kX, "y = Add(last, l1)", "int64[1]"},
      {kX, "s = Shape<end = 1>(x) d = Sub(s, i3) y = Div(d, i2)", "int64[1]"},
      {kX, "s = Shape(x) a = Gather(s, i0) b = Gather(s, i1) e = Add(a, b) y = Range(a, e, i1)", "int64[B]"},
      {kX, R"(s = Shape<end = 2>(x) t = Concat<axis = 0>(s, lm1) n = Shape(t)
              ones = ConstantOfShape<value = int64[1] {1}>(n) minus = Mul(ones, im1) e = Equal(t, minus)
              target = Where(e, ones, t) r = ReduceSum(x, l1) y = Expand(r, target))",
       "float[A,B,6]"},
      {kX, R"(s = Shape<end = 1>(x) given = Concat<axis = 0>(l1, s) zeros = ConstantOfShape<value = int64[1] {0}>(l4)
              all = Concat<axis = 0>(given, zeros) by_two = Concat<axis = 0>(lm1, l2) pairs = Reshape(all, by_two)
              back = Slice(pairs, lm1, first, l0, lm1) t = Transpose(back) pads = Reshape(t, lm1) y = Pad(x, pads))",
       "float[A,B,A+7]"},
  });
}

TEST_CASE("Integers that a runtime wraps or rounds have no known contents") {
  CheckFactsOfY({
      {"int64[1] x", "c = Concat<axis = 0>(x, l1) k = Constant<value_int = 4294967297>() m = Mul(c, k) y = Mod(m, k)",
       "int64[2]{?,0}"},
      {"float[A] x", "s = Shape(x) c = Cast<to = 6>(s) k = Constant<value = int32 {1103515245}>() y = Mul(c, k)",
       "int32[1]"},
      {"float[A] x", "k = Constant<value_ints = [9007199254740993, 2]>() y = ReduceSum(k)", "int64[1]"},
      {"float[A] x", "k = Constant<value_ints = [3002399751580331, 3]>() y = ReduceProd(k)", "int64[1]"},
      {"float[A] x", "k = Concat<axis = 0>(last, l2) y = ReduceMin(k)", "int64[1]{2}"},
      {"float[A] x", "y = Mod<fmod = 1>(last, l2)", "int64[1]"},
      {"float[A] x", "y = Mod(last, l2)", "int64[1]{1}"},
  });
}

TEST_CASE("A Resize with an empty list of axes resizes them all") {
  CheckFactsOfY({
      {"float[A,2] x", R"(k = Constant<value_floats = [1.0, 2.0]>() y = Resize<axes: ints = []>(x, "", k))",
       "float[A,4]"},
      {"float[A] x", R"(y = Resize<axes: ints = []>(x, "", "", l4))", "float[4]"},
  });
}

TEST_CASE("A slice's size is stated only where the signs of its bounds are known") {
  CheckFactsOfY({
      {"float[A] x", "y = Slice(x, l0, last)", "float[A]"},
      {"float[A] x", "y = Slice(x, l0, l4)", "float[min(A,4)]"},
      {"float[A] x", "y = Slice(x, lm1, first, l0, lm1)", "float[A]"},
      {"float[7] x", "y = Slice(x, l1, lm1, l0, l2)", "float[3]"},
      {"float[A,2] x, int64[1] e", "y = Slice(x, l0, e)", "float[?,2]"},
      {"float[A] x, float[B] z", "c = Concat<axis = 0>(x, z) a = Shape(x) y = Slice(c, a, last)", "float[B]"},
      // With B = 0 the start is 0, and the slice is everything.
      {"float[A] x, float[B] z", "c = Concat<axis = 0>(x, z) b = Shape(z) n = Neg(b) y = Slice(c, n, last)",
       "float[?]"},
  });
}

TEST_CASE("A Reshape's target is its shape only where a 0 cannot copy another size") {
  constexpr std::string_view kBack = R"(s = Shape(x) f = Flatten<axis = 2>(x) y = Reshape(f, s))";
  const std::string guarded = absl::StrCat(kBack, " t = Concat<axis = 0>(l0, lm1) r = Reshape(x, t) n = Neg(r)");
  CheckFactsOfY({
      {"float[A,B,8] x", "t = Concat<axis = 0>(l0, l0, lm1, l2) y = Reshape(x, t)", "float[A,B,4,2]"},
      {"float[A,B,8] x", "t = Concat<axis = 0>(lm1, l4) y = Reshape(x, t)", "float[2*A*B,4]"},
      {"float[A,B] x", "z = Transpose(x) s = Shape(z) y = Reshape(x, s)", "float[B,A]"},
      {"float[A,B,8] x", kBack, "float[A,?,8]"},  // With A = B = 0 it is [0, 8, 8].
      {"float[A,B,8] x", guarded, "float[A,B,8]"},
      {"float[A,B,8] x", "s = Shape(x) f = Flatten<axis = 2>(x) y = Reshape<allowzero = 1>(f, s)", "float[A,B,8]"},
      {"float[A,B] x, int64[3] s", "y = Reshape(x, s)", "float[?,?,?]"},
  });
}

TEST_CASE("A size that the caller rules out as 0 stays so until the next inference") {
  const auto model = Build("float[A,B,8] x", "s = Shape(x) f = Flatten<axis = 2>(x) y = Reshape(f, s)");
  InferModel(*model, {{model->dims.Named("A")}});
  CHECK(Show(Find(*model, "y")) == "float[A,B,8]");
  InferModel(*model);
  CHECK(Show(Find(*model, "y")) == "float[A,?,8]");
}

TEST_CASE("Sizes are equal where an operator forces it, which a broadcast does not") {
  CheckFactsOfY({
      {"float[A,K] x, float[8,3] w", "y = Identity(x) p = MatMul(x, w) q = Neg(p)", "float[A,8]"},
      {"float[A,2] x, float[B,3] z", "y = Identity(z) p = Concat<axis = 1>(x, z) q = Neg(p)", "float[A,3]"},
      {"float[A] x, float[B] z", "y = Identity(z) p = Add(x, z) q = Neg(p)", "float[B]"},
      {"float[A] x, float[512] table", "s = Shape(x) y = Slice(table, l0, s) p = Add(x, y) q = Neg(p)", "float[A]"},
      {"float[A] x, float[512] table", "s = Shape(x) y = Slice(table, l0, s)", "float[min(A,512)]"},
      {"float[0] x, float[A,3] z", "e = Unsqueeze(x, l1) y = Concat<axis = 0>(e, z)", "float[A,3]"},
  });
}

TEST_CASE("What a branch forces holds only in it") {
  const auto model = Build("float[A,K] x, float[8,3] w, bool c", R"(
    y = If(c) <then_branch = t () => (float[] a) { inner = Neg(x) p = MatMul(inner, w) a = Neg(p) },
               else_branch = e () => (float[] b) { b = Neg(x) }>
    outer = Neg(x))");
  CHECK(Show(Find(*model, "inner")) == "float[A,8]");
  CHECK(Show(Find(*model, "b")) == "float[A,K]");
  CHECK(Show(Find(*model, "outer")) == "float[A,K]");
  CHECK(Show(Find(*model, "y")) == "float[A,?]");
}

TEST_CASE("Control flow gives the shapes that every path has") {
  CheckFactsOfY({
      {"float[A] x", R"(y = If(yes) <then_branch = t () => (float[] a) { a = Neg(x) },
                                     else_branch = e () => (float[] b) { b = Unsqueeze(x, l0) }>)",
       "float[A]"},
      {"float[A,2] x, int64 n", R"(y = Loop(n, yes, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
         d = Identity(c) w = Concat<axis = 0>(v, x) }>)",
       "float[?,2]"},
      {"float[A,2] x, int64 n", R"(y = Loop(n, yes, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
         d = Identity(c) w = Unsqueeze(v, l0) }>)",
       "float"},
      {"float[A,2] x",
       R"(z, y = Loop(i3, yes, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w, float[] s) {
         d = Identity(c) w = Neg(v) s = Abs(v) }>)",
       "float[3,A,2]"},
      {"float[A,2] x", R"(y = Loop(i3, yes) <body = b (int64 i, bool c) => (bool d, float[] s) {
         d = Less(i, i1) s = Abs(x) }>)",
       "float[?,?,?]"},
      {"float[2] h, float[A,2] x", R"(z, y = Scan(h, x) <num_scan_inputs = 1, scan_output_axes = [1],
         body = b (float[2] v, float[2] e) => (float[2] w, float[2] s) { w = Add(v, e) s = Neg(w) }>)",
       "float[2,A]"},
      {"float[2,3] x", "s = SplitToSequence<keepdims = 0>(x, i1) y = SequenceAt(s, i0)", "float"},
      {"float[2,3] x", R"(s = SplitToSequence<keepdims = 0>(x, "") y = SequenceAt(s, i0))", "float[3]"},
      {"float[2,3] x", "s = SequenceConstruct(x, x) y = SequenceAt(s, i0)", "float[2,3]"},
  });
}

TEST_CASE("A Loop's condition has a rank only if every iteration gives it the same") {
  CheckFactsOfY({
      {"bool[1] go", R"(y = Loop(i3, go) <body = b (int64 i, bool[1] c) => (bool[] d, bool[1] s) {
         d = Identity(c) s = Not(c) }>)",
       "bool[?,1]"},
      {"bool[1] go", R"(y = Loop(i3, go) <body = b (int64 i, bool[] c) => (bool[] d, bool[] s) {
         d = Identity(c) s = Not(c) }>)",
       "bool"},
      {"bool[1] go, float x", R"(y = Loop(i3, yes, x) <body = b (int64 i, bool c, float[] v) => (bool[] d, float[] w) {
         d = And(c, go) w = Where(c, v, v) }>)",
       "float"},
  });
}

TEST_CASE("Deeply nested loops do not take exponential time") {
  std::string body = "w0 = Concat<axis = 0>(v0, x)";
  for (int level = 0; level < 24; ++level) {
    body = absl::Substitute(
        "w$1 = Loop(i3, yes, v$1) <body = b$0 (int64 n$0, bool c$0, float[] v$0) => (bool d$0, float[] w$0) { d$0 = "
        "Not(c$0) $2 }>",
        level, level + 1, body);
  }
  const auto model = Build("float[A] x", absl::StrCat("v24 = Neg(x) ", body, " y = Neg(w24)"));
  CHECK(Find(*model, "y").dtype() == DType::kFloat);
  CHECK(Audit(*model).ok());
}

TEST_CASE("Fused and quantized operators have shapes") {
  CheckFactsOfY({
      {"float[B,S,32] a, uint8[8,1,16] w, float[8] s",
       "y = com.microsoft.MatMulNBits<K = 32, N = 8, block_size = 32, bits = 4>(a, w, s)", "float[B,S,8]"},
      {"float[B,16] a, uint8[256] w, float[32] s",
       "y = com.microsoft.MatMulBnb4<K = 32, N = 16, block_size = 16, quant_type = 1, transB = 0>(a, w, s)",
       "float[B,32]"},
      {"float[B,S,8] q, float[B,2,P,4] p",
       R"(o, y, v = com.microsoft.MultiHeadAttention<num_heads = 2>(q, q, q, "", "", "", p, p))", "float[B,2,S+P,4]"},
      {"float[B,4,S,8] q, float[B,2,T,8] k, float[B,2,T,6] v", "y = Attention(q, k, v)", "float[B,4,S,6]", 23},
      {"float[B,S,8] x, float[8] g", R"(o, m, d, y = com.microsoft.SkipLayerNormalization(x, x, g))", "float[B,S,8]"},
      {"float[M,B,4] a, float[B,N,4] b", "y = com.microsoft.FusedMatMul<transBatchA = 1, transB = 1>(a, b)",
       "float[B,M,N]"},
      {"uint8[9,16] w, int64[B] i, float16[9,1] s", "y = com.microsoft.GatherBlockQuantized<block_size = 32>(w, i, s)",
       "float16[B,32]"},
      {"float[B,3,H,8] x, float[5,3,3,3] w", "y = Conv<pads = [1,0,1,0], strides = [1,2]>(x, w)", "float[B,5,H,3]"},
      {"float[B,I,4] a, float[B,J,4] b", R"(y = Einsum<equation = "...ik,...jk">(a, b))", "float[B,I,J]"},
  });
}

TEST_CASE("A pool's size covers an input that is smaller than its window") {
  const auto model = Build("float[1,1,H] x", "y = MaxPool<kernel_shape = [3], strides = [2]>(x)");
  for (const auto& [input, output] : {std::pair{1, 0}, {2, 1}, {3, 1}, {4, 1}, {5, 2}}) {
    const auto height = [&](Dim atom) {
      return atom == model->dims.Named("H") ? std::optional<Dim>(input) : std::nullopt;
    };
    CHECK(Substitute(Find(*model, "y").shape()->back(), height) == output);
  }
}

TEST_CASE("A huge list of sizes gives no shape, and takes no time") {
  CheckFactsOfY({
      {"int64[1099511627776] s", "y = ConstantOfShape(s)", "float"},
      {"float[1,2,3] theta, int64[1099511627776] s", "y = AffineGrid(theta, s)", "float", 20},
  });
}

TEST_CASE("A defect is described, and inference carries on past it") {
  const std::vector<Case> cases = {
      {"float[2,3] x", "y = MatMul(x, x)", "the inner sizes of the product differ: 3 and 2"},
      {"float[2] x, float[3] z", "y = Add(x, z)", "sizes that must broadcast differ: 2 and 3"},
      {"float[2,3] x", "y = Reshape(x, l4)", "[2, 3] cannot be reshaped to [4]"},
      {"float[2] x", "y = Gather(x, i2)", "index 2 is out of range for size 2"},
      {"float[2] x", "y = Concat(x, x)", "attribute axis is missing"},
      {"float[2] x", "y = Add(x)", "input B is missing"},
      {"float[2] x", R"(y = Concat<axis = 0>(x, ""))", "input inputs is missing"},
      {"float[2] x", "y = Concat<axis = 0>()", "input inputs is missing"},
      {"float[2] x", R"("", y = TopK(x, l1))", "output Values is missing"},
      {"int64[2] x", "y = Sqrt(x)", "input X cannot be int64"},
      {"float[2] x", R"(y = Neg(x, x, ""))", "it cannot have 2 inputs"},
      {"float[2] x", "y = SplitToSequence(x, i0)", "the size of its parts is 0"},
  };
  for (const Case& test : cases) {
    const auto model = Build(test.inputs, test.body);
    CHECK_THAT(absl::StrJoin(ListDefects(*model), "\n"), ContainsSubstring(std::string(test.expected)));
    CHECK(Audit(*model).ok());
  }
}

TEST_CASE("A node with a mistyped or repeated attribute is not known") {
  const auto is_known = [](std::string_view body) { return Find(*Build("float[2] x", body), "y").producer()->known(); };
  CHECK(is_known("y = Softmax<axis = 0>(x)"));
  CHECK_FALSE(is_known(R"(y = Softmax<axis = "0">(x))"));
  CHECK_FALSE(is_known("y = Concat<axis = 0.0>(x, x)"));
  CHECK_FALSE(is_known("y = Transpose<perm = 0>(x)"));
  CHECK_FALSE(is_known("y = Softmax<axis = 0, axis = -1>(x)"));
  CHECK_FALSE(is_known("y = com.microsoft.QuickGelu<alpha = 1>(x)"));
}

TEST_CASE("A node with an operand that a newer definition may have added is not known, and has no defect") {
  for (const std::string_view body : {"y = Neg(x, x)", "y, z = Neg(x)", R"(y = com.microsoft.Gelu(x, x, ""))"}) {
    const auto model = Build("float[2] x", body, 99);
    CHECK_FALSE(Find(*model, "y").producer()->known());
    CHECK(ListDefects(*model).empty());
  }
  CHECK(Find(*Build("float[2] x", R"(y = Neg(x, ""))", 99), "y").producer()->known());
}

TEST_CASE("A mistyped node keeps its shape, and its defect goes with the repair") {
  const auto model = Build("float[B,32] a, uint8[8,1,16] w, float16[8] half, float[8] full",
                           "y = com.microsoft.MatMulNBits<K = 32, N = 8, block_size = 32, bits = 4>(a, w, half)");
  Node& node = *Find(*model, "y").producer();
  CHECK(Show(*node.output()) == "float[B,8]");
  CHECK_THAT(ListDefects(*model).at(0),
             ContainsSubstring("T1 is bound to float by input A and to float16 by input scales"));

  node.SetInput(2, model->graph().inputs()[3]);
  CHECK(Validate(*model).ok());
  CHECK_FALSE(node.defective);
  node.SetInput(2, model->graph().inputs()[2]);
  CHECK_THAT(std::string(Validate(*model).message()), ContainsSubstring("MatMulNBits node with output 'y'"));
}

TEST_CASE("Validation blames a pass for changing an output or breaking the order") {
  const auto model = ParseModel(R"(<ir_version: 8, opset_import: ["" : 17]>
    g (float[2] x, float[3] longer, double[2] wider) => (float[2] y) { a = Neg(x) y = Abs(a) })");
  Node& first = *Find(*model, "a").producer();
  first.SetInput(0, model->graph().inputs()[1]);
  CHECK(Validate(*model).message() == "output 'y' had shape [2], and now has [3]");
  first.SetInput(0, model->graph().inputs()[2]);
  CHECK_THAT(std::string(Validate(*model).message()), ContainsSubstring("'y' is declared as float, but is double"));
  first.SetInput(0, &Find(*model, "y"));
  CHECK_THAT(std::string(Audit(*model).message()), ContainsSubstring("reads 'y', which is not defined there"));
}

TEST_CASE("A clash that sharper facts reveal in a branch is not blamed on a pass") {
  const auto model = Build("float[A] x, float[2] two, float[3] three, bool c", R"(v = Neg(x)
    y = If(c) <then_branch = t () => (float[] a) { a = Add(v, three) }, else_branch = e () => (float[] b) { b = Neg(v) }>)");
  Find(*model, "v").producer()->SetInput(0, model->graph().inputs()[1]);
  CHECK(Validate(*model).ok());
  CHECK(ListDefects(*model).size() == 1);
}

TEST_CASE("Incremental validation gives the facts of a full one") {
  const auto model = Build("float[A,2] x, float[B,2] other, bool c, int64 n", R"(
    v = Neg(x) s = Shape(v) k = Constant<value_ints = [1, 2]>() t = Mul(s, k) z = ConstantOfShape(t) w = NonZero(z)
    y = Loop(n, c, v) <body = b (int64 i, bool go, float[] u) => (bool d, float[] next) {
      d = Identity(go)
      next = If(c) <then_branch = t () => (float[] p) { p = Neg(x) }, else_branch = e () => (float[] q) { q = Abs(u) }> }>)");
  for (const int input : {1, 0}) {
    const std::vector<Facts> before = AllFacts(*model);
    Find(*model, "v").producer()->SetInput(0, model->graph().inputs()[input]);
    REQUIRE(Validate(*model).ok());
    const std::vector<Facts> incremental = AllFacts(*model);
    REQUIRE(Audit(*model).ok());
    CHECK(incremental != before);
    CHECK(incremental == AllFacts(*model));
  }
  CHECK(Show(Find(*model, "y")) == "float[A,2]");
}

TEST_CASE("A call has its function's shapes, and an unknown operator its declared type alone") {
  const auto model = ParseModel(R"(<ir_version: 8, opset_import: ["" : 17, "my" : 1]>
    g (float[A] x) => (float[] y, int32[5] u) { a = my.Twice(x) y = my.Twice(a) u = my.Unknown(x) r = my.Endless(x) }
    <domain: "my", opset_import: ["" : 17]> Twice (v) => (w) { w = Concat<axis = 0>(v, v) }
    <domain: "my", opset_import: ["my" : 1]> Endless (v) => (w) { w = my.Endless(v) })");
  CHECK(Show(Find(*model, "y")) == "float[4*A]");
  CHECK(Show(Find(*model, "u")) == "int32");
  CHECK_FALSE(Find(*model, "r").shape());
}

TEST_CASE("Declared names are equal only for equal sizes") {
  const auto model = ParseModel(R"(<ir_version: 8, opset_import: ["" : 17]>
    g (float[A] a, float[B] b, float["A + B"] c, float["?"] d, float["?"] e) => (float[1] stale, float[own] kept) {
      sum = Concat<axis = 0>(a, b) twin = Concat<axis = 0>(b, a) twice = Concat<axis = 0>(a, a)
      nd = Neg(d) ne = Neg(e) stale = Neg(a) kept = Neg(sum) })");
  DeclareInferredTypes(*model);
  const auto name = [&](std::string_view value) { return Find(*model, value).declared->shape->at(0).name; };
  CHECK(name("sum") == name("twin"));
  CHECK(name("sum") != "A + B");
  CHECK(name("twice") == "2*A");
  CHECK(name("nd") != name("ne"));
  CHECK(model->graph().output_ports[0].declared.shape->at(0).name == "A");
  CHECK(model->graph().output_ports[1].declared.shape->at(0).name == "own");
}

}  // namespace
}  // namespace ortopt
