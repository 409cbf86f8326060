// Rotary embedding: each pair (a, b) of a head's columns becomes (a cos - b sin, b cos + a sin). The pairs are the two
// halves of the head, or neighbouring columns.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "graph/layout.h"
#include "graph/tensor_ops.h"
#include "passes/fuse/rules.h"
#include "passes/match.h"
#include "passes/shape_builder.h"

namespace ortopt {
namespace {

constexpr int kMaxTableDepth = 24;

struct Rotation {
  Value* x = nullptr;  // Its first 2 * pairs columns are rotated.
  int64_t pairs = 0;
  bool interleaved = false;
  // These broadcast against x, but for the last axis, which has `pairs` or twice as many columns.
  Value* cos = nullptr;
  Value* sin = nullptr;
  Value* rest = nullptr;  // The other columns of x, if the result has them too.
  Value* result = nullptr;
  Shape shape;  // The result's, with the columns on one axis even if it has the pairs on an axis of their own.
};

bool IsSelection(const Node& node) {
  return MovementOf(node) != Movement::kNone && MovementOf(node) != Movement::kRepeat;
}

std::optional<int64_t> LastSize(const Value& value) {
  return value.rank() > 0 ? value.shape()->back().constant() : std::nullopt;
}

bool JoinsLastAxis(const Node* concat) {
  return concat && concat->Is("Concat") && concat->output()->shape() &&
         NormalizeAxis(*concat->GetInt("axis"), *concat->output()->rank()) == *concat->output()->rank() - 1;
}

View Trace(Value& x) { return TraceView(x, IsSelection); }

// Whether `part` holds `count` columns of `whole`, in the same order.
bool HoldsColumns(Value& part, const View& whole, int64_t start, int64_t count, int64_t step) {
  if (!part.shape()) return false;
  const View view = Trace(part);
  const std::optional<Layout> wanted = whole.layout.Sliced(whole.layout.rank() - 1, start, count, step);
  return wanted && view.source == whole.source && view.layout.Reshaped(wanted->shape()) == wanted;
}

bool HoldPairs(Value& a, Value& b, Value& x, const Rotation& rotation) {
  const int64_t step = rotation.interleaved ? 2 : 1;
  if (x.rank() < 3 || x.rank() > 4 || LastSize(x) < 2 * rotation.pairs) return false;
  const View whole = Trace(x);
  return HoldsColumns(a, whole, 0, rotation.pairs, step) &&
         HoldsColumns(b, whole, rotation.interleaved ? 1 : rotation.pairs, rotation.pairs, step);
}

// The other operand of a product that has `factor` as one.
Value* OtherFactor(const Node* product, const Value* factor) {
  if (!product || !product->Is("Mul")) return nullptr;
  return product->input(0) == factor ? product->input(1) : product->input(1) == factor ? product->input(0) : nullptr;
}

// The node that computes `value`, perhaps before it gets an axis to be stacked on.
const Node* ThroughReshape(const Value* value, std::string_view op) {
  const Node* node = value->producer();
  return ProducedBy(node && MovementOf(*node) == Movement::kReshape && LastSize(*value) == 1 ? node->input(0) : value,
                    op);
}

// x * cos + join(-b, a) * sin
std::optional<Rotation> MatchWhole(const Node& join, Rotation rotation) {
  const Node* negation = ThroughReshape(join.input(0), "Neg");
  if (!negation) return std::nullopt;
  const Node* product = SoleReader(rotation.result);
  rotation.sin = OtherFactor(product, rotation.result);
  const Node* sum = rotation.sin ? SoleReader(product->output()) : nullptr;
  if (!sum || !sum->Is("Add")) return std::nullopt;
  const Node* straight = ProducedBy(sum->input(sum->input(0) == product->output() ? 1 : 0), "Mul");
  for (int slot = 0; straight && slot < 2; ++slot) {
    Value& x = *straight->input(slot);
    if (!HaveSameShape(&x, rotation.result) || x.shape() != rotation.shape ||
        !HoldPairs(*join.input(1), *negation->input(0), x, rotation)) {
      continue;
    }
    rotation.x = &x;
    rotation.cos = straight->input(1 - slot);
    if (!sum->output()->shape()) break;
    rotation.result = sum->output();
    rotation.shape = *sum->output()->shape();
    return rotation;
  }
  return std::nullopt;
}

// The value that `a` and `b` are cut from, with its columns on one axis.
Value* FindWhole(Value& a, Value& b, const Node& join, const Rotation& rotation, ShapeBuilder& shapes) {
  const std::span<const Dim> rows = std::span(rotation.shape).first(rotation.shape.size() - 1);
  Value* stacked = nullptr;
  for (Value* x = &a; x->producer() && IsSelection(*x->producer()) && (x = x->producer()->input(0))->shape();) {
    if (rotation.interleaved && HaveSameShape(x, join.output())) stacked = x;
    const bool has_rows =
        x->rank() == std::ssize(rotation.shape) && std::ranges::equal(std::span(*x->shape()).first(rows.size()), rows);
    if (has_rows && HoldPairs(a, b, *x, rotation)) return x;
  }
  Value* x = shapes.Reshape(stacked, rotation.shape);
  return x && HoldPairs(a, b, *x, rotation) ? x : nullptr;
}

// Complex numbers keep the axis of their two parts throughout, and so do their tables.
Value* WithoutLastAxis(Value* table, ShapeBuilder& shapes) {
  return table->rank() > 0 ? shapes.Reshape(table, std::span(*table->shape()).first(*table->rank() - 1)) : nullptr;
}

// join(a * cos - b * sin, b * cos + a * sin)
std::optional<Rotation> MatchHalves(const Node& join, Rotation rotation, ShapeBuilder& shapes) {
  const Node* first = ThroughReshape(join.input(0), "Sub");
  const Node* second = ThroughReshape(join.input(1), "Add");
  const Node* a_cos = first && second ? ProducedBy(first->input(0), "Mul") : nullptr;
  const Node* b_sin = a_cos ? ProducedBy(first->input(1), "Mul") : nullptr;
  for (int choice = 0; b_sin && choice < 8; ++choice) {
    Value* a = a_cos->input(choice & 1);
    Value* b = b_sin->input(choice >> 1 & 1);
    rotation.cos = OtherFactor(a_cos, a);
    rotation.sin = OtherFactor(b_sin, b);
    if (OtherFactor(second->input(choice >> 2)->producer(), b) != rotation.cos ||
        OtherFactor(second->input(1 - (choice >> 2))->producer(), a) != rotation.sin) {
      continue;
    }
    Shape half = rotation.shape;
    half.back() = rotation.pairs;
    const bool is_complex = rotation.interleaved && HaveSameShape(a, join.input(0));
    if (!(is_complex || a->shape() == half) || !HaveSameShape(a, b) || !HaveSameShape(a, first->output()) ||
        !HaveSameShape(b, second->output()) || !(rotation.x = FindWhole(*a, *b, join, rotation, shapes))) {
      continue;
    }
    for (Value** table : {&rotation.cos, &rotation.sin}) *table = is_complex ? WithoutLastAxis(*table, shapes) : *table;
    if (rotation.cos && rotation.sin) return rotation;
  }
  return std::nullopt;
}

bool HoldsRest(Value& part, Value& x, const Rotation& rotation) {
  const int64_t rotated = 2 * rotation.pairs;
  return LastSize(x) > rotated && HoldsColumns(part, Trace(x), rotated, *LastSize(x) - rotated, 1);
}

std::optional<Rotation> MatchRotation(const Node& join, Rewriter& rw) {
  if (join.inputs().size() > 3 || !JoinsLastAxis(&join) || !HaveSameShape(join.input(0), join.input(1))) {
    return std::nullopt;
  }
  Rotation rotation{.pairs = LastSize(*join.input(0)).value_or(0), .rest = join.input(2), .result = join.output()};
  rotation.shape = *join.output()->shape();
  // Interleaving stacks the two on a new last axis, and as a rule merges that into the one before.
  const Node* reader = SoleReader(join.output());
  Value* merged = reader && MovementOf(*reader) == Movement::kReshape ? reader->output() : nullptr;
  if (rotation.pairs == 1 && !rotation.rest && (rotation.shape.size() == 5 || (merged && rotation.shape.size() == 4))) {
    rotation.interleaved = true;
    rotation.shape.pop_back();
    rotation.pairs = rotation.shape.back().constant().value_or(0);
    rotation.shape.back() = 2 * rotation.pairs;
    if (merged && merged->shape() == rotation.shape) rotation.result = merged;
  }
  if (rotation.pairs == 0 || !IsFloat(join.output()->dtype())) return std::nullopt;
  std::optional<Rotation> found = rotation.rest ? std::nullopt : MatchWhole(join, rotation);
  ShapeBuilder shapes(rw);
  if (!found) found = MatchHalves(join, rotation, shapes);
  return found && (!rotation.rest || HoldsRest(*rotation.rest, *found->x, *found)) ? found : std::nullopt;
}

TensorPtr Columns(const TensorPtr& table, bool interleaved, int which) {
  const int64_t pairs = table->dims().back() / 2;
  return Sliced(table, table->rank() - 1, interleaved ? which : which * pairs, pairs, interleaved ? 2 : 1);
}

// Proves that both columns of each pair of a table are equal, by following it back to where they were doubled.
class PairedTables {
 public:
  explicit PairedTables(const Model&) {}

  bool IsPaired(const Value& table, bool interleaved, int depth = 0) {
    if (table.rank() == 0 || LastSize(table) == 1) return true;
    if (LastSize(table).value_or(1) % 2 != 0 || depth > kMaxTableDepth) return false;
    const std::pair key(table.id(), interleaved);
    if (!known_.contains(key)) known_.emplace(key, Prove(table, interleaved, depth + 1));
    return known_.at(key);
  }

 private:
  bool Prove(const Value& table, bool interleaved, int depth) {
    if (const TensorPtr& tensor = table.constant()) {
      const TensorPtr first = Columns(tensor, interleaved, 0);
      return first && SameTensor(*first, *Columns(tensor, interleaved, 1));
    }
    const Node* node = table.producer();
    if (!node || !node->understood() || !node->input(0) || !node->input(0)->shape()) return false;
    const auto is_paired = [&](const Value* input) { return !input || IsPaired(*input, interleaved, depth); };
    const Value& input = *node->input(0);
    if (node->op().traits.elementwise) return std::ranges::all_of(node->inputs(), is_paired);
    if (JoinsLastAxis(node)) {
      return node->inputs().size() == 2 && node->input(1) == &input && (!interleaved || LastSize(input) == 1);
    }
    if (node->Is("Concat")) return std::ranges::all_of(node->inputs(), is_paired);
    if (node->Is("Gather") && NormalizeAxis(*node->GetInt("axis"), *input.rank()) == *input.rank() - 1) {
      return node->input(1)->rank() > 0 && is_paired(node->input(1));
    }
    if (node->Is("Gather") || node->Is("Expand")) return is_paired(&input);
    if (MovementOf(*node) == Movement::kNone) return false;
    return ProveView(table, input, interleaved, depth);
  }

  bool ProveView(const Value& table, const Value& input, bool interleaved, int depth) {
    const Node& node = *table.producer();
    const std::optional<Layout> layout = Layout::Of(*input.shape()).Through(table);
    const Factors columns = layout ? layout->axes.back() : Factors();
    if (!columns.empty() && (interleaved ? columns.back() : columns.front()) == Factor{2, 0}) return true;
    if (interleaved && LastSize(input) == 2 && MovementOf(node) == Movement::kReshape) {
      return IsPaired(input, true, depth);
    }
    const bool keeps_columns = layout
                                   ? columns == Factors{{table.shape()->back(), 1}}
                                   : MovementOf(node) == Movement::kReshape || (node.Is("Slice") && HasUnitSteps(node));
    return keeps_columns && LastSize(input) == LastSize(table) && IsPaired(input, interleaved, depth);
  }

  static bool HasUnitSteps(const Node& slice) { return !slice.Has("steps") || AllAre(slice.GetInts("steps"), 1); }

  absl::flat_hash_map<std::pair<int, bool>, bool> known_;
};

// Widens a rotation of some leading columns to the join that puts the other columns back.
void IncludeRest(Rotation& rotation) {
  const Node* join = rotation.rest ? nullptr : SoleReader(rotation.result);
  if (!JoinsLastAxis(join) || join->inputs().size() != 2 || join->input(0) != rotation.result) return;
  Value* whole = rotation.x;
  if (LastSize(*whole) == 2 * rotation.pairs && whole->producer() && IsSelection(*whole->producer())) {
    whole = whole->producer()->input(0);
  }
  if (!HaveSameShape(whole, join->output()) || !HoldsRest(*join->input(1), *whole, rotation)) return;
  if (whole != rotation.x && !HoldsColumns(*rotation.x, Trace(*whole), 0, 2 * rotation.pairs, 1)) return;
  rotation.x = whole;
  rotation.rest = join->input(1);
  rotation.result = join->output();
  rotation.shape = *join->output()->shape();
}

Shape AtRank4(const Value& value) { return PaddedTo(4, *value.shape()); }

Value* LeadingColumns(Value* value, int64_t count, int64_t step, Rewriter& rw) {
  if (LastSize(*value) == count) return value;
  Attributes range = {{"starts", Ints{0}}, {"ends", Ints{count * step}}, {"axes", Ints{*value->rank() - 1}}};
  if (step != 1) range.push_back({"steps", Ints{step}});
  return rw.Add("Slice", {value}, std::move(range));
}

// As [batch, tokens, pairs].
Value* BuildTable(Value* table, const Rotation& rotation, int heads_axis, const Shape& shape, Rewriter& rw) {
  const Shape key = {table->id(), rotation.interleaved, heads_axis, shape[0], shape[1], shape[2]};
  return rw.Once("rotary table", key, [&]() -> Value* {
    if (LastSize(*table) == 2 * rotation.pairs) {
      table = LeadingColumns(table, rotation.pairs, rotation.interleaved ? 2 : 1, rw);
    }
    if (!table->shape()) return nullptr;
    Shape own = AtRank4(*table);
    own.erase(own.begin() + heads_axis);
    ShapeBuilder shapes(rw);
    shapes.AddSource(*rotation.x);
    return shapes.Expand(shapes.Reshape(table, own), shape);
  });
}

// The contrib operator looks its rows up by position. Giving each token a row of its own sets no limit on positions.
Value* AddContribRotary(Value* x, Value* cos, Value* sin, const Shape& table, Attributes attributes, Rewriter& rw) {
  ShapeBuilder shapes(rw);
  shapes.AddSource(*x);
  const Dim tokens = table[0] * table[1];
  Value* positions = rw.Once("rotary positions", {table[0], table[1]}, [&]() -> Value* {
    Value* count = shapes.Scalar(tokens);
    if (!count) return nullptr;
    Value* rows = rw.Add("Range", {rw.Scalar(DType::kInt64, 0), count, rw.Scalar(DType::kInt64, 1)});
    return shapes.Reshape(rows, {{table[0], table[1]}});
  });
  const auto as_rows = [&](Value* values) {
    return rw.Once("rotary rows", {values->id()}, [&] { return shapes.Reshape(values, {{tokens, table[2]}}); });
  };
  const std::vector<Value*> inputs = {x, positions, as_rows(cos), as_rows(sin)};
  return std::ranges::count(inputs, nullptr) > 0
             ? nullptr
             : rw.Add("com.microsoft.RotaryEmbedding", inputs, std::move(attributes));
}

Outcome LowerRotation(const Rotation& rotation, int heads_axis, Rewriter& rw) {
  rw.InsertBefore(*rotation.result->producer());
  const bool standard = rw.CanEmit("RotaryEmbedding", rotation.x->dtype());
  const bool partial = rotation.rest && (standard || rw.target().Has(Capability::kRotaryHeads));
  Value* x = partial ? rotation.x : LeadingColumns(rotation.x, 2 * rotation.pairs, 1, rw);
  const Shape shape = AtRank4(*x);
  const Ints perm = heads_axis == 1 ? Ints{0, 2, 1, 3} : Ints{0, 1, 2, 3};
  const Shape by_token = {shape[0], shape[3 - heads_axis], shape[heads_axis], shape[3]};
  const Shape table = {by_token[0], by_token[1], rotation.pairs};
  const View view =
      TraceView(*x, [](const Node& node) { return IsSelection(node) && MovementOf(node) != Movement::kSelect; });
  std::optional<Layout> merged = view.layout.Reshaped(shape);
  if (merged) merged = merged->Transposed(perm).Reshaped({{table[0], table[1], by_token[2] * by_token[3]}});
  const std::optional<Layout> split = Layout::Of(by_token).Transposed(perm).Reshaped(*x->shape());

  ShapeBuilder shapes(rw);
  shapes.AddSource(*rotation.x);
  Value* input = merged && split ? shapes.View(view.source, *merged) : nullptr;
  Value* cos = BuildTable(rotation.cos, rotation, heads_axis, table, rw);
  Value* sin = BuildTable(rotation.sin, rotation, heads_axis, table, rw);
  if (!input || !cos || !sin) return rw.Decline("the sizes of its operands cannot be computed here");

  Attributes attributes = {{"interleaved", int64_t{rotation.interleaved}}};
  if (standard || partial) attributes.push_back({"num_heads", by_token[2].offset()});
  if (partial) attributes.push_back({"rotary_embedding_dim", 2 * rotation.pairs});
  Value* fused = standard ? rw.Add("RotaryEmbedding", {input, cos, sin}, std::move(attributes))
                          : AddContribRotary(input, cos, sin, table, std::move(attributes), rw);
  Value* result = shapes.View(fused, *split);
  if (result && rotation.rest && !partial) result = rw.Add("Concat", {result, rotation.rest}, {{"axis", int64_t{-1}}});
  if (rotation.result->shape() != rotation.shape) result = shapes.Reshape(result, *rotation.result->shape());
  return rw.Replace(rotation.result, result, SameShape::kByConstruction);
}

Outcome FuseRotary(Node& join, Rewriter& rw) {
  std::optional<Rotation> rotation = MatchRotation(join, rw);
  if (!rotation) return Outcome::kNoMatch;
  const DType dtype = rotation->x->dtype();
  const bool standard = rw.CanEmit("RotaryEmbedding", dtype);
  if (!standard && !rw.CanEmit("com.microsoft.RotaryEmbedding", dtype)) {
    return rw.Decline("the target has no kernel for it");
  }

  Shape rows = *rotation->x->shape();
  rows.back() = rotation->shape.back();
  if (rows != rotation->shape) return rw.Decline("its tables might enlarge '%s'", rotation->x->name);
  const Shape shape = AtRank4(*rotation->x);
  bool heads_first = shape[1].is_constant();
  bool heads_second = shape[2].is_constant();
  for (const Value* table : {rotation->cos, rotation->sin}) {
    if (table->rank() > 4 || !LastSize(*table)) return rw.Decline("the width of '%s' is unknown", table->name);
    if (LastSize(*table) == 2 * rotation->pairs && !rw.Shared<PairedTables>().IsPaired(*table, rotation->interleaved)) {
      return rw.Decline("'%s' is not proved to give both columns of a pair one angle", table->name);
    }
    heads_first &= AtRank4(*table)[1] == 1;
    heads_second &= AtRank4(*table)[2] == 1;
  }
  if (!heads_first && !heads_second) return rw.Decline("its angles differ between heads");
  IncludeRest(*rotation);
  return LowerRotation(*rotation, heads_first && !(heads_second && shape[1] == 1) ? 1 : 2, rw);
}

}  // namespace

std::vector<Rule> RotaryRules() { return {{"rotary", {"Concat"}, FuseRotary}}; }

}  // namespace ortopt
