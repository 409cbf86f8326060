#include "graph/facts.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace ortopt {

Facts ConstantFacts(const TensorPtr& tensor) {
  Facts facts{.dtype = tensor->dtype(), .constant = tensor};
  facts.shape.emplace(tensor->dims().begin(), tensor->dims().end());
  if (tensor->num_elements() <= Facts::kMaxContents && tensor->dtype() != DType::kUint64) {
    if (const std::optional<Ints> ints = ReadInts(*tensor)) facts.contents.emplace(ints->begin(), ints->end());
  }
  return facts;
}

Dim ElementCount(std::span<const Dim> dims) {
  Dim count = 1;
  for (const Dim dim : dims) count = count * dim;
  return count;
}

std::optional<Ints> ConstantInts(std::span<const Dim> dims) {
  if (!std::ranges::all_of(dims, [](Dim dim) { return dim.is_constant(); })) return std::nullopt;
  Ints numbers(dims.size());
  std::ranges::transform(dims, numbers.begin(), [](Dim dim) { return dim.offset(); });
  return numbers;
}

std::optional<int> NormalizeAxis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) return std::nullopt;
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::string ToString(std::span<const Dim> dims) {
  return absl::StrCat("[", absl::StrJoin(dims, ", ", [](std::string* out, Dim dim) { *out += dim.ToString(); }), "]");
}

std::string ToString(const Facts& facts) {
  if (!facts.container.empty()) return "a container";
  return absl::StrCat(Name(facts.dtype), facts.shape ? ToString(*facts.shape) : " of unknown rank");
}

}  // namespace ortopt
