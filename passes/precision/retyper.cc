#include "passes/precision/retyper.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "graph/tensor_ops.h"
#include "passes/dead_code.h"
#include "passes/match.h"

namespace ortopt {

Retyper::Retyper(Model& model) : model_(model), original_(model.num_value_ids(), DType::kUnknown) {
  const auto record = [&](std::span<Value* const> values) {
    for (const Value* value : values) {
      if (value) original_[value->id()] = value->dtype();
    }
  };
  ForEachGraph(model.graph(), [&](Graph& graph) {
    record(graph.inputs());
    record(graph.initializers());
    for (const Node& node : graph.nodes()) record(node.outputs());
  });
}

DType Retyper::Original(const Value& value) const {
  return value.id() < std::ssize(original_) ? original_[value.id()] : value.dtype();
}

Value* Retyper::Derive(Value* source, std::string_view op, std::vector<Value*> inputs, Attributes attributes) {
  Graph& graph = source->graph();
  Node& before = *(source->producer() ? *source->producer() : graph.sink()).next();
  Node& node = graph.AddNode(before, model_.FindOp(op), inputs, std::move(attributes));
  InferNode(node).IgnoreError();  // Validation reports a defect after the pass.
  node.output()->name = absl::StrCat(source->name, "_", Name(node.output()->dtype()));
  return node.output();
}

Value* Retyper::Constant(const TensorPtr& tensor, const Value& source) {
  return &model_.graph().AddInitializer(source.name, tensor);
}

Value* Retyper::As(Value* value, DType dtype) {
  if (value->dtype() == dtype) return value;
  if (const Node* cast = ProducedBy(value, "Cast"); cast && IsLosslessCast(cast->input(0)->dtype(), value->dtype()) &&
                                                    !ProducedBy(cast->input(0), "Cast") &&
                                                    !cast->input(0)->constant()) {
    return As(cast->input(0), dtype);
  }
  Value*& version = versions_[{value, dtype}];
  if (version) return version;
  const TensorPtr tensor = Converted(value->constant(), dtype);
  return version =
             tensor ? Constant(tensor, *value) : Derive(value, "Cast", {value}, {{"to", static_cast<int64_t>(dtype)}});
}

void Retyper::Restore(Node& node, std::span<Value* const> inputs) {
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    Value* input = inputs[slot];
    if (input && IsFloat(Original(*input))) input = As(input, Original(*input));
    if (input != node.input(slot)) node.SetInput(slot, input);
  }
}

void Retyper::RetypeInput(Value& input, DType dtype) {
  if (input.declared) {
    Declaration declared = *input.declared;
    declared.dtype = dtype;
    input.declared = std::make_shared<Declaration>(std::move(declared));
  }
  Facts facts = input.facts();
  facts.dtype = dtype;
  input.SetFacts(std::move(facts));
}

void Retyper::RetypeOutput(Graph& graph, int slot, DType dtype) {
  graph.sink().SetInput(slot, As(graph.outputs()[slot], dtype));
  graph.output_ports[slot].declared.dtype = dtype;
}

bool CanRetype(const Node& node) {
  const auto is_typed = [](const Value* value) { return !value || value->dtype() != DType::kUnknown; };
  return node.understood() && !node.Is("BitCast") && std::ranges::all_of(node.inputs(), is_typed) &&
         std::ranges::all_of(node.outputs(), is_typed);
}

bool Admits(const Node& node, int slot, DType dtype) {
  const Signature& signature = *node.op().signature;
  const Signature::Parameter* parameter = signature.input(slot);
  return parameter && signature.type_variables[parameter->type_variable].dtypes.Contains(dtype);
}

void Retyper::RemoveIdleNodes() {
  ForEachNode(model_.graph(), [](Node& node) {
    if (node.Is("Cast") && IsFloat(node.output()->dtype()) && node.input(0)->dtype() == node.output()->dtype()) {
      node.output()->ReplaceUsesWith(*node.input(0));
    }
  });
  RemoveDeadCode(model_);
}

}  // namespace ortopt
