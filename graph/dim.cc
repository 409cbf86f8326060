// Interned polynomials: their arithmetic, substitution and text.
#include "graph/dim.h"

#include <algorithm>
#include <limits>
#include <mutex>
#include <numeric>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "graph/dim_internal.h"
#include "graph/graph.h"

namespace ortopt {

using namespace dim_internal;  // NOLINT(google-build-using-namespace)

namespace {

using State = DimPool::State;
using Terms = std::vector<DimTerm>;

constexpr int kMaxTerms = 32;
constexpr int kMaxWeight = 160;
constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();

bool AtomBefore(Dim a, Dim b) { return a.atom()->id < b.atom()->id; }

// A monomial order: multiplying two terms by a third keeps their order, which long division needs.
bool TermBefore(const DimTerm& a, const DimTerm& b) {
  if (a.factors.size() != b.factors.size()) return a.factors.size() > b.factors.size();
  return std::ranges::lexicographical_compare(a.factors, b.factors, AtomBefore);
}

const Graph* ScopeOf(Dim dim) { return dim.is_constant() ? nullptr : dim.polynomial()->scope; }

const Graph* Innermost(const Graph* a, const Graph* b) { return !a || (b && a != b && a->Encloses(*b)) ? b : a; }

Polynomial& NewPolynomial(State& pool) {
  Polynomial& polynomial = pool.polynomials.emplace_back();
  polynomial.pool = &pool;
  polynomial.id = static_cast<int>(pool.polynomials.size());
  polynomial.primitive = &polynomial;
  return polynomial;
}

Polynomial& NewAtom(State& pool, Atom atom) {
  Polynomial& polynomial = NewPolynomial(pool);
  atom.id = static_cast<int>(pool.atoms.size());
  polynomial.weight = 1;
  for (const Dim operand : atom.operands) polynomial.weight += Weight(operand);
  polynomial.scope = atom.scope;
  polynomial.atom = &pool.atoms.emplace_back(std::move(atom));
  polynomial.terms = {{1, {Dim(&polynomial, 0)}}};
  return polynomial;
}

Dim NewSymbol(State& pool, std::string_view name, const Graph* scope, DimRange range) {
  Polynomial& polynomial = NewAtom(pool, {.name = std::string(name), .scope = scope});
  polynomial.symbol_range = range;
  return {&polynomial, 0};
}

int WeightOf(const Terms& terms) {
  int weight = 0;
  for (const DimTerm& term : terms) {
    for (const Dim factor : term.factors) weight += Weight(factor);
  }
  return weight;
}

// The terms with the offset among them, as one without factors.
Terms AllTerms(Dim dim) {
  Terms terms = dim.terms();
  if (dim.offset() != 0) terms.push_back({dim.offset(), {}});
  return terms;
}

// Sorts and merges terms, among which may be constants.
std::optional<Dim> Normalize(State& pool, Terms terms) {
  std::ranges::stable_sort(terms, TermBefore);
  Terms merged;
  for (DimTerm& term : terms) {
    if (merged.empty() || merged.back().factors != term.factors) {
      merged.push_back(std::move(term));
    } else if (__builtin_add_overflow(merged.back().coefficient, term.coefficient, &merged.back().coefficient)) {
      return std::nullopt;
    }
  }
  int64_t offset = 0;
  if (!merged.empty() && merged.back().factors.empty()) {
    offset = merged.back().coefficient;
    merged.pop_back();
  }
  std::erase_if(merged, [](const DimTerm& term) { return term.coefficient == 0; });
  // Every coefficient can be negated.
  if (std::ranges::count(merged, kLowest, &DimTerm::coefficient) > 0) return std::nullopt;
  if (merged.size() > kMaxTerms || WeightOf(merged) > kMaxWeight) return std::nullopt;
  return Dim(SumOf(pool, std::move(merged)).polynomial(), offset);
}

using Compute = absl::FunctionRef<std::optional<Dim>()>;

std::optional<Dim> Remembered(State& pool, const State::Operation& operation, Compute compute) {
  if (const auto found = pool.arithmetic.find(operation); found != pool.arithmetic.end()) return found->second;
  const std::optional<Dim> result = compute();
  return pool.arithmetic[operation] = result;
}

// One of `a` and `b` is not constant.
inline std::optional<Dim> Cached(State& pool, DimOp op, Dim a, Dim b, Compute compute) {
  const auto word = [](Dim dim) {
    return (dim.is_constant() ? 0 : dim.polynomial()->id * 977U) + static_cast<uint32_t>(dim.offset());
  };
  const State::Operation operation{op, a, b};
  auto& recent =
      pool.recent_arithmetic[(word(a) * 13 + word(b) + static_cast<int>(op)) % pool.recent_arithmetic.size()];
  if (recent.first != operation) recent = {operation, Remembered(pool, operation, compute)};
  return recent.second;
}

std::optional<int64_t> ExactQuotient(int64_t a, int64_t b) {
  if (b == 0 || (a == kLowest && b == -1) || a % b != 0) return std::nullopt;
  return a / b;
}

std::optional<DimTerm> TermQuotient(const DimTerm& a, const DimTerm& b) {
  const std::optional<int64_t> coefficient = ExactQuotient(a.coefficient, b.coefficient);
  if (!coefficient || !std::ranges::includes(a.factors, b.factors, AtomBefore)) return std::nullopt;
  DimTerm quotient{*coefficient, {}};
  std::ranges::set_difference(a.factors, b.factors, std::back_inserter(quotient.factors), AtomBefore);
  return quotient;
}

// Long division would intern every remainder on the way.
std::optional<Dim> DivideByTerm(State& pool, Dim a, const DimTerm& divisor) {
  Terms terms = AllTerms(a);
  for (DimTerm& term : terms) {
    std::optional<DimTerm> quotient = TermQuotient(term, divisor);
    if (!quotient) return std::nullopt;
    term = *std::move(quotient);
  }
  return Normalize(pool, std::move(terms));
}

std::optional<Dim> LongDivision(State& pool, Dim a, Dim b) {
  const Terms divisor = AllTerms(b);
  if (divisor.size() == 1) return DivideByTerm(pool, a, divisor.front());
  std::optional<Dim> quotient = 0;
  std::optional<Dim> remainder = a;
  for (int step = 0; step <= kMaxTerms && quotient && remainder; ++step) {
    if (*remainder == 0) return quotient;
    const std::optional<DimTerm> term = TermQuotient(AllTerms(*remainder).front(), divisor.front());
    const std::optional<Dim> part = term ? Normalize(pool, {*term}) : std::nullopt;
    const std::optional<Dim> product = part ? TryMultiply(*part, b) : std::nullopt;
    if (!product) break;
    quotient = TryAdd(*quotient, *part);
    remainder = TrySubtract(*remainder, *product);
  }
  return std::nullopt;
}

Dim SubstituteInAtom(Dim dim, absl::FunctionRef<std::optional<Dim>(Dim)> replace) {
  if (const std::optional<Dim> replacement = replace(dim)) return *replacement;
  const Atom& atom = *dim.atom();
  if (atom.operands.empty()) return dim;
  const Dim a = Substitute(atom.operands[0], replace);
  const Dim b = Substitute(atom.operands[1], replace);
  if (atom.kind == Atom::Kind::kFloorDiv) return FloorDiv(a, b);
  if (atom.kind == Atom::Kind::kBroadcast) return Broadcast(a, b);
  return atom.kind == Atom::Kind::kMin ? Min(a, b) : Max(a, b);
}

void CollectSymbols(Dim dim, std::vector<Dim>& symbols) {
  for (const DimTerm& term : dim.terms()) {
    for (const Dim factor : term.factors) {
      if (factor.atom()->operands.empty()) symbols.push_back(factor);
      for (const Dim operand : factor.atom()->operands) CollectSymbols(operand, symbols);
    }
  }
}

// A model may use any text as a name, "past + 1" included, and that name means something else.
std::string UnlikeAnyName(std::string text, const State& pool) {
  while (pool.named.contains(text)) text += '#';
  return text;
}

std::string ExpressionText(Dim dim);

std::string AtomText(Dim dim) {
  const Atom& atom = *dim.atom();
  const State* pool = dim.polynomial()->pool;
  if (!pool) return atom.name;
  if (!atom.operands.empty()) {
    const char* function = atom.kind == Atom::Kind::kFloorDiv ? "floordiv"
                           : atom.kind == Atom::Kind::kMin    ? "min"
                           : atom.kind == Atom::Kind::kMax    ? "max"
                                                              : "broadcast";
    return absl::StrCat(function, "(", ExpressionText(atom.operands[0]), ", ", ExpressionText(atom.operands[1]), ")");
  }
  if (atom.name.empty()) return UnlikeAnyName(absl::StrCat("unk__", atom.id), *pool);
  const bool plain = !absl::ascii_isdigit(atom.name[0]) &&
                     std::ranges::all_of(atom.name, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
  return plain ? atom.name : absl::StrCat("'", absl::CEscape(atom.name), "'");
}

std::string ExpressionText(Dim dim) {
  if (dim.is_constant()) return absl::StrCat(dim.offset());
  std::string text;
  for (const DimTerm& term : AllTerms(dim)) {
    const bool negative = term.coefficient < 0;
    const uint64_t magnitude = negative ? -static_cast<uint64_t>(term.coefficient) : term.coefficient;
    text += text.empty() ? (negative ? "-" : "") : (negative ? " - " : " + ");
    const char* separator = "";
    if (magnitude != 1 || term.factors.empty()) {
      absl::StrAppend(&text, magnitude);
      separator = "*";
    }
    for (const Dim factor : term.factors) absl::StrAppend(&text, std::exchange(separator, "*"), AtomText(factor));
  }
  return text;
}

// Constants name no pool, so what they overflow to is kept for the whole process. Its text is a digest of how it came
// about, which does not depend on the other models of the process.
Dim OverflowAtom(DimOp op, Dim a, Dim b) {
  static absl::NoDestructor<State> shared;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  Dim& found = shared->opaque[{op, a, b}];
  if (found.is_constant()) {
    const std::string origin = absl::StrCat(static_cast<int>(op), ",", a.ToString(), ",", b.ToString());
    const std::string name = absl::StrCat("overflow#", absl::Hex(std::hash<std::string>()(origin)));
    Polynomial& polynomial = NewAtom(*shared, {.kind = Atom::Kind::kOpaque, .name = name});
    polynomial.pool = nullptr;
    found = Dim(&polynomial, 0);
  }
  return found;
}

}  // namespace

namespace dim_internal {

State* PoolOf(Dim a, Dim b) {
  if (a.is_constant()) return b.is_constant() ? nullptr : b.polynomial()->pool;
  return b.is_constant() || b.polynomial()->pool ? a.polynomial()->pool : nullptr;
}

int Weight(Dim dim) { return dim.is_constant() ? 0 : dim.polynomial()->weight; }

Dim SumOf(State& pool, Terms terms) {
  if (terms.empty()) return 0;
  if (terms.size() == 1 && terms[0].coefficient == 1 && terms[0].factors.size() == 1) return terms[0].factors[0];
  std::vector<int64_t> key;
  for (const DimTerm& term : terms) {
    key.insert(key.end(), {term.coefficient, std::ssize(term.factors)});
    for (const Dim factor : term.factors) key.push_back(factor.atom()->id);
  }
  const auto [entry, is_new] = pool.polynomials_by_terms.try_emplace(std::move(key));
  if (!is_new) return {entry->second, 0};

  Polynomial& polynomial = NewPolynomial(pool);
  entry->second = &polynomial;
  polynomial.terms = terms;
  polynomial.weight = WeightOf(terms);
  int64_t divisor = 0;
  for (const DimTerm& term : terms) {
    divisor = std::gcd(divisor, term.coefficient);
    for (const Dim factor : term.factors) polynomial.scope = Innermost(polynomial.scope, ScopeOf(factor));
  }
  polynomial.scale = terms[0].coefficient < 0 ? -divisor : divisor;
  if (polynomial.scale != 1) {
    for (DimTerm& term : terms) term.coefficient /= polynomial.scale;
    polynomial.primitive = SumOf(pool, std::move(terms)).polynomial();
  }
  return {&polynomial, 0};
}

std::optional<Dim> TryAdd(Dim a, Dim b) {
  int64_t offset = 0;
  if (__builtin_add_overflow(a.offset(), b.offset(), &offset)) return std::nullopt;
  if (a.is_constant() || b.is_constant()) return Dim(a.is_constant() ? b.polynomial() : a.polynomial(), offset);
  State* pool = PoolOf(a, b);
  if (!pool) return std::nullopt;
  const std::optional<Dim> sum = Cached(*pool, DimOp::kAdd, {a.polynomial(), 0}, {b.polynomial(), 0}, [&] {
    Terms terms = a.terms();
    terms.insert(terms.end(), b.terms().begin(), b.terms().end());
    return Normalize(*pool, std::move(terms));
  });
  return sum ? std::optional(Dim(sum->polynomial(), offset)) : std::nullopt;
}

std::optional<Dim> TryMultiply(Dim a, Dim b) {
  if (a == 0 || b == 1) return a;
  if (b == 0 || a == 1) return b;
  if (a.is_constant() && b.is_constant()) {
    int64_t product = 0;
    return __builtin_mul_overflow(a.offset(), b.offset(), &product) ? std::nullopt : std::optional<Dim>(product);
  }
  State* pool = PoolOf(a, b);
  if (!pool) return std::nullopt;
  return Cached(*pool, DimOp::kMultiply, a, b, [&]() -> std::optional<Dim> {
    const Terms right = AllTerms(b);
    Terms terms;
    for (const DimTerm& x : AllTerms(a)) {
      for (const DimTerm& y : right) {
        DimTerm& term = terms.emplace_back();
        if (__builtin_mul_overflow(x.coefficient, y.coefficient, &term.coefficient)) return std::nullopt;
        std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors), AtomBefore);
      }
    }
    return Normalize(*pool, std::move(terms));
  });
}

std::optional<Dim> TrySubtract(Dim a, Dim b) {
  int64_t offset = 0;
  if (__builtin_sub_overflow(a.offset(), b.offset(), &offset)) return std::nullopt;
  if (a.polynomial() == b.polynomial()) return offset;
  const std::optional<Dim> negated = TryMultiply({b.polynomial(), 0}, -1);
  return negated ? TryAdd({a.polynomial(), offset}, *negated) : std::nullopt;
}

Dim CommonFactor(Dim a, Dim b) {
  State* pool = PoolOf(a, b);
  if (!pool || a.offset() != 0 || b.offset() != 0) return 1;
  std::vector<Dim> common = (a.is_constant() ? b : a).terms().front().factors;
  for (const Dim dim : {a, b}) {
    for (const DimTerm& term : dim.terms()) {
      std::vector<Dim> shared;
      std::ranges::set_intersection(common, term.factors, std::back_inserter(shared), AtomBefore);
      common = std::move(shared);
    }
  }
  return common.empty() ? 1 : SumOf(*pool, {{1, std::move(common)}});
}

Dim CompoundAtom(DimOp op, Dim a, Dim b) {
  State* pool = PoolOf(a, b);
  if (!pool || Weight(a) + Weight(b) >= kMaxWeight) return OpaqueAtom(op, a, b);
  Dim& found = pool->compound[{op, a, b}];
  if (found.is_constant()) {
    const Atom::Kind kind = op == DimOp::kFloorDiv ? Atom::Kind::kFloorDiv
                            : op == DimOp::kMin    ? Atom::Kind::kMin
                            : op == DimOp::kMax    ? Atom::Kind::kMax
                                                   : Atom::Kind::kBroadcast;
    found = Dim(&NewAtom(*pool, {.kind = kind, .operands = {a, b}, .scope = Innermost(ScopeOf(a), ScopeOf(b))}), 0);
  }
  return found;
}

Dim OpaqueAtom(DimOp op, Dim a, Dim b) {
  State* pool = PoolOf(a, 0) ? PoolOf(a, 0) : PoolOf(b, 0);
  if (!pool) return OverflowAtom(op, a, b);
  Dim& found = pool->opaque[{op, a, b}];
  if (found.is_constant()) {
    found = Dim(&NewAtom(*pool, {.kind = Atom::Kind::kOpaque, .scope = Innermost(ScopeOf(a), ScopeOf(b))}), 0);
  }
  const Dim result = found;
  NoteRange(result, op, a, b);
  return result;
}

}  // namespace dim_internal

const std::vector<DimTerm>& Dim::terms() const {
  static const absl::NoDestructor<Terms> kNone;
  return polynomial_ ? polynomial_->terms : *kNone;
}

const Atom* Dim::atom() const { return polynomial_ && offset_ == 0 ? polynomial_->atom : nullptr; }

std::string Dim::ToString() const {
  if (atom() && !atom()->name.empty()) return atom()->name;
  const State* pool = PoolOf(*this, 0);
  return pool ? UnlikeAnyName(ExpressionText(*this), *pool) : ExpressionText(*this);
}

Dim operator+(Dim a, Dim b) {
  const std::optional<Dim> sum = TryAdd(a, b);
  return sum ? *sum : OpaqueAtom(DimOp::kAdd, a, b);
}

Dim operator-(Dim a, Dim b) {
  const std::optional<Dim> difference = TrySubtract(a, b);
  return difference ? *difference : a + b * -1;
}

Dim MultiplySymbolically(Dim a, Dim b) {
  const std::optional<Dim> product = TryMultiply(a, b);
  return product ? *product : OpaqueAtom(DimOp::kMultiply, a, b);
}

std::optional<Dim> ExactDiv(Dim a, Dim b) {
  if (a.is_constant() && b.is_constant()) return ExactQuotient(a.offset(), b.offset());
  if (b == 0) return std::nullopt;
  if (a == 0 || b == 1) return a;
  if (a == b) return 1;
  State* pool = PoolOf(a, b);
  if (!pool) return std::nullopt;
  return Cached(*pool, DimOp::kExactDiv, a, b, [&] { return LongDivision(*pool, a, b); });
}

Dim Substitute(Dim dim, absl::FunctionRef<std::optional<Dim>(Dim atom)> replace) {
  absl::InlinedVector<Dim, 8> replaced;
  bool changed = false;
  for (const DimTerm& term : dim.terms()) {
    for (const Dim factor : term.factors) changed |= replaced.emplace_back(SubstituteInAtom(factor, replace)) != factor;
  }
  if (!changed) return dim;
  Dim sum = dim.offset();
  const Dim* next = replaced.data();
  for (const DimTerm& term : dim.terms()) {
    Dim product = term.coefficient;
    for (size_t i = 0; i < term.factors.size(); ++i) product = product * *next++;
    sum = sum + product;
  }
  return sum;
}

std::vector<Dim> SymbolsOf(Dim dim) {
  std::vector<Dim> symbols;
  CollectSymbols(dim, symbols);
  std::ranges::sort(symbols, AtomBefore);
  symbols.erase(std::ranges::unique(symbols).begin(), symbols.end());
  return symbols;
}

DimPool::DimPool() : state_(std::make_unique<State>()) {}
DimPool::~DimPool() = default;

Dim DimPool::Named(std::string_view name) {
  Dim& found = state_->named[name];
  if (found.is_constant()) found = NewSymbol(*state_, name, nullptr, {0, kMaxSize});
  return found;
}

Dim DimPool::UnknownSize(int value_id, int axis, const Graph* scope) {
  Dim& found = state_->unknown[{true, value_id, axis, scope}];
  if (found.is_constant()) found = NewSymbol(*state_, "", scope, {0, kMaxSize});
  return found;
}

Dim DimPool::UnknownElement(int value_id, int index, const Graph* scope) {
  Dim& found = state_->unknown[{false, value_id, index, scope}];
  if (found.is_constant()) found = NewSymbol(*state_, "", scope, {kLowest, std::numeric_limits<int64_t>::max()});
  return found;
}

}  // namespace ortopt
