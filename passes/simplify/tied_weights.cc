// A language model's output layer is often its embedding table, which exporters store again, transposed. The product
// reads the table instead, through an operator that takes its right operand transposed and so runs as fast as before.
#include <algorithm>
#include <functional>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "graph/elements.h"
#include "graph/parallel.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/simplify/sharing.h"

namespace ortopt {
namespace {

constexpr std::string_view kFusedMatMul = "com.microsoft.FusedMatMul";
constexpr int64_t kMinBytes = 1024;
constexpr int64_t kBandBytes = 4 << 20;
constexpr int64_t kSamples = 16;

bool IsFloatMatrix(const Value* value) {
  const TensorPtr& tensor = value->constant();
  return tensor && tensor->rank() == 2 && IsFloat(tensor->dtype()) && tensor->num_bytes() >= kMinBytes;
}

// Elements from along the diagonal, which is the same for a matrix and its transpose.
std::string SampleDiagonal(const Tensor& matrix) {
  const int64_t size = ElementSize(matrix.dtype());
  const int64_t length = std::ranges::min(matrix.dims());
  std::string sample(kSamples * size, '\0');
  for (int64_t i = 0; i < kSamples; ++i) {
    const int64_t at = i * length / kSamples * (matrix.dims()[1] + 1);
    // The full comparison fails on what cannot be read.
    matrix.Read(at * size, std::as_writable_bytes(std::span(sample)).subspan(i * size, size)).IgnoreError();
  }
  return sample;
}

// `a` is rows by columns, and `b` columns by rows. Goes by strips that stay in the cache.
template <typename Word>
bool AreTransposes(const Word* a, const Word* b, int64_t rows, int64_t columns) {
  constexpr int64_t kStrip = 16;
  Word difference = 0;
  for (int64_t first = 0; first < rows && difference == 0; first += kStrip) {
    const int64_t last = std::min(first + kStrip, rows);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = first; row < last; ++row) difference |= a[row * columns + column] ^ b[column * rows + row];
    }
  }
  return difference == 0;
}

// Compares `count` rows of `a`, from `first` on, with those columns of `b`.
template <typename Word>
bool BandsAgree(const Tensor& a, const Tensor& b, int64_t first, int64_t count) {
  const int64_t rows = a.dims()[0];
  const int64_t columns = a.dims()[1];
  const auto words = std::make_unique_for_overwrite<Word[]>(2 * count * columns);
  Word* band_a = words.get();
  Word* band_b = band_a + count * columns;
  const auto read = [](const Tensor& from, int64_t at, Word* out, int64_t size) {
    return from.Read(at * static_cast<int64_t>(sizeof(Word)), std::as_writable_bytes(std::span(out, size))).ok();
  };
  for (int64_t column = 0; column < columns; ++column) {
    if (!read(b, column * rows + first, band_b + column * count, count)) return false;
  }
  return read(a, first * columns, band_a, count * columns) && AreTransposes(band_a, band_b, count, columns);
}

bool AreTransposes(const Tensor& a, const Tensor& b) {
  if (a.dims()[0] < a.dims()[1]) return AreTransposes(b, a);  // Short rows bound the band.
  const int64_t size = ElementSize(a.dtype());
  const auto bands_agree = size == 2 ? BandsAgree<uint16_t> : size == 4 ? BandsAgree<uint32_t> : BandsAgree<uint64_t>;
  const int64_t rows = a.dims()[0];
  // An odd height keeps the columns of a band from falling into the same cache sets.
  const int64_t height = kBandBytes / (a.dims()[1] * size) | 1;
  const auto compare = [&](int64_t band) {
    const int64_t first = band * height;
    return bands_agree(a, b, first, std::min(height, rows - first)) ? absl::OkStatus() : absl::CancelledError();
  };
  return ParallelFor((rows + height - 1) / height, compare).ok();
}

// The operator that can do the reader's work on the transposed weight; empty if there is none.
std::string_view TransposingForm(const Use& use, const Rewriter& rw) {
  const Node& node = *use.node;
  if (use.slot != 1 || !(node.Is("Gemm") || node.Is("MatMul"))) return "";
  // Before opset 11, a Gemm needs a bias.
  if (node.Is("Gemm") || (node.input(0)->rank() == 2 && rw.model().opset() >= 11)) return "Gemm";
  return node.input(0)->rank() >= 2 && rw.CanEmit(kFusedMatMul, node.input(1)->dtype()) ? kFusedMatMul : "";
}

class TiedWeights {
 public:
  Outcome Apply(Node& node, Rewriter& rw) {
    if (node.Is("Gather")) {
      if (IsFloatMatrix(node.input(0)) && tables_.insert(node.input(0)).second) AddTable(*node.input(0));
      return Outcome::kNoMatch;
    }
    const Value& weight = *node.input(1);
    const Node* transpose = SolelyProducedBy(&weight, "Transpose");
    const bool swaps = SwapsLastAxes(transpose);
    Value* table = swaps && tables_.contains(transpose->input(0)) ? transpose->input(0) : Candidate(weight);
    if (!table) return Outcome::kNoMatch;
    const std::string_view op = TransposingForm({&node, 1}, rw);
    if (op.empty() || HasUnfitReader(weight, rw)) {
      return rw.Decline("'%s' may be the transpose of '%s', but the target has no operator that reads that as fast",
                        weight.name, table->name);
    }
    if (!swaps && !Confirm(*table, weight)) return Outcome::kNoMatch;

    Attributes attributes = AttributesWithout(node, {"transB"});
    attributes.push_back({"transB", int64_t{node.GetInt("transB").value_or(0) == 0}});
    Value* product = rw.Add(op, InputsWith(node, 1, table), attributes);
    return rw.Replace(node.output(), product, SameShape::kByConstruction);
  }

 private:
  struct Kind {
    std::vector<Value*> unsampled;  // A table is not read until a weight has its shape, transposed.
    absl::flat_hash_map<std::string, Value*> by_sample;
  };

  void AddTable(Value& table) { kinds_[{table.dtype(), table.constant()->dims()}].unsampled.push_back(&table); }

  // The table whose sample agrees with the weight's, or null.
  Value* Candidate(const Value& weight) {
    if (!IsFloatMatrix(&weight) || tables_.contains(&weight)) return nullptr;
    const Ints& dims = weight.constant()->dims();
    const auto kind = kinds_.find(std::pair(weight.dtype(), Ints{dims[1], dims[0]}));
    if (kind == kinds_.end()) return nullptr;
    auto& by_sample = kind->second.by_sample;
    for (Value* table : std::exchange(kind->second.unsampled, {})) {
      if (!table->removed()) by_sample[SampleDiagonal(*table->constant())] = table;
    }
    const auto [sample, is_new] = samples_.try_emplace(&weight);
    if (is_new) sample->second = SampleDiagonal(*weight.constant());
    const auto found = by_sample.find(sample->second);
    return found == by_sample.end() || found->second->removed() ? nullptr : found->second;
  }

  // Each reader asks, so the uses are searched again only once the unfit one has gone.
  bool HasUnfitReader(const Value& weight, const Rewriter& rw) {
    const auto [entry, is_new] = unfit_readers_.try_emplace(&weight);
    std::optional<Use>& unfit = entry->second;
    if (is_new || (unfit && unfit->node->input(unfit->slot) != &weight)) {
      const auto use = std::ranges::find_if(weight.uses(), [&](Use each) { return TransposingForm(each, rw).empty(); });
      unfit = use == weight.uses().end() ? std::nullopt : std::optional(*use);
    }
    return unfit.has_value();
  }

  bool Confirm(const Value& table, const Value& weight) {
    const auto [verdict, is_new] = verdicts_.try_emplace({&table, &weight});
    if (is_new) verdict->second = AreTransposes(*table.constant(), *weight.constant());
    return verdict->second;
  }

  absl::flat_hash_set<const Value*> tables_;
  absl::flat_hash_map<std::pair<DType, Ints>, Kind> kinds_;
  absl::flat_hash_map<const Value*, std::string> samples_;
  absl::flat_hash_map<const Value*, std::optional<Use>> unfit_readers_;
  absl::flat_hash_map<std::pair<const Value*, const Value*>, bool> verdicts_;
};

}  // namespace

std::vector<Rule> TiedWeightRules() {
  return {{"tied-weights",
           {"Gather", "MatMul", "Gemm"},
           std::bind_front(&TiedWeights::Apply, std::make_shared<TiedWeights>())}};
}

}  // namespace ortopt
