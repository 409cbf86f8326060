// The rules behind AvoidRuntimeFaults, and what they share.
#pragma once

#include <vector>

#include "passes/rewriter.h"

namespace ortopt {

// For faults of the runtime's optimizer, of its kernels, and in its handling of DequantizeLinear.
std::vector<Rule> OptimizerFaultRules();
std::vector<Rule> KernelFaultRules();
std::vector<Rule> QuantizationFaultRules();

// For a fault of its memory planner, at any node with several outputs.
Outcome ReadSpareOutputs(Node& node, Rewriter& rw);

inline bool Includes(const Target& target, Releases releases) {
  return !(target.runtimes().releases & releases).empty();
}

// Puts a Sum of one operand between a value and its only reader, so that the runtime matches no pattern across them.
inline Outcome HideFromReader(Value* value, Rewriter& rw) {
  const auto [reader, slot] = value->uses()[0];
  rw.InsertBefore(*reader);
  return rw.ReplaceInput(*reader, slot, rw.Add("Sum", {value}), SameShape::kByConstruction);
}

// Whether such a Sum stands between a MatMul and a Transpose, or a DequantizeLinear.
bool HidesTranspose(const Node& sum, const Target& target);
bool HidesDequantizedWeight(const Node& sum);

}  // namespace ortopt
