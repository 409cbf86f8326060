// Converts a model from float16 or bfloat16 to float.
#include <algorithm>

#include "graph/infer.h"
#include "graph/tensor_ops.h"
#include "passes/precision/passes.h"
#include "passes/precision/retyper.h"

namespace ortopt {
namespace {

bool IsNarrow(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBfloat16; }

class Widening {
 public:
  Widening(Model& model, PassReport& report) : report_(report), retyper_(model) {}

  void Run(Graph& graph, bool keep_io_types) {
    Convert(graph, !keep_io_types);
    retyper_.RemoveIdleNodes();
  }

 private:
  void Convert(Graph& graph, bool with_ports) {
    for (Value* input : graph.inputs()) {
      if (with_ports && IsNarrow(input->dtype()) && !input->initializer()) Retyper::RetypeInput(*input, DType::kFloat);
    }
    for (Node& node : graph.nodes()) {
      // The readers of a Constant get a converted one.
      const bool widens = !node.Is("Constant") && CanWiden(node);
      if (widens) {
        Widen(node);
      } else {
        retyper_.Restore(node);
      }
      for (Graph* subgraph : node.Subgraphs()) Convert(*subgraph, widens);
      if (node.stale()) InferNode(node).IgnoreError();  // Validation reports a defect after the pass.
    }
    if (!with_ports) return retyper_.Restore(graph.sink());
    for (int slot = 0; slot < std::ssize(graph.outputs()); ++slot) {
      if (IsNarrow(retyper_.Original(*graph.outputs()[slot]))) retyper_.RetypeOutput(graph, slot, DType::kFloat);
    }
  }

  bool WasNarrow(const Value* value) const { return value && IsNarrow(retyper_.Original(*value)); }

  bool CanWiden(const Node& node) const {
    if (!CanRetype(node)) return false;
    for (int slot = 0; slot < std::ssize(node.inputs()); ++slot) {
      if (WasNarrow(node.input(slot)) && !Admits(node, slot, DType::kFloat)) return false;
    }
    return true;
  }

  void Widen(Node& node) {
    const auto was_narrow = [&](const Value* value) { return WasNarrow(value); };
    if (std::ranges::any_of(node.inputs(), was_narrow) || std::ranges::any_of(node.outputs(), was_narrow)) {
      ++report_.applied["float"];
    }
    for (int slot = 0; slot < std::ssize(node.inputs()); ++slot) {
      Value* input = node.input(slot);
      const bool reads_any_type = node.Is("Cast") && !input->constant();
      if (WasNarrow(input) && !reads_any_type) node.SetInput(slot, retyper_.As(input, DType::kFloat));
    }
    for (const std::string_view name : {"to", "dtype", "output_dtype", "output_datatype", "stash_type", "precision"}) {
      const auto* code = node.Get<int64_t>(name);
      if (code && IsNarrow(static_cast<DType>(*code))) {
        node.SetAttribute({std::string(name), static_cast<int64_t>(DType::kFloat)});
      }
    }
    if (const auto* fill = node.Get<TensorPtr>("value"); fill && IsNarrow((*fill)->dtype())) {
      node.SetAttribute({"value", Converted(*fill, DType::kFloat)});
    }
  }

  PassReport& report_;
  Retyper retyper_;
};

struct Fp32 {
  struct Options {
    bool keep_io_types = true;

    static void Describe(OptionTable<Options>& table) {
      table.Add("keep_io_types", &Options::keep_io_types,
                "Keep the types of the model's float16 and bfloat16 inputs and outputs. If false, they become float.");
    }
  };
  static constexpr std::string_view kName = "fp32";
  static constexpr std::string_view kSummary = "Convert weights and arithmetic from float16 or bfloat16 to float.";

  static absl::Status Run(Model& model, const Options& options, PassContext& context) {
    Widening(model, context.report).Run(model.graph(), options.keep_io_types);
    return absl::OkStatus();
  }
};

}  // namespace

void AddFp32Pass(Registry& registry) { registry.Add<Fp32>(); }

}  // namespace ortopt
