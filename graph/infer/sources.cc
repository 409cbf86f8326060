// Operators that make a tensor from attributes, sizes or bounds.
#include <algorithm>
#include <cmath>

#include "graph/infer/rules.h"

namespace ortopt {
namespace {

TensorPtr ConstantTensor(const AttributeValue& value) {
  if (const auto* tensor = std::get_if<TensorPtr>(&value)) return *tensor;
  if (const auto* integer = std::get_if<int64_t>(&value)) return TensorFromInts(DType::kInt64, {}, {integer, 1});
  if (const auto* list = std::get_if<Ints>(&value)) return TensorFromInts(DType::kInt64, {std::ssize(*list)}, *list);
  if (const auto* real = std::get_if<float>(&value)) return TensorFromDoubles(DType::kFloat, {}, {{*real}});
  if (const auto* list = std::get_if<std::vector<float>>(&value)) {
    return TensorFromDoubles(DType::kFloat, {std::ssize(*list)}, std::vector<double>(list->begin(), list->end()));
  }
  if (const auto* text = std::get_if<std::string>(&value)) return TensorFromStrings({}, {*text});
  if (const auto* list = std::get_if<std::vector<std::string>>(&value)) {
    return TensorFromStrings({std::ssize(*list)}, *list);
  }
  return nullptr;
}

void InferConstant(Inference& ctx) {
  if (ctx.node.attributes().size() != 1) return ctx.Fail(Inference::Defect::kOther, "it must have exactly one value");
  const TensorPtr tensor = ConstantTensor(ctx.node.attributes().front().value);
  if (!tensor || !ctx.node.output()) return;
  // Facts compare constants by identity, so a tensor that is made anew must not replace its equal.
  const Facts& old = ctx.node.output()->facts();
  const bool made_anew = !std::holds_alternative<TensorPtr>(ctx.node.attributes().front().value);
  const bool same = old.constant == tensor || (made_anew && old.constant && SameTensor(*old.constant, *tensor));
  ctx.out() = same ? old : ConstantFacts(tensor);
}

void InferShape(Inference& ctx) {
  const Shape* input = ctx.shape(0);
  if (!input) {
    ctx.out().shape = ctx.FreshShape(1);
    return;
  }
  const int64_t rank = std::ssize(*input);
  const auto clamped = [&](int64_t axis) { return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank); };
  const int64_t start = clamped(ctx.Int("start")), end = std::max(start, clamped(ctx.Int("end", rank)));
  ctx.out().shape = Shape{end - start};
  ctx.out().contents.emplace(input->begin() + start, input->begin() + end);
}

void InferSize(Inference& ctx) {
  ctx.out().shape = Shape{};
  if (ctx.shape(0)) ctx.out().contents = Contents{ElementCount(*ctx.shape(0))};
}

void InferConstantOfShape(Inference& ctx) {
  const auto* value = ctx.node.Get<TensorPtr>("value");
  const Facts fill = value && *value ? ConstantFacts(*value) : Facts{.dtype = DType::kFloat};
  ctx.out().dtype = fill.dtype;
  const std::optional<Contents> sizes = ctx.Elements(0);
  if (!sizes) return;
  const Shape& shape = ctx.out().shape.emplace(sizes->begin(), sizes->end());
  if (fill.contents && fill.contents->size() == 1 && SmallDims(shape)) {
    ctx.out().contents.emplace(ElementCount(shape).offset(), fill.contents->front());
  }
}

// Runtimes differ in the precision in which they divide, so the quotient must be exact or clear of a whole number.
std::optional<Dim> FloatRangeLength(const Node& node) {
  const std::optional<double> start = node.GetFloat("start"), limit = node.GetFloat("limit"),
                              delta = node.GetFloat("delta");
  if (!start || !limit || !delta) return std::nullopt;
  const double steps = (*limit - *start) / *delta;
  if (!(std::abs(steps) < 1 << 20)) return std::nullopt;
  const bool exact = steps == std::round(steps) && static_cast<float>(*limit - *start) == *limit - *start;
  if (!exact && std::abs(steps - std::round(steps)) < 1e-6 * (1 + std::abs(steps))) return std::nullopt;
  return std::max<int64_t>(static_cast<int64_t>(std::ceil(steps)), 0);
}

void InferRange(Inference& ctx) {
  const std::optional<Dim> start = ctx.Scalar(0), limit = ctx.Scalar(1), delta = ctx.Scalar(2);
  std::optional<Dim> length = IsFloat(ctx.in(0).dtype) ? FloatRangeLength(ctx.node) : std::nullopt;
  if (start && limit && delta && delta->is_constant() && *delta != 0) {
    const Dim sign = delta->offset() > 0 ? 1 : -1;
    length = FloorDiv(ctx.Larger((*limit - *start) * sign, 0) + (*delta * sign - 1), *delta * sign);
  }
  const Shape& shape = ctx.out().shape.emplace(Shape{length ? *length : ctx.Fresh(0)});
  if (!start || !delta || !SmallDims(shape)) return;
  Contents& contents = ctx.out().contents.emplace();
  for (int64_t index = 0; index < shape[0].offset(); ++index) contents.push_back(*start + *delta * index);
}

void InferRandom(Inference& ctx) {
  TypeFromAttribute(ctx, "dtype");
  if (const Ints* sizes = ctx.node.Get<Ints>("shape")) ctx.out().shape.emplace(sizes->begin(), sizes->end());
}

}  // namespace

void AddSourceRules(ShapeRules& rules) {
  rules.Add({"Constant"}, InferConstant);
  rules.Add({"Shape"}, InferShape);
  rules.Add({"Size"}, InferSize);
  rules.Add({"ConstantOfShape"}, InferConstantOfShape);
  rules.Add({"Range", "com.microsoft.Range"}, InferRange);
  rules.Add({"RandomNormal", "RandomUniform"}, InferRandom);
}

}  // namespace ortopt
