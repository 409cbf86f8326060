// The attention operators: the standard one as specified, and ONNX Runtime's as its CPU kernels compute them. B is the
// batch, H the heads, S the new tokens, T all tokens and D the size of a head.
#include <array>
#include <limits>

#include "absl/status/status_macros.h"
#include "passes/repair/lowerings.h"

namespace ortopt {
namespace {

constexpr int64_t kEnd = Builder::kEnd;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLowest = std::numeric_limits<float>::lowest();

// [B, S, H * D] to [B, H, S, D].
Value* SplitHeads(Builder& b, Value* x, Size heads) {
  Value* head_size = b.Op("Div", {b.SizeOf(x, 2), b.List({heads})});
  return b.Transpose(b.Reshape(x, {0, 0, heads, head_size}), {0, 2, 1, 3});
}

Value* JoinHeads(Builder& b, Value* x) {
  Value* heads = b.SizeOf(x, 1);
  Value* hidden = b.Mul(heads, b.SizeOf(x, 3));
  return b.Reshape(b.Transpose(x, {0, 2, 1, 3}), {0, 0, hidden});
}

struct Attention {
  Value* query;  // [B, H, S, D]
  Value* key;    // [B, H or fewer, T, D]
  Value* value;
  Value* mask = nullptr;              // Added to the scores.
  Value* sink = nullptr;              // [H]: one more logit in each softmax, whose weight is then dropped.
  bool mask_may_be_infinite = false;  // A row that such a mask hides entirely gives zeros.
};

// Gives [B, H, S, D]. Computes in float, where the lowest mask value and large scores fit.
Value* Attend(Builder& b, const Node& node, const Attention& in) {
  Value* query = b.Widen(in.query);
  if (const double scale = node.GetFloat("scale").value_or(0); scale != 0) {
    query = b.Scale(query, scale);
  } else {
    query = b.Op("Div", {query, b.Op("Sqrt", {b.CastLike(b.SizeOf(query, 3), query)})});
  }
  // The heads of a group become rows of one matrix, so that keys and values are not repeated.
  Value* heads = b.SizeOf(query, 1);
  Value* groups = b.SizeOf(in.key, 1);
  Value* tokens = b.SizeOf(query, 2);
  const bool grouped = !heads->facts().contents || heads->facts().contents != groups->facts().contents;
  Value* rows = b.Mul(tokens, b.Op("Div", {heads, groups}));
  const auto fold = [&](Value* x) { return grouped ? b.Reshape(x, {0, groups, rows, 0}) : x; };
  const auto unfold = [&](Value* x) { return grouped ? b.Reshape(x, {0, heads, tokens, 0}) : x; };

  Value* scores = unfold(b.Op("MatMul", {fold(query), b.Transpose(b.Widen(in.key), {0, 1, 3, 2})}));
  if (const double cap = node.GetFloat("softcap").value_or(0); cap > 0) {
    scores = b.Scale(b.Op("Tanh", {b.Scale(scores, 1 / cap)}), cap);
  }
  scores = b.Add(scores, b.Widen(node.FindInput("attention_bias")));
  scores = b.Add(scores, b.CastLike(in.mask, scores));
  if (in.sink) {
    Value* column = b.Reshape(b.Widen(in.sink), {-1, 1, 1});
    scores = b.Concat({scores, b.Op("Expand", {column, b.List({b.SizeOf(query, 0), heads, tokens, 1})})}, 3);
  }
  Value* weights = b.Op("Softmax", {scores}, {{"axis", int64_t{-1}}});
  if (in.sink) weights = b.Slice(weights, 3, 0, -1);
  if (in.mask && in.mask_may_be_infinite) {
    Value* highest = b.Op("ReduceMax", {in.mask}, {{"axes", Ints{-1}}});
    Value* all_hidden = b.Op("Equal", {highest, b.Number(highest, -kInfinity)});
    weights = b.Op("Where", {all_hidden, b.Number(weights, 0), weights});
  }
  return b.CastLike(unfold(b.Op("MatMul", {fold(weights), b.Widen(in.value)})), in.query);
}

// Where a padding mask hides a key, as [B, 1, S or 1, T].
absl::StatusOr<Value*> HiddenKeys(Builder& b, Value* mask, Value* keys, Value* batch) {
  const int rank = mask->rank().value_or(0);
  if (rank < 1 || rank > 3) return Unsupported("the rank of its mask is not known to be 1, 2 or 3");
  mask = b.Cast(mask, DType::kInt64);
  if (rank > 1) return b.Unsqueeze(b.Op("Less", {mask, b.Scalar(DType::kInt64, 1)}), rank == 2 ? Ints{1, 2} : Ints{1});
  // Each row's end, and then perhaps each row's start.
  Value* bounds = b.Slice(b.Concat({mask, b.Scale(mask, 0)}, 0), 0, 0, b.Add(batch, batch));
  Value* ends = b.Reshape(b.Slice(bounds, 0, 0, batch), {-1, 1, 1, 1});
  Value* starts = b.Reshape(b.Slice(bounds, 0, batch, kEnd), {-1, 1, 1, 1});
  return b.Op("Or", {b.Op("Not", {b.Op("Less", {keys, ends})}), b.Op("Less", {keys, starts})});
}

// The mask of Attention and MultiHeadAttention, or null. `in.key` includes the past.
absl::StatusOr<Value*> BuildMask(Builder& b, const Node& node, const Attention& in, Value* padding, Value* past_key) {
  Value* total = b.SizeOf(in.key, 2);
  Value* keys = b.Count(total);
  Value* zero = b.Scalar(DType::kFloat, 0);
  Value* mask = nullptr;
  if (padding) {
    ABSL_ASSIGN_OR_RETURN(Value * hidden, HiddenKeys(b, padding, keys, b.SizeOf(in.query, 0)));
    mask = b.Op("Where", {hidden, b.Scalar(DType::kFloat, node.GetFloat("mask_filter_value").value_or(0)), zero});
  }
  if (node.GetInt("unidirectional") == 0) return mask;

  // Without a past, a lone query sees every key, and several are aligned with the first keys.
  Value* tokens = b.SizeOf(in.query, 2);
  Value* offset =
      past_key ? b.SizeOf(past_key, 2) : b.Op("Where", {b.Op("Equal", {tokens, b.List({1})}), total, b.List({0})});
  Value* future = b.Op("Greater", {keys, b.Unsqueeze(b.Add(b.Count(tokens), offset), {1})});
  return b.Op("Where", {future, b.Scalar(DType::kFloat, kLowest), mask ? mask : zero});
}

// One of the parts that are packed along `axis`, which is dropped.
Value* Unpack(Builder& b, Value* packed, int index, int axis) {
  return b.Gather(packed, b.Scalar(DType::kInt64, index), axis);
}

// MultiHeadAttention's query, key and value, each [B, H, tokens, D] and with its part of the bias.
absl::StatusOr<Attention> ReadOperands(Builder& b, const Node& node) {
  const int64_t heads = node.GetInt("num_heads").value_or(1);
  Value* bias = node.FindInput("bias");
  Value* start = b.List({0});
  std::array<Value*, 3> parts = {};
  for (int index = 0; index < 3; ++index) {
    const int slot = node.input(index) ? index : node.input(1) ? 1 : 0;
    Value* x = node.input(slot);
    if (!x->rank()) return Unsupported("the rank of '", x->name, "' is unknown");
    if (x->rank() == 5) x = b.Reshape(Unpack(b, x, index - slot, 3), {0, 0, -1});
    if (x->rank() == 3 && bias) {
      Value* end = b.Add(start, b.SizeOf(x, 2));
      x = b.Add(x, b.Slice(bias, 0, start, end));
      start = end;
    }
    parts[index] = x->rank() == 4 ? x : SplitHeads(b, x, heads);
  }
  return Attention{parts[0], parts[1], parts[2]};
}

Lowered LowerMultiHeadAttention(Node& node, Builder& b) {
  ABSL_RETURN_IF_ERROR(CheckOnly(node, 8, {"num_heads", "scale", "mask_filter_value", "unidirectional"}));
  if (node.GetInt("num_heads") <= 0) return Unsupported("num_heads must be positive");
  ABSL_ASSIGN_OR_RETURN(Attention in, ReadOperands(b, node));
  Value* past_key = node.FindInput("past_key");
  if (past_key) in.key = b.Concat({past_key, in.key}, 2);
  if (Value* past_value = node.FindInput("past_value")) in.value = b.Concat({past_value, in.value}, 2);
  ABSL_ASSIGN_OR_RETURN(in.mask, BuildMask(b, node, in, node.FindInput("key_padding_mask"), past_key));
  return Values{JoinHeads(b, Attend(b, node, in)), in.key, in.value};
}

// Attention and QAttention, from the projection to query, key and value on.
Lowered AttendToProjection(Node& node, Builder& b, Value* projected) {
  const int64_t heads = node.GetInt("num_heads").value_or(0);
  const Ints sizes = node.GetInts("qkv_hidden_sizes").value_or(Ints());
  if (heads <= 0) return Unsupported("num_heads must be positive");
  Value* hidden = sizes.empty() ? b.Op("Div", {b.SizeOf(projected, -1), b.List({3})}) : b.List({sizes[0]});
  Value* value_start = b.Add(hidden, hidden);
  Attention in = {SplitHeads(b, b.Slice(projected, 2, 0, hidden), heads),
                  SplitHeads(b, b.Slice(projected, 2, hidden, value_start), heads),
                  SplitHeads(b, b.Slice(projected, 2, value_start, kEnd), heads)};
  Value* past = node.FindInput("past");
  Value* past_key = past ? Unpack(b, past, 0, 0) : nullptr;
  if (past) {
    in.key = b.Concat({past_key, in.key}, 2);
    in.value = b.Concat({Unpack(b, past, 1, 0), in.value}, 2);
  }
  ABSL_ASSIGN_OR_RETURN(in.mask, BuildMask(b, node, in, node.FindInput("mask_index"), past_key));
  Value* output = JoinHeads(b, Attend(b, node, in));
  if (!node.output(1)) return Values{output};
  return Values{output, b.Concat({b.Unsqueeze(in.key, {0}), b.Unsqueeze(in.value, {0})}, 0)};
}

Lowered LowerAttention(Node& node, Builder& b) {
  ABSL_RETURN_IF_ERROR(
      CheckOnly(node, 6, {"num_heads", "scale", "mask_filter_value", "unidirectional", "qkv_hidden_sizes"}));
  return AttendToProjection(node, b, b.Add(b.Op("MatMul", {node.input(0), node.input(1)}), node.input(2)));
}

Lowered LowerQAttention(Node& node, Builder& b) {
  ABSL_RETURN_IF_ERROR(CheckOnly(node, 9, {"num_heads", "scale", "mask_filter_value", "unidirectional"}));
  Value* product = b.Op("MatMulInteger", {node.input(0), node.input(1), node.input(6), node.input(7)});
  Value* scale = b.Mul(node.input(3), node.input(4));
  return AttendToProjection(node, b, b.Add(b.Mul(b.CastLike(product, scale), scale), node.input(2)));
}

// Rotates the first 2 * half elements of each head of `x`, which is [B, H, S, D]. `positions` is [B or 1, S].
Value* Rotate(Builder& b, Value* x, Value* positions, Value* cos_cache, Value* sin_cache, Value* half,
              bool interleaved) {
  const auto look_up = [&](Value* cache) {
    return b.Unsqueeze(b.Slice(b.Gather(cache, positions, 0), 2, 0, half), {1});
  };
  Value* cos = look_up(cos_cache);
  Value* sin = look_up(sin_cache);
  Value* whole = b.Add(half, half);
  Value* real = interleaved ? b.Slice(x, 3, 0, whole, 2) : b.Slice(x, 3, 0, half);
  Value* imaginary = interleaved ? b.Slice(x, 3, 1, whole, 2) : b.Slice(x, 3, half, whole);
  Values parts = {b.Op("Sub", {b.Mul(real, cos), b.Mul(imaginary, sin)}),
                  b.Op("Add", {b.Mul(imaginary, cos), b.Mul(real, sin)})};
  if (interleaved) {
    parts = {b.Reshape(b.Concat({b.Unsqueeze(parts[0], {4}), b.Unsqueeze(parts[1], {4})}, 4), {0, 0, 0, whole})};
  }
  Value* rest = b.Slice(x, 3, whole, kEnd);
  if (rest->rank() != 4 || rest->shape()->back() != Dim(0)) parts.push_back(rest);
  return b.Concat(parts, 3);
}

Lowered LowerRotaryEmbedding(Node& node, Builder& b) {
  ABSL_RETURN_IF_ERROR(CheckOnly(node, 4, {"interleaved", "num_heads", "rotary_embedding_dim", "scale"}));
  Value* x = node.input(0);
  Value* positions = node.input(1);
  if (x->rank() < 3 || !positions->rank()) return Unsupported("the rank of its input or positions is unknown or wrong");
  const int64_t rotated = node.GetInt("rotary_embedding_dim").value_or(0);
  Value* half = rotated > 0 ? b.List({rotated / 2}) : b.SizeOf(node.input(2), 1);
  const bool joined = x->rank() == 3;
  if (joined) {
    const int64_t heads = node.GetInt("num_heads").value_or(0);
    x = SplitHeads(b, x, heads > 0 ? Size(heads) : Size(b.Op("Div", {b.SizeOf(x, 2), b.Add(half, half)})));
  }
  if (positions->rank() < 2) positions = b.Unsqueeze(b.Add(b.Count(b.SizeOf(x, 2)), positions), {0});
  x = Rotate(b, x, positions, node.input(2), node.input(3), half, node.GetInt("interleaved") == 1);
  return Values{joined ? JoinHeads(b, x) : x};
}

// Writes `fresh` into the cache at `positions`, which is [B, S]. The cache may be a buffer longer than `total`.
Value* WriteCache(Builder& b, Value* past, Value* fresh, Value* positions, Value* total) {
  if (!past) return fresh;
  Value* missing = b.Sub(total, b.SizeOf(past, 2));
  Value* zero = b.List({0});
  Value* cache = b.PadEnd(past, 4, 2, b.Op("Where", {b.Op("Less", {missing, zero}), zero, missing}));
  Value* indices = b.Op("Expand", {b.Unsqueeze(positions, {1, 3}), b.Op("Shape", {fresh})});
  return b.Op("ScatterElements", {cache, indices, fresh}, {{"axis", int64_t{2}}});
}

Attention ReadGroupedOperands(Builder& b, const Node& node, int64_t heads, int64_t groups) {
  if (node.input(1) && node.input(2)) {
    return {SplitHeads(b, node.input(0), heads), SplitHeads(b, node.input(1), groups),
            SplitHeads(b, node.input(2), groups)};
  }
  Value* packed = SplitHeads(b, node.input(0), heads + 2 * groups);
  return {b.Slice(packed, 1, 0, heads), b.Slice(packed, 1, heads, heads + groups),
          b.Slice(packed, 1, heads + groups, kEnd)};
}

// Hides the keys after each position, after each row's last token, and before the window.
Value* GroupedMask(Builder& b, const Node& node, Value* positions, Value* last, Value* total) {
  Value* keys = b.Count(total);
  Value* queries = b.Unsqueeze(positions, {1, 3});
  Value* hidden = b.Op("Or", {b.Op("Greater", {keys, queries}), b.Op("Greater", {keys, b.Unsqueeze(last, {2, 3})})});
  if (const int64_t window = node.GetInt("local_window_size").value_or(-1); window > 0) {
    hidden = b.Op("Or", {hidden, b.Op("Less", {keys, b.Sub(queries, b.List({window - 1}))})});
  }
  return b.Op("Where", {hidden, b.Scalar(DType::kFloat, kLowest), b.Scalar(DType::kFloat, 0)});
}

Lowered LowerGroupQueryAttention(Node& node, Builder& b) {
  ABSL_RETURN_IF_ERROR(CheckOnly(node, 12,
                                 {"num_heads", "kv_num_heads", "scale", "softcap", "do_rotary", "rotary_interleaved",
                                  "local_window_size", "smooth_softmax"}));
  const int64_t heads = node.GetInt("num_heads").value_or(0);
  const int64_t groups = node.GetInt("kv_num_heads").value_or(0);
  if (heads <= 0 || groups <= 0 || heads % groups != 0 || heads > INT32_MAX) {
    return Unsupported("kv_num_heads must divide num_heads");
  }
  Attention in = ReadGroupedOperands(b, node, heads, groups);

  // A first prompt starts at 0 in every row. Later tokens end at each row's own last position.
  Value* tokens = b.SizeOf(in.query, 2);
  Value* total = b.Reshape(b.Cast(node.FindInput("total_sequence_length"), DType::kInt64), {1});
  Value* last = b.Reshape(b.Cast(node.FindInput("seqlens_k"), DType::kInt64), {-1, 1});
  Value* first = b.Sub(b.Add(last, b.List({1})), tokens);
  first = b.Op("Where", {b.Op("Equal", {tokens, total}), b.List({0}), first});
  Value* positions = b.Add(first, b.Count(tokens));

  if (node.GetInt("do_rotary") == 1) {
    if (!node.input(7) || !node.input(8)) return Unsupported("it has do_rotary, and no cos_cache or sin_cache");
    Value* angles = node.Has("position_ids") ? node.FindInput("position_ids") : positions;
    for (Value** x : {&in.query, &in.key}) {
      *x = Rotate(b, *x, angles, node.input(7), node.input(8), b.SizeOf(node.input(7), 1),
                  node.GetInt("rotary_interleaved") == 1);
    }
  }
  Value* present_key = WriteCache(b, node.FindInput("past_key"), in.key, positions, total);
  Value* present_value = WriteCache(b, node.FindInput("past_value"), in.value, positions, total);
  in.key = b.Slice(present_key, 2, 0, total);
  in.value = b.Slice(present_value, 2, 0, total);
  in.mask = GroupedMask(b, node, positions, last, total);
  in.sink = node.FindInput("head_sink");
  if (!in.sink && node.GetInt("smooth_softmax") == 1) in.sink = b.Scalar(DType::kFloat, 0);
  return Values{JoinHeads(b, Attend(b, node, in)), present_key, present_value};
}

// The standard Attention's own mask, in float. From opset 24 one that is too short hides the remaining keys.
absl::StatusOr<Value*> ReadStandardMask(Builder& b, const Node& node, Value* total) {
  Value* mask = node.FindInput("attn_mask");
  if (!mask) return mask;
  Value* hidden = b.Scalar(DType::kFloat, -kInfinity);
  mask = mask->dtype() == DType::kBool ? b.Op("Where", {mask, b.Scalar(DType::kFloat, 0), hidden}) : b.Widen(mask);
  Value* missing = b.Sub(total, b.SizeOf(mask, -1));
  if (node.op().signature->since_version < 24 || missing->facts().contents == std::vector<Dim>{0}) return mask;
  if (mask->rank() < 1) return Unsupported("the rank of its mask is unknown");
  std::vector<Size> pads(2 * static_cast<size_t>(*mask->rank()), 0);
  pads.back() = missing;
  return b.Op("Pad", {mask, b.List(pads), b.CastLike(hidden, mask)});
}

// ONNX's function body gives NaN for a row whose keys are all hidden, and repeats grouped keys.
Lowered LowerStandardAttention(Node& node, Builder& b) {
  if (node.output(3) && !node.output(3)->uses().empty()) return Unsupported("its qk_matmul_output is used");
  if (!node.input(0)->rank()) return Unsupported("the rank of its query is unknown");
  const bool joined = node.input(0)->rank() == 3;
  if (joined && (node.GetInt("q_num_heads") < 1 || node.GetInt("kv_num_heads") < 1)) {
    return Unsupported("it does not give its numbers of heads");
  }
  const auto operand = [&](size_t slot, std::string_view heads) {
    return joined ? SplitHeads(b, node.input(slot), node.GetInt(heads).value_or(1)) : node.input(slot);
  };
  Attention in = {operand(0, "q_num_heads"), operand(1, "kv_num_heads"), operand(2, "kv_num_heads")};
  Value* past_key = node.FindInput("past_key");
  if (past_key) in.key = b.Concat({past_key, in.key}, 2);
  if (Value* past_value = node.FindInput("past_value")) in.value = b.Concat({past_value, in.value}, 2);

  Value* total = b.SizeOf(in.key, 2);
  ABSL_ASSIGN_OR_RETURN(in.mask, ReadStandardMask(b, node, total));
  Value* keys = b.Count(total);
  const auto hide = [&](Value* where) {
    Value* rest = in.mask ? in.mask : b.Scalar(DType::kFloat, 0);
    in.mask = b.Op("Where", {where, b.Number(rest, -kInfinity), rest});
  };
  Value* lengths = node.input(6) ? b.Reshape(node.input(6), {-1, 1, 1, 1}) : nullptr;
  if (lengths) hide(b.Op("Not", {b.Op("Less", {keys, lengths})}));
  in.mask_may_be_infinite = in.mask != nullptr;
  if (node.GetInt("is_causal") != 0) {
    Value* tokens = b.SizeOf(in.query, 2);
    Value* offset = past_key ? b.SizeOf(past_key, 2) : lengths ? b.Sub(lengths, tokens) : nullptr;
    hide(b.Op("Greater", {keys, b.Add(b.Unsqueeze(b.Count(tokens), {1}), offset)}));
  }
  Value* output = Attend(b, node, in);
  return Values{joined ? JoinHeads(b, output) : output, in.key, in.value};
}

constexpr auto kLowerings = std::to_array<NamedLowering>({
    {"Attention", LowerStandardAttention},
    {"com.microsoft.Attention", LowerAttention},
    {"com.microsoft.GroupQueryAttention", LowerGroupQueryAttention},
    {"com.microsoft.MultiHeadAttention", LowerMultiHeadAttention},
    {"com.microsoft.QAttention", LowerQAttention},
    {"com.microsoft.RotaryEmbedding", LowerRotaryEmbedding},
});

}  // namespace

std::span<const NamedLowering> AttentionLowerings() { return kLowerings; }

Lowered MendAttention(Node& node, Builder& b) {
  if (!node.Is("com.microsoft.Attention") || node.input(2)) return Values();
  Values inputs = InputsOf(node);
  inputs.resize(std::max<size_t>(inputs.size(), 3));
  inputs[2] = b.Op("Expand", {b.Number(inputs[1], 0), b.SizeOf(inputs[1], 1)});
  return b.Copy(node, inputs);
}

}  // namespace ortopt
