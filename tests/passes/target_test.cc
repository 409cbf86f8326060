#include "passes/target.h"

#include "absl/strings/substitute.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/matchers/catch_matchers_string.hpp"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

using Catch::Matchers::ContainsSubstring;

std::unique_ptr<Model> OneNode(int opset, std::string_view inputs, std::string_view node, int ir_version = 8) {
  return ParseModel(absl::Substitute(R"(<ir_version: $0, opset_import: ["": $1, "com.microsoft": 1, "custom": 7]>
                                        g ($2) => (float[] unused) { y = $3  unused = Constant<value_float = 0.0>() })",
                                     ir_version, opset, inputs, node));
}

TEST_CASE("Names of targets and providers are checked") {
  for (const char* name : {"auto", "onnx", "ort", "ort-1.16", "ort-1.16.3", "ort-1.20.1"}) {
    CHECK(Target::CheckNames(name, "cuda").ok());
  }
  for (const char* name : {"", "ort-1.15", "ort-1.16.0", "ort-1.160", "ort-1.99", "ort-1.2", "1.20"}) {
    CHECK_THAT(std::string(Target::CheckNames(name, "").message()), ContainsSubstring("unknown target"));
  }
  CHECK_THAT(std::string(Target::CheckNames("ort", "tpu").message()), ContainsSubstring("'tpu'"));
}

TEST_CASE("auto is the oldest release that accepts the source") {
  const auto [ir_version, opset, node, expected] = GENERATE(table<int, int, const char*, const char*>({
      {8, 17, "Relu(x)", "ort-1.16"},
      {9, 20, "Relu(x)", "ort-1.17"},
      {10, 17, "Relu(x)", "ort-1.18"},
      {10, 23, "Relu(x)", "ort-1.23"},
      {8, 17, "custom.Thing(x)", "ort-1.16"},
      {8, 17, "com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x)", "ort-1.17"},
      {8, 99, "Relu(x)", "onnx"},
  }));
  CAPTURE(node, opset);
  const auto model = OneNode(opset, "float[2,3,8] x", node, ir_version);
  const Target target = *Target::Resolve("auto", "", *model);
  CHECK(target.name() == expected);
  CHECK(target.allows_contrib() == (opset != 99));
  CHECK(target.max_opset() >= opset);
  CHECK(target.max_ir_version() >= ir_version);
}

TEST_CASE("A node is accepted only where every runtime of the target runs it") {
  struct Case {
    const char* target;
    const char* provider;
    const char* inputs;
    const char* node;
    const char* objection;  // Empty if it is accepted.
  };
  const Case c = GENERATE(values<Case>({
      {"ort-1.16", "", "float[2,2] x", "Gemm(x, x)", ""},
      {"ort-1.16", "", "float16[2,2] x", "Gemm(x, x)", ""},
      {"ort", "", "int32[2,2] x", "Gemm(x, x)", "no CPU kernel for Gemm of int32"},
      {"ort-1.16", "", "uint8[2] x", "Add(x, x)", "1.16 to 1.20 has no CPU kernel"},
      {"ort-1.21", "", "uint8[2] x", "Add(x, x)", ""},
      {"ort-1.16", "cuda", "float[2] x", "HardSwish(x)", ""},
      {"ort-1.16", "", "double[2,2] x", "com.microsoft.Gelu(x)", "no CPU kernel"},
      {"ort-1.16", "cuda", "double[2,2] x", "com.microsoft.Gelu(x)", ""},
      {"ort-1.16", "", "float x", "com.microsoft.Gelu(x)", "rank 0"},
      {"ort-1.16", "", "float[] x", "com.microsoft.Gelu(x)", "rank is unknown"},
      {"ort-1.16", "cpu", "float x", "com.microsoft.Gelu(x)", ""},
      {"ort-1.16", "cpu", "float x", "com.microsoft.FastGelu(x)", "rank 0"},
      {"ort", "", "float[2,4] x, float[4] b", "com.microsoft.BiasGelu(x, b)", ""},
      {"onnx", "", "float[2] x", "com.microsoft.Gelu(x)", "not a standard operator"},
      {"onnx", "", "float[2] x", "LayerNormalization(x, x)", "not a standard operator"},
      {"ort-1.23", "", "float[3,3] x, float[3,1] s", "LayerNormalization(x, s)", "does not broadcast"},
      {"ort-1.24", "", "float[3,3] x, float[3,1] s", "LayerNormalization(x, s)", ""},
      {"ort-1.19", "", "float[2,4] x, float[4] s", "com.microsoft.SkipSimplifiedLayerNormalization(x, x, s, s)",
       "bias"},
      {"ort-1.20", "", "float[2,4] x, float[4] s", "com.microsoft.SkipSimplifiedLayerNormalization(x, x, s, s)", ""},
  }));
  CAPTURE(c.target, c.provider, c.inputs, c.node);
  const auto model = OneNode(16, c.inputs, c.node);
  const absl::Status status = Target::Resolve(c.target, c.provider, *model)->Accepts(*model->graph().nodes().begin());
  CHECK(status.ok() == std::string_view(c.objection).empty());
  CHECK_THAT(std::string(status.message()), ContainsSubstring(c.objection));
}

TEST_CASE("Kernels are known by type before a node is built") {
  const auto model = OneNode(17, "float[2] x", "Relu(x)");
  const Target old = *Target::Resolve("auto", "", *model);
  const Op& gather = model->FindOp("com.microsoft.GatherBlockQuantized");
  CHECK_FALSE(old.HasKernel(gather, DType::kInt4));
  CHECK(old.Raised().HasKernel(gather, DType::kInt4));
  CHECK_FALSE(Target::Resolve("ort-1.19", "", *model)->Raised().HasKernel(gather, DType::kInt4));
  CHECK(old.HasKernel(model->FindOp("Erf"), DType::kFloat16));
  CHECK_FALSE(old.HasNativeKernel(model->FindOp("Erf"), DType::kFloat16));
  CHECK_FALSE(old.HasKernel(model->FindOp("Erf"), DType::kDouble));
  CHECK_FALSE(old.Has(Capability::kSkipRmsNormBias));
  CHECK(old.Raised().Has(Capability::kSkipRmsNormBias));
}

TEST_CASE("The oldest runtime follows the kernels too") {
  CHECK(OldestRuntime(*OneNode(17, "uint8[2] x", "Add(x, x)")) == "1.21");
  CHECK(OldestRuntime(*OneNode(17, "int32[2,2] x", "Gemm(x, x)")) == "1.16");  // No release runs it.
  CHECK_FALSE(OldestRuntime(*OneNode(99, "float[2] x", "Relu(x)")));
  CHECK(NeedsOnnxRuntime(*OneNode(16, "float[2] x", "LayerNormalization(x, x)")));
  CHECK_FALSE(NeedsOnnxRuntime(*OneNode(17, "float[2] x", "LayerNormalization(x, x)")));
}

}  // namespace
}  // namespace ortopt
