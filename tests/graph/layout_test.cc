#include "graph/layout.h"

#include "absl/strings/str_cat.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

// The offset, then each axis as size:stride factors; or the name of the source, if that is not x.
std::string Trace(std::string_view chain) {
  const auto model = ParseModel(absl::StrCat(R"(<ir_version: 9, opset_import: ["" : 18]> g (float[N,6,4] x) => (y)
    <int64[4] split = {0, 2, 3, 4}, int64[2] merge = {0, 24}, int64[3] across = {0, 3, 8}, int64[1] one = {1},
     int64[1] two = {2}, int64[1] nine = {9}, int64[3] twice = {1, 2, 1}, int64 last = {-1}> {)",
                                             chain, "}"));
  const View view =
      TraceView(*model->graph().outputs()[0], [](const Node& node) { return MovementOf(node) != Movement::kNone; });
  if (view.source->name != "x") return view.source->name;
  std::string text = view.layout.offset.ToString();
  for (const Factors& axis : view.layout.axes) {
    text += " |";
    for (const Factor& factor : axis)
      absl::StrAppend(&text, " ", factor.size.ToString(), ":", factor.stride.ToString());
  }
  return text;
}

TEST_CASE("A chain of moves has the layout of what it does") {
  const auto [chain, layout] = GENERATE(table<std::string_view, std::string_view>({
      {"a = Reshape(x, split) y = Reshape(a, merge)", "0 | N:24 | 24:1"},
      {"a = Transpose<perm = [0, 2, 1]>(x) y = Reshape(a, merge)", "0 | N:24 | 4:1 6:4"},
      {"a = Transpose<perm = [1, 2, 0]>(x) y = Transpose<perm = [2, 0, 1]>(a)", "0 | N:24 | 6:4 | 4:1"},
      {"y = Slice(x, one, nine, one, two)", "4 | N:24 | 3:8 | 4:1"},
      {"a, y = Split<axis = 2, num_outputs = 2>(x)", "2 | N:24 | 6:4 | 2:1"},
      {"y = Gather<axis = 1>(x, last)", "20 | N:24 | 4:1"},
      {"y = Tile(x, twice)", "0 | N:24 | 2:0 6:4 | 4:1"},
      // Rows of 8 cut across the factor of 6.
      {"a = Transpose<perm = [0, 2, 1]>(x) y = Reshape(a, across)", "a"},
  }));
  CAPTURE(chain);
  CHECK(Trace(chain) == layout);
}

}  // namespace
}  // namespace ortopt
