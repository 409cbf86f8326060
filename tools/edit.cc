#include "tools/edit.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/infer.h"

namespace ortopt {
namespace {

constexpr int kMaxOutputs = 1 << 20;

template <typename... Parts>
absl::Status Refuse(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

std::string Describe(const Value& value) {
  if (!value.name.empty() || !value.producer()) return absl::StrCat("'", value.name, "'");
  return absl::StrCat("the output of ", value.producer()->Describe());
}

absl::Status CannotSee(std::string_view reader, const Value& value) {
  return Refuse(reader, " cannot read ", Describe(value), ", which is computed later or in another graph");
}

// Refuses a name that the operator lacks, and takes integers for floats where those are meant.
absl::Status FitAttribute(const Op& op, Attribute& attribute) {
  if (!op.signature) return absl::OkStatus();
  const Signature::AttributeSpec* spec = op.signature->FindAttribute(attribute.name);
  if (!spec) return Refuse(op.name, " has no attribute '", attribute.name, "' at this model's opset");
  if (const auto* one = std::get_if<int64_t>(&attribute.value); one && spec->type == AttributeValue(0.0F).index()) {
    attribute.value = static_cast<float>(*one);
  }
  const auto* many = std::get_if<Ints>(&attribute.value);
  if (many && spec->type == AttributeValue(std::vector<float>()).index()) {
    attribute.value = std::vector<float>(many->begin(), many->end());
  }
  if (spec->Accepts(attribute.value)) return absl::OkStatus();
  return Refuse("the attribute '", attribute.name, "' of ", op.name, " has another type");
}

// The node after the last producer of `inputs` in `graph`.
Node& EarliestPlace(const Graph& graph, std::span<Value* const> inputs) {
  const Node* last = nullptr;
  for (const Value* input : inputs) {
    const Node* producer = input && &input->graph() == &graph ? input->producer() : nullptr;
    if (producer && (!last || last->Precedes(*producer))) last = producer;
  }
  return *(last ? last : &graph.sink())->next();
}

// The nodes that `result` is computed from, back to `origin`.
absl::flat_hash_set<const Node*> NodesBetween(const Value& origin, const Value& result) {
  absl::flat_hash_set<const Node*> nodes;
  for (std::vector<const Value*> pending = {&result}; !pending.empty();) {
    const Value* value = pending.back();
    pending.pop_back();
    const Node* producer = value ? value->producer() : nullptr;
    if (!producer || value == &origin) continue;
    const bool is_earlier =
        origin.producer() && &value->graph() == &origin.graph() && producer->Precedes(*origin.producer());
    if (is_earlier || !nodes.insert(producer).second) continue;
    pending.insert(pending.end(), producer->inputs().begin(), producer->inputs().end());
  }
  return nodes;
}

}  // namespace

bool IsLive(const Graph& graph) {
  const Graph* outer = &graph;
  while (outer->owner() && !outer->owner()->removed()) outer = &outer->owner()->graph();
  return outer == &graph.model().graph();
}

bool IsLive(const Node& node) { return !node.removed() && IsLive(node.graph()); }

bool IsLive(const Value& value) { return !value.removed() && IsLive(value.graph()); }

Value* FindValue(const Graph& graph, std::string_view name) {
  const auto port = std::ranges::find(graph.output_ports, name, &OutputPort::name);
  if (port != graph.output_ports.end()) return graph.sink().input(port - graph.output_ports.begin());
  const auto among = [&](std::span<Value* const> values) {
    const auto found = std::ranges::find_if(values, [&](const Value* value) { return value && value->name == name; });
    return found == values.end() ? nullptr : *found;
  };
  if (Value* input = among(graph.inputs())) return input;
  if (Value* initializer = among(graph.initializers())) return initializer;
  for (const Node& node : graph.nodes()) {
    if (Value* output = among(node.outputs())) return output;
  }
  return nullptr;
}

absl::StatusOr<Node*> InsertNode(Graph& graph, NewNode spec) {
  Model& model = graph.model();
  const Op& op = model.FindOp(spec.op);
  if (op.domain.empty() && !op.signature) {
    return Refuse("opset ", model.opset(), " has no operator '", spec.op, "'. Write one of your own as domain.Name");
  }
  if (spec.num_outputs < 1 || spec.num_outputs > kMaxOutputs) {
    return Refuse("a node has from 1 to ", kMaxOutputs, " outputs, not ", spec.num_outputs);
  }
  for (Attribute& attribute : spec.attributes) ABSL_RETURN_IF_ERROR(FitAttribute(op, attribute));
  Node& place = EarliestPlace(graph, spec.inputs);
  for (const Value* input : spec.inputs) {
    if (input && !place.Sees(*input)) return CannotSee(absl::StrCat("a new ", spec.op, " node"), *input);
  }
  Node& node = graph.AddNode(place, op, spec.inputs, std::move(spec.attributes), spec.num_outputs);
  if (const absl::Status status = InferNode(node); !status.ok()) {
    graph.RemoveNode(node);
    return status;
  }
  if (model.opset(op.domain) == 0) model.SetOpset(op.domain, 1);
  return &node;
}

absl::Status EraseNode(Node& node) {
  for (const Value* output : node.outputs()) {
    if (!output || output->uses().empty()) continue;
    return Refuse("cannot remove ", node.Describe(), ", which is read by ", output->uses().front().node->Describe(),
                  ". Replace the uses of its outputs first");
  }
  node.graph().RemoveNode(node);
  return absl::OkStatus();
}

absl::Status ConnectInput(Node& node, int slot, Value* value) {
  if (slot < 0 || slot > std::ssize(node.inputs())) return Refuse(node.Describe(), " has no input ", slot);
  if (value && !node.Sees(*value)) return CannotSee(node.Describe(), *value);
  node.SetInput(slot, value);
  return absl::OkStatus();
}

absl::Status ChangeAttribute(Node& node, Attribute attribute) {
  if (node.Get<Graph*>(attribute.name) || node.Get<std::vector<Graph*>>(attribute.name)) {
    return Refuse("the attribute '", attribute.name, "' of ", node.Describe(), " is a graph. Edit it in place");
  }
  if (std::holds_alternative<std::monostate>(attribute.value)) {
    node.RemoveAttribute(attribute.name);
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(FitAttribute(node.op(), attribute));
  node.SetAttribute(std::move(attribute));
  return absl::OkStatus();
}

absl::Status ReplaceUses(Value& value, Value& replacement) {
  std::vector<Use> uses;
  absl::flat_hash_set<const Node*> feeders;
  for (const Use& use : value.uses()) {
    if (use.node->Sees(replacement)) {
      uses.push_back(use);
      continue;
    }
    if (use.node == replacement.producer()) continue;
    if (feeders.empty()) feeders = NodesBetween(value, replacement);
    if (!feeders.contains(use.node)) return CannotSee(use.node->Describe(), replacement);
  }
  for (const Use& use : uses) use.node->SetInput(use.slot, &replacement);
  return absl::OkStatus();
}

Value& InsertWeight(Graph& graph, std::string name, const TensorPtr& tensor) {
  Value& value = graph.AddInitializer(std::move(name), tensor);
  graph.SetInitializer(value, tensor);  // This counts as an edit, so the writer makes the name unique.
  return value;
}

absl::Status ChangeWeight(Value& value, TensorPtr tensor) {
  if (!value.initializer()) return Refuse(Describe(value), " is not an initializer. Add one, and replace the uses");
  const Tensor& old = *value.initializer();
  if (value.is_input() && (old.dtype() != tensor->dtype() || old.dims() != tensor->dims())) {
    return Refuse(Describe(value), " is also an input, so its type and shape must stay");
  }
  if (!value.is_input()) value.declared = nullptr;
  value.graph().SetInitializer(value, std::move(tensor));
  return absl::OkStatus();
}

absl::Status InsertOutput(Model& model, Value& value, const std::string& name) {
  Graph& graph = model.graph();
  if (!graph.sink().Sees(value)) return CannotSee("an output of the model", value);
  const auto is_other_input = [&](const Value* input) { return input->name == name && input != &value; };
  if (name.empty() || std::ranges::count(graph.output_ports, name, &OutputPort::name) > 0 ||
      std::ranges::any_of(graph.inputs(), is_other_input)) {
    return Refuse("an output needs a name that no input or output has, and '", name, "' is not one");
  }
  graph.AddOutput(value, {name, {.dtype = value.dtype(), .container = value.facts().container}});
  return absl::OkStatus();
}

absl::Status EraseOutput(Model& model, std::string_view name) {
  const std::vector<OutputPort>& ports = model.graph().output_ports;
  if (std::ranges::count(ports, name, &OutputPort::name) == 0) return Refuse("the model has no output '", name, "'");
  model.graph().EraseOutputs([&](int slot) { return ports[slot].name == name; });
  return absl::OkStatus();
}

absl::Status FinishEdits(Model& model) {
  if (model.graph().outputs().empty()) return Refuse("the edits left the model without outputs");
  if (const absl::Status status = Audit(model); !status.ok()) {
    return Refuse("the edits broke the graph: ", status.message());
  }
  DeclareInferredTypes(model);
  return absl::OkStatus();
}

}  // namespace ortopt
