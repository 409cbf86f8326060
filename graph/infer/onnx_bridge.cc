#include "graph/infer/onnx_bridge.h"

#include <algorithm>
#include <deque>
#include <exception>
#include <unordered_map>
#include <variant>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "graph/onnx_schema.h"
#include "onnx/defs/schema.h"
#include "onnx/shape_inference/implementation.h"

namespace ortopt {
namespace {

// The tensor type inside any nesting of containers; null if there is none.
onnx::TypeProto::Tensor* InnerTensor(onnx::TypeProto& outer) {
  onnx::TypeProto* type = &outer;
  while (!type->has_tensor_type()) {
    if (type->has_sequence_type()) {
      type = type->mutable_sequence_type()->mutable_elem_type();
    } else if (type->has_optional_type()) {
      type = type->mutable_optional_type()->mutable_elem_type();
    } else if (type->has_map_type()) {
      type = type->mutable_map_type()->mutable_value_type();
    } else {
      return nullptr;
    }
  }
  return type->mutable_tensor_type();
}

// A container keeps only constant sizes: a name would outlive the symbol that it stands for.
void DropSymbolicSizes(onnx::TypeProto& type) {
  onnx::TypeProto::Tensor* tensor = InnerTensor(type);
  if (!tensor || !tensor->has_shape()) return;
  for (onnx::TensorShapeProto::Dimension& dim : *tensor->mutable_shape()->mutable_dim()) {
    if (!dim.has_dim_value() || dim.dim_value() < 0) dim.Clear();
  }
}

std::optional<onnx::TensorProto> SmallData(const Facts& facts) {
  TensorPtr tensor = facts.constant;
  if (!tensor && facts.contents && facts.shape) {
    const std::optional<Ints> dims = ConstantInts(*facts.shape), values = ConstantInts(*facts.contents);
    if (dims && values) tensor = TensorFromInts(facts.dtype, *dims, *values);
  }
  if (!tensor || tensor->strings() || tensor->num_elements() > Facts::kMaxContents) return std::nullopt;
  const absl::StatusOr<std::string> bytes = ReadBytes(*tensor);
  if (!bytes.ok()) return std::nullopt;
  onnx::TensorProto proto;
  proto.set_data_type(static_cast<int>(tensor->dtype()));
  proto.mutable_dims()->Assign(tensor->dims().begin(), tensor->dims().end());
  proto.set_raw_data(*bytes);
  return proto;
}

void SetOutput(Inference& ctx, int slot, onnx::TypeProto& type, const std::vector<Dim>& symbols) {
  Facts& facts = ctx.out(slot);
  if (type.value_case() == onnx::TypeProto::VALUE_NOT_SET) return;
  if (!type.has_tensor_type()) {
    DropSymbolicSizes(type);
    facts = {.container = type.SerializeAsString()};
    return;
  }
  const onnx::TypeProto::Tensor& tensor = type.tensor_type();
  if (tensor.elem_type() > 0 && tensor.elem_type() <= UINT8_MAX) facts.dtype = static_cast<DType>(tensor.elem_type());
  if (!tensor.has_shape()) return;
  Shape& shape = facts.shape.emplace();
  for (const onnx::TensorShapeProto::Dimension& dim : tensor.shape().dim()) {
    if (size_t index = 0; absl::SimpleAtoi(dim.dim_param(), &index) && index < symbols.size()) {
      shape.push_back(symbols[index]);
    } else {
      const bool fixed = dim.has_dim_value() && dim.dim_value() >= 0;
      shape.push_back(fixed ? dim.dim_value() : ctx.Fresh(static_cast<int>(shape.size()), slot));
    }
  }
}

}  // namespace

onnx::TypeProto ToProto(const Facts& facts, std::vector<Dim>& symbols) {
  onnx::TypeProto type;
  if (!facts.container.empty()) {
    if (type.ParseFromString(facts.container)) DropSymbolicSizes(type);
    return type;
  }
  type.mutable_tensor_type()->set_elem_type(static_cast<int>(facts.dtype));
  if (!facts.shape) return type;
  onnx::TensorShapeProto& shape = *type.mutable_tensor_type()->mutable_shape();
  // ONNX takes the length of an integer list for a rank, and would build a shape of that many axes.
  const bool is_list = facts.dtype == DType::kInt64 && facts.shape->size() == 1;
  for (const Dim dim : *facts.shape) {
    if (dim.is_constant() && !(is_list && dim.offset() > kMaxRank)) {
      shape.add_dim()->set_dim_value(dim.offset());
    } else {
      shape.add_dim()->set_dim_param(absl::StrCat(symbols.size()));
      symbols.push_back(dim);
    }
  }
  return type;
}

bool AddAttribute(const Attribute& attribute, onnx::NodeProto& node) {
  onnx::AttributeProto& proto = *node.add_attribute();
  proto.set_name(attribute.name);
  if (const auto* integer = std::get_if<int64_t>(&attribute.value)) {
    proto.set_type(onnx::AttributeProto::INT);
    proto.set_i(*integer);
  } else if (const auto* real = std::get_if<float>(&attribute.value)) {
    proto.set_type(onnx::AttributeProto::FLOAT);
    proto.set_f(*real);
  } else if (const auto* text = std::get_if<std::string>(&attribute.value)) {
    proto.set_type(onnx::AttributeProto::STRING);
    proto.set_s(*text);
  } else if (const auto* integers = std::get_if<Ints>(&attribute.value)) {
    proto.set_type(onnx::AttributeProto::INTS);
    proto.mutable_ints()->Assign(integers->begin(), integers->end());
  } else if (const auto* reals = std::get_if<std::vector<float>>(&attribute.value)) {
    proto.set_type(onnx::AttributeProto::FLOATS);
    proto.mutable_floats()->Assign(reals->begin(), reals->end());
  } else if (const auto* texts = std::get_if<std::vector<std::string>>(&attribute.value)) {
    proto.set_type(onnx::AttributeProto::STRINGS);
    proto.mutable_strings()->Assign(texts->begin(), texts->end());
  } else if (const auto* tensor = std::get_if<TensorPtr>(&attribute.value); tensor && *tensor) {
    proto.set_type(onnx::AttributeProto::TENSOR);  // Inference reads only a tensor attribute's type and shape.
    proto.mutable_t()->set_data_type(static_cast<int>((*tensor)->dtype()));
    proto.mutable_t()->mutable_dims()->Assign((*tensor)->dims().begin(), (*tensor)->dims().end());
  } else {
    return false;
  }
  return true;
}

void InferWithOnnx(Inference& ctx) {
  const Op& op = ctx.node.op();
  const onnx::OpSchema* schema = FindOnnxSchema(op.domain, op.type, op.signature->since_version);
  if (!schema || !schema->has_type_and_shape_inference_function()) return;

  onnx::NodeProto node;
  node.set_op_type(op.type);
  node.set_domain(op.domain);
  for (const Attribute& attribute : ctx.node.attributes()) {
    if (!AddAttribute(attribute, node)) return;
  }
  std::vector<Dim> symbols;
  std::deque<onnx::TypeProto> types;
  std::deque<onnx::TensorProto> tensors;
  std::unordered_map<std::string, onnx::TypeProto*> types_by_name;
  std::unordered_map<std::string, const onnx::TensorProto*> data_by_name;
  // Some of ONNX's rules count the inputs, and would take an omitted last one for given.
  int num_inputs = ctx.num_inputs();
  while (num_inputs > 0 && !ctx.has(num_inputs - 1)) --num_inputs;
  for (int slot = 0; slot < num_inputs; ++slot) {
    const std::string name = ctx.has(slot) ? absl::StrCat("input", slot) : "";
    node.add_input(name);
    if (!ctx.has(slot)) continue;
    if (ctx.in(slot).dtype == DType::kUnknown && ctx.in(slot).container.empty()) return;
    types_by_name[name] = &types.emplace_back(ToProto(ctx.in(slot), symbols));
    if (auto data = SmallData(ctx.in(slot))) data_by_name[name] = &tensors.emplace_back(std::move(*data));
  }
  for (int slot = 0; slot < ctx.num_outputs(); ++slot) node.add_output(absl::StrCat("output", slot));

  const onnx::ShapeInferenceOptions options;
  onnx::shape_inference::InferenceContextImpl context(node, types_by_name, data_by_name, {}, options);
  try {
    schema->Verify(node);  // The inference functions rely on the attributes' types and the number of operands.
    schema->GetTypeAndShapeInferenceFunction()(context);
  } catch (const std::exception&) {
    return;
  }
  for (int slot = 0; slot < ctx.num_outputs(); ++slot) SetOutput(ctx, slot, *context.getOutputType(slot), symbols);
}

std::string WithoutShapes(const std::string& container) {
  onnx::TypeProto type;
  if (container.empty() || !type.ParseFromString(container)) return container;
  if (onnx::TypeProto::Tensor* tensor = InnerTensor(type)) tensor->clear_shape();
  return type.SerializeAsString();
}

}  // namespace ortopt
