#include "passes/fuse/generation.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "graph/infer.h"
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
    const bool maps = node->Is("Cast") || (node->understood() && node->op().traits.elementwise &&
                                           std::ranges::all_of(node->inputs().subspan(1), is_number));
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
  if (!CanUpdateCache(attention)) return "something else reads the cache first";
  if (!pattern || !pattern->causal) return "the mask is not proved causal";
  if (!pattern->padding || !IsGiven(pattern->padding)) return "no attention mask gives the length of the cache";
  if (attention.head_size() % kHeadSizeMultiple != 0) return "the head size is not a multiple of 8";
  if (pattern->window != 0 && !target.Has(Capability::kGroupQueryWindowCountsSelf)) {
    return "the target's releases disagree on the size of a sliding window";
  }
  if (attention.softcap != 0 && !target.Has(Capability::kGroupQuerySoftcap)) return "the target cannot cap the scores";
  return "";
}

// The length of axis 1, as int64 of rank 1. Read from the tensor itself: inference may know it as past + new tokens,
// which no longer holds.
Value* Width(Value* tensor, Rewriter& rw) { return rw.Add("Gather", {rw.Add("Shape", {tensor}), rw.IntList({1})}); }

Value* AsInt32(Value* value, Rewriter& rw) {
  return rw.Add("Cast", {value}, {{"to", static_cast<int64_t>(DType::kInt32)}});
}

// The mask from which LowerToGroupQuery built the node's total length.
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
  for (const Dim size : *sizes)
    parts.push_back(size == length ? rw.Add("Sub", {Width(mask, rw), added}) : shapes.List({{size}}));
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
  if (const std::string_view why = WhyNotGroupQuery(attention, pattern, rw); !why.empty()) {
    // The block is then lowered in another way, which would hide a declined rewrite.
    std::vector<std::string>& notes = rw.report().notes;
    const std::string note = absl::StrCat("a block is not GroupQueryAttention: ", why);
    if (std::ranges::count(notes, note) == 0) notes.push_back(note);
    return Outcome::kNoMatch;
  }
  AttentionParts parts(attention, rw);
  const auto& [keys, values] = *attention.cache;
  Value* query = parts.BuildMerged(attention.query);
  Value* key = parts.BuildMerged(AttentionParts::Added(*keys));
  Value* value = parts.BuildMerged(AttentionParts::Added(*values));
  if (!query || !key || !value) return parts.Finish(nullptr, true);

  Value* tokens = rw.Add("ReduceSum", {AsInt32(pattern->padding, rw)}, {{"axes", Ints{1}}, {"keepdims", int64_t{0}}});
  Value* last_positions = rw.Add("Sub", {tokens, rw.Scalar(DType::kInt32, 1)});
  Value* total = AsInt32(rw.Add("Squeeze", {Width(pattern->padding, rw)}, {{"axes", Ints{0}}}), rw);
  // The kernel caps as softcap * tanh(scores / softcap).
  const double scale = attention.softcap != 0 ? attention.scale * attention.softcap : attention.scale;
  Attributes attributes = {
      {"num_heads", attention.heads()}, {"kv_num_heads", attention.key_heads()}, {"scale", static_cast<float>(scale)}};
  if (attention.softcap != 0) attributes.push_back({"softcap", static_cast<float>(attention.softcap)});
  if (pattern->window != 0) attributes.push_back({"local_window_size", pattern->window});
  const Node& fused =
      rw.AddNode(kGroupQuery, {query, key, value, keys->input(0), values->input(0), last_positions, total},
                 std::move(attributes), 3);
  return parts.Finish(fused.output(), true, true);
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
