#include "passes/simplify/sharing.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "graph/purity.h"

namespace ortopt {
namespace {

int LiftConstantsOf(Graph& graph, Graph& main) {
  const size_t before = main.initializers().size();
  if (&graph != &main) main.AdoptInitializers(graph);
  for (Node& node : graph.nodes()) {
    if (!node.understood()) continue;
    for (Graph* subgraph : node.Subgraphs()) LiftConstantsOf(*subgraph, main);
    if (!node.Is("Constant") || !node.output() || !node.output()->constant()) continue;
    node.output()->ReplaceUsesWith(main.AddInitializer(node.output()->name, node.output()->constant()));
    graph.RemoveNode(node);
  }
  return static_cast<int>(main.initializers().size() - before);
}

class ConstantPool {
 public:
  // Moves the uses of a constant initializer to the first equal one, and returns whether there was another.
  bool Share(Value& value) {
    if (!value.initializer() || !value.constant() || value.graph().owner()) return false;
    if (value.id() >= std::ssize(first_equal_)) first_equal_.resize(value.graph().model().num_value_ids());
    Value*& first = first_equal_[value.id()];
    if (!first || first->removed()) first = &Intern(value);
    value.ReplaceUsesWith(*first);
    return first != &value;
  }

 private:
  // A fingerprint samples a large tensor. This keeps tensors that agree on the sample from taking quadratic time.
  static constexpr size_t kMaxPerFingerprint = 32;

  struct Kind {
    Value* unread = nullptr;  // A tensor is not read until another has its type and shape.
    absl::flat_hash_map<uint64_t, absl::InlinedVector<Value*, 1>> by_fingerprint;
  };

  Value& Intern(Value& value) {
    const Tensor& tensor = *value.constant();
    const auto [entry, is_new] = kinds_.try_emplace({tensor.dtype(), tensor.dims()}, Kind{&value});
    if (is_new) return value;
    Kind& kind = entry->second;
    if (Value* first = std::exchange(kind.unread, nullptr); first && !first->removed()) {
      kind.by_fingerprint[Fingerprint(*first->constant())].push_back(first);
    }
    auto& alike = kind.by_fingerprint[Fingerprint(tensor)];
    alike.erase(std::remove_if(alike.begin(), alike.end(), std::mem_fn(&Value::removed)), alike.end());
    for (Value* other : alike) {
      if (SameTensor(*other->constant(), tensor)) return *other;
    }
    if (alike.size() < kMaxPerFingerprint) alike.push_back(&value);
    return value;
  }

  std::vector<Value*> first_equal_;  // By value id.
  absl::flat_hash_map<std::pair<DType, Ints>, Kind> kinds_;
};

// Floats compare by their bits, which tells 0 from -0.
uint32_t Bits(float number) { return std::bit_cast<uint32_t>(number); }

size_t HashAttribute(const AttributeValue& value) {
  if (const auto* number = std::get_if<int64_t>(&value)) return absl::HashOf(*number);
  if (const auto* number = std::get_if<float>(&value)) return absl::HashOf(Bits(*number));
  if (const auto* ints = std::get_if<Ints>(&value)) return absl::HashOf(*ints);
  if (const auto* text = std::get_if<std::string>(&value)) return absl::HashOf(*text);
  if (const auto* texts = std::get_if<std::vector<std::string>>(&value)) return absl::HashOf(*texts);
  if (const auto* floats = std::get_if<std::vector<float>>(&value)) {
    return absl::HashOf(
        std::string_view(reinterpret_cast<const char*>(floats->data()), floats->size() * sizeof(float)));
  }
  if (const auto* tensor = std::get_if<TensorPtr>(&value)) return Fingerprint(**tensor);
  return 0;
}

bool SameAttribute(const AttributeValue* a, const AttributeValue* b) {
  if (!a || !b || a == b) return a == b;
  if (a->index() != b->index() || HashAttribute(*a) != HashAttribute(*b)) return false;
  if (const auto* tensor = std::get_if<TensorPtr>(a)) return SameTensor(**tensor, *std::get<TensorPtr>(*b));
  return *a == *b;
}

// The inputs, in one order whichever way a commutative pair is written, and without omitted ones at the end.
absl::InlinedVector<int, 6> OperandIds(const Node& node) {
  absl::InlinedVector<int, 6> ids;
  for (const Value* input : node.inputs()) ids.push_back(input ? input->id() : -1);
  while (!ids.empty() && ids.back() == -1) ids.pop_back();
  if (node.op().traits.commutative && ids.size() == 2) std::ranges::sort(ids);
  return ids;
}

size_t HashExpression(const Node& node) {
  size_t hash = absl::HashOf(node.op().id, OperandIds(node), node.outputs().size());
  for (const Value* output : node.outputs()) hash = absl::HashOf(hash, output == nullptr);
  for (const Signature::AttributeSpec& spec : node.op().signature->attributes) {
    if (const AttributeValue* value = node.FindAttribute(spec.name)) hash = absl::HashOf(hash, HashAttribute(*value));
  }
  return hash;
}

bool SameExpression(const Node& a, const Node& b) {
  const auto both_or_neither = [](const Value* x, const Value* y) { return !x == !y; };
  const auto same_attribute = [&](const Signature::AttributeSpec& spec) {
    return SameAttribute(a.FindAttribute(spec.name), b.FindAttribute(spec.name));
  };
  return &a.op() == &b.op() && OperandIds(a) == OperandIds(b) &&
         std::ranges::equal(a.outputs(), b.outputs(), both_or_neither) &&
         std::ranges::all_of(a.op().signature->attributes, same_attribute);
}

// Entries are never invalidated: each is checked against the node as it is now when it is found.
class ExpressionTable {
 public:
  Outcome Merge(Node& node, Rewriter& rw) {
    // An Identity that is left gives an output its name. Runtimes find a quantized group by its own Q and DQ nodes.
    const std::string_view type = node.op().type;
    if (type == "Identity" || type == "QuantizeLinear" || type == "DequantizeLinear") return Outcome::kNoMatch;
    if (!node.Subgraphs().empty() || !IsPure(node)) return Outcome::kNoMatch;
    const size_t hash = HashExpression(node);
    for (Node* place = &node; place; place = place->graph().owner()) {
      const auto found = nodes_.find({hash, &place->graph()});
      if (found == nodes_.end()) continue;
      Node& twin = *found->second;
      if (twin.removed() || &twin.graph() != &place->graph() || !twin.Precedes(*place)) continue;
      if (twin.understood() && SameExpression(node, twin))
        return rw.ReplaceNode(node, twin, SameShape::kByConstruction);
    }
    nodes_[{hash, &node.graph()}] = &node;
    return Outcome::kNoMatch;
  }

 private:
  absl::flat_hash_map<std::pair<size_t, const Graph*>, Node*> nodes_;
};

}  // namespace

int LiftConstants(Model& model) { return LiftConstantsOf(model.graph(), model.graph()); }

int ShareConstants(Model& model) {
  ConstantPool pool;
  int shared = 0;
  for (Value* value : model.graph().initializers()) shared += !value->uses().empty() && pool.Share(*value);
  return shared;
}

std::vector<Rule> SharingRules() {
  const auto share_constants = [pool = std::make_shared<ConstantPool>()](Node& node, Rewriter&) {
    bool shared = false;
    for (Value* input : node.inputs()) shared |= input && pool->Share(*input);
    return shared ? Outcome::kRewritten : Outcome::kNoMatch;
  };
  return {
      {std::string(kEqualConstants), {}, share_constants},
      {"common-subexpression", {}, std::bind_front(&ExpressionTable::Merge, std::make_shared<ExpressionTable>())},
  };
}

}  // namespace ortopt
