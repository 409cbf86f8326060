// Activations and norms.
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/matchers/catch_matchers_string.hpp"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

using Catch::Matchers::ContainsSubstring;

std::string Text(std::string_view body, int opset = 20, std::string_view type = "float[N,4,4]") {
  return absl::StrCat(R"(<ir_version: 9, opset_import: ["" : )", opset, R"(, "com.microsoft" : 1]> g ()", type,
                      " x) => (", type, R"( y) <float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float four = {4}, float root2 = {1.4142135}, float inverse_root2 = {0.70710677}, float linear = {0.7978846},
    float cubic = {0.044715}, float both = {0.035677408}, float eps = {0.001}, float minus_half = {-0.5},
    float[4] w = {1, 2, 3, 4}, float[4] b = {5, 6, 7, 8}, float[4] ones = {1, 1, 1, 1}, float[4,1] column = {1, 2, 3, 4},
    float[4] zeros = {0, 0, 0, 0}, int64[1] last = {-1}> {)",
                      body, "}");
}

constexpr std::string_view kErfGelu = "s = Div(x, root2) e = Erf(s) a = Add(e, one) m = Mul(a, x) y = Mul(m, half)";

TEST_CASE("GELU is fused in any order and grouping") {
  const auto [body, approximate] = GENERATE(table<std::string_view, std::string_view>({
      {kErfGelu, "none"},
      {"h = Mul(half, x) s = Mul(inverse_root2, x) e = Erf(s) a = Add(one, e) y = Mul(h, a)", "none"},
      {"s = Div(x, root2) e = Erf(s) h = Div(e, two) a = Add(half, h) y = Mul(x, a)", "none"},
      {"r = Sqrt(two) s = Div(x, r) e = Erf(s) h = Mul(x, half) m = Mul(h, e) y = Add(h, m)", "none"},
      {"p = Pow(x, three) c = Mul(p, cubic) s = Add(x, c) l = Mul(s, linear) t = Tanh(l) a = Add(t, one) "
       "h = Mul(x, half) y = Mul(h, a)",
       "tanh"},
      {"c = Mul(cubic, x) q = Mul(c, x) s = Add(q, one) l = Mul(x, linear) i = Mul(l, s) t = Tanh(i) a = Add(one, t) "
       "m = Mul(a, half) y = Mul(m, x)",
       "tanh"},
      {"q = Mul(x, x) c = Mul(q, both) s = Add(c, linear) i = Mul(x, s) t = Tanh(i) a = Add(t, one) m = Mul(x, a) "
       "y = Div(m, two)",
       "tanh"},
  }));
  CAPTURE(body);
  CHECK_THAT(RunPass("fuse", Text(body)).model,
             IsSameGraphAs(Text(absl::StrCat("y = Gelu<approximate = \"", approximate, "\">(x)"))));
}

TEST_CASE("GELU takes the form that the opset and the target have") {
  CHECK_THAT(RunPass("fuse", Text(kErfGelu, 17)).model, IsSameGraphAs(Text("y = com.microsoft.Gelu(x)", 17)));
  CHECK_THAT(RunPass("fuse", Text(kErfGelu, 17), "onnx").model, IsSameGraphAs(Text(kErfGelu, 17)));
  const std::string biased = absl::StrCat("z = Add(b, x) ", absl::StrReplaceAll(kErfGelu, {{"x", "z"}}));
  CHECK_THAT(RunPass("fuse", Text(biased, 17)).model, IsSameGraphAs(Text("y = com.microsoft.BiasGelu(x, b)", 17)));
}

TEST_CASE("GELU of a scalar is fused only where the kernel takes one") {
  const std::string scalar = Text(kErfGelu, 17, "float");
  CHECK(CountOps(*RunPass("fuse", scalar, "ort", "cpu").model, "Erf") == 0);
  const TestRun run = RunPass("fuse", scalar);
  CHECK(CountOps(*run.model, "Erf") == 1);
  CHECK_THAT(run.declined.at(0), ContainsSubstring("rank"));
}

TEST_CASE("What is nearly GELU stays") {
  const auto [from, to] = GENERATE(table<std::string_view, std::string_view>({
      {"float root2 = {1.4142135}", "float root2 = {1.4143}"},
      {"float one = {1}", "float one = {1.001}"},
      {"float root2 =", "float[1,1,1,1] root2 ="},
      {"Mul(a, x)", "Mul(a, w)"},
  }));
  CAPTURE(to);
  std::string text = absl::StrReplaceAll(Text(kErfGelu), {{from, to}});
  if (to.starts_with("float[")) text = absl::StrReplaceAll(text, {{"float[N,4,4] y", "float[1,N,4,4] y"}});
  CHECK_THAT(RunPass("fuse", text).model, IsSameGraphAs(text));
}

TEST_CASE("A sigmoid gate keeps its slope") {
  CHECK_THAT(RunPass("fuse", Text("s = Mul(two, x) g = Sigmoid(s) y = Mul(g, x)")).model,
             IsSameGraphAs(Text("y = com.microsoft.QuickGelu<alpha = 2.0>(x)")));
  const std::string shifted = Text("s = Add(two, x) g = Sigmoid(s) y = Mul(g, x)");
  CHECK_THAT(RunPass("fuse", shifted).model, IsSameGraphAs(shifted));
}

TEST_CASE("An operand that cancels still gives its shape to the result") {
  const auto text = [](std::string_view body) {
    return absl::StrCat(R"(<ir_version: 9, opset_import: ["" : 20, "com.microsoft" : 1]>
      f (float[1,4] x, float[N,4] z) => (float[N,4] y) <float zero = {0}> {)",
                        body, "}");
  };
  CHECK_THAT(RunPass("fuse", text("g = Sigmoid(x) a = Mul(x, z) b = Mul(a, g) y = Div(b, z)")).model,
             IsSameGraphAs(text("g = com.microsoft.QuickGelu<alpha = 1.0>(x) b = Mul(g, z) y = Div(b, z)")));
  const TestRun power =
      RunPass("fuse", text("g = Sigmoid(x) w = Mul(x, z) p = Pow(w, zero) a = Mul(x, p) y = Mul(a, g)"));
  CHECK(CountOps(*power.model, "Pow") == 1);
}

constexpr std::string_view kDeviation =
    "m = ReduceMean(x, last) d = Sub(x, m) q = Pow(d, two) v = ReduceMean(q, last) e = Add(v, eps) r = Sqrt(e) ";
constexpr std::string_view kLayerNorm = "y = LayerNormalization<epsilon = 0.001>(x, w, b)";

TEST_CASE("A layer norm is fused however it is spelled") {
  const std::string body = GENERATE(
      absl::StrCat(kDeviation, "n = Div(d, r) s = Mul(n, w) y = Add(s, b)"),
      absl::StrCat(kDeviation, "s = Mul(w, d) n = Div(s, r) y = Add(b, n)"),
      absl::StrCat(kDeviation,
                   "i = Reciprocal(r) g = Mul(i, w) p = Mul(x, g) o = Mul(m, g) c = Sub(b, o) y = Add(p, c)"),
      std::string("t = ReduceSum(x, last) m = Div(t, four) d = Sub(x, m) q = Mul(d, d) u = ReduceSum(q, last) "
                  "v = Div(u, four) e = Add(eps, v) i = Pow(e, minus_half) n = Mul(i, d) s = Mul(n, w) y = Add(s, b)"),
      std::string("m = ReduceMean(x, last) q = Mul(x, x) u = ReduceMean(q, last) p = Mul(m, m) v = Sub(u, p) "
                  "e = Add(v, eps) r = Sqrt(e) d = Sub(x, m) n = Div(d, r) s = Mul(n, w) y = Add(s, b)"));
  CAPTURE(body);
  CHECK_THAT(RunPass("fuse", Text(body)).model, IsSameGraphAs(Text(kLayerNorm)));
}

TEST_CASE("A scale along another axis stays outside the norm") {
  CHECK_THAT(RunPass("fuse", Text(absl::StrCat(kDeviation, "n = Div(d, r) y = Mul(n, column)"))).model,
             IsSameGraphAs(Text("n = LayerNormalization<epsilon = 0.001>(x, ones, zeros) y = Mul(n, column)")));
}

TEST_CASE("A norm over a middle axis is declined") {
  const std::string text = absl::StrReplaceAll(Text(absl::StrCat(kDeviation, "y = Div(d, r)")), {{"{-1}", "{1}"}});
  const TestRun run = RunPass("fuse", text);
  CHECK_THAT(run.model, IsSameGraphAs(text));
  CHECK_THAT(run.declined.at(0), ContainsSubstring("axes [1]"));
}

constexpr std::string_view kRms =
    "q = Pow(x, two) v = ReduceMean(q, last) e = Add(v, eps) r = Sqrt(e) i = Div(one, r) n = Mul(x, i) y = Mul(w, n)";

TEST_CASE("An RMS norm takes the standard operator where the opset has it") {
  CHECK_THAT(RunPass("fuse", Text(kRms)).model,
             IsSameGraphAs(Text("y = SimplifiedLayerNormalization<epsilon = 0.001>(x, w)")));
  CHECK_THAT(RunPass("fuse", Text(kRms, 23), "onnx").model,
             IsSameGraphAs(Text("y = RMSNormalization<epsilon = 0.001>(x, w)", 23)));
  const std::string fourth_power = Text(absl::StrReplaceAll(kRms, {{"two", "four"}}));
  CHECK_THAT(RunPass("fuse", fourth_power).model, IsSameGraphAs(fourth_power));
}

TEST_CASE("The casts around a norm go if its parameters are exact in the narrow type") {
  const std::string body = "z = Cast<to = 1>(x) n = LayerNormalization(z, w) y = Cast<to = 10>(n)";
  const std::string text = Text(body, 20, "float16[N,4,4]");
  CHECK(CountOps(*RunPass("fuse", text).model, "Cast") == 0);
  CHECK(CountOps(*RunPass("fuse", absl::StrReplaceAll(text, {{"w = {1,", "w = {1.0001,"}})).model, "Cast") == 2);
}

TEST_CASE("A group norm on images of any size becomes an instance norm") {
  const TestRun run = RunPass("fuse", Text(absl::StrCat(kDeviation, "y = Div(d, r)"), 20, "float[N,4,M]"));
  CHECK(CountOps(*run.model, "InstanceNormalization") == 1);
  CHECK(CountOps(*run.model, "ReduceMean") == 0);
}

TEST_CASE("A residual sum joins its norm on CUDA, where that is faster") {
  const std::string text =
      Text("a = Relu(x) c = Add(a, w) s = Add(x, c) n = LayerNormalization(s, w, b) y = Mul(n, s)");
  CHECK_THAT(RunPass("fuse", text, "ort", "cuda").model, IsSameGraphAs(Text(R"(a = Relu(x)
               n, "", "", s = com.microsoft.SkipLayerNormalization<epsilon = 0.00001>(a, x, w, b, w) y = Mul(n, s))")));
  CHECK_THAT(RunPass("fuse", text).model, IsSameGraphAs(text));
}

TEST_CASE("A product takes in its scale and transposes") {
  const std::string text =
      Text("t = Transpose<perm = [0, 2, 1]>(x) h = Mul(x, half) p = MatMul(h, t) y = Div(p, four)");
  CHECK_THAT(RunPass("fuse", text).model,
             IsSameGraphAs(Text("y = com.microsoft.FusedMatMul<alpha = 0.125, transB = 1>(x, x)")));
}

}  // namespace
}  // namespace ortopt
