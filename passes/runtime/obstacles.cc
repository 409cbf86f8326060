// The limits here are those that no registry shows. They were found by running the releases, except those of CUDA,
// which were read from its source.
#include "passes/runtime/obstacles.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "passes/runtime/kernels.h"

namespace ortopt {
namespace {

using enum Obstacle::Kind;

constexpr Releases kAll = Releases::All();

class Findings {
 public:
  explicit Findings(const Runtimes& runtimes) : runtimes_(runtimes) {}

  bool cpu() const { return runtimes_.cpu; }
  bool cuda() const { return runtimes_.cuda; }
  bool Concerns(Releases releases) const { return !(releases & runtimes_.releases).empty(); }
  void Add(Obstacle::Kind kind, Releases releases, std::string_view reason) {
    if (Concerns(releases)) obstacles.push_back({kind, releases & runtimes_.releases, std::string(reason)});
  }

  std::vector<Obstacle> obstacles;

 private:
  const Runtimes& runtimes_;
};

// Stands for an absent input, and for one of unknown rank.
const Shape kNoShape;

const Shape& ShapeOf(const Value* value) { return value && value->shape() ? *value->shape() : kNoShape; }

void RequireRank(const Node& node, int least, int most, std::string_view reason, Findings& found) {
  const std::optional<int> rank = node.input(0)->rank();
  if (!rank) {
    found.Add(kUnproved, kAll, absl::StrCat(reason, ", and this rank is unknown"));
  } else if (*rank < least || *rank > most) {
    found.Add(kFails, kAll, reason);
  }
}

// Records that `shape` is not proved to be `wanted`.
void RequireShape(std::span<const Dim> shape, std::span<const Dim> wanted, Obstacle::Kind kind, Releases releases,
                  std::string_view reason, Findings& found) {
  if (std::ranges::equal(shape, wanted)) return;
  const bool may_fit = std::ranges::equal(shape, wanted, [](Dim a, Dim b) { return !ProvedDifferent(a, b); });
  found.Add(may_fit || shape.empty() || wanted.empty() ? kUnproved : kind, releases, reason);
}

std::span<const Dim> Last(std::span<const Dim> dims, size_t count) { return dims.last(std::min(count, dims.size())); }

void CheckGelu(const Node& node, Findings& found) {
  if (found.cuda()) RequireRank(node, 1, INT32_MAX, "rejects rank 0 in Gelu on CUDA", found);
}

void CheckGeluWithBias(const Node& node, Findings& found) {
  RequireRank(node, 1, INT32_MAX, absl::StrCat("rejects rank 0 in ", node.op().type), found);
  if (!node.input(1)) return;
  RequireShape(ShapeOf(node.input(1)), Last(ShapeOf(node.input(0)), 1), kFails, kAll,
               "needs a GELU's bias to be as long as the last dimension", found);
}

// Older kernels compare only the number of elements, so a scale of another shape may be applied along the wrong axis.
void CheckNorm(const Node& node, Findings& found) {
  const Shape& shape = ShapeOf(node.input(0));
  const std::optional<int> axis = NormalizeAxis(node.GetInt("axis").value_or(-1), static_cast<int>(shape.size()));
  const auto without_leading_ones = [](std::span<const Dim> dims) {
    while (dims.size() > 1 && dims.front() == Dim(1)) dims = dims.subspan(1);
    return dims;
  };
  if (!axis) return;
  for (const Value* operand : node.inputs().subspan(1)) {
    if (!operand) continue;
    RequireShape(without_leading_ones(ShapeOf(operand)), without_leading_ones(std::span(shape).subspan(*axis)), kWrong,
                 Releases::Before(24), "does not broadcast a norm's scale or bias", found);
  }
}

void CheckRmsNormalization(const Node& node, Findings& found) {
  if (node.input(1) && node.input(0)->dtype() != node.input(1)->dtype()) {
    found.Add(kUnproved, kAll, "has no RMSNormalization whose input and scale differ in type");
  }
}

void CheckSkipNorm(const Node& node, Findings& found) {
  RequireRank(node, 2, 3, "needs rank 2 or 3 in a skip norm", found);
  const Shape& shape = ShapeOf(node.input(0));
  std::span<const Dim> skip = ShapeOf(node.input(1));
  if (skip.size() == 3 && skip.front() == Dim(1)) skip = skip.subspan(1);
  RequireShape(skip, Last(shape, std::max<size_t>(skip.size(), 2)), kUnproved, kAll,
               "broadcasts a norm's skip input only over the batch", found);
  if (node.Is("com.microsoft.SkipSimplifiedLayerNormalization") && node.FindInput("bias")) {
    found.Add(kWrong, Releases::Before(20), "ignores the bias of SkipSimplifiedLayerNormalization");
  }
}

void CheckRotary(const Node& node, Findings& found) {
  if (node.input(0)->rank() == 4) found.Add(kFails, Releases::Before(17), "rejects rank 4 in RotaryEmbedding");
  const Shape& positions = ShapeOf(node.input(1));
  const Shape& shape = ShapeOf(node.input(0));
  if (positions.size() == 2 && positions[0] == Dim(1) && !shape.empty() && shape[0] != Dim(1)) {
    found.Add(kUnproved, kAll, "does not broadcast the positions of RotaryEmbedding over the batch");
  }
}

void CheckAttentionBias(const Node& node, Findings& found) {
  const Shape& bias = ShapeOf(node.FindInput("attention_bias"));
  const Shape& query = ShapeOf(node.input(0));
  if (bias.size() != 4 || query.empty()) return;
  const bool over_heads = bias[1] == Dim(1) && node.GetInt("num_heads") != 1;
  const bool over_batch = bias[0] == Dim(1) && query[0] != Dim(1);
  if (over_heads) found.Add(kFails, Releases::Before(20), "does not broadcast attention_bias over the heads");
  if (over_heads && bias[0] != Dim(1)) {
    found.Add(kWrong, Releases::Between(20, 20), "broadcasts attention_bias wrongly over the heads");
  }
  if (over_batch) found.Add(kWrong, Releases::Before(20), "broadcasts attention_bias wrongly over the batch");
}

void CheckPackedAttention(const Node& node, Findings& found) {
  if (!node.FindInput("bias")) found.Add(kFails, kAll, "crashes on an Attention without bias");
  if (node.FindInput("past") && node.FindInput("attention_bias")) {
    found.Add(kFails, kAll, "rejects an Attention with both past and attention_bias");
  }
  CheckAttentionBias(node, found);
}

void CheckMultiHeadAttention(const Node& node, Findings& found) {
  if (found.cuda() && node.GetInt("unidirectional") != 0) {
    found.Add(kUnproved, Releases::Before(kFirstUnidirectionalOnCuda), "may reject 'unidirectional' on CUDA");
  }
  const Shape& query = ShapeOf(node.input(0));
  const Shape& key = ShapeOf(node.input(1));
  const bool may_cross = query.size() == 3 && key.size() >= 3 && key[key.size() == 4 ? 2 : 1] != query[1];
  if (found.cpu() && may_cross && ShapeOf(node.FindInput("key_padding_mask")).size() > 1) {
    found.Add(kWrong, Releases::Before(21), "misreads key_padding_mask where keys and queries differ in number");
  }
  if (node.FindInput("past_key") && !node.output(1)) {
    found.Add(kUnproved, kAll, "drops the past of a MultiHeadAttention that has no present outputs");
  }
  if (node.FindInput("past_key") && ShapeOf(node.input(1)).size() == 4) {
    found.Add(kWrong, Releases::Before(19), "drops the past of a MultiHeadAttention whose key has rank 4");
  }
  CheckAttentionBias(node, found);
}

void CheckGroupQueryAttention(const Node& node, Findings& found) {
  const Shape& query = ShapeOf(node.input(0));
  const bool one_token = query.size() == 3 && query[1] == Dim(1);
  if (found.cpu() && node.FindInput("past_key") && !one_token) {
    found.Add(kWrong, Releases::Before(20), "is wrong for several tokens after a past in GroupQueryAttention");
  }
  if (node.GetInt("local_window_size") > 0) {
    found.Add(kWrong, Releases::Before(24), "lets the window of GroupQueryAttention see one key too many");
  }
}

void CheckMatMulNBits(const Node& node, Findings& found) {
  const int64_t bits = node.GetInt("bits").value_or(0);
  const int64_t block_size = node.GetInt("block_size").value_or(0);
  if (block_size < 16 || block_size > 256 || !std::has_single_bit(static_cast<uint64_t>(block_size))) {
    found.Add(block_size == 512 ? kWrong : kFails, block_size == 512 ? Releases::Before(32) : kAll,
              "needs a block size of 16, 32, 64, 128 or 256 in MatMulNBits");
    return;
  }
  const bool int8_activations = node.GetInt("accuracy_level") == 4;
  const int first_release = bits != 8 ? 24 : int8_activations ? 22 : 23;
  if (bits != 4) {
    found.Add(kFails, bits == 2 || bits == 8 ? Releases::Before(first_release) : kAll,
              absl::StrCat("has no MatMulNBits of ", bits, " bits"));
  }
  const Value* zero_points = node.FindInput("zero_points");
  const bool packed = zero_points && zero_points->dtype() == DType::kUint8;
  if (packed && (node.GetInt("K").value_or(0) - 1) / block_size % 2 == 0) {
    found.Add(kWrong, Releases::Before(17), "packs MatMulNBits' zero points differently for an odd number of blocks");
  }
  if (found.cpu() && bits != 4 && (node.FindInput("g_idx") || (zero_points && !packed))) {
    found.Add(kFails, bits == 2 ? Releases::Before(27) : kAll,
              absl::StrCat("has no g_idx or float zero points in MatMulNBits of ", bits, " bits"));
  }
  if (packed && node.FindInput("g_idx")) found.Add(kWrong, kAll, "ignores packed zero points beside g_idx");
  if (int8_activations && node.input(0)->dtype() == DType::kFloat16) {
    found.Add(kWrong, Releases::Between(19, 19), "is wrong for float16 MatMulNBits at accuracy level 4");
  }
  if (found.cuda() && node.FindInput("bias")) found.Add(kUnproved, kAll, "may reject the bias of MatMulNBits on CUDA");
}

void CheckRecurrence(const Node& node, Findings& found) {
  if (node.GetInt("layout") > 0) found.Add(kFails, kAll, "rejects a recurrent operator with layout 1");
}

void CheckDft(const Node& node, Findings& found) {
  if (node.GetInt("inverse") > 0 && node.GetInt("onesided") > 0) {
    found.Add(kFails, Releases::Before(25), "has no inverse of a one-sided DFT");
  }
}

void CheckScatter(const Node& node, Findings& found) {
  const std::string_view reduction = node.GetString("reduction");
  if (node.input(0)->dtype() == DType::kFloat16 && !reduction.empty() && reduction != "none") {
    found.Add(kUnproved, kAll, absl::StrCat("may reject a reduction of float16 in ", node.op().type));
  }
}

using Check = void (*)(const Node&, Findings&);

Check CheckFor(const Op& op) {
  static const auto& checks = *new absl::flat_hash_map<std::string_view, Check>{
      {"DFT", CheckDft},
      {"GRU", CheckRecurrence},
      {"Gelu", CheckGelu},
      {"LSTM", CheckRecurrence},
      {"RNN", CheckRecurrence},
      {"LayerNormalization", CheckNorm},
      {"RMSNormalization", CheckRmsNormalization},
      {"ScatterElements", CheckScatter},
      {"ScatterND", CheckScatter},
      {"SimplifiedLayerNormalization", CheckNorm},
      {"com.microsoft.Attention", CheckPackedAttention},
      {"com.microsoft.BiasGelu", CheckGeluWithBias},
      {"com.microsoft.FastGelu", CheckGeluWithBias},
      {"com.microsoft.Gelu", CheckGelu},
      {"com.microsoft.GroupQueryAttention", CheckGroupQueryAttention},
      {"com.microsoft.MatMulNBits", CheckMatMulNBits},
      {"com.microsoft.MultiHeadAttention", CheckMultiHeadAttention},
      {"com.microsoft.RotaryEmbedding", CheckRotary},
      {"com.microsoft.SkipLayerNormalization", CheckSkipNorm},
      {"com.microsoft.SkipSimplifiedLayerNormalization", CheckSkipNorm},
  };
  const auto found = checks.find(op.name);
  return found == checks.end() ? nullptr : found->second;
}

// Returns the releases that do not know the node.
Releases CheckFeatures(const Node& node, Findings& found) {
  Releases lacking;
  for (const ContribFeature& feature : FeaturesOf(node.op())) {
    const Releases releases = Releases::Before(feature.first_release);
    if (!found.Concerns(releases) || !Uses(node, feature)) continue;
    lacking = lacking | releases;
    found.Add(kUnknownOperator, releases,
              feature.part.empty() ? absl::StrCat("has no ", feature.op)
                                   : absl::StrCat("has no '", feature.part, "' in ", feature.op));
  }
  return lacking;
}

std::string DescribeMissingKernel(const Node& node) {
  std::vector<std::string_view> names;
  for (const Value* value : node.inputs().empty() ? node.outputs() : node.inputs()) {
    if (!value || value->dtype() == DType::kUnknown || std::ranges::count(names, Name(value->dtype())) > 0) continue;
    names.push_back(Name(value->dtype()));
  }
  const Model& model = node.graph().model();
  return absl::StrCat("has no CPU kernel for ", node.op().name, names.empty() ? "" : " of ",
                      absl::StrJoin(names, " and "),
                      node.op().signature->is_contrib ? "" : absl::StrCat(" at opset ", model.opset(node.op().domain)));
}

void CheckKernels(const Node& node, const Runtimes& runtimes, Releases unknown, Findings& found) {
  const DType dtype = node.input(0) ? node.input(0)->dtype() : DType::kUnknown;
  if (!runtimes.cpu && HasFusedCudaKernel(node.op(), dtype)) return;
  const int64_t opset = node.graph().model().opset(node.op().domain);
  const Releases unproved = runtimes.releases - unknown - RunsOnCpu(node, opset, Functions::kOfFloat);
  if (unproved.empty()) return;
  // CUDA falls back to the CPU, and has kernels of its own that we do not list.
  const Releases missing = runtimes.cpu ? unproved - RunsOnCpu(node, opset, Functions::kOfAnyType) : Releases();
  found.Add(kNoKernel, missing, DescribeMissingKernel(node));
  found.Add(kUnproved, unproved - missing, DescribeMissingKernel(node));
}

}  // namespace

std::vector<Obstacle> FindObstacles(const Node& node, const Runtimes& runtimes) {
  if (!node.op().signature || node.Is("Constant")) return {};  // A Constant becomes an initializer on loading.
  Findings found(runtimes);
  const Releases unknown = CheckFeatures(node, found);
  if (!node.understood()) return std::move(found.obstacles);
  CheckKernels(node, runtimes, unknown, found);
  const Check check = CheckFor(node.op());
  // A node in a function body is not inferred, so nothing has made sure of its inputs.
  if (check && node.input(0) && node.input(0)->dtype() != DType::kUnknown) {
    check(node, found);
  } else if (check) {
    found.Add(kUnproved, kAll, absl::StrCat("may have no ", node.op().name, " for an input of unknown type"));
  }
  std::ranges::stable_sort(found.obstacles, {}, &Obstacle::kind);
  return std::move(found.obstacles);
}

std::optional<Obstacle> WorstObstacle(const Node& node, const Runtimes& runtimes) {
  std::vector<Obstacle> obstacles = FindObstacles(node, runtimes);
  if (obstacles.empty() || obstacles.front().kind == kUnproved) return std::nullopt;
  return std::move(obstacles.front());
}

}  // namespace ortopt
