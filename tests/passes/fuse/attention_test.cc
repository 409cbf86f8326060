// What is recognised, proved and declined. tests/e2e/test_attention.py checks the values.
#include "passes/fuse/attention.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "catch2/catch_test_macros.hpp"
#include "catch2/generators/catch_generators.hpp"
#include "catch2/matchers/catch_matchers_string.hpp"
#include "passes/fuse/mask_pattern.h"
#include "tests/support/run_pass.h"

namespace ortopt {
namespace {

using Catch::Matchers::ContainsSubstring;
using Edits = std::initializer_list<std::pair<std::string_view, std::string_view>>;

constexpr std::string_view kMultiHead = "com.microsoft.MultiHeadAttention";
constexpr std::string_view kBlock = R"(
  <ir_version: 9, opset_import: ["" : 18]>
  g (float[B,S,16] q, float[B,S,16] k, float[B,S,16] v, float[B,2,P,8] past_k, float[B,2,P,8] past_v, int64[B,T] pad)
    => (float[B,S,16] y, float[B,2,T,8] all_k, float[B,2,T,8] all_v)
    <int64[4] split = {0, 0, 2, 8}, int64[3] merge = {0, 0, 16}, float scale = {0.25}, float zero = {0},
     float low = {-1e38}, int64 i0 = {0}, int64 i1 = {1}, int64 i2 = {2}, int64 i3 = {3}, int64[1] axis1 = {1},
     int64[2] axes12 = {1, 2}> {
    q4 = Reshape(q, split) qh = Transpose<perm = [0, 2, 1, 3]>(q4)
    k4 = Reshape(k, split) kh = Transpose<perm = [0, 2, 1, 3]>(k4)
    v4 = Reshape(v, split) vh = Transpose<perm = [0, 2, 1, 3]>(v4)
    all_k = Concat<axis = 2>(past_k, kh) all_v = Concat<axis = 2>(past_v, vh)
    past_shape = Shape(past_k) past = Gather(past_shape, i2) shape = Shape(q) added = Gather(shape, i1)
    total = Add(past, added) keys = Range(i0, total, i1) positions = Range(past, total, i1)
    queries = Unsqueeze(positions, axis1)
    seen = LessOrEqual(keys, queries)
    bias = Where(seen, zero, low)
    kt = Transpose<perm = [0, 1, 3, 2]>(all_k) scores = MatMul(qh, kt) scaled = Mul(scores, scale)
    masked = Add(scaled, bias)
    p = Softmax<axis = -1>(masked)
    o = MatMul(p, all_v) ot = Transpose<perm = [0, 2, 1, 3]>(o) y = Reshape(ot, merge)
  })";

std::string Block(Edits edits = {}) { return absl::StrReplaceAll(kBlock, edits); }

const Node& FindNode(const Model& model, std::string_view op) {
  const Node* found = nullptr;
  ForEachNode(model.graph(), [&](Node& node) { found = node.Is(op) ? &node : found; });
  REQUIRE(found);
  return *found;
}

// The pattern that is proved for a mask, in words.
std::string Prove(std::string_view mask) {
  std::string proved = "not recognised";
  const Rule rule{"probe", {"Softmax"}, [&](Node& softmax, Rewriter& rw) {
                    const absl::StatusOr<Attention> attention = RecogniseAttention(softmax);
                    if (!attention.ok()) return Outcome::kNoMatch;
                    const std::optional<MaskPattern> pattern = ProveMaskPattern(*attention, rw);
                    proved = !pattern
                                 ? "no pattern"
                                 : absl::StrCat(pattern->causal ? "causal" : "full", pattern->padding ? ", padded" : "",
                                                pattern->window ? absl::StrCat(", window ", pattern->window) : "",
                                                pattern->exact ? "" : ", for 0 and 1");
                    return Outcome::kNoMatch;
                  }};
  RunRules({&rule, 1}, Block({{"seen = LessOrEqual(keys, queries)", mask}}));
  return proved;
}

TEST_CASE("A mask's pattern is proved from what it computes") {
  const auto [mask, pattern] = GENERATE(table<std::string_view, std::string_view>({
      {"seen = LessOrEqual(keys, queries)", "causal"},
      {"later = Greater(keys, queries) seen = Not(later)", "causal"},
      {"distance = Sub(queries, keys) seen = GreaterOrEqual(distance, i0)", "causal"},
      {"pad4 = Unsqueeze(pad, axes12) seen = Cast<to = 9>(pad4)", "full, padded, for 0 and 1"},
      {"end = Unsqueeze(total, axis0) cut = Slice(pad, axis0, end, axis1) pad4 = Unsqueeze(cut, axes12) "
       "real = Cast<to = 9>(pad4) early = LessOrEqual(keys, queries) seen = And(early, real)",
       "causal, padded, for 0 and 1"},
      {"early = LessOrEqual(keys, queries) edge = Sub(queries, i3) near = Greater(keys, edge) seen = And(early, near)",
       "causal, window 3"},
      {"distance = Sub(queries, keys) early = GreaterOrEqual(distance, i0) near = LessOrEqual(distance, i3) "
       "seen = And(near, early)",
       "causal, window 4"},
      // Almost causal: without the query's own key; with one key more; aligned with the first key; with a prefix.
      {"seen = Less(keys, queries)", "no pattern"},
      {"next = Add(queries, i1) seen = LessOrEqual(keys, next)", "no pattern"},
      {"first = Sub(queries, past) seen = LessOrEqual(keys, first)", "no pattern"},
      {"early = LessOrEqual(keys, queries) prefix = Less(keys, i2) seen = Or(early, prefix)", "no pattern"},
  }));
  CAPTURE(mask);
  CHECK(Prove(absl::StrCat("axis0 = Constant<value_ints = [0]>() ", mask)) == pattern);
}

TEST_CASE("A causal mask becomes the kernel's own, and the cache goes through the kernel") {
  CHECK_THAT(RunPass("fuse", kBlock).model, IsSameGraphAs(R"(
    <ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>
    g (float[B,S,16] q, float[B,S,16] k, float[B,S,16] v, float[B,2,P,8] past_k, float[B,2,P,8] past_v, int64[B,T] pad)
      => (float[B,S,16] y, float[B,2,T,8] all_k, float[B,2,T,8] all_v) {
      y, all_k, all_v = com.microsoft.MultiHeadAttention<num_heads = 2, scale = 0.25, unidirectional = 1,
                                                         mask_filter_value = -3.4028234e38>(q, k, v, "", "", "", past_k, past_v)
    })"));
}

TEST_CASE("Any other mask is passed as a bias") {
  const auto [from, to] =
      GENERATE(table<std::string_view, std::string_view>({{"LessOrEqual", "Less"}, {"{-1e38}", "{-2}"}}));
  const TestRun run = RunPass("fuse", Block({{from, to}}));
  const Node& fused = FindNode(*run.model, kMultiHead);
  CHECK(fused.GetInt("unidirectional").value_or(0) == 0);
  CHECK(fused.input(5)->rank() == 4);
}

TEST_CASE("Heads that are merged in another order stay in that order") {
  const TestRun run =
      RunPass("fuse", Block({{"ot = Transpose<perm = [0, 2, 1, 3]>", "ot = Transpose<perm = [0, 2, 3, 1]>"}}));
  CHECK(CountOps(*run.model, kMultiHead) == 1);
  CHECK(FindNode(*run.model, "Transpose").GetInts("perm")->back() <
        *FindNode(*run.model, "Transpose").input(0)->rank() - 1);
}

TEST_CASE("A block that is nearly attention stays, with the reason") {
  const auto [from, to, reason] = GENERATE(table<std::string_view, std::string_view, std::string_view>({
      {"Softmax<axis = -1>", "Softmax<axis = 2>", "does not run over the keys"},
      {"=> (", "=> (float[B,2,S,T] p, ", "probabilities 'p' are needed elsewhere"},
      {"=> (", "=> (float[B,2,S,T] scaled, ", "scores 'scaled' are needed elsewhere"},
      {"Add(scaled, bias)", "Where(seen, scaled, zero)", "without shutting their keys out"},
      {"Add(scaled, bias)", "Mul(scaled, bias)", "in a way that no fused operator does"},
      {"scale = {0.25}", "scale = {-0.25}", "not a positive number"},
      {"o = MatMul(p, all_v)", "r = Sqrt(p) o = MatMul(r, all_v)", "changes the probabilities"},
  }));
  CAPTURE(to);
  const TestRun run = RunPass("fuse", Block({{from, to}}));
  CHECK(CountOps(*run.model, "Softmax") == 1);
  CHECK(CountOps(*run.model, kMultiHead) == 0);
  CHECK_THAT(run.declined.at(0), ContainsSubstring(std::string(reason)));
}

TEST_CASE("The standard operator serves where the opset has it, and plain ONNX gets no other") {
  const TestRun run =
      RunPass("fuse", Block({{R"("" : 18)", R"("" : 23)"}, {"ir_version: 9", "ir_version: 11"}}), "onnx");
  CHECK(FindNode(*run.model, "Attention").GetInt("is_causal") == 1);
  CHECK_THAT(RunPass("fuse", kBlock, "onnx").model, IsSameGraphAs(kBlock));
}

TEST_CASE("A rotary embedding needs one angle for both columns of a pair") {
  constexpr std::string_view kRotary = R"(
    <ir_version: 9, opset_import: ["" : 18]>
    g (float[B,2,S,8] x, float[B,1,S,4] f, float[B,1,S,4] other) => (float[B,2,S,8] y) {
      angles = Concat<axis = -1>(f, f) cos = Cos(angles) sin = Sin(angles)
      a, b = Split<axis = -1, num_outputs = 2>(x) n = Neg(b) turned = Concat<axis = -1>(n, a)
      xc = Mul(x, cos) ts = Mul(turned, sin) y = Add(xc, ts)
    })";
  CHECK(CountOps(*RunPass("fuse", kRotary).model, "com.microsoft.RotaryEmbedding") == 1);
  const auto [from, to] =
      GENERATE(table<std::string_view, std::string_view>({{"(f, f)", "(f, other)"}, {"a, b =", "b, a ="}}));
  const std::string near_miss = absl::StrReplaceAll(kRotary, {{from, to}});
  CHECK_THAT(RunPass("fuse", near_miss).model, IsSameGraphAs(near_miss));
}

TEST_CASE("A Trilu of a list proves no pattern") {
  CHECK(Prove("early = Less(keys, total) seen = Trilu(early)") == "no pattern");
}

}  // namespace
}  // namespace ortopt
