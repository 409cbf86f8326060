#include "passes/precision/weighted_nodes.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "graph/tensor_ops.h"

namespace ortopt {
namespace {

// Tables this many times smaller than the largest hold positions or token types. They save little, and every token
// would feel their error.
constexpr int64_t kMinorTableRatio = 8;

bool IsWeight(const Value* value) {
  return value && value->constant() && IsFloat(value->dtype()) && value->rank() == 2 &&
         value->constant()->num_elements() > 0;
}

bool IsLookup(const Node& node) {
  const int64_t axis = node.Is("Gather") ? node.GetInt("axis").value_or(0) : 1;
  return (axis == 0 || axis == -2) && IsWeight(node.input(0));
}

int64_t LargestTable(const Model& model) {
  int64_t largest = 0;
  ForEachNode(model.graph(), [&](const Node& node) {
    if (IsLookup(node)) largest = std::max(largest, node.input(0)->constant()->num_elements());
  });
  return largest;
}

std::optional<WeightedNode> Match(Node& node, int64_t largest_table) {
  if (node.Is("Gather")) {
    if (!IsLookup(node) || node.input(0)->constant()->num_elements() * kMinorTableRatio < largest_table) {
      return std::nullopt;
    }
    return WeightedNode{node, node.input(1), {node.input(0), true}};
  }
  if (!IsWeight(node.input(1))) return std::nullopt;
  const double beta = node.GetFloat("beta").value_or(1);
  return WeightedNode{node,
                      node.input(0),
                      {node.input(1), node.GetInt("transB").value_or(0) != 0},
                      beta == 0 ? nullptr : node.input(2),
                      node.GetFloat("alpha").value_or(1),
                      beta};
}

// Takes the projection out of an Attention, as a MatMul that can be quantized.
Outcome UnpackAttention(const WeightedNode& weighted, Rewriter& rw) {
  Node& node = weighted.node;
  Value* mask = node.FindInput("mask_index");
  if (node.FindInput("past") || node.output(1) || node.GetInt("do_rotary") != 0 ||
      (mask && mask->rank() != 2 && mask->rank() != 3)) {
    return Outcome::kDeclined;
  }
  Attributes attributes = node.attributes();
  std::erase_if(attributes, [](const Attribute& attribute) {
    const std::string& name = attribute.name;
    return name != "num_heads" && name != "scale" && name != "mask_filter_value";
  });
  if (node.GetInt("unidirectional") != 0) attributes.push_back({"unidirectional", int64_t{1}});
  Value* product = rw.Add("MatMul", {weighted.input, node.input(1)});
  product->producer()->name = node.name;
  const Ints sizes = node.GetInts("qkv_hidden_sizes").value_or(Ints(3, weighted.weight.columns() / 3));
  const Node& split = rw.AddNode("Split", {weighted.Finish(product, rw)}, {{"axis", int64_t{2}}, {"split", sizes}}, 3);
  Value* result = rw.Add(
      "com.microsoft.MultiHeadAttention",
      {split.output(0), split.output(1), split.output(2), nullptr, mask, node.FindInput("attention_bias")}, attributes);
  return rw.Replace(node.output(), result, SameShape::kByConstruction);
}

}  // namespace

TensorPtr Weight::Matrix() const { return transposed ? Transposed(value->constant(), {1, 0}) : value->constant(); }

Value* WeightedNode::Finish(Value* product, Rewriter& rw) const {
  const auto scaled = [&](Value* x, double factor) {
    return factor == 1 ? x : rw.Add("Mul", {x, rw.Scalar(weight.value->dtype(), factor)});
  };
  product = scaled(product, alpha);
  return bias ? rw.Add("Add", {product, scaled(bias, beta)}) : product;
}

absl::Status QuantizeWeightedNodes(Model& model, std::string_view rule_name, const Exclusions& exclusions,
                                   const Target& target, PassReport& report,
                                   const std::function<Outcome(const WeightedNode&, Rewriter&)>& quantize) {
  exclusions.NoteUnmatched(model, report);
  const int64_t largest_table = LargestTable(model);
  const auto apply = [&](Node& node, Rewriter& rw) {
    std::optional<WeightedNode> weighted = Match(node, largest_table);
    if (!weighted || exclusions.Excludes(node)) return Outcome::kNoMatch;
    if (node.Is("Gemm") && node.GetInt("transA") != 0) {
      weighted->input = rw.Add("Transpose", {weighted->input});
    } else if (node.GetInt("transA").value_or(0) != 0 || node.GetInt("transBatchA").value_or(0) != 0) {
      return rw.Decline("its other operand is transposed");
    }
    const Outcome outcome = quantize(*weighted, rw);
    return outcome == Outcome::kDeclined && node.Is("com.microsoft.Attention") ? UnpackAttention(*weighted, rw)
                                                                               : outcome;
  };
  const Rule rule = {std::string(rule_name),
                     {"MatMul", "Gemm", "Gather", "com.microsoft.FusedMatMul", "com.microsoft.Attention"},
                     apply};
  PassContext context = {target, report};
  ABSL_RETURN_IF_ERROR(ApplyRules(model, {&rule, 1}, context));
  if (!report.declined.empty()) {
    const Declined& first = report.declined.front();
    report.notes.push_back(absl::StrFormat("the weights of %d %s not quantized; for %s, %s", report.declined.size(),
                                           report.declined.size() == 1 ? "node are" : "nodes are", first.node,
                                           first.reason));
  }
  return absl::OkStatus();
}

}  // namespace ortopt
