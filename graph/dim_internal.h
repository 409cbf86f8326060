// What dim.cc (polynomials) and dim_bounds.cc (order, and the atoms that depend on it) share.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "graph/dim.h"

namespace ortopt {

// An inclusive range of integers. An end of magnitude kInfinity is absent.
struct DimRange {
  using Wide = __int128;
  static constexpr Wide kInfinity = Wide{1} << 100;
  Wide lower = -kInfinity;
  Wide upper = kInfinity;
};

// A sum of terms without a constant. Terms of higher degree come first; then terms and factors go by atom id.
struct Polynomial {
  DimPool::State* pool = nullptr;  // Null for the result of constants that overflowed, which belongs to no model.
  int id = 0;
  int weight = 0;  // The number of atoms at any depth. Its limit bounds every recursion.
  const Atom* atom = nullptr;
  const Graph* scope = nullptr;
  std::vector<DimTerm> terms;
  // This is `scale` times `primitive`, whose coefficients share no divisor and begin with a positive one.
  const Polynomial* primitive = nullptr;
  int64_t scale = 1;
  DimRange symbol_range;

  mutable DimRange range;  // Valid if `range_epoch` is the pool's.
  mutable int range_epoch = -1;
};

enum class DimOp { kAdd, kMultiply, kExactDiv, kFloorDiv, kMin, kMax, kBroadcast };

struct DimPool::State {
  using Operation = std::tuple<DimOp, Dim, Dim>;

  std::deque<Atom> atoms;
  std::deque<Polynomial> polynomials;
  absl::flat_hash_map<std::vector<int64_t>, const Polynomial*> polynomials_by_terms;
  absl::flat_hash_map<std::string, Dim> named;
  absl::flat_hash_map<std::tuple<bool, int, int, const Graph*>, Dim> unknown;
  absl::flat_hash_map<Operation, Dim> compound;
  absl::flat_hash_map<Operation, Dim> opaque;
  absl::flat_hash_map<Operation, std::optional<Dim>> arithmetic;
  // The last of those to fall into each slot. Layouts ask for the same few all the time.
  std::array<std::pair<Operation, std::optional<Dim>>, 251> recent_arithmetic{};

  // Bounds of primitive polynomials that their terms do not show, and the caches that depend on bounds.
  absl::flat_hash_map<const Polynomial*, DimRange> known_ranges;
  int epoch = 0;
  absl::flat_hash_map<Operation, Dim> simplified;
  absl::flat_hash_map<Dim, bool> non_negative;
};

namespace dim_internal {

// The pool in which to combine two values; null if both are constant or one belongs to no model.
DimPool::State* PoolOf(Dim a, Dim b);
int Weight(Dim dim);

// These give nothing where the operators would give an opaque atom.
std::optional<Dim> TryAdd(Dim a, Dim b);
std::optional<Dim> TryMultiply(Dim a, Dim b);
std::optional<Dim> TrySubtract(Dim a, Dim b);
// The sum of some of a normal form's terms, in their order, perhaps with other coefficients.
Dim SumOf(DimPool::State& pool, std::vector<DimTerm> terms);
// The product of the atoms that divide every term of both.
Dim CommonFactor(Dim a, Dim b);

// The atom for op(a, b) as it stands, or an opaque one if that would be too large.
Dim CompoundAtom(DimOp op, Dim a, Dim b);
Dim OpaqueAtom(DimOp op, Dim a, Dim b);

// Records the bounds that `result` has because it is op(a, b), which its normal form may hide.
void NoteRange(Dim result, DimOp op, Dim a, Dim b);

}  // namespace dim_internal
}  // namespace ortopt
