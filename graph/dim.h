// Symbolic integers, for dimensions and for the contents of shape tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"

namespace ortopt {

class Graph;
struct Polynomial;
struct Atom;
struct DimTerm;

// A constant plus an interned sum of products of atoms. The form is normal, so == is cheap, and means "proved equal":
// != only means "not proved equal". Arithmetic that overflows or grows too large gives an opaque atom.
class Dim {
 public:
  Dim(int64_t constant = 0) : offset_(constant) {}
  Dim(const Polynomial* polynomial, int64_t offset) : polynomial_(polynomial), offset_(offset) {}

  bool is_constant() const { return polynomial_ == nullptr; }
  std::optional<int64_t> constant() const { return is_constant() ? std::optional(offset_) : std::nullopt; }

  // Proved bounds, inclusive; the ends of int64 where there is none.
  int64_t lower_bound() const;
  int64_t upper_bound() const;

  // The value is offset() plus the sum of terms().
  int64_t offset() const { return offset_; }
  const Polynomial* polynomial() const { return polynomial_; }
  const std::vector<DimTerm>& terms() const;
  // The atom that this is, with nothing added and no factor; otherwise null.
  const Atom* atom() const;

  // The same text for the same value within a model, and another for any other: "past + seq".
  std::string ToString() const;

  friend bool operator==(const Dim&, const Dim&) = default;
  template <typename H>
  friend H AbslHashValue(H hash, const Dim& dim) {
    return H::combine(std::move(hash), dim.polynomial_, dim.offset_);
  }

 private:
  const Polynomial* polynomial_ = nullptr;
  int64_t offset_ = 0;
};

struct Atom {
  enum class Kind { kSymbol, kFloorDiv, kMin, kMax, kBroadcast, kOpaque };
  Kind kind = Kind::kSymbol;
  int id = 0;  // In order of creation.
  // Two, or none for a symbol or an opaque atom. What the operands of a min or max share is moved out of it, and
  // where both occur, one is written through the other: min(seq + 2, 514) is min(seq, 512) + 2.
  std::vector<Dim> operands;
  std::string name;  // The model's name for a symbol; empty if it has none.
  // The innermost graph in which the atom has a meaning; null if it has one everywhere.
  const Graph* scope = nullptr;
};

struct DimTerm {
  int64_t coefficient = 1;
  std::vector<Dim> factors;  // Each is one atom. A power repeats it.
};

Dim operator+(Dim a, Dim b);
Dim operator-(Dim a, Dim b);
Dim MultiplySymbolically(Dim a, Dim b);
// Layouts multiply all the time, and mostly by 1 or by constants.
inline Dim operator*(Dim a, Dim b) {
  int64_t product = 0;
  if (a.is_constant() && b.is_constant() && !__builtin_mul_overflow(a.offset(), b.offset(), &product)) return product;
  return a == 1 ? b : b == 1 ? a : MultiplySymbolically(a, b);
}
// Rounds toward minus infinity, given that `b` is not 0. Division by the constant 0 is opaque.
Dim FloorDiv(Dim a, Dim b);
Dim Min(Dim a, Dim b);
Dim Max(Dim a, Dim b);
// The size that two dimensions broadcast to, given that they do. They must not be two different constants other than 1.
Dim Broadcast(Dim a, Dim b);
// The q with q * b == a, if the normal form shows one.
std::optional<Dim> ExactDiv(Dim a, Dim b);

bool ProvedLessOrEqual(Dim a, Dim b);
bool ProvedDifferent(Dim a, Dim b);

// Rebuilds `dim` with each atom for which `replace` has a value replaced by it, at any depth.
Dim Substitute(Dim dim, absl::FunctionRef<std::optional<Dim>(Dim atom)> replace);
// The symbols and opaque atoms in `dim`, at any depth, each once, in order of creation.
std::vector<Dim> SymbolsOf(Dim dim);

// Owns the symbols and expressions of one model. A Dim is valid as long as its pool.
class DimPool {
 public:
  // No dimension of a tensor that exists is larger.
  static constexpr int64_t kMaxSize = int64_t{1} << 48;

  DimPool();
  ~DimPool();

  // The size that the model calls `name`.
  Dim Named(std::string_view name);
  // A size, from 0 to kMaxSize, that is equal only to itself. The same key gives the same symbol, so that inferring a
  // node twice gives the same facts.
  Dim UnknownSize(int value_id, int axis, const Graph* scope);
  // The same for an element of a small integer tensor, which can have any value.
  Dim UnknownElement(int value_id, int index, const Graph* scope);

  // Records that a symbol, or any expression, is within these bounds for every input that the model accepts.
  // Expressions built before stay right, but may no longer be in normal form, so inference must run again. Returns
  // whether that is news. Bounds that no value meets are ignored.
  bool Bound(Dim dim, int64_t lower, int64_t upper);
  // Undoes every call of Bound, for when the model comes to accept other inputs.
  void ForgetBounds();

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace ortopt
