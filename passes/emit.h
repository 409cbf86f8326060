// Small steps that rules and lowerings take to build a replacement.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/tensor_ops.h"
#include "passes/rewriter.h"

namespace ortopt {

inline std::vector<Value*> InputsOf(const Node& node) { return {node.inputs().begin(), node.inputs().end()}; }

// The node's inputs, with `value` at a slot that it has.
inline std::vector<Value*> InputsWith(const Node& node, size_t slot, Value* value) {
  std::vector<Value*> inputs = InputsOf(node);
  inputs[slot] = value;
  return inputs;
}

inline Attributes AttributesWithout(const Node& node, std::initializer_list<std::string_view> names) {
  Attributes attributes = node.attributes();
  std::erase_if(attributes, [&](const Attribute& attribute) { return std::ranges::count(names, attribute.name) > 0; });
  return attributes;
}

// first, first + 1, ...
inline Ints ConsecutiveAxes(int64_t count, int64_t first = 0) {
  Ints axes(count);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

// The perm that transposes each matrix of a batch. The rank is at least 2.
inline Ints LastAxesSwapped(int rank) {
  Ints perm = ConsecutiveAxes(rank);
  std::swap(perm[rank - 2], perm[rank - 1]);
  return perm;
}

inline TensorPtr FilledTensor(DType dtype, Ints dims, double number) {
  return Expanded(TensorFromDoubles(dtype, {}, {&number, 1}), std::move(dims));
}

// `value` itself if it has that type already.
inline Value* AddCast(Value* value, DType dtype, Rewriter& rw) {
  return value->dtype() == dtype ? value : rw.Add("Cast", {value}, {{"to", static_cast<int64_t>(dtype)}});
}

}  // namespace ortopt
