#include "passes/fuse/attention_parts.h"

#include <algorithm>
#include <cmath>

#include "passes/emit.h"
#include "passes/match.h"

namespace ortopt {
namespace {

// A Where replaces a score, whereas a bias is added to it and must outweigh it. This one is still too small to make
// the lowest float overflow.
constexpr double kOutweighsScores = -1e30;

bool IsNegativeInfinity(const Value* value) { return SingleNumber(value) == -HUGE_VAL; }

}  // namespace

AttentionParts::AttentionParts(const Attention& attention, Rewriter& rw) : attention_(attention), rw_(rw), shapes_(rw) {
  rw.InsertBefore(*attention.product);
  shapes_.AssumeNonZero(attention.batch());
  // Without allowzero, a Reshape may not be able to tell that there are no tokens.
  if (!rw.model().FindOp("Reshape").signature->FindAttribute("allowzero")) {
    shapes_.AssumeNonZero(attention.queries());
    shapes_.AssumeNonZero(attention.keys());
  }
  for (const View* view : {&attention.query, &attention.key, &attention.value}) shapes_.AddSource(*view->source);
  for (const MaskTerm& term : attention.mask) shapes_.AddSource(*term.operand);
}

Value* AttentionParts::Add(std::string_view op, std::vector<Value*> inputs, Attributes attributes) {
  complete_ &= std::ranges::count(inputs, nullptr) == 0;
  return complete_ ? rw_.Add(op, std::move(inputs), std::move(attributes)) : nullptr;
}

Value* AttentionParts::Cast(Value* value, DType dtype) {
  return value && value->dtype() == dtype ? value : Add("Cast", {value}, {{"to", static_cast<int64_t>(dtype)}});
}

Value* AttentionParts::Build(const View& view) {
  return Cast(shapes_.View(view.source, view.layout), attention_.dtype);
}

View AttentionParts::Merged(const View& view) {
  const Shape shape = view.layout.shape();
  const Layout by_token = view.layout.Transposed({{0, 2, 1, 3}});
  return {view.source, by_token.Reshaped({{shape[0], shape[2], shape[1] * shape[3]}}).value_or(by_token)};
}

Value* AttentionParts::Reframe(Value* value, const Shape& from, const Shape& to) {
  if (!value || !value->shape() || value->shape()->size() > from.size()) return complete_ = false, nullptr;
  const Shape given = PaddedTo(from.size(), *value->shape());
  if (from == to) return value;
  // A size that is either 1 or the frame's, depending on the inputs, has no layout.
  Shape exact = given;
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (exact[axis] != 1) exact[axis] = from[axis];
  }
  if (exact != given) value = shapes_.Reshape(shapes_.Expand(value, exact), exact);

  std::optional<Layout> layout = Layout::Of(exact).Expanded(from)->Reshaped(to);
  if (!layout) return shapes_.Reshape(shapes_.Expand(value, from), to);
  for (Factors& factors : layout->axes) {
    if (std::ranges::all_of(factors, &Factor::repeats)) factors.clear();
  }
  return shapes_.View(value, *layout);
}

// The same step as the source takes, on the bias in place of the scores.
Value* AttentionParts::Apply(const MaskTerm& term, Value* bias) {
  Value* operand = Reframe(term.operand, term.frame, attention_.scores_shape());
  if (!operand) return complete_ = false, nullptr;
  if (term.kind == MaskTerm::Kind::kAdd) {
    if (term.number != 1) operand = Add("Mul", {operand, rw_.Scalar(operand->dtype(), term.number)});
    if (!bias || !operand) return operand;
    const DType wider = IsLosslessCast(bias->dtype(), operand->dtype()) ? operand->dtype() : bias->dtype();
    return Add("Add", {Cast(bias, wider), Cast(operand, wider)});
  }
  if (!bias) bias = rw_.Scalar(attention_.dtype, 0);
  const double number = bias->dtype() == DType::kFloat16 ? term.number : std::min(term.number, kOutweighsScores);
  Value* fill = rw_.Scalar(bias->dtype(), std::max(number, Lowest(bias->dtype())));
  const bool keeps = term.kind == MaskTerm::Kind::kKeepWhere;
  return Add("Where", {operand, keeps ? bias : fill, keeps ? fill : bias});
}

// Raises -inf to the lowest number of the block's type, so that a query that sees no key gets no NaN.
Value* AttentionParts::WithoutInfinity(Value* bias) {
  Value* lowest = rw_.Scalar(bias->dtype(), std::max(Lowest(attention_.dtype), Lowest(bias->dtype())));
  const Node* where = ProducedBy(bias, "Where");
  if (!where || !SingleNumber(where->input(1)) || !SingleNumber(where->input(2)) || bias->dtype() != attention_.dtype) {
    return Add("Max", {bias, lowest});
  }
  std::vector<Value*> inputs = InputsOf(*where);
  if (std::ranges::none_of(inputs, IsNegativeInfinity)) return bias;
  std::ranges::replace_if(inputs, IsNegativeInfinity, lowest);
  return Add("Where", std::move(inputs));
}

Value* AttentionParts::Bias() {
  return rw_.Once("bias", attention_.MaskKey(), [&] { return BuildBias(); });
}

Value* AttentionParts::BuildBias() {
  Value* bias = nullptr;
  for (const MaskTerm& term : attention_.mask) bias = Apply(term, bias);
  if (!bias || !complete_) return complete_ = false, nullptr;
  if (attention_.avoids_nan || !IsLosslessCast(bias->dtype(), attention_.dtype)) bias = WithoutInfinity(bias);
  return Cast(bias, attention_.dtype);
}

Value* AttentionParts::KeyMask(const MaskPattern& pattern) {
  Value* mask = Cast(Cast(pattern.padding, DType::kBool), DType::kInt32);
  if (pattern.padding->shape()->back() == attention_.keys()) return mask;
  return Add("Slice", {mask, rw_.IntList({0}), shapes_.List({{attention_.keys()}}), rw_.IntList({1})});
}

Value* AttentionParts::QueryKeyMask() {
  return rw_.Once("query-key mask", attention_.MaskKey(), [&] { return BuildQueryKeyMask(); });
}

Value* AttentionParts::BuildQueryKeyMask() {
  Value* bias = Bias();
  if (!bias || !bias->shape()) return complete_ = false, nullptr;
  Shape shape = PaddedTo(4, *bias->shape());
  if (shape[1] != 1) bias = Add("Gather", {bias, rw_.IntList({0})}, {{"axis", int64_t{-3}}});
  shape.erase(shape.begin() + 1);
  Value* sees = Add("Greater", {bias, rw_.Scalar(attention_.dtype, kMaskedScore / 2)});
  Value* mask = shapes_.Reshape(Cast(sees, DType::kInt32), shape);
  return shapes_.Expand(mask, {{attention_.batch(), attention_.queries(), attention_.keys()}});
}

Outcome AttentionParts::Finish(Value* output, bool merged, bool updates_cache) {
  if (!output || !complete_) return rw_.Decline("the sizes of its operands cannot be computed here");
  const Node& fused = *output->producer();
  Shape shape = {attention_.batch(), attention_.heads(), attention_.queries(), attention_.value_size()};
  if (merged) std::swap(shape[1], shape[2]);
  const Layout heads = merged ? Layout::Of(shape).Transposed({{0, 2, 1, 3}}) : Layout::Of(shape);

  const std::optional<ArrangedOutput> last = FollowOutput(attention_, heads);
  Value* result = last ? Cast(shapes_.View(output, last->layout), last->value->dtype()) : nullptr;
  if (!result) return rw_.Decline("its result cannot be arranged as the source has it");
  const Outcome outcome = rw_.Replace(last->value, result, SameShape::kByConstruction);
  if (outcome != Outcome::kRewritten || !updates_cache) return outcome;

  // Only now are the cache's readers within the block gone.
  for (const auto& [update, slot] : {std::pair(attention_.cache->keys, 1), std::pair(attention_.cache->values, 2)}) {
    if (!update->removed()) rw_.Replace(update->output(), fused.output(slot), SameShape::kByConstruction);
  }
  return outcome;
}

bool CanUpdateCache(const Attention& attention) {
  if (!attention.cache || attention.head_size() != attention.value_size()) return false;
  const auto is_read_early = [&](const Use& use) {
    return !attention.product->Precedes(*use.node->AncestorIn(attention.product->graph()));
  };
  // The one early reader is the block itself.
  return std::ranges::count_if(attention.cache->keys->output()->uses(), is_read_early) == 1 &&
         std::ranges::count_if(attention.cache->values->output()->uses(), is_read_early) == 1;
}

}  // namespace ortopt
