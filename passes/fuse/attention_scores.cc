#include "passes/fuse/attention_scores.h"

#include <algorithm>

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

bool IsProduct(const Node& node) { return node.Is("MatMul") || node.Is("com.microsoft.FusedMatMul"); }

Node* NearProduct(const Value& value, bool forward, int steps) {
  absl::InlinedVector<Node*, 3> nodes = {forward ? nullptr : value.producer()};
  for (size_t i = 0; forward && i < std::min(value.uses().size(), kMaxBranches); ++i) {
    nodes.push_back(value.uses()[i].node);
  }
  for (Node* node : nodes) {
    if (!node) continue;
    if (IsProduct(*node) || node->Is("Einsum")) {
      if (!node->inputs().back()->constant()) return node;
      continue;
    }
    const std::span<Value* const> next = forward ? node->outputs() : node->inputs();
    for (const Value* other : next.first(steps > 0 ? std::min(next.size(), kMaxBranches) : 0)) {
      Node* product = other && IsFloat(other->dtype()) ? NearProduct(*other, forward, steps - 1) : nullptr;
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
  absl::StatusOr<ScoreStart> From(Value& scores, const Shape& frame, Attention& attention) {
    const Node* node = scores.producer();
    if (!node || &node->graph() != &attention.softmax->graph() || !scores.shape() || ++steps_ > kMaxScoreSteps) {
      return Objection("'%s' is not computed from queries and keys here", scores.name);
    }
    if (IsProduct(*node)) return ScoreStart{node, frame};
    if (IsFloatCast(*node)) {
      absl::StatusOr<ScoreStart> start = Through(node->input(0), frame, attention);
      if (start.ok()) start->casts.push_back(node);
      return start;
    }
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
      if ((node->Is("Max") && node->inputs().size() == 2) || node->Is("Clip")) {
        return ThroughClamp(*node, frame, attention);
      }
    }
    return Objection("%s changes the scores in a way that no fused operator does", node->Describe());
  }

 private:
  absl::StatusOr<ScoreStart> Through(Value* scores, const Shape& frame, Attention& attention) {
    if (!scores->has_one_use()) return Objection("the scores '%s' are needed elsewhere too", scores->name);
    return From(*scores, frame, attention);
  }

  // A Reshape keeps the number of elements, so no mask before it can have enlarged the matrices.
  absl::StatusOr<ScoreStart> ThroughReshape(const Node& node, const Shape& frame, Attention& attention) {
    std::optional<Shape> before = node.input(0)->shape();
    for (int axis = -2; node.input(0)->rank() >= 2 && axis < 0; ++axis) {
      const Atom* atom = before->end()[axis].atom();
      if (atom && atom->kind == Atom::Kind::kBroadcast) before->end()[axis] = frame.end()[axis];
    }
    if (!HoldSameMatrices(node.output()->shape(), frame) || !HoldSameMatrices(before, frame)) {
      return Objection("%s rearranges the scores", node.Describe());
    }
    absl::StatusOr<ScoreStart> start = Through(node.input(0), *before, attention);
    if (start.ok()) start->is_reshaped = true;
    return start;
  }

  absl::StatusOr<ScoreStart> ThroughSum(const Node& node, const Shape& frame, Attention& attention) {
    absl::Status obstacle;
    // A product with a weight may be a bias for relative positions, so first try the side that has another.
    const bool swapped = node.Is("Add") && !NearProduct(*node.input(0), false, 4);
    for (int attempt = 0; attempt < (node.Is("Add") ? 2 : 1); ++attempt) {
      const int slot = attempt ^ swapped;
      Attention tried = attention;
      const double weight = node.Is("Add") ? attention.scale : -attention.scale;
      tried.mask.push_back({MaskTerm::Kind::kAdd, node.input(1 - slot), weight, frame});
      const absl::StatusOr<ScoreStart> start = Through(node.input(slot), frame, tried);
      if (start.ok()) return attention = std::move(tried), start;
      obstacle.Update(start.status());
    }
    return obstacle;
  }

  absl::StatusOr<ScoreStart> ThroughWhere(const Node& node, const Shape& frame, Attention& attention) {
    const bool fills = SingleNumber(node.input(1)).has_value();
    const double fill = SingleNumber(node.input(fills ? 1 : 2)).value_or(0) * attention.scale;
    if (!(fill <= kMaskedScore)) {
      return Objection("%s replaces scores without shutting their keys out", node.Describe());
    }
    const MaskTerm::Kind kind = fills ? MaskTerm::Kind::kFillWhere : MaskTerm::Kind::kKeepWhere;
    attention.mask.push_back({kind, node.input(0), fill, frame});
    ++attention.spare_steps;
    return Through(node.input(fills ? 2 : 1), frame, attention);
  }

  // max(scores, lowest) only turns -inf into a number.
  absl::StatusOr<ScoreStart> ThroughClamp(const Node& node, const Shape& frame, Attention& attention) {
    const int slot = SingleNumber(node.input(0)) ? 1 : 0;
    const std::optional<double> floor = node.Is("Clip") ? node.GetFloat("min") : SingleNumber(node.input(1 - slot));
    if (floor != Lowest(node.output()->dtype()) || node.input(2) || node.FindAttribute("max")) {
      return Objection("%s clamps the scores", node.Describe());
    }
    attention.avoids_nan = true;
    ++attention.spare_steps;
    return Through(node.input(slot), frame, attention);
  }

  int steps_ = 0;
};

absl::Status CheckAxis(const Node& softmax) {
  const std::optional<int> rank = softmax.input(0)->rank();
  if (rank < 2) return Objection("the rank of the scores is unknown");
  if (NormalizeAxis(*softmax.GetInt("axis"), *rank) != *rank - 1) {
    return Objection("it does not run over the keys alone");
  }
  return absl::OkStatus();
}

// Whether the Where puts 0 for the keys that the last mask term has shut out, and for no others.
bool RepeatsMask(const Node& where, const Attention& attention) {
  if (attention.mask.empty()) return false;
  const MaskTerm& term = attention.mask.back();
  const bool fills = term.kind == MaskTerm::Kind::kFillWhere;
  return term.kind != MaskTerm::Kind::kAdd && term.operand == where.input(0) && term.frame == where.output()->shape() &&
         SingleNumber(where.input(fills ? 1 : 2)) == 0;
}

absl::Status FollowProbabilities(Attention& attention, std::vector<const Node*>& casts) {
  const Value* probabilities = attention.softmax->output();
  while (true) {
    Node* reader = SoleReader(probabilities);
    const bool repeats_mask = reader && reader->Is("Where") && RepeatsMask(*reader, attention);
    Node* guard = repeats_mask ? reader : FindNanGuard(*probabilities);
    if (guard) reader = guard;
    if (!reader || &reader->graph() != &attention.softmax->graph()) {
      return Objection("the probabilities '%s' are needed elsewhere too", probabilities->name);
    }
    if (reader->Is("MatMul") && reader->input(0) == probabilities) return attention.product = reader, absl::OkStatus();
    const bool passes_on = guard || IsFloatCast(*reader) || MovementOf(*reader) == Movement::kReshape;
    if (!passes_on || !HoldSameMatrices(probabilities->shape(), reader->output()->shape())) {
      return Objection("%s changes the probabilities", reader->Describe());
    }
    if (guard) attention.avoids_nan = true, ++attention.spare_steps;
    if (IsFloatCast(*reader)) casts.push_back(reader);
    probabilities = reader->output();
  }
}

}  // namespace

bool IsFloatCast(const Node& node) {
  return node.Is("Cast") && IsFloat(node.input(0)->dtype()) && IsFloat(node.output()->dtype());
}

bool HoldSameMatrices(const std::optional<Shape>& a, const std::optional<Shape>& b) {
  if (!a || !b || a->size() < 2 || b->size() < 2) return false;
  return std::ranges::equal(std::span(*a).last(2), std::span(*b).last(2)) && ElementCount(*a) == ElementCount(*b);
}

Node* ProductBefore(const Node& softmax) { return NearProduct(*softmax.input(0), false, kStepsBefore); }

Node* ProductAfter(const Node& softmax) { return NearProduct(*softmax.output(), true, kStepsAfter); }

absl::StatusOr<ScoreStart> WalkScores(Attention& attention) {
  ABSL_RETURN_IF_ERROR(CheckAxis(*attention.softmax));
  Value* scores = attention.softmax->input(0);
  if (!scores->has_one_use()) return Objection("the scores '%s' are needed elsewhere too", scores->name);
  ABSL_ASSIGN_OR_RETURN(ScoreStart start, ScoreWalk().From(*WithoutRowMaximum(scores), *scores->shape(), attention));
  std::ranges::reverse(attention.mask);
  attention.spare_steps += std::max<int>(std::ssize(attention.mask) - 1, 0);
  ABSL_RETURN_IF_ERROR(FollowProbabilities(attention, start.casts));
  for (const Node* cast : start.casts) {
    const DType dtype = cast->output()->dtype();
    if (!IsLosslessCast(start.product->output()->dtype(), dtype) &&
        !IsLosslessCast(attention.product->output()->dtype(), dtype)) {
      return Objection("%s rounds more than either product does", cast->Describe());
    }
  }
  return start;
}

}  // namespace ortopt
