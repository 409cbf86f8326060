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
    if (node.Is("Constant") && node.output() && node.output()->constant()) main.AdoptConstant(node);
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
    value.ReplaceUsesWithEqual(*first);
    return first != &value;
  }

 private:
  // A fingerprint samples a large tensor. This keeps tensors that agree on the sample from taking quadratic time.
  static constexpr size_t kMaxPerFingerprint = 32;

  Value& Intern(Value& value) {
    const Tensor& tensor = *value.constant();
    const auto [entry, is_new] = unread_.try_emplace(absl::HashOf(tensor.dtype(), tensor.dims()), &value);
    if (is_new) return value;
    if (Value* first = std::exchange(entry->second, nullptr); first && !first->removed()) {
      by_fingerprint_[Fingerprint(*first->constant())].push_back(first);
    }
    auto& alike = by_fingerprint_[Fingerprint(tensor)];
    alike.erase(std::remove_if(alike.begin(), alike.end(), std::mem_fn(&Value::removed)), alike.end());
    for (Value* other : alike) {
      if (SameTensor(*other->constant(), tensor)) return *other;
    }
    if (alike.size() < kMaxPerFingerprint) alike.push_back(&value);
    return value;
  }

  std::vector<Value*> first_equal_;  // By value id.
  // A tensor is not read until another has its type and shape, which the key is a hash of.
  absl::flat_hash_map<size_t, Value*> unread_;
  absl::flat_hash_map<uint64_t, absl::InlinedVector<Value*, 1>> by_fingerprint_;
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

// Without omitted ones at the end.
std::span<Value* const> Operands(const Node& node) {
  std::span<Value* const> inputs = node.inputs();
  while (!inputs.empty() && !inputs.back()) inputs = inputs.first(inputs.size() - 1);
  return inputs;
}

bool SameOperands(const Node& a, const Node& b) {
  const std::span<Value* const> x = Operands(a), y = Operands(b);
  const bool commutes = a.op().traits.commutative && x.size() == 2 && y.size() == 2;
  return std::ranges::equal(x, y) || (commutes && x[0] == y[1] && x[1] == y[0]);
}

// An attribute that has its default counts as absent.
size_t HashExpression(const Node& node) {
  size_t attributes = 0;
  for (const Attribute& attribute : node.attributes()) {
    if (SameAttribute(&attribute.value, &node.op().signature->FindAttribute(attribute.name)->default_value)) continue;
    attributes += absl::HashOf(attribute.name, HashAttribute(attribute.value));
  }
  const bool commutes = node.op().traits.commutative && Operands(node).size() == 2;
  size_t operands = 0;
  for (const Value* input : Operands(node)) {
    operands = (commutes ? operands : operands * 31) + absl::HashOf(input);
  }
  for (const Value* output : node.outputs()) attributes = attributes * 3 + (output ? 1 : 2);
  return operands + attributes * 1021 + node.op().id;
}

bool SameExpression(const Node& a, const Node& b) {
  const auto both_or_neither = [](const Value* x, const Value* y) { return !x == !y; };
  const auto same_attribute = [&](const Signature::AttributeSpec& spec) {
    return SameAttribute(a.FindAttribute(spec.name), b.FindAttribute(spec.name));
  };
  return &a.op() == &b.op() && SameOperands(a, b) && std::ranges::equal(a.outputs(), b.outputs(), both_or_neither) &&
         std::ranges::all_of(a.op().signature->attributes, same_attribute);
}

// Whether `twin` computes what `node` does, and is there to be read in its place.
bool IsEarlierTwin(const Node& twin, Node& node) {
  if (&twin.op() != &node.op() || twin.removed() || !twin.understood()) return false;
  const Node* place = node.AncestorIn(twin.graph());
  return place && twin.Precedes(*place) && SameExpression(node, twin);
}

// Twins read the same values, so a node with few readers beside it needs no hashing. It stays among the first readers
// of that operand, since a use list closes its gaps from the end. Entries of the table are never invalidated: each is
// checked against the node as it is now when it is found.
class ExpressionTable {
 public:
  Outcome Merge(Node& node, Rewriter& rw) {
    if (!AllOperandsHaveMoreUsesThan(node, 1)) return Outcome::kNoMatch;
    // An Identity that is left gives an output its name. Runtimes find a quantized group by its own Q and DQ nodes.
    const std::string_view type = node.op().type;
    if (type == "Identity" || type == "QuantizeLinear" || type == "DequantizeLinear") return Outcome::kNoMatch;
    if (!node.Subgraphs().empty() || !IsPure(node)) return Outcome::kNoMatch;
    Node* twin = FindAmongFirstReaders(node);
    if (!twin && AllOperandsHaveMoreUsesThan(node, kFirstReaders)) twin = Intern(node);
    return twin ? rw.ReplaceNode(node, *twin, SameShape::kByConstruction) : Outcome::kNoMatch;
  }

 private:
  static constexpr size_t kFirstReaders = 8;

  static bool AllOperandsHaveMoreUsesThan(const Node& node, size_t count) {
    return std::ranges::all_of(node.inputs(),
                               [&](const Value* input) { return !input || input->uses().size() > count; });
  }

  static Node* FindAmongFirstReaders(Node& node) {
    for (const Value* input : node.inputs()) {
      if (!input) continue;
      for (const Use& use : input->uses().first(std::min(input->uses().size(), kFirstReaders))) {
        if (IsEarlierTwin(*use.node, node)) return use.node;
      }
      if (input->uses().size() <= kFirstReaders) break;  // Those were all.
    }
    return nullptr;
  }

  Node* Intern(Node& node) {
    const size_t hash = HashExpression(node);
    for (const Node* place = &node; place; place = place->graph().owner()) {
      const auto found = nodes_.find({hash, &place->graph()});
      if (found != nodes_.end() && IsEarlierTwin(*found->second, node)) return found->second;
    }
    nodes_[{hash, &node.graph()}] = &node;
    return nullptr;
  }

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
