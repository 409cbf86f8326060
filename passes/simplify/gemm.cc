// Gathers a matrix product with its bias and transposes into one Gemm.
#include <algorithm>
#include <string>

#include "passes/emit.h"
#include "passes/match.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

// The matrix of which `value` is the transpose, or null.
Value* Untransposed(const Value* value) {
  return value->rank() == 2 && SwapsLastAxes(value->producer()) ? value->producer()->input(0) : nullptr;
}

// A Gemm, or a MatMul that could be one. A quantized group keeps the form that its quantizer chose.
bool IsMatrixProduct(const Node* node) {
  const auto is_plain_matrix = [](const Value* value) {
    const Value* source = Untransposed(value) ? Untransposed(value) : value;
    return value->rank() == 2 && IsFloat(value->dtype()) && !ProducedBy(source, "DequantizeLinear");
  };
  return node && (node->Is("MatMul") || node->Is("Gemm")) &&
         std::ranges::all_of(node->inputs().first(2), is_plain_matrix);
}

// A B + C = Gemm(A, B, C), where C adds nothing to the shape.
Outcome AddIntoGemm(Node& add, Rewriter& rw) {
  if (add.inputs().size() != 2) return Outcome::kNoMatch;
  for (const int slot : {0, 1}) {
    const Node* product = SoleReader(add.input(slot)) ? add.input(slot)->producer() : nullptr;
    if (!IsMatrixProduct(product) || product->input(2)) continue;
    if (!HaveSameShape(add.output(), product->output())) return rw.Decline("the sum may be larger than the product");
    const Attributes attributes = AttributesWithout(*product, {"beta"});
    Node& gemm = rw.AddNode("Gemm", {product->input(0), product->input(1), add.input(1 - slot)}, attributes, 1);
    gemm.name = product->name;
    return rw.ReplaceNode(add, gemm);
  }
  return Outcome::kNoMatch;
}

// Transpose(A) B = Gemm<transA>(A, B), and the same for B.
Outcome TransposeIntoGemm(Node& node, Rewriter& rw) {
  if (!IsMatrixProduct(&node) || rw.model().opset() < (node.Is("Gemm") ? 7 : 11)) return Outcome::kNoMatch;
  for (const int slot : {0, 1}) {
    Value* source = Untransposed(node.input(slot));
    if (!source || !SoleReader(node.input(slot))) continue;
    const std::string flag = slot == 0 ? "transA" : "transB";
    Attributes attributes = AttributesWithout(node, {flag});
    if (node.GetInt(flag).value_or(0) == 0) attributes.push_back({flag, int64_t{1}});
    Node& gemm = rw.AddNode("Gemm", InputsWith(node, slot, source), attributes, 1);
    return rw.ReplaceNode(node, gemm, SameShape::kByConstruction);
  }
  return Outcome::kNoMatch;
}

// Several releases of ONNX Runtime crash on loading a float16 MatMul of a Transpose of batch axes, unless that has
// other readers, which other rules may remove. So the Transpose goes after a product with a matrix.
Outcome TransposeAfterHalfProduct(Node& node, Rewriter& rw) {
  const Node* transpose = ProducedBy(node.input(0), "Transpose");
  if (!transpose || node.input(0)->dtype() != DType::kFloat16 || node.input(1)->rank() != 2) return Outcome::kNoMatch;
  const Ints perm = transpose->GetInts("perm").value_or(Ints());
  if (perm.size() < 3 || perm.back() != std::ssize(perm) - 1 || perm.end()[-2] != 0) return Outcome::kNoMatch;
  Value* product = rw.AddCopy(node, {transpose->input(0), node.input(1)}).output();
  return rw.Replace(node.output(), rw.AddCopy(*transpose, {product}).output(), SameShape::kByConstruction);
}

}  // namespace

std::vector<Rule> GemmRules() {
  return {
      {"add-into-gemm", {"Add", "Sum"}, AddIntoGemm},
      {"transpose-into-gemm", {"Gemm", "MatMul"}, TransposeIntoGemm},
      {"half-transpose", {"MatMul"}, TransposeAfterHalfProduct},
  };
}

}  // namespace ortopt
