#include "graph/simd_targets.h"
// After the line above.
#include <hwy/targets.h>

#include <cmath>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/matchers/catch_matchers_string.hpp"
#include "graph/tensor_ops.h"
#include "passes/precision/block_weights.h"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

using Catch::Matchers::ContainsSubstring;

std::string Text(std::string_view graph) {
  return absl::StrCat(R"(<ir_version: 8, opset_import: ["" : 17, "custom" : 1]> g )", graph);
}

// "Cast:h MatMul:h Cast:f": each node, with the first letter of its result type; h is float16.
std::string Types(const TestRun& run) {
  std::vector<std::string> nodes;
  ForEachNode(run.model->graph(), [&](const Node& node) {
    nodes.push_back(
        absl::StrCat(node.op().type, ":",
                     node.output()->dtype() == DType::kFloat16 ? "h" : Name(node.output()->dtype()).substr(0, 1)));
  });
  return absl::StrJoin(nodes, " ");
}

TEST_CASE("fp16 converts what it safely can, with one Cast at each border") {
  const std::string_view head = "(float[1,2,2] x, bool[1,2,2] on) => (float[1,2,2] y) <float[2,2] w = {1, 2, 3, 4}";
  const std::pair<std::string_view, std::string_view> cases[] = {
      {"> { a = MatMul(x, w)  b = Relu(a)  y = Add(b, x) }", "Cast:h MatMul:h Relu:h Add:h Cast:f"},
      {"> { y = Transpose<perm = [0, 2, 1]>(x) }", "Transpose:f"},
      {", float[1,2,2] b> { a = Relu(x)  b = custom.Op(a)  y = Relu(b) }",
       "Cast:h Relu:h Cast:f Op:f Cast:h Relu:h Cast:f"},
      {"> { a = Relu(x)  b = Exp(a)  c = Log(b)  y = Relu(c) }",
       "Cast:h Relu:h Cast:f Exp:f Log:f Cast:h Relu:h Cast:f"},
      {", float k = {1000}> { a = Mul(x, k)  y = Sin(a) }", "Mul:f Sin:f"},
      {", float k = {32768}> { a = Mul(x, k)  y = Relu(a) }", "Mul:f Relu:f"},
      {", float e = {1e-9}> { a = Add(x, e)  y = Sqrt(a) }", "Add:f Sqrt:f"},
      {", float[2] b = {1e-9, 2e-9}> { y = Add(x, b) }", "Cast:h Add:h Cast:f"},
      {", float m = {-1e9}> { a = Relu(x)  b = Where(on, a, m)  y = Softmax(b) }",
       "Cast:h Relu:h Where:h Softmax:h Cast:f"},
      {", float m = {-1e9}> { a = Relu(x)  y = Where(on, a, m) }", "Cast:h Relu:h Cast:f Where:f"},
      {", float[2] m = {-1e5, -2e5}> { a = Relu(x)  b = Add(a, m)  y = Softmax(b) }",
       "Cast:h Relu:h Cast:f Add:f Softmax:f"},
      {"> { h = Cast<to = 10>(x)  a = Relu(h)  b = Cast<to = 1>(a)  y = MatMul(b, w) }",
       "Cast:h Relu:h MatMul:h Cast:f"},
  };
  for (const auto& [body, types] : cases) {
    CAPTURE(body);
    CHECK(Types(RunPass("fp16", Text(absl::StrCat(head, body)))) == types);
  }
}

TEST_CASE("fp16 says which weight does not fit, and leaves it as it is") {
  const std::string text =
      Text("(float[n,2] x) => (float[n,2] y) <float[2,2] w = {1, 2, 3, 70000}> { y = MatMul(x, w) }");
  const TestRun run = RunPass("fp16", text);
  CHECK_THAT(run.model, IsSameGraphAs(text));
  CHECK(run.notes == std::vector<std::string>{"kept in float, since float16 cannot hold it: 'w'"});
}

TEST_CASE("Nodes are excluded by operator, or by any of their names") {
  const std::string text = Text(R"((float[n,2] x) => (float[n,2] y) <float[2,2] head_weight = {1, 2, 3, 4}> {
    a = Relu(x)  y = MatMul(a, head_weight) })");
  for (const std::string_view list :
       {R"("exclude_ops": ["MatMul"])", R"("exclude_nodes": ["head*"])", R"("exclude_nodes": ["y"])"}) {
    CHECK(Types(RunPass(absl::StrCat(R"({"pass": "fp16", )", list, "}"), text)) == "Cast:h Relu:h Cast:f MatMul:f");
    CHECK_THAT(RunPass(absl::StrCat(R"({"pass": "int8", )", list, "}"), text).model, IsSameGraphAs(text));
  }
  CHECK_THAT(RunPass(R"({"pass": "int8", "exclude_nodes": ["tail"]})", text).notes.at(0), ContainsSubstring("'tail'"));
  CHECK_THAT(RunPass(R"({"pass": "int8", "exclude_ops": ["Conv", "Matmul"]})", text).notes.at(0),
             ContainsSubstring("'Matmul'"));
}

TEST_CASE("fp32 widens constants, fills and Casts, but not what an unknown operator reads") {
  // 16256 is 1 in bfloat16.
  const TestRun run =
      RunPass("fp32", Text(R"((bfloat16[2] x, int64[1] n) => (bfloat16[2] y) <bfloat16 one = {16256}, float16[2] u> {
    c = Cast<to = 16>(n)  a = Add(x, c)  b = Mul(a, one)  h = Cast<to = 10>(b)
    f = ConstantOfShape<value = float16[1] {0}>(n)  s = Add(h, f)  u = custom.Op(s)  y = Cast<to = 16>(u) })"));
  CHECK(Types(run) == "Cast:f Cast:f Add:f Mul:f ConstantOfShape:f Add:f Cast:h Op:h Cast:b");
}

TEST_CASE("int8 rounds each column to its own scale") {
  const TestRun run = RunPass("int8", Text(R"((float[n,2] x) => (float[n,2] y)
    <float[2,2] w = {32, 1, -10.2, -2}, float[2] b = {5, 6}> { p = MatMul(x, w)  y = Add(b, p) })"));
  CHECK_THAT(run.model, IsSameGraphAs(R"(<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>
    g (float[n,2] x) => (float[n,2] y)
    <int8[2,2] q = {64, 32, -20, -64}, float[2] s = {0.5, 0.03125}, float[2] b = {5, 6}> {
      y = com.microsoft.DynamicQuantizeMatMul(x, q, s, "", b) })"));
}

TEST_CASE("int4 emits only what the target runs") {
  const std::string text =
      Text(absl::Substitute(R"((int64[n] ids) => (float[n,1] y) <float[1,32] table = {$0}, float[32,1] w = {$0}> {
    e = Gather(table, ids)  y = MatMul(e, w) })",
                            absl::StrJoin(std::vector(32, 1), ",")));
  const auto quantized = [&](std::string_view options, std::string_view target) {
    const TestRun run = RunPass(absl::StrCat(R"({"pass": "int4")", options, "}"), text, target);
    return std::pair(CountOps(*run.model, "com.microsoft.MatMulNBits"),
                     CountOps(*run.model, "com.microsoft.GatherBlockQuantized"));
  };
  CHECK(quantized("", "auto") == std::pair(1, 0));
  CHECK(quantized("", "ort") == std::pair(1, 1));
  CHECK(quantized(R"(, "embeddings": true)", "auto") == std::pair(1, 1));
  CHECK(quantized(R"(, "embeddings": true)", "ort-1.17") == std::pair(1, 0));
  CHECK(quantized(R"(, "embeddings": false)", "ort") == std::pair(1, 0));
  CHECK(quantized(R"(, "bits": 8)", "ort-1.17") == std::pair(0, 0));
}

TensorPtr RandomMatrix(int64_t rows, int64_t columns) {
  std::mt19937 random(1);
  std::vector<double> values(rows * columns);
  for (double& value : values) value = std::normal_distribution<>()(random);
  return TensorFromDoubles(DType::kFloat, {rows, columns}, values);
}

TEST_CASE("Blocks come out the same whatever is read first, however they are stored, and with no room to keep any") {
  const TensorPtr matrix = RandomMatrix(40, 1040);
  const TensorPtr stored_by_columns =
      TensorFromBytes(DType::kFloat, {1040, 40}, *ReadBytes(*Transposed(matrix, {1, 0})));
  const BlockFormat format = {.block_size = 16, .symmetric = false};
  const KeptBytes kept = std::make_shared<std::atomic<int64_t>>(0);
  const BlockTensors first = QuantizeInBlocks(matrix, {}, format, "w", kept);
  const std::string codes = *ReadBytes(*first.codes);
  CHECK(*kept == first.scales->num_bytes() + first.zeros->num_bytes());
  const std::string scales = *ReadBytes(*first.scales);
  const std::string zeros = *ReadBytes(*first.zeros);
  CHECK(*kept == 0);

  *kept = int64_t{1} << 40;
  const BlockTensors second = QuantizeInBlocks(Transposed(stored_by_columns, {1, 0}), {}, format, "w", kept);
  CHECK(bool(*ReadBytes(*second.zeros) == zeros));
  CHECK(bool(*ReadBytes(*second.scales) == scales));
  std::string part(700, '?');
  REQUIRE(second.codes->Read(24201, std::as_writable_bytes(std::span(part))).ok());
  CHECK(bool(part == codes.substr(24201, 700)));
  CHECK(*kept == int64_t{1} << 40);
}

TEST_CASE("Every instruction set converts float16 alike") {
  const std::vector<double> exact = {0, -1.5, 65504, 0x1p-24, INFINITY, -INFINITY, 2048};
  const std::vector<double> given = {1e-9, -1.5, 65519, 0x1.1p-24, 65520, -INFINITY, 2049};
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    CAPTURE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    const TensorPtr halves = Converted(TensorFromDoubles(DType::kFloat, {7}, given), DType::kFloat16);
    CHECK(ReadDoubles(*Converted(halves, DType::kFloat)) == exact);
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace ortopt
