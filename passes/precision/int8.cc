// Dynamic quantization: weights are stored as bytes, and the runtime quantizes each product's other operand as it goes.
#include <algorithm>
#include <cmath>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "graph/lazy_tensor.h"
#include "graph/parallel.h"
#include "graph/simd.h"
#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/precision/importance.h"
#include "passes/precision/passes.h"
#include "passes/precision/rounding.h"
#include "passes/precision/weighted_nodes.h"

namespace ortopt {
namespace {

constexpr std::string_view kDynamicQuantizeMatMul = "com.microsoft.DynamicQuantizeMatMul";
constexpr int64_t kSlabElements = 128 << 10;
constexpr int kUnsignedZero = 128;
// Of a channel's size to the median. Only most of it is moved, since the size is a guess, and the weights have few
// codes too.
constexpr double kMinOutlierRatio = 4;
constexpr double kSmoothingPower = 0.75;

// Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits, which holds 2 * 255 * 64 but not
// 2 * 255 * 127. Products of two uint8 take a wider path.
enum class WeightType { kInt7, kUint8, kInt8 };

struct Int8Options : Exclusions {
  bool per_channel = true;
  WeightType weight_type = WeightType::kInt7;
  bool smooth = true;

  static void Describe(OptionTable<Int8Options>& table) {
    table.Add("per_channel", &Int8Options::per_channel,
              "Give each output channel, and each row of an embedding, its own scale. If false, a weight has one.");
    table.AddEnum("weight_type", &Int8Options::weight_type,
                  {{"int7", WeightType::kInt7}, {"uint8", WeightType::kUint8}, {"int8", WeightType::kInt8}},
                  "The codes of a product's weight. int7 is int8 within -64 and 64, and is fast and right everywhere. "
                  "uint8 has half the error and is right everywhere, but slower. int8 is right only on processors "
                  "with VNNI and on Arm; on others its sums saturate.");
    table.Add("smooth", &Int8Options::smooth,
              "Where a norm makes a few channels much larger than the rest, scale them down before the product, and "
              "their weights up. This costs a Mul.");
    DescribeExclusions(table);
  }
};

// The largest magnitude in each column, or in each row, of a matrix of floats.
absl::StatusOr<std::vector<float>> LargestMagnitudes(TensorPtr floats, bool of_rows) {
  // Each row of a lazy transpose would take a pass over all that is stored.
  if (floats && StoredAxisOf(*floats) == 0) floats = Transposed(floats, {1, 0}), of_rows = !of_rows;
  if (!floats) return absl::InvalidArgumentError("it has been through too many steps");
  const Tensor& matrix = *floats;
  const int64_t rows = matrix.dims()[0];
  const int64_t columns = matrix.dims()[1];
  const int64_t slab_rows = kSlabElements / columns + 1;
  std::vector<float> largest(of_rows ? rows : columns);
  std::mutex mutex;
  ABSL_RETURN_IF_ERROR(ParallelFor((rows + slab_rows - 1) / slab_rows, [&](int64_t slab) -> absl::Status {
    const int64_t first = slab * slab_rows;
    const int64_t count = std::min(slab_rows, rows - first) * columns;
    const auto buffer = std::make_unique_for_overwrite<float[]>(count);
    const std::span<float> values(buffer.get(), count);
    ABSL_RETURN_IF_ERROR(matrix.Read(first * columns * sizeof(float), std::as_writable_bytes(values)));
    bool finite = true;
    if (of_rows) {
      for (int64_t row = 0; row * columns < count; ++row) {
        const Magnitude magnitude = MagnitudeOfFloats(std::as_bytes(values.subspan(row * columns)).data(), columns);
        largest[first + row] = magnitude.largest;
        finite &= magnitude.all_finite;
      }
    } else {
      std::vector<float> partial(columns);
      finite = RaiseColumnMagnitudes(values, partial);
      const std::scoped_lock lock(mutex);
      RaiseColumnMagnitudes(partial, largest);
    }
    return finite ? absl::OkStatus() : absl::InvalidArgumentError("it has an infinity or a NaN");
  }));
  return largest;
}

// All of a product's input shares one scale, so a few large channels leave the others with hardly a code. Gives the
// factor to move from each channel to its row of the weight. Empty if no channel stands out much.
std::vector<double> SmoothingFactors(const Weight& weight) {
  const std::vector<float> importance = RowImportance(weight);
  if (importance.empty()) return {};
  std::vector<float> sorted = importance;
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
  const double median = sorted[sorted.size() / 2];
  if (std::sqrt(1 / median) < kMinOutlierRatio) return {};
  std::vector<double> factors;
  for (const float square : importance) {
    factors.push_back(std::pow(std::max(square / median, 1.0), kSmoothingPower / 2));
  }
  return factors;
}

struct ByteTensors {
  TensorPtr codes;   // Laid out as the weight is stored.
  TensorPtr scales;  // Floats, one for each channel, or a scalar.
};

absl::StatusOr<ByteTensors> QuantizeToBytes(const Weight& weight, std::span<const double> row_factors, WeightType type,
                                            bool per_channel) {
  TensorPtr floats = Converted(weight.value->constant(), DType::kFloat);
  if (!row_factors.empty()) {
    const Ints dims = weight.transposed ? Ints{weight.rows()} : Ints{weight.rows(), 1};
    floats = Multiplied(floats, TensorFromDoubles(DType::kFloat, dims, row_factors));
  }
  ABSL_ASSIGN_OR_RETURN(std::vector<float> largest, LargestMagnitudes(floats, weight.transposed));
  if (!per_channel) largest = {std::ranges::max(largest)};
  const float limit = type == WeightType::kInt7 ? 64 : 127;
  std::vector<double> scales;
  std::vector<double> factors;
  for (const float magnitude : largest) {
    scales.push_back(magnitude > 1e-30F ? magnitude / limit : 1);
    factors.push_back(1 / scales.back());
  }
  const Ints dims = per_channel ? Ints{weight.columns()} : Ints{};
  const TensorPtr factor = TensorFromDoubles(DType::kFloat, dims, factors);
  const int zero = type == WeightType::kUint8 ? kUnsignedZero : 0;
  const TensorPtr codes =
      Mapped(zero == 0 ? DType::kInt8 : DType::kUint8,
             {floats, per_channel && weight.transposed ? Reshaped(factor, {weight.columns(), 1}) : factor},
             [zero](auto in, std::byte* out, int64_t count) { RoundToBytes(in[0], in[1], zero, out, count); });
  return ByteTensors{codes, TensorFromDoubles(DType::kFloat, dims, scales)};
}

bool FitsQAttention(const WeightedNode& weighted) {
  const Node& node = weighted.node;
  const Ints thirds(3, weighted.weight.columns() / 3);
  return weighted.bias && weighted.bias->dtype() == DType::kFloat && !node.FindInput("attention_bias") &&
         !node.FindInput("past_sequence_length") && node.GetInt("do_rotary") == 0 &&
         node.GetInts("qkv_hidden_sizes").value_or(thirds) == thirds;
}

class DynamicQuantization {
 public:
  explicit DynamicQuantization(const Int8Options& options) : options_(options) {}

  Outcome Apply(const WeightedNode& weighted, Rewriter& rw) {
    const bool is_lookup = weighted.node.Is("Gather");
    if (weighted.weight.value->dtype() == DType::kDouble) return rw.Decline("the integer kernels do not take doubles");
    if (weighted.node.Is("com.microsoft.Attention") && !FitsQAttention(weighted)) {
      return rw.Decline(
          "QAttention needs floats, a bias and equal head sizes, and takes no attention_bias or rotation");
    }
    const absl::StatusOr<Stored> stored = Store(weighted.weight, is_lookup, rw);
    if (!stored.ok()) {
      return rw.Decline("'%s' cannot be quantized: %s", weighted.weight.value->name, stored.status().message());
    }
    if (is_lookup) return QuantizeLookup(weighted, *stored, rw);
    if (weighted.node.Is("com.microsoft.Attention")) return QuantizeAttention(weighted, *stored, rw);
    return QuantizeProduct(weighted, *stored, rw);
  }

 private:
  struct Stored {
    Value* codes = nullptr;
    Value* scales = nullptr;
    Value* zeros = nullptr;
    Value* input_factors = nullptr;
  };

  // Once for each weight, however many nodes and branches read it. A table is never summed, so it has all 8 bits.
  absl::StatusOr<Stored> Store(const Weight& weight, bool is_table, Rewriter& rw) {
    Stored& stored = stored_[{weight.value, weight.transposed, is_table}];
    if (stored.codes && !stored.codes->removed()) return stored;
    const WeightType type = is_table ? WeightType::kInt8 : options_.weight_type;
    std::vector<double> factors = options_.smooth && !is_table ? SmoothingFactors(weight) : std::vector<double>();
    ABSL_ASSIGN_OR_RETURN(ByteTensors tensors, QuantizeToBytes(weight, factors, type, options_.per_channel));
    if (is_table && options_.per_channel) tensors.scales = Reshaped(tensors.scales, {weight.columns(), 1});
    if (!is_table && weight.transposed) tensors.codes = Transposed(tensors.codes, {1, 0});
    const std::string& name = weight.value->name;
    stored.codes = rw.Constant(tensors.codes, absl::StrCat(name, "_quantized"));
    stored.scales = rw.Constant(tensors.scales, absl::StrCat(name, "_scale"));
    if (type == WeightType::kUint8) stored.zeros = rw.Scalar(DType::kUint8, kUnsignedZero);
    if (factors.empty()) return stored;
    for (double& factor : factors) factor = 1 / factor;
    stored.input_factors =
        rw.Constant(TensorFromDoubles(DType::kFloat, {weight.rows()}, factors), absl::StrCat(name, "_smoothing"));
    return stored;
  }

  static Value* Smoothed(Value* input, const Stored& stored, Rewriter& rw) {
    input = AddCast(input, DType::kFloat, rw);
    return stored.input_factors ? rw.Add("Mul", {input, stored.input_factors}) : input;
  }

  // The node whose outputs are the codes, scale and zero point of `input`. Products of one input share it.
  Node& QuantizeInput(Value* input, const Stored& stored, Rewriter& rw) {
    Node*& node = quantized_inputs_[{input, stored.input_factors}];
    if (!node || node->removed() || !rw.insertion_point().Sees(*node->output())) {
      node = &rw.AddNode("DynamicQuantizeLinear", {Smoothed(input, stored, rw)}, {}, 3);
    }
    return *node;
  }

  Outcome QuantizeLookup(const WeightedNode& weighted, const Stored& stored, Rewriter& rw) const {
    Value* codes = AddCast(rw.AddCopy(weighted.node, {stored.codes, weighted.input}).output(), DType::kFloat, rw);
    Value* scales = options_.per_channel ? rw.Add("Gather", {stored.scales, weighted.input}) : stored.scales;
    Value* rows = AddCast(rw.Add("Mul", {codes, scales}), weighted.weight.value->dtype(), rw);
    return rw.Replace(weighted.node.output(), rows, SameShape::kByConstruction);
  }

  Outcome QuantizeProduct(WeightedNode weighted, const Stored& stored, Rewriter& rw) {
    Value* result = weighted.node.output();
    Value* product = nullptr;
    if (rw.CanEmit(kDynamicQuantizeMatMul, DType::kFloat)) {
      // The kernel adds a bias, which may be Gemm's or that of an Add after a MatMul.
      const Node* add = weighted.bias ? nullptr : SoleReader(result);
      Value* bias = add && add->Is("Add") ? add->input(add->input(0) == result ? 1 : 0) : weighted.bias;
      const bool fits = bias && bias->constant() && bias->constant()->dims() == Ints{weighted.weight.columns()} &&
                        bias->dtype() == DType::kFloat && weighted.alpha == 1 && weighted.beta == 1 &&
                        weighted.node.Sees(*bias);
      if (fits && !std::exchange(weighted.bias, nullptr)) result = add->output();
      product = rw.Add(kDynamicQuantizeMatMul, {Smoothed(weighted.input, stored, rw), stored.codes, stored.scales,
                                                stored.zeros, fits ? bias : nullptr});
      product->producer()->name = weighted.node.name;
    } else {
      const Node& input = QuantizeInput(weighted.input, stored, rw);
      Value* sums = rw.Add("MatMulInteger", {input.output(0), stored.codes, input.output(2), stored.zeros});
      sums->producer()->name = weighted.node.name;
      product = rw.Add("Mul", {AddCast(sums, DType::kFloat, rw), rw.Add("Mul", {input.output(1), stored.scales})});
    }
    product = AddCast(product, weighted.weight.value->dtype(), rw);
    return rw.Replace(result, weighted.Finish(product, rw), SameShape::kByConstruction);
  }

  Outcome QuantizeAttention(const WeightedNode& weighted, const Stored& stored, Rewriter& rw) {
    Node& node = weighted.node;
    const Attributes attributes = AttributesWithout(node, {"qkv_hidden_sizes", "rotary_embedding_dim"});
    const Node& input = QuantizeInput(weighted.input, stored, rw);
    Node& quantized = rw.AddNode("com.microsoft.QAttention",
                                 {input.output(0), stored.codes, weighted.bias, input.output(1), stored.scales,
                                  node.FindInput("mask_index"), input.output(2), stored.zeros, node.FindInput("past")},
                                 attributes, node.output(1) ? 2 : 1);
    return rw.ReplaceNode(node, quantized, SameShape::kByConstruction);
  }

  const Int8Options& options_;
  absl::flat_hash_map<std::tuple<const Value*, bool, bool>, Stored> stored_;
  absl::flat_hash_map<std::pair<const Value*, const Value*>, Node*> quantized_inputs_;
};

struct Int8 {
  using Options = Int8Options;
  static constexpr std::string_view kName = "int8";
  static constexpr std::string_view kSummary =
      "Quantize the weights of MatMul, Gemm, Attention and embeddings to 8 bits, with activations quantized at run "
      "time. This loses precision.";

  static absl::Status Run(Model& model, const Options& options, PassContext& context) {
    DynamicQuantization quantization(options);
    return QuantizeWeightedNodes(model, kName, options, context.target, context.report,
                                 std::bind_front(&DynamicQuantization::Apply, &quantization));
  }
};

}  // namespace

void AddInt8Pass(Registry& registry) { registry.Add<Int8>(); }

}  // namespace ortopt
