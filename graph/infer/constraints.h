// What holds for every input that a model accepts, because one of its operators would fail otherwise.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "graph/dim.h"

namespace ortopt {

// Values for some atoms, such as {batch: 0, seq: 0}.
using Assignment = absl::InlinedVector<std::pair<Dim, int64_t>, 3>;

Dim Assign(Dim dim, const Assignment& assignment);

// Whenever `dim` is 0 and `given` holds, one of the results holds. Each extends `given`. Gives nothing if the form of
// `dim` does not show them.
std::optional<std::vector<Assignment>> ZeroCases(Dim dim, const Assignment& given = {});

// The constraints of one graph. They hold whenever it runs, so also in the graphs nested in it.
class Constraints {
 public:
  // Each of these returns whether it added something.
  bool AddEquality(Dim atom, Dim value);  // `value` must not contain `atom`.
  bool AddNonNegative(Dim dim);
  bool AddImpossible(const Assignment& assignment);

  // With the equalities applied.
  Dim Normalize(Dim dim) const;
  bool ProvesNonNegative(Dim dim) const;
  bool Excludes(const Assignment& assignment) const;

 private:
  absl::flat_hash_map<Dim, Dim> equalities_;
  mutable absl::flat_hash_map<Dim, Dim> normalized_;
  std::vector<Dim> non_negative_;
  std::vector<Assignment> impossible_;
};

}  // namespace ortopt
