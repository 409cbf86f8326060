// Spells one node out in others. Unlike a rule, a lowering has no choice, so it does not ask the target.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "passes/emit.h"
#include "passes/rewriter.h"

namespace ortopt {

class Builder;

using Values = std::vector<Value*>;
// What replaces each output. Empty if the node stays, perhaps edited.
using Lowered = absl::StatusOr<Values>;
using Lowering = Lowered (*)(Node& node, Builder& b);

// One dimension or index: a number, or an int64 tensor of shape [1].
struct Size {
  Size(int64_t constant) : number(constant) {}
  Size(int constant) : number(constant) {}
  Size(Value* computed) : value(computed) {}
  int64_t number = 0;
  Value* value = nullptr;
};

// Every method builds for the model's opset. An attribute that it takes as an input becomes one.
class Builder {
 public:
  static constexpr int64_t kEnd = std::numeric_limits<int64_t>::max();

  explicit Builder(Model& model);
  Builder(const Builder&) = delete;

  // Returns whether the node was replaced. If this fails, nothing that was built remains.
  absl::StatusOr<bool> Lower(Node& node, absl::FunctionRef<Lowered(Node&, Builder&)> lowering);

  // A small int64 result that inference proves constant is returned as a constant.
  Value* Op(std::string_view op, Values inputs, Attributes attributes = {});
  Values Op(std::string_view op, Values inputs, Attributes attributes, int num_outputs);
  // The outputs of a node like `node`, on other inputs.
  Values Copy(const Node& node, Values inputs);

  Value* Constant(const TensorPtr& tensor, std::string_view name = "") { return rewriter_.Constant(tensor, name); }
  Value* Scalar(DType dtype, double number) { return rewriter_.Scalar(dtype, number); }
  Value* Number(Value* like, double number);
  Value* List(const std::vector<Size>& sizes);
  Value* SizeOf(Value* x, int64_t axis);
  // 0, 1, ..., count - 1.
  Value* Count(Size count);

  // These return their first argument if the second is null, or if there is nothing to do.
  Value* Add(Value* x, Value* y) { return y ? Op("Add", {x, y}) : x; }
  Value* Sub(Value* x, Value* y) { return y ? Op("Sub", {x, y}) : x; }
  Value* Mul(Value* x, Value* y) { return y ? Op("Mul", {x, y}) : x; }
  Value* Scale(Value* x, double factor) { return factor == 1 ? x : Mul(x, Number(x, factor)); }
  // These give null for null.
  Value* Cast(Value* x, DType dtype);
  Value* CastLike(Value* x, Value* like);
  // In float, unless it is double already.
  Value* Widen(Value* x) { return x && x->dtype() == DType::kDouble ? x : Cast(x, DType::kFloat); }

  Value* Reshape(Value* x, const std::vector<Size>& sizes) { return Op("Reshape", {x, List(sizes)}); }
  // In these two, a size of 0 means 0.
  Value* ReshapeLike(Value* x, Value* like);
  Value* ReshapeWithoutAllowZero(Value* x, Value* target);
  Value* Transpose(Value* x, const Ints& perm) { return Op("Transpose", {x}, {{"perm", perm}}); }
  Value* Unsqueeze(Value* x, const Ints& axes) { return Op("Unsqueeze", {x}, {{"axes", axes}}); }
  Value* Concat(Values parts, int64_t axis) { return Op("Concat", std::move(parts), {{"axis", axis}}); }
  Value* Gather(Value* x, Value* indices, int64_t axis) { return Op("Gather", {x, indices}, {{"axis", axis}}); }
  Value* Slice(Value* x, int64_t axis, Size start, Size end, int64_t step = 1);
  // Appends zeros along one axis.
  Value* PadEnd(Value* x, int rank, int axis, Size count);

 private:
  Target target_ = Target::Unchecked();
  PassReport report_;
  PassContext context_{target_, report_};
  Rewriter rewriter_;
};

// Why a lowering or a conversion cannot be done.
template <typename... Parts>
absl::Status Unsupported(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

void RenameAttribute(Node& node, std::string_view from, std::string_view to);

// Refuses a node with an input past the first `num_inputs`, or with an attribute that is not listed and does not have
// its default.
absl::Status CheckOnly(const Node& node, size_t num_inputs, std::initializer_list<std::string_view> attributes);

}  // namespace ortopt
