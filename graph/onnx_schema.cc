// Signatures and function bodies from libonnx's schemas.
#include "graph/onnx_schema.h"

#include <algorithm>
#include <exception>
#include <map>
#include <mutex>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "graph/contrib_signatures.h"
#include "graph/infer/onnx_bridge.h"
#include "graph/model.h"
#include "graph/onnx_function.h"
#include "graph/op.h"
#include "onnx/defs/operator_sets.h"
#include "onnx/defs/operator_sets_ml.h"
#include "onnx/defs/schema.h"

namespace ortopt {
namespace {

using Arity = Signature::Parameter::Arity;
using FormalParameter = onnx::OpSchema::FormalParameter;

struct SchemaBuilder {
  std::string_view type;
  int version;
  bool is_ml;
  onnx::OpSchema (*build)();
};

// libonnx's registry builds all of its schemas at once, which takes longer than optimizing a small model.
#define ORTOPT_SCHEMA(domain, version, type)              \
  {#type, version, std::string_view(#domain) == "OnnxML", \
   &onnx::GetOpSchema<onnx::ONNX_OPERATOR_SET_SCHEMA_CLASS_NAME(domain, version, type)>},
constexpr SchemaBuilder kSchemaBuilders[] = {
// NOLINT(modernize-avoid-c-arrays): the included file decides the size.
#include "onnx_schemas.inc"
};
#undef ORTOPT_SCHEMA

Signature::TypeVariable TypeVariableOf(const FormalParameter& parameter) {
  Signature::TypeVariable variable{.name = parameter.GetTypeStr()};
  for (const std::string* type : parameter.GetTypes()) {
    std::string_view element = *type;
    if (!absl::ConsumePrefix(&element, "tensor(")) {
      variable.allows_containers = true;
    } else if (const std::optional<DType> dtype = DTypeNamed(absl::StripSuffix(element, ")"))) {
      variable.dtypes.Insert(*dtype);
    }
  }
  return variable;
}

Arity ArityOf(const FormalParameter& parameter) {
  if (parameter.GetOption() == onnx::OpSchema::Single) return Arity::kSingle;
  if (parameter.GetOption() == onnx::OpSchema::Optional) return Arity::kOptional;
  return parameter.GetIsHomogeneous() ? Arity::kVariadic : Arity::kVariadicOfMixedTypes;
}

std::vector<Signature::Parameter> ConvertParameters(const std::vector<FormalParameter>& formals,
                                                    std::vector<Signature::TypeVariable>& variables) {
  std::vector<Signature::Parameter> parameters;
  for (const FormalParameter& formal : formals) {
    const auto index =
        std::ranges::find(variables, formal.GetTypeStr(), &Signature::TypeVariable::name) - variables.begin();
    if (index == std::ssize(variables)) variables.push_back(TypeVariableOf(formal));
    parameters.push_back({formal.GetName(), static_cast<int>(index), ArityOf(formal)});
  }
  return parameters;
}

// The few kinds of constant that function bodies have.
AttributeValue ConvertTensor(const onnx::TensorProto& tensor) {
  const auto dtype = static_cast<DType>(tensor.data_type());
  const Ints dims(tensor.dims().begin(), tensor.dims().end());
  if (tensor.has_raw_data()) return TensorFromBytes(dtype, dims, tensor.raw_data());
  std::vector<double> reals(tensor.float_data().begin(), tensor.float_data().end());
  reals.insert(reals.end(), tensor.double_data().begin(), tensor.double_data().end());
  if (!reals.empty()) return TensorFromDoubles(dtype, dims, reals);
  Ints integers(tensor.int32_data().begin(), tensor.int32_data().end());
  integers.insert(integers.end(), tensor.int64_data().begin(), tensor.int64_data().end());
  if (IsFloat(dtype) || CountElements(dims) != std::ssize(integers)) return {};
  return TensorFromInts(dtype, dims, integers);
}

AttributeValue ConvertAttribute(const onnx::AttributeProto& value) {
  switch (value.type()) {
    case onnx::AttributeProto::INT: return value.i();
    case onnx::AttributeProto::FLOAT: return value.f();
    case onnx::AttributeProto::STRING: return value.s();
    case onnx::AttributeProto::INTS: return Ints(value.ints().begin(), value.ints().end());
    case onnx::AttributeProto::FLOATS: return std::vector<float>(value.floats().begin(), value.floats().end());
    case onnx::AttributeProto::STRINGS: return std::vector<std::string>(value.strings().begin(), value.strings().end());
    case onnx::AttributeProto::TENSOR: return ConvertTensor(value.t());
    default: return {};
  }
}

AttributeValue EmptyValue(onnx::AttributeProto::AttributeType type) {
  if (type == onnx::AttributeProto::TENSOR) return TensorPtr();
  if (type == onnx::AttributeProto::GRAPH) return static_cast<Graph*>(nullptr);
  onnx::AttributeProto empty;
  empty.set_type(type);
  return ConvertAttribute(empty);
}

Signature Convert(const onnx::OpSchema& schema) {
  Signature signature{.since_version = schema.since_version()};
  signature.inputs = ConvertParameters(schema.inputs(), signature.type_variables);
  signature.outputs = ConvertParameters(schema.outputs(), signature.type_variables);
  for (const auto& [name, attribute] : schema.attributes()) {
    signature.attributes.push_back(
        {name, attribute.required, ConvertAttribute(attribute.default_value), EmptyValue(attribute.type).index()});
  }
  std::ranges::sort(signature.attributes, {}, &Signature::AttributeSpec::name);
  return signature;
}

// GroupNormalization-18 was deprecated in hindsight, when models and runtimes already had it.
bool IsWithdrawn(const onnx::OpSchema& schema) { return schema.Deprecated() && schema.Name() != "GroupNormalization"; }

std::optional<onnx::FunctionProto> BuildBody(const onnx::OpSchema& schema, const Node& node) {
  const auto opset = static_cast<int>(std::min(node.graph().model().opset(), NewestKnownOpset()));
  if (const onnx::FunctionProto* body = schema.GetFunction(opset)) return *body;
  if (!schema.HasContextDependentFunction()) return std::nullopt;

  onnx::NodeProto call;
  std::vector<onnx::TypeProto> types;
  std::vector<Dim> symbols;
  for (const Value* input : node.inputs()) {
    call.add_input(input ? "present" : "");
    types.push_back(input ? ToProto(input->facts(), symbols) : onnx::TypeProto());
  }
  for (const Value* output : node.outputs()) call.add_output(output ? "present" : "");
  for (const Attribute& attribute : node.attributes()) {
    if (!AddAttribute(attribute, call)) return std::nullopt;
  }
  try {
    schema.Verify(call);
    onnx::FunctionProto body;
    if (schema.BuildContextDependentFunction(onnx::FunctionBodyBuildContextImpl(call, types), body, opset)) return body;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): that is how libonnx says that it has no body.
  }
  return std::nullopt;
}

}  // namespace

std::optional<OnnxFunction> FindOnnxFunction(const Node& node) {
  const Op& op = node.op();
  const onnx::OpSchema* schema = FindOnnxSchema(op.domain, op.type, op.signature->since_version);
  const std::optional<onnx::FunctionProto> body = schema ? BuildBody(*schema, node) : std::nullopt;
  if (!body) return std::nullopt;

  const auto names = [](const auto& list) { return std::vector<std::string>(list.begin(), list.end()); };
  OnnxFunction function{names(body->input()), names(body->output())};
  for (const onnx::NodeProto& inner : body->node()) {
    Attributes& attributes =
        function.steps.emplace_back(inner.op_type(), names(inner.input()), names(inner.output())).attributes;
    for (const onnx::AttributeProto& attribute : inner.attribute()) {
      if (attribute.ref_attr_name().empty()) {
        attributes.push_back({attribute.name(), ConvertAttribute(attribute)});
        if (std::holds_alternative<std::monostate>(attributes.back().value)) return std::nullopt;
      } else if (const AttributeValue* given = node.FindAttribute(attribute.ref_attr_name())) {
        attributes.push_back({attribute.name(), *given});
      }
    }
  }
  return function;
}

const onnx::OpSchema* FindOnnxSchema(std::string_view domain, std::string_view type, int64_t version) {
  if (!domain.empty() && domain != kMlDomain) return nullptr;
  const SchemaBuilder* found = nullptr;
  for (const SchemaBuilder& builder : kSchemaBuilders) {
    if (builder.type != type || builder.is_ml == domain.empty() || builder.version > version) continue;
    if (!found || builder.version > found->version) found = &builder;
  }
  if (!found) return nullptr;

  static std::mutex mutex;
  static auto& schemas = *new std::map<const SchemaBuilder*, onnx::OpSchema>;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = schemas.try_emplace(found);
  if (is_new) (entry->second = found->build()).Finalize();
  return &entry->second;
}

const Signature* FindSignature(std::string_view domain, std::string_view type, int64_t version) {
  static std::mutex mutex;
  static auto& signatures = *new std::map<std::pair<std::string, int>, Signature>;

  const onnx::OpSchema* schema = FindOnnxSchema(domain, type, version);
  if (schema && IsWithdrawn(*schema)) return nullptr;
  const bool may_be_contrib = (domain.empty() && type.find('.') == std::string_view::npos) || domain == kContribDomain;
  if (!schema && (!may_be_contrib || version < 1)) return nullptr;

  std::pair key(absl::StrCat(domain, domain.empty() ? "" : ".", type), schema ? schema->since_version() : 0);
  const std::scoped_lock lock(mutex);
  if (const auto found = signatures.find(key); found != signatures.end()) return &found->second;
  std::optional<Signature> signature = schema ? Convert(*schema) : ParseContribSignature(key.first);
  return signature ? &signatures.emplace(std::move(key), *std::move(signature)).first->second : nullptr;
}

int64_t NewestKnownOpset() {
  return onnx::OpSchemaRegistry::DomainToVersionRange::Instance().LastReleaseVersionMap().at("");
}

}  // namespace ortopt
