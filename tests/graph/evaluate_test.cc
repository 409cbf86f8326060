#include "graph/evaluate.h"

#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

using Numbers = std::vector<double>;

// The output of a graph of one node, whose inputs are constants. Empty if it is not evaluated.
Numbers Result(std::string_view graph) {
  const auto model = ParseModel(absl::StrCat(R"(<ir_version: 8, opset_import: ["" : 17]> g )", graph));
  const Node& node = *model->graph().sink().input(0)->producer();
  std::vector<TensorPtr> inputs;
  for (const Value* input : node.inputs()) inputs.push_back(input ? input->constant() : nullptr);
  const auto outputs = Evaluate(node, inputs);
  return outputs ? ReadDoubles(*outputs->front()).value() : Numbers();
}

TEST_CASE("A Range is evaluated only if its length does not depend on the precision") {
  const auto range = [](std::string_view bounds) {
    return Result(absl::StrCat("() => (float[] y) <", bounds, "> { y = Range(start, limit, delta) }"));
  };
  CHECK(range("float start = {0.1}, float limit = {0.4}, float delta = {0.1}").empty());
  CHECK(range("float start = {0.1}, float limit = {0.6}, float delta = {0.1}").empty());
  CHECK(range("float start = {0.5}, float limit = {1.5}, float delta = {0.5}") == Numbers{0.5, 1});
}

TEST_CASE("A float16 infinity is clipped only by a bound that is given") {
  // The numbers are the bits of infinity and of 1.
  constexpr std::string_view kHead = "() => (float16[1] y) <float16[1] x = {31744}, float16 one = {15360}>";
  CHECK(Result(absl::StrCat(kHead, "{ y = Clip(x, one) }")).empty());
  CHECK(Result(absl::StrCat(kHead, R"({ y = Clip(x, "", one) })")) == Numbers{1});
}

}  // namespace
}  // namespace ortopt
