// What fp16 and fp32 share. Both walk the nodes in order and give each its inputs in the type that it is to compute in;
// inference then retypes its outputs.
#pragma once

#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/model.h"

namespace ortopt {

class Retyper {
 public:
  explicit Retyper(Model& model);

  // The type that the value had before the pass.
  DType Original(const Value& value) const;

  // `value` in another type: a new constant, or one Cast that all readers share.
  Value* As(Value* value, DType dtype);
  // Makes these the node's inputs, in the types that they had before the pass. The node may be a graph's sink.
  void Restore(Node& node, std::span<Value* const> inputs);
  void Restore(Node& node) { Restore(node, node.inputs()); }

  // These change the declared type too.
  static void RetypeInput(Value& input, DType dtype);
  void RetypeOutput(Graph& graph, int slot, DType dtype);

  // The output of a new node that stands right after `source`, or of a new constant that is named after it.
  Value* Derive(Value* source, std::string_view op, std::vector<Value*> inputs, Attributes attributes = {});
  Value* Constant(const TensorPtr& tensor, const Value& source);

  // Removes the Casts that no longer change a type, and whatever is dead.
  void RemoveIdleNodes();

 private:
  Model& model_;
  std::vector<DType> original_;  // By value id.
  absl::flat_hash_map<std::pair<const Value*, DType>, Value*> versions_;
};

// Whether inference will follow the node into another type: it is understood, and has only dense tensors of known
// types.
bool CanRetype(const Node& node);
// Whether the signature of such a node allows `dtype` at an input.
bool Admits(const Node& node, int slot, DType dtype);

}  // namespace ortopt
