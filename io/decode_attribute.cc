// Attributes of every type.
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "io/decode.h"
#include "io/proto_annotations.h"

namespace ortopt {
namespace {

using onnx::AttributeProto;

template <typename Result, typename Repeated>
Result TakeList(Repeated& repeated) {
  Result result(repeated.begin(), repeated.end());
  repeated.Clear();
  return result;
}

// The first IR versions had no `type` field.
AttributeProto::AttributeType TypeOf(const AttributeProto& proto) {
  if (proto.type() != AttributeProto::UNDEFINED) return proto.type();
  const std::pair<bool, AttributeProto::AttributeType> present[] = {
      {proto.has_t(), AttributeProto::TENSOR},
      {proto.has_g(), AttributeProto::GRAPH},
      {proto.has_f(), AttributeProto::FLOAT},
      {proto.has_i(), AttributeProto::INT},
      {proto.has_s(), AttributeProto::STRING},
      {proto.floats_size() > 0, AttributeProto::FLOATS},
      {proto.ints_size() > 0, AttributeProto::INTS},
      {proto.strings_size() > 0, AttributeProto::STRINGS},
      {proto.tensors_size() > 0, AttributeProto::TENSORS},
      {proto.graphs_size() > 0, AttributeProto::GRAPHS},
  };
  for (const auto& [is_present, type] : present) {
    if (is_present) return type;
  }
  return AttributeProto::UNDEFINED;
}

// A tensor or graph in a field that the type does not select would be kept without its payload or its captures.
bool HasStrayField(const AttributeProto& proto, AttributeProto::AttributeType type) {
  return (proto.has_t() && type != AttributeProto::TENSOR) || (proto.has_g() && type != AttributeProto::GRAPH) ||
         (proto.tensors_size() > 0 && type != AttributeProto::TENSORS) ||
         (proto.graphs_size() > 0 && type != AttributeProto::GRAPHS) ||
         (proto.has_sparse_tensor() && type != AttributeProto::SPARSE_TENSOR) ||
         (proto.sparse_tensors_size() > 0 && type != AttributeProto::SPARSE_TENSORS);
}

// The tensors' own names and annotations remain in the attribute's.
absl::StatusOr<AttributeValue> TakeTensors(AttributeProto& proto, bool is_list, const TensorSources& sources) {
  if (!is_list) {
    ABSL_ASSIGN_OR_RETURN(TensorPtr tensor, DecodeTensor(*proto.mutable_t(), sources));
    if (proto.t().ByteSizeLong() == 0) proto.clear_t();
    return tensor;
  }
  std::vector<TensorPtr> tensors;
  for (onnx::TensorProto& tensor : *proto.mutable_tensors()) {
    ABSL_ASSIGN_OR_RETURN(tensors.emplace_back(), DecodeTensor(tensor, sources));
  }
  return tensors;
}

AttributeValue TakeGraphs(AttributeProto& proto, bool is_list, SubgraphDecoder decode_subgraph) {
  if (!is_list) {
    Graph* subgraph = decode_subgraph(*proto.mutable_g());
    proto.clear_g();
    return subgraph;
  }
  std::vector<Graph*> subgraphs;
  for (onnx::GraphProto& subgraph : *proto.mutable_graphs()) subgraphs.push_back(decode_subgraph(subgraph));
  proto.clear_graphs();
  return subgraphs;
}

absl::StatusOr<AttributeValue> TakeOpaque(AttributeProto& proto, AttributeProto::AttributeType type,
                                          const TensorSources& sources) {
  auto opaque = std::make_shared<OpaqueAttribute>();
  opaque->is_list = type == AttributeProto::SPARSE_TENSORS || type == AttributeProto::TYPE_PROTOS;
  opaque->holds_types = type == AttributeProto::TYPE_PROTO || type == AttributeProto::TYPE_PROTOS;
  if (type == AttributeProto::TYPE_PROTO) opaque->types.push_back(proto.tp().SerializeAsString());
  if (type == AttributeProto::TYPE_PROTOS) {
    for (const onnx::TypeProto& one : proto.type_protos()) opaque->types.push_back(one.SerializeAsString());
  }
  if (type == AttributeProto::SPARSE_TENSOR) proto.add_sparse_tensors()->Swap(proto.mutable_sparse_tensor());
  for (onnx::SparseTensorProto& sparse : *proto.mutable_sparse_tensors()) {
    ABSL_ASSIGN_OR_RETURN(opaque->sparse_tensors.emplace_back(), DecodeSparseTensor(sparse, sources));
  }
  proto.clear_tp();
  proto.clear_type_protos();
  proto.clear_sparse_tensor();
  proto.clear_sparse_tensors();
  return std::shared_ptr<const OpaqueAttribute>(std::move(opaque));
}

absl::StatusOr<AttributeValue> TakeValue(AttributeProto& proto, const TensorSources& sources,
                                         SubgraphDecoder decode_subgraph) {
  const AttributeProto::AttributeType type = TypeOf(proto);
  const bool is_reference = !proto.ref_attr_name().empty();
  if (HasStrayField(proto, is_reference ? AttributeProto::UNDEFINED : type)) {
    return absl::InvalidArgumentError("it holds a tensor or graph, though its type says otherwise");
  }
  AttributeValue value;
  if (is_reference) {
    value = AttributeReference{proto.ref_attr_name(), proto.type()};
    proto.clear_ref_attr_name();
    return value;
  }
  switch (type) {
    case AttributeProto::UNDEFINED: return value;
    case AttributeProto::FLOAT: return value = proto.f(), proto.clear_f(), value;
    case AttributeProto::INT: return value = int64_t{proto.i()}, proto.clear_i(), value;
    case AttributeProto::STRING: return value = proto.s(), proto.clear_s(), value;
    case AttributeProto::FLOATS: return TakeList<std::vector<float>>(*proto.mutable_floats());
    case AttributeProto::INTS: return TakeList<Ints>(*proto.mutable_ints());
    case AttributeProto::STRINGS: return TakeList<std::vector<std::string>>(*proto.mutable_strings());
    case AttributeProto::TENSOR:
    case AttributeProto::TENSORS: return TakeTensors(proto, type == AttributeProto::TENSORS, sources);
    case AttributeProto::GRAPH:
    case AttributeProto::GRAPHS: return TakeGraphs(proto, type == AttributeProto::GRAPHS, decode_subgraph);
    default: return TakeOpaque(proto, type, sources);
  }
}

}  // namespace

absl::Status DecodeAttribute(AttributeProto& proto, const TensorSources& sources, SubgraphDecoder decode_subgraph,
                             Attribute& attribute) {
  attribute.name = TakeName(proto);
  absl::StatusOr<AttributeValue> value = TakeValue(proto, sources, decode_subgraph);
  if (!value.ok()) return InContext(absl::StrCat("attribute '", attribute.name, "'"), value.status());
  attribute.value = *std::move(value);
  if (!std::holds_alternative<std::monostate>(attribute.value)) proto.clear_type();
  attribute.annotations = TakeAnnotations(proto);
  return absl::OkStatus();
}

}  // namespace ortopt
