// The inference of one node, as a shape rule sees it.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_format.h"
#include "graph/infer/state.h"

namespace ortopt {

using Contents = std::vector<Dim>;

// Larger ranks are treated as unknown.
inline constexpr int kMaxRank = 64;

class Inference {
 public:
  enum class Defect { kNone, kShape, kOther };

  explicit Inference(Node& inferred);

  Node& node;
  InferenceState& state;

  // Inputs. Nothing is known about an omitted one.
  int num_inputs() const { return static_cast<int>(node.inputs().size()); }
  bool has(int slot) const { return node.input(slot) != nullptr; }
  const Facts& in(int slot) const {
    const Value* value = node.input(slot);
    return value ? value->facts() : kNothing;
  }
  const Shape* shape(int slot) const { return in(slot).shape ? &*in(slot).shape : nullptr; }
  // Null unless the rank is known and within these bounds.
  const Shape* shape(int slot, int min_rank, int max_rank = kMaxRank) const;
  const Contents* contents(int slot) const { return in(slot).contents ? &*in(slot).contents : nullptr; }
  // The contents, or else a symbol for each element of a short integer list.
  std::optional<Contents> Elements(int slot) const;
  // The same for an operand that some opsets take as an attribute.
  std::optional<Contents> Elements(std::string_view operand) const;
  // The only element.
  std::optional<Dim> Scalar(int slot) const;
  int64_t Int(std::string_view attribute, int64_t fallback = 0) const;
  // Counted from the front. Records a defect if it is out of range.
  std::optional<int> Axis(int64_t axis, size_t rank);

  // Outputs. What is written for an omitted one is ignored.
  int num_outputs() const { return static_cast<int>(node.outputs().size()); }
  Facts& out(int slot = 0) { return slot < num_outputs() ? outputs_[slot] : ignored_ ? *ignored_ : ignored_.emplace(); }
  // An output's size, or an element of output 0, that is equal only to itself.
  Dim Fresh(int axis, int slot = 0) const;
  Dim FreshElement(int index) const;
  Shape FreshShape(size_t rank, int slot = 0) const;

  // Reasoning with the constraints of the node's graph.
  Dim Normalize(Dim dim) const { return dim.is_constant() ? dim : NormalizeSymbolic(dim); }
  bool LessOrEqual(Dim a, Dim b) const;
  Dim Smaller(Dim a, Dim b) const;
  Dim Larger(Dim a, Dim b) const;
  // Whether these sizes never occur. InferModel assumes so at first, and then puts it to the test.
  bool Excludes(const Assignment& sizes);

  // What the operator demands. A demand that cannot be met is a defect, and any other becomes a constraint.
  Dim RequireEqual(Dim a, Dim b, std::string_view what);  // Returns the simpler.
  void RequireNonZero(Dim size, std::string_view what);
  Dim Broadcast(Dim a, Dim b);
  Shape Broadcast(std::span<const Dim> a, std::span<const Dim> b);

  // The first defect is kept. The rule may carry on with its best guess.
  template <typename... Args>
  void Fail(Defect kind, const absl::FormatSpec<Args...>& format, const Args&... args) {
    if (defect_ != Defect::kNone) return;
    defect_ = kind;
    message_ = absl::StrFormat(format, args...);
  }
  template <typename... Args>
  void FailShape(const absl::FormatSpec<Args...>& format, const Args&... args) {
    Fail(Defect::kShape, format, args...);
  }
  Defect defect() const { return defect_; }
  const std::string& message() const { return message_; }

 private:
  static const Facts kNothing;

  Dim NormalizeSymbolic(Dim dim) const;
  const Graph* Scope(const Graph& graph) const;
  const Graph* GraphToLearnIn() const;
  void Learn(absl::FunctionRef<bool(Constraints&)> add);
  bool CanReplace(Dim atom, Dim value) const;
  bool IsCappedVersion(Dim capped, Dim size);

  absl::InlinedVector<const Constraints*, 2> constraints_;  // Innermost first.
  absl::InlinedVector<Facts, 1> outputs_;
  std::optional<Facts> ignored_;
  Defect defect_ = Defect::kNone;
  std::string message_;
};

// The branch that an If always takes; null if that is not known.
Graph* TakenBranch(const Node& node);

}  // namespace ortopt
