// Kernels that work along axes: reductions, scans, sorts and contractions. They compute in doubles, and give up on
// integers wherever that would not be exact.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "graph/elements.h"
#include "graph/eval/kernel.h"
#include "graph/tensor_ops.h"

namespace ortopt::eval {
namespace {

constexpr int64_t kBatchElements = 1 << 18;

using Row = std::span<const double>;

double Sum(Row row, double (*term)(double)) {
  return std::accumulate(row.begin(), row.end(), 0.0, [=](double sum, double x) { return sum + term(x); });
}
double Sum(Row row) { return std::accumulate(row.begin(), row.end(), 0.0); }
double SumOfSizes(Row row) { return Sum(row, std::fabs); }
double SumOfSquares(Row row) {
  return Sum(row, [](double x) { return x * x; });
}

// Of a row that is not empty.
double LogSumExp(Row row) {
  const double& largest = *std::ranges::max_element(row);
  double others = 0;
  for (const double& x : row) others += &x == &largest ? 0 : std::exp(x - largest);
  return largest + std::log1p(others);
}

// Null if an integer result has overflowed or may have been rounded.
TensorPtr ExactResult(DType dtype, Ints dims, const std::vector<double>& values) {
  const auto exact = [=](double value) { return std::abs(value) < kExactIntegerLimit && FitsInteger(value, dtype); };
  if (!IsFloat(dtype) && !std::ranges::all_of(values, exact)) return nullptr;
  return TensorFromDoubles(dtype, std::move(dims), values);
}

// Turns each row that `axes` span into `length` results. These take the place of the first of the axes; the others
// keep a size of 1. Rows are read a batch at a time. Null if one has a NaN, on which runtimes disagree.
TensorPtr MapRows(const TensorPtr& data, const Ints& axes, DType dtype, int64_t length,
                  const std::function<void(Row, std::span<double>)>& function) {
  if (!data || !IsNumeric(data->dtype())) return nullptr;
  Ints perm = Iota(data->rank());
  const auto is_kept = [&](int64_t axis) { return std::ranges::count(axes, axis) == 0; };
  const size_t kept = std::stable_partition(perm.begin(), perm.end(), is_kept) - perm.begin();
  Ints dims;
  for (const int64_t axis : perm) dims.push_back(data->dims()[axis]);
  const int64_t rows = Product(dims, 0, kept);
  const int64_t width = Product(dims, kept);
  if (std::max(rows, width) > kMaxHeldElements || rows * length > kMaxHeldElements || rows * width > kMaxSteps) {
    return nullptr;
  }

  const TensorPtr matrix = Reshaped(Transposed(data, perm), {rows, width});
  std::vector<double> results(rows * length);
  const int64_t batch_rows = kBatchElements / (width + 1) + 1;
  for (int64_t first = 0; first < rows; first += batch_rows) {
    const int64_t count = std::min(batch_rows, rows - first);
    const std::optional<std::vector<double>> batch = HeldDoubles(Sliced(matrix, 0, first, count));
    if (!batch) return nullptr;
    for (int64_t i = 0; i < count; ++i) {
      const Row row = Row(*batch).subspan(i * width, width);
      const double size = SumOfSizes(row);
      if (IsFloat(data->dtype()) ? std::isnan(size) : size >= kExactIntegerLimit) return nullptr;
      function(row, std::span(results).subspan((first + i) * length, length));
    }
  }

  Ints back(perm.size());
  for (size_t i = 0; i < perm.size(); ++i) {
    if (i >= kept) dims[i] = i == kept ? length : 1;
    back[perm[i]] = static_cast<int64_t>(i);
  }
  return Transposed(ExactResult(dtype, dims, results), back);
}

TensorPtr Reduced(const TensorPtr& data, const Ints& axes, bool keep_dims, DType dtype,
                  const std::function<double(Row)>& function) {
  TensorPtr result = MapRows(data, axes, dtype, 1, [&](Row row, std::span<double> out) { out[0] = function(row); });
  if (!result || keep_dims) return result;
  Ints dims;
  for (int i = 0; i < result->rank(); ++i) {
    if (std::ranges::count(axes, i) == 0) dims.push_back(result->dims()[i]);
  }
  return Reshaped(result, dims);
}

struct Reduction {
  double (*function)(Row);
  bool takes_integers = true;
  bool leaves_one_element = false;  // Unchanged, that is.
  bool takes_empty_rows = false;

  Outputs operator()(const Call& call) const {
    const TensorPtr data = call.input(0);
    std::optional<Ints> axes = call.GetAxes(data->rank(), Ints());
    if (!axes || (!takes_integers && !IsFloat(data->dtype()))) return {};
    // Runtimes differ on whether the square or the logarithm is still taken.
    if (axes->empty() && call.GetFlag("noop_with_empty_axes")) return leaves_one_element ? data : nullptr;
    if (axes->empty()) axes = Iota(data->rank());
    if (data->num_elements() == 0 && !takes_empty_rows) return {};
    return Reduced(data, *axes, call.GetFlag("keepdims"), data->dtype(), function);
  }
};

// ArgMax and ArgMin.
Outputs ArgExtreme(const Call& call) {
  const std::optional<int> axis = call.GetAxis(call.input(0)->rank());
  if (!axis || call.input(0)->num_elements() == 0) return {};
  const bool largest = call.node.Is("ArgMax");
  const bool last = call.GetFlag("select_last_index");
  return Reduced(call.input(0), {*axis}, call.GetFlag("keepdims"), DType::kInt64, [=](Row row) {
    size_t best = 0;
    for (size_t i = 1; i < row.size(); ++i) {
      if (row[i] == row[best] ? last : (row[i] > row[best]) == largest) best = i;
    }
    return static_cast<double>(best);
  });
}

// `function` fills a row as long as the one that it is given.
TensorPtr AlongAxis(const TensorPtr& data, std::optional<int> axis,
                    const std::function<void(Row, std::span<double>)>& function) {
  if (!data || !axis || data->num_elements() == 0) return nullptr;
  return MapRows(data, {*axis}, data->dtype(), data->dims()[*axis], function);
}

Outputs CumSum(const Call& call) {
  const TensorPtr data = call.input(0);
  const bool exclusive = call.GetFlag("exclusive");
  const bool reverse = call.GetFlag("reverse");
  return AlongAxis(data, call.GetAxis(data->rank()), [&](Row row, std::span<double> out) {
    double sum = 0;
    for (size_t step = 0; step < row.size(); ++step) {
      const size_t i = reverse ? row.size() - 1 - step : step;
      // Rounding builds up from step to step, as it does in ONNX Runtime.
      const double next = data->dtype() == DType::kFloat ? static_cast<float>(sum + row[i]) : sum + row[i];
      out[i] = exclusive ? sum : next;
      sum = next;
    }
  });
}

// Softmax and LogSoftmax.
Outputs Softmax(const Call& call) {
  TensorPtr data = call.input(0);
  const Ints dims = data->dims();
  std::optional<int> axis = call.GetAxis(data->rank());
  if (axis && call.node.op().signature->since_version < 13) {
    data = Reshaped(data, {Product(dims, 0, *axis), Product(dims, *axis)});
    axis = 1;
  }
  const bool logarithm = call.node.Is("LogSoftmax");
  const TensorPtr result = AlongAxis(data, axis, [=](Row row, std::span<double> out) {
    const double largest = std::ranges::max(row);
    std::ranges::transform(row, out.begin(), [=](double x) { return x - largest; });
    const double total = LogSumExp(out);
    for (double& x : out) x = logarithm ? x - total : std::exp(x - total);
  });
  return Reshaped(result, dims);
}

Outputs LpNormalization(const Call& call) {
  const int64_t p = call.GetInt("p").value_or(0);
  if (p != 1 && p != 2) return {};
  return AlongAxis(call.input(0), call.GetAxis(call.input(0)->rank()), [=](Row row, std::span<double> out) {
    const double norm = p == 1 ? SumOfSizes(row) : std::sqrt(SumOfSquares(row));
    std::ranges::transform(row, out.begin(), [=](double x) { return norm == 0 ? 0 : x / norm; });
  });
}

Outputs TopK(const Call& call) {
  const TensorPtr data = call.input(0);
  const std::optional<int> axis = call.GetAxis(data->rank());
  const int64_t k = call.GetInt(call.Has("k") ? "k" : "K").value_or(-1);
  // An unsorted result's order is the runtime's own.
  if (!axis || k < 0 || k > data->dims()[*axis] || call.GetInt("sorted") == 0) return {};
  const double sign = call.GetInt("largest") == 0 ? 1 : -1;
  const auto select = [&](bool indices) {
    return MapRows(data, {*axis}, indices ? DType::kInt64 : data->dtype(), k, [&](Row row, std::span<double> out) {
      Ints order = Iota(std::ssize(row));
      std::ranges::partial_sort(order, order.begin() + k, {}, [&](int64_t i) { return std::pair(sign * row[i], i); });
      for (int64_t i = 0; i < k; ++i) out[i] = indices ? static_cast<double>(order[i]) : row[order[i]];
    });
  };
  return std::vector{select(false), select(true)};
}

TensorPtr MatrixProduct(TensorPtr a, TensorPtr b) {
  if (!a || !b || a->rank() == 0 || b->rank() == 0) return nullptr;
  const int64_t m = a->rank() == 1 ? 1 : a->dims()[a->rank() - 2];
  const int64_t k = a->dims().back();
  const int64_t n = b->rank() == 1 ? 1 : b->dims().back();
  const auto batch_of = [](const Tensor& x) { return Ints(x.dims().begin(), x.dims().end() - std::min(x.rank(), 2)); };
  const std::optional<Ints> batch = BroadcastDims(batch_of(*a), batch_of(*b));
  if (!batch || b->dims()[std::max(b->rank() - 2, 0)] != k) return nullptr;
  const auto batched = [&](const Ints& tail) {
    Ints dims = *batch;
    dims.insert(dims.end(), tail.begin(), tail.end());
    return dims;
  };
  const int64_t count = CountElements(batched({m, n})).value_or(INT64_MAX);
  if (count > kMaxHeldElements || k > kMaxSteps / (count + 1)) return nullptr;
  const auto x = HeldDoubles(Expanded(a, batched({m, k})));
  const auto y = HeldDoubles(Expanded(b->rank() == 1 ? Reshaped(b, {k, 1}) : b, batched({k, n})));
  if (!x || !y || (!IsFloat(a->dtype()) && SumOfSizes(*x) * SumOfSizes(*y) >= kExactIntegerLimit)) return nullptr;

  std::vector<double> product(count);
  for (int64_t row = 0; row * n < count; ++row) {
    for (int64_t i = 0; i < k; ++i) {
      const double factor = (*x)[row * k + i];
      const double* line = y->data() + (row / m * k + i) * n;
      for (int64_t column = 0; column < n; ++column) product[row * n + column] += factor * line[column];
    }
  }
  Ints dims = *batch;
  if (a->rank() > 1) dims.push_back(m);
  if (b->rank() > 1) dims.push_back(n);
  return ExactResult(a->dtype(), dims, product);
}

Outputs Gemm(const Call& call) {
  const DType dtype = call.input(0)->dtype();
  if (!IsFloat(dtype) || call.input(0)->rank() != 2 || call.input(1)->rank() != 2) return {};
  const auto operand = [&](int slot, std::string_view flag) {
    return call.GetFlag(flag) ? Transposed(call.input(slot), {1, 0}) : call.input(slot);
  };
  const auto scaled = [&](const TensorPtr& tensor, std::string_view factor) {
    return Multiplied(tensor, TensorFromDoubles(dtype, {}, {{call.GetFloat(factor).value_or(1)}}));
  };
  const TensorPtr product = scaled(MatrixProduct(operand(0, "transA"), operand(1, "transB")), "alpha");
  if (!product || !call.input(2) || call.GetFloat("beta") == 0) return product;
  const TensorPtr sum = Added(product, scaled(call.input(2), "beta"));
  return sum && sum->dims() == product->dims() ? sum : nullptr;
}

// For equations with an arrow, and with no ellipsis or diagonal: multiplies everything out, then sums.
Outputs Einsum(const Call& call) {
  const std::vector<std::string> sides =
      absl::StrSplit(absl::StrReplaceAll(call.node.GetString("equation"), {{" ", ""}}), "->");
  if (sides.size() != 2 || sides[0].find('.') != std::string::npos) return {};
  const std::vector<std::string> terms = absl::StrSplit(sides[0], ',');
  if (terms.size() != call.inputs.size()) return {};
  std::string letters = sides[1];  // The result's, then those that are summed.
  for (const char letter : sides[0]) {
    if (letter != ',' && letters.find(letter) == std::string::npos) letters += letter;
  }
  for (size_t i = 0; i < sides[1].size(); ++i) {
    if (letters.find(letters[i]) != i || letters[i] == ',' || sides[0].find(letters[i]) == std::string::npos) return {};
  }

  TensorPtr product;
  for (size_t slot = 0; slot < terms.size(); ++slot) {
    const TensorPtr input = call.input(slot);
    Ints perm;
    Ints dims(letters.size(), 1);
    if (std::ssize(terms[slot]) != input->rank()) return {};
    for (size_t i = 0; i < letters.size(); ++i) {
      const size_t axis = terms[slot].find(letters[i]);
      if (axis != std::string::npos) dims[i] = input->dims()[perm.emplace_back(axis)];
    }
    if (std::ssize(perm) != input->rank()) return {};
    const TensorPtr factor = Reshaped(Transposed(input, perm), dims);
    product = slot == 0 ? factor : Multiplied(product, factor);
  }
  Ints summed = Iota(std::ssize(letters));
  summed.erase(summed.begin(), summed.begin() + std::ssize(sides[1]));
  if (summed.empty()) return product;
  return Reduced(product, summed, false, call.input(0)->dtype(), [](Row row) { return Sum(row); });
}

}  // namespace

void AddReductionKernels(KernelTable& table) {
  table["ReduceSum"] = Reduction{.function = Sum, .leaves_one_element = true, .takes_empty_rows = true};
  table["ReduceProd"] =
      Reduction{.function = [](Row row) { return std::accumulate(row.begin(), row.end(), 1.0, std::multiplies<>()); },
                .leaves_one_element = true,
                .takes_empty_rows = true};
  table["ReduceMax"] = Reduction{.function = [](Row row) { return std::ranges::max(row); }, .leaves_one_element = true};
  table["ReduceMin"] = Reduction{.function = [](Row row) { return std::ranges::min(row); }, .leaves_one_element = true};
  table["ReduceMean"] = Reduction{.function = [](Row row) { return Sum(row) / static_cast<double>(row.size()); },
                                  .leaves_one_element = true};
  table["ReduceL1"] = Reduction{SumOfSizes};
  table["ReduceSumSquare"] = Reduction{SumOfSquares};
  table["ReduceL2"] =
      Reduction{.function = [](Row row) { return std::sqrt(SumOfSquares(row)); }, .takes_integers = false};
  table["ReduceLogSum"] = Reduction{.function = [](Row row) { return std::log(Sum(row)); }, .takes_integers = false};
  table["ReduceLogSumExp"] = Reduction{
      .function = [](Row row) { return std::isinf(std::ranges::max(row)) ? std::ranges::max(row) : LogSumExp(row); },
      .takes_integers = false};
  table["ArgMax"] = table["ArgMin"] = ArgExtreme;
  table["CumSum"] = CumSum;
  table["Softmax"] = table["LogSoftmax"] = Softmax;
  table["LpNormalization"] = LpNormalization;
  table["TopK"] = TopK;
  table["MatMul"] = [](const Call& call) { return MatrixProduct(call.input(0), call.input(1)); };
  table["Gemm"] = Gemm;
  table["Einsum"] = Einsum;
}

}  // namespace ortopt::eval
