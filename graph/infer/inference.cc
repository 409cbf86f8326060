#include "graph/infer/inference.h"

#include <algorithm>

namespace ortopt {
namespace {

constexpr size_t kMaxAssumptions = 16;

bool Contains(Dim dim, Dim atom) {
  bool found = false;
  Substitute(dim, [&](Dim part) -> std::optional<Dim> {
    found |= part == atom;
    return std::nullopt;
  });
  return found;
}

bool IsSymbol(Dim dim) { return dim.atom() && dim.atom()->kind == Atom::Kind::kSymbol; }

}  // namespace

Graph* TakenBranch(const Node& node) {
  if (node.op().name != "If" || !node.input(0)) return nullptr;
  const std::optional<Contents>& condition = node.input(0)->facts().contents;
  if (!condition || condition->size() != 1 || !condition->front().is_constant()) return nullptr;
  Graph* const* branch = node.Get<Graph*>(condition->front() == 0 ? "else_branch" : "then_branch");
  return branch ? *branch : nullptr;
}

Inference::Inference(Node& inferred)
    : node(inferred), state(StateOf(inferred.graph().model())), outputs_(inferred.outputs().size()) {
  if (state.constraints.empty()) return;
  for (const Node* inner = &node; inner; inner = inner->graph().owner()) {
    const auto found = state.constraints.find(&inner->graph());
    if (found != state.constraints.end()) constraints_.push_back(&found->second);
  }
}

const Facts Inference::kNothing;

const Shape* Inference::shape(int slot, int min_rank, int max_rank) const {
  const Shape* found = shape(slot);
  return found && std::ssize(*found) >= min_rank && std::ssize(*found) <= max_rank ? found : nullptr;
}

std::optional<Contents> Inference::Elements(int slot) const {
  if (contents(slot)) return *contents(slot);
  const Shape* list = shape(slot, 0, 1);
  if (!list || (in(slot).dtype != DType::kInt64 && in(slot).dtype != DType::kInt32)) return std::nullopt;
  const std::optional<int64_t> count = ElementCount(*list).constant();
  if (!count || *count > Facts::kMaxContents) return std::nullopt;
  const Value& value = *node.input(slot);
  Contents elements;
  for (int index = 0; index < *count; ++index) {
    elements.push_back(Normalize(node.graph().model().dims.UnknownElement(value.id(), index, Scope(value.graph()))));
  }
  return elements;
}

std::optional<Contents> Inference::Elements(std::string_view operand) const {
  if (const Ints* ints = node.Get<Ints>(operand)) return Contents(ints->begin(), ints->end());
  const std::optional<int> slot = node.op().signature->FindInput(operand);
  return slot ? Elements(*slot) : std::nullopt;
}

std::optional<Dim> Inference::Scalar(int slot) const {
  const std::optional<Contents> elements = Elements(slot);
  return elements && elements->size() == 1 ? std::optional(elements->front()) : std::nullopt;
}

int64_t Inference::Int(std::string_view attribute, int64_t fallback) const {
  const auto* number = node.Get<int64_t>(attribute);
  return number ? *number : fallback;
}

std::optional<int> Inference::Axis(int64_t axis, size_t rank) {
  const std::optional<int> normalized = NormalizeAxis(axis, static_cast<int>(rank));
  if (!normalized) FailShape("axis %d is out of range for rank %d", axis, rank);
  return normalized;
}

const Graph* Inference::Scope(const Graph& graph) const { return &graph == &graph.model().graph() ? nullptr : &graph; }

Dim Inference::Fresh(int axis, int slot) const {
  const Value* value = node.output(slot);
  return value ? node.graph().model().dims.UnknownSize(value->id(), axis, Scope(node.graph())) : 1;
}

Dim Inference::FreshElement(int index) const {
  const Value* value = node.output();
  return value ? node.graph().model().dims.UnknownElement(value->id(), index, Scope(node.graph())) : 1;
}

Shape Inference::FreshShape(size_t rank, int slot) const {
  Shape fresh;
  for (size_t axis = 0; axis < rank; ++axis) fresh.push_back(Fresh(static_cast<int>(axis), slot));
  return fresh;
}

Dim Inference::NormalizeSymbolic(Dim dim) const {
  for (size_t depth = constraints_.size(); depth-- > 0;) dim = constraints_[depth]->Normalize(dim);
  return dim;
}

bool Inference::LessOrEqual(Dim a, Dim b) const {
  if (ProvedLessOrEqual(a, b)) return true;
  if (a.is_constant() && b.is_constant()) return false;
  return std::ranges::any_of(constraints_, [&](const Constraints* known) { return known->ProvesNonNegative(b - a); });
}

Dim Inference::Smaller(Dim a, Dim b) const {
  if (LessOrEqual(a, b)) return a;
  return LessOrEqual(b, a) ? b : Min(a, b);
}

Dim Inference::Larger(Dim a, Dim b) const {
  if (LessOrEqual(b, a)) return a;
  return LessOrEqual(a, b) ? b : Max(a, b);
}

bool Inference::Excludes(const Assignment& sizes) {
  if (std::ranges::any_of(constraints_, [&](const Constraints* known) { return known->Excludes(sizes); })) return true;
  if (!state.assuming || !state.call_stack.empty() || sizes.empty()) return false;
  for (const auto& [graph, assumed] : state.assumptions) {
    if (graph == &node.graph() && std::ranges::is_permutation(assumed, sizes)) return true;
  }
  if (state.assumptions.size() == kMaxAssumptions) return false;
  state.assumptions.push_back({&node.graph(), sizes});
  return true;
}

// The outermost graph that cannot run without this node. Nothing is learned in a loop, whose body is inferred on
// guesses until they settle, or from a node that a runtime may skip.
const Graph* Inference::GraphToLearnIn() const {
  if (state.loop_depth > 0 || !state.call_stack.empty() || !node.IsUsed()) return nullptr;
  const Graph* graph = &node.graph();
  while (graph->owner() && TakenBranch(*graph->owner()) == graph) graph = &graph->owner()->graph();
  return graph;
}

void Inference::Learn(absl::FunctionRef<bool(Constraints&)> add) {
  const Graph* graph = state.learning && defect_ == Defect::kNone ? GraphToLearnIn() : nullptr;
  if (!graph) return;
  Constraints& constraints = state.constraints[graph];
  state.learned_something |= add(constraints);
  if (std::ranges::count(constraints_, &constraints) == 0) constraints_.insert(constraints_.begin(), &constraints);
}

// Replacement leads toward the inputs' symbols, and then toward older ones, so that it ends, and so that no size comes
// to be expressed by one that is computed after it.
bool Inference::CanReplace(Dim atom, Dim value) const {
  if (!atom.atom()) return false;
  if (value.is_constant()) return true;
  if (Contains(value, atom)) return false;
  const auto newest_inner = [&](Dim dim) {
    int newest = -1;
    for (const Dim symbol : SymbolsOf(dim)) {
      if (!state.input_symbols.contains(symbol)) newest = std::max(newest, symbol.atom()->id);
    }
    return newest;
  };
  if (const int own = newest_inner(atom), other = newest_inner(value); own != other) return own > other;
  if (!value.atom()) return true;
  if (IsSymbol(atom) != IsSymbol(value)) return IsSymbol(value);
  if (atom.atom()->name.empty() != value.atom()->name.empty()) return atom.atom()->name.empty();
  return atom.atom()->id > value.atom()->id;
}

Dim Inference::RequireEqual(Dim a, Dim b, std::string_view what) {
  a = Normalize(a);
  b = Normalize(b);
  if (a == b) return a;
  if (ProvedDifferent(a, b)) {
    FailShape("%s differ: %s and %s", what, a.ToString(), b.ToString());
    return a;
  }
  if (CanReplace(a, b)) std::swap(a, b);
  if (CanReplace(b, a)) Learn([&](Constraints& known) { return known.AddEquality(b, a); });
  return b.is_constant() ? b : a;
}

void Inference::RequireNonZero(Dim size, std::string_view what) {
  if (size == 0) return FailShape("%s is 0", what);
  if (size.is_constant() || !state.learning) return;
  std::vector<Dim> factors = {size};
  if (size.offset() == 0 && size.terms().size() == 1) factors = size.terms().front().factors;
  for (const Dim factor : factors) {
    if (factor.lower_bound() == 0) Learn([&](Constraints& known) { return known.AddNonNegative(factor - 1); });
  }
  for (const Assignment& sizes : ZeroCases(size).value_or(std::vector<Assignment>())) {
    if (Assign(size, sizes) == 0) Learn([&](Constraints& known) { return known.AddImpossible(sizes); });
  }
}

// min(size, c) broadcasts with size only if size <= c. Slicing a table of positions gives this.
bool Inference::IsCappedVersion(Dim capped, Dim size) {
  for (const DimTerm& term : capped.terms()) {
    const Dim minimum = term.factors.front();
    if (term.coefficient != 1 || term.factors.size() != 1 || minimum.atom()->kind != Atom::Kind::kMin) continue;
    const std::vector<Dim>& operands = minimum.atom()->operands;
    for (const int side : {0, 1}) {
      const Dim rest = capped - minimum, cap = rest + operands[1 - side];
      if (rest + operands[side] != size || cap.lower_bound() < 2) continue;
      Learn([&](Constraints& known) { return known.AddNonNegative(cap - size); });
      return true;
    }
  }
  return false;
}

Dim Inference::Broadcast(Dim a, Dim b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  a = Normalize(a);
  b = Normalize(b);
  if (ProvedDifferent(a, 1) && ProvedDifferent(b, 1)) return RequireEqual(a, b, "sizes that must broadcast");
  if (IsCappedVersion(b, a)) return a;
  if (IsCappedVersion(a, b)) return b;
  return ortopt::Broadcast(a, b);
}

Shape Inference::Broadcast(std::span<const Dim> a, std::span<const Dim> b) {
  const std::span<const Dim> longer = a.size() >= b.size() ? a : b;
  Shape result(longer.begin(), longer.end());
  for (size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    result[result.size() - back] = Broadcast(a[a.size() - back], b[b.size() - back]);
  }
  return result;
}

}  // namespace ortopt
