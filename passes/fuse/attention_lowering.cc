// Lowers a recognised attention block to the fastest exact form that the target has. docs/transformers.md gives the
// measurements behind each choice.
#include <algorithm>

#include "passes/emit.h"
#include "passes/fuse/attention_parts.h"
#include "passes/fuse/generation.h"
#include "passes/fuse/rules.h"
#include "passes/match.h"

namespace ortopt {
namespace {

constexpr std::string_view kMultiHead = "com.microsoft.MultiHeadAttention";
// The CPU kernels give each head one thread, whereas a MatMul shares a large product among all.
constexpr int64_t kWideHead = 256;

struct Operands {
  Value* query = nullptr;
  Value* key = nullptr;
  Value* value = nullptr;
  Value* past_key = nullptr;  // Null unless the operator appends to the cache.
  Value* past_value = nullptr;
};

bool IsMergedAlready(const View& view) { return AttentionParts::Merged(view).layout.IsContiguous(); }

// Whether keys and values are best passed as [batch, tokens, heads * size].
bool PassesKeysMerged(const Attention& attention) {
  return attention.packed || CanUpdateCache(attention) || attention.head_size() != attention.value_size() ||
         (IsMergedAlready(attention.key) && IsMergedAlready(attention.value));
}

Operands BuildOperands(const Attention& attention, bool merge_query, AttentionParts& parts, Rewriter& rw) {
  if (Value* packed = attention.packed ? parts.Build(*attention.packed) : nullptr) {
    const Ints widths(3, attention.heads() * attention.head_size());
    const Node& split = rw.AddNode("Split", {packed}, {{"axis", int64_t{2}}, {"split", widths}}, 3);
    return {split.output(0), split.output(1), split.output(2)};
  }
  Value* query = merge_query ? parts.BuildMerged(attention.query) : parts.Build(attention.query);
  if (CanUpdateCache(attention)) {
    const auto& [keys, values] = *attention.cache;
    return {query, parts.BuildMerged(AttentionParts::Added(*keys)), parts.BuildMerged(AttentionParts::Added(*values)),
            keys->input(0), values->input(0)};
  }
  if (PassesKeysMerged(attention)) return {query, parts.BuildMerged(attention.key), parts.BuildMerged(attention.value)};
  return {query, parts.Build(attention.key), parts.Build(attention.value)};
}

// The kernels broadcast a bias over neither queries nor keys, and some over nothing at all.
Value* KernelBias(const Attention& attention, bool broadcasts, AttentionParts& parts) {
  Value* bias = parts.Bias();
  if (!bias || !bias->shape()) return nullptr;
  Shape wanted = attention.scores_shape();
  for (int axis = 0; broadcasts && axis < 2; ++axis) {
    const int own = axis + *bias->rank() - 4;
    if (own < 0 || (*bias->shape())[own] == 1) wanted[axis] = 1;
  }
  return parts.shapes().Expand(bias, wanted);
}

struct KernelMask {
  bool causal = false;
  Value* keys = nullptr;
  Value* bias = nullptr;
  bool complete = true;
};

// Whether the keys are the past ones that the kernel is given, and then one for each query. If not, it aligns a causal
// mask with the wrong key, and releases up to 1.20 read a key mask with the wrong stride.
bool HasKeyForEachQuery(const Attention& attention) {
  return CanUpdateCache(attention) || attention.keys() == attention.queries();
}

bool IsCausalForKernel(const MaskPattern& pattern, const Attention& attention) {
  return pattern.causal && pattern.window == 0 && HasKeyForEachQuery(attention);
}

std::optional<MaskPattern> ExactPattern(const Attention& attention, Rewriter& rw) {
  std::optional<MaskPattern> pattern = ProveMaskPattern(attention, rw);
  if (!pattern || !pattern->exact) return std::nullopt;
  if (attention.queries() == 1 && pattern->window == 0) pattern->causal = false;
  return pattern;
}

KernelMask MultiHeadMask(const Attention& attention, AttentionParts& parts, Rewriter& rw) {
  std::optional<MaskPattern> pattern = ExactPattern(attention, rw);
  if (pattern && (pattern->causal || pattern->padding) && !HasKeyForEachQuery(attention)) pattern.reset();
  const bool broadcasts = rw.target().Has(Capability::kAttentionBiasBroadcast);
  const bool has_causal = rw.target().Has(Capability::kAttentionUnidirectional);
  if (pattern && (!pattern->causal || (has_causal && IsCausalForKernel(*pattern, attention)))) {
    Value* keys = pattern->padding ? parts.KeyMask(*pattern) : nullptr;
    return {.causal = pattern->causal, .keys = keys, .complete = keys || !pattern->padding};
  }
  if (pattern && !broadcasts) {
    Value* keys = parts.QueryKeyMask();
    return {.keys = keys, .complete = keys != nullptr};
  }
  Value* bias = KernelBias(attention, broadcasts, parts);
  return {.bias = bias, .complete = bias != nullptr};
}

Outcome LowerToMultiHead(const Attention& attention, Rewriter& rw) {
  AttentionParts parts(attention, rw);
  const Operands in = BuildOperands(attention, true, parts, rw);
  const KernelMask mask = MultiHeadMask(attention, parts, rw);
  if (!in.query || !in.key || !in.value || !mask.complete) return parts.Finish(nullptr, true);

  Attributes attributes = {{"num_heads", attention.heads()}, {"scale", static_cast<float>(attention.scale)}};
  if (mask.causal) attributes.push_back({"unidirectional", int64_t{1}});
  if (mask.causal || mask.keys) attributes.push_back({"mask_filter_value", static_cast<float>(Lowest(DType::kFloat))});
  const Node& fused =
      rw.AddNode(kMultiHead, {in.query, in.key, in.value, nullptr, mask.keys, mask.bias, in.past_key, in.past_value},
                 std::move(attributes), in.past_key ? 3 : 1);
  return parts.Finish(fused.output(), true, in.past_key != nullptr);
}

Outcome LowerToStandardOperator(const Attention& attention, Rewriter& rw) {
  AttentionParts parts(attention, rw);
  const bool merged = PassesKeysMerged(attention);
  const Operands in = BuildOperands(attention, merged, parts, rw);
  const std::optional<MaskPattern> pattern = ExactPattern(attention, rw);
  const bool needs_bias = !pattern || pattern->padding || (pattern->causal && !IsCausalForKernel(*pattern, attention));
  Value* bias = needs_bias ? KernelBias(attention, true, parts) : nullptr;
  if (!in.query || !in.key || !in.value || (needs_bias && !bias)) return parts.Finish(nullptr, merged);

  Attributes attributes = {{"scale", static_cast<float>(attention.scale)}};
  if (merged) {
    attributes.insert(attributes.end(), {{"q_num_heads", attention.heads()}, {"kv_num_heads", attention.heads()}});
  }
  if (!needs_bias && pattern->causal) attributes.push_back({"is_causal", int64_t{1}});
  const Node& fused = rw.AddNode("Attention", {in.query, in.key, in.value, bias, in.past_key, in.past_value},
                                 std::move(attributes), in.past_key ? 3 : 1);
  return parts.Finish(fused.output(), merged, in.past_key != nullptr);
}

Value* BuildScores(const Attention& attention, const View& query, AttentionParts& parts, Rewriter& rw) {
  const View transposed{attention.key.source, attention.key.layout.Transposed({{0, 1, 3, 2}})};
  if (attention.dtype != DType::kDouble && rw.CanEmit("com.microsoft.FusedMatMul", attention.dtype)) {
    const bool transposes = !transposed.layout.IsContiguous();
    return parts.Add("com.microsoft.FusedMatMul",
                     {parts.Build(query), parts.Build(transposes ? attention.key : transposed)},
                     {{"alpha", static_cast<float>(attention.scale)}, {"transB", int64_t{transposes}}});
  }
  Value* rows = parts.Build(query);
  if (attention.scale != 1) rows = parts.Add("Mul", {rows, rw.Scalar(attention.dtype, attention.scale)});
  return parts.Add("MatMul", {rows, parts.Build(transposed)});
}

// One scale, one bias, and the query heads that share a key head as the rows of one product.
Outcome LowerToProducts(const Attention& attention, Rewriter& rw) {
  AttentionParts parts(attention, rw);
  const Dim rows = attention.queries() * (attention.heads() / attention.key_heads());
  const std::optional<Layout> folded =
      attention.query.layout.Reshaped({{attention.batch(), attention.key_heads(), rows, attention.head_size()}});
  if (!folded) return rw.Decline("the query heads cannot be grouped");

  Value* scores = BuildScores(attention, {attention.query.source, *folded}, parts, rw);
  if (attention.softcap != 0) {
    scores = parts.Add("Mul", {parts.Add("Tanh", {scores}), rw.Scalar(attention.dtype, attention.softcap)});
  }
  if (!attention.mask.empty()) {
    const Shape frame = {attention.batch(), attention.key_heads(), rows, attention.keys()};
    scores = parts.Add("Add", {scores, parts.Reframe(parts.Bias(), attention.scores_shape(), frame)});
  }
  Value* probabilities = parts.Add("Softmax", {scores}, {{"axis", int64_t{3}}});
  if (probabilities) probabilities->producer()->name = attention.softmax->name;
  return parts.Finish(parts.Add("MatMul", {probabilities, parts.Build(attention.value)}), false);
}

// Why no fused operator should take the block; empty if one should.
std::string_view WhyProducts(const Attention& attention, Rewriter& rw) {
  if (attention.repeats_keys || attention.rows_are_heads) return "grouped heads are fastest as rows of one MatMul";
  if (attention.softcap != 0) return "no fused operator caps the scores exactly";
  if (attention.heads() == 1 && attention.head_size() >= kWideHead && rw.target().includes_cpu()) {
    return "a fused operator would run its one wide head on one thread";
  }
  const bool has_kernel = rw.CanEmit("Attention", attention.dtype) || rw.CanEmit(kMultiHead, attention.dtype);
  return has_kernel && attention.dtype != DType::kDouble ? "" : "the target has no fused operator for it";
}

// On a CPU, the source and MultiHeadAttention compute float16 in float. The standard operator rounds at each step.
bool PrefersStandardOperator(DType dtype, Rewriter& rw) {
  const bool is_coarser = dtype == DType::kFloat16 && rw.target().includes_cpu() && rw.CanEmit(kMultiHead, dtype);
  return !is_coarser && rw.CanEmit("Attention", dtype);
}

// Repeats a single query for each row of the mask, as broadcasting does in the source.
bool MatchQueriesToMask(Attention& attention, Rewriter& rw) {
  AttentionParts parts(attention, rw);
  const Shape shape = {attention.batch(), attention.heads(), *attention.mask_rows, attention.head_size()};
  attention.query = {parts.shapes().Expand(parts.Build(attention.query), shape), Layout::Of(shape)};
  return attention.query.source && attention.query.source->shape() == shape;
}

Outcome FuseAttention(Node& softmax, bool for_generation, Rewriter& rw) {
  absl::StatusOr<Attention> attention = RecogniseAttention(softmax);
  if (!attention.ok()) return rw.Decline("%s", attention.status().message());
  if (attention->mask_rows && !MatchQueriesToMask(*attention, rw)) {
    return rw.Decline("its mask might enlarge the scores");
  }
  if (for_generation && LowerToGroupQuery(*attention, rw) == Outcome::kRewritten) return Outcome::kRewritten;

  const std::string_view why_products = WhyProducts(*attention, rw);
  if (why_products.empty()) {
    return (PrefersStandardOperator(attention->dtype, rw) ? LowerToStandardOperator : LowerToMultiHead)(*attention, rw);
  }
  if (attention->repeats_keys || attention->spare_steps > 0) return LowerToProducts(*attention, rw);
  return rw.Decline("recognised, and kept as two products: %s", why_products);
}

// The standard operator groups heads by itself, but exporters repeat its keys and values all the same.
Outcome DropRepeatedHeads(Node& root, Rewriter& rw) {
  const bool has_cache = root.FindInput("past_key") || root.output(1) || root.output(2);
  if (root.input(1)->rank() != 4 || root.input(2)->rank() != 4 || has_cache) return Outcome::kNoMatch;
  View key = TraceHeads(*root.input(1));
  View value = TraceHeads(*root.input(2));
  if (!ShareKeyHeads(key, value)) return Outcome::kNoMatch;

  ShapeBuilder shapes(rw);
  std::vector<Value*> inputs = InputsOf(root);
  inputs[1] = shapes.View(key.source, key.layout);
  inputs[2] = shapes.View(value.source, value.layout);
  if (!inputs[1] || !inputs[2]) return rw.Decline("the sizes of its operands cannot be computed here");
  Node& grouped = rw.AddCopy(root, std::move(inputs));
  for (const std::string_view count : {"q_num_heads", "kv_num_heads"}) grouped.RemoveAttribute(count);
  return rw.ReplaceNode(root, grouped, SameShape::kByConstruction);
}

}  // namespace

std::vector<Rule> AttentionRules(bool for_generation) {
  std::vector<Rule> rules = {
      {"attention", {"Softmax"}, [=](Node& root, Rewriter& rw) { return FuseAttention(root, for_generation, rw); }},
      {"attention", {"Attention"}, DropRepeatedHeads}};
  if (for_generation) rules.push_back({"attention", {"Attention"}, LowerStandardToGroupQuery});
  return rules;
}

}  // namespace ortopt
