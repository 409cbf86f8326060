// What the runtime's optimizer would do wrong, or less exactly, around a DequantizeLinear.
#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "passes/dead_code.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/repair/fault_rules.h"
#include "passes/repair/runtime_faults.h"

namespace ortopt {
namespace {

// The runtime puts a QuantizeLinear and a DequantizeLinear after each of these that follows a DequantizeLinear.
constexpr auto kPassingQuantizationOn =
    std::to_array<std::string_view>({"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"});

bool PassesQuantizationOn(const Node& node) {
  return node.understood() && node.outputs().size() == 1 &&
         std::ranges::count(kPassingQuantizationOn, node.op().name) > 0;
}

// The values that reach a subgraph through such nodes.
struct Captured {
  explicit Captured(Model& model) {
    ForEachGraph(model.graph(), [&](Graph& graph) {
      for (const Node* node = graph.sink().previous(); node; node = node->previous()) {
        if (!PassesQuantizationOn(*node) || !node->output()) continue;
        const auto captures = [&](const Use& use) {
          return &use.node->graph() != &graph || (use.slot == 0 && values.contains(use.node->output()));
        };
        if (std::ranges::any_of(node->output()->uses(), captures)) values.insert(node->output());
      }
    });
  }
  absl::flat_hash_set<const Value*> values;
};

// That crashes where a subgraph reads the result, and gives a pair of int8 that does not load from opset 21 on, or
// without a zero point. With the DequantizeLinear last, it has nothing to add.
Outcome DequantizeLast(Node& move, Rewriter& rw) {
  const Node* dequantize = ProducedBy(move.input(0), "DequantizeLinear");
  const std::optional<double> scale = dequantize ? SingleNumber(dequantize->input(1)) : std::nullopt;
  if (!scale || !PassesQuantizationOn(move) || (move.Is("MaxPool") && *scale <= 0)) return Outcome::kNoMatch;
  if (&dequantize->graph() != &move.graph() || dequantize->GetInt("block_size") > 0) return Outcome::kNoMatch;
  const auto quantizes = [](const Use& use) { return use.node->Is("QuantizeLinear"); };
  // It leaves a weight alone.
  const bool mistyped = dequantize->input(0)->dtype() == DType::kInt8 && !dequantize->input(0)->constant() &&
                        (rw.model().opset() >= 21 || !dequantize->input(2)) &&
                        !std::ranges::all_of(move.output()->uses(), quantizes);
  if (!mistyped && !rw.Shared<Captured>().values.contains(move.output())) return Outcome::kNoMatch;
  std::vector<Value*> moved = InputsOf(move);
  std::vector<Value*> operands = InputsOf(*dequantize);
  moved[0] = operands[0];
  operands[0] = rw.AddCopy(move, std::move(moved)).output();
  return rw.ReplaceNode(move, rw.AddCopy(*dequantize, std::move(operands)), SameShape::kByConstruction);
}

bool IsProduct(const Node* node) { return node && (node->Is("MatMul") || node->Is("Gemm")); }

// The constant matrix that the node dequantizes, or null.
TensorPtr QuantizedMatrix(const Node& node) {
  return node.Is("DequantizeLinear") && node.input(0)->rank() == 2 ? node.input(0)->constant() : nullptr;
}

bool HasOneReaderIn(const Graph& graph, const Value& value) {
  // A value with many readers would otherwise be searched for each of them.
  constexpr size_t kMaxUses = 64;
  const auto is_within = [&](const Use& use) { return graph.Encloses(use.node->graph()); };
  return value.uses().size() <= kMaxUses && std::ranges::count_if(value.uses(), is_within) == 1;
}

// Whether the runtime would try to fuse the node into a product. It gets rid of some nodes between them first.
bool FeedsOnlyProduct(const Node& dequantize) {
  constexpr auto kLookedThrough = std::to_array<std::string_view>({"Cast", "Dropout", "Identity", "Transpose"});
  const Node* reader = SoleReader(dequantize.output());
  while (reader && std::ranges::count(kLookedThrough, reader->op().name) > 0) reader = SoleReader(reader->output());
  const auto is_own = [&](int slot) { return HasOneReaderIn(dequantize.graph(), *dequantize.input(slot)); };
  if (!IsProduct(reader) || !is_own(0) || !is_own(1)) return false;
  // With quantized activations, it has an exact kernel.
  if (ProducedBy(reader->input(0), "DequantizeLinear")) return false;
  // It takes a Relu or Clip for part of a quantized group, and gives up if another node follows that.
  const Node* clamp = SoleReader(reader->output());
  return !(clamp && (clamp->Is("Relu") || clamp->Is("Clip")) && SoleReader(clamp->output()));
}

// A constant of an outer graph, where simplify puts them all. The fusion fails on those, and the model does not load.
bool LiesOutside(const Value* input, const Node& reader) {
  return input && input->constant() && &input->graph() != &reader.graph();
}

Outcome MoveWeightInside(Node& dequantize, Rewriter&) {
  Outcome outcome = Outcome::kNoMatch;
  for (size_t slot = 0; slot < dequantize.inputs().size(); ++slot) {
    const Value* input = dequantize.input(slot);
    if (!LiesOutside(input, dequantize)) continue;
    dequantize.SetInput(slot, &dequantize.graph().AddInitializer(input->name, input->constant()));
    outcome = Outcome::kRewritten;
  }
  return outcome;
}

// The runtime merges equal scalars, so such a scale has the readers of them all.
absl::flat_hash_map<double, int> CountScalarReaders(const Model& model) {
  absl::flat_hash_map<double, int> readers;
  ForEachNode(model.graph(), [&](const Node& node) {
    for (const Value* input : node.inputs()) {
      const std::optional<double> number = SingleNumber(input);
      if (number && std::isfinite(*number) && IsFloat(input->dtype())) ++readers[*number];
    }
  });
  return readers;
}

Outcome HideDequantizedWeight(Node& dequantize, Rewriter& rw) { return HideFromReader(dequantize.output(), rw); }

}  // namespace

WeightFusions FindWeightFusions(const Model& source) {
  WeightFusions fusions;
  std::optional<absl::flat_hash_map<double, int>> scalar_readers;
  ForEachNode(source.graph(), [&](const Node& node) {
    const TensorPtr matrix = QuantizedMatrix(node);
    if (!matrix) return;
    if (!scalar_readers) scalar_readers = CountScalarReaders(source);
    const auto scale = scalar_readers->find(SingleNumber(node.input(1)).value_or(INFINITY));
    const bool shares_scale = !node.graph().owner() && scale != scalar_readers->end() && scale->second > 1;
    fusions[matrix] = !shares_scale && !LiesOutside(node.input(0), node) && FeedsOnlyProduct(node);
  });
  return fusions;
}

void KeepWeightFusions(const WeightFusions& source, Model& model, PassContext& context) {
  const Rule hide{"hide-dequantize", {}, HideDequantizedWeight}, move{"weight-inside", {}, MoveWeightInside};
  const int64_t revision = model.revision();
  Rewriter rewriter(model, context);
  ForEachNode(model.graph(), [&](Node& node) {
    const TensorPtr matrix = QuantizedMatrix(node);
    if (!matrix || !FeedsOnlyProduct(node)) return;
    // A weight that a pass has made may be fused too, unless that takes a copy for each branch.
    const auto known = source.find(matrix);
    const bool fuses = known != source.end() ? known->second : node.input(0)->has_one_use();
    rewriter.Apply(fuses ? move : hide, node);
  });
  if (model.revision() != revision) RemoveDeadCode(model);
}

bool HidesDequantizedWeight(const Node& sum) {
  const Node* dequantize = ProducedBy(sum.input(0), "DequantizeLinear");
  return dequantize && QuantizedMatrix(*dequantize);
}

std::vector<Rule> QuantizationFaultRules() {
  return {{"dequantize-last", {kPassingQuantizationOn.begin(), kPassingQuantizationOn.end()}, DequantizeLast}};
}

}  // namespace ortopt
