// Infers one node: types from its signature, then shapes from its rule.
#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "graph/infer/onnx_bridge.h"
#include "graph/infer/rules.h"

namespace ortopt {
namespace {

using Arity = Signature::Parameter::Arity;
using Defect = Inference::Defect;

ShapeRule RuleNamed(std::string_view name) {
  static const ShapeRules kRules = [] {
    ShapeRules rules;
    for (const auto add : {AddElementwiseRules, AddReshapingRules, AddIndexingRules, AddSourceRules, AddNetworkRules,
                           AddTransformerRules, AddControlFlowRules}) {
      add(rules);
    }
    return rules;
  }();
  const auto found = kRules.by_name.find(name);
  return found == kRules.by_name.end() ? InferWithOnnx : found->second;
}

ShapeRule FindRule(const Op& op, InferenceState& state) {
  if (op.id >= std::ssize(state.rules_by_op)) state.rules_by_op.resize(op.id + 1);
  ShapeRule& rule = state.rules_by_op[op.id];
  return rule ? rule : rule = RuleNamed(op.name);
}

DType OnlyType(const Signature::TypeVariable& variable) {
  for (int code = 1; !variable.allows_containers && code <= static_cast<int>(DType::kInt2); ++code) {
    const auto dtype = static_cast<DType>(code);
    if (variable.dtypes.Contains(dtype)) return variable.dtypes == DTypeSet{dtype} ? dtype : DType::kUnknown;
  }
  return DType::kUnknown;
}

// A newer opset than ours, or a node with an attribute that we do not know, may allow more than the signature says.
bool SignatureIsComplete(const Node& node) {
  return node.known() && (!node.op().domain.empty() || node.graph().model().opset() <= NewestKnownOpset());
}

// The first parameter that needs a value and has none; null if there is none. A list of one type needs at least one.
const Signature::Parameter* FindMissing(const std::vector<Signature::Parameter>& parameters,
                                        std::span<Value* const> values, bool mixed_may_be_omitted) {
  for (size_t slot = 0; slot < parameters.size(); ++slot) {
    const Arity arity = parameters[slot].arity;
    const bool mixed = arity == Arity::kVariadicOfMixedTypes;
    if (arity == Arity::kOptional || (mixed && (mixed_may_be_omitted || slot >= values.size()))) continue;
    if (slot >= values.size() || !values[slot]) return &parameters[slot];
    if (arity != Arity::kSingle && std::ranges::count(values.subspan(slot), nullptr) > 0) return &parameters[slot];
  }
  return nullptr;
}

// Returns whether the node has what its rule needs.
bool CheckOperands(Inference& ctx, const Signature& signature) {
  if (const Signature::Parameter* input = FindMissing(signature.inputs, ctx.node.inputs(), signature.is_contrib)) {
    ctx.Fail(Defect::kOther, "input %s is missing", input->name);
  }
  if (const Signature::Parameter* output = FindMissing(signature.outputs, ctx.node.outputs(), true)) {
    if (!signature.is_contrib) ctx.Fail(Defect::kOther, "output %s is missing", output->name);
  }
  for (const Signature::AttributeSpec& spec : signature.attributes) {
    if (spec.required && !ctx.node.FindAttribute(spec.name)) {
      ctx.Fail(Defect::kOther, "attribute %s is missing", spec.name);
    }
  }
  int last_input = ctx.num_inputs() - 1, last_output = ctx.num_outputs() - 1;
  while (last_input >= 0 && !ctx.has(last_input)) --last_input;
  while (last_output >= 0 && !ctx.node.output(last_output)) --last_output;
  if ((last_input >= 0 && !signature.input(last_input)) || (last_output >= 0 && !signature.output(last_output))) {
    ctx.Fail(Defect::kOther, "it cannot have %d inputs and %d outputs", ctx.num_inputs(), ctx.num_outputs());
  }
  return ctx.defect() == Defect::kNone;
}

// The first input of a type variable binds it, so after a conflict the outputs follow that input.
void BindTypes(Inference& ctx, const Signature& signature) {
  absl::InlinedVector<int, 8> binding_slot(signature.type_variables.size(), -1);
  for (int slot = 0; slot < ctx.num_inputs(); ++slot) {
    const Signature::Parameter* parameter = signature.input(slot);
    const DType dtype = ctx.in(slot).dtype;
    if (!parameter || dtype == DType::kUnknown || parameter->arity == Arity::kVariadicOfMixedTypes) continue;
    const Signature::TypeVariable& variable = signature.type_variables[parameter->type_variable];
    int& first = binding_slot[parameter->type_variable];
    if (first < 0) first = slot;
    if (ctx.in(first).dtype != dtype && ctx.node.known()) {
      ctx.Fail(Defect::kOther, "%s is bound to %s by input %s and to %s by input %s", variable.name,
               Name(ctx.in(first).dtype), signature.input(first)->name, Name(dtype), parameter->name);
    } else if (!variable.dtypes.Contains(dtype) && SignatureIsComplete(ctx.node)) {
      ctx.Fail(Defect::kOther, "input %s cannot be %s", parameter->name, Name(dtype));
    }
  }
  for (int slot = 0; slot < ctx.num_outputs(); ++slot) {
    const Signature::Parameter* parameter = signature.output(slot);
    if (!parameter || parameter->arity == Arity::kVariadicOfMixedTypes) continue;
    const int first = binding_slot[parameter->type_variable];
    ctx.out(slot).dtype =
        first >= 0 ? ctx.in(first).dtype : OnlyType(signature.type_variables[parameter->type_variable]);
  }
}

void CheckOutputTypes(Inference& ctx) {
  const Graph& graph = ctx.node.graph();
  for (int slot = 0; slot < ctx.num_inputs() && slot < std::ssize(graph.output_ports); ++slot) {
    const OutputPort& port = graph.output_ports[slot];
    const DType dtype = ctx.in(slot).dtype;
    if (dtype != port.declared.dtype && dtype != DType::kUnknown && port.declared.dtype != DType::kUnknown) {
      ctx.Fail(Defect::kOther, "'%s' is declared as %s, but is %s", port.name, Name(port.declared.dtype), Name(dtype));
    }
  }
}

// Where nothing else tells an output's type, the model's word is taken for it.
void TrustDeclaredType(const Value& value, Facts& facts) {
  if (facts.dtype != DType::kUnknown || !facts.container.empty() || !value.producer()) return;
  Facts declared = value.declared ? DeclaredType(*value.declared) : Facts{};
  for (const Use& use : value.uses()) {
    if (declared.dtype != DType::kUnknown || !declared.container.empty()) break;
    const std::vector<OutputPort>& ports = use.node->graph().output_ports;
    if (use.node->is_sink() && use.slot < std::ssize(ports)) declared = DeclaredType(ports[use.slot].declared);
  }
  // An unknown operator's output keeps its type when a pass puts something between it and a graph output.
  facts.dtype = declared.dtype == DType::kUnknown && !value.producer()->op().signature ? value.dtype() : declared.dtype;
  facts.container = std::move(declared.container);
}

void Finish(Inference& ctx, int slot) {
  Facts& facts = ctx.out(slot);
  if (facts.shape && facts.shape->size() > kMaxRank) facts.shape.reset();
  if (!facts.shape) facts.contents.reset();
  for (int axis = 0; facts.shape && axis < std::ssize(*facts.shape); ++axis) {
    Dim& size = (*facts.shape)[axis];
    size = ctx.Normalize(size);
    if (!size.is_constant() || size.offset() >= 0) continue;
    ctx.FailShape("axis %d of the output would have size %d", axis, size.offset());
    size = ctx.Fresh(axis, slot);
  }
  if (facts.contents) {
    const int64_t count = std::ssize(*facts.contents);
    const bool integral = facts.dtype == DType::kBool || (IsInteger(facts.dtype) && facts.dtype != DType::kUint64);
    const bool fits = std::ranges::all_of(*facts.shape, &Dim::is_constant) && ElementCount(*facts.shape) == count;
    if (!integral || !fits || count > Facts::kMaxContents) facts.contents.reset();
  }
  if (facts.contents) {
    for (Dim& element : *facts.contents) element = ctx.Normalize(element);
  }
  TrustDeclaredType(*ctx.node.output(slot), facts);
  ctx.node.output(slot)->SetFacts(std::move(facts));
}

void RecordDefect(Inference& ctx) {
  Node& node = ctx.node;
  const bool defective = ctx.defect() != Defect::kNone && ctx.state.call_stack.empty();
  if (!defective && !node.defective) return;
  node.defective = defective;
  Model& model = node.graph().model();
  ctx.state.shape_defects.erase(node.id());
  if (!defective) {
    model.defects.erase(node.id());
    return;
  }
  model.defects[node.id()] = ctx.message();
  if (ctx.defect() != Defect::kShape) return;
  ctx.state.shape_defects.insert(node.id());
  // A branch or body may never run. Its shapes can clash from the start, and show it only once a pass sharpens them.
  if (node.graph().owner() && node.id() < ctx.state.num_validated_nodes) {
    ctx.state.excused_defects.insert(node.id());
  }
}

}  // namespace

InferenceState& StateOf(Model& model) {
  if (!model.inference) model.inference = std::make_shared<InferenceState>();
  return *model.inference;
}

Facts DeclaredType(const Declaration& declared) {
  return {.dtype = declared.dtype, .container = WithoutShapes(declared.container)};
}

bool UpdateFacts(Node& node) {
  Inference ctx(node);
  const Signature* signature = node.op().signature;
  if (node.is_sink()) {
    CheckOutputTypes(ctx);
  } else if (signature && node.known() && CheckOperands(ctx, *signature)) {
    BindTypes(ctx, *signature);
    FindRule(node.op(), ctx.state)(ctx);
  } else {
    if (signature) BindTypes(ctx, *signature);
    InferUnknownOperator(ctx);
  }
  for (int slot = 0; slot < ctx.num_outputs(); ++slot) {
    if (node.output(slot)) Finish(ctx, slot);
  }
  RecordDefect(ctx);
  node.MarkInferred();
  return !node.defective;
}

void UpdateStaleFacts(const Graph& graph) {
  for (Node& node : graph.nodes()) {
    if (node.stale()) UpdateFacts(node);
  }
  UpdateFacts(graph.sink());
}

void MarkAllStale(Graph& graph) {
  ForEachNode(graph, [](Node& node) { node.MarkStale(); });
}

absl::Status InferNode(Node& node) {
  if (UpdateFacts(node)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(node.Describe(), ": ", node.graph().model().defects[node.id()]));
}

}  // namespace ortopt
