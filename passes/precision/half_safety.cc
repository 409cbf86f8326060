#include "passes/precision/half_safety.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "graph/magnitude.h"
#include "passes/match.h"

namespace ortopt {
namespace {

constexpr double kSmallestNormalHalf = 0x1p-14;
// An activation of 4 would overflow.
constexpr double kMaxComputedSize = 16384;
// Even float keeps nothing of a score that is added to this, so it can only be a mask.
constexpr double kMinMaskSize = 1e8;
// A larger constant is a weight.
constexpr int64_t kMaxFixedElements = 1024;

class OpSet {
 public:
  explicit OpSet(std::string_view names) : names_(absl::StrSplit(names, ' ')) {}
  bool Has(const Node& node) const { return node.understood() && names_.contains(node.op().type); }

 private:
  absl::flat_hash_set<std::string_view> names_;
};

// These round nothing, so they gain from float16 only if their input is in it already.
bool OnlyMoves(const Node& node) {
  static const OpSet kOps(
      "ArgMax ArgMin Cast Compress Concat DepthToSpace Equal Expand Flatten Gather GatherElements GatherND Greater "
      "GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual NonZero Pad Reshape ScatterND Shape Size Slice "
      "SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where");
  return kOps.Has(node);
}

bool GivesWideResult(const Node& node) {
  static const OpSet kOps("CumSum Det Exp Pow Range ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare");
  const bool from_integers =
      node.Is("Cast") && IsInteger(node.input(0)->dtype()) && BitWidth(node.input(0)->dtype()) > 8;
  return kOps.Has(node) || from_integers || (node.Is("Mul") && node.input(0) == node.input(1));
}

// Whatever goes in, the result is of moderate size.
bool GivesBoundedResult(const Node& node) {
  static const OpSet kOps(
      "Atan Cos Erf GroupNormalization HardSigmoid InstanceNormalization LayerNormalization Log LpNormalization "
      "RMSNormalization Sigmoid Sign SimplifiedLayerNormalization Sin Softmax Softsign Tanh");
  return kOps.Has(node);
}

// These take coordinates or set quantization grids, sum inside, or would draw other random numbers.
bool NeedsFloat(const Node& node) {
  static const OpSet kOps(
      "AffineGrid Bernoulli DequantizeLinear DFT GridSample LpNormalization MaxRoiPool MeanVarianceNormalization "
      "Multinomial NegativeLogLikelihoodLoss OneHot QuantizeLinear RandomNormalLike RandomUniformLike ReduceLogSum "
      "ReduceLogSumExp RoiAlign SoftmaxCrossEntropyLoss STFT");
  return kOps.Has(node);
}

bool MagnifiesError(const Node& node) {
  static const OpSet kOps("Ceil Cos Floor Mod Round Sin Tan");
  return kOps.Has(node) || (node.Is("Cast") && IsInteger(node.output()->dtype()));
}

bool CanApplyMask(const Node& node) { return node.Is("Add") || node.Is("Sub") || node.Is("Where") || node.Is("Max"); }

bool IsLayer(const Node& node) {
  static const OpSet kOps("Conv ConvTranspose Einsum FusedMatMul Gemm MatMul");
  return kOps.Has(node);
}

// An input that is or was a float.
bool IsReal(const Value* value) {
  return value && (value->dtype() == DType::kFloat || value->dtype() == DType::kFloat16);
}

}  // namespace

HalfSafety::HalfSafety(const Model& model) {
  std::vector<const Node*> nodes;
  ForEachNode(model.graph(), [&](const Node& node) { nodes.push_back(&node); });
  for (const Node* node : std::views::reverse(nodes)) {
    const auto reaches = [&](const auto& values) {
      return std::ranges::any_of(node->outputs(), [&](const Value* value) { return values.contains(value); });
    };
    const bool shifts =
        (node->Is("Add") || node->Is("Sub")) && (node->input(0)->constant() || node->input(1)->constant());
    const bool scales = node->Is("Mul") || node->Is("Div") || node->Is("Neg");
    const bool to_scores = node->Is("Softmax") || node->Is("LogSoftmax") ||
                           ((OnlyMoves(*node) || CanApplyMask(*node)) && reaches(scores_));
    const bool to_angles = MagnifiesError(*node) || ((OnlyMoves(*node) || shifts || scales) && reaches(angles_));
    for (const Value* input : node->inputs()) {
      if (IsReal(input) && to_scores) scores_.insert(input);
      if (IsReal(input) && to_angles) angles_.insert(input);
    }
  }
}

HalfSafety::Estimate HalfSafety::EstimateOf(const Value& value) {
  const auto [entry, is_new] = estimates_.try_emplace(&value);
  Estimate& estimate = entry->second;
  if (is_new && value.constant()) {
    // The writer reports a weight that cannot be read.
    estimate.size = MeasureMagnitude(value.constant()).value_or(Magnitude()).largest;
    estimate.too_large = estimate.size > kLargestHalf;
    if (value.constant()->num_elements() <= kMaxFixedElements) estimate.kind = Estimate::kFixed;
  } else if (is_new) {
    estimate.from_caller = value.is_input();
  }
  return estimate;
}

bool HalfSafety::Fits(const Value& value) {
  const Estimate estimate = EstimateOf(value);
  return estimate.kind != Estimate::kWide && !estimate.too_large;
}

// A bias that is nearly zero may become zero. An epsilon or a factor may not.
bool HalfSafety::IsTooSmall(const Node& node, int slot) {
  const Value& input = *node.input(slot);
  const double size = EstimateOf(input).size;
  if (!input.constant() || size == 0 || size >= kSmallestNormalHalf) return false;
  const bool is_added = node.Is("Add") || node.Is("Sub") || (slot >= 2 && !OnlyMoves(node));
  return !is_added || (slot < 2 && UniformValue(*input.constant())) || input.constant()->num_elements() == 1;
}

// The input that is added to attention scores, or fills some of them.
std::optional<int> HalfSafety::FindMask(const Node& node) {
  if (!node.understood()) return std::nullopt;
  for (const std::string_view name : {"attention_bias", "attn_mask"}) {
    const std::optional<int> slot = node.op().signature->FindInput(name);
    if (slot && IsReal(node.input(*slot))) return slot;
  }
  const int first = node.Is("Where") ? 1 : 0;
  if (!CanApplyMask(node) || !scores_.contains(node.output()) || std::ssize(node.inputs()) != first + 2) {
    return std::nullopt;
  }
  for (const int slot : {first + 1, first}) {
    const Estimate mask = EstimateOf(*node.input(slot));
    const Estimate scores = EstimateOf(*node.input(2 * first + 1 - slot));
    const bool looks_like_mask =
        mask.kind == Estimate::kWide || mask.too_large || (mask.from_caller && node.output()->rank() > 2);
    if (looks_like_mask && scores.kind == Estimate::kData && !scores.too_large && !scores.from_caller) return slot;
  }
  return std::nullopt;
}

HalfSafety::Estimate HalfSafety::Propagate(const Node& node, std::optional<int> mask_slot) {
  if (GivesBoundedResult(node) || !node.understood()) return {};
  Estimate result = {.kind = Estimate::kFixed, .size = 0};
  bool any_real = false;
  bool any_too_small = false;
  const auto join = [&](const Value* value) {
    if (!IsReal(value)) return;
    const Estimate estimate = EstimateOf(*value);
    any_real = true;
    result.kind = std::max(result.kind, estimate.kind);
    result.size = std::max(result.size, estimate.size);
    result.too_large |= estimate.too_large;
    result.from_caller |= estimate.from_caller && OnlyMoves(node) && !node.Is("Concat") && !node.Is("Where");
  };
  for (int slot = 0; slot < std::ssize(node.inputs()); ++slot) {
    if (slot != mask_slot && !(node.Is("Clip") && slot > 0)) join(node.input(slot));
    any_too_small |= IsReal(node.input(slot)) && IsTooSmall(node, slot);
  }
  for (const Graph* subgraph : node.Subgraphs()) std::ranges::for_each(subgraph->outputs(), join);

  if (const auto* fill = node.Is("ConstantOfShape") ? node.Get<TensorPtr>("value") : nullptr) {
    result.size = MeasureMagnitude(*fill).value_or(Magnitude()).largest;
    result.too_large = result.size > kLargestHalf;
    any_too_small = result.size > 0 && result.size < kSmallestNormalHalf;
  } else if (!any_real) {
    const bool is_mask = node.Is("ConstantOfShape") || (node.Is("Cast") && node.input(0)->dtype() == DType::kBool);
    result = {.kind = is_mask || GivesWideResult(node) ? Estimate::kFixed : Estimate::kData};
  } else if (node.Is("Mul") || (node.Is("Div") && SingleNumber(node.input(1)).value_or(0) != 0)) {
    const double factor = EstimateOf(*node.input(1)).size;
    result.size = EstimateOf(*node.input(0)).size * (node.Is("Mul") ? factor : 1 / factor);
    result.too_large = result.size > kMaxComputedSize;
  } else if (!result.too_large && (IsLayer(node) || node.Is("Div"))) {
    result.size = 1;
  } else if (result.kind == Estimate::kData && !OnlyMoves(node)) {
    result.size = std::max(result.size, 1.0);
  }
  if (GivesWideResult(node) || any_too_small) result.kind = Estimate::kWide;
  return result;
}

HalfVerdict HalfSafety::Judge(const Node& node) {
  if (node.Is("Constant")) return {};
  const std::optional<int> mask_slot = FindMask(node);
  // However small, a table that is looked up is a weight.
  if (node.Is("Gather") && node.input(0)->constant() && IsReal(node.input(0)) && node.input(0)->rank() > 1) {
    EstimateOf(*node.input(0));
    estimates_[node.input(0)].kind = Estimate::kData;
  }

  HalfVerdict verdict;
  for (int slot = 0; slot < std::ssize(node.inputs()); ++slot) {
    const Value* input = node.input(slot);
    if (!IsReal(input)) continue;
    const Estimate estimate = EstimateOf(*input);
    if (slot == mask_slot && (!estimate.too_large || estimate.size >= kMinMaskSize)) {
      if (estimate.too_large || estimate.from_caller) verdict.mask_slot = slot;
    } else if (input->constant() && (estimate.too_large || IsTooSmall(node, slot))) {
      verdict.misfit = input;
      verdict.objection =
          absl::StrCat("float16 cannot hold '", input->name, "', whose largest magnitude is ", estimate.size);
    } else if (!Fits(*input) && !verdict.misfit) {
      verdict.objection = absl::StrCat("'", input->name, "' needs the range or the digits of float");
    }
    const bool is_weight = input->constant() && estimate.kind == Estimate::kData;
    verdict.use_half |=
        OnlyMoves(node) ? input->dtype() == DType::kFloat16 || is_weight : estimate.kind == Estimate::kData;
  }

  const Estimate result = Propagate(node, verdict.objection.empty() ? mask_slot : std::nullopt);
  const bool gives_angle = std::ranges::any_of(node.outputs(), [&](Value* value) { return angles_.contains(value); });
  for (const Value* output : node.outputs()) {
    if (IsReal(output)) estimates_[output] = result;
  }
  if (!verdict.use_half && !verdict.misfit) return {};
  if (verdict.objection.empty() && (NeedsFloat(node) || GivesWideResult(node) || result.too_large)) {
    verdict.objection = "it needs the range or the digits of float";
  } else if (verdict.objection.empty() && !OnlyMoves(node) &&
             (MagnifiesError(node) ? node.input(0)->dtype() == DType::kFloat
                                   : gives_angle && node.op().traits.elementwise)) {
    verdict.objection = "its rounding would be magnified";
  }
  verdict.use_half = verdict.objection.empty();
  return verdict;
}

}  // namespace ortopt
