// One description of what Slice, Split and Gather take from a tensor.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "passes/rewriter.h"

namespace ortopt {

// These keep a sweep linear in the size of the graph.
inline constexpr size_t kMaxOperands = 64;
inline constexpr int64_t kMaxIndices = 1 << 16;

// The operands of a Slice for one axis.
struct Cut {
  int axis;
  int64_t start;
  int64_t end;
  int64_t step;
};

Value* AddSlice(Value* data, const std::vector<Cut>& cuts, Rewriter& rw);

// Neighbouring positions along one axis of a tensor.
struct Run {
  Value* data;
  int axis;
  Dim start;
  Dim count;

  Dim size() const { return (*data->shape())[axis]; }
};

// The node's `axis`, counted from the front of its first input.
std::optional<int> AxisOf(const Node& node);
// A scalar index counts as a run of one.
std::optional<Run> RunOfGather(const Node& node);
// The run that `value` is, if a Slice, a Split or a Gather of a list takes it.
std::optional<Run> RunOf(const Value* value);

// Drops a node that takes all of its first input, unless it is part of a quantized group.
Outcome BypassSelection(Node& node, Rewriter& rw);

}  // namespace ortopt
