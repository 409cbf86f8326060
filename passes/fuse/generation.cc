#include "passes/fuse/generation.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "passes/emit.h"
#include "passes/fuse/attention_parts.h"
#include "passes/match.h"

namespace ortopt {
namespace {

constexpr std::string_view kGroupQuery = "com.microsoft.GroupQueryAttention";
constexpr int64_t kHeadSizeMultiple = 8;

// Whether the mask is the caller's, element by element. One that is computed from positions, such as a window, need
// not be ones followed by zeros.
bool IsGiven(const Value* mask) {
  const auto is_number = [](const Value* value) { return SingleNumber(value).has_value(); };
  for (const Node* node = mask->producer(); node; node = node->input(0)->producer()) {
    const bool maps = node->understood() && node->op().traits.elementwise &&
                      std::ranges::all_of(node->inputs().subspan(1), is_number);
    if (!maps && MovementOf(*node) == Movement::kNone) return false;
  }
  return true;
}

// Empty if the kernel computes the block.
std::string_view WhyNotGroupQuery(const Attention& attention, const std::optional<MaskPattern>& pattern, Rewriter& rw) {
  const Target& target = rw.target();
  if (!rw.CanEmit(kGroupQuery, attention.dtype) || !target.Has(Capability::kGroupQueryAttention)) {
    return "the target lacks a kernel that is right";
  }
  if (attention.cache && !CanUpdateCache(attention)) return "something else reads the cache first";
  if (!pattern || !pattern->causal) return "the mask is not proved causal";
  if (!pattern->padding || !IsGiven(pattern->padding)) return "no attention mask gives the length of the cache";
  if (attention.head_size() % kHeadSizeMultiple != 0) return "the head size is not a multiple of 8";
  if (pattern->window != 0 && !target.Has(Capability::kGroupQueryWindowCountsSelf)) {
    return "the target's releases disagree on the size of a sliding window";
  }
  if (attention.softcap != 0 && !target.Has(Capability::kGroupQuerySoftcap)) return "the target cannot cap the scores";
  return "";
}

// A block that falls short is lowered in another way, which would hide a declined rewrite. So the reason is a note.
bool SuitsGroupQuery(const Attention& attention, const std::optional<MaskPattern>& pattern, Rewriter& rw) {
  const std::string_view why = WhyNotGroupQuery(attention, pattern, rw);
  if (why.empty()) return true;
  std::vector<std::string>& notes = rw.report().notes;
  const std::string note = absl::StrCat("a block is not GroupQueryAttention: ", why);
  if (std::ranges::count(notes, note) == 0) notes.push_back(note);
  return false;
}

// The length of axis 1, as int64 of rank 1. Read from the tensor itself: inference may know it as past + new tokens,
// which no longer holds.
Value* Width(Value* tensor, Rewriter& rw) { return rw.Add("Gather", {rw.Add("Shape", {tensor}), rw.IntList({1})}); }

// What a block does to its keys, or to its values. Each is [batch, heads, tokens, size].
struct CacheUpdate {
  Value* past;
  View added;
  Value* present;
};

CacheUpdate UpdateBy(const Node& concat) { return {concat.input(0), AttentionParts::Added(concat), concat.output()}; }

// Null if its operands cannot be built.
const Node* AddGroupQuery(const Attention& attention, const MaskPattern& pattern, const CacheUpdate& keys,
                          const CacheUpdate& values, AttentionParts& parts, Rewriter& rw) {
  Value* query = parts.BuildMerged(attention.query);
  Value* key = parts.BuildMerged(keys.added);
  Value* value = parts.BuildMerged(values.added);
  if (!query || !key || !value) return nullptr;

  Value* tokens =
      rw.Add("ReduceSum", {AddCast(pattern.padding, DType::kInt32, rw)}, {{"axes", Ints{1}}, {"keepdims", int64_t{0}}});
  Value* last_positions = rw.Add("Sub", {tokens, rw.Scalar(DType::kInt32, 1)});
  Value* total = AddCast(rw.Add("Squeeze", {Width(pattern.padding, rw)}, {{"axes", Ints{0}}}), DType::kInt32, rw);
  // The kernel caps as softcap * tanh(scores / softcap).
  const double scale = attention.softcap != 0 ? attention.scale * attention.softcap : attention.scale;
  Attributes attributes = {
      {"num_heads", attention.heads()}, {"kv_num_heads", attention.key_heads()}, {"scale", static_cast<float>(scale)}};
  if (attention.softcap != 0) attributes.push_back({"softcap", static_cast<float>(attention.softcap)});
  if (pattern.window != 0) attributes.push_back({"local_window_size", pattern.window});
  return &rw.AddNode(kGroupQuery, {query, key, value, keys.past, values.past, last_positions, total},
                     std::move(attributes), 3);
}

// An operand of the standard Attention as [batch, heads, tokens, size], if its heads and size are constant.
std::optional<View> HeadsOf(const Node& node, int slot) {
  Value& operand = *node.input(slot);
  const Shape shape = operand.shape().value_or(Shape());
  if (shape.size() == 4) {
    return shape[1].constant() > 0 && shape[3].constant() > 0 ? std::optional(TraceHeads(operand)) : std::nullopt;
  }
  const int64_t heads = node.GetInt(slot == 0 ? "q_num_heads" : "kv_num_heads").value_or(0);
  if (shape.size() != 3 || heads < 1 || shape[2].constant() < 1 || shape[2].offset() % heads != 0) return std::nullopt;
  return View{&operand,
              Layout::Of({{shape[0], shape[1], heads, shape[2].offset() / heads}}).Transposed({{0, 2, 1, 3}})};
}

// The operator appends to the cache itself, or a Concat before it does.
std::optional<CacheUpdate> FindUpdate(const Node& node, int slot) {
  if (Value* past = node.FindInput(slot == 1 ? "past_key" : "past_value")) {
    const std::optional<View> added = HeadsOf(node, slot);
    return added && node.output(slot) ? std::optional<CacheUpdate>({past, *added, node.output(slot)}) : std::nullopt;
  }
  const Node* concat = ProducedBy(node.input(slot), "Concat");
  const bool appends = concat && concat->inputs().size() == 2 && &concat->graph() == &node.graph() &&
                       concat->input(1)->rank() == 4 && NormalizeAxis(*concat->GetInt("axis"), 4) == 2;
  // Without a past of its own, the operator aligns a causal mask with the first key.
  if (!appends || !HeadsOf(node, slot) || node.output(slot) || node.GetInt("is_causal") != 0) return std::nullopt;
  return UpdateBy(*concat);
}

// Releases cap the scores before or after masking, so a cap is not plain.
bool IsPlainAttention(const Node& node) {
  const auto is_plain = [&](const Attribute& attribute) {
    const std::string& name = attribute.name;
    if (name == "softcap") return node.GetFloat(name) == 0;
    return name == "scale" || name == "is_causal" || name.ends_with("_num_heads") || name == "softmax_precision" ||
           name == "qk_matmul_output_mode";
  };
  return std::ranges::all_of(node.attributes(), is_plain) && node.GetFloat("scale").value_or(1) > 0 && node.output() &&
         node.output()->shape() && !node.output(3) && !node.FindInput("nonpad_kv_seqlen");
}

struct StandardBlock {
  Attention attention;
  CacheUpdate keys;
  CacheUpdate values;
};

// A standard Attention that appends one key and one value to a cache for each query.
std::optional<StandardBlock> ReadStandardBlock(Node& node) {
  const std::optional<View> query = IsPlainAttention(node) ? HeadsOf(node, 0) : std::nullopt;
  const std::optional<CacheUpdate> keys = query ? FindUpdate(node, 1) : std::nullopt;
  const std::optional<CacheUpdate> values = keys ? FindUpdate(node, 2) : std::nullopt;
  if (!values || keys->present == values->present || keys->present->rank() != 4) return std::nullopt;
  const Shape& present = *keys->present->shape();
  Shape added = query->layout.shape();
  added[1] = keys->added.layout.size(1);
  const DType dtype = node.output()->dtype();
  if (keys->added.layout.shape() != added || values->added.layout.shape() != added || !present[1].is_constant() ||
      values->present->dtype() != dtype) {
    return std::nullopt;
  }

  Attention attention{.product = &node, .dtype = dtype, .query = *query};
  attention.key = {keys->present, Layout::Of(present)};
  attention.value = {values->present, Layout::Of(present)};
  attention.scale = node.GetFloat("scale").value_or(1 / std::sqrt(attention.head_size()));
  if (!node.FindInput("past_key")) attention.cache = {keys->present->producer(), values->present->producer()};
  if (Value* mask = node.FindInput("attn_mask")) {
    attention.mask = {mask->dtype() == DType::kBool
                          ? MaskTerm{MaskTerm::Kind::kKeepWhere, mask, -HUGE_VAL, attention.scores_shape()}
                          : MaskTerm{MaskTerm::Kind::kAdd, mask, 1, attention.scores_shape()}};
  }
  return StandardBlock{std::move(attention), *keys, *values};
}

// The mask from which AddGroupQuery built the node's total length.
Value* MaskOf(const Node& group_query) {
  const Value* value = group_query.FindInput("total_sequence_length");
  for (const std::string_view op : {"Cast", "Squeeze", "Gather", "Shape"}) {
    const Node* node = ProducedBy(value, op);
    if (!node) return nullptr;
    if (op == "Shape") return node->input(0);
    value = node->input(0);
  }
  return nullptr;
}

Outcome ReadLengthFromMask(Node& shape, Rewriter& rw) {
  const Value& past = *shape.input(0);
  const std::optional<std::vector<Dim>>& sizes = shape.output()->facts().contents;
  if (!past.is_input() || past.rank() != 4 || !sizes) return Outcome::kNoMatch;
  const auto reader = std::ranges::find_if(past.uses(), [](const Use& use) { return use.node->Is(kGroupQuery); });
  const Dim length = (*past.shape())[2];
  if (reader == past.uses().end() || length.is_constant() || std::ranges::count(*sizes, length) == 0) {
    return Outcome::kNoMatch;
  }
  Value* mask = MaskOf(*reader->node);
  if (!mask) return Outcome::kNoMatch;
  while (ProducedBy(mask, "Cast")) mask = mask->producer()->input(0);

  ShapeBuilder shapes(rw);
  shapes.StartAfresh(true);
  shapes.AddSource(*mask);
  Value* added = shapes.List({{(*reader->node->input(0)->shape())[1]}});
  if (!added) return rw.Decline("the number of new tokens is not known here");
  std::vector<Value*> parts;
  for (const Dim size : *sizes) {
    parts.push_back(size == length ? rw.Add("Sub", {Width(mask, rw), added}) : shapes.List({{size}}));
  }
  if (std::ranges::count(parts, nullptr) > 0) return rw.Decline("the cache's other sizes are not known here");
  return rw.Replace(shape.output(), rw.Add("Concat", std::move(parts), {{"axis", int64_t{0}}}));
}

// Whether each position of the output depends only on the same position of the first input.
bool WorksByPosition(const Node& node) {
  const auto is_shared = [](const Value* operand) { return !operand || (operand->constant() && operand->rank() <= 1); };
  const std::span<Value* const> others = node.inputs().subspan(std::min<size_t>(1, node.inputs().size()));
  if (node.Is("com.microsoft.MatMulNBits") || node.Is("com.microsoft.DynamicQuantizeMatMul")) return true;
  if (node.Is("MatMul")) return node.input(1)->rank() == 2;
  if (node.Is("com.microsoft.FusedMatMul")) return node.input(1)->rank() == 2 && node.GetInt("transA") == 0;
  return node.understood() && node.op().traits.elementwise && std::ranges::all_of(others, is_shared);
}

// Slices the earliest value from which output `slot` is computed position by position, in each branch that gives it.
void SliceLastPosition(Graph& graph, int slot, PassContext& context) {
  Use reader{&graph.sink(), slot};
  const auto read = [&] { return reader.node->input(reader.slot); };
  while (read()->has_one_use() && read()->producer() && &read()->graph() == &graph) {
    Node& node = *read()->producer();
    if (node.Is("If")) {
      for (Graph* branch : node.Subgraphs()) SliceLastPosition(*branch, read()->output_slot(), context);
      reader.node = nullptr;
      break;
    }
    const int data_slot = node.Is("Add") && node.input(0)->constant() && node.input(0)->rank() == 1 ? 1 : 0;
    if (!(data_slot == 1 || WorksByPosition(node)) || node.input(data_slot)->rank() != 3) break;
    reader = {&node, data_slot};
  }
  if (auto& declared = graph.output_ports[slot].declared.shape; declared && declared->size() == 3) (*declared)[1] = {};
  if (!reader.node) return;

  const Rule rule{"last-position", {}, [&](Node& root, Rewriter& rw) {
                    const Attributes last = {
                        {"starts", Ints{-1}}, {"ends", Ints{DimPool::kMaxSize}}, {"axes", Ints{1}}};
                    root.SetInput(reader.slot, rw.Add("Slice", {read()}, last));
                    return Outcome::kRewritten;
                  }};
  Rewriter(graph.model(), context).Apply(rule, *reader.node);
}

}  // namespace

Outcome LowerToGroupQuery(const Attention& attention, Rewriter& rw) {
  if (!attention.cache || attention.rows_are_heads) return Outcome::kNoMatch;
  const std::optional<MaskPattern> pattern = ProveMaskPattern(attention, rw);
  if (!SuitsGroupQuery(attention, pattern, rw)) return Outcome::kNoMatch;
  AttentionParts parts(attention, rw);
  const Node* fused = AddGroupQuery(attention, *pattern, UpdateBy(*attention.cache->keys),
                                    UpdateBy(*attention.cache->values), parts, rw);
  return parts.Finish(fused ? fused->output() : nullptr, true, true);
}

Outcome LowerStandardToGroupQuery(Node& node, Rewriter& rw) {
  const std::optional<StandardBlock> block = ReadStandardBlock(node);
  if (!block) return Outcome::kNoMatch;
  const auto& [attention, keys, values] = *block;
  std::optional<MaskPattern> pattern = ProveMaskPattern(attention, rw);
  if (pattern && node.GetInt("is_causal") != 0) pattern->causal = true;
  if (!SuitsGroupQuery(attention, pattern, rw)) return Outcome::kNoMatch;

  AttentionParts parts(attention, rw);
  const Node* fused = AddGroupQuery(attention, *pattern, keys, values, parts, rw);
  Value* result = fused ? fused->output() : nullptr;
  if (node.output()->rank() == 4) {
    const Shape by_token = {attention.batch(), attention.queries(), attention.heads(), attention.head_size()};
    result = parts.shapes().View(result, Layout::Of(by_token).Transposed({{0, 2, 1, 3}}));
  }
  if (!result) return rw.Decline("the sizes of its operands cannot be computed here");
  const Outcome outcome = rw.Replace(node.output(), result, SameShape::kByConstruction);
  if (outcome != Outcome::kRewritten) return outcome;
  // Only now is the node no reader of the cache.
  for (const auto& [present, slot] : {std::pair(keys.present, 1), std::pair(values.present, 2)}) {
    if (!present->removed()) rw.Replace(present, fused->output(slot), SameShape::kByConstruction);
  }
  return outcome;
}

std::vector<Rule> CacheLengthRules() { return {{"cache-length", {"Shape"}, ReadLengthFromMask}}; }

absl::Status KeepLastLogits::Run(Model& model, const Options& options, PassContext& context) {
  Graph& graph = model.graph();
  std::vector<std::string> names;
  for (const OutputPort& port : graph.output_ports) names.push_back(port.name);
  const auto slot = static_cast<int>(std::ranges::find(names, options.output) - names.begin());
  if (slot == std::ssize(names)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the model has no output '", options.output, "'; ", Suggest(options.output, names)));
  }
  const Value& logits = *graph.outputs()[slot];
  if (logits.rank() != 3) {
    return absl::InvalidArgumentError(absl::StrCat("output '", options.output, "' is ", ToString(logits.facts()),
                                                   ", not [batch, tokens, vocabulary]"));
  }
  if (ProvedLessOrEqual((*logits.shape())[1], 1)) return absl::OkStatus();
  SliceLastPosition(graph, slot, context);
  InferModel(model);
  return absl::OkStatus();
}

}  // namespace ortopt
