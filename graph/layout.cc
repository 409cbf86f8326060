#include "graph/layout.h"

#include <algorithm>
#include <numeric>

namespace ortopt {
namespace {

// Longer chains are traced in pieces, which keeps a sweep over a graph linear.
constexpr int kMaxChainLength = 24;

void Append(Factors& factors, const Factor& inner) {
  if (inner.size == 1) return;
  if (!factors.empty() && factors.back().stride == inner.size * inner.stride) {
    factors.back() = {factors.back().size * inner.size, inner.stride};
  } else {
    factors.push_back(inner);
  }
}

// Takes the innermost factors that make up `size` off `factors`, splitting one if need be.
std::optional<Factors> TakeInner(Factors& factors, Dim size) {
  Factors taken;
  while (size != 1) {
    if (factors.empty() || size == 0 || factors.back().size == 0) return std::nullopt;
    Factor& last = factors.back();
    if (const std::optional<Dim> rest = ExactDiv(size, last.size)) {
      taken.push_back(last);
      factors.pop_back();
      size = *rest;
    } else if (const std::optional<Dim> outer = ExactDiv(last.size, size)) {
      taken.push_back({size, last.stride});
      last = {*outer, last.stride * size};
      size = 1;
    } else {
      return std::nullopt;
    }
  }
  std::ranges::reverse(taken);
  return taken;
}

// An operand that is an attribute in old opsets, and may be symbolic in new ones.
std::optional<std::vector<Dim>> GetDims(const Node& node, std::string_view operand) {
  if (const Value* value = node.FindInput(operand)) return value->facts().contents;
  const std::optional<Ints> ints = node.GetInts(operand);
  return ints ? std::optional(std::vector<Dim>(ints->begin(), ints->end())) : std::nullopt;
}

// Where a Slice begins, provided that it is not empty.
std::optional<Dim> SliceStart(Dim start, Dim size, int64_t step) {
  if (start.lower_bound() >= 0) return step > 0 ? start : Min(start, size - 1);
  if (start.upper_bound() >= 0) return std::nullopt;
  return start.upper_bound() < -DimPool::kMaxSize ? Dim(0) : Max(start + size, 0);
}

std::optional<Layout> ThroughSlice(const Layout& layout, const Node& node, const Shape& result) {
  const std::optional<std::vector<SlicedAxis>> axes = SlicedAxes(node);
  if (!axes) return std::nullopt;
  std::optional<Layout> sliced = layout;
  for (const auto& [axis, start, step] : *axes) {
    if (sliced) sliced = sliced->Sliced(axis, start, result[axis], step);
  }
  return sliced;
}

std::optional<Layout> ThroughSplit(const Layout& layout, const Node& node, int slot) {
  const std::optional<int> axis = NormalizeAxis(node.GetInt("axis").value_or(0), layout.rank());
  Dim start = 0;
  for (int i = 0; axis && i <= slot; ++i) {
    if (!node.output(i) || node.output(i)->rank() != layout.rank()) break;
    const Dim count = (*node.output(i)->shape())[*axis];
    if (i == slot) return layout.Sliced(*axis, start, count);
    start = start + count;
  }
  return std::nullopt;
}

std::optional<Layout> ThroughGather(const Layout& layout, const Node& node, const Shape& result) {
  const std::optional<int> axis = NormalizeAxis(node.GetInt("axis").value_or(0), layout.rank());
  const std::optional<Ints> indices = node.GetInts("indices");
  if (!axis || !indices || indices->empty()) return std::nullopt;
  const auto position = [&](size_t i) { return Dim((*indices)[i]) + ((*indices)[i] < 0 ? layout.size(*axis) : 0); };
  const Dim step = indices->size() > 1 ? position(1) - position(0) : 1;
  if (!step.is_constant()) return std::nullopt;
  for (size_t i = 2; i < indices->size(); ++i) {
    if (position(i) - position(i - 1) != step) return std::nullopt;
  }
  const std::optional<Layout> sliced = layout.Sliced(*axis, position(0), std::ssize(*indices), step.offset());
  return sliced ? sliced->Reshaped(result) : std::nullopt;
}

std::optional<Layout> ThroughTile(Layout layout, const Node& node) {
  const std::optional<std::vector<Dim>> repeats = GetDims(node, "repeats");
  if (!repeats || std::ssize(*repeats) != layout.rank()) return std::nullopt;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    Factors tiled;
    Append(tiled, {(*repeats)[axis], 0});
    for (const Factor& factor : layout.axes[axis]) Append(tiled, factor);
    layout.axes[axis] = std::move(tiled);
  }
  return layout;
}

std::optional<Layout> ThroughTranspose(const Layout& layout, const Node& node) {
  absl::InlinedVector<int64_t, 8> reversed(layout.rank());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const Ints* perm = node.Get<Ints>("perm");
  if (!perm) return layout.Transposed(reversed);
  return std::ranges::is_permutation(*perm, reversed) ? std::optional(layout.Transposed(*perm)) : std::nullopt;
}

bool HasShape(const Layout& layout, std::span<const Dim> shape) {
  if (layout.rank() != std::ssize(shape)) return false;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.size(axis) != shape[axis]) return false;
  }
  return true;
}

}  // namespace

Layout Layout::Of(std::span<const Dim> shape) {
  Layout layout{.axes = std::vector<Factors>(shape.size())};
  Dim stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    Append(layout.axes[axis], {shape[axis], stride});
    if (axis > 0) stride = stride * shape[axis];
  }
  return layout;
}

Dim Layout::size(int axis) const {
  Dim product = 1;
  for (const Factor& factor : axes[axis]) product = product * factor.size;
  return product;
}

Shape Layout::shape() const {
  Shape sizes;
  for (int axis = 0; axis < rank(); ++axis) sizes.push_back(size(axis));
  return sizes;
}

Factors Layout::Flattened() const {
  Factors all;
  for (const Factors& factors : axes) {
    for (const Factor& factor : factors) Append(all, factor);
  }
  return all;
}

bool Layout::IsContiguous() const {
  const Factors all = Flattened();
  return all.empty() || (all.size() == 1 && all.front().stride == 1);
}

std::optional<std::vector<int>> Layout::SourceOrder(std::span<const Factor> factors) {
  std::vector<int> order;
  Dim stride = 1;
  for (auto left = std::ranges::count(factors, false, &Factor::repeats); left > 0; --left) {
    const auto next = std::ranges::find(factors, stride, &Factor::stride);
    if (next == factors.end() || next->size == 0 || next->size == 1) return std::nullopt;
    order.insert(order.begin(), static_cast<int>(next - factors.begin()));
    stride = stride * next->size;
  }
  return order;
}

std::optional<Layout> Layout::Reshaped(std::span<const Dim> new_shape) const {
  Factors rest = Flattened();
  Layout result{.axes = std::vector<Factors>(new_shape.size()), .offset = offset};
  for (size_t axis = new_shape.size(); axis-- > 0;) {
    std::optional<Factors> taken = TakeInner(rest, new_shape[axis]);
    if (!taken) return std::nullopt;
    result.axes[axis] = *std::move(taken);
  }
  return rest.empty() ? std::optional(std::move(result)) : std::nullopt;
}

Layout Layout::Transposed(std::span<const int64_t> perm) const {
  Layout result{.offset = offset};
  result.axes.reserve(perm.size());
  for (const int64_t axis : perm) result.axes.push_back(axes[axis]);
  return result;
}

std::optional<Layout> Layout::Expanded(std::span<const Dim> new_shape) const {
  if (new_shape.size() < axes.size()) return std::nullopt;
  Layout result = *this;
  result.axes.insert(result.axes.begin(), new_shape.size() - axes.size(), Factors());
  for (int axis = 0; axis < result.rank(); ++axis) {
    if (result.size(axis) == new_shape[axis]) continue;
    if (!std::ranges::all_of(result.axes[axis], &Factor::repeats)) return std::nullopt;
    result.axes[axis].clear();
    Append(result.axes[axis], {new_shape[axis], 0});
  }
  return result;
}

std::optional<Layout> Layout::Sliced(int axis, Dim start, Dim count, int64_t step) const {
  if (start == 0 && step == 1 && count == size(axis)) return *this;
  const Factors& old = axes[axis];
  if (old.empty()) return count == 1 ? std::optional(*this) : std::nullopt;
  // Only the outermost factor can be cut.
  Dim inner = 1;
  for (size_t i = 1; i < old.size(); ++i) inner = inner * old[i].size;
  if (inner == 0 || (step != 1 && inner != 1)) return std::nullopt;
  const std::optional<Dim> outer_start = ExactDiv(start, inner);
  const std::optional<Dim> outer_count = ExactDiv(count, inner);
  if (!outer_start || !outer_count) return std::nullopt;

  Layout result = *this;
  result.offset = offset + *outer_start * old.front().stride;
  result.axes[axis].clear();
  Append(result.axes[axis], {*outer_count, old.front().stride * step});
  for (size_t i = 1; i < old.size(); ++i) Append(result.axes[axis], old[i]);
  return result;
}

std::optional<Layout> Layout::Through(const Value& value) const {
  const Node& node = *value.producer();
  if (!value.shape()) return std::nullopt;
  const Shape& wanted = *value.shape();
  std::optional<Layout> result;
  switch (MovementOf(node)) {
    case Movement::kNone: result = *this; break;
    case Movement::kReshape: result = Reshaped(wanted); break;
    case Movement::kTranspose: result = ThroughTranspose(*this, node); break;
    case Movement::kRepeat: result = node.Is("Tile") ? ThroughTile(*this, node) : Expanded(wanted); break;
    case Movement::kSelect:
      result = node.Is("Slice")   ? ThroughSlice(*this, node, wanted)
               : node.Is("Split") ? ThroughSplit(*this, node, value.output_slot())
                                  : ThroughGather(*this, node, wanted);
  }
  if (result && !HasShape(*result, wanted)) result.reset();
  return result;
}

Movement MovementOf(const Node& node) {
  if (node.Is("Reshape") || node.Is("Unsqueeze") || node.Is("Squeeze") || node.Is("Flatten") || node.Is("Identity")) {
    return Movement::kReshape;
  }
  if (node.Is("Transpose")) return Movement::kTranspose;
  if (node.Is("Expand") || node.Is("Tile")) return Movement::kRepeat;
  if (node.Is("Slice") || node.Is("Split")) return Movement::kSelect;
  if (node.Is("Gather")) return node.input(1)->facts().contents ? Movement::kSelect : Movement::kNone;
  if (node.Is("Concat")) return node.inputs().size() == 1 ? Movement::kReshape : Movement::kNone;
  const bool same_type = node.Is("Cast") && node.output() && node.input(0)->dtype() == node.output()->dtype();
  return same_type ? Movement::kReshape : Movement::kNone;
}

std::optional<std::vector<SlicedAxis>> SlicedAxes(const Node& slice) {
  const std::optional<Shape>& shape = slice.input(0)->shape();
  const std::optional<std::vector<Dim>> starts = GetDims(slice, "starts");
  if (!shape || !starts) return std::nullopt;
  Ints leading(starts->size());
  std::iota(leading.begin(), leading.end(), 0);
  const std::optional<Ints> axes = slice.Has("axes") ? slice.GetInts("axes") : leading;
  const std::optional<Ints> steps = slice.Has("steps") ? slice.GetInts("steps") : Ints(starts->size(), 1);
  if (!axes || !steps || axes->size() != starts->size() || steps->size() != starts->size()) return std::nullopt;

  std::vector<SlicedAxis> sliced;
  for (size_t i = 0; i < axes->size(); ++i) {
    const std::optional<int> axis = NormalizeAxis((*axes)[i], static_cast<int>(shape->size()));
    const std::optional<Dim> start = axis ? SliceStart((*starts)[i], (*shape)[*axis], (*steps)[i]) : std::nullopt;
    if (!start) return std::nullopt;
    sliced.push_back({*axis, *start, (*steps)[i]});
  }
  return sliced;
}

Value* MovedInput(const Node& node) { return node.input(node.Is("Mul") && node.input(0)->constant() ? 1 : 0); }

View TraceView(Value& value, absl::FunctionRef<bool(const Node&)> follow) {
  absl::InlinedVector<Value*, 8> chain = {&value};
  while (chain.size() < kMaxChainLength) {
    const Node* node = chain.back()->producer();
    if (!node || &node->graph() != &value.graph() || !follow(*node) || !MovedInput(*node)->shape()) break;
    chain.push_back(MovedInput(*node));
  }
  for (;; chain.pop_back()) {
    std::optional<Layout> layout = Layout::Of(*chain.back()->shape());
    for (size_t i = chain.size() - 1; layout && i-- > 0;) layout = layout->Through(*chain[i]);
    if (layout) return {chain.back(), *std::move(layout)};
  }
}

}  // namespace ortopt
