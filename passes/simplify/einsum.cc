// Rewrites an Einsum that is a Transpose or a MatMul as one, which runtimes run faster and other rules understand.
#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

// One label for each axis. The axes of an ellipsis get the last of these.
constexpr std::string_view kEllipsisLabels = "0123456789";

struct Equation {
  std::vector<std::string> operands;
  std::string result;
};

bool Has(std::string_view labels, char label) { return labels.find(label) != std::string_view::npos; }

bool AreDistinct(std::string labels) {
  std::ranges::sort(labels);
  return std::ranges::adjacent_find(labels) == labels.end();
}

std::string WithEllipsis(std::string_view term, size_t axes) {
  return absl::StrReplaceAll(term, {{"...", kEllipsisLabels.substr(kEllipsisLabels.size() - axes)}});
}

// Without an arrow, the result has the ellipsis and then the labels that appear once, in order.
std::string ImplicitResult(std::string_view operands) {
  std::string result;
  for (char label = 'A'; label <= 'z'; ++label) {
    if (std::ranges::count(operands, label) == 1) result += label;
  }
  return "..." + result;
}

// Gives nothing for a diagonal, or for an operand of unknown rank.
std::optional<Equation> ParseEquation(const Node& node) {
  const std::string text = absl::StrReplaceAll(node.GetString("equation"), {{" ", ""}});
  const std::pair<std::string_view, std::string_view> sides = absl::StrSplit(text, absl::MaxSplits("->", 1));
  const std::vector<std::string_view> terms = absl::StrSplit(sides.first, ',');
  // Releases of ONNX Runtime disagree on whether capitals are labels of their own.
  const auto is_valid = [](char c) { return absl::ascii_islower(c) || Has(".,->", c); };
  if (terms.size() != node.inputs().size() || !std::ranges::all_of(text, is_valid)) return std::nullopt;

  Equation equation;
  size_t widest_ellipsis = 0;
  for (size_t slot = 0; slot < terms.size(); ++slot) {
    const std::optional<int> rank = node.input(slot)->rank();
    const size_t ellipsis = rank.value_or(0) - WithEllipsis(terms[slot], 0).size();
    if (!rank || ellipsis > kEllipsisLabels.size()) return std::nullopt;
    widest_ellipsis = std::max(widest_ellipsis, ellipsis);
    const std::string& labels = equation.operands.emplace_back(WithEllipsis(terms[slot], ellipsis));
    if (std::ssize(labels) != *rank || !AreDistinct(labels)) return std::nullopt;
  }
  const bool is_explicit = sides.first.size() < text.size();
  equation.result = WithEllipsis(is_explicit ? std::string(sides.second) : ImplicitResult(text), widest_ellipsis);
  return AreDistinct(equation.result) ? std::optional(equation) : std::nullopt;
}

// Null unless `to` has the same labels as `from`.
Value* Rearrange(Value* x, const std::string& from, const std::string& to, Rewriter& rw) {
  if (from == to) return x;
  if (!std::ranges::is_permutation(from, to)) return nullptr;
  Ints perm;
  for (const char label : to) perm.push_back(static_cast<int64_t>(from.find(label)));
  return rw.Add("Transpose", {x}, {{"perm", perm}});
}

// (batch, m, k) x (batch, k, n) -> (batch, m, n), where either operand may lack the first axes of the batch.
Value* AddProduct(const Node& node, const Equation& equation, bool may_transpose_both, Rewriter& rw) {
  const std::string& result = equation.result;
  if (result.size() < 2) return nullptr;
  const std::string batch = result.substr(0, result.size() - 2);
  const char m = result[batch.size()];
  const char n = result.back();
  const int left = Has(equation.operands[0], m) ? 0 : 1;
  const std::string& a = equation.operands[left];
  const std::string& b = equation.operands[1 - left];
  const size_t summed = a.find_first_not_of(result);
  if (summed == std::string::npos || !Has(b, a[summed]) || std::min(a.size(), b.size()) < 2) return nullptr;
  if (std::max(a.size(), b.size()) != result.size()) return nullptr;
  const char k = a[summed];
  // Einsum would broadcast a size of 1 along k.
  if ((*node.input(left)->shape())[summed] != (*node.input(1 - left)->shape())[b.find(k)]) return nullptr;

  const std::string a_wanted = batch.substr(result.size() - a.size()) + m + k;
  const std::string b_wanted = batch.substr(result.size() - b.size()) + k + n;
  if (!std::ranges::is_permutation(a, a_wanted) || !std::ranges::is_permutation(b, b_wanted)) return nullptr;
  if (a != a_wanted && b != b_wanted && !may_transpose_both) return nullptr;  // Three nodes for one.
  Value* lhs = Rearrange(node.input(left), a, a_wanted, rw);
  Value* rhs = Rearrange(node.input(1 - left), b, b_wanted, rw);
  return rw.Add("MatMul", {lhs, rhs});
}

Outcome LowerEinsum(Node& node, Rewriter& rw) {
  const std::optional<Equation> equation = node.inputs().size() <= 2 ? ParseEquation(node) : std::nullopt;
  if (!equation) return Outcome::kNoMatch;
  Value* result = node.inputs().size() == 1 ? Rearrange(node.input(0), equation->operands[0], equation->result, rw)
                                            : AddProduct(node, *equation, false, rw);
  return result ? rw.Replace(node.output(), result, SameShape::kByConstruction) : Outcome::kNoMatch;
}

}  // namespace

Value* AddEinsumAsMatMul(const Node& einsum, std::optional<int> left, Rewriter& rw) {
  std::optional<Equation> equation = einsum.inputs().size() == 2 ? ParseEquation(einsum) : std::nullopt;
  if (!equation) return nullptr;
  const std::string result = equation->result;
  if (left) {
    const std::string& rows = equation->operands[*left];
    const size_t column = result.find_first_not_of(rows);
    if (rows.empty() || column == std::string::npos) return nullptr;
    equation->result = rows.substr(0, rows.size() - 1) + result[column];
  }
  Value* product = AddProduct(einsum, *equation, true, rw);
  return product ? Rearrange(product, equation->result, result, rw) : nullptr;
}

std::vector<Rule> EinsumRules() { return {{"einsum", {"Einsum"}, LowerEinsum}}; }

}  // namespace ortopt
