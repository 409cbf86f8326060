#include "graph/graph.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "graph/model.h"

namespace ortopt {
namespace {

// The room left after a node that is appended, for nodes inserted later.
constexpr uint64_t kOrderGap = uint64_t{1} << 32;

}  // namespace

Graph::Graph(Model& model) : model_(&model), sink_(&model.NewNode(*this, model.FindOp("ortopt", "Sink"))) {
  sink_->order_ = std::numeric_limits<uint64_t>::max();
}

bool Graph::Encloses(const Graph& other) const { return other.sink().AncestorIn(*this) != nullptr; }

Value& Graph::AddInput(std::string input_name, Declaration declared) {
  Value& value = model_->NewValue(*this);
  value.name = std::move(input_name);
  value.declared = std::make_shared<Declaration>(std::move(declared));
  value.is_input_ = true;
  inputs_.push_back(&value);
  sink_->Edited();
  return value;
}

Value& Graph::AddInitializer(std::string initializer_name, TensorPtr tensor) {
  Value& value = model_->NewValue(*this);
  value.name = std::move(initializer_name);
  if (tensor) value.facts_ = ConstantFacts(tensor);
  value.initializer_ = std::move(tensor);
  initializers_.push_back(&value);
  model_->pruned_revision = -1;
  return value;
}

void Graph::SetInitializer(Value& value, TensorPtr tensor) {
  if (!value.initializer_ && !value.sparse_initializer) initializers_.push_back(&value);
  // Up to IR 3 every initializer had to be listed as an input, and none can be overridden.
  const bool overridable = value.is_input_ && (model_->ir_version > 3 || owner_);
  if (tensor && !overridable) value.SetFacts(ConstantFacts(tensor));
  value.initializer_ = std::move(tensor);
  sink_->Edited();
}

void Graph::AddOutput(Value& value, OutputPort port) {
  sink_->SetInput(output_ports.size(), &value);
  output_ports.push_back(std::move(port));
}

void Graph::EraseInputs(absl::FunctionRef<bool(const Value&)> erase) {
  std::erase_if(inputs_, [&](Value* value) {
    if (!erase(*value)) return false;
    value->is_input_ = false;
    value->declared = nullptr;
    value->removed_ = !value->initializer_ && !value->sparse_initializer;
    if (value->initializer_) value->SetFacts(ConstantFacts(value->initializer_));
    sink_->Edited();
    return true;
  });
}

void Graph::EraseInitializers(absl::FunctionRef<bool(const Value&)> erase) {
  std::erase_if(initializers_, [&](Value* value) {
    if (!erase(*value)) return false;
    value->initializer_ = value->facts_.constant = nullptr;
    value->sparse_initializer = nullptr;
    value->removed_ = !value->is_input_;
    sink_->Edited();
    return true;
  });
}

void Graph::EraseOutputs(absl::FunctionRef<bool(int)> erase) {
  std::vector<Value*> values;
  std::vector<OutputPort> ports;
  for (int slot = 0; slot < std::ssize(output_ports); ++slot) {
    if (erase(slot)) continue;
    values.push_back(sink_->input(slot));
    ports.push_back(output_ports[slot]);
  }
  if (ports.size() != output_ports.size()) sink_->SetInputs(values);
  output_ports = std::move(ports);
}

void Graph::AdoptInitializers(Graph& other) {
  std::erase_if(other.initializers_, [&](Value* value) {
    if (value->is_input_) return false;
    value->graph_ = this;
    initializers_.push_back(value);
    sink_->Edited();
    return true;
  });
}

void Graph::AdoptConstant(Node& constant) {
  Value& value = *std::exchange(constant.outputs_[0], nullptr);
  constant.graph_->RemoveNode(constant);
  value.graph_ = this;
  value.producer_ = nullptr;
  value.declared = nullptr;
  value.initializer_ = value.constant();
  initializers_.push_back(&value);
  sink_->Edited();
}

Node& Graph::AddNode(Node& before, const Op& op, std::span<Value* const> inputs, Attributes attributes,
                     int num_outputs) {
  Node& node = model_->NewNode(*this, op);
  Link(node, before);
  node.attributes_ = std::move(attributes);
  node.AttributesChanged();
  node.SetInputs(inputs);
  for (int slot = 0; slot < num_outputs; ++slot) node.AddOutput(slot);
  node.Edited();
  return node;
}

void Graph::MoveNode(Node& node, Node& before) {
  if (&node == &before) return;
  Unlink(node);
  node.graph_ = this;
  for (Value* output : node.outputs_) {
    if (output) output->graph_ = this;
  }
  Link(node, before);
  node.Edited();
}

void Graph::RemoveNode(Node& node) {
  Unlink(node);
  Release(node);
}

// Drops all that the node holds, the captures of its subgraphs included.
void Graph::Release(Node& node) {
  for (const Graph* subgraph : node.Subgraphs()) {
    for (Node& inner : subgraph->nodes()) Release(inner);
    Release(subgraph->sink());
  }
  node.SetInputs({});
  node.Edited();
  node.attributes_.clear();
  node.removed_ = true;
  for (Value* output : node.outputs_) {
    if (output) output->removed_ = true;
  }
}

void Graph::Unlink(Node& node) {
  node.previous_->next_ = node.next_;
  node.next_->previous_ = node.previous_;
  --node.graph_->num_nodes_;
}

// Order numbers rise along the list. Where there is no room for another, the following nodes are spread out over the
// shortest stretch that is sparse enough, which takes amortized logarithmic time (Dietz and Sleator).
void Graph::Link(Node& node, Node& before) {
  const uint64_t low = before.previous_ == sink_ ? 0 : before.previous_->order_;
  node.previous_ = before.previous_;
  node.next_ = &before;
  before.previous_ = before.previous_->next_ = &node;
  ++num_nodes_;

  uint64_t count = 2;
  const Node* end = &before;
  for (; end != sink_ && end->order_ - low <= count * count; end = end->next_) ++count;
  const uint64_t step = std::min((end->order_ - low) / count, kOrderGap);
  uint64_t order = low;
  for (Node* spread = &node; spread != end; spread = spread->next_) spread->order_ = order += step;
}

void ForEachGraph(Graph& graph, absl::FunctionRef<void(Graph&)> visit) {
  visit(graph);
  if (graph.model().num_graphs() == 1) return;
  for (const Node& node : graph.nodes()) {
    for (Graph* subgraph : node.Subgraphs()) ForEachGraph(*subgraph, visit);
  }
}

void ForEachNode(const Graph& graph, absl::FunctionRef<void(Node&)> visit) {
  for (Node& node : graph.nodes()) {
    visit(node);
    for (const Graph* subgraph : node.Subgraphs()) ForEachNode(*subgraph, visit);
  }
}

}  // namespace ortopt
