#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/matchers/catch_matchers_string.hpp"
#include "passes/simplify/fold_constants.h"
#include "passes/simplify/rules.h"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

using Catch::Matchers::ContainsSubstring;

std::string Text(std::string_view graph) {
  return absl::StrCat(R"(<ir_version: 8, opset_import: ["" : 17]> g )", graph);
}

// "{1,1,...}"
std::string Ones(int count) { return absl::StrCat("{", absl::StrJoin(std::vector(count, 1), ","), "}"); }

TestRun Fold(std::string_view graph, FoldLimits limits = {}) {
  return RunRules(FoldConstantRules(limits), Text(graph));
}

TEST_CASE("A chain of constant nodes becomes one constant, with all 64 bits") {
  CHECK_THAT(
      Fold(R"((int64[2] x) => (int64[2] y) <int64[2] a = {9007199254740993, -7}, int64 two = {2}> {
               b = Mul(a, two)  c = Div(b, two)  d = Mod(a, two)  e = Add(c, d)  y = Add(x, e) })")
          .model,
      IsSameGraphAs(Text("(int64[2] x) => (int64[2] y) <int64[2] e = {9007199254740994, -6}> { y = Add(x, e) }")));
}

TEST_CASE("What is random, can be overridden, or is undefined at run time is not folded") {
  for (const std::string_view graph : {
           "() => (float[2] y) <float[2] a = {1, 2}> { y = RandomUniformLike(a) }",
           "(float[2] a) => (float[2] y) <float[2] a = {1, 2}> { y = Neg(a) }",
           "() => (int64[2] y) <int64[2] a = {1, 2}, int64[2] b = {1, 0}> { y = Div(a, b) }",
           "() => (int32 y) <int32 a = {-2147483648}, int32 b = {-1}> { y = Mod(a, b) }",
           "() => (float y) <float[2] a = {1, 2}, int64 i = {2}> { y = Gather(a, i) }",
           "() => (int32 y) <float a = {3e10}> { y = Cast<to = 6>(a) }",
           "() => (int64 y) <int64 a = {3}, int64 b = {39}> { y = Pow(a, b) }",
           "() => (int64[1] y) <int64[2] a = {9007199254740993, 2}> { y = ReduceSum(a) }",
           "() => (float[2] y) <float[2] a = {1, 2}, int64[2] i = {0, 0}> { y = ScatterElements(a, i, a) }",
           "() => (float[2] y) <int8[2] q = {1, 2}, float s = {0.5}> { y = DequantizeLinear(q, s) }",
       }) {
    CHECK_THAT(Fold(graph).model, IsSameGraphAs(Text(graph)));
  }
}

TEST_CASE("Growth is limited for each node and in total") {
  const std::string_view graph = R"(() => (float[100] a, float[100] b, float[200] c)
    <int64[1] small = {100}, int64[1] large = {200}, float one = {1}, float two = {2}> {
    c = Expand(one, large)  a = Expand(one, small)  b = Expand(two, small) })";
  CHECK(CountOps(*Fold(graph).model, "Expand") == 0);
  CHECK(CountOps(*Fold(graph, {500, 1000}).model, "Expand") == 1);
  const TestRun run = Fold(graph, {500, 500});
  CHECK(CountOps(*run.model, "Expand") == 2);
  CHECK_THAT(run.declined.at(0), ContainsSubstring("the limit is 500 for one node"));
}

TEST_CASE("A small result is folded through a large one") {
  CHECK_THAT(
      Fold(R"(() => (float[2,2] y) <int64[2] size = {1000000, 1000000}, int64[2] from = {5, 5}, int64[2] to = {7, 7}> {
               ones = ConstantOfShape<value = float[1] {1}>(size)  mask = Trilu(ones)  y = Slice(mask, from, to) })")
          .model,
      IsSameGraphAs(Text("() => (float[2,2] y) <float[2,2] y = {1, 1, 0, 1}> {}")));
}

TEST_CASE("A weight may be moved or shared out, but not stored twice or dequantized") {
  const auto nodes_left = [](std::string_view type, std::string_view outputs, std::string_view body) {
    const std::string graph = absl::Substitute(
        "(float[20,20] x) => ($1) <$0[20,20] w = $2, int64[1] i0 = {0}, int64[1] i1 = {10}, int64[1] i2 = {20}> { $3 }",
        type, outputs, Ones(400), body);
    return Fold(graph, {type == "int8" ? 10000 : 200, 10000}).model->graph().num_nodes();
  };
  CHECK(nodes_left("float", "float[20,20] y", "y = Transpose(w)") == 0);
  CHECK(nodes_left("float", "float[20,20] y, float[20,20] z", "y = Transpose(w)  z = Add(x, w)") == 2);
  CHECK(nodes_left("float", "float[10,20] y, float[10,20] z", "y = Slice(w, i0, i1)  z = Slice(w, i1, i2)") == 0);
  CHECK(nodes_left("float", "double[20,20] y", "y = Cast<to = 11>(w)") == 1);
  CHECK(nodes_left("int8", "float[20,20] y", "y = Cast<to = 1>(w)") == 1);
}

struct Rewrite {
  std::string_view before;
  std::string_view after;  // Empty if nothing may change.
};

void CheckAffine(std::string_view head, std::initializer_list<Rewrite> rewrites) {
  std::vector<Rule> rules = FoldAffineRules();
  for (const Rule& rule : GemmRules()) rules.push_back(rule);
  for (const auto& [before, after] : rewrites) {
    CAPTURE(before);
    CHECK_THAT(RunRules(rules, Text(absl::StrCat(head, before))).model,
               IsSameGraphAs(Text(absl::StrCat(head, after.empty() ? before : after))));
  }
}

TEST_CASE("Scales and shifts by channel fold into a convolution") {
  CheckAffine(
      "(float[n,2,2] x) => (float[n,2,?] y) <float[2,2,1] w = {1, 2, 3, 4}, float[2,1] c = {2, 10}, float[2] v = {4, "
      "1}",
      {{"> { a = Conv(x, w, v)  b = Mul(c, a)  y = Sub(b, c) }",
        ", float[2,2,1] w2 = {2, 4, 30, 40}, float[2] b = {6, 0}> { y = Conv(x, w2, b) }"},
       {"> { a = ConvTranspose(x, w)  y = Mul(a, c) }",
        ", float[2,2,1] w2 = {2, 20, 6, 40}> { y = ConvTranspose(x, w2) }"},
       {"> { a = Conv(x, w)  y = BatchNormalization<epsilon = 0.0>(a, v, v, v, v) }",
        ", float[2,2,1] w2 = {2, 4, 3, 4}, float[2] b = {-4, 0}> { y = Conv(x, w2, b) }"},
       {"> { a = Mul(x, c)  b = Add(a, c)  y = Conv(b, w) }",
        ", float[2,2,1] w2 = {2, 20, 6, 40}, float[2] b = {22, 46}> { y = Conv(x, w2, b) }"},
       {", float[2] zeros = {0, 0}> { y = Conv(x, w, zeros) }", "> { y = Conv(x, w) }"},
       {"> { a = Conv(x, w)  y = Add(a, v) }"},
       {"> { a = Conv(x, w)  y = Div(c, a) }"},
       {"> { a = Conv(x, w)  b = Mul(a, c)  y = Add(a, b) }"},
       {"> { a = Add(x, c)  y = Conv<pads = [1, 1]>(a, w) }"},
       {", float zero = {0}> { a = Conv(x, w)  y = Div(a, zero) }"},
       {", float mean = {1e6}> { a = Sub(x, mean)  y = Conv(a, w) }"},
       {"> { a = Conv(x, w)  y, m, s = BatchNormalization<training_mode = 1>(a, v, v, v, v) }"}});
  CheckAffine("(float[n,1,2] x) => (float[n,2,2] y) <float[2,2,1] w = {1, 2, 3, 4}, float[2,1] c = {2, 10}",
              {{"> { a = Mul(x, c)  y = Conv(a, w) }"}});
}

TEST_CASE("A scale folds into MatMul, unless it belongs to a formula or overflows") {
  CheckAffine(
      "(float[b,s,2] x) => (float[b,s,2] y) <float[2,2] w = {1, 2, 3, 4}, float[2] v = {4, 1}, float half = {0.5}",
      {{"> { a = MatMul(x, w)  c = Add(v, a)  y = Mul(c, half) }",
        ", float[2,2] w2 = {0.5, 1, 1.5, 2}, float[2] v2 = {2, 0.5}> { a = MatMul(x, w2)  y = Add(a, v2) }"},
       {"> { a = Mul(x, v)  y = MatMul(a, w) }", ", float[2,2] w2 = {4, 8, 3, 4}> { y = MatMul(x, w2) }"},
       {"> { a = MatMul(x, w)  y = Add(a, v) }"},
       {"> { e = Erf(x)  g = Mul(x, e)  a = Mul(g, half)  y = MatMul(a, w) }"}});
  // 1000 in float16.
  CheckAffine("(float16[b,s,1] x) => (float16[b,s,1] y) <float16[1,1] w = {25552}",
              {{"> { a = MatMul(x, w)  y = Mul(a, w) }"}});
  const TestRun run = RunRules(FoldAffineRules(), Text(absl::Substitute(R"((float[b,s,80] x) => (float[b,s,80] y)
    <float[80,80] w = $0, float half = {0.5}> { a = MatMul(x, w)  c = MatMul(a, w)  y = Mul(c, half) })",
                                                                        Ones(6400))));
  CHECK(run.declined == std::vector<std::string>{"'w' has other readers, so it would be stored twice"});
}

TEST_CASE("A matrix product takes in its bias, transposes and scale") {
  CheckAffine("(float[2,2] x, float[2,2] z) => (float[2,2] y) <float[2,2] w = {1, 2, 3, 4}, float[2] v = {4, 1}",
              {{"> { a = MatMul(x, z)  y = Add(v, a) }", "> { y = Gemm(x, z, v) }"},
               {"> { t = Transpose(z)  y = MatMul(x, t) }", "> { y = Gemm<transB = 1>(x, z) }"},
               {"> { t = Transpose(x)  y = Gemm<transA = 1>(t, z) }", "> { y = Gemm(x, z) }"},
               {", float k = {3}> { a = Gemm<beta = 2.0>(x, w, v)  y = Mul(a, k) }",
                ", float[2] c = {24, 6}> { y = Gemm<alpha = 3.0>(x, w, c) }"},
               {"> { a = Gemm<transB = 1>(x, w)  y = Mul(a, v) }",
                ", float[2,2] w2 = {4, 8, 3, 4}> { y = Gemm<transB = 1>(x, w2) }"},
               {"> { t = Transpose<perm = [0, 1]>(x)  y = Gemm(t, z) }"}});
  CheckAffine("(float[1,2] x, float[2,2] z) => (float[2,2] y) ", {{"{ a = MatMul(x, z)  y = Add(a, z) }"}});
  CheckAffine("(int64[2,2] x) => (int64[2,2] y) ", {{"{ a = MatMul(x, x)  y = Add(a, x) }"}});
}

}  // namespace
}  // namespace ortopt
