// What the evaluator's kernels share. A kernel checks its own arguments, since inference may have seen none of them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "graph/graph.h"

namespace ortopt::eval {

// The most elements that a kernel holds in memory for one tensor, and the most steps that it takes at once.
inline constexpr int64_t kMaxHeldElements = 1 << 20;
inline constexpr int64_t kMaxSteps = 1 << 25;

// A node with tensors for its inputs. The readers are as Node's, but look at these tensors.
struct Call {
  TensorPtr input(size_t slot) const { return slot < inputs.size() ? inputs[slot] : nullptr; }
  bool Has(std::string_view operand) const { return node.Has(operand); }
  std::optional<int64_t> GetInt(std::string_view operand) const;
  std::optional<Ints> GetInts(std::string_view operand) const;
  std::optional<double> GetFloat(std::string_view operand) const;
  bool GetFlag(std::string_view attribute) const { return GetInt(attribute).value_or(0) != 0; }
  // The operand "axis", counted from the front.
  std::optional<int> GetAxis(int rank) const;
  // The operand "axes", counted from the front and without repeats; `otherwise` if it is absent.
  std::optional<Ints> GetAxes(int rank, std::optional<Ints> otherwise = std::nullopt) const;

  const Node& node;
  std::span<const TensorPtr> inputs;  // Every required one is there.
};

// No tensors, or a null among them, if the kernel gives up.
struct Outputs {
  Outputs() = default;
  Outputs(TensorPtr tensor) : tensors{std::move(tensor)} {}
  Outputs(std::vector<TensorPtr> all) : tensors(std::move(all)) {}
  std::vector<TensorPtr> tensors;
};

using Kernel = std::function<Outputs(const Call&)>;
// Entries stay put, so that `table[a] = table[b] = kernel` is safe.
using KernelTable = absl::node_hash_map<std::string_view, Kernel>;

void AddElementwiseKernels(KernelTable& table);
void AddMovementKernels(KernelTable& table);
void AddIndexingKernels(KernelTable& table);
void AddReductionKernels(KernelTable& table);

// As ReadInts and ReadDoubles, but nothing for a tensor that is null or too large to hold.
std::optional<Ints> HeldInts(const TensorPtr& tensor);
std::optional<std::vector<double>> HeldDoubles(const TensorPtr& tensor);

// Whether `value`, with its fraction dropped, is one of an integer type's.
bool FitsInteger(double value, DType dtype);
// From here on a double cannot hold every integer.
inline constexpr double kExactIntegerLimit = 0x1p53;

// 0, 1, ... count - 1.
Ints Iota(int64_t count);
// Of dims[first, last), which belong to a tensor.
int64_t Product(const Ints& dims, size_t first, size_t last = SIZE_MAX);
// Null if the type has no bytes.
TensorPtr Zeros(DType dtype, const Ints& dims);
// `a` where the bool `condition` holds and `b` elsewhere, with broadcasting.
TensorPtr Selected(const TensorPtr& condition, const TensorPtr& a, const TensorPtr& b);

}  // namespace ortopt::eval
