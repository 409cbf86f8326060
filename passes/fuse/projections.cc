// Products that take in their neighbours: attention with its projections, and scaled or transposed MatMul.
#include <algorithm>

#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/fuse/rules.h"
#include "passes/match.h"

namespace ortopt {
namespace {

// x . weight + bias, where nothing else needs the weight.
struct Projection {
  Value* x;
  Value* weight;
  TensorPtr bias;
};

std::optional<Projection> AsProjection(const Value* value) {
  const std::optional<Biased> biased = AsBiased(value);
  const Node* product = SolelyProducedBy(biased ? biased->x : value, "MatMul");
  if (!product || product->input(0)->rank() != 3 || (biased && !biased->bias->constant())) return std::nullopt;
  Value* weight = product->input(1);
  if (!weight->constant() || weight->rank() != 2 || !weight->has_one_use()) return std::nullopt;
  // The kernel crashes without a bias.
  const TensorPtr zeros = FilledTensor(weight->dtype(), {weight->constant()->dims()[1]}, 0);
  return Projection{product->input(0), weight, biased ? biased->bias->constant() : zeros};
}

// The one projection that gives queries, keys and values side by side.
std::optional<Projection> PackedProjection(const Node& attention, Rewriter& rw) {
  const std::span<Value* const> operands = attention.inputs().first(3);
  if (!std::ranges::all_of(
          operands, [&](const Value* operand) { return SoleReader(operand) && HaveSameShape(operand, operands[0]); })) {
    return std::nullopt;
  }
  if (const Node* split = ProducedBy(operands[0], "Split")) {
    const bool by_columns =
        NormalizeAxis(*split->GetInt("axis"), 3) == 2 && std::ranges::equal(split->outputs(), operands);
    return by_columns ? AsProjection(split->input(0)) : std::nullopt;
  }
  std::vector<TensorPtr> weights;
  std::vector<TensorPtr> biases;
  const std::optional<Projection> first = AsProjection(operands[0]);
  for (const Value* operand : operands) {
    const std::optional<Projection> projection = AsProjection(operand);
    if (!first || !projection || projection->x != first->x) return std::nullopt;
    weights.push_back(projection->weight->constant());
    biases.push_back(projection->bias);
  }
  return Projection{first->x, rw.Constant(Concatenated(weights, 1), first->weight->name), Concatenated(biases, 0)};
}

// The Attention operator projects each head straight into place, which saves three additions and transposes.
Outcome PackAttention(Node& root, Rewriter& rw) {
  const bool plain = root.input(2) && !root.input(3) && root.inputs().size() <= 6 && root.outputs().size() == 1;
  if (!plain || root.input(0)->rank() != 3) return Outcome::kNoMatch;
  // Of the other masks, the two operators do not take the same ones.
  if (root.input(4) && root.input(4)->rank() < 2) return Outcome::kNoMatch;
  const std::optional<Projection> packed = PackedProjection(root, rw);
  if (!packed) return Outcome::kNoMatch;
  const std::vector<Value*> inputs = {packed->x,     packed->weight, rw.Constant(packed->bias),
                                      root.input(4), nullptr,        root.input(5)};
  return rw.Replace(root.output(), rw.Add("com.microsoft.Attention", inputs, root.attributes()));
}

// The runtime's own attention fusions look for a plain MatMul on either side of a Softmax.
bool IsBesideSoftmax(const Node& product) {
  const Value* before = product.input(0);
  const Node* after = SoleReader(product.output());
  for (int step = 0; step < 4; ++step) {
    if (ProducedBy(before, "Softmax") || (after && after->Is("Softmax"))) return true;
    before = before && before->producer() ? before->producer()->input(0) : nullptr;
    after = after ? SoleReader(after->output()) : nullptr;
  }
  return false;
}

// Takes the scalar factors and the transposes around a product of activations into the product.
Outcome FuseMatMul(Node& root, Rewriter& rw) {
  const bool of_matrices = root.input(0)->rank() >= 2 && root.input(1)->rank() >= 2 && !root.input(1)->constant();
  const DType dtype = root.output()->dtype();
  if (!of_matrices || dtype == DType::kDouble || !rw.CanEmit("com.microsoft.FusedMatMul", dtype)) {
    return Outcome::kNoMatch;
  }
  double alpha = 1;
  std::vector<Value*> operands = {root.input(0), root.input(1)};
  Ints transposed = {0, 0};
  for (int slot = 0; slot < 2; ++slot) {
    while (const Node* node = SoleReader(operands[slot]) ? operands[slot]->producer() : nullptr) {
      const std::optional<Scaled> scaled = AsScaled(node);
      if (!scaled && !SwapsLastAxes(node)) break;
      alpha *= scaled ? scaled->scale : 1;
      transposed[slot] ^= !scaled;
      operands[slot] = scaled ? scaled->x : node->input(0);
    }
  }
  Value* result = root.output();
  if (const std::optional<Scaled> scaled = AsScaled(SoleReader(result))) {
    alpha *= scaled->scale;
    result = SoleReader(result)->output();
  }
  const bool gains = result != root.output() || !std::ranges::equal(operands, root.inputs());
  if (!gains || !std::isnormal(static_cast<float>(alpha)) || IsBesideSoftmax(root)) return Outcome::kNoMatch;
  // The optimizer of ONNX Runtime 1.16 miscounts the readers of a Transpose that gives both operands.
  if (operands[0] == operands[1] && ProducedBy(operands[0], "Transpose")) return Outcome::kNoMatch;
  const Attributes attributes = {
      {"alpha", static_cast<float>(alpha)}, {"transA", transposed[0]}, {"transB", transposed[1]}};
  return rw.Replace(result, rw.Add("com.microsoft.FusedMatMul", operands, attributes));
}

}  // namespace

std::vector<Rule> ProjectionRules() {
  return {{"packed-attention", {"com.microsoft.MultiHeadAttention"}, PackAttention},
          {"scaled-matmul", {"MatMul"}, FuseMatMul}};
}

}  // namespace ortopt
