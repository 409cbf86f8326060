#include "passes/runtime/kernels.h"

#include <algorithm>
#include <array>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace ortopt {
namespace {

using enum DType;

constexpr int kOpenRange = 999;  // The last opset of a kernel that no later one replaces.

struct KernelRow {
  std::string_view op;
  int first_opset;
  int last_opset;
  int first_release;
  int last_release;
  // "0=float,double out1=float": the types at each input or output where the kernel takes fewer than the signature
  // does. Or "function".
  std::string_view types;
};

// NOLINTBEGIN(modernize-avoid-c-arrays): the included files decide the sizes.
constexpr KernelRow kCpuKernels[] = {
#include "passes/runtime/cpu_kernels.inc"
};

constexpr ContribFeature kFeatures[] = {
#include "passes/runtime/contrib_features.inc"
};
// NOLINTEND(modernize-avoid-c-arrays)

constexpr DTypeSet kFloatAndHalf = {kFloat, kFloat16};
constexpr DTypeSet kIeeeFloats = {kFloat, kFloat16, kDouble};
constexpr DTypeSet kAllFloats = {kFloat, kFloat16, kDouble, kBfloat16};

// Only the types that the oldest release with the operator already had.
constexpr auto kFusedCudaKernels = std::to_array<std::pair<std::string_view, DTypeSet>>({
    {"Gelu", kFloatAndHalf},
    {"LayerNormalization", kAllFloats},
    {"SimplifiedLayerNormalization", kAllFloats},
    {"com.microsoft.Attention", kFloatAndHalf},
    {"com.microsoft.BiasGelu", kAllFloats},
    {"com.microsoft.EmbedLayerNormalization", kFloatAndHalf},
    {"com.microsoft.FastGelu", {kFloat, kFloat16, kBfloat16}},
    {"com.microsoft.FusedMatMul", kAllFloats},
    {"com.microsoft.Gelu", kIeeeFloats},
    {"com.microsoft.GroupQueryAttention", {kFloat16}},
    {"com.microsoft.MatMulNBits", kFloatAndHalf},
    {"com.microsoft.MultiHeadAttention", kFloatAndHalf},
    {"com.microsoft.QuickGelu", kIeeeFloats},
    {"com.microsoft.RotaryEmbedding", kFloatAndHalf},
    {"com.microsoft.SkipLayerNormalization", kFloatAndHalf},
    {"com.microsoft.SkipSimplifiedLayerNormalization", kFloatAndHalf},
});

// The operator in a function's body whose kernels decide which types the function runs for.
struct FunctionCore {
  std::string_view function;
  std::string_view op;
};
constexpr auto kFunctionCores = std::to_array<FunctionCore>({
    {"Attention", "Softmax"},
    {"Bernoulli", "RandomUniformLike"},
    {"CastLike", "Cast"},
    {"GreaterOrEqual", "Greater"},
    {"HardSwish", "HardSigmoid"},
    {"LessOrEqual", "Less"},
    {"LogSoftmax", "Exp"},
    {"Relu", "Max"},
    {"Softmax", "Exp"},
    {"Swish", "Sigmoid"},
});

// For float16 at opset 18 and later, 1.16 expands these into bodies that it then rejects.
constexpr auto kMisexpandedInHalf =
    std::to_array<std::string_view>({"LayerNormalization", "LogSoftmax", "ReduceL1", "ReduceL2", "ReduceLogSum",
                                     "ReduceLogSumExp", "ReduceSumSquare", "Softmax"});

// Activations that have kernels for few types, and whose bodies the runtime fails to expand from opset 19 on.
constexpr auto kExpandedUpTo18 = std::to_array<std::string_view>(
    {"Elu", "HardSigmoid", "LeakyRelu", "Mish", "PRelu", "Relu", "Selu", "Softplus", "Softsign", "ThresholdedRelu"});

struct Place {
  bool is_output = false;
  int slot = 0;
};

struct Kernel {
  const KernelRow* row;
  Releases releases;
  bool is_function;
  std::vector<std::pair<Place, DTypeSet>> limits;
};

using TypeAt = absl::FunctionRef<DType(Place)>;

Kernel Parse(const KernelRow& row) {
  Kernel kernel{&row, Releases::Between(row.first_release, row.last_release), row.types == "function"};
  for (const std::string_view word : absl::StrSplit(row.types, ' ')) {
    auto [where, names] = std::pair<std::string_view, std::string_view>(absl::StrSplit(word, '='));
    Place place{.is_output = absl::ConsumePrefix(&where, "out")};
    if (!absl::SimpleAtoi(where, &place.slot)) continue;
    DTypeSet& dtypes = kernel.limits.emplace_back(place, DTypeSet()).second;
    for (const std::string_view name : absl::StrSplit(names, ',')) dtypes.Insert(DTypeNamed(name).value_or(kUnknown));
  }
  return kernel;
}

// Parsed on first use, by each thread for itself so that no lookup takes a lock.
std::span<const Kernel> KernelsOf(std::string_view op) {
  thread_local absl::flat_hash_map<std::string, std::vector<Kernel>> cache;
  const auto [entry, is_new] = cache.try_emplace(op);
  if (is_new) {
    for (const KernelRow& row : std::ranges::equal_range(kCpuKernels, op, {}, &KernelRow::op)) {
      entry->second.push_back(Parse(row));
    }
  }
  return entry->second;
}

Releases MatchKernels(std::string_view op, int64_t opset, TypeAt type_at, bool functions = false) {
  const auto fits = [&](const auto& limit) {
    const DType dtype = type_at(limit.first);
    return dtype == kUnknown || limit.second.Contains(dtype);
  };
  Releases releases;
  for (const Kernel& kernel : KernelsOf(op)) {
    if (opset < kernel.row->first_opset || opset > kernel.row->last_opset || kernel.is_function != functions) continue;
    if (std::ranges::all_of(kernel.limits, fits)) releases = releases | kernel.releases;
  }
  return releases;
}

Releases MatchKernelsOrCasts(std::string_view op, int64_t opset, TypeAt type_at, bool reads_half) {
  const auto widened = [&](Place place) { return type_at(place) == kFloat16 ? kFloat : type_at(place); };
  const bool inserts_casts = reads_half && op != "SplitToSequence";  // A sequence cannot be cast back.
  return MatchKernels(op, opset, type_at) | (inserts_casts ? MatchKernels(op, opset, widened) : Releases());
}

Releases MatchFunction(std::string_view op, int64_t opset, DType dtype, Functions functions) {
  const auto first_input = [&](Place place) { return !place.is_output && place.slot == 0 ? dtype : kUnknown; };
  const Releases expanding = MatchKernels(op, opset, first_input, true);
  // The runtime expands Swish only at opset 24 itself, and SwiGLU's body holds a Swish.
  if (expanding.empty() || ((op == "Swish" || op == "SwiGLU") && opset > 24)) return {};
  if (dtype != kUnknown && !kFloatAndHalf.Contains(dtype) && std::ranges::count(kExpandedUpTo18, op) > 0) {
    const bool has_body = opset == 18 || op == "LeakyRelu" || op == "PRelu";
    if (opset > 18 || !has_body) return {};
  }
  const auto* inner = std::ranges::find(kFunctionCores, op, &FunctionCore::function);
  if (inner != kFunctionCores.end()) return expanding & MatchKernelsOrCasts(inner->op, opset, first_input, true);
  return functions == Functions::kOfAnyType || kFloatAndHalf.Contains(dtype) ? expanding : Releases();
}

Releases MatchAnyWay(std::string_view op, int64_t opset, TypeAt type_at, Functions functions, bool reads_half) {
  const Releases releases =
      MatchKernelsOrCasts(op, opset, type_at, reads_half) | MatchFunction(op, opset, type_at({}), functions);
  const bool misexpanded = reads_half && opset >= 18 && std::ranges::count(kMisexpandedInHalf, op) > 0;
  return misexpanded ? releases - Releases::Before(17) : releases;
}

// All that decides which kernels fit a node: its signature, its opset with the choice of functions, and its types.
using NodeKind = std::tuple<const Signature*, int64_t, uint64_t>;
constexpr size_t kMaxAnswers = 4096;

// Nothing if the types do not fit in one word.
std::optional<NodeKind> KindOf(const Node& node, int64_t opset, Functions functions) {
  if (node.inputs().size() + node.outputs().size() >= sizeof(uint64_t)) return std::nullopt;
  uint64_t types = 0;
  for (const std::span<Value* const> values : {node.outputs(), node.inputs()}) {
    for (const Value* value : values) types = types << 8 | static_cast<uint8_t>(value ? value->dtype() : kUnknown);
  }
  types = types << 8 | node.inputs().size() << 4 | node.outputs().size();
  return NodeKind(node.op().signature, opset * 2 + (functions == Functions::kOfAnyType), types);
}

// The type at a place, given that of the first type variable.
auto FirstVariableIs(const Op& op, DType dtype) {
  return [&op, dtype](Place place) {
    const auto* parameter = place.is_output ? op.signature->output(place.slot) : op.signature->input(place.slot);
    const auto* first = op.signature->inputs.empty() ? op.signature->output(0) : op.signature->input(0);
    return parameter && parameter->type_variable == first->type_variable ? dtype : kUnknown;
  };
}

}  // namespace

std::span<const ContribFeature> FeaturesOf(const Op& op) {
  if (!op.signature || !op.signature->is_contrib) return {};
  return std::ranges::equal_range(kFeatures, op.name, {}, &ContribFeature::op);
}

bool Uses(const Node& node, const ContribFeature& feature) {
  std::string_view part = feature.part;
  size_t slot = 0;
  // An omitted input or output that is written as an empty name counts too.
  if (absl::ConsumePrefix(&part, "input ") && absl::SimpleAtoi(part, &slot)) return slot < node.inputs().size();
  if (absl::ConsumePrefix(&part, "output ") && absl::SimpleAtoi(part, &slot)) return slot < node.outputs().size();
  return part.empty() || std::ranges::count(node.attributes(), part, &Attribute::name) > 0;
}

Releases RunsOnCpu(const Node& node, int64_t opset, Functions functions) {
  const auto type_at = [&](Place place) {
    const Value* value = place.is_output ? node.output(place.slot) : node.input(place.slot);
    return value ? value->dtype() : kUnknown;
  };
  opset = std::clamp<int64_t>(opset, 1, kOpenRange);
  const auto match = [&] {
    const bool reads_half =
        std::ranges::any_of(node.inputs(), [](const Value* input) { return input && input->dtype() == kFloat16; });
    return MatchAnyWay(node.op().name, opset, type_at, functions, reads_half);
  };
  const std::optional<NodeKind> kind = node.op().signature ? KindOf(node, opset, functions) : std::nullopt;
  if (!kind) return match();
  // A model has few kinds of node, and each is asked about many times.
  thread_local absl::flat_hash_map<NodeKind, Releases> answers;
  if (answers.size() == kMaxAnswers) answers.clear();
  const auto [entry, is_new] = answers.try_emplace(*kind);
  return is_new ? entry->second = match() : entry->second;
}

Releases RunsOnCpu(const Op& op, int64_t opset, DType dtype) {
  return MatchAnyWay(op.name, opset, FirstVariableIs(op, dtype), Functions::kOfFloat, dtype == kFloat16);
}

Releases HasCpuKernel(const Op& op, DType dtype) {
  return MatchKernels(op.name, op.signature->since_version, FirstVariableIs(op, dtype));
}

bool HasCpuKernelAt(std::string_view op, int64_t opset) {
  return !MatchKernels(op, opset, [](Place) { return kUnknown; }).empty();
}

bool HasFusedCudaKernel(const Op& op, DType dtype) {
  return std::ranges::any_of(
      kFusedCudaKernels, [&](const auto& kernel) { return kernel.first == op.name && kernel.second.Contains(dtype); });
}

}  // namespace ortopt
