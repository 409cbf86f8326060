#include "io/decode.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "io/proto_annotations.h"
#include "io/sort_nodes.h"

namespace ortopt {
namespace {

using google::protobuf::RepeatedPtrField;

constexpr size_t kMaxSharedBytes = 128;  // Equal attributes up to this size are decoded once.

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

// Add(a, b, "") means Add(a, b). Runtimes refuse it, and rules rely on the operands that the signature has.
template <typename Names>
int CountWithoutOmittedExtras(const Names& names, const Signature* signature, decltype(&Signature::input) parameter) {
  int count = static_cast<int>(names.size());
  while (signature && count > 0 && names[count - 1].empty() && !(signature->*parameter)(count - 1)) --count;
  return count;
}

// What a node has beside its operands, name, type and attributes.
struct NodeRemainder {
  std::string domain;
  std::string overload;
  AnnotationsPtr annotations;
};

NodeRemainder TakeRemainder(onnx::NodeProto& proto) {
  NodeRemainder remainder{proto.domain(), proto.overload()};
  if (!CanonicalDomain(remainder.domain).empty()) proto.clear_domain();  // The annotations keep the spelling "ai.onnx".
  if (!remainder.overload.empty()) proto.clear_overload();
  proto.clear_input();
  proto.clear_output();
  proto.clear_op_type();
  proto.clear_attribute();
  remainder.annotations = TakeAnnotations(proto);
  return remainder;
}

bool HasExternalData(const onnx::GraphProto& graph) {
  const auto is_external = [](const onnx::TensorProto& tensor) { return tensor.external_data_size() > 0; };
  const auto holds_any = [&](const onnx::AttributeProto& attribute) {
    return is_external(attribute.t()) || (attribute.has_g() && HasExternalData(attribute.g()));
  };
  return std::ranges::any_of(graph.initializer(), is_external) ||
         std::ranges::any_of(graph.node(),
                             [&](const auto& node) { return std::ranges::any_of(node.attribute(), holds_any); });
}

// Tensors whose files have problems cannot be compared, and the model is refused for those.
bool IsRepeat(const Tensor& first, const Tensor& second) {
  const auto readable = [](const Tensor& tensor) {
    const auto [origin, offset] = FindOrigin(tensor);
    return offset + tensor.num_bytes() <= origin->num_bytes();
  };
  return !readable(first) || !readable(second) || SameTensor(first, second);
}

bool Fits(const Tensor& tensor, const Declaration& declared) {
  const auto allows = [](const DeclaredDim& dim, int64_t size) {
    return dim.size.value_or(-1) < 0 || dim.size == size;
  };
  return declared.container.empty() && (declared.dtype == DType::kUnknown || declared.dtype == tensor.dtype()) &&
         (!declared.shape || std::ranges::equal(*declared.shape, tensor.dims(), allows));
}

// Decodes one graph or function body. All its values are defined before a name is sought outside it, and before its
// subgraphs are decoded, so the nodes may come in any order. A fault is noted and decoding goes on, to find the others
// too.
class GraphDecoder {
 public:
  GraphDecoder(Graph& graph, const TensorSources& sources, std::vector<std::string>& faults,
               GraphDecoder* outer = nullptr)
      : graph_(graph), sources_(sources), faults_(faults), outer_(outer), nesting_(outer ? outer->nesting_ + 1 : 0) {}

  // Returns whether the serialized nodes could be parsed.
  bool Decode(onnx::GraphProto& proto, const ModelPieces& pieces = {}) {
    if (nesting_ > kMaxGraphNesting) {
      Note(NestingError());
      return true;
    }
    graph_.name = TakeName(proto);
    values_.reserve(proto.input_size() + proto.initializer_size() + proto.node_size() + pieces.nodes.size());
    for (onnx::ValueInfoProto& input : *proto.mutable_input()) {
      std::string name = TakeName(input);
      Define(graph_.AddInput(std::move(name), TakeDeclaration(input)));
    }
    for (onnx::TensorProto& tensor : *proto.mutable_initializer()) AddInitializer(tensor);
    for (onnx::SparseTensorProto& sparse : *proto.mutable_sparse_initializer()) AddSparseInitializer(sparse);
    if (pieces.bytes && !AddSerializedNodes(pieces, proto.GetArena())) return false;
    AddNodes(*proto.mutable_node());
    for (onnx::ValueInfoProto& output : *proto.mutable_output()) {
      std::string name = TakeName(output);
      AddOutput({std::move(name), TakeDeclaration(output)});
    }
    if (takes_weights()) ApplyWeights();
    TakeValueInfo(*proto.mutable_value_info());
    proto.clear_input();
    proto.clear_initializer();
    proto.clear_sparse_initializer();
    proto.clear_output();
    graph_.annotations = TakeAnnotations(proto);
    return true;
  }

  void Decode(onnx::FunctionProto& proto, Function& function) {
    for (const std::string& name : proto.attribute()) function.attributes.push_back({name});
    for (onnx::AttributeProto& attribute : *proto.mutable_attribute_proto()) {
      Note(DecodeOwnAttribute(attribute, function.attributes.emplace_back()));
    }
    DecodeSubgraphs();  // A default captures nothing.
    for (const std::string& name : proto.input()) Define(graph_.AddInput(name, {}));
    AddNodes(*proto.mutable_node());
    for (const std::string& name : proto.output()) AddOutput({name});
    TakeValueInfo(*proto.mutable_value_info());
    proto.clear_attribute();
    proto.clear_attribute_proto();
    proto.clear_input();
    proto.clear_output();
    graph_.annotations = TakeAnnotations(proto);
  }

 private:
  void Note(const absl::Status& status) {
    if (!status.ok()) faults_.emplace_back(status.message());
  }

  bool takes_weights() const { return sources_.weights && &graph_ == &graph_.model().graph(); }

  TensorPtr FindWeight(const std::string& name) const {
    if (!takes_weights()) return nullptr;
    const auto entry = sources_.weights->find(name);
    return entry == sources_.weights->end() ? nullptr : entry->second;
  }

  // The weights that no initializer has taken must be for inputs.
  void ApplyWeights() {
    absl::flat_hash_set<const Value*> filled;
    for (const auto& [name, tensor] : *sources_.weights) {
      Value* value = FindOwn(name);
      if (value && value->initializer()) continue;
      if (!value || !value->is_input() || value->sparse_initializer) {
        faults_.push_back(absl::StrCat("the weight '", name, "' is no input or dense initializer of the model"));
      } else if (!Fits(*tensor, *value->declared)) {
        faults_.push_back(absl::StrCat("the weight '", name, "' has another type or shape than the input of its name"));
      } else {
        graph_.SetInitializer(*value, tensor);
        filled.insert(value);
      }
    }
    graph_.EraseInputs([&](const Value& input) { return filled.contains(&input); });
  }

  void Define(Value& value) {
    if (value.name.empty()) {
      faults_.push_back(absl::StrCat("an input or initializer of graph '", graph_.name, "' has no name"));
    } else if (!values_.try_emplace(value.name, &value).second) {
      faults_.push_back(
          absl::StrCat("'", value.name, "' is defined twice in graph '", graph_.name, "'",
                       value.producer() ? absl::StrCat(", the second time by ", value.producer()->Describe()) : "",
                       ". Each value needs a name of its own"));
    }
  }

  Value* FindOwn(std::string_view name) const {
    const auto entry = values_.find(name);
    return entry == values_.end() ? nullptr : entry->second;
  }

  Value* FindFor(Node& reader, const std::string& name) {
    for (GraphDecoder* scope = this; scope; scope = scope->outer_) {
      if (Value* value = scope->FindOwn(name)) {
        scope->unsorted_ |= !reader.Sees(*value);
        return value;
      }
      if (const TensorPtr weight = scope->FindWeight(name)) return &scope->DefineInitializer(name, weight);
    }
    if (undefined_.insert(name).second) {
      faults_.push_back(absl::StrCat("'", name, "' is read by ", reader.Describe(),
                                     ", but no input, initializer or node defines it"));
    }
    return nullptr;
  }

  // The value for a new initializer, which an input may have defined already.
  Value& DefineInitializer(std::string name, const TensorPtr& tensor) {
    Value* value = FindOwn(name);
    if (value && !value->initializer() && !value->sparse_initializer) {
      graph_.SetInitializer(*value, tensor);
      return *value;
    }
    // Merging tools repeat initializers, and ONNX Runtime accepts that.
    if (value && tensor && value->initializer() && IsRepeat(*value->initializer(), *tensor)) return *value;
    value = &graph_.AddInitializer(std::move(name), tensor);
    Define(*value);
    return *value;
  }

  void AddInitializer(onnx::TensorProto& proto) {
    const TensorPtr weight = FindWeight(proto.name());
    const absl::StatusOr<TensorPtr> tensor = weight ? ReplaceTensor(proto, weight) : DecodeTensor(proto, sources_);
    Note(tensor.status());
    Value& value = DefineInitializer(TakeName(proto), tensor.value_or(weight));
    value.initializer_annotations = TakeAnnotations(proto);
  }

  void AddSparseInitializer(onnx::SparseTensorProto& proto) {
    const auto sparse = DecodeSparseTensor(proto, sources_);
    Note(sparse.status());
    DefineInitializer(proto.values().name(), nullptr).sparse_initializer = sparse.value_or(nullptr);
  }

  // The attribute's message is in the arena, as its subgraphs must be until they are decoded.
  bool AddSerializedNodes(const ModelPieces& model, google::protobuf::Arena* arena) {
    auto& attribute = *google::protobuf::Arena::Create<onnx::AttributeProto>(arena);
    auto& other = *google::protobuf::Arena::Create<onnx::NodeProto>(arena);
    ReadBuffer bytes(*model.bytes);
    NodePieces pieces;
    std::string last_other_fields;  // Many writers give every node an empty domain, and nothing else.
    NodeRemainder remainder;
    for (const WireField& field : model.nodes) {
      if (!CutNode(bytes, field, pieces).ok()) return false;
      if (pieces.other_fields != last_other_fields) {
        last_other_fields.swap(pieces.other_fields);
        if (!other.ParseFromString(last_other_fields)) return false;
        remainder = TakeRemainder(other);
      }
      Attributes attributes(pieces.attributes.size());
      absl::Status status;
      for (size_t i = 0; i < attributes.size(); ++i) {
        if (RecallAttribute(pieces.attributes[i], attributes[i])) continue;
        if (!attribute.ParseFromString(pieces.attributes[i])) return false;
        status.Update(DecodeAndRemember(attribute, pieces.attributes[i], attributes[i]));
      }
      Node& node = AddNode(pieces.op_type, std::string(pieces.name), std::move(attributes), remainder);
      Connect(node, pieces.inputs, pieces.outputs, status);
    }
    return true;
  }

  // Adds the last nodes, and then finds what any node reads from below itself or from outside.
  void AddNodes(RepeatedPtrField<onnx::NodeProto>& protos) {
    for (onnx::NodeProto& proto : protos) AddNode(proto);
    for (const auto& [use, name] : unresolved_) use.node->SetInput(use.slot, FindFor(*use.node, name));
    DecodeSubgraphs();
    protos.Clear();
    if (!unsorted_) return;
    for (const Node* node : SortNodes(graph_)) {
      faults_.push_back(absl::StrCat("the graph has a cycle: ", node->Describe(), " depends on its own output"));
    }
  }

  void AddNode(onnx::NodeProto& proto) {
    Attributes attributes(proto.attribute_size());
    absl::Status status;
    for (int i = 0; i < proto.attribute_size(); ++i) {
      onnx::AttributeProto& attribute = *proto.mutable_attribute(i);
      const bool is_small_tensor = attribute.has_t() && attribute.ByteSizeLong() <= kMaxSharedBytes;
      const std::string bytes = is_small_tensor ? attribute.SerializeAsString() : "";
      if (!RecallAttribute(bytes, attributes[i])) status.Update(DecodeAndRemember(attribute, bytes, attributes[i]));
    }
    Node& node = AddNode(proto.op_type(), TakeName(proto), std::move(attributes), {proto.domain(), proto.overload()});
    Connect(node, proto.input(), proto.output(), status);
    node.annotations = TakeRemainder(proto).annotations;
  }

  Node& AddNode(std::string_view op_type, std::string name, Attributes attributes, const NodeRemainder& remainder) {
    const Op& op = graph_.model().FindOp(remainder.domain, op_type, remainder.overload);
    Node& node = graph_.AddNode(graph_.sink(), op, {}, std::move(attributes), 0);
    node.name = std::move(name);
    node.annotations = remainder.annotations;
    return node;
  }

  // A fault of the attributes is noted here, where an unnamed node can be told by its output.
  template <typename Names>
  void Connect(Node& node, const Names& inputs, const Names& outputs, const absl::Status& attributes) {
    const int num_inputs = CountWithoutOmittedExtras(inputs, node.op().signature, &Signature::input);
    for (int slot = 0; slot < num_inputs; ++slot) {
      node.SetInput(slot, FindOwn(inputs[slot]));
      if (!node.input(slot) && !inputs[slot].empty()) unresolved_.emplace_back(Use{&node, slot}, inputs[slot]);
    }
    const int num_outputs = CountWithoutOmittedExtras(outputs, node.op().signature, &Signature::output);
    for (int slot = 0; slot < num_outputs; ++slot) {
      if (outputs[slot].empty()) {
        node.OmitOutput(slot);
        continue;
      }
      Value& output = node.AddOutput(slot);
      output.name = std::string(outputs[slot]);
      Define(output);
    }
    if (!attributes.ok()) Note(InContext(node.Describe(), attributes));
  }

  void AddOutput(OutputPort port) {
    if (Value* value = FindFor(graph_.sink(), port.name)) graph_.AddOutput(*value, std::move(port));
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

  absl::Status DecodeOwnAttribute(onnx::AttributeProto& proto, Attribute& attribute) {
    const auto defer = [&](onnx::GraphProto& subgraph) {
      auto* held = google::protobuf::Arena::Create<onnx::GraphProto>(proto.GetArena());
      held->Swap(&subgraph);  // Within one arena this moves nothing.
      return subgraphs_.emplace_back(&graph_.model().NewGraph(), held).first;
    };
    return DecodeAttribute(proto, sources_, defer, attribute);
  }

  // A third of an exporter's nodes are Constants, with a few dozen values among them. Other attributes repeat too.
  bool RecallAttribute(std::string_view bytes, Attribute& attribute) const {
    const auto known = bytes.size() <= kMaxSharedBytes ? small_attributes_.find(bytes) : small_attributes_.end();
    if (known != small_attributes_.end()) attribute = known->second;
    return known != small_attributes_.end();
  }

  // `bytes` are those of the message, or empty if they are not at hand.
  absl::Status DecodeAndRemember(onnx::AttributeProto& proto, std::string_view bytes, Attribute& attribute) {
    const bool can_share =
        !bytes.empty() && bytes.size() <= kMaxSharedBytes && !proto.has_g() && proto.graphs().empty();
    ABSL_RETURN_IF_ERROR(DecodeOwnAttribute(proto, attribute));
    if (can_share) small_attributes_.emplace(bytes, attribute);
    return absl::OkStatus();
  }

  void DecodeSubgraphs() {
    for (const auto& [subgraph, proto] : std::exchange(subgraphs_, {})) {
      GraphDecoder(*subgraph, sources_, faults_, this).Decode(*proto);
    }
  }

  Graph& graph_;
  const TensorSources& sources_;
  std::vector<std::string>& faults_;
  GraphDecoder* outer_;
  int nesting_;
  bool unsorted_ = false;
  absl::flat_hash_map<std::string, Attribute> small_attributes_;
  absl::flat_hash_map<std::string_view, Value*> values_;
  std::vector<std::pair<Use, std::string>> unresolved_;  // Inputs that were not defined above their readers.
  absl::flat_hash_set<std::string> undefined_;
  std::vector<std::pair<Graph*, onnx::GraphProto*>> subgraphs_;  // Still empty, and what to fill them from.
};

void DecodeFunction(onnx::FunctionProto& proto, const TensorSources& sources, Model& model,
                    std::vector<std::string>& faults) {
  Function& function = model.functions.emplace_back();
  function.name = TakeName(proto);
  function.domain = proto.domain();
  function.overload = proto.overload();
  if (!function.domain.empty()) proto.clear_domain();
  if (!function.overload.empty()) proto.clear_overload();
  function.opsets = TakeOpsets(*proto.mutable_opset_import());
  function.body = &model.NewGraph();
  function.body->name = function.name;
  GraphDecoder(*function.body, sources, faults).Decode(proto, function);
}

}  // namespace

std::unique_ptr<Model> DecodeModel(onnx::ModelProto& proto, const ModelPieces& pieces, const TensorSources& sources,
                                   std::vector<std::string>& faults) {
  for (const onnx::TrainingInfoProto& training : proto.training_info()) {
    if (HasExternalData(training.initialization()) || HasExternalData(training.algorithm())) {
      faults.emplace_back("training_info has external data, which is not supported. Remove that field");
    }
  }
  auto model = std::make_unique<Model>(static_cast<int>(pieces.nodes.size()) + proto.graph().initializer_size());
  model->ir_version = proto.ir_version();
  model->SetOpsets(TakeOpsets(*proto.mutable_opset_import()));
  if (!GraphDecoder(model->graph(), sources, faults).Decode(*proto.mutable_graph(), pieces)) return nullptr;
  for (onnx::FunctionProto& function : *proto.mutable_functions()) DecodeFunction(function, sources, *model, faults);
  proto.clear_ir_version();
  proto.clear_graph();
  proto.clear_functions();
  model->annotations = TakeAnnotations(proto);
  model->source_revision = model->revision();
  return model;
}

}  // namespace ortopt
