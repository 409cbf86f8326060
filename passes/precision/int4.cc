// Weight-only quantization in blocks: MatMulNBits for products, GatherBlockQuantized for embeddings.
#include <algorithm>
#include <bit>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/tensor_ops.h"
#include "passes/dead_code.h"
#include "passes/precision/block_weights.h"
#include "passes/precision/importance.h"
#include "passes/precision/passes.h"
#include "passes/precision/weighted_nodes.h"

namespace ortopt {
namespace {

constexpr std::string_view kMatMulNBits = "com.microsoft.MatMulNBits";
constexpr std::string_view kGatherBlockQuantized = "com.microsoft.GatherBlockQuantized";

struct Int4Options : Exclusions {
  int64_t bits = 4;
  int64_t block_size = 32;
  bool symmetric = true;
  bool search = true;
  int64_t accuracy_level = 0;
  std::optional<bool> embeddings;

  static void Describe(OptionTable<Int4Options>& table) {
    table.Add("bits", &Int4Options::bits, "Bits for each weight: 4, or 8, which needs a newer runtime.");
    table.Add("block_size", &Int4Options::block_size, "Weights that share a scale: 16, 32, 64, 128 or 256.");
    table.Add("symmetric", &Int4Options::symmetric,
              "Store no zero points. With them the error is smaller, and the model a little larger.");
    table.Add("search", &Int4Options::search,
              "Choose each block's scale for least error. If false, the scale just spans the block.");
    table
        .Add("accuracy_level", &Int4Options::accuracy_level,
             "The least precision that the runtime may compute in: 0 the input's, 1 float, 2 float16, 3 bfloat16, "
             "4 int8, which is fastest on a CPU.")
        .AtLeast(0)
        .AtMost(4);
    table.Add("embeddings", &Int4Options::embeddings,
              "Whether to quantize embedding tables. By default they are if the target has the operator for it; true "
              "also raises an automatic target to a release that has.");
    DescribeExclusions(table);
  }

  absl::Status Check() const {
    if (bits != 4 && bits != 8) return absl::InvalidArgumentError(absl::StrCat("bits is ", bits, "; use 4 or 8"));
    if (block_size < 16 || block_size > kMaxBlockSize || !std::has_single_bit(static_cast<uint64_t>(block_size))) {
      return absl::InvalidArgumentError(absl::StrCat("block_size is ", block_size, "; use 16, 32, 64, 128 or 256"));
    }
    return absl::OkStatus();
  }
};

class BlockQuantization {
 public:
  BlockQuantization(const Int4Options& options, const Target& named_target)
      : options_(options), named_target_(named_target) {}

  Outcome Apply(const WeightedNode& weighted, Rewriter& rw) {
    if (weighted.node.Is("Gather")) return QuantizeLookup(weighted, rw);
    if (weighted.node.Is("com.microsoft.Attention")) return rw.Decline("Attention has no form with blocks of weights");
    if (weighted.weight.rows() * 2 < options_.block_size) return rw.Decline("most of each block would be padding");

    Value* product = AddProduct(weighted, options_.symmetric, rw);
    // Some releases load zero points that they then misread, so raising the target would not keep the result from them.
    if (const absl::Status status = named_target_.Accepts(*product->producer()); !status.ok() && !options_.symmetric) {
      Value* symmetric = AddProduct(weighted, true, rw);
      if (named_target_.Accepts(*symmetric->producer()).ok()) {
        rw.RemoveIfDead(std::exchange(product, symmetric)->producer());
        const std::string note = absl::StrCat("some weights are symmetric after all, since ", status.message());
        if (std::ranges::count(rw.report().notes, note) == 0) rw.report().notes.push_back(note);
      } else {
        rw.RemoveIfDead(symmetric->producer());
      }
    }
    product->producer()->name = weighted.node.name;
    return rw.Replace(weighted.node.output(), weighted.Finish(product, rw), SameShape::kByConstruction);
  }

  // Gives the codes that only a lookup reads the shape that it needs.
  void FoldReshapes(Model& model) const {
    for (const Node* reshape : reshapes_) {
      if (reshape->removed() || !reshape->input(0)->has_one_use()) continue;
      const Value& codes = *reshape->input(0);
      const TensorPtr table = Reshaped(codes.constant(), *reshape->GetInts("shape"));
      reshape->output()->ReplaceUsesWith(model.graph().AddInitializer(codes.name, table));
    }
    RemoveDeadCode(model);
  }

 private:
  struct Stored {
    Value* codes = nullptr;
    Value* scales = nullptr;
    Value* zeros = nullptr;
  };

  Value* AddProduct(const WeightedNode& weighted, bool symmetric, Rewriter& rw) {
    const Stored stored = Store(weighted.weight, symmetric, rw);
    Attributes attributes = {{"K", weighted.weight.rows()},
                             {"N", weighted.weight.columns()},
                             {"bits", options_.bits},
                             {"block_size", options_.block_size}};
    if (options_.accuracy_level != 0) attributes.push_back({"accuracy_level", options_.accuracy_level});
    return rw.Add(kMatMulNBits, {weighted.input, stored.codes, stored.scales, stored.zeros}, attributes);
  }

  // Tables are always symmetric: releases disagree on how their zero points are packed.
  Outcome QuantizeLookup(const WeightedNode& weighted, Rewriter& rw) {
    const Weight& table = weighted.weight;
    if (options_.embeddings == false) return Outcome::kNoMatch;
    if (table.rows() % options_.block_size != 0) return rw.Decline("its rows are not a whole number of blocks");
    // The codes keep the shape that MatMulNBits needs, so that an output layer that is tied to the table shares them.
    const Stored stored = Store(table, true, rw);
    Value* rows = rw.Add("Reshape", {stored.codes, rw.IntList({table.columns(), table.rows() * options_.bits / 8})});
    Attributes attributes = {{"block_size", options_.block_size}};
    if (options_.bits != 4) attributes.push_back({"bits", options_.bits});
    Value* result = rw.Add(kGatherBlockQuantized, {rows, weighted.input, stored.scales}, attributes);
    if (const absl::Status status = named_target_.Accepts(*result->producer()); !status.ok() && !options_.embeddings) {
      return rw.Decline("%s; set embeddings to true, or name a newer target", status.message());
    }
    reshapes_.push_back(rows->producer());
    return rw.Replace(weighted.node.output(), result, SameShape::kByConstruction);
  }

  // Once for each weight, however many nodes and branches read it.
  Stored Store(const Weight& weight, bool symmetric, Rewriter& rw) {
    Stored& stored = stored_[{weight.value, weight.transposed, symmetric}];
    if (stored.codes && !stored.codes->removed()) return stored;
    const std::string& name = weight.value->name;
    const BlockFormat format = {static_cast<int>(options_.bits), static_cast<int>(options_.block_size), symmetric,
                                options_.search, weight.value->dtype()};
    const TensorPtr matrix = weight.Matrix();
    const BlockTensors tensors =
        matrix ? QuantizeInBlocks(matrix, RowImportance(weight), format, name, kept_bytes_) : BlockTensors();
    stored.codes = rw.Constant(tensors.codes, absl::StrCat(name, "_Q", options_.bits));
    stored.scales = rw.Constant(tensors.scales, absl::StrCat(name, "_scales"));
    if (!symmetric) stored.zeros = rw.Constant(tensors.zeros, absl::StrCat(name, "_zero_points"));
    return stored;
  }

  const Int4Options& options_;
  const Target& named_target_;
  std::vector<const Node*> reshapes_;
  KeptBytes kept_bytes_ = std::make_shared<std::atomic<int64_t>>(0);
  absl::flat_hash_map<std::tuple<const Value*, bool, bool>, Stored> stored_;
};

struct Int4 {
  using Options = Int4Options;
  static constexpr std::string_view kName = "int4";
  static constexpr std::string_view kSummary =
      "Quantize the weights of MatMul, Gemm and embeddings to 4 or 8 bits, in blocks. This loses precision.";

  static absl::Status Run(Model& model, const Options& options, PassContext& context) {
    // For plain ONNX, fit-target spells the runtime's operators out afterwards, and the weights stay packed.
    ABSL_ASSIGN_OR_RETURN(const Target target, context.target.standard_only() ? Target::Resolve("ort", "", model)
                                                                              : absl::StatusOr<Target>(context.target));
    BlockQuantization quantization(options, target);
    ABSL_RETURN_IF_ERROR(QuantizeWeightedNodes(model, kName, options, target.Raised(), context.report,
                                               std::bind_front(&BlockQuantization::Apply, &quantization)));
    quantization.FoldReshapes(model);
    return absl::OkStatus();
  }
};

}  // namespace

void AddInt4Pass(Registry& registry) { registry.Add<Int4>(); }

}  // namespace ortopt
