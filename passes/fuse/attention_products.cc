// Rewrites of an attention block's two products by themselves: those that bring a block to the one form that is
// recognised, and one for the blocks that cannot be fused.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "graph/tensor_ops.h"
#include "passes/emit.h"
#include "passes/formula.h"
#include "passes/fuse/attention_scores.h"
#include "passes/fuse/rules.h"
#include "passes/match.h"
#include "passes/shape_builder.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

constexpr int kMaxMaskSteps = 16;
constexpr int64_t kMaxMaskElements = int64_t{1} << 24;

// Whether `value` is the Softmax's result, perhaps cast.
bool IsResultOf(const Node& softmax, const Value* value) {
  const Node* cast = ProducedBy(value, "Cast");
  return (cast ? cast->input(0) : value) == softmax.output();
}

Outcome ReplaceEinsum(Node& einsum, std::optional<int> left, Rewriter& rw) {
  rw.InsertBefore(einsum);
  Value* product = AddEinsumAsMatMul(einsum, left, rw);
  return product ? rw.Replace(einsum.output(), product, SameShape::kByConstruction) : Outcome::kNoMatch;
}

// values . probabilities^T = (probabilities . values^T)^T
Outcome PutProbabilitiesFirst(const Node& softmax, Node& product, Rewriter& rw) {
  const Node* transpose = SolelyProducedBy(product.input(1), "Transpose");
  if (!SwapsLastAxes(transpose) || !IsResultOf(softmax, transpose->input(0)) ||
      product.input(0)->rank() != transpose->output()->rank()) {
    return Outcome::kNoMatch;
  }
  rw.InsertBefore(product);
  Value* swapped = rw.Add("MatMul", {transpose->input(0), rw.AddCopy(*transpose, {product.input(0)}).output()});
  return rw.Replace(product.output(), rw.AddCopy(*transpose, {swapped}).output(), SameShape::kByConstruction);
}

// A factor that is the same for all keys, such as a temperature for each head, can go on the queries.
Outcome ScaleQueries(const Node& scores, Rewriter& rw) {
  Node* scaling = SoleReader(scores.output());
  if (!scaling || !(scaling->Is("Mul") || scaling->Is("Div")) || AsScaled(scaling)) return Outcome::kNoMatch;
  const int slot = scores.output()->uses().front().slot;
  Value* factor = scaling->input(1 - slot);
  const bool per_row = factor->shape() && (factor->shape()->empty() || factor->shape()->back() == 1);
  // In half precision, the scaled queries could overflow where the scores do not.
  if (!per_row || (scaling->Is("Div") && slot != 0) || factor->dtype() != DType::kFloat ||
      scores.input(0)->rank() < 2 || scores.input(1)->rank() < 2) {
    return Outcome::kNoMatch;
  }
  rw.InsertBefore(*scaling);
  Value* queries = rw.AddCopy(*scaling, {scores.input(0), factor}).output();
  return rw.Replace(scaling->output(), rw.Add("MatMul", {queries, scores.input(1)}), SameShape::kByConstruction);
}

// Proves that a mask holds only 0 and 1. Every layer asks about the same constant, which is read once.
class BinaryMasks {
 public:
  explicit BinaryMasks(const Model&) {}

  bool IsBinary(const Value* mask) {
    for (int step = 0; step < kMaxMaskSteps; ++step) {
      if (mask->dtype() == DType::kBool || UniformNumber(mask) == 1) return true;
      if (mask->constant()) return IsBinary(mask->constant());
      const Node* node = mask->producer();
      if (!node || (MovementOf(*node) == Movement::kNone && !node->Is("Cast") && !node->Is("Trilu"))) break;
      mask = node->input(0);
    }
    return false;
  }

 private:
  bool IsBinary(const TensorPtr& tensor) {
    const auto [verdict, is_new] = verdicts_.try_emplace(tensor);
    if (is_new && tensor->num_elements() <= kMaxMaskElements) {
      const std::optional<std::vector<double>> numbers = ReadDoubles(*tensor);
      verdict->second = numbers && std::ranges::all_of(*numbers, [](double x) { return x == 0 || x == 1; });
    }
    return verdict->second;
  }

  absl::flat_hash_map<TensorPtr, bool> verdicts_;
};

// The number c for which `addend` is c * (1 - mask).
std::optional<double> BlendedFill(Value& addend, Value& mask) {
  if (!addend.constant()) {
    const Formula formula = Formula::Expand(addend, {{&mask}});
    const double fill = formula.CoefficientOf(1);
    const bool cancels = formula.terms().size() == 2 && formula.CoefficientOf(Formula(&mask)) == -fill;
    return cancels && !formula.RaisesRankOf(mask) ? std::optional(fill) : std::nullopt;
  }
  const bool is_comparable = mask.constant() && HaveSameShape(&addend, &mask);
  if (!is_comparable || mask.constant()->num_elements() > kMaxMaskElements) return std::nullopt;
  const std::optional<std::vector<double>> addends = ReadDoubles(*addend.constant());
  const std::optional<std::vector<double>> kept = ReadDoubles(*mask.constant());
  if (!addends || !kept || std::ranges::count(*kept, 0) == 0) return std::nullopt;
  const double fill = (*addends)[std::ranges::find(*kept, 0) - kept->begin()];
  const auto fits = [&](double term, double keeps) { return term == (keeps == 0 ? fill : 0); };
  return std::ranges::equal(*addends, *kept, fits) ? std::optional(fill) : std::nullopt;
}

// scores * mask + c * (1 - mask) = Where(mask, scores, c)
Outcome SelectInsteadOfBlending(const Node& product, Rewriter& rw) {
  Value* scores = product.output();
  for (int step = 0; step < kMaxMaskSteps && AsScaled(SoleReader(scores)); ++step) {
    scores = SoleReader(scores)->output();
  }
  const Node* masking = SoleReader(scores);
  Node* sum = masking && masking->Is("Mul") ? SoleReader(masking->output()) : nullptr;
  const int slot = sum ? masking->output()->uses().front().slot : 0;
  if (!sum || !(sum->Is("Add") || (sum->Is("Sub") && slot == 0))) return Outcome::kNoMatch;
  Value* mask = masking->input(1 - scores->uses().front().slot);
  const double fill = BlendedFill(*sum->input(1 - slot), *mask).value_or(0) * (sum->Is("Sub") ? -1 : 1);
  if (!(fill <= kMaskedScore) || !rw.Shared<BinaryMasks>().IsBinary(mask)) return Outcome::kNoMatch;
  rw.InsertBefore(*sum);
  Value* keeps = AddCast(mask, DType::kBool, rw);
  Value* selected = rw.Add("Where", {keeps, scores, rw.Scalar(scores->dtype(), fill)});
  return rw.Replace(sum->output(), selected, SameShape::kByConstruction);
}

Outcome StraightenProducts(Node& softmax, Rewriter& rw) {
  const int rank = softmax.input(0)->rank().value_or(0);
  if (NormalizeAxis(*softmax.GetInt("axis"), rank) != rank - 1) return Outcome::kNoMatch;
  Node* scores = ProductBefore(softmax);
  Node* output = scores ? ProductAfter(softmax) : nullptr;
  if (!output || &scores->graph() != &softmax.graph() || &output->graph() != &softmax.graph()) return Outcome::kNoMatch;
  if (scores->Is("Einsum")) return ReplaceEinsum(*scores, std::nullopt, rw);
  if (output->Is("Einsum")) return ReplaceEinsum(*output, IsResultOf(softmax, output->input(1)) ? 1 : 0, rw);
  if (!scores->Is("MatMul") || !output->Is("MatMul")) return Outcome::kNoMatch;
  Outcome outcome = PutProbabilitiesFirst(softmax, *output, rw);
  if (outcome == Outcome::kNoMatch) outcome = SelectInsteadOfBlending(*scores, rw);
  return outcome == Outcome::kNoMatch ? ScaleQueries(*scores, rw) : outcome;
}

// The heads that multiply copies of one matrix become the rows of one product, and the copies go.
Outcome FoldGroupsIntoRows(Node& product, Rewriter& rw) {
  Value* left = product.input(0);
  Value* right = product.input(1);
  if (left->rank() != 4 || right->rank() != 4 || !SoleReader(right)) return Outcome::kNoMatch;
  const Shape shape = *left->shape();
  if (!std::equal(shape.begin(), shape.begin() + 2, right->shape()->begin())) return Outcome::kNoMatch;
  View shared = TraceHeads(*right);
  Factors& heads = shared.layout.axes[1];
  if (heads.empty() || !heads.back().repeats() || !shape[1].is_constant()) return Outcome::kNoMatch;
  const Dim group = heads.back().size;
  heads.pop_back();

  ShapeBuilder shapes(rw);
  shapes.AddSource(*left);
  Value* rows = shapes.Reshape(left, {{shape[0], shared.layout.size(1), group * shape[2], shape[3]}});
  Value* matrices = shapes.View(shared.source, shared.layout);
  if (!rows || !matrices) return Outcome::kNoMatch;
  Value* result = shapes.Reshape(rw.Add("MatMul", {rows, matrices}), *product.output()->shape());
  return result ? rw.Replace(product.output(), result, SameShape::kByConstruction) : Outcome::kNoMatch;
}

}  // namespace

std::vector<Rule> AttentionSpellingRules() { return {{"attention-spelling", {"Softmax"}, StraightenProducts}}; }

std::vector<Rule> GroupedProductRules() { return {{"grouped-matmul", {"MatMul"}, FoldGroupsIntoRows}}; }

}  // namespace ortopt
