// Operators with subgraphs, and calls of local functions.
#include <algorithm>

#include "graph/infer/onnx_bridge.h"
#include "graph/infer/rules.h"

namespace ortopt {
namespace {

using Defect = Inference::Defect;

// Each loop may infer its body several times, so deeper ones start from unknown shapes, which takes once.
constexpr int kMaxWideningDepth = 3;
constexpr int kMaxWideningRounds = 4;
// A call infers the function's body anew, and calls can nest exponentially.
constexpr size_t kMaxCallDepth = 16;
constexpr int64_t kMaxNodesPerCall = 20'000;

bool HasMeaningOutside(Dim dim, const Graph& graph) {
  return dim.is_constant() || std::ranges::none_of(SymbolsOf(dim), [&](Dim symbol) {
           return symbol.atom()->scope && graph.Encloses(*symbol.atom()->scope);
         });
}

// An output of `graph`, as the node's output `slot`. Its axis 0 becomes axis `first_axis` there.
Facts Export(const Inference& ctx, const Graph& graph, int inner_slot, int slot, int first_axis = 0) {
  const Value* value = graph.sink().input(inner_slot);
  if (!value) return {};
  Facts facts = value->facts();
  facts.constant = nullptr;
  for (int axis = 0; facts.shape && axis < std::ssize(*facts.shape); ++axis) {
    Dim& size = (*facts.shape)[axis];
    if (!HasMeaningOutside(size, graph)) size = ctx.Fresh(first_axis + axis, slot);
  }
  if (facts.contents && !std::ranges::all_of(*facts.contents, [&](Dim dim) { return HasMeaningOutside(dim, graph); })) {
    facts.contents.reset();
  }
  return facts;
}

// What holds for a value that is either `a` or `b`. `unknown` names a size in which they differ.
Facts Join(Facts a, const Facts& b, absl::FunctionRef<Dim(int axis)> unknown) {
  if (a.dtype == DType::kUnknown) a.dtype = b.dtype;
  if (a.container != b.container) a.container = WithoutShapes(a.container.empty() ? b.container : a.container);
  if (a.shape != b.shape || a.contents != b.contents) a.contents.reset();
  if (!a.shape || !b.shape || a.shape->size() != b.shape->size()) a.shape.reset();
  for (int axis = 0; a.shape && axis < std::ssize(*a.shape); ++axis) {
    if ((*a.shape)[axis] != (*b.shape)[axis]) (*a.shape)[axis] = unknown(axis);
  }
  return a;
}

bool TypesClash(const Facts& a, const Facts& b) {
  return a.dtype != b.dtype && a.dtype != DType::kUnknown && b.dtype != DType::kUnknown;
}

Facts TypeOnly(const Facts& facts) { return {.dtype = facts.dtype, .container = WithoutShapes(facts.container)}; }

Facts WithDeclaredType(Facts facts, const Value& input) {
  if (facts.dtype != DType::kUnknown || !facts.container.empty() || !input.declared) return facts;
  Facts declared = DeclaredType(*input.declared);
  declared.shape = std::move(facts.shape);
  return declared;
}

// Infers subgraphs that are run in a way that we do not know.
void InferOpaqueSubgraphs(Inference& ctx) {
  ++ctx.state.loop_depth;
  for (const Graph* graph : ctx.node.Subgraphs()) {
    for (Value* input : graph->inputs()) input->SetFacts(WithDeclaredType({}, *input));
    UpdateStaleFacts(*graph);
  }
  --ctx.state.loop_depth;
}

// Null, with a defect, unless the subgraph has these numbers of inputs and outputs.
const Graph* Subgraph(Inference& ctx, std::string_view attribute, int num_inputs, int num_outputs) {
  Graph* const* graph = ctx.node.Get<Graph*>(attribute);
  if (graph && std::ssize((*graph)->inputs()) == num_inputs && std::ssize((*graph)->outputs()) == num_outputs) {
    return *graph;
  }
  ctx.Fail(Defect::kOther, "%s must be a graph with %d inputs and %d outputs", attribute, num_inputs, num_outputs);
  return nullptr;
}

void InferIf(Inference& ctx) {
  const Graph* then_branch = Subgraph(ctx, "then_branch", 0, ctx.num_outputs());
  const Graph* else_branch = Subgraph(ctx, "else_branch", 0, ctx.num_outputs());
  if (!then_branch || !else_branch) return InferOpaqueSubgraphs(ctx);
  UpdateStaleFacts(*then_branch);
  UpdateStaleFacts(*else_branch);
  const Graph* taken = TakenBranch(ctx.node);
  for (int slot = 0; slot < ctx.num_outputs(); ++slot) {
    const Facts a = Export(ctx, *then_branch, slot, slot), b = Export(ctx, *else_branch, slot, slot);
    if (TypesClash(a, b)) {
      ctx.Fail(Defect::kOther, "output %d is %s in then_branch and %s in else_branch", slot, Name(a.dtype),
               Name(b.dtype));
    }
    if (taken) {
      ctx.out(slot) = taken == then_branch ? a : b;
    } else {
      ctx.out(slot) = Join(a, b, [&](int axis) { return ctx.Fresh(axis, slot); });
    }
  }
}

// The values that one iteration hands to the next. They are the node's first outputs.
struct Carried {
  int count;
  int first_input;  // Both of the node and of the body.
  int first_body_output;
};

// Starts from the initial values' shapes, and widens them until an iteration keeps them.
void InferBody(Inference& ctx, const Graph& body, Carried carried) {
  const bool widen = ++ctx.state.loop_depth <= kMaxWideningDepth;
  for (int index = 0; index < carried.count; ++index) {
    const Facts& initial = ctx.in(carried.first_input + index);
    Value& input = *body.inputs()[carried.first_input + index];
    const Facts guess{.dtype = initial.dtype, .shape = initial.shape, .container = initial.container};
    input.SetFacts(WithDeclaredType(widen ? guess : TypeOnly(initial), input));
  }
  for (int round = 1, changed = 1; changed > 0; ++round) {
    UpdateStaleFacts(body);
    if (!widen) break;
    std::vector<Facts> widened;
    for (int index = 0; index < carried.count; ++index) {
      const Value& input = *body.inputs()[carried.first_input + index];
      const Value* next = body.sink().input(carried.first_body_output + index);
      const auto unknown = [&](int axis) { return body.model().dims.UnknownSize(input.id(), axis, &body); };
      const bool give_up = !next || round >= kMaxWideningRounds;
      widened.push_back(give_up ? TypeOnly(input.facts()) : Join(input.facts(), next->facts(), unknown));
    }
    changed = 0;
    for (int index = 0; index < carried.count; ++index) {
      Value& input = *body.inputs()[carried.first_input + index];
      changed += input.facts() != widened[index];
      input.SetFacts(std::move(widened[index]));
    }
  }
  --ctx.state.loop_depth;

  for (int index = 0; index < carried.count; ++index) {
    const Facts& initial = ctx.in(carried.first_input + index);
    const Facts last = Export(ctx, body, carried.first_body_output + index, index);
    if (TypesClash(initial, last)) {
      ctx.Fail(Defect::kOther, "carried value %d starts as %s and becomes %s", index, Name(initial.dtype),
               Name(last.dtype));
    }
    ctx.out(index) = Join(last, initial, [&](int axis) { return ctx.Fresh(axis, index); });
  }
}

// Stacks a body output along a new axis. After no iteration at all, a runtime can only make the other sizes up.
void Stack(Inference& ctx, const Graph& body, int body_slot, int slot, Dim count, int64_t new_axis) {
  Facts facts = Export(ctx, body, body_slot, slot, 1);
  ctx.out(slot).dtype = facts.dtype;
  const std::optional<int> axis = facts.shape ? ctx.Axis(new_axis, facts.shape->size() + 1) : std::nullopt;
  if (!axis) return;
  const std::optional<std::vector<DeclaredDim>>& declared = body.output_ports[body_slot].declared.shape;
  for (int inner = 0; !ctx.LessOrEqual(1, count) && inner < std::ssize(*facts.shape); ++inner) {
    Dim& size = (*facts.shape)[inner];
    const bool runtime_knows = size.is_constant() && declared && declared->size() == facts.shape->size() &&
                               (*declared)[inner].size == size.offset();
    if (!runtime_knows) size = ctx.Fresh(inner + 1, slot);
  }
  facts.shape->insert(facts.shape->begin() + *axis, count);
  ctx.out(slot).shape = std::move(facts.shape);
}

// ONNX Runtime gives the iteration number and the condition the rank that the body declares.
Facts LoopScalar(const Value& input, DType dtype, Dim value) {
  const bool is_list = input.declared && input.declared->shape && !input.declared->shape->empty();
  return {.dtype = dtype, .shape = is_list ? Shape{1} : Shape{}, .contents = Contents{value}};
}

// A condition that is declared without a shape starts with that of the node's. Later ones are the body's own output.
bool ConditionKeepsRank(const Inference& ctx, const Graph& body) {
  const Value& condition = *body.inputs()[1];
  const auto agrees = [&](const Value* source) { return !source || source->rank() == condition.rank(); };
  const bool declared = condition.declared && condition.declared->shape;
  return (declared || agrees(ctx.node.input(1))) && agrees(body.sink().input(0));
}

void InferLoopBody(Inference& ctx, const Graph& body, int num_carried) {
  const Carried carried{.count = num_carried, .first_input = 2, .first_body_output = 1};
  Value& condition = *body.inputs()[1];
  if (ctx.state.loop_depth < kMaxWideningDepth) {
    condition.SetFacts(LoopScalar(condition, DType::kBool, 1));
    InferBody(ctx, body, carried);
    if (ConditionKeepsRank(ctx, body)) return;
  }
  condition.SetFacts(Facts{.dtype = DType::kBool});
  InferBody(ctx, body, carried);
}

void InferLoop(Inference& ctx) {
  const int num_carried = std::max(ctx.num_inputs() - 2, 0);
  const Graph* body = Subgraph(ctx, "body", 2 + num_carried, 1 + std::max(ctx.num_outputs(), num_carried));
  if (!body) return InferOpaqueSubgraphs(ctx);
  Value& iteration = *body->inputs()[0];
  iteration.SetFacts(LoopScalar(iteration, DType::kInt64, body->model().dims.UnknownSize(iteration.id(), 0, body)));
  InferLoopBody(ctx, *body, num_carried);

  const Value* goes_on = body->sink().input(0);
  const bool never_breaks =
      (!ctx.has(1) || ctx.in(1).contents == Contents{1}) && goes_on && goes_on->facts().contents == Contents{1};
  const std::optional<Dim> limit = never_breaks ? ctx.Scalar(0) : std::nullopt;
  const Dim count = limit ? ctx.Larger(*limit, 0) : ctx.Fresh(0, num_carried);
  for (int slot = num_carried; slot < ctx.num_outputs(); ++slot) {
    Stack(ctx, *body, 1 + slot, slot, limit || ctx.node.output(num_carried) ? count : ctx.Fresh(0, slot), 0);
  }
}

int64_t ScanAxis(const Node& node, std::string_view attribute, int index) {
  const Ints* axes = node.Get<Ints>(attribute);
  return axes && index < std::ssize(*axes) ? (*axes)[index] : 0;
}

void InferScan(Inference& ctx) {
  const int64_t num_scanned = ctx.Int("num_scan_inputs");
  const bool batched = ctx.node.op().signature->since_version < 9;
  if (batched || num_scanned < 1 || num_scanned > ctx.num_inputs()) return InferOpaqueSubgraphs(ctx);
  const int num_carried = ctx.num_inputs() - static_cast<int>(num_scanned);
  const Graph* body = Subgraph(ctx, "body", ctx.num_inputs(), std::max(ctx.num_outputs(), num_carried));
  if (!body) return InferOpaqueSubgraphs(ctx);
  std::optional<Dim> length;
  for (int slot = num_carried; slot < ctx.num_inputs(); ++slot) {
    Facts slice{.dtype = ctx.in(slot).dtype};
    const Shape* shape = ctx.shape(slot);
    const int64_t written = ScanAxis(ctx.node, "scan_input_axes", slot - num_carried);
    if (const std::optional<int> axis = shape ? ctx.Axis(written, shape->size()) : std::nullopt) {
      length = ctx.RequireEqual(length.value_or((*shape)[*axis]), (*shape)[*axis], "the scanned lengths");
      slice.shape = *shape;
      slice.shape->erase(slice.shape->begin() + *axis);
    }
    body->inputs()[slot]->SetFacts(WithDeclaredType(std::move(slice), *body->inputs()[slot]));
  }
  InferBody(ctx, *body, {.count = num_carried, .first_input = 0, .first_body_output = 0});
  for (int slot = num_carried; slot < ctx.num_outputs(); ++slot) {
    Stack(ctx, *body, slot, slot, length ? *length : ctx.Fresh(0, slot),
          ScanAxis(ctx.node, "scan_output_axes", slot - num_carried));
  }
}

// The body's operators are read at the model's opsets, so it must not import others.
bool SharesOpsets(const Function& function) {
  return std::ranges::all_of(function.opsets, [&](const OpsetImport& import) {
    return function.body->model().opset(import.domain) == import.version;
  });
}

void InferCall(Inference& ctx, Graph& body) {
  InferenceState& state = ctx.state;
  if (state.call_stack.empty()) state.call_budget = kMaxNodesPerCall;
  if (state.call_stack.size() == kMaxCallDepth || std::ranges::count(state.call_stack, &body) > 0) return;
  ForEachGraph(body, [&](const Graph& graph) { state.call_budget -= graph.num_nodes() + 1; });
  if (state.call_budget < 0) return;
  // An omitted argument makes inputs in the body omitted ones, which the rules would not see.
  for (int slot = 0; slot < std::ssize(body.inputs()); ++slot) {
    if (!ctx.has(slot) && !body.inputs()[slot]->uses().empty()) return;
  }
  for (int slot = 0; slot < std::ssize(body.inputs()); ++slot) body.inputs()[slot]->SetFacts(ctx.in(slot));
  state.call_stack.push_back(&body);
  MarkAllStale(body);
  UpdateStaleFacts(body);
  state.call_stack.pop_back();
  for (int slot = 0; slot < ctx.num_outputs(); ++slot) ctx.out(slot) = Export(ctx, body, slot, slot);
}

}  // namespace

void InferUnknownOperator(Inference& ctx) {
  if (!ctx.node.Subgraphs().empty()) InferOpaqueSubgraphs(ctx);
  const Op& op = ctx.node.op();
  const Function* function = op.signature ? nullptr : ctx.node.graph().model().FindFunction(op);
  if (function && function->body && SharesOpsets(*function)) InferCall(ctx, *function->body);
}

void AddControlFlowRules(ShapeRules& rules) {
  rules.Add({"If"}, InferIf);
  rules.Add({"Loop"}, InferLoop);
  rules.Add({"Scan"}, InferScan);
  rules.Add({"SequenceMap"}, InferOpaqueSubgraphs);
}

}  // namespace ortopt
