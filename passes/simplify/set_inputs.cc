#include "passes/simplify/set_inputs.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "graph/elements.h"
#include "graph/errors.h"
#include "graph/infer.h"
#include "graph/tensor_ops.h"
#include "passes/match.h"

namespace ortopt {
namespace {

using DeclaredShape = std::vector<DeclaredDim>;
using DimChanges = std::map<std::string, SizeOrName>;  // By the name of a dimension, what it becomes.

absl::StatusOr<Value*> FindTensorInput(const Model& model, const std::string& name) {
  std::vector<std::string> names;
  for (Value* input : model.graph().inputs()) {
    if (input->constant()) continue;
    if (input->name == name && input->declared->container.empty()) return input;
    if (input->name == name) return Refusal("input '%s' is not a tensor", name);
    names.push_back(input->name);
  }
  return Refusal("the model has no input '%s'; %s", name, Suggest(name, names));
}

bool IsFixed(const DeclaredDim& dim) { return dim.size >= 0; }

void Assign(const SizeOrName& wanted, DeclaredDim& dim) {
  const auto* size = std::get_if<int64_t>(&wanted);
  dim.size = size ? std::optional(*size) : std::nullopt;
  dim.name = size ? "" : std::get<std::string>(wanted);
}

void EditDims(Declaration& declared, absl::FunctionRef<void(DeclaredDim&)> edit) {
  if (declared.shape) std::ranges::for_each(*declared.shape, edit);
}

void EditDims(Value& input, absl::FunctionRef<void(DeclaredDim&)> edit) {
  auto declared = std::make_shared<Declaration>(*input.declared);
  EditDims(*declared, edit);
  input.declared = declared;
}

// Infers the model for its new inputs, and fails if a node that always runs cannot take them.
absl::Status InferAgain(Model& model) {
  const auto earlier = model.defects;
  InferModel(model);
  for (const Node& node : model.graph().nodes()) {
    if (!node.defective || earlier.contains(node.id()) || !node.Subgraphs().empty()) continue;
    return Refusal("the model cannot run on these inputs: %s: %s", node.Describe(), model.defects[node.id()]);
  }
  return absl::OkStatus();
}

absl::Status CheckDimNames(const Model& model, const DimChanges& changes) {
  std::set<std::string> names;
  for (const Value* input : model.graph().inputs()) {
    for (const DeclaredDim& dim : input->declared->shape.value_or(DeclaredShape())) names.insert(dim.name);
  }
  names.erase("");
  for (const auto& [name, change] : changes) {
    if (names.contains(name)) continue;
    return Refusal("no input has a dimension named '%s'; %s", name, Suggest(name, {names.begin(), names.end()}));
  }
  return absl::OkStatus();
}

absl::Status CheckShape(const Value& input, const std::vector<SizeOrName>& wanted) {
  const std::optional<DeclaredShape>& shape = input.declared->shape;
  if (shape && shape->size() != wanted.size()) {
    return Refusal("input '%s' has %d dimensions, and %d are given", input.name, shape->size(), wanted.size());
  }
  for (size_t axis = 0; axis < wanted.size(); ++axis) {
    const auto* size = std::get_if<int64_t>(&wanted[axis]);
    if (size && (*size < 0 || *size > DimPool::kMaxSize)) {
      return Refusal("%d is not a size for input '%s'; give a name to leave a dimension free", *size, input.name);
    }
  }
  return absl::OkStatus();
}

// Dimensions with one name are equal, so a size given to one goes to all. Not so if they are given different things.
DimChanges ImpliedSizes(const std::vector<std::pair<Value*, std::vector<SizeOrName>>>& shapes) {
  DimChanges implied;
  std::set<std::string> divided;
  for (const auto& [input, wanted] : shapes) {
    for (size_t axis = 0; input->declared->shape && axis < wanted.size(); ++axis) {
      const DeclaredDim& dim = (*input->declared->shape)[axis];
      const std::string& name = dim.name;
      const bool agrees = implied.try_emplace(name, wanted[axis]).first->second == wanted[axis];
      if (!dim.is_named() || !agrees || !std::holds_alternative<int64_t>(wanted[axis])) divided.insert(name);
    }
  }
  for (const std::string& name : divided) implied.erase(name);
  return implied;
}

// What outputs and subgraphs declare held for the old inputs. It may be wrong for any that these did not cover.
void ForgetDeclaredDims(Model& model) {
  const auto forget = [](DeclaredDim& dim) { dim = {.denotation = dim.denotation}; };
  ForEachGraph(model.graph(), [&](Graph& graph) {
    for (OutputPort& port : graph.output_ports) EditDims(port.declared, forget);
    if (!graph.owner()) return;
    // The runtime reads the shapes of a Loop's trip number and condition.
    const size_t first = graph.owner()->op().name == "Loop" ? 2 : 0;
    for (size_t slot = first; slot < graph.inputs().size(); ++slot) EditDims(*graph.inputs()[slot], forget);
  });
}

// Gives outputs the sizes and names that are now proved.
void DeclareOutputDims(Model& model) {
  Graph& graph = model.graph();
  for (size_t slot = 0; slot < graph.outputs().size(); ++slot) {
    std::optional<DeclaredShape>& declared = graph.output_ports[slot].declared.shape;
    const std::optional<Shape>& shape = graph.outputs()[slot]->shape();
    if (!declared || !shape || declared->size() != shape->size()) continue;
    for (size_t axis = 0; axis < shape->size(); ++axis) {
      const Dim dim = (*shape)[axis];
      if (dim.is_constant()) Assign(dim.offset(), (*declared)[axis]);
      if (dim.atom() && !dim.atom()->name.empty() && (*declared)[axis].name.empty()) {
        Assign(dim.atom()->name, (*declared)[axis]);
      }
    }
  }
  DeclareInferredTypes(model);
}

// An exporter that saw a fixed size may have written it into constants, which freeing the input does not change.
std::optional<std::string> WhatStaysFixed(const Model& model) {
  for (const Value* input : model.graph().inputs()) {
    for (size_t axis = 0; input->shape() && input->declared->shape && axis < input->shape()->size(); ++axis) {
      const Dim dim = (*input->shape())[axis];
      if (!dim.is_constant() || IsFixed((*input->declared->shape)[axis])) continue;
      return absl::StrFormat("the operators need axis %d of input '%s' to be %d", axis, input->name, dim.offset());
    }
  }
  const auto is_fixed = [](const Value* value) { return ElementCount(*value->shape()).is_constant(); };
  for (const Node& node : model.graph().nodes()) {
    if (!node.Is("Reshape") || !node.input(0)->shape() || !node.output()->shape()) continue;
    if (!is_fixed(node.output()) || is_fixed(node.input(0))) continue;
    return absl::StrCat(node.Describe(), " has the fixed shape ", ToString(*node.output()->shape()));
  }
  return std::nullopt;
}

absl::StatusOr<TensorPtr> UniformTensor(const Value& input, double number) {
  const DType dtype = input.declared->dtype;
  if (!IsNumeric(dtype)) {
    return Refusal("input '%s' is of type %s, which a number cannot set", input.name, Name(dtype));
  }
  const std::optional<DeclaredShape>& shape = input.declared->shape;
  Ints dims;
  for (const DeclaredDim& dim : shape.value_or(DeclaredShape())) dims.push_back(dim.size.value_or(-1));
  if (!shape || !CountElements(dims)) {
    return Refusal("input '%s' has no fixed shape; fix it with set-shapes first", input.name);
  }
  const bool in_range = IsFloat(dtype) || std::abs(number) < 0x1p53;
  const TensorPtr scalar = in_range ? TensorFromDoubles(dtype, {}, {&number, 1}) : nullptr;
  if (!scalar || !IsNear(*UniformValue(*scalar), number, dtype)) {
    return Refusal("input '%s' is of type %s, which cannot hold %g", input.name, Name(dtype), number);
  }
  return Expanded(scalar, dims);
}

}  // namespace

void SetShapes::Options::Describe(OptionTable<Options>& table) {
  table.Add("inputs", &Options::inputs,
            "The new shape of each input listed: a number fixes a dimension, and a name frees it. A size given to a "
            "named dimension goes to every dimension of that name.");
  table.Add("sizes", &Options::sizes, "A size for each named dimension listed.")
      .AtLeast(0)
      .AtMost(static_cast<double>(DimPool::kMaxSize));
  table.Add("rename", &Options::rename,
            "A new name for each named dimension listed. Dimensions with one name are equal.");
}

absl::Status SetShapes::Options::Check() const {
  if (inputs.empty() && sizes.empty() && rename.empty()) {
    return Refusal("give at least one of inputs, sizes and rename");
  }
  for (const auto& [name, size] : sizes) {
    if (rename.contains(name)) return Refusal("dimension '%s' is in both sizes and rename", name);
  }
  return absl::OkStatus();
}

absl::Status SetShapes::Run(Model& model, const Options& options, PassContext& context) {
  DimChanges changes(options.sizes.begin(), options.sizes.end());
  changes.insert(options.rename.begin(), options.rename.end());
  ABSL_RETURN_IF_ERROR(CheckDimNames(model, changes));
  std::vector<std::pair<Value*, std::vector<SizeOrName>>> shapes;
  for (const auto& [name, wanted] : options.inputs) {
    ABSL_ASSIGN_OR_RETURN(Value * input, FindTensorInput(model, name));
    ABSL_RETURN_IF_ERROR(CheckShape(*input, wanted));
    shapes.emplace_back(input, wanted);
  }
  changes.merge(ImpliedSizes(shapes));

  const auto change = [&](DeclaredDim& dim) {
    if (const auto found = changes.find(dim.name); found != changes.end()) Assign(found->second, dim);
  };
  ForEachGraph(model.graph(), [&](Graph& graph) {
    for (Value* input : graph.inputs()) EditDims(*input, change);
    for (OutputPort& port : graph.output_ports) EditDims(port.declared, change);
  });
  bool widened = false;  // Whether an input may now have a shape that it could not have before.
  for (const auto& [input, wanted] : shapes) {
    auto declared = std::make_shared<Declaration>(*input->declared);
    if (!declared->shape) declared->shape.emplace(wanted.size());
    for (size_t axis = 0; axis < wanted.size(); ++axis) {
      DeclaredDim& dim = (*declared->shape)[axis];
      const DeclaredDim old = dim;
      Assign(wanted[axis], dim);
      widened |= IsFixed(old) ? dim.size != old.size : !old.name.empty() && dim.name != old.name;
    }
    input->declared = declared;
  }
  if (widened) ForgetDeclaredDims(model);
  ABSL_RETURN_IF_ERROR(InferAgain(model));
  if (const std::optional<std::string> fixed = widened ? WhatStaysFixed(model) : std::nullopt) {
    context.report.notes.push_back(*fixed + ", so other sizes fail; export the model with dynamic axes");
  }
  DeclareOutputDims(model);
  return absl::OkStatus();
}

void SetInputs::Options::Describe(OptionTable<Options>& table) {
  table.Add("values", &Options::values, "For each input listed, the number or truth value that all its elements get.")
      .Required();
}

absl::Status SetInputs::Run(Model& model, const Options& options, PassContext&) {
  for (const auto& [name, number] : options.values) {
    ABSL_ASSIGN_OR_RETURN(Value * input, FindTensorInput(model, name));
    ABSL_ASSIGN_OR_RETURN(const TensorPtr tensor, UniformTensor(*input, number));
    model.graph().SetInitializer(*input, tensor);
    model.graph().EraseInputs([&](const Value& value) { return &value == input; });
  }
  return InferAgain(model);
}

}  // namespace ortopt
