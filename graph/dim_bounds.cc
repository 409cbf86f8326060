// The order of symbolic integers (ranges and proofs), and the operations whose normal form depends on it.
#include <algorithm>
#include <limits>
#include <numeric>

#include "absl/container/inlined_vector.h"
#include "graph/dim_internal.h"

namespace ortopt {

using namespace dim_internal;  // NOLINT(google-build-using-namespace)

namespace {

using State = DimPool::State;
using Wide = DimRange::Wide;
using Kind = Atom::Kind;

constexpr Wide kInfinity = DimRange::kInfinity;
constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
// A proof tries at most this many cases.
constexpr int kProofSteps = 48;

Wide Floor(Wide a, Wide b) { return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0); }
bool IsInfinite(Wide end) { return end <= -kInfinity || end >= kInfinity; }
int64_t Narrow(Wide end) { return static_cast<int64_t>(std::clamp<Wide>(end, kLowest, kHighest)); }

DimRange Saturate(Wide lower, Wide upper) {
  return {std::clamp(lower, -kInfinity, kInfinity - 1), std::clamp(upper, 1 - kInfinity, kInfinity)};
}

DimRange Intersect(DimRange a, DimRange b) { return {std::max(a.lower, b.lower), std::min(a.upper, b.upper)}; }

DimRange Sum(DimRange a, DimRange b) {
  return Saturate(IsInfinite(a.lower) || IsInfinite(b.lower) ? -kInfinity : a.lower + b.lower,
                  IsInfinite(a.upper) || IsInfinite(b.upper) ? kInfinity : a.upper + b.upper);
}

DimRange Product(DimRange a, DimRange b) {
  const auto times = [](Wide x, Wide y) {
    Wide product = 0;
    return __builtin_mul_overflow(x, y, &product) ? ((x < 0) == (y < 0) ? kInfinity : -kInfinity) : product;
  };
  const auto [lower, upper] =
      std::minmax({times(a.lower, b.lower), times(a.lower, b.upper), times(a.upper, b.lower), times(a.upper, b.upper)});
  return Saturate(lower, upper);
}

DimRange Quotient(DimRange a, DimRange b) {
  if (b.lower < 0 || b.upper <= 0) return {};
  const Wide least = std::max<Wide>(b.lower, 1);
  const Wide lower = a.lower < 0 ? Floor(a.lower, least) : a.lower / b.upper;
  const Wide upper = a.upper < 0 ? Floor(a.upper, b.upper) : a.upper / least;
  return {IsInfinite(a.lower) ? a.lower : lower, IsInfinite(a.upper) ? a.upper : upper};
}

DimRange Combine(DimOp op, DimRange a, DimRange b) {
  if (op == DimOp::kAdd) return Sum(a, b);
  if (op == DimOp::kMultiply) return Product(a, b);
  if (op == DimOp::kFloorDiv) return Quotient(a, b);
  if (op == DimOp::kMin) return {std::min(a.lower, b.lower), std::min(a.upper, b.upper)};
  // Sizes that are not 0 broadcast to the larger.
  const bool larger = op == DimOp::kMax || (a.lower > 0 && b.lower > 0);
  return {larger ? std::max(a.lower, b.lower) : std::min(a.lower, b.lower), std::max(a.upper, b.upper)};
}

DimRange RangeOf(Dim dim);

DimRange RangeOfTerm(const DimTerm& term) {
  DimRange range{term.coefficient, term.coefficient};
  for (const Dim factor : term.factors) range = Product(range, RangeOf(factor));
  return range;
}

DimRange RangeFromParts(const Polynomial& polynomial) {
  if (const Atom* atom = polynomial.atom) {
    if (atom->operands.empty()) return polynomial.symbol_range;
    const DimOp op = atom->kind == Kind::kFloorDiv ? DimOp::kFloorDiv
                     : atom->kind == Kind::kMin    ? DimOp::kMin
                     : atom->kind == Kind::kMax    ? DimOp::kMax
                                                   : DimOp::kBroadcast;
    return Combine(op, RangeOf(atom->operands[0]), RangeOf(atom->operands[1]));
  }
  DimRange range{0, 0};
  for (const DimTerm& term : polynomial.terms) range = Sum(range, RangeOfTerm(term));
  return range;
}

DimRange RangeOf(Dim dim) {
  const DimRange offset{dim.offset(), dim.offset()};
  if (dim.is_constant()) return offset;
  const Polynomial& primitive = *dim.polynomial()->primitive;
  const State* pool = primitive.pool;
  if (!pool) return {};
  if (primitive.range_epoch != pool->epoch) {
    const auto known = pool->known_ranges.find(&primitive);
    primitive.range =
        Intersect(RangeFromParts(primitive), known == pool->known_ranges.end() ? DimRange() : known->second);
    primitive.range_epoch = pool->epoch;
  }
  const int64_t scale = dim.polynomial()->scale;
  return Sum(scale == 1 ? primitive.range : Product(primitive.range, {scale, scale}), offset);
}

// Records that `dim` is within `range`. Returns whether that is news.
bool Tighten(Dim dim, DimRange range) {
  State* pool = PoolOf(dim, 0);
  if (!pool) return false;
  const Polynomial* primitive = dim.polynomial()->primitive;
  const int64_t scale = dim.polynomial()->scale;
  const Wide sign = scale < 0 ? -1 : 1;
  range = Product(Sum(range, {-Wide{dim.offset()}, -Wide{dim.offset()}}), {sign, sign});
  if (!IsInfinite(range.lower)) range.lower = -Floor(-range.lower, scale * sign);
  if (!IsInfinite(range.upper)) range.upper = Floor(range.upper, scale * sign);

  const DimRange before = RangeOf({primitive, 0});
  range = Intersect(range, before);
  if (range.lower > range.upper || (range.lower == before.lower && range.upper == before.upper)) return false;
  pool->known_ranges[primitive] = primitive->range = range;
  return true;
}

void ForgetDerived(State& pool) {
  ++pool.epoch;
  pool.simplified.clear();
  pool.non_negative.clear();
}

// a * b + c
std::optional<Dim> TryMultiplyAdd(Dim a, Dim b, std::optional<Dim> c) {
  const std::optional<Dim> product = TryMultiply(a, b);
  return product && c ? TryAdd(*product, *c) : std::nullopt;
}

// Proves that a value is not negative, by replacing an atom with what it may be or with a bound on it.
class Prover {
 public:
  bool NonNegative(std::optional<Dim> dim) {
    if (!dim) return false;
    const DimRange range = RangeOf(*dim);
    if (range.lower >= 0) return true;
    if (range.upper < 0 || !PoolOf(*dim, 0) || --steps_ < 0) return false;
    if (const Dim common = CommonFactor(*dim, 0); common != 1 && common != *dim && RangeOf(common).lower >= 0) {
      if (NonNegativeBeside(common, ExactDiv(*dim, common))) return true;
    }
    // The newest atom first, since its operands may cancel the older ones.
    for (size_t i = dim->terms().size(); i-- > 0 && steps_ > 0;) {
      const DimTerm& term = dim->terms()[i];
      if (term.factors.size() != 1 || term.factors[0].atom()->operands.empty()) continue;
      const std::optional<Dim> rest = TryMultiplyAdd(-term.coefficient, term.factors[0], dim);
      if (rest && Eliminate(term.coefficient, *term.factors[0].atom(), *rest)) return true;
    }
    return false;
  }

 private:
  // Whether factor * rest >= 0, for a factor that is not negative. Only a factor of at least 1 matters.
  bool NonNegativeBeside(Dim factor, std::optional<Dim> rest) {
    if (!rest) return false;
    for (const DimTerm& term : rest->terms()) {
      if (term.coefficient < 0 || term.factors != factor.terms()[0].factors) continue;
      return NonNegative(TryMultiplyAdd(-term.coefficient, factor - 1, rest));
    }
    return NonNegative(rest);
  }

  // Whether c * atom + rest >= 0.
  bool Eliminate(int64_t c, const Atom& atom, Dim rest) {
    const Dim x = atom.operands[0];
    const Dim y = atom.operands[1];
    if (atom.kind == Kind::kFloorDiv) {
      if (!y.is_constant()) {  // x / y <= x
        return c < 0 && RangeOf(x).lower >= 0 && RangeOf(y).lower >= 0 && NonNegative(TryMultiplyAdd(c, x, rest));
      }
      // x - (y - 1) <= y * atom <= x, and a multiple of y that exceeds -y is not negative.
      const Dim slack = y.offset() - 1;
      const std::optional<Dim> bound = c > 0 ? TrySubtract(x, slack) : x;
      return bound && NonNegative(TryMultiplyAdd(c, *bound, TryMultiplyAdd(y, rest, slack)));
    }
    // The atom is one of its operands. If it is the one that makes the sum larger, either proves it.
    const bool either = atom.kind == (c > 0 ? Kind::kMax : Kind::kMin);
    const bool first = NonNegative(TryMultiplyAdd(c, x, rest));
    return first == either ? first : NonNegative(TryMultiplyAdd(c, y, rest));
  }

  int steps_ = kProofSteps;
};

bool ProvedNonNegative(std::optional<Dim> dim) {
  if (!dim) return false;
  State* pool = PoolOf(*dim, 0);
  if (!pool) return RangeOf(*dim).lower >= 0;
  const auto [entry, is_new] = pool->non_negative.try_emplace(*dim);
  if (is_new) entry->second = Prover().NonNegative(dim);
  return entry->second;
}

Dim Simplified(DimOp op, Dim a, Dim b, Dim (*simplify)(Dim, Dim)) {
  State* pool = PoolOf(a, b);
  if (!pool) return OpaqueAtom(op, a, b);
  if (const auto found = pool->simplified.find({op, a, b}); found != pool->simplified.end()) return found->second;
  const Dim result = simplify(a, b);
  pool->simplified[{op, a, b}] = result;
  return result;
}

// floor(x / k), where k > 1 divides no coefficient of x, and x's offset is in [0, k).
Dim DivideRemainder(Dim x, int64_t k) {
  const DimRange range = Quotient(RangeOf(x), {k, k});
  if (range.lower == range.upper && range.lower == Narrow(range.lower)) return Narrow(range.lower);
  const int64_t scale = x.polynomial()->scale;
  if (scale < 0) {  // floor(x / k) = -floor((k - 1 - x) / k)
    return 0 - FloorDiv(k - 1 - x, k);
  }
  if (const int64_t shared = std::gcd(scale, k); shared > 1) {
    return FloorDiv(Dim(x.polynomial()->primitive, 0) * (scale / shared) + x.offset() / shared, k / shared);
  }
  for (const DimTerm& term : x.terms()) {  // floor((floor(y / m) + rest) / k) = floor((y + m * rest) / (m * k))
    const Atom& inner = *term.factors[0].atom();
    if (term.coefficient != 1 || term.factors.size() != 1 || inner.kind != Kind::kFloorDiv) continue;
    const Dim m = inner.operands[1];
    if (!m.is_constant()) continue;
    const std::optional<Dim> dividend = TryMultiplyAdd(m, x - term.factors[0], inner.operands[0]);
    const std::optional<Dim> divisor = TryMultiply(m, k);
    if (dividend && divisor) return FloorDiv(*dividend, *divisor);
  }
  return CompoundAtom(DimOp::kFloorDiv, x, k);
}

Dim DivideByConstant(Dim a, int64_t k) {
  if (k == 0 || k == kLowest) return OpaqueAtom(DimOp::kFloorDiv, a, k);
  if (k < 0) return FloorDiv(0 - a, -k);
  std::vector<DimTerm> whole;
  std::vector<DimTerm> remainder;
  for (const DimTerm& term : a.terms()) {
    if (term.coefficient % k == 0) {
      whole.push_back({term.coefficient / k, term.factors});
    } else {
      remainder.push_back(term);
    }
  }
  State& pool = *PoolOf(a, 0);
  const Wide carried = Floor(a.offset(), k);
  const Dim quotient = SumOf(pool, std::move(whole)) + Narrow(carried);
  if (remainder.empty()) return quotient;
  return quotient + DivideRemainder(SumOf(pool, std::move(remainder)) + Narrow(a.offset() - carried * k), k);
}

Dim SimplifyFloorDiv(Dim a, Dim b) {
  if (b.is_constant()) return DivideByConstant(a, b.offset());
  if (const std::optional<Dim> exact = ExactDiv(a, b)) return *exact;
  if (const Dim common = CommonFactor(a, b); common != 1) {
    const std::optional<Dim> x = ExactDiv(a, common);
    const std::optional<Dim> y = ExactDiv(b, common);
    if (x && y) return FloorDiv(*x, *y);
  }
  if (ProvedNonNegative(a) && ProvedNonNegative(TrySubtract(b - 1, a))) return 0;
  return CompoundAtom(DimOp::kFloorDiv, a, b);
}

// The form of min(a, b) or max(a, b) follows from a - b alone, so that max(n - 1, 0) is n - min(n, 1).
Dim SimplifyExtremum(DimOp op, Dim a, Dim b) {
  const std::optional<Dim> difference = TrySubtract(a, b);
  if (!difference || difference->is_constant() || difference->offset() == kLowest) return CompoundAtom(op, a, b);
  if (difference->polynomial()->scale < 0) return SimplifyExtremum(op, b, a);
  State& pool = *PoolOf(a, b);
  std::vector<DimTerm> positive = difference->terms();
  std::erase_if(positive, [](const DimTerm& term) { return term.coefficient < 0; });
  const Dim x = SumOf(pool, std::move(positive));
  const Dim y = x - *difference;

  const DimOp opposite = op == DimOp::kMin ? DimOp::kMax : DimOp::kMin;
  const std::optional<Dim> sum = TryAdd(a, y);
  const Dim result = sum && pool.compound.contains({opposite, x, y}) ? *sum - CompoundAtom(opposite, x, y)
                                                                     : (a - x) + CompoundAtom(op, x, y);
  NoteRange(result, op, a, b);
  return result;
}

// Whether `b` is 1 whenever `a` is.
bool IsOneWith(Dim a, Dim b) {
  const auto is_one_given = [&](const std::vector<Dim>& atoms, Dim value) {
    return Substitute(b, [&](Dim atom) {
             return std::ranges::count(atoms, atom) > 0 ? std::optional(value) : std::nullopt;
           }) == 1;
  };
  if (const DimTerm& product = a.terms()[0]; a.terms().size() == 1 && a.offset() == 0 && product.coefficient == 1) {
    return std::ranges::all_of(product.factors, [](Dim factor) { return factor.lower_bound() >= 0; }) &&
           is_one_given(product.factors, 1);
  }
  return std::ranges::any_of(a.terms(), [&](const DimTerm& term) {  // Solves a = 1 for one of its atoms.
    return term.coefficient == 1 && term.factors.size() == 1 && is_one_given(term.factors, term.factors[0] + 1 - a);
  });
}

using Leaves = absl::InlinedVector<Dim, 4>;

void CollectBroadcastLeaves(Dim dim, Leaves& leaves) {
  if (!dim.atom() || dim.atom()->kind != Kind::kBroadcast) return leaves.push_back(dim);
  for (const Dim operand : dim.atom()->operands) CollectBroadcastLeaves(operand, leaves);
}

// Broadcasting is associative and commutative, so the form is a sorted set, without the sizes that cannot matter.
Dim SimplifyBroadcast(Dim a, Dim b) {
  Leaves leaves;
  CollectBroadcastLeaves(a, leaves);
  CollectBroadcastLeaves(b, leaves);
  std::ranges::sort(leaves, {}, [](Dim dim) { return std::tuple(Weight(dim), dim.polynomial()->id, dim.offset()); });
  leaves.erase(std::ranges::unique(leaves).begin(), leaves.end());
  for (const Dim leaf : leaves) {
    if (ProvedDifferent(leaf, 1)) return leaf;
  }
  constexpr size_t kMaxComparedLeaves = 8;
  for (size_t i = leaves.size() <= kMaxComparedLeaves ? leaves.size() : 0; i-- > 0;) {
    const auto covers = [&](Dim other) { return other != leaves[i] && IsOneWith(other, leaves[i]); };
    if (std::ranges::any_of(leaves, covers)) leaves.erase(leaves.begin() + i);
  }
  return std::accumulate(leaves.begin() + 1, leaves.end(), leaves[0],
                         [](Dim x, Dim y) { return CompoundAtom(DimOp::kBroadcast, x, y); });
}

}  // namespace

void dim_internal::NoteRange(Dim result, DimOp op, Dim a, Dim b) {
  Tighten(result, Combine(op, RangeOf(a), RangeOf(b)));
}

int64_t Dim::lower_bound() const { return is_constant() ? offset_ : Narrow(RangeOf(*this).lower); }
int64_t Dim::upper_bound() const { return is_constant() ? offset_ : Narrow(RangeOf(*this).upper); }

bool ProvedLessOrEqual(Dim a, Dim b) {
  if (a.polynomial() == b.polynomial()) return a.offset() <= b.offset();
  // Every value fits in int64, though its range may not.
  if (a == kLowest || b == kHighest) return true;
  return RangeOf(a).upper <= RangeOf(b).lower || ProvedNonNegative(TrySubtract(b, a));
}

bool ProvedDifferent(Dim a, Dim b) {
  if (a.polynomial() == b.polynomial()) return a.offset() != b.offset();
  const std::optional<Dim> difference = TrySubtract(a, b);
  if (!difference) return false;
  if (Wide{difference->offset()} % difference->polynomial()->scale != 0) return true;
  return ProvedNonNegative(TrySubtract(*difference, 1)) || ProvedNonNegative(TrySubtract(-1, *difference));
}

Dim FloorDiv(Dim a, Dim b) {
  if (b == 1) return a;
  if (b == -1) return 0 - a;
  if (a.is_constant() && b.is_constant() && b != 0) return Narrow(Floor(a.offset(), b.offset()));
  return Simplified(DimOp::kFloorDiv, a, b, SimplifyFloorDiv);
}

Dim Min(Dim a, Dim b) {
  if (ProvedLessOrEqual(a, b)) return a;
  if (ProvedLessOrEqual(b, a)) return b;
  return Simplified(DimOp::kMin, a, b, [](Dim x, Dim y) { return SimplifyExtremum(DimOp::kMin, x, y); });
}

Dim Max(Dim a, Dim b) {
  if (ProvedLessOrEqual(a, b)) return b;
  if (ProvedLessOrEqual(b, a)) return a;
  return Simplified(DimOp::kMax, a, b, [](Dim x, Dim y) { return SimplifyExtremum(DimOp::kMax, x, y); });
}

Dim Broadcast(Dim a, Dim b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  if (a.is_constant() || b.is_constant()) return a.is_constant() ? a : b;
  return Simplified(DimOp::kBroadcast, a, b, SimplifyBroadcast);
}

bool DimPool::Bound(Dim dim, int64_t lower, int64_t upper) {
  const DimRange range{lower == kLowest ? -kInfinity : lower, upper == kHighest ? kInfinity : upper};
  if (!Tighten(dim, range)) return false;
  for (const DimTerm& term : dim.terms()) {  // past + seq <= 1024 bounds each of the two.
    const Dim part = SumOf(*state_, {term});
    Tighten(part, Sum(range, RangeOf(part - dim)));
  }
  ForgetDerived(*state_);
  return true;
}

void DimPool::ForgetBounds() {
  state_->known_ranges.clear();
  ForgetDerived(*state_);
}

}  // namespace ortopt
