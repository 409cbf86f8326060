#include "passes/rewriter.h"

#include <algorithm>
#include <set>

#include "absl/status/status_macros.h"
#include "graph/errors.h"
#include "graph/infer.h"

namespace ortopt {
namespace {

constexpr int64_t kMaxSharedConstantBytes = 512;

bool Contradict(const Facts& a, const Facts& b) {
  if (a.dtype != b.dtype && a.dtype != DType::kUnknown && b.dtype != DType::kUnknown) return true;
  if (!a.shape || !b.shape) return false;
  return !std::ranges::equal(*a.shape, *b.shape, [](Dim x, Dim y) { return !ProvedDifferent(x, y); });
}

absl::Status CheckSameFacts(const Value& old_value, const Value* new_value, SameShape proof) {
  if (!new_value || new_value == &old_value) return Objection("nothing replaces '%s'", old_value.name);
  const Facts& before = old_value.facts();
  const Facts& after = new_value->facts();
  const bool same = proof == SameShape::kProved ? before.dtype != DType::kUnknown && before.dtype == after.dtype &&
                                                      before.shape && before.shape == after.shape
                                                : !Contradict(before, after);
  if (same) return absl::OkStatus();
  return Objection("'%s' is %s, and its replacement, %s, is not proved the same", old_value.name, ToString(before),
                   ToString(after));
}

absl::Status CheckVisible(const Value& new_value, Node& reader) {
  if (reader.Sees(new_value)) return absl::OkStatus();
  return Objection("%s needs a value before its replacement can be computed", reader.Describe());
}

// The constant that stands for an attribute where an opset takes it as an input.
TensorPtr AsTensor(const AttributeValue& value, const Signature& signature, int slot, const Value* first_input) {
  const int variable = signature.inputs[slot].type_variable;
  const bool like_first = first_input && slot > 0 && variable == signature.inputs[0].type_variable;
  if (const auto* ints = std::get_if<Ints>(&value)) return TensorFromInts(DType::kInt64, {std::ssize(*ints)}, *ints);
  if (const auto* number = std::get_if<int64_t>(&value)) {
    return TensorFromInts(like_first ? first_input->dtype() : DType::kInt64, {}, {number, 1});
  }
  if (const auto* number = std::get_if<float>(&value)) {
    return TensorFromDoubles(like_first ? first_input->dtype() : DType::kFloat, {}, {{*number}});
  }
  return nullptr;
}

}  // namespace

std::vector<std::string> NamesOf(std::span<const Rule> rules) {
  std::set<std::string> names;
  for (const Rule& rule : rules) names.insert(rule.name);
  return {names.begin(), names.end()};
}

bool Rewriter::CanEmit(std::string_view op, DType dtype) const {
  const Op& found = model_.FindOp(op);
  return found.signature && target().HasKernel(found, dtype);
}

Node& Rewriter::AddNode(std::string_view op_name, std::vector<Value*> inputs, Attributes attributes, int num_outputs) {
  const Op& op = model_.FindOp(op_name);
  std::erase_if(attributes, [&](const Attribute& attribute) {
    const std::optional<int> slot = op.signature ? op.signature->FindInput(attribute.name) : std::nullopt;
    if (!slot || op.signature->FindAttribute(attribute.name)) return false;
    inputs.resize(std::max<size_t>(inputs.size(), *slot + 1));
    inputs[*slot] = Constant(AsTensor(attribute.value, *op.signature, *slot, inputs[0]));
    return true;
  });
  while (!inputs.empty() && !inputs.back()) inputs.pop_back();

  Node& node = insertion_point_->graph().AddNode(*insertion_point_, op, inputs, std::move(attributes), num_outputs);
  new_nodes_.push_back(&node);
  if (!node.known()) failure_.Update(Objection("opset %d has no such %s", model_.opset(), op_name));
  failure_.Update(InferNode(node));
  return node;
}

Node& Rewriter::AddCopy(const Node& node, std::vector<Value*> inputs) {
  Node& copy = AddNode(node.op().name, std::move(inputs), node.attributes(), static_cast<int>(node.outputs().size()));
  for (size_t slot = 0; slot < node.outputs().size(); ++slot) {
    if (!node.output(slot)) copy.OmitOutput(slot);
  }
  copy.name = node.name;
  copy.annotations = node.annotations;
  return copy;
}

Value* Rewriter::Once(std::string_view what, const Shape& key, absl::FunctionRef<Value*()> build) {
  Value* known = built_once_[{what, key}];
  if (known && insertion_point_->Sees(*known)) return known;
  Value* built = build();
  return built_once_[{what, key}] = built;
}

Value* Rewriter::Constant(const TensorPtr& tensor, std::string_view name) {
  // The sizes of an empty tensor can be too large to be read back.
  if (!tensor || !CountElements(tensor->dims())) {
    failure_.Update(Objection("a constant of this type and shape cannot be computed"));
    return IntList({});
  }
  Graph& main = model_.graph();
  if (!tensor->data() || tensor->num_bytes() > kMaxSharedConstantBytes) {
    return &main.AddInitializer(std::string(name), tensor);
  }
  Value*& shared = small_constants_[Fingerprint(*tensor)];
  if (!shared || shared->removed() || !SameTensor(*shared->constant(), *tensor)) {
    shared = &main.AddInitializer(std::string(name), tensor);
  }
  return shared;
}

Value* Rewriter::IntList(const Ints& values) {
  return Constant(TensorFromInts(DType::kInt64, {std::ssize(values)}, values));
}

Value* Rewriter::Scalar(DType dtype, double value) { return Constant(TensorFromDoubles(dtype, {}, {&value, 1})); }

absl::Status Rewriter::CheckNewNodes() const {
  ABSL_RETURN_IF_ERROR(failure_);
  for (Node* node : new_nodes_) {
    if (node->removed()) continue;
    ABSL_RETURN_IF_ERROR(target().Accepts(*node));
    for (const Value* input : node->inputs()) {
      if (!input) continue;
      ABSL_RETURN_IF_ERROR(CheckVisible(*input, *node));
    }
  }
  return absl::OkStatus();
}

// A new value takes over the labels of the one that it replaces, so that the result reads like the source.
void Rewriter::Adopt(const Value& old_value, Value& new_value) {
  if (new_value.id() < first_new_value_id_ || !new_value.name.empty()) return;
  new_value.name = old_value.name;
  Node* producer = new_value.producer();
  if (producer && producer->name.empty() && old_value.producer()) producer->name = old_value.producer()->name;
}

Outcome Rewriter::Replace(std::span<const Replacement> replacements, SameShape proof) {
  absl::Status status = CheckNewNodes();
  for (const auto& [old_value, new_value] : replacements) {
    status.Update(CheckSameFacts(*old_value, new_value, proof));
    // What the old value's own producer sees, all of its readers see.
    if (!status.ok() || (old_value->producer() && old_value->producer()->Sees(*new_value))) continue;
    for (const Use& use : old_value->uses()) status.Update(CheckVisible(*new_value, *use.node));
  }
  if (!status.ok()) return DeclineBecause(std::string(status.message()));

  for (const auto& [old_value, new_value] : replacements) {
    Adopt(*old_value, *new_value);
    old_value->ReplaceUsesWith(*new_value);
  }
  for (const Replacement& replacement : replacements) RemoveIfDead(replacement.old_value->producer());
  return Outcome::kRewritten;
}

Outcome Rewriter::Replace(Value* old_value, Value* new_value, SameShape proof) {
  const Replacement replacement{old_value, new_value};
  return Replace({&replacement, 1}, proof);
}

Outcome Rewriter::ReplaceNode(Node& old_node, Node& new_node, SameShape proof) {
  absl::InlinedVector<Replacement, 2> replacements;
  for (Value* output : old_node.outputs()) {
    if (output && !output->uses().empty()) replacements.push_back({output, new_node.output(output->output_slot())});
  }
  return Replace(replacements, proof);
}

Outcome Rewriter::ReplaceInput(Node& node, int slot, Value* new_value, SameShape proof) {
  const Value& old_value = *node.input(slot);
  absl::Status status = CheckNewNodes();
  status.Update(CheckSameFacts(old_value, new_value, proof));
  if (status.ok()) status = CheckVisible(*new_value, node);
  if (!status.ok()) return DeclineBecause(std::string(status.message()));
  node.SetInput(slot, new_value);
  RemoveIfDead(old_value.producer());
  return Outcome::kRewritten;
}

void Rewriter::RemoveIfDead(Node* node) {
  absl::InlinedVector<Node*, 16> pending = {node};
  while (!pending.empty()) {
    node = pending.back();
    pending.pop_back();
    if (!node || node->removed() || node->IsUsed()) continue;
    for (const Value* input : node->inputs()) pending.push_back(input ? input->producer() : nullptr);
    if (node == insertion_point_) insertion_point_ = node->next();
    node->graph().RemoveNode(*node);
  }
}

Outcome Rewriter::DeclineBecause(std::string reason) {
  report().declined.push_back({rule_->name, root_->Describe(), std::move(reason)});
  return Outcome::kDeclined;
}

void Rewriter::FinishRule(Outcome outcome) {
  if (outcome == Outcome::kRewritten) ++report().applied[rule_->name];
  failure_ = absl::OkStatus();
  for (; !new_nodes_.empty(); new_nodes_.pop_back()) {
    Node& node = *new_nodes_.back();
    if (node.removed()) continue;
    if (node.IsUsed()) {
      if (node.op().domain == kContribDomain) model_.SetOpset(kContribDomain, 1);
    } else if (outcome == Outcome::kRewritten) {
      RemoveIfDead(&node);
    } else {
      node.graph().RemoveNode(node);
    }
  }
}

}  // namespace ortopt
