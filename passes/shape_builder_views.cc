// The part of ShapeBuilder that moves data.
#include <algorithm>

#include "absl/container/node_hash_map.h"
#include "passes/emit.h"
#include "passes/shape_builder.h"

namespace ortopt {
namespace {

constexpr int64_t kFirstOpsetWithAllowZero = 14;
// What an operand that is not constant is taken to cost, in nodes.
constexpr int kComputedOperandNodes = 2;

struct Step {
  Movement kind;
  Shape shape;  // Of the result.
  Ints perm;
};

using Plan = std::vector<Step>;

// The axes of size 1 that `longer` has beyond `shorter`, if the two differ in nothing else.
std::optional<Ints> ExtraUnitAxes(std::span<const Dim> longer, std::span<const Dim> shorter) {
  Ints axes;
  size_t matched = 0;
  for (size_t axis = 0; axis < longer.size(); ++axis) {
    if (matched < shorter.size() && longer[axis] == shorter[matched]) {
      ++matched;
    } else if (longer[axis] == 1) {
      axes.push_back(static_cast<int64_t>(axis));
    } else {
      return std::nullopt;
    }
  }
  return matched == shorter.size() ? std::optional(axes) : std::nullopt;
}

std::optional<int64_t> FlattenAxis(std::span<const Dim> from, std::span<const Dim> to) {
  for (size_t axis = 0; to.size() == 2 && axis < from.size(); ++axis) {
    if (ElementCount(from.first(axis)) == to[0] && ElementCount(from.subspan(axis)) == to[1]) return axis;
  }
  return std::nullopt;
}

Shape Permuted(std::span<const Dim> shape, const Ints& perm) {
  Shape result;
  for (const int64_t axis : perm) result.push_back(shape[axis]);
  return result;
}

// Completes an order of the axes whose size is not 1, by putting the others at the places of the 1s of `pattern`.
Ints WithUnitAxes(const Ints& order, std::span<const Dim> source, std::span<const Dim> pattern) {
  Ints perm;
  auto next = order.begin();
  auto unit = source.begin();
  for (const Dim size : pattern) {
    if (size == 1) unit = std::find(unit, source.end(), 1);
    perm.push_back(size == 1 ? unit++ - source.begin() : *next++);
  }
  return perm;
}

// The Transpose of the source as it stands that puts the elements in the order of `factors`.
std::optional<Ints> PermOfSource(std::span<const Dim> source, const Factors& factors, std::span<const Dim> result) {
  const Layout own = Layout::Of(source);
  Ints order;
  for (const Factor& factor : factors) {
    const auto first = std::ssize(order);
    Dim size = 1;
    for (int axis = own.rank(); axis-- > 0 && size != factor.size;) {
      if (own.axes[axis].empty() || own.axes[axis][0].stride != factor.stride * size) continue;
      order.insert(order.begin() + first, axis);
      size = size * source[axis];
    }
    if (size != factor.size) return std::nullopt;
  }
  if (std::ssize(order) + std::ranges::count(source, 1) != std::ssize(source)) return std::nullopt;
  const bool alike = result.size() == source.size() && std::ranges::count(result, 1) == std::ranges::count(source, 1);
  return WithUnitAxes(order, source, alike ? result : source);
}

// A Reshape that gives each factor an axis, and the Transpose that puts those in order. `result` has the factors'
// sizes, and any number of 1s, which stay in place.
std::optional<Plan> SplitAndTranspose(const Factors& factors, const Shape& result) {
  const std::optional<std::vector<int>> order = Layout::SourceOrder(factors);
  if (!order) return std::nullopt;
  Ints places;
  for (size_t axis = 0; axis < result.size(); ++axis) {
    if (result[axis] != 1) places.push_back(static_cast<int64_t>(axis));
  }
  Shape split = result;
  Ints perm = ConsecutiveAxes(std::ssize(result));
  for (size_t i = 0; i < order->size(); ++i) {
    split[places[i]] = factors[(*order)[i]].size;
    perm[places[(*order)[i]]] = places[i];
  }
  return Plan{{Movement::kReshape, split}, {Movement::kTranspose, result, perm}};
}

// For a layout without repeats. A Reshape in the plan may change nothing.
std::optional<Plan> PlanPermutation(std::span<const Dim> source, const Layout& layout) {
  const Shape result = layout.shape();
  if (layout.offset != 0 || ElementCount(result) != ElementCount(source)) return std::nullopt;
  std::optional<Plan> plan = Plan();
  if (!layout.IsContiguous()) {
    const Factors merged = layout.Flattened();
    if (const std::optional<Ints> perm = PermOfSource(source, merged, result)) {
      plan->push_back({Movement::kTranspose, Permuted(source, *perm), *perm});
    } else if (std::ranges::all_of(layout.axes, [](const Factors& axis) { return axis.size() <= 1; })) {
      Factors factors;
      for (const Factors& axis : layout.axes) factors.insert(factors.end(), axis.begin(), axis.end());
      plan = SplitAndTranspose(factors, result);
    } else {
      Shape sizes;
      for (const Factor& factor : merged) sizes.push_back(factor.size);
      plan = SplitAndTranspose(merged, sizes);
    }
  }
  if (plan) plan->push_back({Movement::kReshape, result});
  return plan;
}

std::optional<Plan> PlanView(std::span<const Dim> source, const Layout& layout) {
  if (std::ranges::count(source, 0) > 0) return std::nullopt;  // Its strides look like repeats.
  // Each run of repeats gets an axis of its own, of size 1 until the Expand.
  Layout plain{.offset = layout.offset};
  Shape expanded;
  for (const Factors& axis : layout.axes) {
    for (size_t i = 0; i < std::max<size_t>(axis.size(), 1); ++i) {
      if (i == 0 || axis[i].repeats() || axis[i - 1].repeats()) {
        plain.axes.emplace_back();
        expanded.push_back(1);
      }
      if (axis.empty()) continue;
      expanded.back() = expanded.back() * axis[i].size;
      if (!axis[i].repeats()) plain.axes.back().push_back(axis[i]);
    }
  }
  if (plain.shape() == expanded) return PlanPermutation(source, layout);
  // Expand adds leading axes itself.
  while (plain.axes.size() > source.size() && plain.axes.front().empty()) plain.axes.erase(plain.axes.begin());
  std::optional<Plan> plan = PlanPermutation(source, plain);
  if (plan) plan->insert(plan->end(), {{Movement::kRepeat, expanded}, {Movement::kReshape, layout.shape()}});
  return plan;
}

// The layers of a model ask for the same few views again and again.
class Plans {
 public:
  explicit Plans(const Model&) {}

  const std::optional<Plan>& Find(std::span<const Dim> source, const Layout& layout) {
    auto& by_source = plans_[layout];
    const auto [entry, is_new] = by_source.try_emplace(Shape(source.begin(), source.end()));
    if (is_new) entry->second = PlanView(source, layout);
    return entry->second;
  }

 private:
  absl::flat_hash_map<Layout, absl::node_hash_map<Shape, std::optional<Plan>>> plans_;
};

}  // namespace

Shape PaddedTo(size_t rank, std::span<const Dim> shape) {
  Shape padded(rank - shape.size(), 1);
  padded.insert(padded.end(), shape.begin(), shape.end());
  return padded;
}

Shape ExpandOperand(std::span<const Dim> from, std::span<const Dim> to) {
  Shape operand(to.begin(), to.end());
  for (size_t i = 1; i <= std::min(from.size(), to.size()); ++i) {
    if (from[from.size() - i] == to[to.size() - i]) operand[to.size() - i] = 1;
  }
  return operand;
}

std::optional<Ints> ShapeBuilder::ConstantTarget(std::span<const Dim> from, std::span<const Dim> to,
                                                 int free_axis) const {
  Ints target;
  target.reserve(to.size());
  bool is_needed = false;
  for (size_t axis = 0; axis < to.size(); ++axis) {
    target.push_back(std::max<int64_t>(to[axis].constant().value_or(0), 0));
    if (target.back() > 0 || (axis < from.size() && from[axis] == to[axis])) continue;
    if (std::exchange(is_needed, true)) return std::nullopt;
    free_axis = static_cast<int>(axis);
  }
  if (free_axis < 0) return target;
  for (int axis = 0; axis < std::ssize(to); ++axis) {
    if (axis != free_axis && !IsNonZero(to[axis])) return is_needed ? std::nullopt : std::optional(target);
  }
  target[free_axis] = -1;
  return target;
}

bool ShapeBuilder::IsConstantReshape(std::span<const Dim> from, std::span<const Dim> to) const {
  return ConstantTarget(from, to) || ExtraUnitAxes(to, from) || ExtraUnitAxes(from, to) || FlattenAxis(from, to);
}

Value* ShapeBuilder::Reshape(Value* value, std::span<const Dim> shape) {
  if (!value || !value->shape()) return nullptr;
  const Shape from = *value->shape();
  if (std::ranges::equal(from, shape)) return value;
  if (std::optional<Ints> axes = ExtraUnitAxes(shape, from)) return rw_.Add("Unsqueeze", {value}, {{"axes", *axes}});
  if (std::optional<Ints> axes = ExtraUnitAxes(from, shape)) return rw_.Add("Squeeze", {value}, {{"axes", *axes}});
  if (const std::optional<Ints> target = ConstantTarget(from, shape)) {
    return rw_.Add("Reshape", {value, rw_.IntList(*target)});
  }
  if (const std::optional<int64_t> axis = FlattenAxis(from, shape)) {
    return rw_.Add("Flatten", {value}, {{"axis", *axis}});
  }

  // Without allowzero, a size that turns out to be 0 is copied from the input, which must then have a 0 there too.
  bool needs_allow_zero = false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    needs_allow_zero |= !IsNonZero(shape[axis]) && !(axis < from.size() && ExactDiv(from[axis], shape[axis]));
  }
  const bool has_allow_zero = rw_.model().opset() >= kFirstOpsetWithAllowZero;
  if (needs_allow_zero && !has_allow_zero) return nullptr;
  AddSource(*value);
  Value* target = List(shape);
  if (!target) return nullptr;
  return rw_.Add("Reshape", {value, target}, has_allow_zero ? Attributes{{"allowzero", int64_t{1}}} : Attributes());
}

Value* ShapeBuilder::Expand(Value* value, std::span<const Dim> shape) {
  if (!value || !value->shape()) return nullptr;
  if (std::ranges::equal(*value->shape(), shape)) return value;
  AddSource(*value);
  Value* operand = Recall(1, shape);
  const Shape reduced = ExpandOperand(*value->shape(), shape);
  if (!operand || ConstantInts(reduced)) operand = List(reduced);
  return operand ? rw_.Add("Expand", {value, operand}) : nullptr;
}

Value* ShapeBuilder::View(Value* source, const Layout& layout) {
  if (!source || !source->shape()) return nullptr;
  const std::optional<Plan>& plan = rw_.Shared<Plans>().Find(*source->shape(), layout);
  if (!plan) return nullptr;
  for (const Step& step : *plan) {
    if (step.kind == Movement::kReshape) source = Reshape(source, step.shape);
    if (step.kind == Movement::kRepeat) source = Expand(source, step.shape);
    if (step.kind == Movement::kTranspose && source) source = rw_.Add("Transpose", {source}, {{"perm", step.perm}});
  }
  return source;
}

std::optional<ShapeBuilder::Cost> ShapeBuilder::ViewCost(std::span<const Dim> source, const Layout& layout) const {
  const std::optional<Plan>& plan = rw_.Shared<Plans>().Find(source, layout);
  if (!plan) return std::nullopt;
  Cost cost;
  for (const Step& step : *plan) {
    const std::span<const Dim> from = std::exchange(source, step.shape);
    const std::span<const Dim> to = step.shape;
    if (step.kind == Movement::kReshape && std::ranges::equal(from, to)) continue;
    const bool is_constant = step.kind == Movement::kRepeat
                                 ? ConstantInts(ExpandOperand(from, to)).has_value()
                                 : step.kind == Movement::kTranspose || IsConstantReshape(from, to);
    cost.nodes += 1 + (is_constant || Recall(1, to) ? 0 : kComputedOperandNodes);
    cost.transposes |= step.kind == Movement::kTranspose;
  }
  return cost;
}

}  // namespace ortopt
