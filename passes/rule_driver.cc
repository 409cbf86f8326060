// Applies rules until none fires.
#include <algorithm>
#include <deque>
#include <optional>

#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "passes/dead_code.h"
#include "passes/rewriter.h"

namespace ortopt {
namespace {

// Real models settle in about four sweeps. The caps stop rules that undo each other.
constexpr int kMaxSweeps = 32;
constexpr int kMaxRevisits = 32;

class Driver {
 public:
  Driver(Model& model, std::span<const Rule> rules, PassContext& context) : rules_(rules), rewriter_(model, context) {}

  // Returns whether a rule fired.
  bool Sweep(Graph& graph) {
    bool changed = false;
    int revisits = 0;
    int first_new_node = rewriter_.model().num_node_ids();
    for (Node* node = graph.sink().next(); !node->is_sink();) {
      if (node->id() < first_new_node) revisits = 0;
      const int next_id = rewriter_.model().num_node_ids();
      const bool fired = Visit(*node, changed);
      Node* next = node->next();
      if (fired) {
        changed = true;
        if (revisits == 0) first_new_node = next_id;
        if (++revisits <= kMaxRevisits) next = FirstToRevisit(node->removed() ? *next : *node, next_id);
      }
      node = next;
    }
    return changed;
  }

 private:
  // What a rule has just built lies before its root, and may match at once.
  static Node* FirstToRevisit(Node& resume, int first_new_id) {
    Node* first = &resume;
    while (first->previous() && first->previous()->id() >= first_new_id) first = first->previous();
    return first;
  }

  bool Visit(Node& node, bool& changed) {
    if (node.stale()) InferNode(node).IgnoreError();  // Validation reports a defect after the pass.
    if (!node.understood()) return false;
    if (node.IsUsed()) {
      for (const Rule* rule : RulesFor(node.op())) {
        if (rewriter_.Apply(*rule, node) == Outcome::kRewritten) return true;
      }
    }
    for (Graph* subgraph : node.Subgraphs()) changed |= Sweep(*subgraph);
    if (node.stale()) InferNode(node).IgnoreError();
    return false;
  }

  const std::vector<const Rule*>& RulesFor(const Op& op) {
    if (op.id >= std::ssize(rules_by_op_)) rules_by_op_.resize(op.id + 1);
    std::optional<std::vector<const Rule*>>& found = rules_by_op_[op.id];
    if (found) return *found;
    found.emplace();
    for (const Rule& rule : rules_) {
      if (rule.roots.empty() || std::ranges::count(rule.roots, op.name) > 0) found->push_back(&rule);
    }
    return *found;
  }

  std::span<const Rule> rules_;
  Rewriter rewriter_;
  std::deque<std::optional<std::vector<const Rule*>>> rules_by_op_;
};

}  // namespace

absl::Status ApplyRules(Model& model, std::span<const Rule> rules, PassContext& context) {
  PassReport& report = context.report;
  const auto remove_dead_code = [&] {
    if (const int removed = RemoveDeadCode(model)) report.applied["dead-code"] += removed;
  };
  Driver driver(model, rules, context);
  const size_t earlier_declines = report.declined.size();
  remove_dead_code();
  for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
    report.declined.resize(earlier_declines);  // Only what the last sweep declines stays declined.
    const bool changed = driver.Sweep(model.graph());
    remove_dead_code();
    if (!changed) return absl::OkStatus();
  }
  report.notes.push_back(absl::StrCat("stopped after ", kMaxSweeps, " sweeps with rules still firing"));
  return absl::OkStatus();
}

}  // namespace ortopt
