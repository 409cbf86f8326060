// Fused norms and attention.
#include <algorithm>

#include "graph/infer/rules.h"

namespace ortopt {
namespace {

// The outputs after the first are statistics, one for each normalized row.
void InferLayerNorm(Inference& ctx) {
  LikeFirstInput(ctx);
  const Shape* x = ctx.shape(0);
  const std::optional<int> axis = x ? NormalizeAxis(ctx.Int("axis", -1), static_cast<int>(x->size())) : std::nullopt;
  for (int slot = 1; slot < ctx.num_outputs(); ++slot) {
    TypeFromAttribute(ctx, "stash_type", slot);
    if (!axis) continue;
    Shape& shape = ctx.out(slot).shape.emplace(*x);
    std::fill(shape.begin() + *axis, shape.end(), 1);
  }
}

// Outputs 1 and 2 are not filled on every provider, so they get no shape.
void InferSkipLayerNorm(Inference& ctx) {
  ctx.out(0).shape = ctx.out(3).shape = ctx.in(0).shape;
  ctx.out(1).dtype = ctx.out(2).dtype = DType::kFloat;
}

void InferEmbedLayerNorm(Inference& ctx) {
  const Shape* ids = ctx.shape(0, 2, 2);
  const Shape* words = ctx.shape(2, 2, 2);
  if (!ids || !words) return;
  ctx.out(0).shape = ctx.out(2).shape = Shape{(*ids)[0], (*ids)[1], (*words)[1]};
  ctx.out(1).shape = Shape{(*ids)[0]};
}

// An operand of attention, which is [batch, length, heads * size] or [batch, heads, length, size].
struct Heads {
  Dim batch, heads, length, size;
};

std::optional<Heads> ReadHeads(const Shape* shape, int64_t heads) {
  if (shape && shape->size() == 4) return Heads{(*shape)[0], (*shape)[1], (*shape)[2], (*shape)[3]};
  if (!shape || shape->size() != 3 || heads < 1) return std::nullopt;
  return Heads{(*shape)[0], heads, (*shape)[1], FloorDiv((*shape)[2], heads)};
}

// The length of the keys, after those of the cache in `past_slot`.
std::optional<Dim> TotalLength(const Inference& ctx, int past_slot, Dim length) {
  if (!ctx.has(past_slot)) return length;
  const Shape* past = ctx.shape(past_slot, 4, 4);
  return past ? std::optional((*past)[2] + length) : std::nullopt;
}

// Outputs 1 and 2 are the keys and values, with the cache.
void SetPresent(Inference& ctx, Dim batch, const Heads& key, const Heads& value, std::optional<Dim> total) {
  ctx.out(1).shape = Shape{batch, key.heads, total ? *total : ctx.Fresh(2, 1), key.size};
  ctx.out(2).shape = Shape{batch, value.heads, total ? *total : ctx.Fresh(2, 2), value.size};
}

void InferStandardAttention(Inference& ctx) {
  const std::optional<Heads> query = ReadHeads(ctx.shape(0), ctx.Int("q_num_heads"));
  const std::optional<Heads> key = ReadHeads(ctx.shape(1), ctx.Int("kv_num_heads"));
  const std::optional<Heads> value = ReadHeads(ctx.shape(2), ctx.Int("kv_num_heads"));
  if (!query || !key || !value) return;
  const auto [batch, heads, length, size] = *query;
  ctx.out().shape =
      ctx.shape(0)->size() == 4 ? Shape{batch, heads, length, value->size} : Shape{batch, length, heads * value->size};
  const std::optional<Dim> total = TotalLength(ctx, 4, key->length);
  SetPresent(ctx, batch, *key, *value, total);
  ctx.out(3).shape = Shape{batch, heads, length, total ? *total : ctx.Fresh(3, 3)};
}

void InferMultiHeadAttention(Inference& ctx) {
  constexpr int kPastKey = 6, kPastLength = 8;
  if (const Shape* packed = ctx.shape(0, 5, 5)) {  // [batch, length, heads, 3, size]
    ctx.out().shape = Shape{(*packed)[0], (*packed)[1], (*packed)[2] * (*packed)[4]};
  }
  const Shape* query = ctx.shape(0, 3, 3);
  if (!query) return;
  const int64_t heads = ctx.Int("num_heads");
  const std::optional<Heads> key = ReadHeads(ctx.shape(1), heads), value = ReadHeads(ctx.shape(2), heads);
  Dim hidden = ctx.has(2) ? ctx.Fresh(2) : (*query)[2];
  if (value) hidden = ctx.shape(2)->size() == 3 ? ctx.shape(2)->back() : value->heads * value->size;
  ctx.out().shape = Shape{(*query)[0], (*query)[1], hidden};
  if (!key || !value) return;
  // A cache that shares its buffer does not grow, and releases differ on a cache beside keys of rank 4.
  const bool grows = !ctx.has(kPastLength) && (!ctx.has(kPastKey) || ctx.shape(1)->size() == 3);
  SetPresent(ctx, (*query)[0], *key, *value, grows ? TotalLength(ctx, kPastKey, key->length) : std::nullopt);
}

void InferGroupQueryAttention(Inference& ctx) {
  constexpr int kPastKey = 3, kPastValue = 4, kTotalLength = 6;
  const Shape* query = ctx.shape(0, 3, 3);
  const Dim heads = ctx.Int("num_heads"), kv_heads = ctx.Int("kv_num_heads");
  if (!query || heads.offset() < 1 || kv_heads.offset() < 1) return;
  const Dim size = FloorDiv((*query)[2], ctx.has(1) ? heads : heads + kv_heads * 2);
  ctx.out().shape = Shape{(*query)[0], (*query)[1], ctx.has(1) ? (*query)[2] : heads * size};
  // The cache may be a buffer that is longer than its contents.
  const Shape* past = ctx.shape(kPastKey, 4, 4);
  const Shape* past_value = ctx.shape(kPastValue, 4, 4);
  std::optional<Dim> total = ctx.contents(kTotalLength) ? ctx.Scalar(kTotalLength) : std::nullopt;
  if (total && ctx.has(kPastKey)) total = past ? std::optional(ctx.Larger(*total, (*past)[2])) : std::nullopt;
  SetPresent(ctx, (*query)[0], {.heads = kv_heads, .size = past ? past->back() : size},
             {.heads = kv_heads, .size = past_value ? past_value->back() : size}, total);
}

// This one includes the projections. Its cache is one tensor, [2, batch, heads, length, size].
void ProjectedAttention(Inference& ctx, int past_slot) {
  const Shape* x = ctx.shape(0, 3, 3);
  const Shape* weights = ctx.shape(1, 2, 2);
  const Ints* sizes = ctx.node.Get<Ints>("qkv_hidden_sizes");
  const int64_t heads = ctx.Int("num_heads");
  if (!x || !weights || heads < 1) return;
  const Dim hidden = sizes && sizes->size() == 3 ? sizes->back() : FloorDiv(weights->back(), 3);
  ctx.out().shape = Shape{(*x)[0], (*x)[1], hidden};
  const Shape* past = ctx.shape(past_slot, 5, 5);
  if (past && ctx.Int("past_present_share_buffer") != 0) {
    ctx.out(1).shape = *past;
  } else if (past || !ctx.has(past_slot)) {
    ctx.out(1).shape = Shape{2, (*x)[0], heads, (past ? (*past)[3] : 0) + (*x)[1], FloorDiv(hidden, heads)};
  }
}

void InferBiasSplitGelu(Inference& ctx) {
  if (const Shape* x = ctx.shape(0, 1)) ctx.out().shape.emplace(*x).back() = FloorDiv(x->back(), 2);
}

}  // namespace

void AddTransformerRules(ShapeRules& rules) {
  rules.Add({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}, InferLayerNorm);
  rules.Add({"com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"},
            InferSkipLayerNorm);
  rules.Add({"com.microsoft.SkipGroupNorm"},
            [](Inference& ctx) { ctx.out(0).shape = ctx.out(1).shape = ctx.in(0).shape; });
  rules.Add({"com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization"}, InferEmbedLayerNorm);
  rules.Add({"RotaryEmbedding", "com.microsoft.RotaryEmbedding", "com.microsoft.MoE", "com.microsoft.QMoE"},
            LikeFirstInput);
  rules.Add({"Attention"}, InferStandardAttention);
  rules.Add({"com.microsoft.MultiHeadAttention"}, InferMultiHeadAttention);
  rules.Add({"com.microsoft.GroupQueryAttention"}, InferGroupQueryAttention);
  rules.Add({"com.microsoft.Attention"}, [](Inference& ctx) { ProjectedAttention(ctx, 4); });
  rules.Add({"com.microsoft.QAttention"}, [](Inference& ctx) { ProjectedAttention(ctx, 8); });
  rules.Add({"com.microsoft.BiasSplitGelu"}, InferBiasSplitGelu);
}

}  // namespace ortopt
