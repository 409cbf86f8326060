// A conversion is a series of steps, each to the nearest opset at which one of the model's operators differs. A step
// first prepares the nodes under the opset that it leaves, and then adapts them to the new one. Comparing the two
// signatures does most of that; opset_changes.cc lists the rest.
#include "passes/repair/convert_opset.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "passes/dead_code.h"
#include "passes/repair/downgrade_ir.h"
#include "passes/repair/lowerings.h"
#include "passes/repair/opset_changes.h"
#include "passes/runtime/kernels.h"

namespace ortopt {
namespace {

using enum OpsetChange::Direction;

// The IR understands no opset below this, so older nodes reach it in one step.
constexpr int64_t kFirstUnderstood = 7;
constexpr int64_t kFirstWithoutExperiments = 10;
// libonnx may end before this. opset_changes.cc knows what changed up to here.
constexpr int64_t kNewestSource = 29;
// Each step takes a few rounds. The cap stops lowerings that undo each other.
constexpr int kMaxRounds = 200;

// Contrib LayerNormalization is a different operator from the standard one.
const Signature* StandardSignature(const Op& op, int64_t opset) {
  const Signature* signature = op.domain.empty() ? FindSignature("", op.type, opset) : nullptr;
  return signature && !signature->is_contrib ? signature : nullptr;
}

bool Allows(const Signature& signature, const Node& node) {
  const auto allows = [&](const Signature::Parameter* parameter, const Value* value) {
    if (!parameter || !value) return true;
    const Signature::TypeVariable& variable = signature.type_variables[parameter->type_variable];
    if (!value->facts().container.empty()) return variable.allows_containers;
    return value->dtype() == DType::kUnknown || variable.dtypes.Contains(value->dtype());
  };
  for (int slot = 0; slot < std::ssize(node.inputs()); ++slot) {
    if (!allows(signature.input(slot), node.input(slot))) return false;
  }
  for (int slot = 0; slot < std::ssize(node.outputs()); ++slot) {
    if (!allows(signature.output(slot), node.output(slot))) return false;
  }
  return true;
}

// Whether the inputs that share a type variable share a type.
bool Agrees(const Signature& signature, const Node& node) {
  std::vector<DType> bound(signature.type_variables.size(), DType::kUnknown);
  for (int slot = 0; slot < std::ssize(node.inputs()); ++slot) {
    const Signature::Parameter* parameter = signature.input(slot);
    const DType dtype = node.input(slot) ? node.input(slot)->dtype() : DType::kUnknown;
    if (!parameter || dtype == DType::kUnknown) continue;
    if (parameter->arity == Signature::Parameter::Arity::kVariadicOfMixedTypes) continue;
    const DType earlier = std::exchange(bound[parameter->type_variable], dtype);
    if (earlier != DType::kUnknown && earlier != dtype) return false;
  }
  return true;
}

bool Fits(const Signature& signature, const Node& node) { return Allows(signature, node) && Agrees(signature, node); }

std::string TypesOf(const Node& node) {
  std::string text;
  DTypeSet seen = {DType::kUnknown};
  for (const auto values : {node.inputs(), node.outputs()}) {
    for (const Value* value : values) {
      if (!value || (seen.Contains(value->dtype()) && value->facts().container.empty())) continue;
      seen.Insert(value->dtype());
      absl::StrAppend(&text, text.empty() ? "" : ", ",
                      value->facts().container.empty() ? Name(value->dtype()) : "a container");
    }
  }
  return text;
}

Value* AsInput(Builder& b, const AttributeValue& value, const Signature& signature, int slot, Value* first_input) {
  if (const auto* ints = std::get_if<Ints>(&value)) {
    return b.Constant(TensorFromInts(DType::kInt64, {std::ssize(*ints)}, *ints));
  }
  if (const auto* number = std::get_if<int64_t>(&value)) {
    return b.Constant(TensorFromInts(DType::kInt64, {}, {number, 1}));
  }
  if (const auto* reals = std::get_if<std::vector<float>>(&value)) {
    return b.Constant(
        TensorFromDoubles(DType::kFloat, {std::ssize(*reals)}, std::vector<double>(reals->begin(), reals->end())));
  }
  const auto* real = std::get_if<float>(&value);
  const bool like_first = signature.inputs[slot].type_variable == signature.inputs[0].type_variable;
  if (!real || (like_first && (!first_input || first_input->dtype() == DType::kUnknown))) return nullptr;
  return b.Scalar(like_first ? first_input->dtype() : DType::kFloat, *real);
}

// Moves the inputs that `to` lacks into the attributes of the same names.
absl::Status AdaptInputs(Node& node, const Signature& from, const Signature& to) {
  Values inputs = InputsOf(node);
  for (; !inputs.empty() && !to.input(static_cast<int>(inputs.size()) - 1); inputs.pop_back()) {
    const Value* input = inputs.back();
    const Signature::Parameter* parameter = from.input(static_cast<int>(inputs.size()) - 1);
    if (!input) continue;
    if (!parameter || !to.FindAttribute(parameter->name)) return Unsupported("it has the input '", input->name, "'");
    const std::optional<Ints> ints = input->facts().contents ? ConstantInts(*input->facts().contents)
                                     : input->constant()     ? ReadInts(*input->constant())
                                                             : std::nullopt;
    if (!ints) return Unsupported("its input '", parameter->name, "' is not constant");
    if (parameter->name == "axis" && ints->size() == 1) {
      node.SetAttribute({parameter->name, ints->front()});
    } else if (!ints->empty()) {
      node.SetAttribute({parameter->name, *ints});
    } else {
      return Unsupported("its input '", parameter->name, "' is empty");
    }
  }
  if (inputs.size() < node.inputs().size()) node.SetInputs(inputs);
  return absl::OkStatus();
}

// Writes out the defaults that change, and turns the attributes that `to` lacks into inputs or drops them.
absl::Status AdaptAttributes(Node& node, Builder& b, const Signature& from, const Signature& to) {
  for (const Signature::AttributeSpec& spec : from.attributes) {
    const Signature::AttributeSpec* other = to.FindAttribute(spec.name);
    // A default of another kind, or a mode under another name, is not for copying.
    const bool copies = other && spec.default_value.index() == other->default_value.index() &&
                        !std::holds_alternative<std::string>(spec.default_value);
    const bool is_written = std::ranges::count(node.attributes(), spec.name, &Attribute::name) > 0;
    if (copies && !is_written && spec.default_value != other->default_value) {
      node.SetAttribute({spec.name, spec.default_value});
    }
  }
  for (const Attribute& attribute : Attributes(node.attributes())) {
    if (to.FindAttribute(attribute.name)) continue;
    const Signature::AttributeSpec* spec = from.FindAttribute(attribute.name);
    if (const std::optional<int> slot = to.FindInput(attribute.name)) {
      Value* input = AsInput(b, attribute.value, to, *slot, node.input(0));
      if (!input) return Unsupported("the type for its '", attribute.name, "' is unknown");
      node.SetInput(*slot, input);
    } else if (!spec || attribute.value != spec->default_value) {
      return Unsupported("it has the attribute '", attribute.name, "'");
    }
    node.RemoveAttribute(attribute.name);
  }
  return absl::OkStatus();
}

absl::Status RequireInputs(const Node& node, const Signature& signature) {
  for (size_t slot = 0; slot < signature.inputs.size(); ++slot) {
    const Signature::Parameter& parameter = signature.inputs[slot];
    if (node.input(slot) || parameter.arity != Signature::Parameter::Arity::kSingle) continue;
    return Unsupported("its input '", parameter.name, "' is missing");
  }
  return absl::OkStatus();
}

class Converter {
 public:
  Converter(Model& model, int64_t goal, PassReport& report)
      : model_(model), source_(model.opset()), goal_(goal), report_(report), builder_(model) {}

  absl::Status Run() {
    for (int round = 0; model_.opset() != goal_; ++round) {
      if (round == kMaxRounds) return absl::InternalError(absl::StrCat("the step to opset ", to_, " does not settle"));
      from_ = model_.opset();
      to_ = NextOpset();
      signatures_.clear();
      // Preparing may bring in operators that change sooner, or that need preparing themselves.
      replaced_ = false;
      ABSL_RETURN_IF_ERROR(Sweep(model_.graph(), &Converter::Prepare));
      if (replaced_) continue;
      ForEachNode(model_.graph(), [&](const Node& node) {
        if (node.defective) defective_.insert(&node);
      });
      model_.SetOpset("", to_);
      ABSL_RETURN_IF_ERROR(Sweep(model_.graph(), &Converter::Adapt));
    }
    return absl::OkStatus();
  }

 private:
  OpsetChange::Direction direction() const { return goal_ > source_ ? kUp : kDown; }

  int64_t NextOpset() const {
    if (from_ < kFirstUnderstood) return kFirstUnderstood;
    if (from_ > NewestKnownOpset()) return NewestKnownOpset();
    absl::flat_hash_set<const Op*> ops;
    ForEachNode(model_.graph(), [&](const Node& node) { ops.insert(&node.op()); });
    int64_t opset = from_;
    const auto changes = [&](const Op* op) { return StandardSignature(*op, opset) != StandardSignature(*op, from_); };
    while (opset != goal_ && std::ranges::none_of(ops, changes)) opset += direction() == kUp ? 1 : -1;
    return opset;
  }

  absl::Status Sweep(Graph& graph, absl::Status (Converter::*visit)(Node&)) {
    const int first_new_id = model_.num_node_ids();
    for (Node& node : graph.nodes()) {
      if (node.op().domain.empty() && node.id() < first_new_id) {
        if (const absl::Status status = (this->*visit)(node); !status.ok()) return Refusal(node.Describe(), status);
      }
      if (node.removed()) continue;
      if (node.stale()) InferNode(node).IgnoreError();
      for (Graph* subgraph : node.Subgraphs()) ABSL_RETURN_IF_ERROR(Sweep(*subgraph, visit));
      if (node.stale()) InferNode(node).IgnoreError();
    }
    return absl::OkStatus();
  }

  absl::Status Refusal(std::string_view place, const absl::Status& cause) const {
    const std::string limit = direction() == kDown ? absl::StrCat("below opset ", std::min(from_, to_ + 1))
                                                   : absl::StrCat("past opset ", std::max(from_, to_ - 1));
    return Unsupported("cannot go from opset ", source_, " to ", goal_, ": ", place, " cannot be expressed ", limit,
                       ", because ", cause.message(), ". Choose another opset or target");
  }

  // On either side of the current step.
  std::pair<const Signature*, const Signature*> SignaturesOf(const Op& op) {
    const auto [entry, is_new] = signatures_.try_emplace(&op);
    if (is_new) entry->second = {StandardSignature(op, from_), StandardSignature(op, to_)};
    return entry->second;
  }

  const OpsetChange* ChangeOf(const Node& node) const {
    return FindOpsetChange(node.op().name, direction() == kUp ? to_ : to_ + 1, direction());
  }

  void Count(const Node& node) {
    replaced_ = true;
    ++report_.applied[absl::StrCat("rewrite-", node.op().type)];
  }

  absl::Status Prepare(Node& node) {
    if (node.stale()) InferNode(node).IgnoreError();
    // ONNX infers this one through a body that cannot read the default.
    if (node.Is("MeanVarianceNormalization") && node.GetInts("axes")) {
      node.SetAttribute({"axes", *node.GetInts("axes")});
    }
    const auto [before, after] = SignaturesOf(node.op());
    const bool beyond_known = from_ > NewestKnownOpset();
    if (beyond_known && !node.understood()) return Unsupported("it is not known at opset ", to_, " in this form");
    if (before && direction() == kDown && !node.known()) return Unsupported("one of its attributes is unknown");
    // Contrib LayerNormalization allows more mixtures of types than the standard one that takes its name.
    if (!before && after && node.understood() && !Fits(*after, node)) return Count(node), SpellOut(node, builder_);
    if (from_ < kFirstUnderstood || !before || (before == after && !beyond_known)) return absl::OkStatus();

    const OpsetChange* change = ChangeOf(node);
    if (change && change->prepare) {
      ABSL_RETURN_IF_ERROR(CheckUnderstood(node));
      ABSL_ASSIGN_OR_RETURN(const bool replaced, builder_.Lower(node, change->prepare));
      if (replaced) return Count(node), absl::OkStatus();
    }
    if (direction() == kUp) return absl::OkStatus();
    return PrepareToGoDown(node, after);
  }

  absl::Status PrepareToGoDown(Node& node, const Signature* after) {
    if (after && (node.defective || Fits(*after, node))) return absl::OkStatus();
    const auto fits = [&](const Node& candidate) { return Fits(*after, candidate); };
    if (!after) {
      ABSL_RETURN_IF_ERROR(SpellOut(node, builder_));
    } else if (!ComputeInWiderType(node, builder_, fits) && !SpellOut(node, builder_).ok()) {
      return Unsupported("of its types (", TypesOf(node), ")");
    }
    Count(node);
    return absl::OkStatus();
  }

  Lowered AdaptNode(Node& node, const Signature& before, const Signature* after) {
    const OpsetChange* change = ChangeOf(node);
    if (from_ < kFirstUnderstood) {
      ABSL_RETURN_IF_ERROR(AdaptLegacyNode(node, builder_, from_).status());
    }
    if (change && change->adapt) {
      ABSL_RETURN_IF_ERROR(RequireInputs(node, before));
      Lowered results = change->adapt(node, builder_);
      if (!results.ok() || !results->empty()) return results;
    }
    if (!after) return Unsupported("the operator was withdrawn");
    ABSL_RETURN_IF_ERROR(AdaptInputs(node, before, *after));
    ABSL_RETURN_IF_ERROR(AdaptAttributes(node, builder_, before, *after));
    return Values();
  }

  absl::Status Adapt(Node& node) {
    if (const Lowering lowering = FindExperimentalLowering(node); lowering && to_ >= kFirstWithoutExperiments) {
      return Count(node), builder_.Lower(node, lowering).status();
    }
    const auto [before, after] = SignaturesOf(node.op());
    if (!before || (before == after && from_ <= NewestKnownOpset())) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(
        builder_.Lower(node, [&](Node&, Builder&) { return AdaptNode(node, *before, after); }).status());
    // A body's own nodes are adapted after their owner, so it is too early to judge that.
    if (node.removed() || !node.Subgraphs().empty() || InferNode(node).ok() || defective_.contains(&node)) {
      return absl::OkStatus();
    }
    return Unsupported(model_.defects[node.id()]);
  }

  Model& model_;
  int64_t source_;
  int64_t goal_;
  int64_t from_ = 0;  // Of the current step.
  int64_t to_ = 0;
  bool replaced_ = false;
  PassReport& report_;
  Builder builder_;
  absl::flat_hash_set<const Node*> defective_;
  absl::flat_hash_map<const Op*, std::pair<const Signature*, const Signature*>> signatures_;
};

Releases WithKernel(const Node& node) {
  const bool is_standard = node.understood() && node.op().domain.empty() && !node.Is("Constant");
  return is_standard ? RunsOnCpu(node, node.graph().model().opset(), Functions::kOfAnyType) : Releases::All();
}

// The releases that run the model now, and load the opset. For a named release on a CPU, fit-target sees to the
// kernels.
Releases ReleasesToKeep(const Model& model, const Target& target, int64_t opset) {
  if (target.includes_cpu() && !target.is_auto() && !target.standard_only()) return {};
  Releases releases = target.runtimes().releases;
  for (const Release& release : KnownReleases()) {
    if (release.opset < std::max(opset, model.opset())) releases = releases - Releases::Before(release.minor + 1);
  }
  ForEachNode(model.graph(), [&](const Node& node) { releases = releases & WithKernel(node); });
  return releases;
}

// An operator can have kernels for fewer types at one opset than at another. CUDA falls back to the CPU's, but may have
// its own for floats, so for it those are not refused.
absl::Status RestoreKernels(Model& model, Releases releases, PassContext& context) {
  Builder builder(model);
  const auto runs = [&](const Node& node) { return (releases - WithKernel(node)).empty(); };
  for (int round = 0; round < kMaxRounds; ++round) {
    ABSL_RETURN_IF_ERROR(Validate(model));
    std::vector<Node*> nodes;
    ForEachNode(model.graph(), [&](Node& node) {
      if (node.IsUsed() && !runs(node)) nodes.push_back(&node);
    });
    bool rewrote = false;
    for (Node* node : nodes) {
      if (node->removed()) continue;
      if (ComputeInWiderType(*node, builder, runs) || SpellOut(*node, builder).ok()) {
        ++context.report.applied[absl::StrCat("rewrite-", node->op().type)];
        rewrote = true;
        continue;
      }
      if (!context.target.includes_cpu() && node->output() && IsFloat(node->output()->dtype())) continue;
      return Unsupported("at opset ", model.opset(), ", ", (releases - WithKernel(*node)).ToString(),
                         " would have no CPU kernel for ", node->Describe(), " (", TypesOf(*node),
                         "). Choose another opset or target",
                         context.target.includes_cpu() ? ", or name the provider that runs it" : "");
    }
    if (!rewrote) return absl::OkStatus();
  }
  return absl::InternalError("spelling out the nodes without kernels does not settle");
}

// A function stays one if its operators are the same at both opsets. Returns whether they all are.
bool RelabelFunctions(Model& model, int64_t opset) {
  // Which operators run on doubles depends on the opset too, and a body's types show only once it is inlined.
  bool same = true;
  ForEachNode(model.graph(), [&](const Node& node) {
    const auto is_double = [](const Value* input) { return input && input->dtype() == DType::kDouble; };
    same &= model.functions.empty() || node.op().signature || std::ranges::none_of(node.inputs(), is_double);
  });
  for (const Function& function : model.functions) {
    const auto import = std::ranges::find_if(
        function.opsets, [](const OpsetImport& each) { return CanonicalDomain(each.domain).empty(); });
    const int64_t own = import == function.opsets.end() ? model.opset() : import->version;
    ForEachNode(*function.body, [&](const Node& node) {
      same &= own <= NewestKnownOpset() && StandardSignature(node.op(), own) == StandardSignature(node.op(), opset);
    });
  }
  if (!same) return false;
  for (Function& function : model.functions) {
    for (OpsetImport& import : function.opsets) {
      if (CanonicalDomain(import.domain).empty()) import.version = opset;
    }
  }
  return true;
}

}  // namespace

void ConvertOpset::Options::Describe(OptionTable<Options>& table) {
  table.Add("opset", &Options::opset, "The opset to move to. By default, the nearest one that the target loads.")
      .AtLeast(kOldest)
      .AtMost(static_cast<double>(NewestKnownOpset()));
}

absl::Status ConvertOpset::Run(Model& model, const Options& options, PassContext& context) {
  const int64_t source = model.opset();
  const int64_t limit = context.target.Raised().max_opset();
  const int64_t nearest = source < kFirstUnderstood ? kOldest
                          : source > limit          ? std::min(limit, NewestKnownOpset())
                                                    : source;
  const int64_t goal = options.opset.value_or(nearest);
  if (source <= 0 || goal == source) return absl::OkStatus();
  if (goal > limit) {
    return Unsupported("opset ", goal, " does not load on ", context.target.name(), ", which stops at ", limit);
  }
  if (source > kNewestSource) {
    return Unsupported("cannot go from opset ", source, " to ", goal, ": what came after opset ", kNewestSource,
                       " is not known. Export the model at an older opset");
  }

  RemoveDeadCode(model);
  if (!RelabelFunctions(model, goal)) {
    ABSL_RETURN_IF_ERROR(InlineAllFunctions(model, context.report));
  }
  const Releases releases = ReleasesToKeep(model, context.target, goal);
  ABSL_RETURN_IF_ERROR(Converter(model, goal, context.report).Run());
  RemoveDeadCode(model);
  InferModel(model);
  ABSL_RETURN_IF_ERROR(RestoreKernels(model, releases, context));
  context.report.notes.push_back(absl::StrCat("moved from opset ", source, " to ", goal));
  return absl::OkStatus();
}

}  // namespace ortopt
