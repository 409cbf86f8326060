#include "graph/op.h"

#include "catch2/catch_test_macros.hpp"

namespace ortopt {
namespace {

TEST_CASE("A signature follows the opset") {
  const Signature* old_softmax = FindSignature("", "Softmax", 12);
  CHECK(old_softmax == FindSignature("", "Softmax", 11));
  CHECK(old_softmax->FindAttribute("axis")->default_value == AttributeValue(int64_t{1}));
  CHECK(FindSignature("", "Softmax", 13)->FindAttribute("axis")->default_value == AttributeValue(int64_t{-1}));
  CHECK(FindSignature("", "ReduceMean", 18)->FindInput("axes") == 1);
  CHECK_FALSE(FindSignature("", "ReduceMean", 17)->FindInput("axes"));
  CHECK(FindSignature("", "Add", int64_t{1} << 40) == FindSignature("", "Add", NewestKnownOpset()));
  CHECK(FindSignature(kMlDomain, "Scaler", 1));
}

TEST_CASE("Absent, withdrawn and foreign operators have no signature") {
  CHECK_FALSE(FindSignature("", "Gelu", 19));
  CHECK_FALSE(FindSignature("", "Upsample", 10));
  CHECK_FALSE(FindSignature("", "com.microsoft.Gelu", 20));
  CHECK_FALSE(FindSignature("custom", "Add", 1));
  CHECK_FALSE(FindSignature(kMlDomain, "Scaler", 0));
}

TEST_CASE("A variadic parameter serves every later slot") {
  const Signature* concat = FindSignature("", "Concat", 13);
  CHECK(concat->input(5) == concat->input(0));
  CHECK_FALSE(concat->output(1));
}

TEST_CASE("Contrib signatures have types, optional inputs and defaults") {
  const Signature* matmul = FindSignature(kContribDomain, "MatMulNBits", 1);
  CHECK(matmul->is_contrib);
  CHECK(matmul->input(0)->type_variable == matmul->input(2)->type_variable);
  CHECK(matmul->type_variables[matmul->input(1)->type_variable].dtypes == DTypeSet{DType::kUint8});
  CHECK(matmul->input(3)->arity == Signature::Parameter::Arity::kOptional);
  CHECK(matmul->FindAttribute("K")->required);
  const Signature* norm = FindSignature(kContribDomain, "SkipLayerNormalization", 1);
  CHECK(norm->FindAttribute("epsilon")->default_value == AttributeValue(1e-12F));
}

TEST_CASE("The runtime's own operators in the standard domain are contrib") {
  CHECK(FindSignature("", "SimplifiedLayerNormalization", 21)->is_contrib);
  CHECK(FindSignature("", "LayerNormalization", 16)->is_contrib);
  CHECK_FALSE(FindSignature("", "LayerNormalization", 17)->is_contrib);
}

TEST_CASE("Traits match whole names") {
  CHECK(TraitsOf("Add").commutative);
  CHECK(TraitsOf("Sub").elementwise);
  CHECK_FALSE(TraitsOf("Sub").commutative);
  CHECK_FALSE(TraitsOf("MaxPool").elementwise);
  CHECK_FALSE(TraitsOf("RandomNormal").pure);
  CHECK(TraitsOf("com.microsoft.Gelu").pure);
  CHECK_FALSE(TraitsOf("com.microsoft.BiasDropout").pure);
}

}  // namespace
}  // namespace ortopt
