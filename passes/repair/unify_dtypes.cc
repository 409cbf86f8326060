// A mismatch is mended by widening, which loses nothing. The node's result is then wider than the rest of the model
// may expect. Such a value is "provisional": it stays wide until a consumer or an output needs another type, and is
// cast there, so that one repair does not widen everything after it.
#include "passes/repair/unify_dtypes.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/infer.h"
#include "graph/tensor_ops.h"
#include "passes/dead_code.h"
#include "passes/match.h"
#include "passes/repair/downgrade_ir.h"

namespace ortopt {
namespace {

// Constants up to this size are read to see whether another type holds them, and are widened without a second thought.
constexpr int64_t kSmallBytes = 64 << 10;

// The inputs that must have one type.
struct Group {
  int variable;
  DTypeSet allowed;
  absl::InlinedVector<int, 4> slots;
};

// Two kernels tie a float input to the first input's type, though their schemas do not.
bool FollowsFirstInput(const Node& node, int slot) {
  const bool tied = (slot == 3 && node.op().name == "com.microsoft.MatMulNBits") ||
                    ((slot == 3 || slot == 4) && node.op().name == "com.microsoft.GroupQueryAttention");
  return tied && IsFloat(node.input(slot)->dtype());
}

absl::InlinedVector<Group, 2> FindBrokenGroups(const Node& node) {
  absl::InlinedVector<Group, 2> groups;
  if (!node.known()) return groups;
  const Signature& signature = *node.op().signature;
  for (int slot = 0; slot < std::ssize(node.inputs()); ++slot) {
    if (!node.input(slot) || BitWidth(node.input(slot)->dtype()) == 0) continue;
    const Signature::Parameter* parameter = signature.input(FollowsFirstInput(node, slot) ? 0 : slot);
    if (!parameter || parameter->arity == Signature::Parameter::Arity::kVariadicOfMixedTypes) continue;
    const int variable = parameter->type_variable;
    const auto found = std::ranges::find(groups, variable, &Group::variable);
    Group& group =
        found != groups.end() ? *found : groups.emplace_back(variable, signature.type_variables[variable].dtypes);
    group.slots.push_back(slot);
  }
  // A newer opset than we know may allow more types.
  const bool knows_allowed = signature.is_contrib || node.graph().model().opset() <= NewestKnownOpset();
  absl::erase_if(groups, [&](const Group& group) {
    const DType first = node.input(group.slots[0])->dtype();
    return (group.allowed.Contains(first) || !knows_allowed) &&
           std::ranges::all_of(group.slots, [&](int slot) { return node.input(slot)->dtype() == first; });
  });
  return groups;
}

// A float constant never becomes an integer, which would change what Div means.
bool HoldsExactly(const Value& value, DType dtype) {
  const DType from = value.dtype();
  if (from == dtype) return true;
  if (IsLosslessCast(from, dtype) && IsFloat(from) == IsFloat(dtype)) return true;
  const TensorPtr& tensor = value.constant();
  if (!tensor || !IsInteger(from) || tensor->num_bytes() > kSmallBytes) return false;
  if (!IsInteger(dtype) && !IsFloat(dtype)) return false;
  const TensorPtr converted = Converted(tensor, dtype);
  return converted && ReadDoubles(*converted) == ReadDoubles(*tensor);
}

bool IsNumber(DType dtype) { return IsFloat(dtype) || IsInteger(dtype); }

// A function's body has the types of the call that was inferred last.
bool HasMismatch(const Function& function) {
  return AnyNode(*function.body, [](const Node& node) { return !FindBrokenGroups(node).empty(); });
}

class Unifier {
 public:
  Unifier(Model& model, bool narrow, PassReport& report) : model_(model), narrow_(narrow), report_(report) {}

  void Sweep(Graph& graph) {
    for (Node& node : graph.nodes()) {
      if (node.stale()) InferNode(node).IgnoreError();
      if (!node.known()) {
        CheckCall(node);
        continue;
      }
      bool repaired = false;
      // Inference has checked the types, but for the ties that a contrib signature does not state.
      if (node.defective || node.op().signature->is_contrib) {
        for (const Group& group : FindBrokenGroups(node)) repaired |= Unify(node, group);
      }
      if (!node.Subgraphs().empty()) repaired |= SweepSubgraphs(node);
      if (node.stale()) InferNode(node).IgnoreError();
      if (repaired || !provisional_.empty()) MarkOutputs(node, repaired);
    }
    for (int slot = 0; slot < std::ssize(graph.outputs()); ++slot) FitOutput(graph, slot);
  }

  bool needs_inlining() const { return needs_inlining_ || std::ranges::any_of(model_.functions, HasMismatch); }

 private:
  // One body serves calls of any types, so a mismatch in it is mended only once it is inlined.
  void CheckCall(Node& call) {
    if (needs_inlining_) return;
    const Function* callee = model_.FindFunction(call.op());
    if (!callee) return;
    InferNode(call).IgnoreError();
    needs_inlining_ = HasMismatch(*callee) ||
                      std::ranges::any_of(call.inputs(), [&](const Value* input) { return IsProvisional(input); });
  }

  bool IsProvisional(const Value* value) const { return provisional_.contains(value); }

  void MarkOutputs(const Node& node, bool repaired) {
    const auto passes_on_to = [&](const Value& output) {
      const auto feeds = [&](const Value* from) { return IsProvisional(from) && from->dtype() == output.dtype(); };
      return std::ranges::any_of(node.inputs(), feeds) || std::ranges::any_of(node.Subgraphs(), [&](Graph* body) {
               return std::ranges::any_of(body->outputs(), feeds);
             });
    };
    for (const Value* output : node.outputs()) {
      if (!output || node.op().name == "Cast") continue;
      if ((repaired && IsNumber(output->dtype())) || passes_on_to(*output)) provisional_.insert(output);
    }
  }

  // The type that a node's other operands ask of its provisional ones. Constants ask only if widening them would add
  // much to the model, which the scales beside packed weights do not.
  std::optional<DType> TypeAskedFor(const Node& node, const Group& group) const {
    int64_t constant_bytes = 0;
    for (const Value* input : node.inputs()) {
      constant_bytes += input && input->constant() ? input->constant()->num_bytes() : 0;
    }
    std::optional<DType> asked;
    for (const int slot : group.slots) {
      const Value& value = *node.input(slot);
      if (IsProvisional(&value)) continue;
      if (value.constant() && value.constant()->num_bytes() <= std::max(kSmallBytes, constant_bytes / 2)) continue;
      if (asked && asked != value.dtype()) return std::nullopt;
      asked = value.dtype();
    }
    const auto obliges = [&](int slot) {
      const Value& value = *node.input(slot);
      return HoldsExactly(value, *asked) || (IsProvisional(&value) && IsFloat(value.dtype()) && IsFloat(*asked));
    };
    return asked && group.allowed.Contains(*asked) && std::ranges::all_of(group.slots, obliges) ? asked : std::nullopt;
  }

  // The operands' own types come first, those of activations before those of constants.
  static std::vector<DType> Candidates(const Node& node, const Group& group, bool constants_first) {
    std::vector<DType> candidates;
    for (const bool constant : {constants_first, !constants_first}) {
      for (const int slot : group.slots) {
        const DType dtype = node.input(slot)->dtype();
        const bool is_new = std::ranges::count(candidates, dtype) == 0;
        if (is_new && (node.input(slot)->constant() != nullptr) == constant) candidates.push_back(dtype);
      }
    }
    candidates.insert(candidates.end(), {DType::kInt32, DType::kInt64, DType::kFloat});
    std::erase_if(candidates, [&](DType dtype) { return !group.allowed.Contains(dtype); });
    return candidates;
  }

  std::optional<DType> ChooseType(const Node& node, const Group& group) const {
    const auto all = [&](const auto& holds) {
      return std::ranges::all_of(group.slots, [&](int slot) { return holds(*node.input(slot)); });
    };
    const bool any_float = !all([](const Value& value) { return !IsFloat(value.dtype()); });
    const bool has_constant = !all([](const Value& value) { return !value.constant(); });
    const auto lossy = [&]() -> std::optional<DType> {
      if (!narrow_ || !all([](const Value& value) { return IsNumber(value.dtype()); })) return std::nullopt;
      for (const DType dtype : Candidates(node, group, true)) {
        if (any_float ? IsFloat(dtype) : IsInteger(dtype)) return dtype;
      }
      return std::nullopt;
    };
    if (const std::optional<DType> dtype = has_constant ? lossy() : std::nullopt) return dtype;
    if (const std::optional<DType> dtype = TypeAskedFor(node, group)) return dtype;
    for (const DType dtype : Candidates(node, group, false)) {
      if (all([&](const Value& value) { return HoldsExactly(value, dtype); })) return dtype;
    }
    return lossy();
  }

  // Returns whether the type of the node's result is now our choice.
  bool Unify(Node& node, const Group& group) {
    const std::optional<DType> dtype = ChooseType(node, group);
    if (!dtype) {
      // Mending an earlier group may have changed the node.
      const std::string mismatch = DescribeTypeMismatch(node).value_or("its inputs differ in type");
      report_.notes.push_back(absl::StrCat(node.Describe(), ": ", mismatch,
                                           ", and no type that it allows holds them exactly",
                                           narrow_ ? "" : "; the option 'narrow' permits a lossy Cast"));
      return false;
    }
    bool chose = false;
    for (const int slot : group.slots) {
      chose |= node.input(slot)->dtype() != *dtype && !IsProvisional(node.input(slot));
      Convert(node, slot, *dtype);
    }
    return chose &&
           std::ranges::count(node.op().signature->outputs, group.variable, &Signature::Parameter::type_variable) > 0;
  }

  void Convert(Node& reader, int slot, DType dtype) {
    Value& value = *reader.input(slot);
    if (value.dtype() == dtype) return;
    const TensorPtr tensor = reader.is_sink() ? nullptr : Converted(value.constant(), dtype);
    Value*& converted = converted_[{&value, dtype, tensor ? nullptr : &reader.graph()}];
    if (!converted || !reader.Sees(*converted)) {
      converted = tensor ? &model_.graph().AddInitializer(value.name, tensor) : AddCast(reader, value, dtype);
      ++report_.applied[tensor ? "convert-constant" : "insert-cast"];
      report_.notes.push_back(absl::StrCat(tensor ? "converted '" : "cast '", value.name, "' from ",
                                           Name(value.dtype()), " to ", Name(dtype), " for ", reader.Describe()));
    }
    reader.SetInput(slot, converted);
  }

  Value* AddCast(Node& reader, Value& value, DType dtype) {
    Node& cast =
        reader.graph().AddNode(reader, model_.FindOp("Cast"), {{&value}}, {{"to", static_cast<int64_t>(dtype)}});
    cast.output()->name = absl::StrCat(value.name, "_", Name(dtype));
    InferNode(cast).IgnoreError();
    return cast.output();
  }

  // Gives a provisional value the type that its place has anyway.
  void Settle(Node& reader, int slot, DType dtype) {
    if (IsProvisional(reader.input(slot)) && IsNumber(dtype)) Convert(reader, slot, dtype);
  }

  // The model's own outputs keep their declared types whatever feeds them.
  void FitOutput(Graph& graph, int slot) {
    const DType declared = graph.output_ports[slot].declared.dtype;
    const DType actual = graph.outputs()[slot]->dtype();
    const bool castable =
        (IsFloat(actual) && IsFloat(declared)) || (IsNumber(actual) && IsLosslessCast(actual, declared));
    if (!graph.owner() && castable) Convert(graph.sink(), slot, declared);
    Settle(graph.sink(), slot, declared);
  }

  // Returns whether a body's output has another type than it was declared with.
  bool SweepSubgraphs(Node& node) {
    const auto bodies = node.Subgraphs();
    const bool is_loop = node.op().name == "Loop";
    const bool has_state = is_loop || (node.op().name == "Scan" && node.op().signature->since_version > 8);
    const std::span<Value* const> parameters = has_state ? bodies[0]->inputs() : std::span<Value* const>();
    for (int slot = 0; slot < std::ssize(parameters); ++slot) {
      if (parameters[slot]->declared) Settle(node, slot, parameters[slot]->declared->dtype);
    }
    if (node.stale()) InferNode(node).IgnoreError();
    for (Graph* body : bodies) Sweep(*body);

    // What a body carries to its next iteration keeps its type.
    const int64_t scanned = is_loop ? 0 : std::max<int64_t>(node.GetInt("num_scan_inputs").value_or(0), 0);
    for (int slot = is_loop ? 2 : 0; slot < std::ssize(parameters) - scanned; ++slot) {
      Node& sink = bodies[0]->sink();
      const int next = is_loop ? slot - 1 : slot;
      const DType dtype = parameters[slot]->dtype();
      if (sink.input(next) && IsFloat(sink.input(next)->dtype()) && IsFloat(dtype)) Convert(sink, next, dtype);
      Settle(sink, next, dtype);
    }
    if (node.op().name == "If" && bodies.size() == 2) AgreeOnOutputs(bodies[0]->sink(), bodies[1]->sink());
    bool corrected = false;
    for (Graph* body : bodies) corrected |= CorrectDeclaredOutputs(*body);
    return corrected;
  }

  // Runtimes hold a body to its declared types, which nothing outside the model sees.
  bool CorrectDeclaredOutputs(Graph& body) {
    bool corrected = false;
    for (int slot = 0; slot < std::ssize(body.outputs()); ++slot) {
      OutputPort& port = body.output_ports[slot];
      const DType actual = body.outputs()[slot]->dtype();
      if (port.declared.dtype == actual || !IsNumber(port.declared.dtype) || !IsNumber(actual)) continue;
      report_.notes.push_back(absl::StrCat("declared the output '", port.name, "' of graph '", body.name, "' as ",
                                           Name(actual), ", not ", Name(port.declared.dtype)));
      port.declared.dtype = actual;
      body.sink().SetInput(slot, body.outputs()[slot]);  // Records the edit.
      corrected = true;
    }
    return corrected;
  }

  void AgreeOnOutputs(Node& first, Node& second) {
    for (int slot = 0; first.input(slot) && second.input(slot); ++slot) {
      for (const auto& [one, other] : {std::pair(&first, &second), std::pair(&second, &first)}) {
        if (!IsProvisional(other->input(slot))) Settle(*one, slot, other->input(slot)->dtype());
      }
      for (const auto& [one, other] : {std::pair(&first, &second), std::pair(&second, &first)}) {
        const DType wanted = other->input(slot)->dtype();
        if (IsNumber(wanted) && HoldsExactly(*one->input(slot), wanted)) Convert(*one, slot, wanted);
      }
    }
  }

  Model& model_;
  bool narrow_;
  bool needs_inlining_ = false;
  PassReport& report_;
  absl::flat_hash_set<const Value*> provisional_;
  // A Cast serves the graph that it is in. A converted constant serves all.
  absl::flat_hash_map<std::tuple<const Value*, DType, const Graph*>, Value*> converted_;
};

void CorrectValueInfo(Model& model, PassReport& report) {
  ForEachNode(model.graph(), [&](const Node& node) {
    for (Value* output : node.outputs()) {
      if (!output || !HasWrongValueInfo(*output)) continue;
      report.notes.push_back(absl::StrCat("dropped the value_info that had '", output->name, "' as ",
                                          Name(output->declared->dtype), "; it is ", Name(output->dtype())));
      output->declared = nullptr;
    }
  });
}

}  // namespace

void UnifyDtypes::Options::Describe(OptionTable<Options>& table) {
  table.Add("narrow", &Options::narrow,
            "Cast activations to the type of the constants that they meet, even where that loses precision or can "
            "overflow. By default the constants are widened instead.");
}

absl::Status UnifyDtypes::Run(Model& model, const Options& options, PassContext& context) {
  const int64_t revision = model.revision();
  Unifier unifier(model, options.narrow, context.report);
  unifier.Sweep(model.graph());
  if (unifier.needs_inlining()) {
    const absl::Status inlined = InlineAllFunctions(model, context.report);
    if (!inlined.ok()) context.report.notes.emplace_back(inlined.message());
    unifier.Sweep(model.graph());
  }
  if (model.revision() == revision) {
    CorrectValueInfo(model, context.report);  // After an edit, all of it is written afresh anyway.
    return absl::OkStatus();
  }
  RemoveDeadCode(model);
  InferModel(model);  // A defect that a mismatch hid is one that the model came with.
  return absl::OkStatus();
}

bool HasWrongValueInfo(const Value& value) {
  const DType declared = value.declared ? value.declared->dtype : DType::kUnknown;
  return declared != DType::kUnknown && value.dtype() != DType::kUnknown && declared != value.dtype();
}

std::optional<std::string> DescribeTypeMismatch(const Node& node) {
  const auto groups = FindBrokenGroups(node);
  if (groups.empty()) return std::nullopt;
  std::vector<std::string> parts;
  DTypeSet seen;
  for (const int slot : groups[0].slots) {
    const Value& value = *node.input(slot);
    if (!seen.Contains(value.dtype())) parts.push_back(absl::StrCat("'", value.name, "' is ", Name(value.dtype())));
    seen.Insert(value.dtype());
  }
  return absl::StrJoin(parts, " and ");
}

}  // namespace ortopt
