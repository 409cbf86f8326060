// The part of ShapeBuilder that computes integers.
#include "passes/shape_builder.h"

#include <algorithm>
#include <numeric>

namespace ortopt {
namespace {

constexpr int64_t kFirstOpsetWithShapeRange = 15;

std::pair<int, Shape> KeyOf(const Value& value) {
  return {*value.rank(), Shape(value.facts().contents->begin(), value.facts().contents->end())};
}

// A product or a broadcast is 0 if one of its parts is.
void InsertNonZero(Dim size, absl::flat_hash_set<Dim>& sizes) {
  if (size.is_constant() || !sizes.insert(size).second || size.offset() != 0 || size.terms().size() != 1) return;
  for (const Dim factor : size.terms()[0].factors) InsertNonZero(factor, sizes);
  if (!size.atom() || size.atom()->kind != Atom::Kind::kBroadcast) return;
  for (const Dim operand : size.atom()->operands) InsertNonZero(operand, sizes);
}

// The -1 of a Reshape has no value, and the node fails, if another size of the result is 0.
void LearnNonZero(const Node& reshape, absl::flat_hash_set<Dim>& sizes) {
  const std::optional<std::vector<Dim>>& target = reshape.input(1)->facts().contents;
  const Value* result = reshape.output();
  if (!target || !result || result->rank() != std::ssize(*target) || std::ranges::count(*target, -1) == 0) return;
  for (size_t axis = 0; axis < target->size(); ++axis) {
    if ((*target)[axis] != -1) InsertNonZero((*result->shape())[axis], sizes);
  }
}

Dim ValueOf(const DimTerm& term) {
  return std::accumulate(term.factors.begin(), term.factors.end(), Dim(term.coefficient), std::multiplies());
}

// ONNX's Div rounds toward 0, and kills the process when it divides by 0.
bool HasOperator(const Atom& atom) {
  if (atom.kind == Atom::Kind::kMin || atom.kind == Atom::Kind::kMax) return true;
  return atom.kind == Atom::Kind::kFloorDiv && atom.operands[0].lower_bound() >= 0 &&
         atom.operands[1].lower_bound() > 0;
}

}  // namespace

bool HoldsIntegers(const Value& value) {
  return value.dtype() == DType::kInt64 && value.facts().contents && value.rank() && *value.rank() <= 1;
}

// Entries may have been removed or changed since, so each is checked when it is used.
struct ShapeBuilder::Shared {
  explicit Shared(Model& model) {
    ForEachGraph(model.graph(), [&](Graph& graph) {
      for (Value* input : graph.inputs()) {
        Index({input, true}, inputs);
        if (HoldsIntegers(*input)) Index({input, false}, inputs);
      }
      for (const Node& node : graph.nodes()) {
        if (node.Is("Reshape")) LearnNonZero(node, non_zero[&graph]);
        Value* value = node.output();
        if (value && !value->constant() && HoldsIntegers(*value)) memo.try_emplace(KeyOf(*value), value);
      }
    });
  }

  Sources inputs;
  Memo memo;
  absl::flat_hash_map<const Graph*, absl::flat_hash_set<Dim>> non_zero;
};

ShapeBuilder::ShapeBuilder(Rewriter& rw) : rw_(rw), shared_(rw.Shared<Shared>()) {}

std::span<const Dim> ShapeBuilder::Source::dims() const {
  if (of_shape) return value->shape() ? *value->shape() : std::span<const Dim>();
  return value->facts().contents ? *value->facts().contents : std::span<const Dim>();
}

void ShapeBuilder::Index(Source source, Sources& sources) {
  for (const Dim dim : source.dims()) {
    if (!dim.is_constant()) sources.try_emplace(dim, source);
  }
}

void ShapeBuilder::AddSource(Value& tensor) { Index({&tensor, true}, sources_); }

void ShapeBuilder::Remember(Value& integers) {
  if (!HoldsIntegers(integers)) return;
  Index({&integers, false}, sources_);
  (own_memo_ ? *own_memo_ : shared_.memo)[KeyOf(integers)] = &integers;
}

void ShapeBuilder::StartAfresh(bool prefer_sources) {
  own_memo_.emplace();
  prefer_sources_ = prefer_sources;
}

void ShapeBuilder::AssumeNonZero(Dim size) { InsertNonZero(size, assumed_non_zero_); }

bool ShapeBuilder::IsNonZero(Dim size) const {
  if (size.is_constant() || size.lower_bound() > 0) return size != 0;
  if (assumed_non_zero_.contains(size)) return true;
  for (const Node* node = &rw_.insertion_point(); node; node = node->graph().owner()) {
    const auto found = shared_.non_zero.find(&node->graph());
    if (found != shared_.non_zero.end() && found->second.contains(size)) return true;
  }
  const auto is_non_zero = [&](Dim part) { return IsNonZero(part); };
  if (const Atom* atom = size.atom()) {
    if (atom->operands.empty()) return false;
    if (atom->kind != Atom::Kind::kFloorDiv) return std::ranges::all_of(atom->operands, is_non_zero);
    const Dim beyond = atom->operands[0] - (atom->operands[1] - 1);  // What is divided, rounding up.
    return atom->operands[1].is_constant() && beyond.lower_bound() >= 0 && IsNonZero(beyond);
  }
  const auto is_non_negative = [](const DimTerm& term) { return ValueOf(term).lower_bound() >= 0; };
  return size.offset() >= 0 && std::ranges::all_of(size.terms(), is_non_negative) &&
         std::ranges::any_of(size.terms(),
                             [&](const DimTerm& term) { return std::ranges::all_of(term.factors, is_non_zero); });
}

std::optional<ShapeBuilder::Source> ShapeBuilder::FindIn(const Sources& sources, Dim dim) const {
  const auto found = sources.find(dim);
  if (found == sources.end()) return std::nullopt;
  const Source& source = found->second;
  const bool usable = !source.value->removed() && rw_.insertion_point().Sees(*source.value) &&
                      std::ranges::count(source.dims(), dim) > 0;
  return usable ? std::optional(source) : std::nullopt;
}

bool ShapeBuilder::FollowsFromInputs(Dim dim) const {
  if (dim.is_constant() || FindIn(shared_.inputs, dim)) return true;
  const auto follows = [&](Dim part) { return FollowsFromInputs(part); };
  if (const Atom* atom = dim.atom()) return HasOperator(*atom) && std::ranges::all_of(atom->operands, follows);
  return std::ranges::all_of(dim.terms(),
                             [&](const DimTerm& term) { return std::ranges::all_of(term.factors, follows); });
}

std::optional<ShapeBuilder::Source> ShapeBuilder::FindSource(Dim dim) const {
  if (const std::optional<Source> input = FindIn(shared_.inputs, dim)) return input;
  const std::optional<Source> other = FindIn(sources_, dim);
  return other && (prefer_sources_ || !FollowsFromInputs(dim)) ? other : std::nullopt;
}

Value* ShapeBuilder::Recall(int rank, std::span<const Dim> dims) const {
  const Memo& memo = own_memo_ ? *own_memo_ : shared_.memo;
  const auto found = memo.find({rank, Shape(dims.begin(), dims.end())});
  if (found == memo.end()) return nullptr;
  Value& value = *found->second;
  const bool usable =
      !value.removed() && HoldsIntegers(value) && KeyOf(value) == found->first && rw_.insertion_point().Sees(value);
  return usable ? &value : nullptr;
}

Value* ShapeBuilder::Emit(std::string_view op, std::vector<Value*> inputs, Attributes attributes) {
  if (std::ranges::count(inputs, nullptr) > 0 || !rw_.CanEmit(op, inputs[0]->dtype())) return nullptr;
  Value* value = rw_.Add(op, std::move(inputs), std::move(attributes));
  if (!HoldsIntegers(*value)) return nullptr;
  (own_memo_ ? *own_memo_ : shared_.memo)[KeyOf(*value)] = value;
  return value;
}

Value* ShapeBuilder::Read(Source source, std::span<const Dim> dims, int rank) {
  const std::span<const Dim> all = source.dims();
  const bool whole = std::ranges::equal(all, dims);
  if (source.of_shape && rank == 1 && !whole && rw_.model().opset() >= kFirstOpsetWithShapeRange) {
    if (const auto run = std::ranges::search(all, dims)) {
      const int64_t start = run.begin() - all.begin();
      return Emit("Shape", {source.value}, {{"start", start}, {"end", start + std::ssize(dims)}});
    }
  }
  Value* list = source.of_shape ? Recall(1, all) : source.value;
  if (!list) list = Emit("Shape", {source.value});
  if (!list || (whole && list->rank() == rank)) return list;
  if (list->rank() == 0) return Emit("Unsqueeze", {list}, {{"axes", Ints{0}}});
  Ints indices;
  for (const Dim dim : dims) indices.push_back(std::ranges::find(all, dim) - all.begin());
  return Emit("Gather", {list, rank == 1 ? rw_.IntList(indices) : Scalar(indices[0])});
}

Value* ShapeBuilder::Element(Dim dim, int rank) {
  if (const std::optional<int64_t> number = dim.constant()) {
    return rw_.Constant(TensorFromInts(DType::kInt64, Ints(rank, 1), {&*number, 1}));
  }
  if (Value* known = Recall(rank, {&dim, 1})) return known;
  if (const std::optional<Source> source = FindSource(dim)) return Read(*source, {&dim, 1}, rank);
  if (Value* twin = Recall(1 - rank, {&dim, 1})) {
    return Emit(rank == 1 ? "Unsqueeze" : "Squeeze", {twin}, {{"axes", Ints{0}}});
  }
  Value* value = dim.atom() ? ComputeAtom(*dim.atom(), rank) : Compute(dim, rank);
  // Readers would lose what is known about their shapes if inference could not follow.
  return value && value->facts().contents->front() == dim ? value : nullptr;
}

Value* ShapeBuilder::ComputeAtom(const Atom& atom, int rank) {
  if (!HasOperator(atom)) return nullptr;
  const char* op = atom.kind == Atom::Kind::kFloorDiv ? "Div" : atom.kind == Atom::Kind::kMin ? "Min" : "Max";
  return Emit(op, {Element(atom.operands[0], rank), Element(atom.operands[1], rank)});
}

// Splits a polynomial in two, so that sums and products that differ only in their last step share the rest.
Value* ShapeBuilder::Compute(Dim dim, int rank) {
  const auto binary = [&](std::string_view op, Dim a, Dim b) -> Value* {
    if (a == dim || b == dim) return nullptr;
    return Emit(op, {Element(a, rank), Element(b, rank)});
  };
  const std::vector<DimTerm>& terms = dim.terms();
  const Dim sum = dim - dim.offset();
  const auto is_negative = [](const DimTerm& term) { return term.coefficient < 0; };
  if (std::ranges::all_of(terms, is_negative)) return binary("Sub", dim.offset(), 0 - sum);
  if (dim.offset() != 0) return binary("Add", sum, dim.offset());

  int64_t divisor = 0;
  for (const DimTerm& term : terms) divisor = std::gcd(divisor, term.coefficient);
  std::vector<Dim> common = terms[0].factors;
  if (divisor > 1) common.emplace_back(divisor);
  for (; !common.empty(); common.pop_back()) {
    if (const std::optional<Dim> rest = ExactDiv(dim, common.back())) return binary("Mul", *rest, common.back());
  }
  if (const auto negative = std::ranges::find_if(terms, is_negative); negative != terms.end()) {
    return binary("Sub", dim - ValueOf(*negative), 0 - ValueOf(*negative));
  }
  return binary("Add", dim - ValueOf(terms.back()), ValueOf(terms.back()));
}

// The source that holds the most of the first elements of `dims`, and how many.
std::pair<ShapeBuilder::Source, size_t> ShapeBuilder::LongestRun(std::span<const Dim> dims) const {
  std::pair<Source, size_t> best;
  for (const Dim dim : dims) {
    const std::optional<Source> source = dim.is_constant() ? std::nullopt : FindSource(dim);
    if (!source || (!source->of_shape && source->value->rank() == 0)) continue;
    const auto is_held = [&](Dim element) { return std::ranges::count(source->dims(), element) > 0; };
    const size_t length = std::ranges::find_if_not(dims, is_held) - dims.begin();
    if (length > best.second) best = {*source, length};
  }
  return best;
}

Value* ShapeBuilder::Scalar(Dim dim) { return Element(dim, 0); }

Value* ShapeBuilder::List(std::span<const Dim> dims) {
  if (const std::optional<Ints> numbers = ConstantInts(dims)) return rw_.IntList(*numbers);
  if (dims.size() == 1) return Element(dims[0], 1);
  if (Value* known = Recall(1, dims)) return known;
  if (const auto [source, length] = LongestRun(dims); length == dims.size()) return Read(source, dims, 1);

  const auto is_at_hand = [&](Dim dim) { return dim.is_constant() || Recall(1, {&dim, 1}); };
  std::vector<Value*> parts;
  while (!dims.empty()) {
    size_t length = std::ranges::find_if_not(dims, &Dim::is_constant) - dims.begin();
    if (length == 0) {
      length = std::max<size_t>(LongestRun(dims).second, 1);
      while (dims[length - 1].is_constant()) --length;
      if (std::ranges::all_of(dims.first(length), is_at_hand)) length = 1;
    }
    parts.push_back(List(dims.first(length)));
    dims = dims.subspan(length);
  }
  return Emit("Concat", std::move(parts), {{"axis", int64_t{0}}});
}

}  // namespace ortopt
