// Rules, and the driver that applies them until none fires.
//
// A rule looks at one root node, builds its replacement through the Rewriter, and calls Replace. That is a
// transaction: Replace checks what every rule must (the new nodes infer, the target runs them, types and shapes are
// the same, no cycle arises) and declines if one fails, and whatever a rule built and did not use is removed.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "graph/model.h"
#include "passes/pass.h"

namespace ortopt {

enum class Outcome { kNoMatch, kDeclined, kRewritten };

// How the replacement is known to have the original's shape.
enum class SameShape {
  kProved,          // Inference must prove it.
  kByConstruction,  // The rule's algebra does, as for Identity or twin nodes. Inference must only not contradict it.
};

struct Replacement {
  Value* old_value;
  Value* new_value;
};

class Rewriter;

struct Rule {
  std::string name;
  std::vector<std::string_view> roots;  // Operator names. Empty means every node that is understood.
  std::function<Outcome(Node& root, Rewriter& rw)> apply;
};

// Each once, in alphabetical order.
std::vector<std::string> NamesOf(std::span<const Rule> rules);

class Rewriter {
 public:
  Rewriter(Model& model, PassContext& context) : model_(model), context_(context) {}

  Model& model() const { return model_; }
  const Target& target() const { return context_.target; }
  PassReport& report() const { return context_.report; }
  // Whether the model's opset has the operator and the target has its kernel.
  bool CanEmit(std::string_view op, DType dtype) const;

  // Builds and infers a node. An attribute that this opset takes as an input of the same name (axes, pads, min)
  // becomes a constant there. Never fails: a bad node makes Replace decline.
  Node& AddNode(std::string_view op, std::vector<Value*> inputs, Attributes attributes, int num_outputs);
  Value* Add(std::string_view op, std::vector<Value*> inputs, Attributes attributes = {}) {
    return AddNode(op, std::move(inputs), std::move(attributes), 1).output();
  }
  // Another node like `node`, which has no subgraphs, on other inputs.
  Node& AddCopy(const Node& node, std::vector<Value*> inputs);
  // New nodes go before the root, unless this names another place in its graph or an enclosing one.
  void InsertBefore(Node& node) { insertion_point_ = &node; }
  Node& insertion_point() const { return *insertion_point_; }

  // What `build` gave before for this literal `what` and this key, if that is still there to be read. Every layer of a
  // model wants the same tables and masks.
  Value* Once(std::string_view what, const Shape& key, absl::FunctionRef<Value*()> build);

  // Constants live in the main graph, and small equal ones are shared. A null tensor makes Replace decline.
  Value* Constant(const TensorPtr& tensor, std::string_view name = "");
  Value* IntList(const Ints& values);        // int64, of rank 1.
  Value* Scalar(DType dtype, double value);  // Of rank 0.

  // Redirects all uses, and removes the nodes that this leaves dead.
  Outcome Replace(std::span<const Replacement> replacements, SameShape proof = SameShape::kProved);
  Outcome Replace(Value* old_value, Value* new_value, SameShape proof = SameShape::kProved);
  // Replaces each output of `old_node` that has uses by the same output of `new_node`.
  Outcome ReplaceNode(Node& old_node, Node& new_node, SameShape proof = SameShape::kProved);
  // Redirects one use, under the same checks.
  Outcome ReplaceInput(Node& node, int slot, Value* new_value, SameShape proof = SameShape::kProved);
  // For a rule that edits the graph itself, which it must do only once nothing can stop it.
  void RemoveIfDead(Node* node);

  template <typename... Args>
  Outcome Decline(const absl::FormatSpec<Args...>& format, const Args&... args) {
    return DeclineBecause(absl::StrFormat(format, args...));
  }

  // State that rules share for as long as this rewriter lives. It is built from the model on first use.
  template <typename T>
  T& Shared() {
    std::shared_ptr<void>& state = shared_[&typeid(T)];
    if (!state) state = std::make_shared<T>(model_);
    return *static_cast<T*>(state.get());
  }

  // Runs one rule on one root.
  Outcome Apply(const Rule& rule, Node& root) {
    rule_ = &rule;
    root_ = insertion_point_ = &root;
    first_new_value_id_ = model_.num_value_ids();
    const Outcome outcome = rule.apply(root, *this);
    if (outcome == Outcome::kRewritten || !new_nodes_.empty() || !failure_.ok()) FinishRule(outcome);
    return outcome;
  }

 private:
  Outcome DeclineBecause(std::string reason);
  absl::Status CheckNewNodes() const;
  void Adopt(const Value& old_value, Value& new_value);
  void FinishRule(Outcome outcome);

  Model& model_;
  PassContext& context_;
  const Rule* rule_ = nullptr;
  Node* root_ = nullptr;
  Node* insertion_point_ = nullptr;
  int first_new_value_id_ = 0;
  std::vector<Node*> new_nodes_;
  absl::Status failure_;
  absl::flat_hash_map<uint64_t, Value*> small_constants_;  // By fingerprint.
  absl::flat_hash_map<std::pair<std::string_view, Shape>, Value*> built_once_;
  absl::flat_hash_map<const std::type_info*, std::shared_ptr<void>> shared_;
};

// Sweeps the main graph and all subgraphs in order, trying the rules at each node in the order given, until a sweep
// changes nothing. Facts are up to date for the root and all before it. Then removes dead code.
absl::Status ApplyRules(Model& model, std::span<const Rule> rules, PassContext& context);

}  // namespace ortopt
