#include "passes/extract.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "passes/dead_code.h"
#include "passes/inline.h"

namespace ortopt {
namespace {

using ValuesByName = std::map<std::string, Value*>;

ValuesByName NameValues(const Graph& graph) {
  ValuesByName values;
  for (Value* value : graph.inputs()) values[value->name] = value;
  for (Value* value : graph.initializers()) values[value->name] = value;
  for (const Node& node : graph.nodes()) {
    for (Value* value : node.outputs()) {
      if (value) values[value->name] = value;
    }
  }
  for (size_t i = 0; i < graph.output_ports.size(); ++i) values[graph.output_ports[i].name] = graph.outputs()[i];
  return values;
}

absl::Status CheckNames(const ValuesByName& values, const std::vector<std::string>& names) {
  absl::flat_hash_set<std::string_view> seen;
  for (const std::string& name : names) {
    if (!seen.insert(name).second) return absl::InvalidArgumentError(absl::StrCat("'", name, "' is named twice"));
    if (values.contains(name)) continue;
    std::vector<std::string> known;
    for (const auto& [other, value] : values) known.push_back(other);
    return absl::InvalidArgumentError(absl::StrCat("the main graph has no value '", name, "'; ", Suggest(name, known)));
  }
  return absl::OkStatus();
}

// Equal sizes get one name, since DeclareInferredTypes has named them.
absl::StatusOr<Declaration> DeclarationOf(const Value& value) {
  if (value.initializer() && !value.is_input()) {
    Declaration declared{value.dtype(), std::vector<DeclaredDim>()};
    for (const int64_t size : value.initializer()->dims()) declared.shape->push_back({size});
    return declared;
  }
  if (value.declared && (value.declared->dtype != DType::kUnknown || !value.declared->container.empty())) {
    return *value.declared;
  }
  if (!value.facts().container.empty()) return Declaration{.container = value.facts().container};
  return absl::FailedPreconditionError(
      absl::StrCat("the type of '", value.name, "' is not known, so the graph cannot be cut there"));
}

}  // namespace

absl::Status Extract(Model& model, const std::vector<std::string>& inputs, const std::vector<std::string>& outputs) {
  Graph& graph = model.graph();
  const ValuesByName values = NameValues(graph);
  ABSL_RETURN_IF_ERROR(CheckNames(values, inputs));
  ABSL_RETURN_IF_ERROR(CheckNames(values, outputs));
  DeclareInferredTypes(model);
  std::map<std::string, Declaration> declarations;
  for (const std::vector<std::string>* names : {&inputs, &outputs}) {
    for (const std::string& name : *names) {
      ABSL_ASSIGN_OR_RETURN(declarations[name], DeclarationOf(*values.at(name)));
    }
  }

  if (!outputs.empty()) graph.EraseOutputs([](int) { return true; });
  for (const std::string& name : outputs) graph.AddOutput(*values.at(name), {name, declarations[name]});
  std::vector<Value*> new_inputs;
  for (const std::string& name : inputs) {
    Value& value = *values.at(name);
    new_inputs.push_back(&value);
    if (value.is_input() && !value.constant()) continue;
    value.name.clear();  // Its node may stay, for another of its outputs.
    new_inputs.back() = &graph.AddInput(name, declarations[name]);
    value.ReplaceUsesWith(*new_inputs.back());
  }
  RemoveDeadCode(model);
  for (const Value* input : new_inputs) {
    if (!input->uses().empty()) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("no output depends on '", input->name, "'; leave it out of the inputs"));
  }
  graph.EraseInputs([](const Value& input) { return input.uses().empty(); });
  RemoveDeadCode(model);  // The defaults of those inputs.
  RemoveUnusedFunctions(model);
  InferModel(model);
  DeclareInferredTypes(model);
  return absl::OkStatus();
}

}  // namespace ortopt
