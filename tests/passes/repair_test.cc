#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/matchers/catch_matchers_string.hpp"
#include "graph/infer.h"
#include "passes/repair/diagnose.h"
#include "passes/repair/downgrade_ir.h"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

using Catch::Matchers::ContainsSubstring;

std::string At(int opset, std::string_view graph, int ir_version = 8) {
  return absl::Substitute(R"(<ir_version: $0, opset_import: ["": $1, "com.microsoft": 1, "local": 1]> g $2)",
                          ir_version, opset, graph);
}

std::string ErrorOf(const TestRun& run) { return std::string(run.status.message()); }

std::string ToOpset(int opset) { return absl::StrCat(R"({"pass": "convert-opset", "opset": )", opset, "}"); }

// 15360 and 16384 are 1 and 2 in float16.
constexpr std::string_view kPacked = "uint8[1,1,8] w = {0, 0, 0, 0, 0, 0, 0, 0}";
constexpr std::string_view kNBits = "com.microsoft.MatMulNBits<K = 16, N = 1, bits = 4, block_size = 16>";

TEST_CASE("Scales are widened, and the result is cast where a consumer needs it") {
  const auto model = [](std::string_view scales, std::string_view body) {
    return At(17, absl::Substitute("(float[n,16] x, float16[n,1] r) => (float16[n,1] y) <$0, $1> { $2 }", kPacked,
                                   scales, absl::Substitute(body, kNBits)));
  };
  const std::string source = model("float16[1] s = {16384}", "p = $0(x, w, s)  q = Neg(p)  y = Add(q, r)");
  const TestRun run = RunPass("unify-dtypes", source);
  CHECK_THAT(run.model,
             IsSameGraphAs(model("float[1] s = {2}", "p = $0(x, w, s) q = Neg(p) c = Cast<to = 10>(q) y = Add(c, r)")));
  REQUIRE(run.notes.size() == 2);
  CHECK_THAT(run.notes[0], ContainsSubstring("'s' from float16 to float for com.microsoft.MatMulNBits"));

  CHECK_THAT(
      RunPass(R"({"pass": "unify-dtypes", "narrow": true})", source).model,
      IsSameGraphAs(model("float16[1] s = {16384}", "c = Cast<to = 10>(x) p = $0(c, w, s) q = Neg(p) y = Add(q, r)")));
}

TEST_CASE("Type constraints are mended for any operator") {
  const auto [head, before, after] = GENERATE(table<const char*, const char*, const char*>({
      {"(float[2] a, float16[2] b) => (float[2] y)", "{ y = Add(a, b) }", "{ c = Cast<to = 1>(b)  y = Add(a, c) }"},
      {"(float[2] a, float16[2] b) => (float16[2] y)", "{ y = Mul(b, a) }",
       "{ c = Cast<to = 1>(b)  m = Mul(c, a)  y = Cast<to = 10>(m) }"},
      {"(bfloat16[2] a, float16[2] b) => (float[2] y)", "{ y = Sub(a, b) }",
       "{ c = Cast<to = 1>(a)  d = Cast<to = 1>(b)  y = Sub(c, d) }"},
      {"(float[4] a, int32[2] s) => (float[n,m] y)", "{ y = Reshape(a, s) }",
       "{ c = Cast<to = 7>(s)  y = Reshape(a, c) }"},
      {"(int32[2] a) => (int32[2] y)", "<int64 k = {3}> { y = Add(a, k) }", "<int32 k = {3}> { y = Add(a, k) }"},
      {"(int32[2] a) => (int64[2] y)", "<int64 k = {5000000000}> { y = Add(a, k) }",
       "<int64 k = {5000000000}> { c = Cast<to = 7>(a)  y = Add(c, k) }"},
      {"(float[2] a) => (float16[2] y)", "{ y = Neg(a) }", "{ n = Neg(a)  y = Cast<to = 10>(n) }"},
      {"(float[2] a, float[2] b) => (float[2] y)", "{ y = Add(a, b) }", "{ y = Add(a, b) }"},
  }));
  CAPTURE(head, before);
  const TestRun run = RunPass("unify-dtypes", At(17, absl::StrCat(head, before)));
  CHECK_THAT(run.model, IsSameGraphAs(At(17, absl::StrCat(head, after))));
  CHECK(ListDefects(*run.model).empty());
}

TEST_CASE("A mismatch that no type mends exactly is reported and stays") {
  const std::string source = At(17, "(int64[2] a) => (int64[2] y) <float k = {2.0}> { y = Div(a, k) }");
  const TestRun run = RunPass("unify-dtypes", source);
  CHECK_THAT(run.model, IsSameGraphAs(source));
  CHECK_THAT(run.notes.at(0), ContainsSubstring("'a' is int64 and 'k' is float"));
  CHECK_THAT(ErrorOf(TryPass("fit-target", source, "ort")), ContainsSubstring("'a' is int64"));
  CHECK(TryPass("fit-target", source, "auto").status.ok());
}

TEST_CASE("A value_info of the wrong type is reported, and dropped") {
  const std::string source = At(17, "(float[2] x) => (float[2] y) <int32[2] n> { n = Neg(x)  y = my.Thing(n) }");
  const auto problems = [](const Model& model) { return WhyItWillNotLoad(model, *Target::Resolve("ort", "", model)); };
  CHECK_THAT(problems(*ParseModel(source)).at(0).message, ContainsSubstring("'n' as int32"));
  const std::vector<LoadProblem> left = problems(*RunPass("unify-dtypes", source).model);
  REQUIRE(left.size() == 1);
  CHECK_THAT(left[0].message, ContainsSubstring("does not import the domain 'my'"));
}

TEST_CASE("A repair inside a body leaves the body's outputs as they were") {
  const std::string body = GENERATE(as<std::string>(), R"(
      y = If(go) <then_branch = t () => (a) { a = Add(h, x) }, else_branch = e () => (b) { b = Neg(h) }>)",
                                    R"(
      y = Loop(n, go, h) <body = b (int64 i, bool c, float16[2] s) => (bool d, t) { d = Identity(c)  t = Add(s, x) }>)");
  const TestRun run =
      RunPass("unify-dtypes",
              At(17, absl::StrCat("(float[2] x, float16[2] h, bool go, int64 n) => (float16[2] y) {", body, "}")));
  CHECK(ListDefects(*run.model).empty());
  CHECK(CountOps(*run.model, "Cast") == 2);
  CHECK(run.model->graph().num_nodes() == 1);
}

TEST_CASE("Lowering the IR version strips inner metadata and unused newer tensors") {
  auto model = ParseModel(At(16, "(float[2] x) => (float[2] y) <int4[2] unused = {33}> { y = Neg(x) }", 11));
  const auto tagged = std::make_shared<const Annotations>(Annotations{"doc", {{"key", "value"}}, {"devices"}});
  Node& node = *model->graph().nodes().begin();
  node.annotations = model->annotations = tagged;
  PassReport report;
  const Target target = *Target::Resolve("ort-1.16", "", *model);
  PassContext context{target, report};
  REQUIRE(DowngradeIr::Run(*model, {}, context).ok());
  CHECK(model->ir_version == 9);
  CHECK(model->graph().initializers().empty());
  CHECK(node.annotations->doc == "doc");
  CHECK(node.annotations->metadata.empty());
  CHECK(model->annotations->metadata.size() == 1);
  CHECK(model->annotations->device_configurations.empty());
}

TEST_CASE("The IR version is not relabelled over what it lacks, and never rises") {
  const auto [ir_version, graph, error] = GENERATE(table<int, const char*, const char*>({
      {9, "(int4[2] x) => (int4[2] y) { y = Identity(x) }", "input 'x' is int4, which needs IR version 10"},
      {9, "(seq(uint4[2]) x) => (seq(uint4[2]) y) { y = local.F(x) }", "input 'x' is uint4"},
      {8, "(float[2] x) => (float[2] y) { e = Cast<to = 17>(x)  y = Cast<to = 1>(e) }", "is float8e4m3fn"},
      {7, "(optional(float[2]) x) => (float[2] y) { y = OptionalGetElement(x) }", "input 'x' is optional"},
  }));
  const std::string pass = absl::StrCat(R"({"pass": "downgrade-ir", "ir_version": )", ir_version, "}");
  CHECK_THAT(ErrorOf(TryPass(pass, At(21, graph, 10))), ContainsSubstring(error));
  CHECK(RunPass(pass, At(21, graph, 7)).model->ir_version == 7);
}

constexpr std::string_view kOverloads = R"((float[2] x) => (float[2] y) { a = local.F:one(x)  y = local.F:two(a) }
  <domain: "local", opset_import: ["": 17], overload: "one"> F (v) => (w) { w = Neg(v) }
  <domain: "local", opset_import: ["": 17], overload: "two"> F (v) => (w) { w = Abs(v) })";

TEST_CASE("Overloads are inlined for every release, and kept for plain ONNX") {
  const TestRun run = RunPass("fit-target", At(17, kOverloads, 10), GENERATE("auto", "ort-1.16"));
  CHECK(run.model->functions.empty());
  CHECK(CountOps(*run.model, "Abs") == 1);
  CHECK(RunPass("fit-target", At(17, kOverloads, 10), "onnx").model->functions.size() == 2);
}

TEST_CASE("An unused import above the limit is lowered") {
  const TestRun run =
      RunPass("fit-target", R"(<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 5, "com.microsoft": 2]>
    g (float[2] x) => (float[2] y) { y = Neg(x) })",
              "ort-1.16");
  CHECK(run.model->opset("ai.onnx.ml") == 3);
  CHECK(run.model->opset("com.microsoft") == 1);
}

TEST_CASE("An operator is spelled out only where its kernel fails") {
  const auto [inputs, op, target, provider, stays] =
      GENERATE(table<const char*, const char*, const char*, const char*, int>({
          {"float x", "com.microsoft.FastGelu", "auto", "cpu", 0},
          {"float x", "com.microsoft.Gelu", "auto", "", 0},
          {"float x", "com.microsoft.Gelu", "auto", "cpu", 1},
          {"float[2] x", "com.microsoft.Gelu", "ort-1.16", "", 1},
          {"float[] x", "com.microsoft.Gelu", "ort-1.16", "", 1},
          {"float[2] x", "com.microsoft.Gelu", "onnx", "", 0},
          {"float[2] x", "local.Unknown", "onnx", "", 1},
      }));
  CAPTURE(inputs, op, target, provider);
  const std::string source = At(17, absl::Substitute("($0) => (float[] y) { y = $1(x) }", inputs, op));
  CHECK(CountOps(*RunPass("fit-target", source, target, provider).model, op) == stays);
}

TEST_CASE("A missing kernel is worked around, or refused by name, only for a named target") {
  const std::string bytes = At(17, "(uint8[2] x) => (uint8[2] y) { y = Add(x, x) }");
  CHECK(CountOps(*RunPass("fit-target", bytes, "ort-1.16").model, "Cast") > 0);
  CHECK_THAT(RunPass("fit-target", bytes, "ort-1.21").model, IsSameGraphAs(bytes));

  const std::string doubles = At(17, "(double[2] x) => (double[2] y) { y = Erf(x) }");
  CHECK_THAT(ErrorOf(TryPass("fit-target", doubles, "ort")), ContainsSubstring("no CPU kernel for Erf of double"));
  CHECK(RunPass("fit-target", doubles, "ort", "cuda").notes.empty());
  CHECK_THAT(RunPass("fit-target", doubles, "auto").notes.at(0), ContainsSubstring("no CPU kernel"));

  const std::string sequence = At(17, "(bool[2] x) => (seq(bool[1]) y) { y = SplitToSequence(x) }");
  CHECK_THAT(ErrorOf(TryPass("fit-target", sequence, "ort-1.16")), ContainsSubstring("no CPU kernel for SplitToSeq"));

  const std::string random = At(22, "(float[2] x) => (float[2] y) { y = RandomNormalLike(x) }", 10);
  CHECK(RunPass("fit-target", random, "ort").model->opset() == 21);
}

TEST_CASE("Attributes and inputs trade places between opsets") {
  const auto [low, high, head, old_form, new_form] = GENERATE(table<int, int, const char*, const char*, const char*>({
      {17, 18, "(float[2,3] x) => (float[2,1] y)", "{ y = ReduceMean<axes = [1]>(x) }",
       "<int64[1] a = {1}> { y = ReduceMean(x, a) }"},
      {11, 21, "(float[2] x) => (float[1,2] y)", "{ y = Unsqueeze<axes = [0]>(x) }",
       "<int64[1] a = {0}> { y = Unsqueeze(x, a) }"},
      {12, 13, "(float[2,3] x) => (float[2,3] y)", "{ y = Softmax<axis = 1>(x) }", "{ y = Softmax<axis = 1>(x) }"},
      {12, 18, "(float[2,3] x, bool c) => (float[] y)",
       "{ y = If(c) <then_branch = t () => (a) { a = ReduceSum<axes = [1]>(x) }, else_branch = e () => (b) { b = "
       "Neg(x) }> }",
       "<int64[1] k = {1}> { y = If(c) <then_branch = t () => (a) { a = ReduceSum(x, k) }, "
       "else_branch = e () => (b) { b = Neg(x) }> }"},
  }));
  const std::string older = At(low, absl::StrCat(head, old_form));
  const std::string newer = At(high, absl::StrCat(head, new_form));
  CHECK_THAT(RunPass(ToOpset(high), older).model, IsSameGraphAs(newer));
  CHECK_THAT(RunPass(ToOpset(low), newer).model, IsSameGraphAs(older));
}

TEST_CASE("Legacy broadcasting becomes an Unsqueeze") {
  const TestRun run = RunPass("fit-target", At(6, R"((float[1,3,2,2] x, float[3] b) => (float[1,3,2,2] y) {
    y = Add<broadcast = 1, axis = 1>(x, b) })"));
  CHECK_THAT(run.model, IsSameGraphAs(At(11, R"((float[1,3,2,2] x, float[3] b) => (float[1,3,2,2] y) {
    u = Unsqueeze<axes = [1, 2]>(b)  y = Add(x, u) })")));
}

TEST_CASE("What an opset cannot express is refused by name") {
  const auto [from, to, graph, error] = GENERATE(table<int, int, const char*, const char*>({
      {18, 17, "(float[2,3] x, int64[1] a) => (float[] y) { y = ReduceMax(x, a) }", "its axes are not constant"},
      {18, 13, "(int32[2] x) => (int32[2] y) { y = BitwiseNot(x) }",
       "BitwiseNot node with output 'y' cannot be expressed below opset 18"},
      {19, 18, R"((float[2] x, int64[2] p) => (float[] y) { y = Pad<mode = "wrap">(x, p) })", "its mode is 'wrap'"},
      {21, 19, "(int4[2] x) => (int4[2] y) { y = Identity(x) }", "int4"},
      {28, 21, "(float[2] x) => (float[2] y) { y = SwiGLU(x, x) }", "SwiGLU"},
      {40, 21, "(float[2] x) => (float[2] y) { y = Neg(x) }", "is not known"},
  }));
  CHECK_THAT(ErrorOf(TryPass(ToOpset(to), At(from, graph, 10))), ContainsSubstring(error));
}

TEST_CASE("An opset that the target does not load is refused") {
  const std::string source = At(17, "(float[2] x) => (float[2] y) { y = Neg(x) }");
  CHECK_THAT(ErrorOf(TryPass(ToOpset(21), source, "ort-1.16")), ContainsSubstring("stops at 19"));
  CHECK(RunPass(absl::StrCat("[", ToOpset(21), R"(, "fit-target"])"), source, "auto").model->opset() == 21);
}

TEST_CASE("A function is inlined only if its operators differ at the new opset") {
  const auto model = [](std::string_view op) {
    return At(18, absl::Substitute(R"((float[2] x) => (float[] y) { y = local.F(x) }
      <domain: "local", opset_import: ["": 18]> F (v) => (w) { w = $0(v) })",
                                   op));
  };
  CHECK(RunPass(ToOpset(17), model("Neg")).model->functions.at(0).opsets.at(0).version == 17);
  CHECK(RunPass(ToOpset(17), model("ReduceMean")).model->functions.empty());
}

TEST_CASE("Every reason why a model will not load is given at once") {
  const auto model = ParseModel(At(21, R"((float x, float16 h, int4[2] q) => (float y) {
    g = com.microsoft.FastGelu(x)  y = Add(g, h) })",
                                   10));
  const std::vector<LoadProblem> problems = WhyItWillNotLoad(*model, *Target::Resolve("ort-1.16", "", *model));
  const std::vector<std::string> expected = {"IR version is 10", "int4", "opset 21", "rank 0", "float16"};
  REQUIRE(problems.size() == expected.size());
  for (size_t i = 0; i < expected.size(); ++i) CHECK_THAT(problems[i].message, ContainsSubstring(expected[i]));
  CHECK_THAT(problems.back().fix, ContainsSubstring("unify-dtypes"));
  CHECK(WhyItWillNotLoad(*model, *Target::Resolve("auto", "", *model)).size() == 2);
}

TEST_CASE("A malformed node is refused before it is converted") {
  const auto [opset, node, cause] = GENERATE(table<int, std::string_view, std::string_view>({
      {20, R"(y = GridSample("", x))", "its input 'X' is missing"},
      {22, "y = MaxPool<ceil_mode = 1, kernel_shape = [-9223372036854775807, 1], dilations = [2, 1]>(x)",
       "kernel_shape is out of range"},
      {19, R"(y = AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [1, 1], strides = [2, 1]>(x))",
       "a stride that exceeds its window"},
  }));
  const std::string source = At(opset, absl::StrCat("(float[1,1,N,2] x) => (float[] y) {", node, "}"), 10);
  CHECK_THAT(ErrorOf(TryPass(ToOpset(17), source)), ContainsSubstring(std::string(cause)));
}

}  // namespace
}  // namespace ortopt
