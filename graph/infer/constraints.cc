#include "graph/infer/constraints.h"

#include <algorithm>

namespace ortopt {
namespace {

// Each list is searched for every query, so a model that would need more just proves less.
constexpr size_t kMaxListed = 32;
constexpr size_t kMaxCases = 16;
constexpr int kMaxSubstitutions = 8;

using Cases = std::optional<std::vector<Assignment>>;

Cases AnyIsZero(const std::vector<Dim>& dims, const Assignment& given) {
  std::vector<Assignment> all;
  for (const Dim dim : dims) {
    const Cases cases = ZeroCases(dim, given);
    if (!cases || all.size() + cases->size() > kMaxCases) return std::nullopt;
    all.insert(all.end(), cases->begin(), cases->end());
  }
  return all;
}

// Keeps the cases in which one of `dims` is 0 as well.
Cases Refine(const Cases& cases, const std::vector<Dim>& dims) {
  if (!cases) return std::nullopt;
  std::vector<Assignment> all;
  for (const Assignment& given : *cases) {
    const Cases refined = AnyIsZero(dims, given);
    if (!refined || all.size() + refined->size() > kMaxCases) return std::nullopt;
    all.insert(all.end(), refined->begin(), refined->end());
  }
  return all;
}

Assignment With(Assignment assignment, Dim atom, int64_t value) {
  assignment.emplace_back(atom, value);
  return assignment;
}

bool IsNonNegative(Dim dim) { return dim.lower_bound() >= 0; }

}  // namespace

Dim Assign(Dim dim, const Assignment& assignment) {
  if (dim.is_constant() || assignment.empty()) return dim;
  return Substitute(dim, [&](Dim atom) -> std::optional<Dim> {
    for (const auto& [assigned, value] : assignment) {
      if (assigned == atom) return value;
    }
    return std::nullopt;
  });
}

Cases ZeroCases(Dim dim, const Assignment& given) {
  dim = Assign(dim, given);
  if (dim == 0) return std::vector{given};
  if (ProvedDifferent(dim, 0)) return std::vector<Assignment>{};
  if (const Atom* atom = dim.atom()) {
    const bool is_an_operand = atom->kind == Atom::Kind::kMin || atom->kind == Atom::Kind::kBroadcast;
    const Cases cases = is_an_operand ? AnyIsZero(atom->operands, given) : std::nullopt;
    return cases ? cases : std::vector{With(given, dim, 0)};
  }
  if (const Dim shifted = dim - dim.offset(); shifted.atom()) {
    const std::optional<int64_t> value = (shifted - dim).constant();
    return value ? Cases(std::vector{With(given, shifted, *value)}) : std::nullopt;
  }
  if (dim.offset() != 0) return std::nullopt;
  for (const Dim factor : dim.terms().front().factors) {
    const std::optional<Dim> rest = dim.terms().size() > 1 ? ExactDiv(dim, factor) : std::nullopt;
    if (rest) return AnyIsZero({factor, *rest}, given);
  }
  // A sum of terms that are not negative is 0 only if each has a factor that is.
  Cases cases = std::vector{given};
  for (const DimTerm& term : dim.terms()) {
    const bool can_cancel = term.coefficient < 0 || !std::ranges::all_of(term.factors, IsNonNegative);
    if (can_cancel && dim.terms().size() > 1) return std::nullopt;
    cases = Refine(cases, term.factors);
  }
  return cases;
}

bool Constraints::AddEquality(Dim atom, Dim value) {
  if (!equalities_.emplace(atom, value).second) return false;
  if (!normalized_.empty()) normalized_ = {};
  return true;
}

bool Constraints::AddNonNegative(Dim dim) {
  if (non_negative_.size() == kMaxListed || ProvesNonNegative(dim)) return false;
  non_negative_.push_back(dim);
  return true;
}

bool Constraints::AddImpossible(const Assignment& assignment) {
  if (impossible_.size() == kMaxListed || Excludes(assignment)) return false;
  impossible_.push_back(assignment);
  return true;
}

Dim Constraints::Normalize(Dim dim) const {
  if (dim.is_constant() || equalities_.empty()) return dim;
  const auto [entry, is_new] = normalized_.try_emplace(dim, dim);
  // A value may hold an atom that a later equality replaces.
  for (int round = 0; is_new && round < kMaxSubstitutions; ++round) {
    const Dim next = Substitute(entry->second, [&](Dim atom) -> std::optional<Dim> {
      const auto found = equalities_.find(atom);
      return found == equalities_.end() ? std::nullopt : std::optional(found->second);
    });
    if (std::exchange(entry->second, next) == next) break;
  }
  return entry->second;
}

bool Constraints::ProvesNonNegative(Dim dim) const {
  return std::ranges::any_of(non_negative_, [&](Dim known) { return ProvedLessOrEqual(Normalize(known), dim); });
}

bool Constraints::Excludes(const Assignment& assignment) const {
  return std::ranges::any_of(impossible_, [&](const Assignment& impossible) {
    return std::ranges::all_of(
        impossible, [&](const auto& entry) { return Assign(Normalize(entry.first), assignment) == entry.second; });
  });
}

}  // namespace ortopt
