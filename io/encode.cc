#include "io/encode.h"

#include <charconv>
#include <cstring>
#include <exception>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/overload.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "graph/opaque.h"
#include "io/names.h"
#include "io/proto_annotations.h"
#include "io/wire.h"
#include "onnx/defs/printer.h"

namespace ortopt {
namespace {

using google::protobuf::Arena;
using google::protobuf::RepeatedPtrField;
using onnx::AttributeProto;

// A raw_data of this length holds the index of the tensor to splice in. A tensor of this very length is spliced too.
constexpr int64_t kStubBytes = 7;
// Smaller tensors that are in memory go through protobuf.
constexpr int64_t kMinSplicedBytes = 1024;

// Sizes a list whose entries may have been started from their remainders.
template <typename Proto>
void Resize(RepeatedPtrField<Proto>& list, size_t size) {
  while (std::cmp_greater(list.size(), size)) list.RemoveLast();
  while (std::cmp_less(list.size(), size)) list.Add();
}

void EncodeOpsets(const std::vector<OpsetImport>& opsets, RepeatedPtrField<onnx::OperatorSetIdProto>& protos) {
  Resize(protos, opsets.size());
  auto proto = protos.begin();
  for (const OpsetImport& opset : opsets) {
    if (!opset.domain.empty()) proto->set_domain(opset.domain);
    proto++->set_version(opset.version);
  }
}

void EncodeShape(const std::vector<DeclaredDim>& dims, onnx::TensorShapeProto& shape) {
  Resize(*shape.mutable_dim(), dims.size());
  auto proto = shape.mutable_dim()->begin();
  for (const DeclaredDim& dim : dims) {
    if (!dim.name.empty()) proto->set_dim_param(dim.name);
    if (dim.size) proto->set_dim_value(*dim.size);
    if (!dim.denotation.empty()) proto->set_denotation(dim.denotation);
    ++proto;
  }
}

void EncodeDeclaration(const std::string& name, const Declaration& declared, onnx::ValueInfoProto& proto) {
  PutAnnotations(declared.annotations, proto);
  proto.set_name(name);
  if (!declared.container.empty()) return MergeFields(declared.container, *proto.mutable_type());
  if (declared.dtype == DType::kUnknown && !declared.shape) return;
  onnx::TypeProto::Tensor& tensor = *proto.mutable_type()->mutable_tensor_type();
  if (!declared.denotation.empty()) proto.mutable_type()->set_denotation(declared.denotation);
  if (declared.dtype != DType::kUnknown) tensor.set_elem_type(static_cast<int>(declared.dtype));
  declared.shape ? EncodeShape(*declared.shape, *tensor.mutable_shape()) : tensor.clear_shape();
}

Declaration DeclarationOf(const Tensor& tensor) {
  Declaration declared = {.dtype = tensor.dtype(), .shape = std::vector<DeclaredDim>()};
  for (const int64_t size : tensor.dims()) declared.shape->push_back({size});
  return declared;
}

// `protos` holds what the reader kept of a list in another order, which only an unchanged model follows.
void EncodeValueInfo(const Graph& graph, RepeatedPtrField<onnx::ValueInfoProto>& protos, bool unchanged) {
  std::vector<const Value*> values;
  const auto collect = [&](std::span<Value* const> some) {
    for (const Value* value : some) {
      if (value && value->declared && !value->is_input() && (unchanged || !value->IsOutput())) values.push_back(value);
    }
  };
  collect(graph.initializers());
  for (const Node& node : graph.nodes()) collect(node.outputs());
  if (!unchanged) protos.Clear();

  absl::flat_hash_map<std::string, onnx::ValueInfoProto*> places;
  for (onnx::ValueInfoProto& proto : protos) places.emplace(proto.name(), &proto);
  for (const Value* value : values) {
    const auto place = places.find(value->name);
    EncodeDeclaration(value->name, *value->declared, place == places.end() ? *protos.Add() : *place->second);
  }
}

void AddEntry(std::string_view key, std::string_view value, onnx::TensorProto& proto) {
  onnx::StringStringEntryProto& entry = *proto.add_external_data();
  entry.set_key(key);
  entry.set_value(value);
}

// ONNX's printer rounds floats and shows nothing of the narrow types. So the elements are handed to it as an entry of
// external data, which it prints as it is. No string of the model can look like this, since its quotes are escaped.
constexpr std::string_view kElementsKey = "ortopt.elements";
constexpr std::string_view kElementsOpening = R"(["ortopt.elements": ")";
constexpr std::string_view kElementsClosing = R"("])";

template <typename Number>
std::string ListAs(std::string_view bytes) {
  std::string list;
  for (size_t at = 0; at < bytes.size(); at += sizeof(Number)) {
    Number number;
    std::memcpy(&number, &bytes[at], sizeof(Number));
    char digits[32];
    list.append(at == 0 ? "" : ",").append(digits, std::to_chars(digits, std::end(digits), number).ptr);
  }
  return list;
}

// As ONNX's parser reads them: the narrow floats as their bits, and the packed types byte by byte.
std::string ListElements(DType dtype, std::string_view bytes) {
  if (dtype == DType::kFloat || dtype == DType::kComplex64) return ListAs<float>(bytes);
  if (dtype == DType::kDouble || dtype == DType::kComplex128) return ListAs<double>(bytes);
  const bool is_signed = IsSignedInteger(dtype);
  switch (BitWidth(dtype)) {
    case 64: return is_signed ? ListAs<int64_t>(bytes) : ListAs<uint64_t>(bytes);
    case 32: return is_signed ? ListAs<int32_t>(bytes) : ListAs<uint32_t>(bytes);
    case 16: return is_signed ? ListAs<int16_t>(bytes) : ListAs<uint16_t>(bytes);
    default: return is_signed ? ListAs<int8_t>(bytes) : ListAs<uint8_t>(bytes);
  }
}

std::string UnwrapElements(std::string_view text) {
  std::string result;
  for (size_t opening = text.find(kElementsOpening); opening != text.npos; opening = text.find(kElementsOpening)) {
    const size_t begin = opening + kElementsOpening.size();
    const size_t end = text.find(kElementsClosing, begin);
    if (end == text.npos) break;
    const std::string_view before = text.substr(0, opening);
    absl::StrAppend(&result, absl::StripTrailingAsciiWhitespace(before), " {", text.substr(begin, end - begin), "}");
    text.remove_prefix(end + kElementsClosing.size());
  }
  return result.append(text);
}

}  // namespace

class EncodedModel::Encoder {
 public:
  explicit Encoder(const Model& model) : model_(model), unchanged_(IsUnchanged(model)) {
    PutAnnotations(model.annotations, proto_);
    proto_.set_ir_version(model.ir_version);
    EncodeOpsets(model.opsets(), *proto_.mutable_opset_import());
    EncodeGraph(model.graph(), *proto_.mutable_graph());
    for (const Function& function : model.functions) EncodeFunction(function, *proto_.add_functions());
  }

  const std::vector<StoredTensor>& tensors() const { return tensors_; }

  absl::StatusOr<FileImage> Serialize(std::span<const std::optional<Placement>> placements,
                                      std::span<const std::string> locations) {
    ABSL_RETURN_IF_ERROR(status_);
    bool any_stub = false;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      tensor_protos_[i]->clear_raw_data();
      tensor_protos_[i]->clear_external_data();
      tensor_protos_[i]->clear_data_location();
      if (placements[i]) {
        PutExternal(i, locations[placements[i]->file], placements[i]->offset);
      } else {
        any_stub |= PutInline(i);
      }
    }
    if (std::cmp_greater(proto_.ByteSizeLong(), kMaxProtobufBytes)) {
      return absl::ResourceExhaustedError("the graph and its small tensors alone pass protobuf's limit of 2 GiB");
    }
    const TensorPtr skeleton = ByteTensor(proto_.SerializeAsString());
    std::vector<WireEdit> edits;
    if (any_stub) {
      ReadBuffer bytes(*skeleton);
      ABSL_ASSIGN_OR_RETURN(
          edits, EditTensors(bytes, kStubBytes, [&](const WireField& tensor) { return ReplaceStub(bytes, tensor); }));
    }
    return Splice(skeleton, std::move(edits));
  }

  absl::StatusOr<std::string> Print(int64_t max_tensor_bytes) {
    ABSL_RETURN_IF_ERROR(status_);
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const Tensor& tensor = *tensors_[i].tensor;
      onnx::TensorProto& proto = *tensor_protos_[i];
      proto.set_data_location(onnx::TensorProto::EXTERNAL);
      if (tensor.num_bytes() > max_tensor_bytes) {
        AddEntry("location", "not shown", proto);
        continue;
      }
      ABSL_ASSIGN_OR_RETURN(const std::string bytes, ReadBytes(tensor));
      AddEntry(kElementsKey, ListElements(tensor.dtype(), bytes), proto);
    }
    try {
      return UnwrapElements(onnx::ProtoToString(proto_));
    } catch (const std::exception& error) {
      return absl::InvalidArgumentError(absl::StrCat("cannot print the model: ", error.what()));
    }
  }

 private:
  void PutExternal(size_t index, const std::string& location, int64_t offset) {
    onnx::TensorProto& proto = *tensor_protos_[index];
    proto.set_data_location(onnx::TensorProto::EXTERNAL);
    AddEntry("location", location, proto);
    AddEntry("offset", absl::StrCat(offset), proto);
    AddEntry("length", absl::StrCat(tensors_[index].tensor->num_bytes()), proto);
  }

  // Returns whether it put a stub.
  bool PutInline(size_t index) {
    const Tensor& tensor = *tensors_[index].tensor;
    const int64_t size = tensor.num_bytes();
    const bool stub = !tensor.data() || size >= kMinSplicedBytes || size == kStubBytes;
    tensor_protos_[index]->set_raw_data(stub ? std::string_view(reinterpret_cast<const char*>(&index), kStubBytes)
                                             : std::string_view(reinterpret_cast<const char*>(tensor.data()), size));
    return stub;
  }

  absl::StatusOr<std::optional<WireEdit>> ReplaceStub(ReadBuffer& bytes, const WireField& message) const {
    std::optional<WireEdit> edit;
    ABSL_RETURN_IF_ERROR(ForEachField(bytes, message, [&](const WireField& field) {
      if (field.number == kRawData && field.has_length && field.size() == kStubBytes) {
        size_t index = 0;
        std::memcpy(&index, bytes.source().data() + field.begin, kStubBytes);
        const TensorPtr& tensor = tensors_[index].tensor;
        edit = {field.start, field.end, FieldHeader(kRawData, tensor->num_bytes()), tensor};
      }
      return absl::OkStatus();
    }));
    return edit;
  }

  static FileImage Splice(const TensorPtr& skeleton, std::vector<WireEdit> edits) {
    const std::string_view old(reinterpret_cast<const char*>(skeleton->data()), skeleton->num_bytes());
    FileImage image;
    if (edits.empty()) return image.Put(0, skeleton, 0, std::ssize(old)), image;

    std::string text;
    std::vector<std::pair<int64_t, TensorPtr>> insertions;  // Where in the text each tensor goes.
    int64_t position = 0;
    for (WireEdit& edit : edits) {
      absl::StrAppend(&text, old.substr(position, edit.start - position), edit.text);
      if (edit.tensor) insertions.emplace_back(std::ssize(text), std::move(edit.tensor));
      position = edit.end;
    }
    text += old.substr(position);

    const TensorPtr structure = ByteTensor(std::move(text));
    position = 0;
    for (const auto& [at, tensor] : insertions) {
      image.Put(image.size, structure, position, at - position);
      image.Put(image.size, tensor, 0, tensor->num_bytes());
      position = at;
    }
    image.Put(image.size, structure, position, structure->num_bytes() - position);
    return image;
  }

  void EncodeTensor(const TensorPtr& tensor, onnx::TensorProto& proto, const Value* value = nullptr) {
    proto.set_data_type(static_cast<int>(tensor->dtype()));
    proto.mutable_dims()->Assign(tensor->dims().begin(), tensor->dims().end());
    if (const std::vector<std::string>* strings = tensor->strings()) {
      proto.mutable_string_data()->Assign(strings->begin(), strings->end());
    } else if (dynamic_cast<const UndecodedTensor*>(tensor.get())) {
      const absl::StatusOr<std::string> fields = ReadBytes(*tensor);
      status_.Update(fields.status());
      if (fields.ok() && !proto.MergeFromString(*fields)) {
        status_.Update(absl::DataLossError("a tensor of an unknown type is damaged or passes 2 GiB"));
      }
    } else {
      tensors_.push_back({tensor, value});
      tensor_protos_.push_back(&proto);
    }
  }

  void EncodeSparseTensor(const SparseTensor& sparse, onnx::SparseTensorProto& proto) {
    MergeFields(sparse.other_fields, proto);
    proto.mutable_dims()->Assign(sparse.dims.begin(), sparse.dims.end());
    EncodeTensor(sparse.values, *proto.mutable_values());
    if (sparse.indices) EncodeTensor(sparse.indices, *proto.mutable_indices());
  }

  void EncodeGraph(const Graph& graph, onnx::GraphProto& proto) {
    PutAnnotations(graph.annotations, proto);
    if (!graph.name.empty() || !unchanged_) proto.set_name(graph.name.empty() ? "graph" : graph.name);
    for (const Value* input : graph.inputs()) {
      EncodeDeclaration(input->name, input->declared ? *input->declared : Declaration(), *proto.add_input());
    }
    for (const Value* value : graph.initializers()) EncodeInitializer(*value, proto);
    EncodeNodes(graph, *proto.mutable_node());
    for (const OutputPort& port : graph.output_ports) EncodeDeclaration(port.name, port.declared, *proto.add_output());
    EncodeValueInfo(graph, *proto.mutable_value_info(), unchanged_ || in_function_);
  }

  void EncodeInitializer(const Value& value, onnx::GraphProto& graph) {
    if (!value.initializer()) {
      onnx::SparseTensorProto& proto = *graph.add_sparse_initializer();
      EncodeSparseTensor(*value.sparse_initializer, proto);
      proto.mutable_values()->set_name(value.name);
      return;
    }
    onnx::TensorProto& proto = *graph.add_initializer();
    PutAnnotations(value.initializer_annotations, proto);
    proto.set_name(value.name);
    EncodeTensor(value.initializer(), proto, &value);
    if (model_.ir_version < kFirstIrWithFreeInitializers && !value.is_input() && !value.graph().owner()) {
      EncodeDeclaration(value.name, DeclarationOf(*value.initializer()), *graph.add_input());
    }
  }

  void EncodeFunction(const Function& function, onnx::FunctionProto& proto) {
    in_function_ = true;
    const Graph& body = *function.body;
    PutAnnotations(body.annotations, proto);
    proto.set_name(function.name);
    if (!function.domain.empty()) proto.set_domain(function.domain);
    if (!function.overload.empty()) proto.set_overload(function.overload);
    EncodeOpsets(function.opsets, *proto.mutable_opset_import());
    for (const Attribute& attribute : function.attributes) {
      if (std::holds_alternative<std::monostate>(attribute.value) && !attribute.annotations) {
        proto.add_attribute(attribute.name);
      } else {
        EncodeAttribute(attribute, *proto.add_attribute_proto(), nullptr);
      }
    }
    for (const Value* input : body.inputs()) proto.add_input(input->name);
    for (const Value* output : body.outputs()) proto.add_output(output->name);
    EncodeNodes(body, *proto.mutable_node());
    EncodeValueInfo(body, *proto.mutable_value_info(), true);
  }

  void EncodeNodes(const Graph& graph, RepeatedPtrField<onnx::NodeProto>& protos) {
    protos.Reserve(graph.num_nodes());
    for (const Node& node : graph.nodes()) {
      onnx::NodeProto& proto = *protos.Add();
      const Op& op = node.op();
      PutAnnotations(node.annotations, proto);
      proto.set_op_type(op.type);
      if (!node.name.empty()) proto.set_name(node.name);
      if (!op.domain.empty()) proto.set_domain(op.domain);
      if (!op.overload.empty()) proto.set_overload(op.overload);
      for (const Value* input : node.inputs()) proto.add_input(input ? std::string_view(input->name) : "");
      for (const Value* output : node.outputs()) proto.add_output(output ? std::string_view(output->name) : "");
      const Value* constant = op.name == "Constant" ? node.output() : nullptr;
      for (const Attribute& attribute : node.attributes()) EncodeAttribute(attribute, *proto.add_attribute(), constant);
    }
  }

  void EncodeAttribute(const Attribute& attribute, AttributeProto& proto, const Value* constant) {
    PutAnnotations(attribute.annotations, proto);
    proto.set_name(attribute.name);
    const auto encode = absl::Overload{
        [&](std::monostate) { return proto.type(); },
        [&](int64_t number) { return proto.set_i(number), AttributeProto::INT; },
        [&](float number) { return proto.set_f(number), AttributeProto::FLOAT; },
        [&](const std::string& text) { return proto.set_s(text), AttributeProto::STRING; },
        [&](const TensorPtr& one) { return EncodeTensor(one, *proto.mutable_t(), constant), AttributeProto::TENSOR; },
        [&](Graph* graph) { return EncodeGraph(*graph, *proto.mutable_g()), AttributeProto::GRAPH; },
        [&](const Ints& list) { return proto.mutable_ints()->Assign(list.begin(), list.end()), AttributeProto::INTS; },
        [&](const std::vector<float>& list) {
          proto.mutable_floats()->Assign(list.begin(), list.end());
          return AttributeProto::FLOATS;
        },
        [&](const std::vector<std::string>& list) {
          proto.mutable_strings()->Assign(list.begin(), list.end());
          return AttributeProto::STRINGS;
        },
        [&](const std::vector<TensorPtr>& list) {
          Resize(*proto.mutable_tensors(), list.size());
          for (int i = 0; i < std::ssize(list); ++i) EncodeTensor(list[i], *proto.mutable_tensors(i));
          return AttributeProto::TENSORS;
        },
        [&](const std::vector<Graph*>& list) {
          for (const Graph* graph : list) EncodeGraph(*graph, *proto.add_graphs());
          return AttributeProto::GRAPHS;
        },
        [&](const AttributeReference& reference) {
          proto.set_ref_attr_name(reference.name);
          return static_cast<AttributeProto::AttributeType>(reference.type);
        },
        [&](const std::shared_ptr<const OpaqueAttribute>& opaque) { return EncodeOpaque(*opaque, proto); },
    };
    const AttributeProto::AttributeType type = std::visit(encode, attribute.value);
    if (type != AttributeProto::UNDEFINED) proto.set_type(type);
  }

  AttributeProto::AttributeType EncodeOpaque(const OpaqueAttribute& opaque, AttributeProto& proto) {
    for (const std::string& type : opaque.types) {
      MergeFields(type, opaque.is_list ? *proto.add_type_protos() : *proto.mutable_tp());
    }
    for (const auto& sparse : opaque.sparse_tensors) {
      EncodeSparseTensor(*sparse, opaque.is_list ? *proto.add_sparse_tensors() : *proto.mutable_sparse_tensor());
    }
    if (opaque.holds_types) return opaque.is_list ? AttributeProto::TYPE_PROTOS : AttributeProto::TYPE_PROTO;
    return opaque.is_list ? AttributeProto::SPARSE_TENSORS : AttributeProto::SPARSE_TENSOR;
  }

  const Model& model_;
  bool unchanged_;
  bool in_function_ = false;  // Passes do not edit functions.
  absl::Status status_;
  Arena arena_;
  onnx::ModelProto& proto_ = *Arena::Create<onnx::ModelProto>(&arena_);
  std::vector<StoredTensor> tensors_;
  std::vector<onnx::TensorProto*> tensor_protos_;
};

EncodedModel::EncodedModel(const Model& model) : encoder_(std::make_unique<Encoder>(model)) {}
EncodedModel::~EncodedModel() = default;

const std::vector<StoredTensor>& EncodedModel::tensors() const { return encoder_->tensors(); }

absl::StatusOr<FileImage> EncodedModel::Serialize(std::span<const std::optional<Placement>> placements,
                                                  std::span<const std::string> locations) {
  return encoder_->Serialize(placements, locations);
}

absl::StatusOr<std::string> EncodedModel::Print(int64_t max_tensor_bytes) { return encoder_->Print(max_tensor_bytes); }

}  // namespace ortopt
