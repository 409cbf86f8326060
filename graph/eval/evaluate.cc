#include "graph/evaluate.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "graph/elements.h"
#include "graph/eval/kernel.h"
#include "graph/purity.h"
#include "graph/tensor_ops.h"

namespace ortopt {
namespace eval {
namespace {

// Kernels loop and recurse over axes.
constexpr int kMaxRank = 32;

TensorPtr FindInput(const Call& call, std::string_view operand) {
  const std::optional<int> slot = call.node.op().signature->FindInput(operand);
  return slot ? call.input(*slot) : nullptr;
}

const Kernel* FindKernel(const Node& node) {
  static const KernelTable kTable = [] {
    KernelTable table;
    AddElementwiseKernels(table);
    AddMovementKernels(table);
    AddIndexingKernels(table);
    AddReductionKernels(table);
    return table;
  }();
  const auto found = kTable.find(node.op().name);
  return found == kTable.end() ? nullptr : &found->second;
}

bool FitSignature(const Signature& signature, std::span<const TensorPtr> inputs) {
  std::vector<DType> bound(signature.type_variables.size(), DType::kUnknown);
  for (int slot = 0; slot < std::max(std::ssize(inputs), std::ssize(signature.inputs)); ++slot) {
    const Signature::Parameter* parameter = signature.input(slot);
    const Tensor* input = slot < std::ssize(inputs) ? inputs[slot].get() : nullptr;
    if (!parameter) return false;
    if (!input && parameter->arity == Signature::Parameter::Arity::kOptional) continue;
    if (!input || input->rank() > kMaxRank) return false;
    DType& dtype = bound[parameter->type_variable];
    if (dtype == DType::kUnknown) dtype = input->dtype();
    if (dtype != input->dtype() || !signature.type_variables[parameter->type_variable].dtypes.Contains(dtype)) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::optional<int64_t> Call::GetInt(std::string_view operand) const {
  const TensorPtr tensor = FindInput(*this, operand);
  if (!tensor) return node.GetInt(operand);
  const std::optional<Ints> values = tensor->num_elements() == 1 ? ReadInts(*tensor) : std::nullopt;
  return values ? std::optional(values->front()) : std::nullopt;
}

std::optional<Ints> Call::GetInts(std::string_view operand) const {
  const TensorPtr tensor = FindInput(*this, operand);
  if (!tensor) return node.GetInts(operand);
  return tensor->rank() <= 1 ? HeldInts(tensor) : std::nullopt;
}

std::optional<double> Call::GetFloat(std::string_view operand) const {
  const TensorPtr tensor = FindInput(*this, operand);
  if (!tensor) return node.GetFloat(operand);
  return tensor->num_elements() == 1 ? UniformValue(*tensor) : std::nullopt;
}

std::optional<int> Call::GetAxis(int rank) const {
  const std::optional<int64_t> axis = GetInt("axis");
  return axis ? NormalizeAxis(*axis, rank) : std::nullopt;
}

std::optional<Ints> Call::GetAxes(int rank, std::optional<Ints> otherwise) const {
  std::optional<Ints> axes = Has("axes") ? GetInts("axes") : std::move(otherwise);
  if (!axes || rank > kMaxRank) return std::nullopt;
  std::vector<bool> seen(rank);
  for (int64_t& axis : *axes) {
    const std::optional<int> normal = NormalizeAxis(axis, rank);
    if (!normal || seen[*normal]) return std::nullopt;
    seen[axis = *normal] = true;
  }
  return axes;
}

std::optional<Ints> HeldInts(const TensorPtr& tensor) {
  return tensor && tensor->num_elements() <= kMaxHeldElements ? ReadInts(*tensor) : std::nullopt;
}

std::optional<std::vector<double>> HeldDoubles(const TensorPtr& tensor) {
  return tensor && tensor->num_elements() <= kMaxHeldElements ? ReadDoubles(*tensor) : std::nullopt;
}

bool FitsInteger(double value, DType dtype) {
  const double limit = std::ldexp(1.0, BitWidth(dtype) - (IsSignedInteger(dtype) ? 1 : 0));
  return value < limit && std::trunc(value) >= (IsSignedInteger(dtype) ? -limit : 0);
}

Ints Iota(int64_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

int64_t Product(const Ints& dims, size_t first, size_t last) {
  return *CountElements(std::span(dims).subspan(first, std::min(last, dims.size()) - first));
}

TensorPtr Zeros(DType dtype, const Ints& dims) {
  if (BitWidth(dtype) == 0 || dtype == DType::kFloat8E8M0) return nullptr;
  return Expanded(TensorFromBytes(dtype, {}, std::string((BitWidth(dtype) + 7) / 8, '\0')), dims);
}

TensorPtr Selected(const TensorPtr& condition, const TensorPtr& a, const TensorPtr& b) {
  if (!a) return nullptr;
  return Mapped(a->dtype(), {condition, a, b},
                [size = ElementSize(a->dtype())](auto in, std::byte* out, int64_t count) {
                  for (int64_t i = 0; i < count; ++i) {
                    std::memcpy(out + i * size, in[in[0][i] != std::byte{0} ? 1 : 2] + i * size, size);
                  }
                });
}

}  // namespace eval

bool CanEvaluate(const Node& node) { return node.understood() && eval::FindKernel(node) && IsPure(node); }

std::optional<std::vector<TensorPtr>> Evaluate(const Node& node, std::span<const TensorPtr> inputs) {
  if (!CanEvaluate(node) || !eval::FitSignature(*node.op().signature, inputs)) return std::nullopt;
  std::vector<TensorPtr> outputs = (*eval::FindKernel(node))({node, inputs}).tensors;
  const auto usable = [](const TensorPtr& output) { return output && output->rank() <= eval::kMaxRank; };
  if (outputs.size() != node.outputs().size() || !std::ranges::all_of(outputs, usable)) return std::nullopt;
  return outputs;
}

}  // namespace ortopt
