// Moves a Pad into the convolution or pooling that reads it.
#include <algorithm>
#include <limits>

#include "passes/emit.h"
#include "passes/match.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

// The pads of the spatial axes, all beginnings and then all ends, if the node only adds to those axes.
std::optional<Ints> SpatialPads(const Node& pad, int rank) {
  const std::optional<Ints> axes = pad.Has("axes") ? pad.GetInts("axes") : ConsecutiveAxes(rank);
  const std::optional<Ints> pads = pad.GetInts("pads");
  if (rank < 3 || !axes || !pads || pads->size() != 2 * axes->size()) return std::nullopt;
  Ints spatial(2 * (rank - 2));
  for (size_t i = 0; i < pads->size(); ++i) {
    const std::optional<int> axis = NormalizeAxis((*axes)[i % axes->size()], rank);
    const int64_t amount = (*pads)[i];
    if (!axis || amount < 0 || amount > std::numeric_limits<int32_t>::max()) return std::nullopt;
    if (*axis < 2 && amount != 0) return std::nullopt;
    if (*axis >= 2) spatial[i / axes->size() * (rank - 2) + *axis - 2] = amount;
  }
  return spatial;
}

std::optional<double> NumberOrZero(const Node& node, std::string_view operand) {
  return node.Has(operand) ? node.GetFloat(operand) : 0.0;
}

// Whether the node treats a border of its own as it treats a border of `fill` around `x`.
bool PadsWith(const Node& node, double fill, const Value* x) {
  if (node.Is("ConvInteger")) return NumberOrZero(node, "x_zero_point") == fill;
  // MaxPool ignores its border, which is the same if the border never wins.
  if (node.Is("MaxPool")) return fill == -std::numeric_limits<double>::infinity() || (fill <= 0 && IsNonNegative(x));
  return fill == 0;
}

bool PoolCanTake(const Node& pool, const Ints& own, const Ints& total, const Target& target) {
  const Ints kernel = pool.GetInts("kernel_shape").value_or(Ints{});
  const Ints dilations = pool.GetInts("dilations").value_or(Ints{});
  if (pool.outputs().size() != 1 || pool.GetInt("ceil_mode").value_or(0) != 0) return false;
  if (2 * kernel.size() != total.size() || !AllAre(dilations, 1)) return false;
  for (size_t i = 0; i < total.size(); ++i) {
    if (total[i] >= kernel[i % kernel.size()]) return false;  // Runtimes reject a window that is all border.
  }
  if (pool.Is("MaxPool")) return true;
  // With a stride, the runtime also averages a window that is larger than the input, over other counts with a border.
  const Ints strides = pool.GetInts("strides").value_or(Ints{});
  const Shape& padded = *pool.input(0)->shape();
  for (size_t i = 0; i < std::min({strides.size(), kernel.size(), padded.size() - 2}); ++i) {
    const int64_t least = std::max(padded[i + 2].lower_bound() + own[i] + own[i + kernel.size()],
                                   1 + total[i] + total[i + kernel.size()]);
    if (strides[i] > 1 && least < kernel[i]) return false;
  }
  // cuDNN counts one width of border on both sides.
  const auto ends = total.begin() + std::ssize(kernel);
  if (target.includes_cuda() && !std::equal(total.begin(), ends, ends)) return false;
  return pool.GetInt("count_include_pad") == 1 || AllAre(own, 0);
}

Outcome AbsorbPad(Node& node, Rewriter& rw) {
  const Node* pad = ProducedBy(node.input(0), "Pad");
  if (!pad || pad->GetString("mode") != "constant" || !pad->output()->rank()) return Outcome::kNoMatch;
  const std::string_view auto_pad = node.GetString("auto_pad");
  if (auto_pad != "NOTSET" && (auto_pad != "VALID" || node.Has("pads"))) return Outcome::kNoMatch;
  std::optional<Ints> total = SpatialPads(*pad, *pad->output()->rank());
  if (!total) return Outcome::kNoMatch;
  const std::optional<double> fill = NumberOrZero(*pad, pad->Has("value") ? "value" : "constant_value");
  if (!fill || !PadsWith(node, *fill, pad->input(0))) return rw.Decline("its own border is not filled as the Pad's is");

  const Ints own = node.GetInts("pads").value_or(Ints(total->size()));
  const auto is_out_of_range = [](int64_t amount) {
    return amount < 0 || amount > std::numeric_limits<int32_t>::max();
  };
  if (own.size() != total->size() || std::ranges::any_of(own, is_out_of_range)) return Outcome::kNoMatch;
  std::ranges::transform(*total, own, total->begin(), std::plus());
  if (node.op().name.ends_with("Pool") && !PoolCanTake(node, own, *total, rw.target())) {
    return rw.Decline("the pooling would treat the Pad's border differently");
  }

  Attributes attributes = AttributesWithout(node, {"pads", "auto_pad", "count_include_pad"});
  attributes.push_back({"pads", *total});
  if (node.Is("AveragePool")) attributes.push_back({"count_include_pad", int64_t{1}});
  Value* result = rw.Add(node.op().name, InputsWith(node, 0, pad->input(0)), attributes);
  return rw.Replace(node.output(), result, SameShape::kByConstruction);
}

}  // namespace

std::vector<Rule> PaddingRules() {
  return {{"absorb-pad", {"Conv", "ConvInteger", "MaxPool", "AveragePool"}, AbsorbPad}};
}

}  // namespace ortopt
