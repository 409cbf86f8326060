// The changes between opsets that comparing two signatures does not show, or does not suffice for.
#pragma once

#include <cstdint>
#include <string_view>

#include "passes/repair/builder.h"

namespace ortopt {

struct OpsetChange {
  enum class Direction { kUp, kDown };

  std::string_view op;
  int version;  // The opset that brought the change.
  Direction direction;
  // Runs before the opset changes, and puts the node in a form that means the same on both sides. It must leave such
  // a node alone.
  Lowering prepare = nullptr;
  // Runs after the opset has changed, on a node that is still as the other opset wrote it.
  Lowering adapt = nullptr;
};

// Null where the signatures say all.
const OpsetChange* FindOpsetChange(std::string_view op, int64_t version, OpsetChange::Direction direction);

// The `adapt` step for every operator that comes to opset 7 from below.
Lowered AdaptLegacyNode(Node& node, Builder& b, int64_t from);

// Null unless the operator is an experimental one, such as ImageScaler. The lowering needs opset 10 or later.
Lowering FindExperimentalLowering(const Node& node);

// The attribute as the node has it, with no default.
template <typename T>
const T* Written(const Node& node, std::string_view name) {
  for (const Attribute& attribute : node.attributes()) {
    if (attribute.name == name) return std::get_if<T>(&attribute.value);
  }
  return nullptr;
}

}  // namespace ortopt
