// Edits that check their conditions, for callers who cannot be held to those of graph/graph.h. One that is refused
// changes nothing. The model must be inferred, and all arguments must be live parts of it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/model.h"

namespace ortopt {

// Whether it is still part of the main graph, at any depth.
bool IsLive(const Graph& graph);
bool IsLive(const Node& node);
bool IsLive(const Value& value);

// The output, input, initializer or result of a node of this graph that has the name; null if there is none.
Value* FindValue(const Graph& graph, std::string_view name);

struct NewNode {
  std::string op;  // "Add", "com.microsoft.Gelu". A domain that the model lacks is imported at version 1.
  std::vector<Value*> inputs;
  Attributes attributes;
  int num_outputs = 1;
};

// Adds the node as early as its inputs allow, so that its outputs can replace any later value, and infers it.
absl::StatusOr<Node*> InsertNode(Graph& graph, NewNode spec);
// Its outputs must be unused.
absl::Status EraseNode(Node& node);
// Null omits the input. `slot` may be one past the last.
absl::Status ConnectInput(Node& node, int slot, Value* value);
// With monostate, removes the attribute. Subgraphs stay as they are.
absl::Status ChangeAttribute(Node& node, Attribute attribute);

// Redirects every use, except by the nodes that `replacement` is computed from.
absl::Status ReplaceUses(Value& value, Value& replacement);

Value& InsertWeight(Graph& graph, std::string name, const TensorPtr& tensor);
// `value` must be an initializer.
absl::Status ChangeWeight(Value& value, TensorPtr tensor);

// These two are for the main graph.
absl::Status InsertOutput(Model& model, Value& value, const std::string& name);
absl::Status EraseOutput(Model& model, std::string_view name);

// Call this after edits that are not part of a pass, and before running passes or writing.
absl::Status FinishEdits(Model& model);

}  // namespace ortopt
