#include "tools/stats.h"

#include <algorithm>
#include <cstdlib>

#include "passes/target.h"

namespace ortopt {
namespace {

void Add(const WeightStats& part, WeightStats& all) {
  all = {all.tensors + part.tensors, all.elements + part.elements, all.bytes + part.bytes};
}

// Counts by type and operator first, since the names take long to look up.
void CountGraph(const Graph& graph, ModelStats& stats) {
  absl::flat_hash_map<DType, WeightStats> weights;
  absl::flat_hash_map<const Op*, int64_t> operators;
  const auto count = [&](const TensorPtr& tensor) {
    if (tensor) Add({1, tensor->num_elements(), tensor->num_bytes()}, weights[tensor->dtype()]);
  };
  for (const Value* value : graph.initializers()) count(value->initializer());
  for (const Node& node : graph.nodes()) {
    ++operators[&node.op()];
    for (const Attribute& attribute : node.attributes()) {
      if (const auto* tensor = std::get_if<TensorPtr>(&attribute.value)) count(*tensor);
    }
  }
  stats.nodes += graph.num_nodes();
  for (const auto& [dtype, part] : weights) Add(part, stats.weights[std::string(Name(dtype))]);
  for (const auto& [op, number] : operators) stats.operators[op->name] += number;
}

}  // namespace

int64_t ModelStats::FileBytes() const {
  int64_t bytes = 0;
  for (const ModelFile& file : files) bytes += file.bytes;
  return bytes;
}

WeightStats ModelStats::AllWeights() const {
  WeightStats all;
  for (const auto& [dtype, part] : weights) Add(part, all);
  return all;
}

ModelStats CountParts(const Model& model) {
  ModelStats stats{.ir_version = model.ir_version};
  for (const OpsetImport& import : model.opsets()) {
    stats.opsets[import.domain.empty() ? "ai.onnx" : import.domain] = import.version;
  }
  const auto count = [&](Graph& graph) { CountGraph(graph, stats); };
  ForEachGraph(model.graph(), count);
  for (const Function& function : model.functions) ForEachGraph(*function.body, count);
  return stats;
}

ModelStats CollectStats(const Model& model, std::string_view provider) {
  ModelStats stats = CountParts(model);
  stats.oldest_runtime = OldestRuntime(model, provider).value_or("");
  stats.needs_onnx_runtime = NeedsOnnxRuntime(model);
  return stats;
}

std::vector<OperatorChange> CompareOperators(const ModelStats& before, const ModelStats& after) {
  std::map<std::string, OperatorChange> by_name;
  for (const auto& [op, count] : before.operators) by_name[op].before = count;
  for (const auto& [op, count] : after.operators) by_name[op].after = count;
  std::vector<OperatorChange> changes;
  for (const auto& [op, change] : by_name) changes.push_back({op, change.before, change.after});
  std::ranges::stable_sort(changes, std::greater(),
                           [](const OperatorChange& c) { return std::pair(std::abs(c.after - c.before), c.after); });
  return changes;
}

}  // namespace ortopt
