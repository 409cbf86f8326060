// Reading and editing values and nodes.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "graph/graph.h"
#include "graph/model.h"

namespace ortopt {
namespace {

// Contrib operators gain operands without a new version, and an opset newer than ours may add some to any operator.
// Elsewhere an operand too many is a defect.
bool HasNewerOperand(const Node& node) {
  const Signature& signature = *node.op().signature;
  const auto any_from = [](std::span<Value* const> values, size_t slot) {
    return slot < values.size() && std::ranges::any_of(values.subspan(slot), std::identity());
  };
  const size_t inputs = signature.inputs.size(), outputs = signature.outputs.size();
  const bool more_inputs = node.inputs().size() > inputs && !signature.input(static_cast<int>(inputs));
  const bool more_outputs = node.outputs().size() > outputs && !signature.output(static_cast<int>(outputs));
  if (!more_inputs && !more_outputs) return false;
  const bool may_grow =
      signature.is_contrib || (node.op().domain.empty() && node.graph().model().opset() > NewestKnownOpset());
  return may_grow &&
         ((more_inputs && any_from(node.inputs(), inputs)) || (more_outputs && any_from(node.outputs(), outputs)));
}

}  // namespace

bool Value::IsOutput() const {
  return std::ranges::any_of(uses_, [](const Use& use) { return use.node->is_sink(); });
}

void Value::SetFacts(Facts facts) {
  if (facts == facts_) return;
  facts_ = std::move(facts);
  for (const Use& use : uses_) use.node->MarkStale();
}

void Value::ReplaceUsesWith(Value& other) {
  while (&other != this && !uses_.empty()) uses_.back().node->SetInput(uses_.back().slot, &other);
}

void Value::ReplaceUsesWithEqual(Value& other) {
  while (&other != this && !uses_.empty()) {
    const auto [reader, slot] = uses_.back();
    const bool was_stale = reader->stale();
    reader->SetInput(slot, &other);
    if (!was_stale) reader->MarkInferred();
  }
}

std::string Node::Describe() const {
  if (is_sink()) return absl::StrCat("the outputs of graph '", graph_->name, "'");
  if (!name.empty()) return absl::StrCat(op_->name, " node '", name, "'");
  if (output() && !output()->name.empty()) return absl::StrCat(op_->name, " node with output '", output()->name, "'");
  return absl::StrCat("unnamed ", op_->name, " node");
}

const AttributeValue* Node::FindAttribute(std::string_view attribute) const {
  for (const Attribute& written : attributes_) {
    if (written.name == attribute) return &written.value;
  }
  const Signature::AttributeSpec* spec = op_->signature ? op_->signature->FindAttribute(attribute) : nullptr;
  return spec && !std::holds_alternative<std::monostate>(spec->default_value) ? &spec->default_value : nullptr;
}

Value* Node::FindInput(std::string_view parameter) const {
  const std::optional<int> slot = op_->signature ? op_->signature->FindInput(parameter) : std::nullopt;
  return slot ? input(*slot) : nullptr;
}

bool Node::Has(std::string_view operand) const { return FindAttribute(operand) || FindInput(operand); }

std::optional<Ints> Node::GetInts(std::string_view operand) const {
  if (const auto* ints = Get<Ints>(operand)) return *ints;
  const Value* value = FindInput(operand);
  if (!value) return std::nullopt;
  if (value->facts().contents) return ConstantInts(*value->facts().contents);
  return value->constant() ? ReadInts(*value->constant()) : std::nullopt;
}

std::optional<int64_t> Node::GetInt(std::string_view operand) const {
  if (const auto* number = Get<int64_t>(operand)) return *number;
  const std::optional<Ints> ints = GetInts(operand);
  return ints && ints->size() == 1 ? std::optional(ints->front()) : std::nullopt;
}

std::optional<double> Node::GetFloat(std::string_view operand) const {
  if (const auto* number = Get<float>(operand)) return *number;
  const Value* value = FindInput(operand);
  if (!value || !value->constant() || value->constant()->num_elements() != 1) return std::nullopt;
  return UniformValue(*value->constant());
}

std::string_view Node::GetString(std::string_view attribute) const {
  const auto* text = Get<std::string>(attribute);
  return text ? std::string_view(*text) : std::string_view();
}

absl::InlinedVector<Graph*, 2> Node::ListSubgraphs() const {
  absl::InlinedVector<Graph*, 2> graphs;
  for (const Attribute& attribute : attributes_) {
    if (const auto* one = std::get_if<Graph*>(&attribute.value)) graphs.push_back(*one);
    if (const auto* many = std::get_if<std::vector<Graph*>>(&attribute.value)) {
      graphs.insert(graphs.end(), many->begin(), many->end());
    }
  }
  return graphs;
}

Node* Node::AncestorIn(const Graph& graph) {
  Node* node = this;
  while (node && node->graph_ != &graph) node = node->graph_->owner();
  return node;
}

bool Node::Sees(const Value& value) {
  const Node* reader = AncestorIn(value.graph());
  return reader && !value.removed() && (!value.producer() || value.producer()->Precedes(*reader));
}

void Node::SetInput(size_t slot, Value* value) {
  while (slot >= inputs_.size()) {
    inputs_.push_back(nullptr);
    use_positions_.push_back(0);
  }
  if (Value* old = inputs_[slot]) {
    const Use moved = old->uses_[use_positions_[slot]] = old->uses_.back();
    moved.node->use_positions_[moved.slot] = use_positions_[slot];
    old->uses_.pop_back();
  }
  inputs_[slot] = value;
  if (value) {
    use_positions_[slot] = static_cast<int>(value->uses_.size());
    value->uses_.push_back({this, static_cast<int>(slot)});
  }
  Edited();
}

void Node::SetInputs(std::span<Value* const> values) {
  for (size_t slot = 0; slot < values.size(); ++slot) SetInput(slot, values[slot]);
  while (inputs_.size() > values.size()) {
    SetInput(inputs_.size() - 1, nullptr);
    inputs_.pop_back();
    use_positions_.pop_back();
  }
}

Value& Node::AddOutput(size_t slot) {
  OmitOutput(slot);
  Value& value = graph_->model().NewValue(*graph_);
  value.producer_ = this;
  value.output_slot_ = static_cast<int>(slot);
  outputs_[slot] = &value;
  Edited();
  return value;
}

void Node::OmitOutput(size_t slot) {
  while (slot >= outputs_.size()) outputs_.push_back(nullptr);
  if (Value* old = std::exchange(outputs_[slot], nullptr)) old->removed_ = true;
  Edited();
}

void Node::EraseOutputs(absl::FunctionRef<bool(int)> erase) {
  absl::InlinedVector<Value*, 1> kept;
  for (size_t slot = 0; slot < outputs_.size(); ++slot) {
    if (erase(static_cast<int>(slot))) {
      OmitOutput(slot);
      continue;
    }
    if (outputs_[slot]) outputs_[slot]->output_slot_ = static_cast<int>(kept.size());
    kept.push_back(outputs_[slot]);
  }
  outputs_ = std::move(kept);
}

void Node::SetAttribute(Attribute attribute) {
  const auto old = std::ranges::find(attributes_, attribute.name, &Attribute::name);
  (old == attributes_.end() ? attributes_.emplace_back() : *old) = std::move(attribute);
  AttributesChanged();
  Edited();
}

void Node::RemoveAttribute(std::string_view attribute) {
  std::erase_if(attributes_, [&](const Attribute& written) { return written.name == attribute; });
  AttributesChanged();
  Edited();
}

void Node::MarkStale() {
  for (Node* node = this; node; node = node->graph_->owner()) node->stale_ = true;
}

void Node::Edited() {
  ++graph_->model().revision_;
  if (known_ && HasNewerOperand(*this)) known_ = false;
  MarkStale();
}

void Node::AttributesChanged() {
  has_subgraphs_ = std::ranges::any_of(attributes_, [](const Attribute& attribute) {
    return std::holds_alternative<Graph*>(attribute.value) ||
           std::holds_alternative<std::vector<Graph*>>(attribute.value);
  });
  for (Graph* subgraph : Subgraphs()) subgraph->owner_ = this;
  known_ = op_->signature && std::ranges::all_of(attributes_, [&](const Attribute& attribute) {
             const Signature::AttributeSpec* spec = op_->signature->FindAttribute(attribute.name);
             const bool repeated = FindAttribute(attribute.name) != &attribute.value;
             return spec && spec->Accepts(attribute.value) && !repeated &&
                    !std::holds_alternative<AttributeReference>(attribute.value);
           });
}

}  // namespace ortopt
