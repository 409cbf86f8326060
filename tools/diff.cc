#include "tools/diff.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "graph/opaque.h"
#include "tools/inspect.h"
#include "tools/text.h"

namespace ortopt {
namespace {

constexpr int64_t kAlwaysReadBytes = 1024;

struct Item {
  std::string text;
  std::vector<TensorPtr> tensors;  // Whose values the text leaves out.
};

using Items = std::map<std::string, Item>;
using Sections = std::map<std::string_view, Items>;

constexpr std::string_view kSections[] = {"model",     "metadata", "inputs",       "outputs",
                                          "operators", "weights",  "initializers", "nodes"};

// Adds an attribute's value to the item.
struct AttributeWriter {
  void operator()(int64_t number) const { absl::StrAppend(&item.text, number); }
  void operator()(float number) const { absl::StrAppendFormat(&item.text, "%.9g", number); }
  void operator()(const std::string& text) const { absl::StrAppend(&item.text, "\"", text, "\""); }
  void operator()(const AttributeReference& reference) const { absl::StrAppend(&item.text, "@", reference.name); }
  void operator()(const TensorPtr& tensor) const {
    absl::StrAppend(&item.text, Name(tensor->dtype()), "[", absl::StrJoin(tensor->dims(), ", "), "]");
    item.tensors.push_back(tensor);
  }
  void operator()(const std::shared_ptr<const SparseTensor>& sparse) const {
    absl::StrAppend(&item.text, "sparse [", absl::StrJoin(sparse->dims, ", "), "] of ");
    (*this)(sparse->values);
    if (sparse->indices) item.tensors.push_back(sparse->indices);
  }
  void operator()(const std::shared_ptr<const OpaqueAttribute>& opaque) const {
    if (!opaque->holds_types) return (*this)(opaque->sparse_tensors);
    item.text += "a type";
    item.tensors.push_back(TensorFromStrings({std::ssize(opaque->types)}, opaque->types));
  }
  template <typename T>
  void operator()(const std::vector<T>& list) const {
    item.text += "[";
    for (const T& element : list) item.text += &element == list.data() ? "" : ", ", (*this)(element);
    item.text += "]";
  }
  // A subgraph's nodes are items of their own.
  void operator()(const auto&) const { item.text += "..."; }

  Item& item;
};

std::string NamesOf(std::span<Value* const> values) {
  return absl::StrJoin(values, ", ", [](std::string* out, const Value* value) { *out += value ? value->name : ""; });
}

Item NodeItem(const Node& node) {
  Item item{absl::StrCat(node.op().name, "(", NamesOf(node.inputs()), ")")};
  std::map<std::string_view, const AttributeValue*> attributes;
  for (const Attribute& attribute : node.attributes()) attributes[attribute.name] = &attribute.value;
  for (const auto& [name, value] : attributes) {
    absl::StrAppend(&item.text, " ", name, "=");
    std::visit(AttributeWriter{item}, *value);
  }
  if (node.outputs().size() > 1) absl::StrAppend(&item.text, " -> ", NamesOf(node.outputs()));
  return item;
}

// `path` leads to the graph, since sibling graphs may use the same names.
void ListGraph(const Graph& graph, const std::string& path, Sections& sections) {
  for (const Value* value : graph.initializers()) {
    Item& item = sections["initializers"][path + value->name];
    const AttributeWriter write{item};
    value->initializer() ? write(value->initializer()) : write(value->sparse_initializer);
  }
  if (!path.empty()) {
    sections["nodes"][path].text = absl::StrCat("(", NamesOf(graph.inputs()), ") => (", NamesOf(graph.outputs()), ")");
  }
  for (const Node& node : graph.nodes()) {
    const auto output = std::ranges::find_if(node.outputs(), std::identity());
    const std::string name = path + (output == node.outputs().end() ? node.name : (*output)->name);
    sections["nodes"][name] = NodeItem(node);
    for (const Attribute& attribute : node.attributes()) {
      if (Graph* const* subgraph = std::get_if<Graph*>(&attribute.value)) {
        ListGraph(**subgraph, absl::StrCat(name, " > ", attribute.name, " > "), sections);
      }
      const auto* list = std::get_if<std::vector<Graph*>>(&attribute.value);
      for (size_t i = 0; list && i < list->size(); ++i) {
        ListGraph(*(*list)[i], absl::StrCat(name, " > ", attribute.name, "[", i, "] > "), sections);
      }
    }
  }
}

Sections ListModel(const LoadedModel& loaded) {
  const Model& model = *loaded.model;
  ModelStats stats = CollectStats(model);
  stats.files = loaded.files;
  Sections sections;
  sections["model"] = {{"bytes", {FormatCount(stats.FileBytes())}},
                       {"files", {FormatCount(std::ssize(stats.files))}},
                       {"IR version", {absl::StrCat(stats.ir_version)}},
                       {"nodes", {FormatCount(stats.nodes)}},
                       {"oldest runtime", {stats.oldest_runtime}}};
  for (const auto& [domain, version] : stats.opsets) sections["model"]["opset " + domain].text = absl::StrCat(version);
  for (const auto& [key, value] : model.annotations ? model.annotations->metadata : Annotations().metadata) {
    sections["metadata"][key].text = absl::StrCat("\"", value, "\"");
  }
  for (const Port& port : InputPorts(model)) sections["inputs"][port.name].text = port.type;
  for (const Port& port : OutputPorts(model)) sections["outputs"][port.name].text = port.type;
  for (const auto& [op, count] : stats.operators) sections["operators"][op].text = FormatCount(count);
  for (const auto& [dtype, part] : stats.weights) {
    sections["weights"][dtype].text = absl::StrCat(Plural(part.tensors, "tensor"), ", ", FormatBytes(part.bytes));
  }
  ListGraph(model.graph(), "", sections);
  for (const Function& function : model.functions) {
    ListGraph(*function.body, absl::StrCat(function.domain, ".", function.name, function.overload, " > "), sections);
  }
  return sections;
}

bool SameValues(const Item& a, const Item& b, bool read_weights, Diff& diff) {
  return std::ranges::equal(a.tensors, b.tensors, [&](const TensorPtr& left, const TensorPtr& right) {
    if (read_weights || left->num_bytes() <= kAlwaysReadBytes) return SameTensor(*left, *right);
    return ++diff.unread_tensors, true;
  });
}

// Callers may go by position, so it counts if the ports that both models have come in another order.
void CompareOrder(std::string_view section, const std::vector<Port>& a, const std::vector<Port>& b, Diff& diff) {
  const auto shared_names = [](const std::vector<Port>& ports, const std::vector<Port>& others) {
    std::set<std::string_view> known;
    for (const Port& port : others) known.insert(port.name);
    std::vector<std::string_view> names;
    for (const Port& port : ports) {
      if (known.erase(port.name) > 0) names.push_back(port.name);
    }
    return absl::StrJoin(names, ", ");
  };
  const std::string before = shared_names(a, b), after = shared_names(b, a);
  if (before != after) diff.changes.push_back({std::string(section), "(order)", before, after});
}

std::string Shortened(const std::string& text) {
  constexpr size_t kMaxLength = 56;
  if (text.empty()) return "-";
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength - 23) + "..." + text.substr(text.size() - 20);
}

}  // namespace

Diff DiffModels(const LoadedModel& a, const LoadedModel& b, bool read_weights) {
  Sections before = ListModel(a), after = ListModel(b);
  Diff diff;
  for (const std::string_view section : kSections) {
    if (section == "inputs") CompareOrder(section, InputPorts(*a.model), InputPorts(*b.model), diff);
    if (section == "outputs") CompareOrder(section, OutputPorts(*a.model), OutputPorts(*b.model), diff);
    for (const auto& [name, item] : after[section]) before[section].try_emplace(name);
    for (const auto& [name, old_item] : before[section]) {
      const Item& new_item = after[section][name];
      if (old_item.text != new_item.text) {
        diff.changes.push_back({std::string(section), name, old_item.text, new_item.text});
      } else if (!SameValues(old_item, new_item, read_weights, diff)) {
        diff.changes.push_back({std::string(section), name, old_item.text, new_item.text + ", other values"});
      }
    }
  }
  return diff;
}

std::string FormatDiff(const Diff& diff) {
  constexpr int64_t kMaxRows = 8;  // For the two sections that grow with the graph.
  std::string text = diff.changes.empty() ? "No differences.\n" : "";
  for (const std::string_view section : kSections) {
    const bool is_long = section == "initializers" || section == "nodes";
    std::vector<Row> rows;
    int64_t total = 0, added = 0, removed = 0;
    for (const Change& change : diff.changes) {
      if (change.section != section) continue;
      added += change.before.empty();
      removed += change.after.empty();
      if (++total <= kMaxRows || !is_long) {
        rows.push_back({Shortened(change.item), Shortened(change.before), "->", Shortened(change.after)});
      }
    }
    if (total == 0) continue;
    absl::StrAppend(&text, text.empty() ? "" : "\n", section);
    if (is_long) {
      absl::StrAppendFormat(&text, ": %d removed, %d added, %d changed", removed, added, total - added - removed);
    }
    absl::StrAppend(&text, "\n", FormatTable(section == "operators" || section == "model" ? "lrlr" : "llll", rows));
    if (total > std::ssize(rows)) absl::StrAppend(&text, "  and ", total - kMaxRows, " more; --json has them all\n");
  }
  if (diff.unread_tensors == 0) return text;
  return absl::StrCat(text, "\nThe values of ", Plural(diff.unread_tensors, "large tensor"),
                      " were not compared; add --weights.\n");
}

}  // namespace ortopt
