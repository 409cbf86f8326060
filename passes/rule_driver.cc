// Applies rules until none fires.
#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "passes/dead_code.h"
#include "passes/rewriter.h"

namespace ortopt {
namespace {

// Real models settle in about four sweeps. The caps stop rules that undo each other.
constexpr int kMaxSweeps = 32;
constexpr int kMaxRevisits = 32;
constexpr int kMaxRewritesOfOneNode = 1024;  // In one sweep, for rules that edit their root and leave it there.

class Driver {
 public:
  Driver(Model& model, std::span<const Rule> rules, PassContext& context)
      : rules_(rules),
        rewriter_(model, context),
        earlier_declines_(context.report.declined.size()),
        settled_{nullptr, earlier_declines_} {}

  // Sweeps the main graph, and returns whether a rule fired. The nodes after the last rewrite of a sweep have seen the
  // graph as it ends up, so unless that has changed since, the next sweep need not ask them again.
  bool SweepMain(bool has_changed) {
    std::vector<Declined>& declined = rewriter_.report().declined;
    const std::vector<Declined> settled_declines(declined.begin() + settled_.first_decline, declined.end());
    declined.resize(earlier_declines_);  // Only what the last sweep declines stays declined.
    stop_ = has_changed ? nullptr : settled_.first_node;
    const bool changed = Sweep(rewriter_.model().graph());
    if (stop_) declined.insert(declined.end(), settled_declines.begin(), settled_declines.end());
    return changed;
  }

 private:
  bool Sweep(Graph& graph) {
    bool changed = false;
    int revisits = 0;
    int first_new_node = rewriter_.model().num_node_ids();
    const Node* root = nullptr;
    int root_rewrites = 0;
    for (Node* node = graph.sink().next(); !node->is_sink() && node != stop_;) {
      if (node->stale()) stop_ = nullptr;
      if (node->id() < first_new_node) revisits = 0;
      const int next_id = rewriter_.model().num_node_ids();
      bool changed_within = false;
      const bool fired = Visit(*node, changed_within);
      Node* next = node->next();
      if (fired) {
        if (revisits == 0) {
          first_new_node = next_id;
          root_rewrites = std::exchange(root, node) == node ? root_rewrites + 1 : 1;
        }
        if (++revisits <= kMaxRevisits && root_rewrites < kMaxRewritesOfOneNode) {
          next = FirstToRevisit(node->removed() ? *next : *node, next_id);
        }
      }
      if (fired || changed_within) {
        changed = true;
        stop_ = nullptr;
        settled_ = {next, rewriter_.report().declined.size()};
      }
      node = next;
    }
    return changed;
  }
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
  size_t earlier_declines_;
  struct {
    const Node* first_node;
    size_t first_decline;
  } settled_;                   // What came after the last rewrite.
  const Node* stop_ = nullptr;  // Where this sweep may end, as long as it has changed nothing.
  std::deque<std::optional<std::vector<const Rule*>>> rules_by_op_;
};

}  // namespace

absl::Status ApplyRules(Model& model, std::span<const Rule> rules, PassContext& context) {
  PassReport& report = context.report;
  const auto remove_dead_code = [&] {
    const int removed = RemoveDeadCode(model);
    if (removed > 0) report.applied["dead-code"] += removed;
    return removed > 0;
  };
  Driver driver(model, rules, context);
  bool has_pruned = remove_dead_code();
  const int64_t revision = model.revision();
  for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
    const bool changed = driver.SweepMain(has_pruned);
    has_pruned = remove_dead_code();
    if (changed) continue;
    if (sweep == 0 && !has_pruned) model.RestoreRevision(revision);  // Rules may have built nodes in vain.
    return absl::OkStatus();
  }
  report.notes.push_back(absl::StrCat("stopped after ", kMaxSweeps, " sweeps with rules still firing"));
  return absl::OkStatus();
}

}  // namespace ortopt
