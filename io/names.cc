#include "io/names.h"

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "graph/opaque.h"

namespace ortopt {
namespace {

// For a model of other domains alone that comes to need an Identity.
constexpr int64_t kIdentityOpset = 13;
constexpr int64_t kFirstOpsetWithSequences = 11;
constexpr int64_t kFirstOpsetWithSequenceIdentity = 14;

// Names are claimed first and made up afterwards, so that a new name never takes one that is in use.
class NameTable {
 public:
  explicit NameTable(size_t expected_names) { taken_.reserve(expected_names); }

  // `name` must stay where it is, unchanged, as long as the table lives.
  bool Claim(std::string_view name) { return !name.empty() && taken_.insert(name).second; }

  // Appends a number to `name`, or to `stem` if it is empty.
  void Rename(std::string& name, std::string_view stem) {
    const std::string base = name.empty() ? std::string(stem) : name;
    int64_t& number = last_numbers_[base];
    do {
      name = absl::StrCat(base, "_", ++number);
    } while (!Claim(name));
  }

 private:
  absl::flat_hash_set<std::string_view> taken_;
  absl::flat_hash_map<std::string, int64_t> last_numbers_;
};

// Whether the value can be the graph's output of that name.
bool CanBeOutput(const Value& value, const Graph& graph, const OutputPort& port, bool unchanged) {
  if (&value.graph() != &graph) return false;
  if (value.producer()) return true;
  if (value.is_input() || unchanged) return value.name == port.name;
  // Runtimes have no Identity for the narrow types.
  return value.initializer() && value.initializer()->dtype() > DType::kBfloat16;
}

Value* Append(Graph& graph, std::string_view op, const std::vector<Value*>& inputs, Attributes attributes = {}) {
  return graph.AddNode(graph.sink(), graph.model().FindOp(op), inputs, std::move(attributes)).output();
}

// Where Identity takes no sequence, an element is appended and erased again.
Value* AppendCopy(Graph& graph, Value* value) {
  const int64_t opset = graph.model().opset();
  const std::vector<DType> dtypes = PartsOfType(value->facts().container).dtypes;
  if (dtypes.size() != 1 || opset < kFirstOpsetWithSequences || opset >= kFirstOpsetWithSequenceIdentity) {
    return Append(graph, "Identity", {value});
  }
  Value* element =
      Append(graph, "Cast", {Append(graph, "SequenceLength", {value})}, {{"to", static_cast<int64_t>(dtypes.front())}});
  return Append(graph, "SequenceErase", {Append(graph, "SequenceInsert", {value, element})});
}

Value& AppendIdentity(Graph& graph, Value* value) {
  Model& model = graph.model();
  if (model.opset() == 0) model.SetOpset("", kIdentityOpset);
  Value& copy = *AppendCopy(graph, value);
  Facts facts = value->facts();
  facts.constant = nullptr;
  copy.SetFacts(std::move(facts));
  return copy;
}

// Gives each output a value of its own, which takes its name.
void SeparateOutputs(Graph& graph, bool unchanged) {
  absl::flat_hash_set<const Value*> taken;
  absl::flat_hash_map<std::string_view, Value*> by_name;
  for (size_t slot = 0; slot < graph.output_ports.size(); ++slot) {
    const OutputPort& port = graph.output_ports[slot];
    Value* value = graph.outputs()[slot];
    // The main graph may list an output twice. In a subgraph only the position counts.
    if (const auto same = by_name.find(port.name); same != by_name.end() && (unchanged || !graph.owner())) {
      value = same->second;
    } else if (!CanBeOutput(*value, graph, port, unchanged) || !taken.insert(value).second) {
      value = &AppendIdentity(graph, value);
    }
    if (value != graph.outputs()[slot]) graph.sink().SetInput(slot, value);
    value->name = port.name;
    by_name.emplace(port.name, value);
  }
}

void MakeValueNamesUnique(Model& model, std::span<Graph* const> graphs) {
  NameTable table(model.num_value_ids());
  std::vector<bool> seen(model.num_value_ids());
  std::vector<Value*> nameless;
  const auto claim = [&](std::span<Value* const> values) {
    for (Value* value : values) {
      if (!value || seen[value->id()]) continue;
      seen[value->id()] = true;
      if (!table.Claim(value->name)) nameless.push_back(value);
    }
  };
  for (const Graph* graph : graphs) {
    claim(graph->inputs());
    claim(graph->outputs());
    claim(graph->initializers());
    for (const Node& node : graph->nodes()) claim(node.outputs());
  }
  for (Value* value : nameless) {
    table.Rename(value->name, value->producer() ? std::string_view(value->producer()->op().type) : "constant");
  }
  for (Graph* graph : graphs) {
    for (size_t slot = 0; slot < graph->output_ports.size(); ++slot) {
      graph->output_ports[slot].name = graph->outputs()[slot]->name;
    }
  }
}

void NameNodes(Graph& graph, bool unchanged) {
  NameTable table(graph.num_nodes());
  std::vector<Node*> nameless;
  for (Node& node : graph.nodes()) {
    if ((!unchanged || NeedsUniqueName(node)) && !table.Claim(node.name)) nameless.push_back(&node);
  }
  for (Node* node : nameless) table.Rename(node->name, node->op().type);
}

// Renaming an output is an edit too, though it leaves the revision as it was.
bool HasRenamedOutput(const Graph* graph) {
  return !std::ranges::equal(graph->output_ports, graph->outputs(), {}, &OutputPort::name, &Value::name);
}

// Returns the graphs, outermost first.
std::vector<Graph*> NameAllValues(Model& model) {
  std::vector<Graph*> graphs;
  ForEachGraph(model.graph(), [&](Graph& graph) { graphs.push_back(&graph); });
  if (std::ranges::any_of(graphs, HasRenamedOutput)) model.source_revision = -1;
  const bool unchanged = IsUnchanged(model);
  for (Graph* graph : graphs) {
    // These versions list every initializer as an input, for which a subgraph has no room.
    if (graph->owner() && model.ir_version < kFirstIrWithFreeInitializers) model.graph().AdoptInitializers(*graph);
    SeparateOutputs(*graph, unchanged);
  }
  if (!IsUnchanged(model)) MakeValueNamesUnique(model, graphs);
  return graphs;
}

}  // namespace

bool IsUnchanged(const Model& model) { return model.revision() == model.source_revision; }

bool NeedsUniqueName(const Node& node) { return !node.name.empty() && node.op().name != "Constant"; }

void NameValues(Model& model) { NameAllValues(model); }

void NameValuesAndNodes(Model& model) {
  for (Graph* graph : NameAllValues(model)) NameNodes(*graph, IsUnchanged(model));
}

}  // namespace ortopt
