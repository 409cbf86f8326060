#include "tools/inspect.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/infer.h"
#include "tools/block.h"
#include "tools/text.h"

namespace ortopt {
namespace {

// A size with no proved relation to the inputs goes by its declared name, or "?".
std::string TypeText(const Value& value, const Declaration* declared) {
  if (!value.facts().container.empty() || (declared && !declared->container.empty())) return "not a dense tensor";
  const DType dtype = value.dtype() == DType::kUnknown && declared ? declared->dtype : value.dtype();
  if (!value.shape()) return absl::StrCat(Name(dtype), ", of unknown rank");
  const bool labelled = declared && declared->shape && declared->shape->size() == value.shape()->size();
  std::vector<std::string> dims;
  for (const Dim dim : *value.shape()) {
    const bool named = std::ranges::none_of(SymbolsOf(dim), [](Dim symbol) { return symbol.atom()->name.empty(); });
    const std::string label = labelled ? (*declared->shape)[dims.size()].name : "";
    dims.push_back(named ? dim.ToString() : label.empty() ? "?" : label);
  }
  return absl::StrCat(Name(dtype), "[", absl::StrJoin(dims, ", "), "]");
}

// 0 unless it is a constant. `axis` may count from the end.
int64_t SizeAt(const Value* value, int axis) {
  const std::optional<int> index = value && value->rank() ? NormalizeAxis(axis, *value->rank()) : std::nullopt;
  return index ? (*value->shape())[*index].constant().value_or(0) : 0;
}

// The contraction that a Softmax's result goes into, past masking, casts and changes of shape.
const Node* ContractionAfter(const Node& softmax) {
  constexpr int kMaxSteps = 6;
  const Value* value = softmax.output();
  for (int step = 0; value && step < kMaxSteps; ++step) {
    const Value* next = nullptr;
    for (const Use& use : value->uses()) {
      const Node& node = *use.node;
      if (node.Is("MatMul") || node.Is("Einsum") || node.Is("com.microsoft.FusedMatMul")) return &node;
      for (const char* op : {"Cast", "Dropout", "Expand", "Identity", "Mul", "Reshape", "Transpose", "Where"}) {
        if (node.Is(op)) next = node.output();
      }
    }
    value = next;
  }
  return nullptr;
}

// Heads may be folded into the batch, as in [8 * batch, query, key], or into the queries.
int64_t HeadsOfScores(const Value& scores) {
  const auto factor = [&](int axis) {
    const Dim dim = (*scores.shape())[axis];
    return dim.offset() == 0 && !dim.is_constant() && dim.terms().size() == 1 ? dim.terms()[0].coefficient : 1;
  };
  if (scores.rank() == 4) return SizeAt(&scores, 1) * factor(2);
  return scores.rank() == 3 && factor(0) > 1 ? factor(0) : 0;
}

std::optional<AttentionGroup> AsAttention(const Node& node) {
  if (node.Is("Softmax")) {
    const Node* contraction = ContractionAfter(node);
    if (!contraction || node.output()->rank().value_or(3) < 3) return std::nullopt;
    return AttentionGroup{"Softmax", HeadsOfScores(*node.output()), SizeAt(contraction->output(), -1)};
  }
  if (!node.known() || !node.op().type.ends_with("Attention")) return std::nullopt;
  if (node.output() && node.output()->rank() == 4) {
    return AttentionGroup{node.op().name, SizeAt(node.output(), 1), SizeAt(node.output(), 3)};
  }
  const int64_t heads = node.GetInt("num_heads").value_or(node.GetInt("q_num_heads").value_or(0));
  return AttentionGroup{node.op().name, heads, heads > 0 ? SizeAt(node.output(), -1) / heads : 0};
}

// It goes into a fused operator's past, or is extended along its last axis but one, which is dynamic.
bool IsCache(const Value& input) {
  if (input.rank().value_or(0) < 3 || !IsFloat(input.dtype()) || input.initializer()) return false;
  const int axis = *input.rank() - 2;
  return std::ranges::any_of(input.uses(), [&](const Use& use) {
    const Node& node = *use.node;
    if (node.Is("Concat")) {
      return use.slot == 0 && axis >= 2 && !(*input.shape())[axis].is_constant() &&
             NormalizeAxis(node.GetInt("axis").value_or(0), *input.rank()) == axis;
    }
    const auto* parameter = node.known() && !node.is_sink() ? node.op().signature->input(use.slot) : nullptr;
    return parameter && parameter->name.starts_with("past") && node.op().type.ends_with("Attention");
  });
}

std::string PortTable(const std::vector<Port>& ports) {
  // Of a long run of one type, such as a cache, only the ends are shown.
  std::vector<Row> rows;
  for (size_t i = 0, end = 0; i < ports.size(); ++i) {
    if (i == end) {
      while (end < ports.size() && ports[end].type == ports[i].type && ports[end].has_default == ports[i].has_default) {
        ++end;
      }
    }
    rows.push_back({ports[i].name, ports[i].type, ports[i].has_default ? "has a default" : ""});
    if (end - i <= 4) continue;
    rows.push_back({absl::StrCat("... ", end - i - 2, " more of this type")});
    i = end - 2;
  }
  return FormatTable("lll", rows);
}

std::string ArchitectureText(const Architecture& architecture) {
  std::vector<Row> rows;
  if (architecture.layers > 0) rows.push_back({"Layers", FormatCount(architecture.layers)});
  for (const AttentionGroup& group : architecture.attention) {
    rows.push_back(
        {"Attention", absl::StrCat(Plural(group.count, "block"), group.heads ? ", " + Plural(group.heads, "head") : "",
                                   group.head_size ? absl::StrCat(", head size ", group.head_size) : "",
                                   group.form == "Softmax" ? ", spelled out" : ", as " + group.form)});
  }
  if (!architecture.cache.empty()) {
    rows.push_back(
        {"Cache", absl::StrCat(Plural(std::ssize(architecture.cache), "input"),
                               architecture.cache_heads ? ", " + Plural(architecture.cache_heads, "head") : "", ": ",
                               architecture.cache[0].type)});
  }
  return rows.empty() ? "" : "\nArchitecture\n" + FormatTable("ll", rows);
}

std::string Overview(const Inspection& inspection) {
  const ModelStats& stats = inspection.stats;
  const int64_t data_files = std::ssize(stats.files) - 1;
  std::vector<Row> rows = {
      {"Storage", absl::StrCat(FormatBytes(stats.FileBytes()),
                               data_files > 0 ? ", with " + Plural(data_files, "data file") : ", inline")},
      {"Versions",
       absl::StrCat("IR ", stats.ir_version, ", ", absl::StrJoin(stats.opsets, ", ", absl::PairFormatter(" ")))},
      {"Oldest runtime",
       stats.oldest_runtime.empty() ? "newer than this ortopt knows" : "ONNX Runtime " + stats.oldest_runtime},
      {"Nodes", absl::StrCat(FormatCount(stats.nodes), stats.needs_onnx_runtime ? ", some only for ONNX Runtime" : "")},
      {"Parameters", FormatCount(stats.AllWeights().elements)}};
  if (inspection.functions > 0) rows.push_back({"Functions", FormatCount(inspection.functions)});
  if (!inspection.defects.empty()) {
    rows.push_back({"Defects", FormatCount(std::ssize(inspection.defects)) + "; see `ortopt check`"});
  }
  return FormatTable("ll", rows);
}

}  // namespace

Architecture FindArchitecture(const Model& model) {
  Architecture architecture{.layers = FindRepeatedBlock(model).repeats};
  for (const Node& node : LargestGraph(model).nodes()) {
    const std::optional<AttentionGroup> block = AsAttention(node);
    if (!block) continue;
    auto group = std::ranges::find_if(architecture.attention, [&](const AttentionGroup& other) {
      return other.form == block->form && other.heads == block->heads && other.head_size == block->head_size;
    });
    ++(group == architecture.attention.end() ? architecture.attention.emplace_back(*block) : *group).count;
  }
  for (const Value* input : model.graph().inputs()) {
    if (architecture.attention.empty() || !IsCache(*input)) continue;
    architecture.cache.push_back({input->name, TypeText(*input, input->declared.get())});
    architecture.cache_heads = SizeAt(input, -3);
  }
  return architecture;
}

std::vector<Port> InputPorts(const Model& model) {
  std::vector<Port> ports;
  for (const Value* input : model.graph().inputs()) {
    if (!input->constant()) {
      ports.push_back({input->name, TypeText(*input, input->declared.get()), !!input->initializer()});
    }
  }
  return ports;
}

std::vector<Port> OutputPorts(const Model& model) {
  std::vector<Port> ports;
  for (const OutputPort& port : model.graph().output_ports) {
    const Value* value = model.graph().sink().input(ports.size());
    ports.push_back({port.name, value ? TypeText(*value, &port.declared) : "not computed"});
  }
  return ports;
}

Inspection Inspect(const LoadedModel& loaded) {
  const Model& model = *loaded.model;
  Inspection inspection{CollectStats(model),         InputPorts(model),       OutputPorts(model),
                        std::ssize(model.functions), FindArchitecture(model), ListDefects(model)};
  inspection.stats.files = loaded.files;
  return inspection;
}

std::string FormatInspection(const Inspection& inspection) {
  const ModelStats& stats = inspection.stats;
  std::vector<Row> weights, operators;
  for (const auto& [dtype, part] : stats.weights) {
    weights.push_back(
        {dtype, Plural(part.tensors, "tensor"), Plural(part.elements, "element"), FormatBytes(part.bytes)});
  }
  constexpr size_t kColumns = 3;
  const std::vector<OperatorChange> by_count = CompareOperators({}, stats);
  operators.resize((by_count.size() + kColumns - 1) / kColumns);
  for (size_t i = 0; i < by_count.size(); ++i) {
    Row& row = operators[i % operators.size()];
    row.insert(row.end(), {FormatCount(by_count[i].after), by_count[i].op});
  }
  return absl::StrCat(stats.files.empty() ? "" : Printable(stats.files[0].path.string()) + "\n", Overview(inspection),
                      ArchitectureText(inspection.architecture), "\nInputs\n", PortTable(inspection.inputs),
                      "\nOutputs\n", PortTable(inspection.outputs), weights.empty() ? "" : "\nWeights\n",
                      FormatTable("lrrr", weights), "\nOperators\n", FormatTable("rlrlrl", operators));
}

}  // namespace ortopt
