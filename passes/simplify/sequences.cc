// Sequences whose elements are known become plain tensors. The other rules bring them to one form, SequenceConstruct.
#include <algorithm>

#include "passes/match.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

// Each insertion copies the list, so a chain of them takes quadratic time.
constexpr int64_t kMaxElements = 512;

std::optional<std::span<Value* const>> ElementsOf(const Value* sequence) {
  if (ProducedBy(sequence, "SequenceEmpty")) return std::span<Value* const>();
  const Node* construct = ProducedBy(sequence, "SequenceConstruct");
  return construct ? std::optional(construct->inputs()) : std::nullopt;
}

// The node's position, or `absent` if it has none, counted from the front. It must be below `end`.
std::optional<int64_t> PositionIn(const Node& node, int64_t size, int64_t absent, int64_t end) {
  const std::optional<int64_t> given = node.Has("position") ? node.GetInt("position") : absent;
  if (!given || *given < -size || *given >= end) return std::nullopt;
  return *given < 0 ? *given + size : *given;
}

Outcome ReplaceOutput(Node& node, Value* value, Rewriter& rw) {
  return rw.Replace(node.output(), value, SameShape::kByConstruction);
}

Outcome EditKnownSequence(Node& node, Rewriter& rw) {
  const auto known = ElementsOf(node.input(0));
  if (!known || std::ssize(*known) >= kMaxElements) return Outcome::kNoMatch;
  const int64_t size = std::ssize(*known);
  const bool inserts = node.Is("SequenceInsert");
  const auto position = inserts ? PositionIn(node, size, size, size + 1) : PositionIn(node, size, -1, size);
  if (!position || (!inserts && size == 1)) return Outcome::kNoMatch;
  std::vector<Value*> elements(known->begin(), known->end());
  if (inserts) {
    elements.insert(elements.begin() + *position, node.input(1));
  } else {
    elements.erase(elements.begin() + *position);
  }
  return ReplaceOutput(node, rw.Add("SequenceConstruct", elements), rw);
}

Outcome ReadKnownSequence(Node& node, Rewriter& rw) {
  const auto known = ElementsOf(node.input(0));
  if (!known) return Outcome::kNoMatch;
  const int64_t size = std::ssize(*known);
  if (node.Is("SequenceLength")) return ReplaceOutput(node, rw.Scalar(DType::kInt64, static_cast<double>(size)), rw);
  if (node.Is("SequenceAt")) {
    const auto position = PositionIn(node, size, size, size);
    return position ? ReplaceOutput(node, (*known)[*position], rw) : Outcome::kNoMatch;
  }
  if (size == 0) return Outcome::kNoMatch;
  const int64_t axis = *node.GetInt("axis");
  std::vector<Value*> parts(known->begin(), known->end());
  if (node.GetInt("new_axis") != 0) {
    for (Value*& part : parts) part = rw.Add("Unsqueeze", {part}, {{"axes", Ints{axis}}});
  }
  return ReplaceOutput(node, rw.Add("Concat", parts, {{"axis", axis}}), rw);
}

// The sizes of the parts that a SplitToSequence makes, where they are constant.
std::optional<Ints> PartSizes(const Node& node) {
  const Value* split = node.input(1);
  if (split && split->rank() == 1) return node.GetInts("split");
  const std::optional<Shape>& shape = node.input(0)->shape();
  const auto axis = shape ? NormalizeAxis(*node.GetInt("axis"), static_cast<int>(shape->size())) : std::nullopt;
  const int64_t length = axis ? (*shape)[*axis].constant().value_or(0) : 0;
  const int64_t part = !split ? 1 : split->rank() == 0 ? node.GetInt("split").value_or(0) : 0;
  if (length <= 0 || part <= 0 || length / part > kMaxElements) return std::nullopt;
  Ints sizes(length / part, part);
  if (length % part != 0) sizes.push_back(length % part);
  return sizes;
}

bool ReadsKnownElements(const Use& use) {
  const Node& reader = *use.node;
  return reader.Is("SequenceLength") || reader.Is("ConcatFromSequence") ||
         (reader.Is("SequenceAt") && reader.GetInt("position"));
}

Outcome SplitIntoTensors(Node& node, Rewriter& rw) {
  const bool squeezes = node.GetInt("keepdims") == 0;
  // The standard ignores keepdims where `split` is given, and ONNX Runtime does not always.
  if (squeezes && node.input(1)) return Outcome::kNoMatch;
  if (!std::ranges::all_of(node.output()->uses(), ReadsKnownElements)) return Outcome::kNoMatch;
  const int64_t axis = *node.GetInt("axis");
  std::vector<Value*> inputs = {node.input(0)};
  Attributes attributes = {{"axis", axis}};
  int64_t count = 0;
  if (const std::optional<Ints> sizes = PartSizes(node)) {
    attributes.push_back({"split", *sizes});
    count = std::ssize(*sizes);
  } else if (Value* split = node.input(1); split && split->rank() == 1 && split->dtype() == DType::kInt64) {
    inputs.push_back(split);
    count =
        rw.model().FindOp("Split").signature->FindInput("split") ? split->shape()->front().constant().value_or(0) : 0;
  }
  if (count == 0 || count > kMaxElements) return Outcome::kNoMatch;

  const Node& split = rw.AddNode("Split", inputs, attributes, static_cast<int>(count));
  std::vector<Value*> parts(split.outputs().begin(), split.outputs().end());
  if (squeezes) {
    for (Value*& part : parts) part = rw.Add("Squeeze", {part}, {{"axes", Ints{axis}}});
  }
  return ReplaceOutput(node, rw.Add("SequenceConstruct", parts), rw);
}

}  // namespace

std::vector<Rule> SequenceRules() {
  return {
      {"edit-sequence", {"SequenceInsert", "SequenceErase"}, EditKnownSequence},
      {"read-sequence", {"SequenceAt", "SequenceLength", "ConcatFromSequence"}, ReadKnownSequence},
      {"split-to-sequence", {"SplitToSequence"}, SplitIntoTensors},
  };
}

}  // namespace ortopt
