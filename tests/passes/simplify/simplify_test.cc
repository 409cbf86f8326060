// The simplify pass as a whole, tied weights, inlining, and the passes that set inputs.
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/matchers/catch_matchers_string.hpp"
#include "passes/inline.h"
#include "passes/rewriter.h"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

using Catch::Matchers::ContainsSubstring;

std::string Text(std::string_view graph) {
  return absl::StrCat(R"(<ir_version: 10, opset_import: ["" : 18, "local" : 1, "com.microsoft" : 1]> g )", graph);
}

std::string Refusal(std::string_view step, std::string_view graph) {
  return std::string(TryPass(step, Text(graph)).status.message());
}

// "x[batch,4] y[1,4]"
std::string Interface(const Model& model) {
  std::vector<std::string> ports;
  const auto add = [&](const std::string& name, const Declaration& declared) {
    const auto print = [](std::string* out, const DeclaredDim& dim) {
      *out += dim.size ? absl::StrCat(*dim.size) : dim.name;
    };
    ports.push_back(absl::StrCat(name, "[", absl::StrJoin(*declared.shape, ",", print), "]"));
  };
  for (const Value* input : model.graph().inputs()) add(input->name, *input->declared);
  for (const OutputPort& port : model.graph().output_ports) add(port.name, port.declared);
  return absl::StrJoin(ports, " ");
}

TEST_CASE("A rule that rewrites one node for ever is stopped") {
  const Rule endless{"endless", {"Relu"}, [](Node&, Rewriter&) { return Outcome::kRewritten; }};
  const TestRun run = RunRules({&endless, 1}, Text("(float[2] x) => (float[2] y) { y = Relu(x) }"));
  CHECK_THAT(run.notes.at(0), ContainsSubstring("with rules still firing"));
}

TEST_CASE("Constants end up in the main graph, once") {
  const TestRun run = RunPass("simplify", Text(R"((float[2] x, bool flag) => (float[2] y) <float[2] a = {1,2}> {
    b = Constant<value_floats = [1.0, 2.0]>()  s = Add(x, a)  t = Mul(s, b)
    y = If<then_branch = t () => (u) <float[2] c = {1,2}> { u = Sub(t, c) },
           else_branch = e () => (v) { d = Constant<value_floats = [1.0, 3.0]>()  v = Sub(t, d) }>(flag) })"));
  CHECK(run.model->graph().initializers().size() == 2);
  CHECK(CountOps(*run.model, "Constant") == 0);
  CHECK(run.model->opsets().size() == 1);
}

TEST_CASE("Twins are found however many readers their operand has") {
  for (const int count : {3, 8, 9, 40}) {
    // The second run reads a twin of `a`, so the readers of `a` grow in number while they are visited.
    std::string body = "a = Tanh(x)", sum = "y = Sum(x";
    for (const std::string_view run : {"a", "b"}) {
      if (run == "b") body += " b = Tanh(x)";
      for (int i = 0; i < count; ++i) {
        absl::SubstituteAndAppend(&body, " $0$1 = Elu<alpha = $1.5>($0)", run, i);
        absl::StrAppend(&sum, ", ", run, i);
      }
    }
    const TestRun run =
        RunPass("simplify", Text(absl::StrCat("(float[2] x) => (float[2] y) {", body, " ", sum, ") }")));
    CHECK(CountOps(*run.model, "Elu") == count);
  }
}

TEST_CASE("An empty tensor whose sizes overflow does not become a constant") {
  const TestRun run =
      RunPass("simplify", Text(R"(() => (y) <int64[0] x = {}, int64[3] s = {0, 4294967296, 4294967296}> {
    y = Reshape(x, s) })"));
  CHECK(CountOps(*run.model, "Reshape") == 1);
}

TEST_CASE("A loop that runs once gives its body the condition's own shape") {
  const TestRun run = RunPass("simplify", Text(R"(() => (y) <int64 one = {1}, bool[1] go = {1}> {
    y = Loop(one, go) <body = b (int64 i, bool[] c) => (bool[] d, bool[] s) { d = Identity(c) s = Not(c) }> })"));
  CHECK(ToString(run.model->graph().outputs()[0]->shape().value()) == "[1, 1]");
}

TEST_CASE("Constants that only unknown operators read are shared too") {
  const TestRun run = RunPass("simplify", Text(R"((float[2] x) => (y) <float[2] a = {1,2}, float[2] b = {1,2}> {
    t = local.Op(x, a)  y = local.Op(t, b) })"));
  CHECK(run.model->graph().initializers().size() == 1);
}

TEST_CASE("A rule can be skipped by name") {
  const std::string text = Text("(float[2] x) => (float[2] y) { t = Identity(x)  y = Tanh(t) }");
  CHECK(CountOps(*RunPass("simplify", text).model, "Identity") == 0);
  CHECK_THAT(RunPass(R"({"pass": "simplify", "skip": ["identity"]})", text).model, IsSameGraphAs(text));
}

TEST_CASE("An initializer that is an input is frozen only on request") {
  const std::string text =
      Text("(float[2] x, float[2] gain = {1,1}) => (float[2] y) { t = Mul(x, gain)  y = Tanh(t) }");
  const TestRun kept = RunPass("simplify", text);
  CHECK_THAT(kept.model, IsSameGraphAs(text));
  CHECK_THAT(absl::StrJoin(kept.notes, "\n"), ContainsSubstring("freeze_initializers"));

  const TestRun frozen = RunPass(R"({"pass": "simplify", "freeze_initializers": true})", text);
  CHECK_THAT(frozen.model, IsSameGraphAs(Text("(float[2] x) => (float[2] y) { y = Tanh(x) }")));
  CHECK(frozen.notes.empty());
}

// A table of 32 by 8 and its transpose, with `error` added to one element off the diagonal.
std::string TiedModel(std::string_view ids, int error) {
  std::vector<int> table;
  std::vector<int> head;
  for (int i = 0; i < 256; ++i) {
    table.push_back(i);
    head.push_back(i % 32 * 8 + i / 32 + (i == 223 ? error : 0));
  }
  return Text(
      absl::Substitute("(int64$0 ids) => (y) <float[32,8] table = {$1}, float[8,32] head = {$2}> { x = Gather(table, "
                       "ids)  y = MatMul(x, head) }",
                       ids, absl::StrJoin(table, ","), absl::StrJoin(head, ",")));
}

TEST_CASE("A table and its transpose are stored once") {
  const TestRun batched = RunPass("simplify", TiedModel("[B,S]", 0));
  CHECK(batched.model->graph().initializers().size() == 1);
  CHECK(CountOps(*batched.model, "com.microsoft.FusedMatMul") == 1);

  const TestRun flat = RunPass("simplify", TiedModel("[S]", 0), "onnx");
  CHECK(flat.model->graph().initializers().size() == 1);
  CHECK(CountOps(*flat.model, "Gemm") == 1);

  CHECK_THAT(RunPass("simplify", TiedModel("[B,S]", 0), "onnx").model, IsSameGraphAs(TiedModel("[B,S]", 0)));
  CHECK_THAT(RunPass("simplify", TiedModel("[B,S]", 1)).model, IsSameGraphAs(TiedModel("[B,S]", 1)));
}

TEST_CASE("A transposed table stays unless all its readers can do without it") {
  const auto run = [](std::string_view rest) {
    return RunPass("simplify", absl::StrReplaceAll(TiedModel("[S]", 0), {{"y = MatMul(x, head)", rest}}));
  };
  const TestRun products = run("n = Relu(x) a = MatMul(x, head) b = MatMul(n, head) y = Mul(a, b)");
  CHECK(products.model->graph().initializers().size() == 1);
  const TestRun mixed = run("a = MatMul(x, head) b = MatMul(head, a) y = Relu(b)");
  CHECK(CountOps(*mixed.model, "MatMul") == 2);
}

std::string Function(std::string_view definition, std::string_view header = R"(domain: "local")", int opset = 18) {
  return absl::Substitute(R"( <$0, opset_import: ["" : $1, "local" : 1]> $2)", header, opset, definition);
}

TEST_CASE("Inlining binds attributes, defaults and omitted inputs, through calls and subgraphs") {
  const TestRun run = RunPass(
      "simplify", Text("(float[2] x, bool c) => (y) { t = local.Outer(x, c)  y = local.Outer<slope = 0.5>(t, c) }") +
                      Function(R"(Outer <slope: float = 0.25> (x, c) => (y) {
            y = If<then_branch = t () => (u) { u = local.Inner<a: float = @slope>(x) },
                   else_branch = e () => (v) { v = local.Inner(x) }>(c) })") +
                      Function("Inner <a> (x, low) => (y) { t = Elu<alpha: float = @a>(x)  y = Clip(t, low) }") +
                      Function("Unused (x) => (y) { y = Neg(x) }"));
  CHECK_THAT(run.model, IsSameGraphAs(Text(R"((float[2] x, bool c) => (y) {
    t = If<then_branch = t () => (u) { a = Elu<alpha = 0.25>(x)  u = Clip(a) },
           else_branch = e () => (v) { a = Elu(x)  v = Clip(a) }>(c)
    y = If<then_branch = t () => (u) { a = Elu<alpha = 0.5>(t)  u = Clip(a) },
           else_branch = e () => (v) { a = Elu(t)  v = Clip(a) }>(c) })")));
}

TEST_CASE("Inlining tells overloads apart") {
  const TestRun run =
      RunPass("simplify", Text("(float[2] x) => (y) { t = local.F:a(x)  y = local.F:b(t) }") +
                              Function("F (x) => (y) { y = Sin(x) }", R"(domain: "local", overload: "a")") +
                              Function("F (x) => (y) { y = Cos(x) }", R"(domain: "local", overload: "b")"));
  CHECK_THAT(run.model, IsSameGraphAs(Text("(float[2] x) => (y) { t = Sin(x)  y = Cos(t) }")));
}

TEST_CASE("A function that the runtime may have a kernel for stays") {
  const std::string text = Text("(float[2] x) => (y) { y = com.microsoft.Gelu(x) }") +
                           Function("Gelu (x) => (y) { y = Relu(x) }", R"(domain: "com.microsoft")");
  CHECK_THAT(RunPass("simplify", text).model, IsSameGraphAs(text));
}

TEST_CASE("A call that cannot be inlined stays, with the reason") {
  const auto failure = [](const std::string& functions) {
    const auto model = ParseModel(Text("(float[2,2] x) => (y) { y = local.F0(x) }") + functions);
    const InlinedCalls calls = InlineFunctions(*model, [](const auto&) { return true; });
    CHECK(CountOps(*model, "local.F0") == 1);
    REQUIRE(calls.failures.size() == 1);
    return std::string(calls.failures.front().message());
  };
  const auto chain = [](int length, std::string_view body) {
    std::string functions = Function(absl::Substitute("F$0 (x) => (y) { y = Neg(x) }", length));
    for (int i = 0; i < length; ++i) functions += Function(absl::Substitute(body, i, i + 1));
    return functions;
  };
  CHECK_THAT(failure(Function("F0 (x) => (y) { y = local.F0(x) }")), ContainsSubstring("recursive"));
  CHECK_THAT(failure(chain(200, "F$0 (x) => (y) { y = local.F$1(x) }")), ContainsSubstring("100 deep"));
  CHECK_THAT(failure(chain(70, "F$0 (x) => (y) { t = local.F$1(x)  y = local.F$1(t) }")), ContainsSubstring("expand"));
  CHECK_THAT(failure(Function("F0 (x) => (y) { y = Softmax(x) }", R"(domain: "local")", 11)),
             ContainsSubstring("opset 11"));
}

constexpr std::string_view kDynamic = "(float[batch,seq] x, float[batch,4] z) => (float[batch,seq] y) { y = Tanh(x) }";

TEST_CASE("set-shapes fixes and renames dimensions everywhere") {
  const auto after = [](std::string_view options) {
    return Interface(*RunPass(absl::StrCat(R"({"pass": "set-shapes", )", options, "}"), Text(kDynamic)).model);
  };
  CHECK(after(R"("sizes": {"batch": 2})") == "x[2,seq] z[2,4] y[2,seq]");
  CHECK(after(R"("rename": {"batch": "seq", "seq": "batch"})") == "x[seq,batch] z[seq,4] y[seq,batch]");
  CHECK(after(R"("inputs": {"x": [1, 8]})") == "x[1,8] z[1,4] y[1,8]");
  CHECK(after(R"("inputs": {"x": [1, "seq"], "z": [3, 4]})") == "x[1,seq] z[3,4] y[1,seq]");
}

TEST_CASE("set-shapes frees a dimension, and says where the model still fixes it") {
  constexpr std::string_view kFree = R"({"pass": "set-shapes", "inputs": {"x": ["batch", 4]}})";
  const TestRun freed = RunPass(kFree, Text("(float[1,4] x) => (float[1,4] y) { y = Tanh(x) }"));
  CHECK(Interface(*freed.model) == "x[batch,4] y[batch,4]");
  CHECK(freed.notes.empty());

  const TestRun stuck =
      RunPass(kFree, Text("(float[1,4] x) => (float[2,2] y) <int64[2] s = {2,2}> { y = Reshape(x, s) }"));
  CHECK_THAT(absl::StrJoin(stuck.notes, "\n"), ContainsSubstring("axis 0 of input 'x' to be 1"));

  const TestRun both = RunPass(R"({"pass": "set-shapes", "inputs": {"x": ["h", "w"]}})",
                               Text("(float[1,4] x) => (float[2,2] y) <int64[2] s = {2,2}> { y = Reshape(x, s) }"));
  CHECK_THAT(absl::StrJoin(both.notes, "\n"), ContainsSubstring("fixed shape [2, 2]"));
}

TEST_CASE("set-shapes refuses what does not fit the model") {
  CHECK_THAT(Refusal(R"({"pass": "set-shapes", "sizes": {"bacth": 1}})", kDynamic), ContainsSubstring("'batch'"));
  CHECK_THAT(Refusal(R"({"pass": "set-shapes", "inputs": {"w": [1]}})", kDynamic), ContainsSubstring("no input 'w'"));
  CHECK_THAT(Refusal(R"({"pass": "set-shapes", "inputs": {"x": [1]}})", kDynamic), ContainsSubstring("2 dimensions"));
  CHECK_THAT(Refusal(R"({"pass": "set-shapes", "inputs": {"x": [-1, 2]}})", kDynamic), ContainsSubstring("not a size"));
  CHECK_THAT(
      Refusal(R"({"pass": "set-shapes", "sizes": {"n": 3}})", "(float[n] x, float[4] z) => (y) { y = Add(x, z) }"),
      ContainsSubstring("Add node"));
}

TEST_CASE("set-inputs makes a constant that simplify carries through") {
  constexpr std::string_view kGraph = R"((float[n] x, bool[1] use_cache, int32 k) => (y) {
    y = If<then_branch = t () => (u) { u = Sin(x) }, else_branch = e () => (v) { v = Cos(x) }>(use_cache) })";
  CHECK_THAT(
      RunPass(R"([{"pass": "set-inputs", "values": {"use_cache": true, "k": 3}}, "simplify"])", Text(kGraph)).model,
      IsSameGraphAs(Text("(float[n] x) => (y) { y = Sin(x) }")));
  CHECK_THAT(Refusal(R"({"pass": "set-inputs", "values": {"x": 1}})", kGraph), ContainsSubstring("set-shapes"));
  CHECK_THAT(Refusal(R"({"pass": "set-inputs", "values": {"k": 0.5}})", kGraph), ContainsSubstring("cannot hold 0.5"));
  CHECK_THAT(Refusal(R"({"pass": "set-inputs", "values": {"use_cache": 2}})", kGraph),
             ContainsSubstring("cannot hold 2"));
}

}  // namespace
}  // namespace ortopt
