// Matrix products, convolutions, pools and recurrent layers.
#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "graph/infer/rules.h"

namespace ortopt {
namespace {

constexpr std::string_view kInnerSizes = "the inner sizes of the product";

void MatMul(Inference& ctx, int a, int b) { ctx.out().shape = MatMulShape(ctx, ctx.shape(a), ctx.shape(b)); }

// With transBatch, [M, batch..., K] is read as [batch..., M, K]. Then trans swaps the last two axes.
std::optional<Shape> FusedOperand(const Inference& ctx, int slot, std::string_view trans,
                                  std::string_view trans_batch) {
  std::optional<Shape> shape = ctx.in(slot).shape;
  if (!shape || shape->size() < 2) return shape;
  if (ctx.Int(trans_batch) != 0) std::rotate(shape->begin(), shape->begin() + 1, shape->end() - 1);
  if (ctx.Int(trans) != 0) std::swap(shape->back(), (*shape)[shape->size() - 2]);
  return shape;
}

void InferFusedMatMul(Inference& ctx) {
  const std::optional<Shape> a = FusedOperand(ctx, 0, "transA", "transBatchA");
  const std::optional<Shape> b = FusedOperand(ctx, 1, "transB", "transBatchB");
  if (a && b) ctx.out().shape = MatMulShape(ctx, &*a, &*b);
}

void InferMatMulNBits(Inference& ctx) {
  const Shape* a = ctx.shape(0, 1);
  if (!a) return;
  // The weights are [N, K], and MatMulBnb4 can take them untransposed.
  const bool trans_b = ctx.Int("transB", 1) != 0;
  ctx.RequireEqual(a->back(), ctx.Int(trans_b ? "K" : "N"), kInnerSizes);
  ctx.out().shape.emplace(*a).back() = ctx.Int(trans_b ? "N" : "K");
}

void Gemm(Inference& ctx, int b_slot) {
  const Shape* a = ctx.shape(0, 2, 2);
  const Shape* b = ctx.shape(b_slot, 2, 2);
  // Opsets newer than ours allow other ranks.
  if (!a && (ctx.shape(0) || ctx.node.graph().model().opset() > NewestKnownOpset())) return;
  const bool trans_a = ctx.Int("transA") != 0, trans_b = ctx.Int("transB") != 0;
  if (a && b) ctx.RequireEqual((*a)[trans_a ? 0 : 1], (*b)[trans_b ? 1 : 0], kInnerSizes);
  ctx.out().shape = Shape{a ? (*a)[trans_a ? 1 : 0] : ctx.Fresh(0), b ? (*b)[trans_b ? 0 : 1] : ctx.Fresh(1)};
}

void InferQuantizedGemm(Inference& ctx) {
  Gemm(ctx, 3);
  ctx.out().dtype = ctx.has(8) ? ctx.in(8).dtype : DType::kFloat;
}

// The sizes that an equation's letters and its ellipsis stand for.
struct EinsumSizes {
  std::array<std::optional<Dim>, 128> letters;
  std::array<int, 128> occurrences{};
  Shape ellipsis;
};

// In `term`, the ellipsis is one dot. Returns whether it fits the shape.
bool ReadEinsumTerm(Inference& ctx, std::string_view term, const Shape& shape, EinsumSizes& sizes) {
  const int64_t dots = std::ranges::count(term, '.'), extra = std::ssize(shape) - (std::ssize(term) - dots);
  if (dots > 1 || extra < 0 || (dots == 0 && extra > 0)) return false;
  const Dim* next = shape.data();
  for (const char label : term) {
    if (label == '.') {
      sizes.ellipsis = ctx.Broadcast(sizes.ellipsis, {next, static_cast<size_t>(extra)});
      next += extra;
      continue;
    }
    if (!absl::ascii_isalpha(label)) return false;
    sizes.letters[label] = ctx.Broadcast(sizes.letters[label].value_or(1), *next++);
    ++sizes.occurrences[label];
  }
  return true;
}

void InferEinsum(Inference& ctx) {
  const std::string equation = absl::StrReplaceAll(ctx.node.GetString("equation"), {{" ", ""}, {"...", "."}});
  const std::vector<std::string_view> sides = absl::StrSplit(equation, "->");
  const std::vector<std::string_view> terms = absl::StrSplit(sides[0], ',');
  if (std::ssize(terms) != ctx.num_inputs()) return;
  EinsumSizes sizes;
  for (int slot = 0; slot < ctx.num_inputs(); ++slot) {
    if (!ctx.shape(slot) || !ReadEinsumTerm(ctx, terms[slot], *ctx.shape(slot), sizes)) return;
  }
  std::string result(sides.size() > 1 ? sides[1] : ".");
  for (char label = 'A'; sides.size() == 1 && label <= 'z'; ++label) {
    if (sizes.occurrences[label] == 1) result += label;
  }
  // Runtimes order a mix of cases differently.
  if (sides.size() == 1 && std::ranges::any_of(result, absl::ascii_isupper) &&
      std::ranges::any_of(result, absl::ascii_islower)) {
    return;
  }
  Shape output;
  for (const char label : result) {
    if (label == '.') {
      output.insert(output.end(), sizes.ellipsis.begin(), sizes.ellipsis.end());
    } else if (absl::ascii_isalpha(label) && sizes.letters[label]) {
      output.push_back(*sizes.letters[label]);
    } else {
      return;
    }
  }
  ctx.out().shape = std::move(output);
}

// One spatial axis of a convolution or pool.
struct Window {
  Dim extent;  // Of the dilated kernel.
  int64_t stride;
  int64_t dilation;
  Dim pad_before;
  Dim pad_after;
  bool same;  // The padding is whatever keeps the size, apart from the stride.
};

int64_t Entry(const Node& node, std::string_view attribute, size_t index, int64_t fallback) {
  const Ints* values = node.Get<Ints>(attribute);
  return values && index < values->size() ? (*values)[index] : fallback;
}

std::optional<Window> ReadWindow(const Node& node, size_t index, size_t count, const Shape* weights) {
  const Dim kernel = weights ? (*weights)[2 + index] : Entry(node, "kernel_shape", index, 0);
  const int64_t stride = Entry(node, "strides", index, 1), dilation = Entry(node, "dilations", index, 1);
  if (kernel == 0 || stride < 1 || dilation < 1) return std::nullopt;
  const std::string_view auto_pad = node.GetString("auto_pad");
  const bool padded = auto_pad.empty() || auto_pad == "NOTSET";
  return Window{.extent = (kernel - 1) * dilation + 1,
                .stride = stride,
                .dilation = dilation,
                .pad_before = padded ? Entry(node, "pads", index, 0) : 0,
                .pad_after = padded ? Entry(node, "pads", count + index, 0) : 0,
                .same = auto_pad.starts_with("SAME")};
}

std::optional<Dim> SlidingSize(Inference& ctx, Dim size, const Window& window, bool is_pool) {
  if (window.same && is_pool && window.dilation != 1) return std::nullopt;  // ONNX Runtime pads as if it were 1.
  if (window.same) return FloorDiv(size + (window.stride - 1), window.stride);
  const Dim room = size + window.pad_before + window.pad_after - window.extent;
  if (room.upper_bound() < 0) return std::nullopt;
  if (ctx.Int("ceil_mode") == 0) {
    const bool always_fits = ProvedLessOrEqual(window.extent, window.pad_before + window.pad_after + 1);
    if (!is_pool || window.stride == 1 || always_fits) return FloorDiv(room, window.stride) + 1;
    // ONNX Runtime pools an input that is smaller than the window too, and then rounds toward zero.
    const Dim steps = FloorDiv(ctx.Larger(room, 0), window.stride);
    const bool nearly_fits = ProvedLessOrEqual(window.extent, window.pad_before + window.pad_after + window.stride);
    return steps + 1 - (nearly_fits ? 0 : FloorDiv(ctx.Larger(0 - room, 0), window.stride));
  }
  // Newer runtimes drop a last window that starts in the padding, and older ones keep it.
  const Dim steps = FloorDiv(room + (window.stride - 1), window.stride);
  const bool starts_inside = ProvedLessOrEqual(window.pad_after + window.stride, window.extent) ||
                             ProvedLessOrEqual(steps * window.stride + 1, size + window.pad_before);
  return starts_inside ? std::optional(steps + 1) : std::nullopt;
}

std::optional<Dim> TransposedSize(const Node& node, Dim size, const Window& window, size_t index, size_t count) {
  if (const Ints* sizes = node.Get<Ints>("output_shape")) {
    return sizes->size() >= count ? std::optional<Dim>((*sizes)[sizes->size() - count + index]) : std::nullopt;
  }
  const int64_t extra = Entry(node, "output_padding", index, 0);
  if (!window.same) return (size - 1) * window.stride + extra + window.extent - window.pad_before - window.pad_after;
  // The padding cannot be negative, and runtimes disagree on whether output_padding counts.
  if (extra != 0 || !ProvedLessOrEqual(window.stride, window.extent)) return std::nullopt;
  return size * window.stride;
}

// [batch, channels, spatial...], whatever the operator's own order.
std::optional<Shape> ChannelsFirst(const Inference& ctx) {
  if (!ctx.shape(0, 3)) return std::nullopt;
  Shape shape = *ctx.shape(0);
  if (ctx.Int("channels_last") != 0) std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  return shape;
}

void SetChannelsFirst(Inference& ctx, Shape shape) {
  if (ctx.Int("channels_last") != 0) std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  ctx.out().shape = std::move(shape);
}

void Convolution(Inference& ctx, int weights_slot, bool transposed = false) {
  const Shape* weights = ctx.shape(weights_slot, 3);
  std::optional<Shape> shape = ChannelsFirst(ctx);
  if (!shape && !weights) return;
  if (shape && weights && shape->size() != weights->size()) {
    return ctx.FailShape("the ranks of input %s and weights %s differ", ToString(*shape), ToString(*weights));
  }
  Shape output = ctx.FreshShape(shape ? 0 : weights->size());
  const int64_t group = ctx.Int("group", 1);
  if (shape) {
    output = *shape;
    if (weights) {
      ctx.RequireEqual(output[1], transposed ? (*weights)[0] : (*weights)[1] * group,
                       "the input's and the weights' channels");
    }
  }
  output[1] = !weights ? ctx.Fresh(1) : transposed ? (*weights)[1] * group : (*weights)[0];
  for (size_t index = 0, count = output.size() - 2; shape && index < count; ++index) {
    std::optional<Dim> size;
    if (const std::optional<Window> window = ReadWindow(ctx.node, index, count, weights)) {
      size = transposed ? TransposedSize(ctx.node, output[2 + index], *window, index, count)
                        : SlidingSize(ctx, output[2 + index], *window, false);
    }
    output[2 + index] = size ? *size : ctx.Fresh(static_cast<int>(2 + index));
  }
  SetChannelsFirst(ctx, std::move(output));
}

// No runtime takes other windows, and rules compute with them.
void CheckWindow(Inference& ctx) {
  constexpr int64_t kLimit = 1 << 30;
  for (const std::string_view name : {"kernel_shape", "strides", "dilations", "pads"}) {
    const Ints* numbers = ctx.node.Get<Ints>(name);
    const auto fits = [&](int64_t number) { return number >= (name == "pads" ? -kLimit : 1) && number <= kLimit; };
    if (numbers && !std::ranges::all_of(*numbers, fits))
      ctx.Fail(Inference::Defect::kOther, "attribute %s is out of range", name);
  }
}

void InferPool(Inference& ctx) {
  CheckWindow(ctx);
  std::optional<Shape> shape = ChannelsFirst(ctx);
  if (!shape) return;
  for (size_t index = 0, count = shape->size() - 2; index < count; ++index) {
    const std::optional<Window> window = ReadWindow(ctx.node, index, count, nullptr);
    const std::optional<Dim> size = window ? SlidingSize(ctx, (*shape)[2 + index], *window, true) : std::nullopt;
    (*shape)[2 + index] = size ? *size : ctx.Fresh(static_cast<int>(2 + index));
  }
  SetChannelsFirst(ctx, *shape);
  ctx.out(1).shape = ctx.out(0).shape;
}

void InferGlobalPool(Inference& ctx) {
  std::optional<Shape> shape = ChannelsFirst(ctx);
  if (!shape) return;
  std::fill(shape->begin() + 2, shape->end(), 1);
  SetChannelsFirst(ctx, std::move(*shape));
}

void InferBatchNormalization(Inference& ctx) {
  LikeFirstInput(ctx);
  for (int slot = 1; slot < ctx.num_outputs(); ++slot) ctx.out(slot).shape = ctx.in(3).shape;
}

void InferRecurrent(Inference& ctx) {
  const Shape* x = ctx.shape(0, 3, 3);
  if (!x || !ctx.node.Has("hidden_size")) return;
  const Dim hidden = ctx.Int("hidden_size"), directions = ctx.node.GetString("direction") == "bidirectional" ? 2 : 1;
  const bool batch_first = ctx.Int("layout") != 0;
  ctx.out(0).shape =
      batch_first ? Shape{(*x)[0], (*x)[1], directions, hidden} : Shape{(*x)[0], directions, (*x)[1], hidden};
  ctx.out(1).shape = ctx.out(2).shape =
      batch_first ? Shape{(*x)[0], directions, hidden} : Shape{directions, (*x)[1], hidden};
}

void InferStft(Inference& ctx) {
  const Shape* signal = ctx.shape(0, 2, 3);
  if (!signal) return;
  const std::optional<Dim> step = ctx.Scalar(1);
  std::optional<Dim> length = ctx.Scalar(3);
  if (!ctx.has(3) && ctx.shape(2, 1, 1)) length = ctx.shape(2)->front();
  const bool known = step && length && step->lower_bound() > 0 && !ProvedLessOrEqual((*signal)[1] + 1, *length);
  const Dim frames = known ? FloorDiv((*signal)[1] - *length, *step) + 1 : ctx.Fresh(1);
  const Dim bins = !length ? ctx.Fresh(2) : ctx.Int("onesided", 1) != 0 ? FloorDiv(*length, 2) + 1 : *length;
  ctx.out().shape = Shape{(*signal)[0], frames, bins, 2};
}

}  // namespace

std::optional<Shape> MatMulShape(Inference& ctx, const Shape* a, const Shape* b) {
  if (!a || !b) return std::nullopt;
  if (a->empty() || b->empty()) {
    ctx.FailShape("a scalar has no matrix product");
    return std::nullopt;
  }
  ctx.RequireEqual(a->back(), (*b)[b->size() < 2 ? 0 : b->size() - 2], kInnerSizes);
  const auto batch = [](const Shape& shape) { return std::span(shape).first(std::max<size_t>(shape.size(), 2) - 2); };
  Shape output = ctx.Broadcast(batch(*a), batch(*b));
  if (a->size() > 1) output.push_back((*a)[a->size() - 2]);
  if (b->size() > 1) output.push_back(b->back());
  return output;
}

void AddNetworkRules(ShapeRules& rules) {
  rules.Add({"MatMul", "MatMulInteger", "com.microsoft.DynamicQuantizeMatMul", "com.microsoft.MatMulIntegerToFloat",
             "com.microsoft.MatMulInteger16"},
            [](Inference& ctx) { MatMul(ctx, 0, 1); });
  rules.Add({"QLinearMatMul"}, [](Inference& ctx) { MatMul(ctx, 0, 3); });
  rules.Add({"com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul"}, InferFusedMatMul);
  rules.Add({"com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4"}, InferMatMulNBits);
  rules.Add({"Gemm", "com.microsoft.FusedGemm"}, [](Inference& ctx) { Gemm(ctx, 1); });
  rules.Add({"com.microsoft.QGemm"}, InferQuantizedGemm);
  rules.Add({"Einsum"}, InferEinsum);
  rules.Add({"Conv", "ConvInteger", "DeformConv", "com.microsoft.FusedConv"},
            [](Inference& ctx) { Convolution(ctx, 1); });
  rules.Add({"QLinearConv", "com.microsoft.QLinearConv"}, [](Inference& ctx) { Convolution(ctx, 3); });
  rules.Add({"ConvTranspose"}, [](Inference& ctx) { Convolution(ctx, 1, /*transposed=*/true); });
  rules.Add({"AveragePool", "LpPool", "MaxPool", "com.microsoft.QLinearAveragePool"}, InferPool);
  rules.Add({"GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "com.microsoft.QLinearGlobalAveragePool"},
            InferGlobalPool);
  rules.Add({"BatchNormalization"}, InferBatchNormalization);
  rules.Add({"GRU", "LSTM", "RNN", "com.microsoft.DynamicQuantizeLSTM"}, InferRecurrent);
  rules.Add({"STFT"}, InferStft);
}

}  // namespace ortopt
