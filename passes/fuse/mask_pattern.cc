// The mask is evaluated with the distance from a key to the query's own key standing for a whole region: keys in the
// future, keys within the window, keys before it. Each region is tried with a key that is padding and one that is not.
#include "passes/fuse/mask_pattern.h"

#include <cmath>
#include <limits>

#include "passes/fuse/element.h"

namespace ortopt {
namespace {

// The symbols for indices belong to no value.
constexpr int kIndexOwner = -1;
constexpr int kWindowOwner = -2;
enum IndexSymbol { kBatch, kHead, kKey, kDistance, kOtherAxes };

enum class Sight { kUnknown, kAll, kUnpadded, kNone };

class Prover {
 public:
  Prover(const Attention& attention, Rewriter& rw)
      : attention_(attention),
        pool_(rw.model().dims),
        evaluator_(attention.batch(), Symbol(kBatch), Symbol(kKey), rw.Shared<DiagonalsCache>()) {}

  std::optional<MaskPattern> Prove() {
    const Dim distance = Symbol(kDistance);
    // A single query has the last key as its own, so no key is in its future.
    const Sight future = attention_.queries() == 1 ? Sight::kNone : Look(Dim(-1) - distance);
    const size_t earlier_doubts = evaluator_.undecided().size();
    const Sight past = Look(distance);
    if (IsOpen(past) && (future == past || future == Sight::kNone)) return Pattern(past, future == Sight::kNone, 0);
    if (future != Sight::kNone) return std::nullopt;

    // A comparison that the distance decides is the edge of a window.
    const std::vector<Dim> doubts(evaluator_.undecided().begin() + earlier_doubts, evaluator_.undecided().end());
    for (const Dim doubt : doubts) {
      const std::optional<int64_t> edge = (doubt + distance).constant();
      if (edge < 0 || edge >= std::numeric_limits<int>::max()) continue;
      for (const int64_t window : {*edge, *edge + 1}) {
        const Sight within = window > 0 ? Look(DistanceBelow(window)) : Sight::kUnknown;
        if (IsOpen(within) && Look(distance + window) == Sight::kNone) return Pattern(within, true, window);
      }
    }
    return std::nullopt;
  }

 private:
  static bool IsOpen(Sight sight) { return sight == Sight::kAll || sight == Sight::kUnpadded; }

  Dim Symbol(int index) { return pool_.UnknownSize(kIndexOwner, index, nullptr); }

  Dim DistanceBelow(int64_t window) {
    const Dim distance = pool_.UnknownSize(kWindowOwner, static_cast<int>(window), nullptr);
    pool_.Bound(distance, 0, window - 1);
    return distance;
  }

  MaskPattern Pattern(Sight open, bool causal, int64_t window) const {
    return {causal, window, open == Sight::kUnpadded ? evaluator_.padding() : nullptr, evaluator_.exact()};
  }

  Shape IndexIn(const Shape& frame, Dim distance) {
    Shape index;
    for (size_t axis = 0; axis + 2 < frame.size(); ++axis) index.push_back(Symbol(kOtherAxes + static_cast<int>(axis)));
    if (frame == attention_.scores_shape()) index = {Symbol(kBatch), Symbol(kHead)};
    index.push_back(Symbol(kKey) + distance - (attention_.keys() - attention_.queries()));
    index.push_back(Symbol(kKey));
    return index;
  }

  // What the mask does to a score of 0.
  std::optional<double> Bias(Dim distance) {
    std::optional<double> bias = 0;
    for (const MaskTerm& term : attention_.mask) {
      const Element element = evaluator_.Broadcast(*term.operand, term.frame, IndexIn(term.frame, distance));
      if (element.is_padding) return std::nullopt;
      if (term.kind == MaskTerm::Kind::kAdd) {
        bias = bias && element.number ? std::optional(*bias + *element.number * term.number) : std::nullopt;
      } else if (!element.integer || !element.integer->is_constant()) {
        bias = std::nullopt;
      } else if ((*element.integer != 0) == (term.kind == MaskTerm::Kind::kFillWhere)) {
        bias = term.number;
      }
    }
    return bias;
  }

  Sight Look(Dim distance) {
    evaluator_.SetPadding(true);
    const std::optional<double> real = Bias(distance);
    evaluator_.SetPadding(false);
    const std::optional<double> padded = Bias(distance);
    if (!real || !padded) return Sight::kUnknown;
    if (*padded <= kMaskedScore) {
      return *real == 0 ? Sight::kUnpadded : *real <= kMaskedScore ? Sight::kNone : Sight::kUnknown;
    }
    return *real == 0 && *padded == 0 ? Sight::kAll : Sight::kUnknown;
  }

  const Attention& attention_;
  DimPool& pool_;
  ElementEvaluator evaluator_;
};

struct ProvedPatterns {
  explicit ProvedPatterns(const Model&) {}
  absl::flat_hash_map<Shape, std::optional<MaskPattern>> by_mask;
};

}  // namespace

std::optional<MaskPattern> ProveMaskPattern(const Attention& attention, Rewriter& rw) {
  const auto [entry, is_new] = rw.Shared<ProvedPatterns>().by_mask.try_emplace(attention.MaskKey());
  std::optional<MaskPattern>& pattern = entry->second;
  if (is_new || (pattern && pattern->padding && pattern->padding->removed())) pattern = Prover(attention, rw).Prove();
  return pattern;
}

}  // namespace ortopt
