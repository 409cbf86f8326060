// The mutable IR: graphs of nodes and values, in SSA form.
//
// Names are only labels. A graph's nodes are always in topological order. Every edit goes through the methods here,
// which keep the use lists right and mark the nodes that inference must visit again. The model owns everything, and
// frees nothing before it dies, so a pointer to something removed is stale but safe.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "graph/attribute.h"
#include "graph/declaration.h"
#include "graph/facts.h"
#include "graph/op.h"

namespace ortopt {

class Model;
class Node;

// The reader may be in a subgraph of the value's graph (a capture), or be a graph's sink (an output).
struct Use {
  Node* node;
  int slot;
};

class Value {
 public:
  Value(int id, Graph& graph) : id_(id), graph_(&graph) {}
  Value(const Value&) = delete;

  int id() const { return id_; }  // Dense within the model.
  Graph& graph() const { return *graph_; }
  Node* producer() const { return producer_; }  // Null for an input or initializer.
  int output_slot() const { return output_slot_; }
  bool is_input() const { return is_input_; }
  bool removed() const { return removed_; }

  // In no meaningful order. An edit invalidates the span.
  std::span<const Use> uses() const { return uses_; }
  bool has_one_use() const { return uses_.size() == 1; }
  // Whether any graph has it as an output. Takes time in proportion to the uses.
  bool IsOutput() const;

  const Facts& facts() const { return facts_; }
  DType dtype() const { return facts_.dtype; }
  const std::optional<Shape>& shape() const { return facts_.shape; }
  std::optional<int> rank() const { return shape() ? std::optional<int>(shape()->size()) : std::nullopt; }
  // The one test of "is a constant": null if it is not.
  const TensorPtr& constant() const { return facts_.constant; }
  // The stored tensor, which for an input is only a default.
  const TensorPtr& initializer() const { return initializer_; }

  // For inference. If the facts are new, marks the readers stale.
  void SetFacts(Facts facts);
  // `other` must be visible to every reader.
  void ReplaceUsesWith(Value& other);
  // The same for a constant and an equal one, which leaves the readers' facts as they are.
  void ReplaceUsesWithEqual(Value& other);

 private:
  friend class Graph;
  friend class Node;

  // What rules read most comes first.
  int id_;
  int output_slot_ = 0;
  bool is_input_ = false;
  bool removed_ = false;
  Graph* graph_;
  Node* producer_ = nullptr;
  absl::InlinedVector<Use, 1> uses_;
  Facts facts_;
  TensorPtr initializer_;

 public:
  std::string name;
  std::shared_ptr<const Declaration> declared;  // Null if the model says nothing.
  AnnotationsPtr initializer_annotations;
  std::shared_ptr<const SparseTensor> sparse_initializer;
};

class Node {
 public:
  Node(int id, Graph& graph, const Op& op) : graph_(&graph), op_(&op), id_(id) {}
  Node(const Node&) = delete;

  int id() const { return id_; }  // Dense within the model.
  Graph& graph() const { return *graph_; }
  const Op& op() const { return *op_; }
  bool removed() const { return removed_; }
  bool is_sink() const;
  // "Add node 'name'", by its first output if it has no name.
  std::string Describe() const;

  // Whether the operator table knows the operator and each attribute: given once, in its type, and no reference.
  bool known() const { return known_; }
  // Known and without a defect. No rule touches any other node.
  bool understood() const { return known_ && !defective; }
  // False for a node that is not understood, so that it matches no pattern.
  bool Is(std::string_view op_name) const { return op_->name == op_name && understood(); }

  // An omitted input or output is null, as is any past the end.
  std::span<Value* const> inputs() const { return inputs_; }
  std::span<Value* const> outputs() const { return outputs_; }
  Value* input(size_t slot) const { return slot < inputs_.size() ? inputs_[slot] : nullptr; }
  Value* output(size_t slot = 0) const { return slot < outputs_.size() ? outputs_[slot] : nullptr; }
  // Whether any output has a use.
  bool IsUsed() const {
    for (const Value* value : outputs_) {
      if (value && !value->uses().empty()) return true;
    }
    return false;
  }

  // As written. Prefer the readers below.
  const Attributes& attributes() const { return attributes_; }
  // The attribute, or else its default at this opset; null if neither exists.
  const AttributeValue* FindAttribute(std::string_view attribute) const;
  template <typename T>
  const T* Get(std::string_view attribute) const {
    return std::get_if<T>(FindAttribute(attribute));
  }
  // Newer opsets turned many attributes into inputs of the same name (axes, pads, min), so these read either. They
  // give nothing for an operand that is absent or not constant; Has tells those two apart.
  bool Has(std::string_view operand) const;
  std::optional<int64_t> GetInt(std::string_view operand) const;
  std::optional<Ints> GetInts(std::string_view operand) const;
  std::optional<double> GetFloat(std::string_view operand) const;
  std::string_view GetString(std::string_view attribute) const;  // Empty if absent.
  // The input that the signature calls `parameter`; null if absent.
  Value* FindInput(std::string_view parameter) const;

  absl::InlinedVector<Graph*, 2> Subgraphs() const {
    return has_subgraphs_ ? ListSubgraphs() : absl::InlinedVector<Graph*, 2>();
  }

  // Null before the first node; the sink after the last.
  Node* previous() const { return previous_->is_sink() ? nullptr : previous_; }
  Node* next() const {
    Node* node = next_;
    while (node->removed_ && !node->is_sink()) node = node->next_;  // A removed node still points to its successor.
    return node;
  }
  // Both must be in one graph. Takes constant time.
  bool Precedes(const Node& other) const { return order_ < other.order_; }
  // This node, or the one in `graph` whose subgraphs hold it; null if there is none.
  Node* AncestorIn(const Graph& graph);
  // Whether `value` is defined before this node, in its graph or an enclosing one.
  bool Sees(const Value& value);

  // Grows the inputs if need be.
  void SetInput(size_t slot, Value* value);
  void SetInputs(std::span<Value* const> values);
  // Creates the value for an omitted output, growing the outputs if need be.
  Value& AddOutput(size_t slot);
  // Makes the output, which must be unused, an omitted one; grows the outputs if need be.
  void OmitOutput(size_t slot);
  // Drops outputs, which must be unused, and closes the gaps. For variadic outputs.
  void EraseOutputs(absl::FunctionRef<bool(int slot)> erase);
  // A subgraph in the value becomes this node's.
  void SetAttribute(Attribute attribute);
  void RemoveAttribute(std::string_view attribute);

  // Whether inference must visit the node again. The nodes that enclose a stale node are stale too.
  bool stale() const { return stale_; }
  void MarkStale();
  void MarkInferred() { stale_ = false; }

 private:
  friend class Graph;
  friend class Model;

  void Edited();
  void AttributesChanged();
  absl::InlinedVector<Graph*, 2> ListSubgraphs() const;

  // What a walk over the graph reads comes first, in one cache line.
  Node* next_ = this;
  Node* previous_ = this;
  Graph* graph_;
  const Op* op_;
  int id_;
  bool known_ = false;
  bool stale_ = false;
  bool removed_ = false;
  bool has_subgraphs_ = false;

 public:
  bool defective = false;  // Inference found a contradiction here.

 private:
  absl::InlinedVector<Value*, 1> outputs_;
  absl::InlinedVector<Value*, 3> inputs_;
  absl::InlinedVector<int, 3> use_positions_;  // Where each input's use list holds this node, to unlink at once.
  uint64_t order_ = 0;
  Attributes attributes_;

 public:
  std::string name;
  AnnotationsPtr annotations;
};

// Iteration survives removing any node, the current one included, and inserting before the current one.
class NodeRange {
 public:
  struct Iterator {
    Node* node;
    Node& operator*() const { return *node; }
    Iterator& operator++() { return node = node->next(), *this; }
    friend bool operator==(Iterator, Iterator) = default;
  };
  explicit NodeRange(Node& sink) : sink_(&sink) {}
  Iterator begin() const { return {sink_->next()}; }
  Iterator end() const { return {sink_}; }

 private:
  Node* sink_;
};

class Graph {
 public:
  explicit Graph(Model& model);
  Graph(const Graph&) = delete;

  Model& model() const { return *model_; }
  Node* owner() const { return owner_; }  // Null for the main graph and for a function body.
  // Whether `other` is this graph or nested in it.
  bool Encloses(const Graph& other) const;

  NodeRange nodes() const { return NodeRange(*sink_); }
  int num_nodes() const { return num_nodes_; }
  // A node after all others, and not among nodes(), whose inputs are the graph's outputs.
  Node& sink() const { return *sink_; }

  std::span<Value* const> inputs() const { return inputs_; }
  std::span<Value* const> outputs() const { return sink_->inputs(); }
  // Dense and sparse ones, and those that are also inputs.
  std::span<Value* const> initializers() const { return initializers_; }

  Value& AddInput(std::string input_name, Declaration declared);
  // With a null tensor, the caller sets sparse_initializer.
  Value& AddInitializer(std::string initializer_name, TensorPtr tensor);
  // Gives an input a default, or an initializer another tensor.
  void SetInitializer(Value& value, TensorPtr tensor);
  void AddOutput(Value& value, OutputPort port);
  // An erased input that has an initializer becomes a constant. Any other must be unused.
  void EraseInputs(absl::FunctionRef<bool(const Value&)> erase);
  // An erased initializer must be unused, or be an input.
  void EraseInitializers(absl::FunctionRef<bool(const Value&)> erase);
  void EraseOutputs(absl::FunctionRef<bool(int slot)> erase);
  // Takes over all initializers of `other` that are not its inputs.
  void AdoptInitializers(Graph& other);
  // Removes a Constant node of this graph or a nested one, and keeps its output as an initializer.
  void AdoptConstant(Node& constant);

  // `before` is in this graph, and may be the sink.
  Node& AddNode(Node& before, const Op& op, std::span<Value* const> inputs, Attributes attributes = {},
                int num_outputs = 1);
  // `node` may come from another graph. The caller keeps the order topological.
  void MoveNode(Node& node, Node& before);
  // Its outputs must be unused.
  void RemoveNode(Node& node);

  std::string name;
  AnnotationsPtr annotations;
  std::vector<OutputPort> output_ports;  // One for each output.

 private:
  friend class Node;

  void Link(Node& node, Node& before);
  static void Unlink(Node& node);
  static void Release(Node& node);

  Model* model_;
  Node* owner_ = nullptr;
  Node* sink_;
  int num_nodes_ = 0;
  std::vector<Value*> inputs_;
  std::vector<Value*> initializers_;
};

inline bool Node::is_sink() const { return this == &graph_->sink(); }

// Visits `graph` and the graphs nested in it, outermost first.
void ForEachGraph(Graph& graph, absl::FunctionRef<void(Graph&)> visit);
// Visits nodes in order, each before those of its subgraphs.
void ForEachNode(const Graph& graph, absl::FunctionRef<void(Node&)> visit);

}  // namespace ortopt
