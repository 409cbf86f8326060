// Moves the elements of small tensors around.
#include "graph/infer/rules.h"

namespace ortopt {

std::optional<Ints> SmallDims(std::span<const Dim> shape) {
  int64_t count = 1;
  for (const Dim dim : shape) {
    if (!dim.is_constant() || dim.offset() < 0 || dim.offset() > Facts::kMaxContents) return std::nullopt;
    count *= std::max<int64_t>(dim.offset(), 1);
    if (count > Facts::kMaxContents) return std::nullopt;
  }
  return ConstantInts(shape);
}

Ints RowMajorStrides(const Ints& dims) {
  Ints strides(dims.size(), 1);
  for (size_t axis = dims.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * dims[axis];
  return strides;
}

Contents ReadStrided(const Contents& source, int64_t offset, const Ints& dims, const Ints& strides) {
  Contents result(CountElements(dims).value_or(0));
  for (int64_t index = 0; index < std::ssize(result); ++index) {
    int64_t position = offset, rest = index;
    for (size_t axis = dims.size(); axis-- > 0; rest /= dims[axis]) position += rest % dims[axis] * strides[axis];
    result[index] = source[position];
  }
  return result;
}

std::optional<Contents> BroadcastContents(const Facts& input, const Ints& dims) {
  if (!input.contents) return std::nullopt;
  if (CountElements(dims) == 0) return Contents{};
  const Ints own = *ConstantInts(*input.shape);
  if (own == dims) return input.contents;
  const Ints own_strides = RowMajorStrides(own);
  Ints strides(dims.size(), 0);
  for (size_t back = 1; back <= own.size(); ++back) {
    if (own[own.size() - back] != 1) strides[dims.size() - back] = own_strides[own.size() - back];
  }
  return ReadStrided(*input.contents, 0, dims, strides);
}

}  // namespace ortopt
