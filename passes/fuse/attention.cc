// Recognises attention by walking outward from its Softmax, carrying layouts instead of matching nodes.
#include "passes/fuse/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/status/status_macros.h"
#include "passes/emit.h"
#include "passes/fuse/attention_scores.h"
#include "passes/match.h"

namespace ortopt {
namespace {

// How far BatchSizes looks for the tensor that queries or values were rearranged from.
constexpr int kMaxOperandSteps = 64;

// The shape of the block's output if no mask enlarges the scores, as one might whose sizes come from another input.
// FollowOutput must then prove that none does.
absl::StatusOr<Shape> UnenlargedOutput(const ScoreStart& start, Attention& attention) {
  const Shape& scores = *start.product->output()->shape();
  Shape output = *attention.product->output()->shape();
  if (HoldSameMatrices(scores, start.frame)) return output;
  const auto is_possible = [](Dim own, Dim broadcast) { return own == broadcast || !broadcast.is_constant(); };
  const bool is_reshaped = start.is_reshaped || start.frame != attention.product->input(0)->shape();
  // The second product takes as many keys as there are values.
  const bool keeps_keys =
      scores.back() == start.frame.back() || scores.back() == attention.product->input(1)->shape()->end()[-2];
  if (is_reshaped || output.size() != scores.size() || !std::ranges::equal(scores, start.frame, is_possible) ||
      !keeps_keys) {
    return Objection("its mask enlarges the scores from %s to %s", ToString(scores), ToString(start.frame));
  }
  for (MaskTerm& term : attention.mask) term.frame = scores;
  std::copy(scores.begin(), scores.end() - 1, output.begin());
  return output;
}

bool Rearranges(const Node& node) {
  const Movement movement = MovementOf(node);
  // What is an output must be computed anyway, so start from there.
  return movement != Movement::kNone && movement != Movement::kSelect && !node.output()->IsOutput();
}

// Traces an operand of a product, and multiplies `scale`, if given, by the scalar factors on the way.
View TraceOperand(Value& operand, double* scale, int& num_factors, bool through_selections) {
  const View view = TraceView(operand, [&](const Node& node) {
    if (IsFloatCast(node)) return IsLosslessCast(node.input(0)->dtype(), node.output()->dtype());
    if (MovementOf(node) == Movement::kSelect) return through_selections;
    const std::optional<Scaled> scaled = scale ? AsScaled(&node) : std::nullopt;
    return Rearranges(node) || (scaled && scaled->x == MovedInput(node) && !node.output()->IsOutput());
  });
  for (const Value* value = &operand; value != view.source; value = MovedInput(*value->producer())) {
    if (const std::optional<Scaled> scaled = AsScaled(value->producer())) *scale *= scaled->scale, ++num_factors;
  }
  return view;
}

// Broadcasts the axes before the last two, as MatMul does.
bool Broadcast(View& view, Shape shape) {
  std::ranges::copy(std::span<const Dim>(view.layout.shape()).last(2), shape.end() - 2);
  const std::optional<Layout> expanded = view.layout.Expanded(shape);
  return expanded && (view.layout = *expanded, true);
}

// Any split of the batch axes into (batch, heads) computes the same. This looks for the one that moves no data.
int64_t CountHeads(const Layout& query, const Layout& key) {
  if (query.rank() == 2) return 1;
  const int axis = query.rank() - 3;
  const Dim size = query.size(axis);
  const bool groups_have_an_axis = axis > 1 && !key.axes[axis].empty() && key.axes[axis].front().repeats();
  if (groups_have_an_axis) return (query.size(axis - 1) * size).constant().value_or(1);
  if (axis > 0 && size.is_constant()) return size.offset();
  if (query.axes[axis].size() > 1) return query.axes[axis].back().size.constant().value_or(1);
  if (size.is_constant()) return size.offset();
  return size.offset() == 0 && size.terms().size() == 1 ? size.terms()[0].coefficient : 1;
}

bool SplitHeads(View& view, Dim batch, int64_t heads) {
  const int rank = view.layout.rank();
  const Shape shape = {batch, heads, view.layout.size(rank - 2), view.layout.size(rank - 1)};
  const std::optional<Layout> split = view.layout.Reshaped(shape);
  return split && (view.layout = *split, true);
}

bool RowsAreHeads(const View& query) {
  const Factors& rows = query.layout.axes[2];
  const Dim head_size = query.layout.size(3);
  if (rows.size() > 1) return rows.front().stride == head_size;
  const bool adjacent = !rows.empty() && rows[0].stride == head_size;
  return adjacent && std::ranges::count(*query.source->shape(), rows[0].size) == 0;
}

absl::Status SplitIntoHeads(Attention& attention, const Shape& scores, const Shape& output) {
  const auto count_matrices = [](const Shape& shape) { return ElementCount(std::span(shape).first(shape.size() - 2)); };
  if (count_matrices(output) != count_matrices(scores) || !Broadcast(attention.query, scores) ||
      !Broadcast(attention.key, scores) || !Broadcast(attention.value, output)) {
    return Objection("queries, keys and values are not proved to have one batch size");
  }
  const int64_t heads = CountHeads(attention.query.layout, attention.key.layout);
  const std::optional<Dim> batch = heads > 0 ? ExactDiv(count_matrices(scores), heads) : std::nullopt;
  for (View* view : {&attention.query, &attention.key, &attention.value}) {
    const std::string& name = view->source->name;
    if (!batch || !SplitHeads(*view, *batch, heads)) return Objection("'%s' cannot be split into heads", name);
    if (view->layout.size(3).constant() < 1) return Objection("the head size of '%s' is not constant", name);
  }
  attention.repeats_keys = ShareKeyHeads(attention.key, attention.value);
  attention.rows_are_heads = RowsAreHeads(attention.query);
  return absl::OkStatus();
}

absl::Status TraceOperands(Attention& attention, const Node& scores, bool through_selections) {
  const Node& product = *attention.product;
  for (const Value* operand : {scores.input(0), scores.input(1), product.input(1), product.output()}) {
    if (operand->rank() < 2) return Objection("'%s' is not known to hold matrices", operand->name);
  }
  for (const std::string_view attribute : {"transA", "transBatchA", "transBatchB"}) {
    if (scores.GetInt(attribute).value_or(0) != 0) return Objection("%s has %s", scores.Describe(), attribute);
  }
  int num_factors = attention.scale != 1;
  attention.scale *= scores.GetFloat("alpha").value_or(1);
  attention.query = TraceOperand(*scores.input(0), &attention.scale, num_factors, through_selections);
  attention.key = TraceOperand(*scores.input(1), &attention.scale, num_factors, through_selections);
  attention.value = TraceOperand(*product.input(1), nullptr, num_factors, through_selections);
  attention.spare_steps += std::max(num_factors - 1, 0);
  Layout& keys = attention.key.layout;
  if (scores.GetInt("transB").value_or(0) == 0) keys = keys.Transposed(LastAxesSwapped(keys.rank()));
  return absl::OkStatus();
}

// The tensor that queries, keys and values are cut from, if each token has them side by side there.
std::optional<View> FindPacked(const Attention& attention, const Node& scores) {
  const Node* cut = attention.value.source->producer();
  if (!cut || MovementOf(*cut) != Movement::kSelect) return std::nullopt;
  // The longer trace must meet the same factors as the one that gave the scale.
  Attention known = attention;
  Attention whole = attention;
  if (!TraceOperands(known, scores, false).ok() || !TraceOperands(whole, scores, true).ok() ||
      known.scale != whole.scale || !SplitIntoHeads(whole, *scores.output()->shape(), attention.output_shape).ok() ||
      whole.scores_shape() != attention.scores_shape()) {
    return std::nullopt;
  }
  const int64_t width = whole.heads() * whole.head_size();
  const Layout& query = whole.query.layout;
  const View packed{whole.query.source, {.axes = {query.axes[0], query.axes[2], {{3 * width, 1}}}}};
  int64_t start = 0;
  for (const View* view : {&whole.query, &whole.key, &whole.value}) {
    const std::optional<Layout> part =
        packed.layout.Sliced(2, std::exchange(start, start + width), width)
            ->Reshaped({{whole.batch(), whole.queries(), whole.heads(), whole.head_size()}});
    if (view->source != packed.source || !part || part->Transposed({{0, 2, 1, 3}}) != view->layout) return std::nullopt;
  }
  const bool is_whole = ElementCount(packed.layout.shape()) == ElementCount(*packed.source->shape());
  return is_whole ? std::optional(packed) : std::nullopt;
}

Node* FindCacheUpdate(const View& view, const Attention& attention) {
  Node* concat = ProducedBy(view.source, "Concat");
  if (!concat || concat->inputs().size() != 2 || &concat->graph() != &attention.product->graph()) return nullptr;
  const Shape shape = view.layout.shape();
  Shape added = shape;
  added[2] = attention.queries();
  const bool appends = view.source->shape() == shape && view.layout.IsContiguous() &&
                       concat->input(1)->shape() == added && concat->input(0)->rank() == 4 &&
                       NormalizeAxis(*concat->GetInt("axis"), 4) == 2;
  return appends && view.source->dtype() == attention.dtype ? concat : nullptr;
}

absl::Status Describe(Attention& attention) {
  ABSL_ASSIGN_OR_RETURN(const ScoreStart start, WalkScores(attention));
  const Node* scores = start.product;
  ABSL_RETURN_IF_ERROR(TraceOperands(attention, *scores, false));
  ABSL_ASSIGN_OR_RETURN(attention.output_shape, UnenlargedOutput(start, attention));
  ABSL_RETURN_IF_ERROR(SplitIntoHeads(attention, *scores->output()->shape(), attention.output_shape));
  attention.packed = FindPacked(attention, *scores);
  if (!FollowOutput(attention, Layout::Of(attention.output_shape))) {
    attention.packed.reset();
    const Shape& enlarged = *attention.product->output()->shape();
    attention.mask_rows = attention.output_shape.end()[-2] = enlarged.end()[-2];
    if (attention.output_shape != enlarged) return Objection("its mask might enlarge the batch");
    for (MaskTerm& term : attention.mask) term.frame = start.frame;
  }
  if (!(attention.scale > 0) || !std::isnormal(static_cast<float>(attention.scale))) {
    return Objection("the scale, %g, is not a positive number", attention.scale);
  }

  // Some models widen the first product so that it cannot overflow.
  const DType score_type = scores->output()->dtype();
  const DType value_type = attention.product->output()->dtype();
  attention.dtype = IsLosslessCast(score_type, value_type) ? value_type : score_type;
  const Cache cache{FindCacheUpdate(attention.key, attention), FindCacheUpdate(attention.value, attention)};
  if (!attention.mask_rows && cache.keys && cache.values && cache.keys != cache.values) attention.cache = cache;
  return absl::OkStatus();
}

}  // namespace

Shape Attention::MaskKey() const {
  Shape key = {batch(), heads(), queries(), keys(), static_cast<int>(dtype), avoids_nan};
  for (const MaskTerm& term : mask) {
    key.insert(key.end(), {static_cast<int>(term.kind), term.operand->id(), std::bit_cast<int64_t>(term.number),
                           std::ssize(term.frame)});
    key.insert(key.end(), term.frame.begin(), term.frame.end());
  }
  return key;
}

absl::StatusOr<Attention> RecogniseAttention(Node& softmax) {
  Attention attention{.softmax = &softmax};
  const absl::Status status = Describe(attention);
  if (status.ok()) return attention;
  if (ProductAfter(softmax) && ProductBefore(softmax)) return status;
  return absl::NotFoundError("it is not between two products of activations");
}

bool ShareKeyHeads(View& key, View& value) {
  Factors& keys = key.layout.axes[1];
  Factors& values = value.layout.axes[1];
  if (keys.empty() || values.empty() || !keys.back().repeats() || keys.back() != values.back()) return false;
  keys.pop_back();
  values.pop_back();
  return true;
}

std::vector<Dim> BatchSizes(const Node& softmax) {
  std::vector<Dim> symbols;
  const auto add_upstream = [&](const Value* value) {
    for (int step = 0; step < kMaxOperandSteps && value->producer(); ++step) {
      const Node& node = *value->producer();
      if (!node.understood() || (MovementOf(node) == Movement::kNone && !node.op().traits.elementwise)) break;
      value = node.input(node.input(0)->constant() && node.input(1) ? 1 : 0);
    }
    // A cache may be empty, so a sum such as past + new says nothing of its parts.
    for (const Dim size : value->shape().value_or(Shape())) {
      if (size.offset() != 0 || size.terms().size() != 1) continue;
      std::ranges::copy(size.terms()[0].factors, std::back_inserter(symbols));
    }
  };
  if (const Node* scores = ProductBefore(softmax)) add_upstream(scores->input(0));
  if (const Node* product = ProductAfter(softmax)) add_upstream(product->inputs().back());
  for (size_t i = 0; i < symbols.size(); ++i) {
    const Atom* atom = symbols[i].atom();
    if (atom && atom->kind == Atom::Kind::kBroadcast) std::ranges::copy(atom->operands, std::back_inserter(symbols));
  }
  return symbols;
}

// A Reshape to as many elements as the layout has proves that no mask has enlarged the scores.
std::optional<ArrangedOutput> FollowOutput(const Attention& attention, const Layout& heads) {
  std::optional<ArrangedOutput> last;
  Value* value = attention.product->output();
  for (std::optional<Layout> layout = heads.Reshaped(attention.output_shape); layout;) {
    if (layout->shape() == value->shape()) last = {value, *layout};
    const Node* reader = SoleReader(value);
    if (!reader || !reader->output() || !reader->output()->shape()) break;
    value = reader->output();
    if (MovementOf(*reader) == Movement::kReshape) {
      layout = layout->Reshaped(*value->shape());
    } else {
      const std::optional<Ints> perm = reader->Is("Transpose") ? reader->GetInts("perm") : std::nullopt;
      layout = perm ? std::optional(layout->Transposed(*perm)) : std::nullopt;
    }
  }
  return last;
}

View TraceHeads(Value& heads) { return TraceView(heads, Rearranges); }

}  // namespace ortopt
