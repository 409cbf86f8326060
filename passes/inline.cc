#include "passes/inline.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "graph/infer.h"

namespace ortopt {
namespace {

constexpr int kMaxCallDepth = 100;
constexpr int64_t kMaxInlinedNodes = 1'000'000;
constexpr int64_t kMaxInlinedBytes = 512 << 20;
// Protobuf parsers stop at 100 nested messages. Each subgraph takes three, and a declared shape needs a few more.
constexpr int kMaxNesting = 30;

class Copier {
 public:
  explicit Copier(Model& model) : model_(model) {}
  Copier(Node& call, const Function& function)
      : model_(call.graph().model()),
        call_(&call),
        function_(&function),
        prefix_(absl::StrCat(call.name.empty() ? function.name : call.name, "/")) {}

  std::vector<Value*> CopyTo(const Graph& source, std::span<Value* const> inputs, Node& before) {
    for (size_t slot = 0; slot < source.inputs().size(); ++slot) {
      const Value* input = source.inputs()[slot];
      if (slot < inputs.size() || !input->initializer()) copies_[input] = slot < inputs.size() ? inputs[slot] : nullptr;
    }
    for (const Value* value : source.initializers()) {
      if (!copies_.contains(value)) CopyInitializer(*value, model_.graph());
    }
    for (const Node& node : source.nodes()) CopyNode(node, before);
    return Mapped(source.outputs());
  }

 private:
  std::string Label(const std::string& name) const { return name.empty() ? name : prefix_ + name; }

  std::vector<Value*> Mapped(std::span<Value* const> values) const {
    std::vector<Value*> mapped(values.begin(), values.end());
    for (Value*& value : mapped) {
      if (const auto copy = copies_.find(value); copy != copies_.end()) value = copy->second;
    }
    return mapped;
  }

  void CopyInitializer(const Value& value, Graph& graph) {
    Value& copy = graph.AddInitializer(Label(value.name), value.initializer());
    copy.sparse_initializer = value.sparse_initializer;
    copy.initializer_annotations = value.initializer_annotations;
    copies_[&value] = &copy;
  }

  Graph* CopySubgraph(const Graph& source) {
    Graph& graph = model_.NewGraph();
    graph.name = source.name;
    graph.annotations = source.annotations;
    for (const Value* input : source.inputs()) {
      Value& copy = graph.AddInput(Label(input->name), input->declared ? *input->declared : Declaration{});
      if (input->initializer()) graph.SetInitializer(copy, input->initializer());
      copies_[input] = &copy;
    }
    for (const Value* value : source.initializers()) {
      if (!value->is_input()) CopyInitializer(*value, graph);
    }
    for (const Node& node : source.nodes()) CopyNode(node, graph.sink());
    const std::vector<Value*> outputs = Mapped(source.outputs());
    for (size_t slot = 0; slot < outputs.size(); ++slot) {
      graph.AddOutput(*outputs[slot], {Label(source.output_ports[slot].name), source.output_ports[slot].declared});
    }
    return &graph;
  }

  // What a reference stands for: the call's attribute, or else the function's default, or else nothing.
  AttributeValue Resolve(const AttributeValue& value) const {
    const auto* reference = std::get_if<AttributeReference>(&value);
    if (!reference || !call_) return value;
    for (const Attributes* attributes : {&call_->attributes(), &function_->attributes}) {
      const auto found = std::ranges::find(*attributes, reference->name, &Attribute::name);
      if (found != attributes->end()) return found->value;
    }
    return {};
  }

  Attributes CopyAttributes(const Node& node) {
    Attributes attributes;
    for (const Attribute& attribute : node.attributes()) {
      AttributeValue value = Resolve(attribute.value);
      if (std::holds_alternative<std::monostate>(value)) continue;
      // A graph that was passed in is not part of the body, so the body's bindings do not apply within it.
      Copier outside(model_);
      Copier& copier = std::holds_alternative<AttributeReference>(attribute.value) ? outside : *this;
      if (auto* graph = std::get_if<Graph*>(&value)) *graph = copier.CopySubgraph(**graph);
      if (auto* graphs = std::get_if<std::vector<Graph*>>(&value)) {
        for (Graph*& graph : *graphs) graph = copier.CopySubgraph(*graph);
      }
      attributes.push_back({attribute.name, std::move(value), attribute.annotations});
    }
    return attributes;
  }

  void CopyNode(const Node& node, Node& before) {
    const Op& op = model_.FindOp(node.op().domain, node.op().type, node.op().overload);
    Node& copy = before.graph().AddNode(before, op, Mapped(node.inputs()), CopyAttributes(node), 0);
    copy.name = Label(node.name);
    copy.annotations = node.annotations;
    for (size_t slot = 0; slot < node.outputs().size(); ++slot) {
      const Value* output = node.output(slot);
      if (!output) {
        copy.OmitOutput(slot);
        continue;
      }
      Value& value = copy.AddOutput(slot);
      value.name = Label(output->name);
      value.declared = output->declared;
      copies_[output] = &value;
    }
  }

  Model& model_;
  const Node* call_ = nullptr;
  const Function* function_ = nullptr;
  std::string prefix_;
  absl::flat_hash_map<const Value*, Value*> copies_;
};

int64_t ImportedVersion(const Function& function, std::string_view domain) {
  int64_t version = 0;
  for (const OpsetImport& import : function.opsets) {
    if (CanonicalDomain(import.domain) == domain) version = import.version;
  }
  return version;
}

// The body must mean the same under the model's opsets as under the function's own.
absl::Status CheckOpsets(const Function& function, const Model& model) {
  absl::Status status;
  ForEachNode(*function.body, [&](const Node& node) {
    const Op& op = node.op();
    const int64_t own = ImportedVersion(function, op.domain);
    const int64_t imported = model.opset(op.domain);
    if (own == 0 || imported == 0 || own == imported) return;
    const Signature* before = FindSignature(op.domain, op.type, own);
    const Signature* after = FindSignature(op.domain, op.type, imported);
    if (before && after && before->since_version == after->since_version) return;
    status.Update(absl::FailedPreconditionError(
        absl::StrCat("its ", op.name, " is of opset ", own, ", and the model imports opset ", imported)));
  });
  return status;
}

absl::Status CheckArguments(const Node& call, const Function& function) {
  const Graph& body = *function.body;
  if (call.inputs().size() > body.inputs().size() || call.outputs().size() > body.outputs().size()) {
    return absl::FailedPreconditionError("the call has more inputs or outputs than the function");
  }
  for (size_t slot = 0; slot < body.inputs().size(); ++slot) {
    if (call.input(slot) || !body.inputs()[slot]->IsOutput()) continue;
    return absl::FailedPreconditionError(absl::StrCat("the call omits input '", body.inputs()[slot]->name, "'"));
  }
  return absl::OkStatus();
}

absl::Status CannotInline(const Node& call, const absl::Status& cause) {
  return absl::FailedPreconditionError(absl::StrCat("cannot inline ", call.Describe(), ": ", cause.message()));
}

int64_t ListBytes(const Attributes& attributes) {
  int64_t bytes = 0;
  for (const Attribute& attribute : attributes) {
    bytes += std::ssize(attribute.name);
    if (const auto* text = std::get_if<std::string>(&attribute.value)) bytes += std::ssize(*text);
    if (const auto* ints = std::get_if<Ints>(&attribute.value)) bytes += 8 * std::ssize(*ints);
    if (const auto* floats = std::get_if<std::vector<float>>(&attribute.value)) bytes += 4 * std::ssize(*floats);
    if (const auto* texts = std::get_if<std::vector<std::string>>(&attribute.value)) {
      for (const std::string& text : *texts) bytes += std::ssize(text) + 1;
    }
  }
  return bytes;
}

// At most what the names, operands and attributes of the body's copy take. Tensors are shared, not copied.
int64_t CopiedBytes(const Node& call, const Function& function) {
  const int64_t prefix = std::ssize(call.name.empty() ? function.name : call.name);
  const int64_t passed = ListBytes(call.attributes()) + ListBytes(function.attributes);
  int64_t bytes = 0;
  ForEachNode(*function.body, [&](const Node& node) {
    bytes += prefix + std::ssize(node.name) + 8 * std::ssize(node.inputs()) + ListBytes(node.attributes());
    for (const Value* output : node.outputs()) bytes += output ? prefix + std::ssize(output->name) : 8;
    for (const Attribute& attribute : node.attributes()) {
      bytes += std::holds_alternative<AttributeReference>(attribute.value) ? passed : 0;
    }
  });
  return bytes;
}

class Inliner {
 public:
  Inliner(Model& model, absl::FunctionRef<bool(const Function&)> wanted)
      : model_(model), wanted_(wanted), first_node_id_(model.num_node_ids()) {}

  void InlineIn(Graph& graph, int nesting) {
    for (Node* node = graph.sink().next(); !node->is_sink();) {
      const Node* previous = node->previous();
      if (const Function* function = WantedCallee(*node); function && Inline(*node, *function, nesting)) {
        node = (previous ? *previous : graph.sink()).next();
        continue;
      }
      for (Graph* subgraph : node->Subgraphs()) InlineIn(*subgraph, nesting + 1);
      node = node->next();
    }
  }

  InlinedCalls result;

 private:
  // Of a graph with all its calls inlined.
  struct Extent {
    int64_t nodes = 0;
    int nesting = 0;
  };

  const Function* WantedCallee(const Node& node) const {
    const Function* function = model_.FindFunction(node.op());
    return function && wanted_(*function) ? function : nullptr;
  }

  absl::StatusOr<Extent> Measure(const Graph& graph, int depth) {
    if (depth > kMaxCallDepth) return absl::OutOfRangeError(absl::StrCat("calls nest over ", kMaxCallDepth, " deep"));
    Extent total;
    const auto add = [&](Extent part) {
      total = {std::min(total.nodes + part.nodes, kMaxInlinedNodes + 1), std::max(total.nesting, part.nesting)};
    };
    for (const Node& node : graph.nodes()) {
      add({1, 0});
      for (const Graph* subgraph : node.Subgraphs()) {
        ABSL_ASSIGN_OR_RETURN(const Extent inner, Measure(*subgraph, depth + 1));
        add({inner.nodes, inner.nesting + 1});
      }
      if (const Function* function = WantedCallee(node)) {
        ABSL_ASSIGN_OR_RETURN(const Extent inner, Measure(*function, depth + 1));
        add(inner);
      }
    }
    return total;
  }

  absl::StatusOr<Extent> Measure(const Function& function, int depth) {
    // The error stays in place while the function is being measured, which is when only recursion can see it.
    const auto [known, is_new] = extents_.try_emplace(
        &function, absl::FailedPreconditionError(absl::StrCat("function '", function.name, "' is recursive")));
    if (!is_new) return known->second;
    const absl::StatusOr<Extent> extent = Measure(*function.body, depth);
    return extents_[&function] = extent;
  }

  absl::Status CheckLimits(const Node& call, const Function& function, int nesting) {
    ABSL_ASSIGN_OR_RETURN(const Extent extent, Measure(function, 0));
    if (model_.num_node_ids() - first_node_id_ + extent.nodes > kMaxInlinedNodes) {
      return absl::OutOfRangeError(absl::StrCat("functions would expand to over ", kMaxInlinedNodes, " nodes"));
    }
    if (nesting + extent.nesting > kMaxNesting) {
      return absl::OutOfRangeError(absl::StrCat("subgraphs would nest over ", kMaxNesting, " deep"));
    }
    if (copied_bytes_ > kMaxInlinedBytes || (copied_bytes_ += CopiedBytes(call, function)) > kMaxInlinedBytes) {
      return absl::OutOfRangeError(absl::StrCat("functions would expand to over ", kMaxInlinedBytes >> 20, " MiB"));
    }
    return absl::OkStatus();
  }

  bool Inline(Node& call, const Function& function, int nesting) {
    absl::Status status = CheckLimits(call, function, nesting);
    status = status.ok() ? InlineCall(call, function) : CannotInline(call, status);
    if (!status.ok()) result.failures.push_back(status);
    result.count += status.ok();
    return status.ok();
  }

  Model& model_;
  absl::FunctionRef<bool(const Function&)> wanted_;
  int first_node_id_;
  int64_t copied_bytes_ = 0;
  absl::flat_hash_map<const Function*, absl::StatusOr<Extent>> extents_;
};

// The body, and the graphs that are defaults of attributes.
std::vector<const Graph*> GraphsOf(const Function& function) {
  std::vector<const Graph*> graphs = {function.body};
  for (const Attribute& attribute : function.attributes) {
    if (const auto* one = std::get_if<Graph*>(&attribute.value)) graphs.push_back(*one);
    if (const auto* many = std::get_if<std::vector<Graph*>>(&attribute.value)) {
      graphs.insert(graphs.end(), many->begin(), many->end());
    }
  }
  return graphs;
}

}  // namespace

std::vector<Value*> CopyNodes(const Graph& source, std::span<Value* const> inputs, Node& before) {
  return Copier(before.graph().model()).CopyTo(source, inputs, before);
}

absl::Status InlineCall(Node& call, const Function& function) {
  Model& model = call.graph().model();
  absl::Status status = CheckArguments(call, function);
  status.Update(CheckOpsets(function, model));
  if (!status.ok()) return CannotInline(call, status);

  ForEachNode(*function.body, [&](const Node& node) {
    const std::string& domain = node.op().domain;
    if (model.opset(domain) == 0) model.SetOpset(domain, ImportedVersion(function, domain));
  });
  const int first_new_id = model.num_value_ids();
  const std::vector<Value*> results = Copier(call, function).CopyTo(*function.body, call.inputs(), call);
  for (Value* output : call.outputs()) {
    if (!output) continue;
    Value& result = *results[output->output_slot()];
    if (result.id() >= first_new_id) {
      result.name = output->name;
      if (output->declared) result.declared = output->declared;
    }
    output->ReplaceUsesWith(result);
  }
  call.graph().RemoveNode(call);
  return absl::OkStatus();
}

bool MayHaveKernel(const Function& function) {
  const std::string_view domain = function.domain;
  return domain.empty() || domain.starts_with("ai.onnx") || domain.starts_with(kContribDomain);
}

InlinedCalls InlineFunctions(Model& model, absl::FunctionRef<bool(const Function&)> wanted) {
  if (model.functions.empty()) return {};
  Inliner inliner(model, wanted);
  inliner.InlineIn(model.graph(), 0);
  RemoveUnusedFunctions(model);
  // A contradiction within a body is one that the model came with.
  if (inliner.result.count > 0) InferModel(model);
  return std::move(inliner.result);
}

int RemoveUnusedFunctions(Model& model) {
  if (model.functions.empty()) return 0;
  absl::flat_hash_set<const Graph*> called_bodies;
  for (std::vector<const Graph*> pending = {&model.graph()}; !pending.empty();) {
    const Graph* graph = pending.back();
    pending.pop_back();
    ForEachNode(*graph, [&](const Node& node) {
      const Function* function = model.FindFunction(node.op());
      if (!function || !called_bodies.insert(function->body).second) return;
      for (const Graph* reached : GraphsOf(*function)) pending.push_back(reached);
    });
  }
  return static_cast<int>(
      std::erase_if(model.functions, [&](const Function& function) { return !called_bodies.contains(function.body); }));
}

int RemoveUnusedOpsets(Model& model) {
  absl::flat_hash_set<std::string_view> used = {""};
  const auto note_domain = [&](const Node& node) {
    if (!node.op().domain.empty()) used.insert(node.op().domain);
  };
  ForEachNode(model.graph(), note_domain);
  for (const Function& function : model.functions) {
    for (const Graph* graph : GraphsOf(function)) ForEachNode(*graph, note_domain);
  }
  std::vector<OpsetImport> opsets = model.opsets();
  const size_t removed =
      std::erase_if(opsets, [&](const OpsetImport& import) { return !used.contains(CanonicalDomain(import.domain)); });
  if (removed == 0 || opsets.empty()) return 0;  // A model must import something.
  model.SetOpsets(std::move(opsets));
  return static_cast<int>(removed);
}

}  // namespace ortopt
