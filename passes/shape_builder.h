// Builds the nodes that compute symbolic integers, and the nodes that give a tensor a symbolic shape or layout.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "graph/layout.h"
#include "passes/rewriter.h"

namespace ortopt {

// Whether `value` is an int64 scalar or list whose contents are known, as symbols or numbers.
bool HoldsIntegers(const Value& value);
// With 1s in front, as broadcasting adds them. `rank` is at least the shape's own.
Shape PaddedTo(size_t rank, std::span<const Dim> shape);

// `to` as the operand of an Expand, with 1 for each size that the input has already.
Shape ExpandOperand(std::span<const Dim> from, std::span<const Dim> to);

// Cheap to construct within a rule. Nodes go before the rewriter's insertion point, so nothing leaves a branch or loop
// body. Sizes are read from the graph's inputs, and what one rule has computed, the next one reuses.
//
// A function that builds gives null if it is given null, or if it cannot reach a symbol from the insertion point.
class ShapeBuilder {
 public:
  explicit ShapeBuilder(Rewriter& rw);

  // Lets sizes that the inputs do not give be read from the shape of `tensor`.
  void AddSource(Value& tensor);
  // Lets the contents of an int64 scalar or list be reused.
  void Remember(Value& integers);
  // Reuses nothing but what this builder builds or is told to remember. With `prefer_sources`, reads a size from a
  // source even where it could be computed from the inputs.
  void StartAfresh(bool prefer_sources);

  // For a rule that may narrow the inputs accepted. Holds for this builder alone.
  void AssumeNonZero(Dim size);
  // Whether the model fails wherever `size` is 0, as it does for the other sizes of a Reshape with a -1.
  bool IsNonZero(Dim size) const;

  // int64 values, of rank 0 and 1.
  Value* Scalar(Dim dim);
  Value* List(std::span<const Dim> dims);
  // Whether these can be computed without a source.
  bool FollowsFromInputs(Dim dim) const;

  // A target with 0 and -1 that takes a Reshape from `from` to `to`, for empty tensors too. `from` is empty if the
  // rank is unknown. If `free_axis` is given, it gets the -1 unless another axis needs it.
  std::optional<Ints> ConstantTarget(std::span<const Dim> from, std::span<const Dim> to, int free_axis = -1) const;
  // Whether some operator does it without a computed operand.
  bool IsConstantReshape(std::span<const Dim> from, std::span<const Dim> to) const;
  // One node, with constant operands where that is safe; none if the shape is right already.
  Value* Reshape(Value* value, std::span<const Dim> shape);
  Value* Expand(Value* value, std::span<const Dim> shape);

  // A view that covers the whole source, in the fewest of: Reshape, Transpose, Expand, Reshape.
  Value* View(Value* source, const Layout& layout);
  // The number of nodes that View would build, with a guess for operands that are not constant.
  struct Cost {
    int nodes = 0;
    bool transposes = false;
  };
  std::optional<Cost> ViewCost(std::span<const Dim> source, const Layout& layout) const;

 private:
  // A list of integers that the graph has or can get in one node: a value's shape, or else its contents.
  struct Source {
    Value* value = nullptr;
    bool of_shape = true;
    std::span<const Dim> dims() const;
  };
  using Sources = absl::flat_hash_map<Dim, Source>;
  using Memo = absl::flat_hash_map<std::pair<int, Shape>, Value*>;  // By rank and contents.
  struct Shared;

  static void Index(Source source, Sources& sources);
  std::optional<Source> FindIn(const Sources& sources, Dim dim) const;
  std::optional<Source> FindSource(Dim dim) const;
  Value* Recall(int rank, std::span<const Dim> dims) const;
  Value* Emit(std::string_view op, std::vector<Value*> inputs, Attributes attributes = {});
  Value* Element(Dim dim, int rank);
  Value* Compute(Dim dim, int rank);
  Value* ComputeAtom(const Atom& atom, int rank);
  Value* Read(Source source, std::span<const Dim> dims, int rank);
  std::pair<Source, size_t> LongestRun(std::span<const Dim> dims) const;

  Rewriter& rw_;
  Shared& shared_;
  std::optional<Memo> own_memo_;
  Sources sources_;
  bool prefer_sources_ = false;
  absl::flat_hash_set<Dim> assumed_non_zero_;
};

}  // namespace ortopt
