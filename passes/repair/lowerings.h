// Operators in terms of simpler standard ones.
#pragma once

#include <span>
#include <string_view>

#include "passes/repair/builder.h"

namespace ortopt {

struct NamedLowering {
  std::string_view op;
  Lowering lower;
};

// Our own lowering, or else one that expands ONNX's function body, if there is one. The node must be understood.
Lowering FindLowering(const Op& op);
absl::Status CheckUnderstood(const Node& node);
// Replaces a node by other standard operators, or says why it cannot.
absl::Status SpellOut(Node& node, Builder& b);

// Computes the node in a wider type, if `suits` accepts such a copy of it. Returns whether it did.
bool ComputeInWiderType(Node& node, Builder& b, absl::FunctionRef<bool(const Node&)> suits);

// Each family lists its own.
std::span<const NamedLowering> StandardLowerings();
std::span<const NamedLowering> FusedLowerings();
std::span<const NamedLowering> AttentionLowerings();
std::span<const NamedLowering> QuantizedLowerings();

// These keep the operator, and put it in a form that older releases run. They leave any other node alone.
Lowered MendMatMulNBits(Node& node, Builder& b, const Runtimes& runtimes);
Lowered MendSkipNorm(Node& node, Builder& b);
Lowered MendAttention(Node& node, Builder& b);

// DequantizeLinear and QuantizeLinear without what opset 21 added: blocks, 4-bit constants and output_dtype.
Lowered LowerBlockedQuantization(Node& node, Builder& b);

}  // namespace ortopt
