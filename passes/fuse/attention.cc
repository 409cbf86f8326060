// Recognises attention by walking outward from its Softmax, carrying layouts instead of matching nodes.
#include "passes/fuse/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/status/status_macros.h"
#include "passes/match.h"

namespace ortopt {
namespace {

// Between the product of queries and keys and the Softmax. Real models have up to about ten.
constexpr int kMaxScoreSteps = 64;
// How far NearProduct looks.
constexpr int kStepsBefore = 8;
constexpr int kStepsAfter = 5;
constexpr size_t kMaxBranches = 3;

template <typename... Args>
absl::Status Obstacle(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::FailedPreconditionError(absl::StrFormat(format, args...));
}

bool IsFloatCast(const Node& node) {
  return node.Is("Cast") && IsFloat(node.input(0)->dtype()) && IsFloat(node.output()->dtype());
}

bool IsProduct(const Node& node) { return node.Is("MatMul") || node.Is("com.microsoft.FusedMatMul"); }

// Whether both hold the same matrices in the same order, so that only their batch axes differ.
bool HoldSameMatrices(const std::optional<Shape>& a, const std::optional<Shape>& b) {
  if (!a || !b || a->size() < 2 || b->size() < 2) return false;
  return std::ranges::equal(std::span(*a).last(2), std::span(*b).last(2)) && ElementCount(*a) == ElementCount(*b);
}

// The product of activations that a few steps backward or forward lead to. This tells a block that we cannot
// follow from a Softmax that has nothing to do with attention.
const Node* NearProduct(const Value& value, bool forward, int steps) {
  absl::InlinedVector<const Node*, 3> nodes = {forward ? nullptr : value.producer()};
  for (size_t i = 0; forward && i < std::min(value.uses().size(), kMaxBranches); ++i)
    nodes.push_back(value.uses()[i].node);
  for (const Node* node : nodes) {
    if (!node) continue;
    if (IsProduct(*node) || node->Is("Einsum")) {
      if (!node->inputs().back()->constant()) return node;
      continue;
    }
    const std::span<Value* const> next = forward ? node->outputs() : node->inputs();
    for (const Value* other : next.first(steps > 0 ? std::min(next.size(), kMaxBranches) : 0)) {
      const Node* product = other && IsFloat(other->dtype()) ? NearProduct(*other, forward, steps - 1) : nullptr;
      if (product) return product;
    }
  }
  return nullptr;
}

// Where(IsNaN(p), 0, p), as exports of scaled_dot_product_attention have it.
Node* FindNanGuard(const Value& probabilities) {
  if (probabilities.uses().size() != 2) return nullptr;
  for (const Use& use : probabilities.uses()) {
    const Node* test = use.node->Is("Where") && use.slot == 2 ? SolelyProducedBy(use.node->input(0), "IsNaN") : nullptr;
    if (test && test->input(0) == &probabilities && SingleNumber(use.node->input(1)) == 0) return use.node;
  }
  return nullptr;
}

absl::Status FollowProbabilities(Attention& attention) {
  const Value* probabilities = attention.softmax->output();
  while (true) {
    Node* guard = FindNanGuard(*probabilities);
    Node* reader = guard ? guard : SoleReader(probabilities);
    if (!reader || &reader->graph() != &attention.softmax->graph()) {
      return Obstacle("the probabilities '%s' are needed elsewhere too", probabilities->name);
    }
    if (reader->Is("MatMul") && reader->input(0) == probabilities) return attention.product = reader, absl::OkStatus();
    const bool passes_on = guard || IsFloatCast(*reader) || MovementOf(*reader) == Movement::kReshape;
    if (!passes_on || !HoldSameMatrices(probabilities->shape(), reader->output()->shape())) {
      return Obstacle("%s changes the probabilities", reader->Describe());
    }
    if (guard) attention.avoids_nan = true, ++attention.spare_steps;
    probabilities = reader->output();
  }
}

// x - max(x) along the rows, which Softmax does by itself.
Value* WithoutRowMaximum(Value* scores) {
  const Node* sub = SolelyProducedBy(scores, "Sub");
  const Node* maximum = sub ? SolelyProducedBy(sub->input(1), "ReduceMax") : nullptr;
  if (!maximum || maximum->input(0) != sub->input(0) || sub->input(0)->uses().size() != 2) return scores;
  const std::optional<Ints> axes = maximum->GetInts("axes");
  const bool along_rows = axes == Ints{-1} || axes == Ints{*scores->rank() - 1};
  return along_rows && maximum->GetInt("keepdims") == 1 ? sub->input(0) : scores;
}

// Walks from the Softmax back to the product of queries and keys. `attention.scale` is the factor that the steps
// passed so far apply to what comes before them.
//
// `frame` is the shape at the next Reshape, or else at the Softmax. Broadcasting only ever enlarges the scores, so if
// they have that shape at the start of a stretch, they have it throughout, even where inference cannot tell.
class ScoreWalk {
 public:
  struct Start {
    const Node* product;
    Shape frame;
    bool is_reshaped = false;
  };

  absl::StatusOr<Start> From(Value& scores, const Shape& frame, Attention& attention) {
    const Node* node = scores.producer();
    if (!node || &node->graph() != &attention.softmax->graph() || !scores.shape() || ++steps_ > kMaxScoreSteps) {
      return Obstacle("'%s' is not computed from queries and keys here", scores.name);
    }
    if (IsProduct(*node)) return Start{node, frame};
    if (IsFloatCast(*node)) return Through(node->input(0), frame, attention);
    if (MovementOf(*node) == Movement::kReshape) return ThroughReshape(*node, frame, attention);
    if (const std::optional<Scaled> scaled = AsScaled(node)) {
      attention.scale *= scaled->scale;
      return Through(scaled->x, frame, attention);
    }
    if (node->Is("Tanh") && attention.softcap == 0 && attention.scale > 0) {
      attention.softcap = std::exchange(attention.scale, 1);
      return Through(node->input(0), frame, attention);
    }
    if (attention.softcap == 0) {
      if (node->Is("Add") || node->Is("Sub")) return ThroughSum(*node, frame, attention);
      if (node->Is("Where")) return ThroughWhere(*node, frame, attention);
      if (node->Is("Max") && node->inputs().size() == 2) return ThroughClamp(*node, frame, attention);
    }
    return Obstacle("%s changes the scores in a way that no fused operator does", node->Describe());
  }

 private:
  absl::StatusOr<Start> Through(Value* scores, const Shape& frame, Attention& attention) {
    if (!scores->has_one_use()) return Obstacle("the scores '%s' are needed elsewhere too", scores->name);
    return From(*scores, frame, attention);
  }

  // A Reshape keeps the number of elements, so no mask before it can have enlarged the matrices.
  absl::StatusOr<Start> ThroughReshape(const Node& node, const Shape& frame, Attention& attention) {
    std::optional<Shape> before = node.input(0)->shape();
    for (int axis = -2; node.input(0)->rank() >= 2 && axis < 0; ++axis) {
      const Atom* atom = before->end()[axis].atom();
      if (atom && atom->kind == Atom::Kind::kBroadcast) before->end()[axis] = frame.end()[axis];
    }
    if (!HoldSameMatrices(node.output()->shape(), frame) || !HoldSameMatrices(before, frame)) {
      return Obstacle("%s rearranges the scores", node.Describe());
    }
    absl::StatusOr<Start> start = Through(node.input(0), *before, attention);
    if (start.ok()) start->is_reshaped = true;
    return start;
  }

  absl::StatusOr<Start> ThroughSum(const Node& node, const Shape& frame, Attention& attention) {
    absl::Status obstacle;
    // A product with a weight may be a bias for relative positions, so first try the side that has another.
    const bool swapped = node.Is("Add") && !NearProduct(*node.input(0), false, 4);
    for (int attempt = 0; attempt < (node.Is("Add") ? 2 : 1); ++attempt) {
      const int slot = attempt ^ swapped;
      Attention tried = attention;
      const double weight = node.Is("Add") ? attention.scale : -attention.scale;
      tried.mask.push_back({MaskTerm::Kind::kAdd, node.input(1 - slot), weight, frame});
      const absl::StatusOr<Start> start = Through(node.input(slot), frame, tried);
      if (start.ok()) return attention = std::move(tried), start;
      obstacle.Update(start.status());
    }
    return obstacle;
  }

  absl::StatusOr<Start> ThroughWhere(const Node& node, const Shape& frame, Attention& attention) {
    const bool fills = SingleNumber(node.input(1)).has_value();
    const double fill = SingleNumber(node.input(fills ? 1 : 2)).value_or(0) * attention.scale;
    if (!(fill <= kMaskedScore)) return Obstacle("%s replaces scores without shutting their keys out", node.Describe());
    const MaskTerm::Kind kind = fills ? MaskTerm::Kind::kFillWhere : MaskTerm::Kind::kKeepWhere;
    attention.mask.push_back({kind, node.input(0), fill, frame});
    ++attention.spare_steps;
    return Through(node.input(fills ? 2 : 1), frame, attention);
  }

  // max(scores, lowest) only turns -inf into a number.
  absl::StatusOr<Start> ThroughClamp(const Node& node, const Shape& frame, Attention& attention) {
    const int slot = SingleNumber(node.input(0)) ? 1 : 0;
    if (SingleNumber(node.input(1 - slot)) != Lowest(node.output()->dtype())) {
      return Obstacle("%s clamps the scores", node.Describe());
    }
    attention.avoids_nan = true;
    ++attention.spare_steps;
    return Through(node.input(slot), frame, attention);
  }

  int steps_ = 0;
};

// The shape of the block's output if no mask enlarges the scores, as one might whose sizes come from another input.
// FollowOutput must then prove that none does.
absl::StatusOr<Shape> UnenlargedOutput(const ScoreWalk::Start& start, Attention& attention) {
  const Shape& scores = *start.product->output()->shape();
  Shape output = *attention.product->output()->shape();
  if (HoldSameMatrices(scores, start.frame)) return output;
  const auto is_possible = [](Dim own, Dim broadcast) { return own == broadcast || !broadcast.is_constant(); };
  const bool is_reshaped = start.is_reshaped || start.frame != attention.product->input(0)->shape();
  if (is_reshaped || output.size() != scores.size() || !std::ranges::equal(scores, start.frame, is_possible) ||
      scores.back() != start.frame.back()) {
    return Obstacle("its mask enlarges the scores from %s to %s", ToString(scores), ToString(start.frame));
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
View TraceOperand(Value& operand, double* scale, int& num_factors) {
  const View view = TraceView(operand, [&](const Node& node) {
    if (IsFloatCast(node)) return IsLosslessCast(node.input(0)->dtype(), node.output()->dtype());
    const std::optional<Scaled> scaled = scale ? AsScaled(&node) : std::nullopt;
    return Rearranges(node) || (scaled && scaled->x == MovedInput(node) && !node.output()->IsOutput());
  });
  for (const Value* value = &operand; value != view.source; value = MovedInput(*value->producer())) {
    if (const std::optional<Scaled> scaled = AsScaled(value->producer())) *scale *= scaled->scale, ++num_factors;
  }
  return view;
}

Layout SwapLastAxes(const Layout& layout) {
  Ints perm(layout.rank());
  std::iota(perm.begin(), perm.end(), 0);
  std::swap(perm.end()[-1], perm.end()[-2]);
  return layout.Transposed(perm);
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
    return Obstacle("queries, keys and values are not proved to have one batch size");
  }
  const int64_t heads = CountHeads(attention.query.layout, attention.key.layout);
  const std::optional<Dim> batch = heads > 0 ? ExactDiv(count_matrices(scores), heads) : std::nullopt;
  for (View* view : {&attention.query, &attention.key, &attention.value}) {
    const std::string& name = view->source->name;
    if (!batch || !SplitHeads(*view, *batch, heads)) return Obstacle("'%s' cannot be split into heads", name);
    if (view->layout.size(3).constant() < 1) return Obstacle("the head size of '%s' is not constant", name);
  }
  if (attention.key.layout.size(2) != attention.value.layout.size(2)) {
    return Obstacle("keys and values are not proved to be equally many");
  }
  attention.repeats_keys = ShareKeyHeads(attention.key, attention.value);
  attention.rows_are_heads = RowsAreHeads(attention.query);
  return absl::OkStatus();
}

absl::Status TraceOperands(Attention& attention, const Node& scores) {
  const Node& product = *attention.product;
  for (const Value* operand : {scores.input(0), scores.input(1), product.input(1), product.output()}) {
    if (operand->rank() < 2) return Obstacle("'%s' is not known to hold matrices", operand->name);
  }
  for (const std::string_view attribute : {"transA", "transBatchA", "transBatchB"}) {
    if (scores.GetInt(attribute).value_or(0) != 0) return Obstacle("%s has %s", scores.Describe(), attribute);
  }
  int num_factors = attention.scale != 1;
  attention.scale *= scores.GetFloat("alpha").value_or(1);
  attention.query = TraceOperand(*scores.input(0), &attention.scale, num_factors);
  attention.key = TraceOperand(*scores.input(1), &attention.scale, num_factors);
  attention.value = TraceOperand(*product.input(1), nullptr, num_factors);
  attention.spare_steps += std::max(num_factors - 1, 0);
  if (scores.GetInt("transB").value_or(0) == 0) attention.key.layout = SwapLastAxes(attention.key.layout);
  return absl::OkStatus();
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

absl::Status CheckAxis(const Node& softmax) {
  const std::optional<int> rank = softmax.input(0)->rank();
  if (rank < 2) return Obstacle("the rank of the scores is unknown");
  if (NormalizeAxis(*softmax.GetInt("axis"), *rank) != *rank - 1)
    return Obstacle("it does not run over the keys alone");
  return absl::OkStatus();
}

absl::Status Describe(Attention& attention) {
  ABSL_RETURN_IF_ERROR(CheckAxis(*attention.softmax));
  ABSL_RETURN_IF_ERROR(FollowProbabilities(attention));
  Value* softmax_input = attention.softmax->input(0);
  if (!softmax_input->has_one_use()) return Obstacle("the scores '%s' are needed elsewhere too", softmax_input->name);
  ABSL_ASSIGN_OR_RETURN(const ScoreWalk::Start start,
                        ScoreWalk().From(*WithoutRowMaximum(softmax_input), *softmax_input->shape(), attention));
  const Node* scores = start.product;
  std::ranges::reverse(attention.mask);
  attention.spare_steps += std::max<int>(std::ssize(attention.mask) - 1, 0);
  ABSL_RETURN_IF_ERROR(TraceOperands(attention, *scores));
  ABSL_ASSIGN_OR_RETURN(attention.output_shape, UnenlargedOutput(start, attention));
  ABSL_RETURN_IF_ERROR(SplitIntoHeads(attention, *scores->output()->shape(), attention.output_shape));
  if (!FollowOutput(attention, Layout::Of(attention.output_shape))) {
    const Shape& enlarged = *attention.product->output()->shape();
    attention.mask_rows = attention.output_shape.end()[-2] = enlarged.end()[-2];
    if (attention.output_shape != enlarged) return Obstacle("its mask might enlarge the batch");
    for (MaskTerm& term : attention.mask) term.frame = start.frame;
  }
  if (!(attention.scale > 0) || !std::isnormal(static_cast<float>(attention.scale))) {
    return Obstacle("the scale, %g, is not a positive number", attention.scale);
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

absl::StatusOr<Attention> RecogniseAttention(Node& softmax) {
  Attention attention{.softmax = &softmax};
  const absl::Status status = Describe(attention);
  if (status.ok()) return attention;
  if (NearProduct(*softmax.output(), true, kStepsAfter) && NearProduct(*softmax.input(0), false, kStepsBefore))
    return status;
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
    for (int step = 0; step < kMaxScoreSteps && value->producer(); ++step) {
      const Node& node = *value->producer();
      if (MovementOf(node) == Movement::kNone && !node.op().traits.elementwise) break;
      value = MovedInput(node);
    }
    // A cache may be empty, so a sum such as past + new says nothing of its parts.
    for (const Dim size : value->shape().value_or(Shape())) {
      if (size.offset() != 0 || size.terms().size() != 1) continue;
      std::ranges::copy(size.terms()[0].factors, std::back_inserter(symbols));
    }
  };
  if (const Node* scores = NearProduct(*softmax.input(0), false, kStepsBefore)) add_upstream(scores->input(0));
  const Node* product = NearProduct(*softmax.output(), true, kStepsAfter);
  if (product) add_upstream(product->inputs().back());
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
