#include "passes/fuse/element.h"

#include <algorithm>
#include <cmath>

#include "graph/elements.h"
#include "graph/layout.h"
#include "graph/tensor_ops.h"
#include "passes/match.h"

namespace ortopt {
namespace {

constexpr int kMaxDepth = 64;
constexpr int kMaxSteps = 8192;
constexpr int64_t kMaxConstantElements = int64_t{1} << 26;
constexpr size_t kMaxDiagonalRuns = 4;

Element Integer(Dim integer) { return {.integer = integer, .finite = true}; }
Element Truth(std::optional<bool> truth) { return truth ? Integer(*truth) : Element{.finite = true}; }

Element Number(double number, DType dtype) {
  if (!IsFloat(dtype)) return std::abs(number) < 0x1p53 ? Integer(static_cast<int64_t>(number)) : Element();
  const double rounded = *UniformValue(*TensorFromDoubles(dtype, {}, {&number, 1}));
  return {.number = rounded, .finite = std::isfinite(rounded)};
}

std::optional<double> AsNumber(const Element& element) {
  if (element.integer && element.integer->is_constant()) return static_cast<double>(element.integer->offset());
  return element.number;
}

std::optional<bool> AsTruth(const Element& element) {
  if (element.integer && ProvedDifferent(*element.integer, 0)) return true;
  const std::optional<double> number = AsNumber(element);
  return number ? std::optional(*number != 0) : std::nullopt;
}

Element Either(const Element& a, const Element& b) {
  const bool same = (a.integer || a.number) && a.integer == b.integer && a.number == b.number;
  return same ? a : Element{.finite = a.finite && b.finite};
}

Element Cast(const Element& element, DType dtype) {
  if (dtype == DType::kBool) return Truth(AsTruth(element));
  const bool holds_a_size = dtype == DType::kInt64 || dtype == DType::kInt32;
  if (element.integer && holds_a_size) return Integer(*element.integer);
  const std::optional<double> number = AsNumber(element);
  if (!number) return {};
  return IsFloat(dtype) || *number == 0 || *number == 1 ? Number(*number, dtype) : Element();
}

Element Logic(const Node& node, std::optional<bool> a, std::optional<bool> b) {
  const bool decisive = node.Is("Or");
  if (a == decisive || b == decisive) return Truth(decisive);
  return Truth(a && b ? std::optional(!decisive) : std::nullopt);
}

template <typename T>
std::optional<T> Arithmetic(const Node& node, T a, T b) {
  if (node.Is("Add")) return a + b;
  if (node.Is("Sub")) return a - b;
  if (node.Is("Mul")) return a * b;
  return std::nullopt;
}

Element Combine(const Node& node, const Element& a, const Element& b) {
  const DType dtype = node.output()->dtype();
  if (node.Is("Mul") && a.finite && b.finite && (AsNumber(a) == 0 || AsNumber(b) == 0)) return Number(0, dtype);
  if (a.number && b.number) {
    if (node.Is("Max")) return Number(std::max(*a.number, *b.number), dtype);
    const std::optional<double> result = Arithmetic(node, *a.number, *b.number);
    return result ? Number(*result, dtype) : Element();
  }
  const bool wide = dtype == DType::kInt64 || dtype == DType::kInt32;
  const std::optional<Dim> result =
      wide && a.integer && b.integer ? Arithmetic(node, *a.integer, *b.integer) : std::nullopt;
  return result ? Integer(*result) : Element();
}

// Each row must be the one above it, moved one column on.
Diagonals FindDiagonals(const TensorPtr& matrix) {
  const int64_t rows = matrix->dims()[0];
  const int64_t columns = matrix->dims()[1];
  const int64_t element_bytes = ElementSize(matrix->dtype());
  const int64_t row_bytes = columns * element_bytes;
  std::vector<std::byte> above(row_bytes);
  std::vector<std::byte> row(row_bytes);
  for (int64_t i = 0; i < rows; ++i, std::swap(row, above)) {
    if (element_bytes == 0 || !matrix->Read(i * row_bytes, row).ok()) return {};
    if (i > 0 && !std::equal(row.begin() + element_bytes, row.end(), above.begin())) return {};
  }
  const std::optional<std::vector<double>> left = ReadDoubles(*Sliced(matrix, 1, 0, 1));
  const std::optional<std::vector<double>> top = ReadDoubles(*Sliced(matrix, 0, 0, 1));
  Diagonals diagonals;
  for (int64_t diagonal = 1 - rows; left && top && diagonal < columns; ++diagonal) {
    const double value = diagonal < 0 ? (*left)[-diagonal] : (*top)[diagonal];
    if (diagonals.runs.empty() || diagonals.runs.back().value != value) diagonals.runs.push_back({diagonal, value});
    if (diagonals.runs.size() > kMaxDiagonalRuns) return {};
  }
  return diagonals;
}

// A vector whose integers are evenly spaced, as a folded Range is.
Element OfProgression(const Tensor& tensor, Dim position) {
  const std::optional<Ints> values = ReadInts(tensor);
  if (!values || std::ranges::any_of(*values, [](int64_t value) { return value != static_cast<int32_t>(value); })) {
    return {};
  }
  const int64_t step = (*values)[1] - (*values)[0];
  const auto is_uneven = [&](int64_t a, int64_t b) { return b - a != step; };
  return std::ranges::adjacent_find(*values, is_uneven) == values->end() ? Integer(position * step + (*values)[0])
                                                                         : Element();
}

// The entries of `list` for the axes whose size is not 1.
Shape WithoutUnitAxes(const Shape& list, const Shape& shape) {
  Shape kept;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) kept.push_back(list[axis]);
  }
  return kept;
}

}  // namespace

std::optional<bool> ElementEvaluator::IsAtLeast(Dim a, Dim b) {
  if (ProvedLessOrEqual(b, a)) return true;
  if (ProvedLessOrEqual(a, b - 1)) return false;
  undecided_.push_back(a - b);
  return std::nullopt;
}

Element ElementEvaluator::Broadcast(Value& value, const Shape& shape, const Shape& index) {
  if (!value.shape() || value.shape()->size() > shape.size()) return {};
  const size_t skipped = shape.size() - value.shape()->size();
  Shape own(index.begin() + skipped, index.end());
  for (size_t axis = 0; axis < own.size(); ++axis) {
    const Dim size = (*value.shape())[axis];
    if (size == 1) own[axis] = 0;
    if (size != 1 && size != shape[skipped + axis] && !ProvedDifferent(size, 1)) exact_ = false;
  }
  return At(value, own);
}

Element ElementEvaluator::At(Value& value, const Shape& index) {
  if (value.rank() != std::ssize(index) || depth_ == kMaxDepth || ++steps_ > kMaxSteps) return {};
  if (const std::optional<Dim> integer = SingleInteger(&value)) return Integer(*integer);
  if (value.constant()) return OfConstant(value.constant(), index);
  const bool is_bool = value.dtype() == DType::kBool;
  const bool per_key = index == Shape{batch_size_ == 1 ? 0 : batch_, key_} && value.shape()->front() == batch_size_;
  if (per_key && (is_bool || !value.producer()) && (!padding_ || padding_ == &value)) {
    padding_ = &value;
    Element element = Number(attends_, value.dtype());
    element.is_padding = !is_bool;
    return element;
  }
  if (!value.producer() || value.output_slot() != 0 || !value.producer()->understood()) return {};
  ++depth_;
  const Element element = Compute(*value.producer(), index);
  --depth_;
  return element;
}

Element ElementEvaluator::Compute(const Node& node, const Shape& index) {
  Value& output = *node.output();
  if (MovementOf(node) == Movement::kReshape) return OfReshape(output, index);
  if (node.op().traits.elementwise) return OfElementwise(node, index);
  if (node.Is("Expand")) return Broadcast(*node.input(0), *output.shape(), index);
  if (node.Is("Gather")) return OfGather(node, index);
  if (node.Is("GatherND")) return OfGatherNd(node, index);
  if (node.Is("Concat")) return OfConcat(node, index);
  if (node.Is("Trilu")) return OfTrilu(node, index);
  if (node.Is("ConstantOfShape")) return OfConstant(FillOf(node), {});
  if (node.Is("Range")) {
    const std::optional<Dim> start = SingleInteger(node.input(0));
    const std::optional<Dim> step = SingleInteger(node.input(2));
    return start && step ? Integer(*start + index[0] * *step) : Element();
  }
  Shape moved = index;
  if (const auto axes = node.Is("Slice") ? SlicedAxes(node) : std::nullopt) {
    for (const auto& [axis, start, step] : *axes) moved[axis] = start + index[axis] * step;
    return At(*node.input(0), moved);
  }
  if (const std::optional<Ints> perm = node.Is("Transpose") ? node.GetInts("perm") : std::nullopt) {
    for (size_t axis = 0; axis < index.size(); ++axis) moved[(*perm)[axis]] = index[axis];
    return At(*node.input(0), moved);
  }
  return {};
}

Element ElementEvaluator::OfConstant(const TensorPtr& tensor, const Shape& index) {
  if (tensor->num_elements() > kMaxConstantElements || tensor->num_elements() == 0) return {};
  if (const std::optional<double> uniform = UniformValue(*tensor)) return Number(*uniform, tensor->dtype());
  if (tensor->rank() != std::ssize(index)) return {};
  const Shape shape(tensor->dims().begin(), tensor->dims().end());
  const Shape position = WithoutUnitAxes(index, shape);
  if (position.size() == 1) return OfProgression(*tensor, position[0]);
  if (position.size() != 2) return {};

  const auto [entry, is_new] = diagonals_.by_tensor.try_emplace(tensor);
  if (is_new) entry->second = FindDiagonals(Reshaped(tensor, *ConstantInts(WithoutUnitAxes(shape, shape))));
  const std::vector<Diagonals::Run>& runs = entry->second.runs;
  for (size_t i = runs.size(); i-- > 0;) {
    const std::optional<bool> within = i == 0 ? true : IsAtLeast(position[1] - position[0], runs[i].first);
    if (!within) break;
    if (*within) return Number(runs[i].value, tensor->dtype());
  }
  return {};
}

Element ElementEvaluator::Compare(const Node& node, const Element& a, const Element& b) {
  std::optional<bool> at_least;
  std::optional<bool> at_most;
  if (a.integer && b.integer) {
    at_least = IsAtLeast(*a.integer, *b.integer);
    at_most = IsAtLeast(*b.integer, *a.integer);
  } else if (a.number && b.number && !std::isnan(*a.number) && !std::isnan(*b.number)) {
    at_least = *a.number >= *b.number;
    at_most = *a.number <= *b.number;
  }
  const auto negated = [](std::optional<bool> truth) { return truth ? std::optional(!*truth) : std::nullopt; };
  if (node.Is("GreaterOrEqual")) return Truth(at_least);
  if (node.Is("LessOrEqual")) return Truth(at_most);
  if (node.Is("Less")) return Truth(negated(at_least));
  if (node.Is("Greater")) return Truth(negated(at_most));
  return node.Is("Equal") ? Logic(node, at_least, at_most) : Element();
}

Element ElementEvaluator::OfElementwise(const Node& node, const Shape& index) {
  const DType dtype = node.output()->dtype();
  const auto operand = [&](int slot) {
    const Element element = Broadcast(*node.input(slot), *node.output()->shape(), index);
    if (element.is_padding && !(node.Is("Cast") && dtype == DType::kBool)) exact_ = false;
    return element;
  };
  if (node.Is("Cast")) return Cast(operand(0), dtype);
  if (node.Is("Where") || node.Is("Not")) {
    const std::optional<bool> condition = AsTruth(operand(0));
    if (node.Is("Not")) return Truth(condition ? std::optional(!*condition) : std::nullopt);
    return condition ? operand(*condition ? 1 : 2) : Either(operand(1), operand(2));
  }
  if (node.inputs().size() != 2) return {};
  const Element a = operand(0);
  const Element b = operand(1);
  if (node.Is("And") || node.Is("Or")) return Logic(node, AsTruth(a), AsTruth(b));
  return dtype == DType::kBool ? Compare(node, a, b) : Combine(node, a, b);
}

Element ElementEvaluator::OfReshape(Value& value, const Shape& index) {
  Value& source = *TraceView(value, [](const Node& node) { return MovementOf(node) == Movement::kReshape; }).source;
  const Shape sizes = WithoutUnitAxes(*source.shape(), *source.shape());
  Shape position = WithoutUnitAxes(index, *value.shape());
  if (&source == &value) return {};
  // A flattened padding mask. Were it narrower than the keys, reading its last row would fail.
  if (sizes.size() == 2 && sizes[0] == batch_size_ && position == Shape{batch_ * sizes[1] + key_}) {
    position = {batch_, key_};
  } else if (sizes != WithoutUnitAxes(*value.shape(), *value.shape())) {
    return {};
  }
  Shape moved;
  auto next = position.begin();
  for (const Dim size : *source.shape()) moved.push_back(size == 1 ? 0 : *next++);
  return At(source, moved);
}

Element ElementEvaluator::OfGather(const Node& node, const Shape& index) {
  const std::optional<int> axis = NormalizeAxis(*node.GetInt("axis"), node.input(0)->rank().value_or(0));
  if (!axis || !node.input(1)->shape()) return {};
  const auto first = index.begin() + *axis;
  const auto last = first + *node.input(1)->rank();
  const Element position = At(*node.input(1), Shape(first, last));
  if (!position.integer || position.is_padding || position.integer->lower_bound() < 0) return {};
  Shape moved(index.begin(), first);
  moved.push_back(*position.integer);
  moved.insert(moved.end(), last, index.end());
  return At(*node.input(0), moved);
}

// Only where the indices pick single elements.
Element ElementEvaluator::OfGatherNd(const Node& node, const Shape& index) {
  if (node.GetInt("batch_dims").value_or(0) != 0 || node.input(1)->rank() != std::ssize(index) + 1) return {};
  const int rank = node.input(0)->rank().value_or(0);
  if (node.input(1)->shape()->back() != rank) return {};
  Shape moved;
  for (int axis = 0; axis < rank; ++axis) {
    Shape component = index;
    component.push_back(axis);
    const Element position = At(*node.input(1), component);
    if (!position.integer || position.is_padding || position.integer->lower_bound() < 0) return {};
    moved.push_back(*position.integer);
  }
  return At(*node.input(0), moved);
}

Element ElementEvaluator::OfConcat(const Node& node, Shape index) {
  const int axis = *NormalizeAxis(*node.GetInt("axis"), static_cast<int>(index.size()));
  for (Value* part : node.inputs()) {
    if (!part->shape()) return {};
    const Dim size = (*part->shape())[axis];
    const std::optional<bool> beyond = IsAtLeast(index[axis], size);
    if (!beyond) return {};
    if (!*beyond) return At(*part, index);
    index[axis] = index[axis] - size;
  }
  return {};
}

Element ElementEvaluator::OfTrilu(const Node& node, const Shape& index) {
  const std::optional<Dim> offset = node.input(1) ? SingleInteger(node.input(1)) : 0;
  if (!offset || index.size() < 2) return {};
  const Dim diagonal = index.end()[-1] - index.end()[-2];
  const std::optional<bool> kept =
      node.GetInt("upper") != 0 ? IsAtLeast(diagonal, *offset) : IsAtLeast(*offset, diagonal);
  const Element zero = Number(0, node.output()->dtype());
  if (kept == false) return zero;
  const Element element = At(*node.input(0), index);
  return kept ? element : Either(element, zero);
}

}  // namespace ortopt
