#include "passes/repair/builder.h"

#include <algorithm>
#include <utility>

namespace ortopt {

namespace {

// Whether a 0 in `target` would copy a 0.
bool CopiesOnlyZeros(const Value& x, const Value& target) {
  const std::optional<std::vector<Dim>>& sizes = target.facts().contents;
  bool same = sizes.has_value();
  for (size_t axis = 0; same && axis < sizes->size(); ++axis) {
    const Dim size = (*sizes)[axis];
    same = ProvedDifferent(size, 0) || (x.shape() && axis < x.shape()->size() && (*x.shape())[axis] == size);
  }
  return same;
}

}  // namespace

Builder::Builder(Model& model) : rewriter_(model, context_) {}

absl::StatusOr<bool> Builder::Lower(Node& node, absl::FunctionRef<Lowered(Node&, Builder&)> lowering) {
  absl::StatusOr<bool> replaced = false;
  const auto apply = [&](Node& root, Rewriter& rw) {
    const Lowered results = lowering(root, *this);
    if (!results.ok()) {
      replaced = results.status();
      return Outcome::kDeclined;
    }
    if (results->empty()) return Outcome::kNoMatch;
    std::vector<Replacement> replacements;
    for (Value* output : root.outputs()) {
      if (!output || output->uses().empty()) continue;
      const size_t slot = output->output_slot();
      replacements.push_back({output, slot < results->size() ? (*results)[slot] : nullptr});
    }
    const Outcome outcome = rw.Replace(replacements, SameShape::kByConstruction);
    if (outcome == Outcome::kRewritten) {
      replaced = true;
      rw.RemoveIfDead(&root);
    } else {
      replaced = Unsupported(report_.declined.back().reason);
    }
    return outcome;
  };
  rewriter_.Apply({.apply = apply}, node);
  return replaced;
}

Value* Builder::Op(std::string_view op, Values inputs, Attributes attributes) {
  Value* result = rewriter_.Add(op, std::move(inputs), std::move(attributes));
  const Facts& facts = result->facts();
  if (facts.dtype != DType::kInt64 || !facts.contents || !facts.shape) return result;
  const std::optional<Ints> dims = ConstantInts(*facts.shape);
  const std::optional<Ints> elements = ConstantInts(*facts.contents);
  return dims && elements ? Constant(TensorFromInts(DType::kInt64, *dims, *elements)) : result;
}

Values Builder::Op(std::string_view op, Values inputs, Attributes attributes, int num_outputs) {
  const auto outputs = rewriter_.AddNode(op, std::move(inputs), std::move(attributes), num_outputs).outputs();
  return {outputs.begin(), outputs.end()};
}

Values Builder::Copy(const Node& node, Values inputs) {
  const auto outputs = rewriter_.AddCopy(node, std::move(inputs)).outputs();
  return {outputs.begin(), outputs.end()};
}

Value* Builder::Number(Value* like, double number) {
  const DType dtype = like->dtype();
  return IsFloat(dtype) || IsInteger(dtype) ? Scalar(dtype, number) : CastLike(Scalar(DType::kFloat, number), like);
}

Value* Builder::List(const std::vector<Size>& sizes) {
  Values parts;
  Ints numbers;
  for (const Size& size : sizes) {
    if (!size.value) {
      numbers.push_back(size.number);
      continue;
    }
    if (!numbers.empty()) parts.push_back(rewriter_.IntList(std::exchange(numbers, {})));
    parts.push_back(size.value);
  }
  if (!numbers.empty() || parts.empty()) parts.push_back(rewriter_.IntList(numbers));
  return parts.size() == 1 ? parts[0] : Concat(parts, 0);
}

Value* Builder::SizeOf(Value* x, int64_t axis) { return Gather(Op("Shape", {x}), List({axis}), 0); }

Value* Builder::Count(Size count) {
  Value* limit = Op("Squeeze", {List({count})}, {{"axes", Ints{0}}});
  return Op("Range", {Scalar(DType::kInt64, 0), limit, Scalar(DType::kInt64, 1)});
}

Value* Builder::Cast(Value* x, DType dtype) {
  return !x || x->dtype() == dtype ? x : Op("Cast", {x}, {{"to", static_cast<int64_t>(dtype)}});
}

Value* Builder::CastLike(Value* x, Value* like) {
  return x && like->dtype() == DType::kUnknown ? Op("CastLike", {x, like}) : Cast(x, like->dtype());
}

Value* Builder::ReshapeLike(Value* x, Value* like) {
  Value* target = Op("Shape", {like});
  const bool has_allow_zero = rewriter_.model().FindOp("Reshape").signature->FindAttribute("allowzero");
  if (!has_allow_zero || CopiesOnlyZeros(*x, *target)) return ReshapeWithoutAllowZero(x, target);
  return Op("Reshape", {x, target}, {{"allowzero", int64_t{1}}});
}

// A 0 in the target copies a dimension of the input. So the input is given a 0 at each such place.
Value* Builder::ReshapeWithoutAllowZero(Value* x, Value* target) {
  if (CopiesOnlyZeros(*x, *target)) return Op("Reshape", {x, target});
  Value* zero = List({0});
  Value* nonzero = Cast(Op("Not", {Op("Equal", {target, zero})}), DType::kInt64);
  Value* ones = Add(Mul(target, zero), List({1}));
  Value* column = Reshape(x, {-1, Slice(ones, 0, 1, kEnd)});
  return Op("Reshape", {Op("Expand", {column, nonzero}), target});
}

Value* Builder::Slice(Value* x, int64_t axis, Size start, Size end, int64_t step) {
  return Op("Slice", {x, List({start}), List({end}), List({axis}), step == 1 ? nullptr : List({step})});
}

Value* Builder::PadEnd(Value* x, int rank, int axis, Size count) {
  std::vector<Size> pads(2 * static_cast<size_t>(rank), 0);
  pads[rank + axis] = count;
  return Op("Pad", {x, List(pads)});
}

void RenameAttribute(Node& node, std::string_view from, std::string_view to) {
  const auto found = std::ranges::find(node.attributes(), from, &Attribute::name);
  if (found == node.attributes().end()) return;
  node.SetAttribute({std::string(to), found->value});
  node.RemoveAttribute(from);
}

absl::Status CheckOnly(const Node& node, size_t num_inputs, std::initializer_list<std::string_view> attributes) {
  const Signature& signature = *node.op().signature;
  for (size_t slot = num_inputs; slot < node.inputs().size(); ++slot) {
    const Signature::Parameter* parameter = signature.input(static_cast<int>(slot));
    if (node.input(slot)) {
      return Unsupported("it has the input '", parameter ? parameter->name : node.input(slot)->name, "'");
    }
  }
  for (const Attribute& attribute : node.attributes()) {
    if (std::ranges::count(attributes, attribute.name) > 0) continue;
    if (attribute.value != signature.FindAttribute(attribute.name)->default_value) {
      return Unsupported("it has the attribute '", attribute.name, "'");
    }
  }
  return absl::OkStatus();
}

}  // namespace ortopt
