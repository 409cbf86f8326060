// Mutates a model as a graph. Changing bytes would seldom give a model that loads, and never a new operator.
#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "graph/onnx_schema.h"
#include "graph/op.h"
#include "graph/tensor.h"
#include "onnx/defs/schema.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace ortopt {
namespace {

using onnx::AttributeProto;
using Arity = Signature::Parameter::Arity;
using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kEdgeInts[] = {16,        63,        64,        65,         255,          1 << 16,   1 << 20,
                                 1 << 30,   INT32_MAX, INT32_MIN, 1LL << 31,  1LL << 32,    1LL << 48, 1LL << 62,
                                 -kLargest, kLargest,  -65,       -1LL << 32, -kLargest - 1};
constexpr float kFloats[] = {0,      1,    -1,   0.5,   2,      3,         -0.0F,      1e-5F,
                             1e-42F, 7e4F, 3e9F, 1e19F, -3e38F, kInfinity, -kInfinity, NAN};
constexpr std::string_view kWords[] = {
    "",     "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "constant",      "reflect",
    "edge", "wrap",   "nearest",    "linear",     "cubic", "align_corners", "not_larger",
    "DCR",  "CRD",    "add",        "none",       "mean",  "tanh",          "bidirectional",
    "LEFT", "RIGHT",  "ij,jk->ik",  "...i->i",    "ii",    "...ab,...b->",  "a...b->...",
    "->",   ","};

struct OpName {
  std::string domain;
  std::string type;
};

const std::vector<OpName>& AllOperators() {
  struct ContribRow {
    std::string_view name, inputs, outputs, types, attributes;
  };
  static constexpr ContribRow kContribRows[] = {
#include "graph/contrib_signatures.inc"
  };
  static const std::vector<OpName> kOperators = [] {
    std::vector<OpName> all;
    for (const onnx::OpSchema& schema : onnx::OpSchemaRegistry::get_all_schemas()) {
      all.push_back({schema.domain(), schema.Name()});
    }
    for (const ContribRow& row : kContribRows) {
      const size_t dot = row.name.rfind('.');
      all.push_back(
          {std::string(row.name.substr(0, dot == row.name.npos ? 0 : dot)), std::string(row.name.substr(dot + 1))});
    }
    return all;
  }();
  return kOperators;
}

class Mutator {
 public:
  Mutator(onnx::ModelProto& model, unsigned seed) : model_(model), random_(seed) {}

  void Mutate() {
    do {
      ChoosePlace();
      (this->*Pick(kMutations))();
    } while (OneIn(2));
  }

  // Appends the other model's graph, which may then read this one's values.
  void Graft(onnx::ModelProto& other) {
    ChoosePlace();
    const std::string prefix = NewName();
    const auto rename = [&](std::string& name) { name.insert(0, name.empty() ? "" : prefix); };
    onnx::GraphProto& graft = *other.mutable_graph();
    if (!graft.input().empty() && !names_.empty()) {
      onnx::NodeProto& link = *graph_->add_node();
      link.set_op_type("Identity");
      link.add_input(Pick(names_));
      link.add_output(prefix + graft.input(0).name());
      graft.mutable_input()->DeleteSubrange(0, 1);
    }
    for (auto& value : *graft.mutable_input()) rename(*value.mutable_name());
    for (auto& value : *graft.mutable_output()) rename(*value.mutable_name());
    for (auto& tensor : *graft.mutable_initializer()) rename(*tensor.mutable_name());
    for (onnx::NodeProto& node : *graft.mutable_node()) {
      std::ranges::for_each(*node.mutable_input(), rename);
      std::ranges::for_each(*node.mutable_output(), rename);
    }
    graph_->MergeFrom(graft);
  }

 private:
  size_t Below(size_t count) { return random_() % count; }
  bool OneIn(size_t count) { return Below(count) == 0; }
  template <typename List>
  auto Pick(List& list) -> decltype(list[0]) {
    return list[static_cast<int>(Below(std::size(list)))];
  }

  int64_t Int() { return OneIn(6) ? Pick(kEdgeInts) : OneIn(4) ? -1 - Below(4) : Below(OneIn(2) ? 3 : 7); }
  int64_t Size() { return OneIn(12) ? 0 : 1 + Below(4); }
  size_t Count() { return OneIn(50) ? 65 : Below(OneIn(4) ? 9 : 5); }
  std::string NewName() { return absl::StrCat("v", absl::Hex(Below(1 << 20))); }

  // Often those of the tensor before, since operands must match.
  const Ints& Dims() {
    if (OneIn(3)) return dims_;
    dims_.resize(OneIn(3) ? 1 : Below(6));
    std::ranges::generate(dims_, [&] { return Size(); });
    return dims_;
  }

  DType Type(const DTypeSet* allowed = nullptr) {
    for (int tries = 0; tries < 100; ++tries) {
      const DType dtype = OneIn(2) ? DType::kFloat : OneIn(2) ? DType::kInt64 : static_cast<DType>(1 + Below(27));
      if (!allowed || allowed->Contains(dtype)) return dtype;
    }
    return DType::kFloat;
  }

  // Sets the graph to edit, and lists the values of it and of the graphs around it.
  void ChoosePlace() {
    names_.clear();
    graph_ = model_.mutable_graph();
    nodes_ = graph_->mutable_node();
    if (!model_.functions().empty() && OneIn(3)) {
      onnx::FunctionProto& function = Pick(*model_.mutable_functions());
      nodes_ = function.mutable_node();
      names_.assign(function.input().begin(), function.input().end());
      return;
    }
    while (true) {
      for (const auto& input : graph_->input()) names_.push_back(input.name());
      for (const auto& tensor : graph_->initializer()) names_.push_back(tensor.name());
      std::vector<onnx::GraphProto*> subgraphs;
      for (onnx::NodeProto& node : *nodes_) {
        names_.insert(names_.end(), node.output().begin(), node.output().end());
        for (AttributeProto& attribute : *node.mutable_attribute()) {
          if (attribute.has_g()) subgraphs.push_back(attribute.mutable_g());
        }
      }
      if (subgraphs.empty() || OneIn(2)) return;
      graph_ = Pick(subgraphs);
      nodes_ = graph_->mutable_node();
    }
  }

  int64_t Opset(const std::string& domain) {
    for (const auto& import : model_.opset_import()) {
      if (import.domain() == domain) return import.version();
    }
    onnx::OperatorSetIdProto& import = *model_.add_opset_import();
    import.set_domain(domain);
    import.set_version(domain == kMlDomain ? 1 + Below(5) : 1);
    return import.version();
  }

  const Signature* SignatureOf(const onnx::NodeProto& node) {
    return FindSignature(node.domain(), node.op_type(), Opset(node.domain()));
  }

  void SetElement(DType dtype, std::string& bytes, size_t index) {
    const size_t width = std::max(BitWidth(dtype) / 8, 1);
    uint64_t bits = Int();
    if (dtype == DType::kFloat) bits = std::bit_cast<uint32_t>(Pick(kFloats));
    if (dtype == DType::kDouble) bits = std::bit_cast<uint64_t>(double{Pick(kFloats)});
    if (bytes.size() >= width)
      std::memcpy(&bytes[index % (bytes.size() / width) * width], &bits, std::min(width, sizeof bits));
  }

  void Fill(onnx::TensorProto& tensor, DType dtype, Ints dims) {
    if (CountElements(dims).value_or(kLargest) > 300) dims = {Size()};
    const int64_t count = *CountElements(dims);
    if (count == 0 && OneIn(3)) dims.push_back(Pick(kEdgeInts));
    const std::string name = tensor.name();
    tensor.Clear();
    tensor.set_name(name);
    tensor.set_data_type(static_cast<int>(dtype));
    tensor.mutable_dims()->Assign(dims.begin(), dims.end());
    if (dtype != DType::kString) tensor.mutable_raw_data()->resize((count * BitWidth(dtype) + 7) / 8);
    const bool zeros = OneIn(6);
    for (int64_t i = 0; i < count; ++i) {
      if (dtype == DType::kString) tensor.add_string_data(Pick(kWords));
      if (dtype != DType::kString && !zeros) SetElement(dtype, *tensor.mutable_raw_data(), i);
    }
  }

  void Change(onnx::TensorProto& tensor) {
    const auto dtype = static_cast<DType>(tensor.data_type());
    if (tensor.has_raw_data() && OneIn(2)) return SetElement(dtype, *tensor.mutable_raw_data(), random_());
    Fill(tensor, OneIn(5) ? Type() : dtype, OneIn(2) ? Dims() : Ints(tensor.dims().begin(), tensor.dims().end()));
  }

  void Change(onnx::TensorShapeProto::Dimension& dim) {
    OneIn(3) ? dim.set_dim_param(std::string(Below(3), 'N')) : dim.set_dim_value(OneIn(2) ? Int() : Size());
  }

  void Fill(onnx::TypeProto& type, DType dtype, bool container) {
    type.Clear();
    if (container && OneIn(5)) return Fill(*type.mutable_map_type()->mutable_value_type(), dtype, OneIn(9));
    if (container && OneIn(5)) return type.mutable_sparse_tensor_type()->set_elem_type(static_cast<int>(dtype));
    if (container) {
      auto* inner = OneIn(3) ? type.mutable_optional_type()->mutable_elem_type()
                             : type.mutable_sequence_type()->mutable_elem_type();
      return OneIn(9) ? void() : Fill(*inner, dtype, OneIn(9));
    }
    type.mutable_tensor_type()->set_elem_type(static_cast<int>(dtype));
    if (OneIn(10)) return;
    onnx::TensorShapeProto& shape = *type.mutable_tensor_type()->mutable_shape();
    for (const int64_t size : Dims()) OneIn(4) ? Change(*shape.add_dim()) : shape.add_dim()->set_dim_value(size);
  }

  void Fill(AttributeProto& attribute, AttributeProto::AttributeType type) {
    const std::string name = attribute.name();
    attribute.Clear();
    attribute.set_name(name);
    attribute.set_type(type);
    if (type == AttributeProto::INT) attribute.set_i(name == "to" ? static_cast<int>(Type()) : Int());
    if (type == AttributeProto::FLOAT) attribute.set_f(Pick(kFloats));
    if (type == AttributeProto::STRING) attribute.set_s(Pick(kWords));
    if (type == AttributeProto::TENSOR) Fill(*attribute.mutable_t(), Type(), Dims());
    if (type == AttributeProto::TYPE_PROTO) Fill(*attribute.mutable_tp(), Type(), OneIn(3));
    if (type == AttributeProto::GRAPH) FillBody(*attribute.mutable_g());
    for (size_t count = Count(); count > 0; --count) {
      if (type == AttributeProto::INTS) attribute.add_ints(OneIn(2) ? Int() : Size());
      if (type == AttributeProto::FLOATS) attribute.add_floats(Pick(kFloats));
      if (type == AttributeProto::STRINGS) attribute.add_strings(Pick(kWords));
    }
  }

  void FillBody(onnx::GraphProto& body) {
    for (size_t count = Below(2) * Below(4); count > 0; --count) body.add_input()->set_name(NewName());
    for (const auto& input : body.input()) body.add_output()->set_name(input.name());
    if (!names_.empty() && (body.input().empty() || OneIn(2))) body.add_output()->set_name(Pick(names_));
  }

  std::string NewValue(DType dtype, bool container = false) {
    const std::string name = NewName();
    if (container || OneIn(2)) {
      onnx::ValueInfoProto& input = *model_.mutable_graph()->add_input();
      input.set_name(name);
      Fill(*input.mutable_type(), dtype, container);
    } else {
      onnx::TensorProto& tensor = *graph_->add_initializer();
      tensor.set_name(name);
      Fill(tensor, dtype, Dims());
    }
    return name;
  }

  void AddAttribute(onnx::NodeProto& node, const Signature::AttributeSpec& spec) {
    const onnx::OpSchema* schema = FindOnnxSchema(node.domain(), node.op_type(), Opset(node.domain()));
    AttributeProto& attribute = *node.add_attribute();
    attribute.set_name(spec.name);
    if (schema) return Fill(attribute, schema->attributes().at(spec.name).type);
    Fill(attribute, std::holds_alternative<float>(spec.default_value) ? AttributeProto::FLOAT
                    : OneIn(8)                                        ? AttributeProto::INTS
                                                                      : AttributeProto::INT);
  }

  void AddOutput(onnx::NodeProto& node) {
    node.add_output(NewName());
    if (graph_ == &model_.graph()) graph_->add_output()->set_name(*node.output().rbegin());
  }

  // One that has what its signature asks for, in any shapes and with any values.
  void AddNode() {
    onnx::NodeProto node;
    const OpName& op = Pick(AllOperators());
    const bool like_another = !nodes_->empty() && OneIn(4);
    node.set_op_type(like_another ? Pick(*nodes_).op_type() : op.type);
    if (!like_another && !op.domain.empty()) node.set_domain(op.domain);
    const Signature* signature = SignatureOf(node);
    if (!signature) return;
    const auto count = [&](const Signature::Parameter& p) { return p.arity >= Arity::kVariadic ? 1 + Below(3) : 1; };
    std::vector<DType> dtypes;
    for (const auto& variable : signature->type_variables) dtypes.push_back(Type(&variable.dtypes));
    for (const Signature::Parameter& input : signature->inputs) {
      const bool container = signature->type_variables[input.type_variable].allows_containers && !OneIn(3);
      for (size_t left = count(input); left > 0; --left) {
        const DType dtype = dtypes[input.type_variable];
        const bool omitted = input.arity == Arity::kOptional && OneIn(2);
        const bool shared = !names_.empty() && OneIn(node.input().empty() && dtype == DType::kFloat ? 2 : 8);
        node.add_input(omitted ? "" : shared ? Pick(names_) : NewValue(dtype, container));
      }
    }
    for (const Signature::Parameter& output : signature->outputs) {
      if (output.arity == Arity::kOptional && !node.output().empty() && OneIn(2)) break;
      for (size_t left = count(output); left > 0; --left) AddOutput(node);
    }
    for (const Signature::AttributeSpec& spec : signature->attributes) {
      if (spec.required || OneIn(3)) AddAttribute(node, spec);
    }
    *nodes_->Add() = std::move(node);
  }

  void StartAfresh() {
    model_.clear_graph();
    model_.clear_functions();
    if (OneIn(2)) ChangeVersions();
    ChoosePlace();
    AddNode();
  }

  // Its readers read its first input instead.
  void RemoveNode() {
    if (nodes_->empty()) return;
    const auto index = static_cast<int>(Below(nodes_->size()));
    const onnx::NodeProto node = nodes_->Get(index);
    nodes_->DeleteSubrange(index, 1);
    if (node.input().empty()) return;
    for (const std::string& output : node.output()) {
      for (onnx::NodeProto& reader : *nodes_) std::ranges::replace(*reader.mutable_input(), output, node.input(0));
      for (auto& port : *graph_->mutable_output()) port.set_name(port.name() == output ? node.input(0) : port.name());
    }
  }

  // Rules match pairs of nodes.
  void RepeatNode() {
    if (nodes_->empty()) return;
    onnx::NodeProto node = Pick(*nodes_);
    if (!node.input().empty() && !node.output().empty() && !OneIn(4)) node.set_input(0, node.output(0));
    const int count = node.output_size();
    node.clear_output();
    while (node.output_size() < count) AddOutput(node);
    *nodes_->Add() = std::move(node);
  }

  void ChangeOperator() {
    if (nodes_->empty()) return;
    onnx::NodeProto& node = Pick(*nodes_);
    const OpName& op = Pick(AllOperators());
    node.set_domain(op.domain);
    node.set_op_type(op.type);
    if (!OneIn(4)) node.clear_attribute();
    Opset(op.domain);
  }

  void ChangeOperands() {
    if (nodes_->empty() || names_.empty()) return;
    onnx::NodeProto& node = Pick(*nodes_);
    if (OneIn(8)) return OneIn(2) || node.output().empty() ? AddOutput(node) : Pick(*node.mutable_output()).clear();
    if (OneIn(8) && !node.input().empty()) return node.mutable_input()->RemoveLast();
    const std::string name = OneIn(8) ? "" : OneIn(2) ? Pick(names_) : NewValue(Type());
    (OneIn(5) || node.input().empty() ? *node.add_input() : Pick(*node.mutable_input())) = name;
  }

  void ChangeAttribute() {
    if (nodes_->empty()) return;
    onnx::NodeProto& node = Pick(*nodes_);
    if (node.attribute().empty() || OneIn(3)) {
      const Signature* signature = SignatureOf(node);
      if (signature && !signature->attributes.empty()) AddAttribute(node, Pick(signature->attributes));
      return;
    }
    AttributeProto& attribute = Pick(*node.mutable_attribute());
    if (OneIn(8)) return node.mutable_attribute()->RemoveLast();
    if (OneIn(8)) return Fill(attribute, static_cast<AttributeProto::AttributeType>(Below(15)));
    if (attribute.has_t()) return Change(*attribute.mutable_t());
    if (attribute.ints_size() > 0 && !OneIn(3)) return void(Pick(*attribute.mutable_ints()) = Int());
    if (attribute.s().empty() || OneIn(2)) return attribute.has_g() ? void() : Fill(attribute, attribute.type());
    Pick(*attribute.mutable_s()) = Pick("abij,.-> A1");
  }

  void ChangeInitializer() {
    if (!graph_->initializer().empty()) Change(Pick(*graph_->mutable_initializer()));
  }

  void ChangeDeclaration() {
    auto& values = OneIn(4) ? *graph_->mutable_output() : *graph_->mutable_input();
    if (values.empty()) return;
    onnx::TypeProto& type = *Pick(values).mutable_type();
    if (type.tensor_type().shape().dim_size() > 0 && !OneIn(3)) {
      return Change(Pick(*type.mutable_tensor_type()->mutable_shape()->mutable_dim()));
    }
    Fill(type, OneIn(4) ? Type() : static_cast<DType>(type.tensor_type().elem_type()), OneIn(10));
  }

  // So that nodes are folded.
  void MakeInputsConstant() {
    do {
      if (graph_->input().empty()) return;
      const auto index = static_cast<int>(Below(graph_->input_size()));
      const onnx::TypeProto::Tensor& type = graph_->input(index).type().tensor_type();
      Ints dims;
      for (const auto& dim : type.shape().dim()) dims.push_back(dim.has_dim_value() ? dim.dim_value() : 2);
      onnx::TensorProto& tensor = *graph_->add_initializer();
      tensor.set_name(graph_->input(index).name());
      Fill(tensor, static_cast<DType>(type.elem_type()), dims);
      if (!OneIn(8)) graph_->mutable_input()->DeleteSubrange(index, 1);
    } while (!OneIn(4));
  }

  void ChangeOutputs() {
    if (OneIn(2) && !names_.empty()) return graph_->add_output()->set_name(Pick(names_));
    if (!graph_->output().empty()) graph_->mutable_output()->DeleteSubrange(Below(graph_->output_size()), 1);
  }

  void ChangeVersions() {
    if (OneIn(5) || model_.opset_import().empty()) return model_.set_ir_version(OneIn(9) ? Int() : Below(15));
    Pick(*model_.mutable_opset_import()).set_version(OneIn(30) ? Int() : 1 + Below(NewestKnownOpset() + 1));
  }

  // Repeats give weight.
  static constexpr void (Mutator::* kMutations[])() = {&Mutator::AddNode,           &Mutator::AddNode,
                                                       &Mutator::StartAfresh,       &Mutator::RemoveNode,
                                                       &Mutator::RepeatNode,        &Mutator::ChangeOperator,
                                                       &Mutator::ChangeOperands,    &Mutator::ChangeAttribute,
                                                       &Mutator::ChangeAttribute,   &Mutator::ChangeAttribute,
                                                       &Mutator::ChangeInitializer, &Mutator::ChangeInitializer,
                                                       &Mutator::ChangeInitializer, &Mutator::ChangeDeclaration,
                                                       &Mutator::ChangeDeclaration, &Mutator::MakeInputsConstant,
                                                       &Mutator::ChangeOutputs,     &Mutator::ChangeVersions};

  onnx::ModelProto& model_;
  std::mt19937_64 random_;
  onnx::GraphProto* graph_ = nullptr;
  Nodes* nodes_ = nullptr;  // The graph's, or a function's.
  std::vector<std::string> names_;
  Ints dims_;
};

// Returns the size, or 0 if the model does not fit.
size_t Store(const onnx::ModelProto& model, uint8_t* out, size_t max_size) {
  const size_t size = model.ByteSizeLong();
  return size <= max_size && model.SerializeToArray(out, static_cast<int>(size)) ? size : 0;
}

}  // namespace
}  // namespace ortopt

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  onnx::ModelProto model;
  if (seed % 16 == 0 || !model.ParseFromArray(data, static_cast<int>(size))) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  ortopt::Mutator(model, seed).Mutate();
  return ortopt::Store(model, data, max_size);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size, const uint8_t* second,
                                            size_t second_size, uint8_t* out, size_t max_size, unsigned seed) {
  // libFuzzer would cross over every other time, and the models would only grow.
  onnx::ModelProto model, other;
  if (seed % 8 != 0 || !model.ParseFromArray(first, static_cast<int>(first_size)) ||
      !other.ParseFromArray(second, static_cast<int>(second_size))) {
    return 0;
  }
  ortopt::Mutator(model, seed).Graft(other);
  return ortopt::Store(model, out, max_size);
}
