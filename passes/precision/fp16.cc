// Converts a model from float to float16, wherever half_safety.h and the target allow.
#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/str_format.h"
#include "graph/infer.h"
#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/precision/exclusions.h"
#include "passes/precision/half_safety.h"
#include "passes/precision/passes.h"
#include "passes/precision/retyper.h"
#include "passes/runtime/kernels.h"

namespace ortopt {
namespace {

constexpr DType kHalf = DType::kFloat16;

struct Fp16Options : Exclusions {
  bool keep_io_types = true;

  static void Describe(OptionTable<Fp16Options>& table) {
    table.Add("keep_io_types", &Fp16Options::keep_io_types,
              "Keep the model's float inputs and outputs in float. If false, they become float16.");
    DescribeExclusions(table);
  }
};

TensorPtr LimitedMask(const TensorPtr& mask) {
  return Mapped(DType::kFloat, {mask}, [](auto in, std::byte* out, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      float value = 0;
      std::memcpy(&value, in[0] + i * sizeof(value), sizeof(value));
      value = std::clamp(value, -kHalfMaskLimit, kHalfMaskLimit);
      std::memcpy(out + i * sizeof(value), &value, sizeof(value));
    }
  });
}

class HalfConversion {
 public:
  HalfConversion(Model& model, const Fp16Options& options, PassContext& context)
      : model_(model), options_(options), context_(context), retyper_(model), safety_(model) {}

  void Run() {
    Graph& graph = model_.graph();
    for (Value* input : graph.inputs()) {
      if (!options_.keep_io_types && input->dtype() == DType::kFloat && !input->initializer()) {
        Retyper::RetypeInput(*input, kHalf);
      }
    }
    ConvertNodes(graph);
    retyper_.Restore(graph.sink());
    for (int slot = 0; slot < std::ssize(graph.outputs()) && !options_.keep_io_types; ++slot) {
      if (graph.outputs()[slot]->dtype() == DType::kFloat) retyper_.RetypeOutput(graph, slot, kHalf);
    }
    retyper_.RemoveIdleNodes();
    AddNotes();
  }

 private:
  void ConvertNodes(Graph& graph) {
    for (Node& node : graph.nodes()) {
      const auto subgraphs = node.Subgraphs();
      const bool excluded = options_.Excludes(node);
      // What a loop carries stays in float, since it is often a running sum.
      if (!subgraphs.empty()) retyper_.Restore(node);
      for (Graph* subgraph : subgraphs) {
        excluded_depth_ += excluded || !node.understood();
        ConvertNodes(*subgraph);
        excluded_depth_ -= excluded || !node.understood();
      }
      const HalfVerdict verdict = safety_.Judge(node);
      if (verdict.misfit && verdict.misfit->constant()->num_elements() > 1) misfits_.push_back(verdict.misfit);
      if (!verdict.objection.empty()) Decline(node, verdict.objection);
      if (!subgraphs.empty()) {
        ConvertResults(node);
      } else if (!verdict.use_half || excluded || excluded_depth_ > 0 || !TryHalf(node, verdict)) {
        KeepFloat(node);
      }
      if (node.stale()) InferNode(node).IgnoreError();  // Validation reports a defect after the pass.
    }
  }

  // Cast and Shape read any type as it is.
  void KeepFloat(Node& node) {
    if (!node.Is("Cast") && !node.Is("Shape") && !node.Is("Size")) retyper_.Restore(node);
  }

  // An If gives float16 where its branches do.
  void ConvertResults(Node& node) {
    const auto subgraphs = node.Subgraphs();
    for (int slot = 0; node.Is("If") && slot < std::ssize(node.outputs()); ++slot) {
      const std::array results = {subgraphs[0]->outputs()[slot], subgraphs[1]->outputs()[slot]};
      const auto is_half = [](const Value* value) { return value->dtype() == kHalf; };
      const auto can_be_half = [&](const Value* value) {
        return retyper_.Original(*value) == DType::kFloat &&
               (is_half(value) || (value->constant() && safety_.Fits(*value)));
      };
      const bool half = std::ranges::any_of(results, is_half) && std::ranges::all_of(results, can_be_half);
      for (Graph* branch : subgraphs) {
        if (retyper_.Original(*branch->outputs()[slot]) != DType::kFloat) continue;
        retyper_.RetypeOutput(*branch, slot, half ? kHalf : DType::kFloat);
      }
    }
    if (node.Is("If")) return;
    for (Graph* subgraph : subgraphs) retyper_.Restore(subgraph->sink());
  }

  bool TryHalf(Node& node, const HalfVerdict& verdict) {
    if (!CanRetype(node)) return false;
    if (node.Is("Cast")) return TryHalfCast(node);
    const std::vector<Value*> inputs = InputsOf(node);
    const Target& target = context_.target;
    if (node.op().signature->is_contrib && target.includes_cuda() && !HasFusedCudaKernel(node.op(), kHalf)) {
      return Decline(node, "CUDA is not known to have it for float16");
    }
    if (!GiveHalfInputs(node, inputs, verdict.mask_slot)) return false;
    const auto check = [&] {
      const absl::Status inferred = InferNode(node);
      return inferred.ok() ? target.Accepts(node) : inferred;
    };
    if (const absl::Status in_half = check(); !in_half.ok()) {
      retyper_.Restore(node, inputs);
      // An objection that holds in float too is no reason to stay there.
      if (check() != in_half) return Decline(node, in_half.message());
      GiveHalfInputs(node, inputs, verdict.mask_slot);
    }
    if (const auto* fill = node.Get<float>("mask_filter_value"); fill && *fill < -kHalfMaskLimit) {
      node.SetAttribute({"mask_filter_value", -kHalfMaskLimit});
    }
    ++context_.report.applied["float16"];
    return true;
  }

  // False if the operator takes none of them in float16.
  bool GiveHalfInputs(Node& node, const std::vector<Value*>& inputs, std::optional<int> mask_slot) {
    bool any = false;
    for (int slot = 0; slot < std::ssize(inputs); ++slot) {
      Value* input = inputs[slot];
      if (!input || retyper_.Original(*input) != DType::kFloat) continue;
      const bool half = Admits(node, slot, kHalf) && node.op().signature->input(slot)->name != "roi";
      if (half && slot == mask_slot) input = LimitMask(input);
      node.SetInput(slot, retyper_.As(input, half ? kHalf : DType::kFloat));
      any |= half;
    }
    return any;
  }

  // A Cast from float16 to float now stays in float16, and so becomes idle.
  static bool TryHalfCast(Node& node) {
    if (node.input(0)->dtype() != kHalf || node.output()->dtype() != DType::kFloat) return false;
    node.SetAttribute({"to", static_cast<int64_t>(kHalf)});
    return true;
  }

  Value* LimitMask(Value* mask) {
    Value*& limited = limited_masks_[mask];
    if (limited) return limited;
    if (const TensorPtr tensor = LimitedMask(mask->constant())) return limited = retyper_.Constant(tensor, *mask);
    Value* floats = retyper_.As(mask, DType::kFloat);
    if (model_.opset() < 11) {
      return limited = retyper_.Derive(floats, "Clip", {floats}, {{"min", -kHalfMaskLimit}, {"max", kHalfMaskLimit}});
    }
    const auto bound = [&](double value) {
      return retyper_.Constant(TensorFromDoubles(DType::kFloat, {}, {{value}}), *mask);
    };
    return limited = retyper_.Derive(floats, "Clip", {floats, bound(-kHalfMaskLimit), bound(kHalfMaskLimit)});
  }

  bool Decline(const Node& node, std::string_view reason) {
    context_.report.declined.push_back({"float16", node.Describe(), std::string(reason)});
    return false;
  }

  void AddNotes() {
    PassReport& report = context_.report;
    if (!limited_masks_.empty()) {
      report.notes.push_back(absl::StrFormat("attention masks are limited to %g, to stay finite", -kHalfMaskLimit));
    }
    if (misfits_.empty()) return;
    const size_t others = absl::flat_hash_set<const Value*>(misfits_.begin(), misfits_.end()).size() - 1;
    report.notes.push_back(absl::StrFormat("kept in float, since float16 cannot hold it: '%s'%s", misfits_[0]->name,
                                           others == 0 ? "" : absl::StrFormat(", and %d more", others)));
  }

  Model& model_;
  const Fp16Options& options_;
  PassContext& context_;
  Retyper retyper_;
  HalfSafety safety_;
  int excluded_depth_ = 0;
  absl::flat_hash_map<const Value*, Value*> limited_masks_;
  std::vector<const Value*> misfits_;
};

struct Fp16 {
  using Options = Fp16Options;
  static constexpr std::string_view kName = "fp16";
  static constexpr std::string_view kSummary =
      "Convert weights and arithmetic from float to float16, but for what would overflow. This loses precision.";

  static absl::Status Run(Model& model, const Options& options, PassContext& context) {
    options.NoteUnmatched(model, context.report);
    HalfConversion(model, options, context).Run();
    return absl::OkStatus();
  }
};

}  // namespace

void AddFp16Pass(Registry& registry) { registry.Add<Fp16>(); }

}  // namespace ortopt
