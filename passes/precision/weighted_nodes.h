// The nodes whose weights int8 and int4 quantize, in one form whatever their operator.
#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "passes/precision/exclusions.h"
#include "passes/rewriter.h"

namespace ortopt {

// A constant matrix of floats, whose columns are the output channels once it is transposed as said.
struct Weight {
  const Value* value;
  bool transposed;

  TensorPtr Matrix() const;
  int64_t rows() const { return value->constant()->dims()[transposed ? 1 : 0]; }
  int64_t columns() const { return value->constant()->dims()[transposed ? 0 : 1]; }
};

// For MatMul, Gemm and FusedMatMul: alpha * input * weight + beta * bias. For Gather, `input` holds the indices, and
// the table's rows are the weight's columns. For com.microsoft.Attention, the projection.
struct WeightedNode {
  Node& node;
  Value* input;
  Weight weight;
  Value* bias = nullptr;
  double alpha = 1;
  double beta = 1;

  // Applies alpha and the bias to input * weight.
  Value* Finish(Value* product, Rewriter& rw) const;
};

// Tries `quantize` on each such node that is not excluded, and notes how many it declines. The rewriter has `target`.
absl::Status QuantizeWeightedNodes(Model& model, std::string_view rule_name, const Exclusions& exclusions,
                                   const Target& target, PassReport& report,
                                   const std::function<Outcome(const WeightedNode&, Rewriter&)>& quantize);

}  // namespace ortopt
