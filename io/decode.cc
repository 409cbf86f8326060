#include "io/decode.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "io/proto_annotations.h"
#include "io/sort_nodes.h"

namespace ortopt {
namespace {

using google::protobuf::RepeatedPtrField;
using onnx::AttributeProto;

// An empty name stays in the message, which remembers that it was there.
template <typename Proto>
std::string TakeName(Proto& proto) {
  if (proto.name().empty()) return "";
  std::string name = std::move(*proto.mutable_name());
  proto.clear_name();
  return name;
}

template <typename Result, typename Repeated>
Result TakeList(Repeated& repeated) {
  Result result(repeated.begin(), repeated.end());
  repeated.Clear();
  return result;
}

// What remains of each import stays in the list, in its place.
std::vector<OpsetImport> TakeOpsets(RepeatedPtrField<onnx::OperatorSetIdProto>& protos) {
  std::vector<OpsetImport> opsets;
  for (onnx::OperatorSetIdProto& proto : protos) {
    opsets.push_back({proto.domain(), proto.version()});
    if (!proto.domain().empty()) proto.clear_domain();
    proto.clear_version();
  }
  return opsets;
}

// Returns whether anything remains of the shape.
bool TakeShape(onnx::TensorShapeProto& proto, std::vector<DeclaredDim>& dims) {
  bool remains = !proto.unknown_fields().empty();
  dims.reserve(proto.dim_size());
  for (onnx::TensorShapeProto::Dimension& dim : *proto.mutable_dim()) {
    dims.push_back(
        {dim.has_dim_value() ? std::optional(dim.dim_value()) : std::nullopt, dim.dim_param(), dim.denotation()});
    if (dim.has_dim_value() || !dim.dim_param().empty()) dim.clear_value();
    dim.clear_denotation();
    remains |= dim.has_dim_param() || !dim.unknown_fields().empty();
  }
  return remains;
}

Declaration TakeDeclaration(onnx::ValueInfoProto& proto) {
  Declaration declared;
  const int32_t code = proto.type().tensor_type().elem_type();
  if (proto.type().has_tensor_type() && code >= 0 && code <= std::numeric_limits<uint8_t>::max()) {
    onnx::TypeProto& type = *proto.mutable_type();
    onnx::TypeProto::Tensor& tensor = *type.mutable_tensor_type();
    declared.dtype = static_cast<DType>(code);
    declared.denotation = type.denotation();
    // With no element type, only the remainder tells that this is a tensor.
    bool remains = code == 0 || !type.unknown_fields().empty() || !tensor.unknown_fields().empty();
    if (tensor.has_shape()) remains |= TakeShape(*tensor.mutable_shape(), declared.shape.emplace());
    if (code != 0) tensor.clear_elem_type();
    type.clear_denotation();
    if (!remains) proto.clear_type();
  } else if (proto.type().value_case() != onnx::TypeProto::VALUE_NOT_SET) {
    declared.container = proto.type().SerializeAsString();
    proto.clear_type();
  }
  declared.annotations = TakeAnnotations(proto);
  return declared;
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

bool HasExternalData(const onnx::GraphProto& graph) {
  const auto is_external = [](const onnx::TensorProto& tensor) { return tensor.external_data_size() > 0; };
  const auto holds_any = [&](const AttributeProto& attribute) {
    return is_external(attribute.t()) || (attribute.has_g() && HasExternalData(attribute.g()));
  };
  return std::ranges::any_of(graph.initializer(), is_external) ||
         std::ranges::any_of(graph.node(),
                             [&](const auto& node) { return std::ranges::any_of(node.attribute(), holds_any); });
}

// Decodes one graph or function body. All its values are defined before any is looked up, and before its subgraphs are
// decoded, so the nodes may come in any order.
class GraphDecoder {
 public:
  GraphDecoder(Graph& graph, const TensorSources& sources, GraphDecoder* outer = nullptr)
      : graph_(graph), sources_(sources), outer_(outer), nesting_(outer ? outer->nesting_ + 1 : 0) {}

  absl::Status Decode(onnx::GraphProto& proto) {
    if (nesting_ > kMaxGraphNesting) return NestingError();
    graph_.name = TakeName(proto);
    values_.reserve(proto.input_size() + proto.initializer_size() + proto.node_size());
    for (onnx::ValueInfoProto& input : *proto.mutable_input()) {
      std::string name = TakeName(input);
      ABSL_RETURN_IF_ERROR(Define(graph_.AddInput(std::move(name), TakeDeclaration(input))));
    }
    for (onnx::TensorProto& tensor : *proto.mutable_initializer()) ABSL_RETURN_IF_ERROR(AddInitializer(tensor));
    for (auto& sparse : *proto.mutable_sparse_initializer()) ABSL_RETURN_IF_ERROR(AddSparseInitializer(sparse));
    ABSL_RETURN_IF_ERROR(AddNodes(*proto.mutable_node()));
    for (onnx::ValueInfoProto& output : *proto.mutable_output()) {
      std::string name = TakeName(output);
      ABSL_RETURN_IF_ERROR(AddOutput({std::move(name), TakeDeclaration(output)}));
    }
    TakeValueInfo(*proto.mutable_value_info());
    proto.clear_input();
    proto.clear_initializer();
    proto.clear_sparse_initializer();
    proto.clear_output();
    graph_.annotations = TakeAnnotations(proto);
    return absl::OkStatus();
  }

  absl::Status Decode(onnx::FunctionProto& proto, Function& function) {
    for (const std::string& name : proto.attribute()) function.attributes.push_back({name});
    for (AttributeProto& attribute : *proto.mutable_attribute_proto()) {
      ABSL_RETURN_IF_ERROR(DecodeAttribute(attribute, function.attributes.emplace_back()));
    }
    ABSL_RETURN_IF_ERROR(DecodeSubgraphs());  // A default captures nothing.
    for (const std::string& name : proto.input()) ABSL_RETURN_IF_ERROR(Define(graph_.AddInput(name, {})));
    ABSL_RETURN_IF_ERROR(AddNodes(*proto.mutable_node()));
    for (const std::string& name : proto.output()) ABSL_RETURN_IF_ERROR(AddOutput({name}));
    TakeValueInfo(*proto.mutable_value_info());
    proto.clear_attribute();
    proto.clear_attribute_proto();
    proto.clear_input();
    proto.clear_output();
    graph_.annotations = TakeAnnotations(proto);
    return absl::OkStatus();
  }

 private:
  absl::Status Define(Value& value) {
    if (value.name.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("an input or initializer of graph '", graph_.name, "' has no name"));
    }
    if (values_.try_emplace(value.name, &value).second) return absl::OkStatus();
    return absl::InvalidArgumentError(
        absl::StrCat("'", value.name, "' is defined twice in graph '", graph_.name, "'",
                     value.producer() ? absl::StrCat(", the second time by ", value.producer()->Describe()) : "",
                     ". Each value needs a name of its own"));
  }

  Value* FindOwn(std::string_view name) const {
    const auto entry = values_.find(name);
    return entry == values_.end() ? nullptr : entry->second;
  }

  Value* FindFor(Node& reader, std::string_view name) {
    for (GraphDecoder* scope = this; scope; scope = scope->outer_) {
      if (Value* value = scope->FindOwn(name)) {
        scope->unsorted_ |= !reader.Sees(*value);
        return value;
      }
    }
    return nullptr;
  }

  // The value for a new initializer, which an input may have defined already.
  absl::StatusOr<Value*> DefineInitializer(std::string name, const TensorPtr& tensor) {
    Value* value = FindOwn(name);
    if (value && !value->initializer() && !value->sparse_initializer) {
      graph_.SetInitializer(*value, tensor);
      return value;
    }
    // Merging tools repeat initializers, and ONNX Runtime accepts that.
    if (value && tensor && value->initializer() && IsRepeat(*value->initializer(), *tensor)) return value;
    value = &graph_.AddInitializer(std::move(name), tensor);
    ABSL_RETURN_IF_ERROR(Define(*value));
    return value;
  }

  // Tensors whose files have problems cannot be compared, and the model is refused for those.
  bool IsRepeat(const Tensor& first, const Tensor& second) const {
    const auto readable = [](const Tensor& tensor) {
      const auto [origin, offset] = FindOrigin(tensor);
      return offset + tensor.num_bytes() <= origin->num_bytes();
    };
    return !readable(first) || !readable(second) || SameTensor(first, second);
  }

  absl::Status AddInitializer(onnx::TensorProto& proto) {
    ABSL_ASSIGN_OR_RETURN(const TensorPtr tensor, DecodeTensor(proto, sources_));
    ABSL_ASSIGN_OR_RETURN(Value * value, DefineInitializer(TakeName(proto), tensor));
    value->initializer_annotations = TakeAnnotations(proto);
    return absl::OkStatus();
  }

  absl::Status AddSparseInitializer(onnx::SparseTensorProto& proto) {
    ABSL_ASSIGN_OR_RETURN(Value * value, DefineInitializer(proto.values().name(), nullptr));
    ABSL_ASSIGN_OR_RETURN(value->sparse_initializer, DecodeSparseTensor(proto, sources_));
    return absl::OkStatus();
  }

  absl::Status AddNodes(RepeatedPtrField<onnx::NodeProto>& protos) {
    for (onnx::NodeProto& proto : protos) ABSL_RETURN_IF_ERROR(AddNode(proto));
    auto proto = protos.begin();
    for (Node& node : graph_.nodes()) ABSL_RETURN_IF_ERROR(FinishNode(*proto++, node));
    ABSL_RETURN_IF_ERROR(DecodeSubgraphs());
    protos.Clear();
    return unsorted_ ? SortNodes(graph_) : absl::OkStatus();
  }

  absl::Status AddNode(onnx::NodeProto& proto) {
    const Op& op = graph_.model().FindOp(proto.domain(), proto.op_type(), proto.overload());
    Attributes attributes(proto.attribute_size());
    absl::Status status;
    for (int i = 0; i < proto.attribute_size(); ++i) {
      status.Update(DecodeAttribute(*proto.mutable_attribute(i), attributes[i]));
    }
    Node& node = graph_.AddNode(graph_.sink(), op, {}, std::move(attributes), 0);
    node.name = TakeName(proto);
    for (int slot = 0; slot < proto.output_size(); ++slot) {
      if (proto.output(slot).empty()) {
        node.OmitOutput(slot);
        continue;
      }
      Value& output = node.AddOutput(slot);
      output.name = std::move(*proto.mutable_output(slot));
      ABSL_RETURN_IF_ERROR(Define(output));
    }
    return status.ok() ? status : InContext(node.Describe(), status);
  }

  absl::Status FinishNode(onnx::NodeProto& proto, Node& node) {
    for (int slot = 0; slot < proto.input_size(); ++slot) {
      const std::string& name = proto.input(slot);
      Value* value = name.empty() ? nullptr : FindFor(node, name);
      if (!value && !name.empty()) {
        return absl::InvalidArgumentError(
            absl::StrCat(node.Describe(), " reads '", name, "', which no input, initializer or node defines"));
      }
      node.SetInput(slot, value);
    }
    proto.clear_input();
    proto.clear_output();
    proto.clear_op_type();
    proto.clear_attribute();
    if (!node.op().domain.empty()) proto.clear_domain();  // The remainder keeps the spelling "ai.onnx".
    if (!node.op().overload.empty()) proto.clear_overload();
    node.annotations = TakeAnnotations(proto);
    return absl::OkStatus();
  }

  absl::Status AddOutput(OutputPort port) {
    Value* value = FindFor(graph_.sink(), port.name);
    if (!value) {
      return absl::InvalidArgumentError(absl::StrCat("graph '", graph_.name, "' has the output '", port.name,
                                                     "', which no input, initializer or node defines"));
    }
    graph_.AddOutput(*value, std::move(port));
    return absl::OkStatus();
  }

  // The writer lists declarations in the order of their values. A list that it would not reproduce stays in the
  // message: the entries that no value took, and the names of the others.
  void TakeValueInfo(RepeatedPtrField<onnx::ValueInfoProto>& protos) {
    bool reproducible = !unsorted_;
    int last_id = -1;
    for (onnx::ValueInfoProto& proto : protos) {
      Value* value = FindOwn(proto.name());
      if (!value || value->declared) {
        reproducible = false;
        continue;
      }
      reproducible &= std::exchange(last_id, value->id()) < value->id();
      std::string name = TakeName(proto);
      value->declared = std::make_shared<Declaration>(TakeDeclaration(proto));
      proto.Clear();
      proto.set_name(std::move(name));
    }
    if (reproducible) protos.Clear();
  }

  absl::Status DecodeAttribute(AttributeProto& proto, Attribute& attribute) {
    attribute.name = TakeName(proto);
    absl::StatusOr<AttributeValue> value = TakeValue(proto);
    if (!value.ok()) return InContext(absl::StrCat("attribute '", attribute.name, "'"), value.status());
    attribute.value = *std::move(value);
    if (!std::holds_alternative<std::monostate>(attribute.value)) proto.clear_type();
    attribute.annotations = TakeAnnotations(proto);
    return absl::OkStatus();
  }

  absl::StatusOr<AttributeValue> TakeValue(AttributeProto& proto) {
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
      case AttributeProto::TENSORS: return TakeTensors(proto, type == AttributeProto::TENSORS);
      case AttributeProto::GRAPH:
      case AttributeProto::GRAPHS: return TakeGraphs(proto, type == AttributeProto::GRAPHS);
      default: return TakeOpaque(proto, type);
    }
  }

  // The tensors' own names and annotations remain in the attribute's.
  absl::StatusOr<AttributeValue> TakeTensors(AttributeProto& proto, bool is_list) {
    if (!is_list) {
      ABSL_ASSIGN_OR_RETURN(TensorPtr tensor, DecodeTensor(*proto.mutable_t(), sources_));
      if (proto.t().ByteSizeLong() == 0) proto.clear_t();
      return tensor;
    }
    std::vector<TensorPtr> tensors;
    for (onnx::TensorProto& tensor : *proto.mutable_tensors()) {
      ABSL_ASSIGN_OR_RETURN(tensors.emplace_back(), DecodeTensor(tensor, sources_));
    }
    return tensors;
  }

  AttributeValue TakeGraphs(AttributeProto& proto, bool is_list) {
    const auto defer = [&](onnx::GraphProto& subgraph) {
      // Swapping within one arena moves nothing.
      auto* held = google::protobuf::Arena::Create<onnx::GraphProto>(proto.GetArena());
      held->Swap(&subgraph);
      return subgraphs_.emplace_back(&graph_.model().NewGraph(), held).first;
    };
    if (!is_list) {
      Graph* subgraph = defer(*proto.mutable_g());
      proto.clear_g();
      return subgraph;
    }
    std::vector<Graph*> subgraphs;
    for (onnx::GraphProto& subgraph : *proto.mutable_graphs()) subgraphs.push_back(defer(subgraph));
    proto.clear_graphs();
    return subgraphs;
  }

  absl::StatusOr<AttributeValue> TakeOpaque(AttributeProto& proto, AttributeProto::AttributeType type) {
    auto opaque = std::make_shared<OpaqueAttribute>();
    opaque->is_list = type == AttributeProto::SPARSE_TENSORS || type == AttributeProto::TYPE_PROTOS;
    opaque->holds_types = type == AttributeProto::TYPE_PROTO || type == AttributeProto::TYPE_PROTOS;
    if (type == AttributeProto::TYPE_PROTO) opaque->types.push_back(proto.tp().SerializeAsString());
    if (type == AttributeProto::TYPE_PROTOS) {
      for (const onnx::TypeProto& one : proto.type_protos()) opaque->types.push_back(one.SerializeAsString());
    }
    if (type == AttributeProto::SPARSE_TENSOR) proto.add_sparse_tensors()->Swap(proto.mutable_sparse_tensor());
    for (onnx::SparseTensorProto& sparse : *proto.mutable_sparse_tensors()) {
      ABSL_ASSIGN_OR_RETURN(opaque->sparse_tensors.emplace_back(), DecodeSparseTensor(sparse, sources_));
    }
    proto.clear_tp();
    proto.clear_type_protos();
    proto.clear_sparse_tensor();
    proto.clear_sparse_tensors();
    return std::shared_ptr<const OpaqueAttribute>(std::move(opaque));
  }

  absl::Status DecodeSubgraphs() {
    for (const auto& [subgraph, proto] : std::exchange(subgraphs_, {})) {
      ABSL_RETURN_IF_ERROR(GraphDecoder(*subgraph, sources_, this).Decode(*proto));
    }
    return absl::OkStatus();
  }

  Graph& graph_;
  const TensorSources& sources_;
  GraphDecoder* outer_;
  int nesting_;
  bool unsorted_ = false;
  absl::flat_hash_map<std::string_view, Value*> values_;
  std::vector<std::pair<Graph*, onnx::GraphProto*>> subgraphs_;  // Still empty, and what to fill them from.
};

absl::Status DecodeFunction(onnx::FunctionProto& proto, const TensorSources& sources, Model& model) {
  Function& function = model.functions.emplace_back();
  function.name = TakeName(proto);
  function.domain = proto.domain();
  function.overload = proto.overload();
  if (!function.domain.empty()) proto.clear_domain();
  if (!function.overload.empty()) proto.clear_overload();
  function.opsets = TakeOpsets(*proto.mutable_opset_import());
  function.body = &model.NewGraph();
  function.body->name = function.name;
  const absl::Status status = GraphDecoder(*function.body, sources).Decode(proto, function);
  return status.ok() ? status : InContext(absl::StrCat("function '", function.name, "'"), status);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> DecodeModel(onnx::ModelProto& proto, const TensorSources& sources) {
  for (const onnx::TrainingInfoProto& training : proto.training_info()) {
    if (HasExternalData(training.initialization()) || HasExternalData(training.algorithm())) {
      return absl::UnimplementedError("its training_info has external data, which is not supported. Remove that field");
    }
  }
  auto model = std::make_unique<Model>();
  model->ir_version = proto.ir_version();
  model->SetOpsets(TakeOpsets(*proto.mutable_opset_import()));
  ABSL_RETURN_IF_ERROR(GraphDecoder(model->graph(), sources).Decode(*proto.mutable_graph()));
  for (auto& function : *proto.mutable_functions()) ABSL_RETURN_IF_ERROR(DecodeFunction(function, sources, *model));
  proto.clear_ir_version();
  proto.clear_graph();
  proto.clear_functions();
  model->annotations = TakeAnnotations(proto);
  model->source_revision = model->revision();
  return model;
}

}  // namespace ortopt
