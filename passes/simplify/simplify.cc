// The simplify pass: every rewrite that keeps the result and needs no fused operator.
#include <algorithm>
#include <iterator>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "graph/infer.h"
#include "passes/dead_code.h"
#include "passes/inline.h"
#include "passes/registry.h"
#include "passes/simplify/fold_constants.h"
#include "passes/simplify/rules.h"
#include "passes/simplify/set_inputs.h"
#include "passes/simplify/shape_rules.h"
#include "passes/simplify/sharing.h"

namespace ortopt {
namespace {

constexpr std::string_view kInlineFunctions = "inline-functions";

// At each node the first rule that fires wins. Those that only remove come first, and sharing comes before folding so
// that twins are folded once.
std::vector<Rule> AllRules(FoldLimits limits = {}) {
  std::vector<Rule> rules;
  for (const std::vector<Rule>& family : {
           IdleNodeRules(),        SharingRules(),       FoldConstantRules(limits),
           ShapeArithmeticRules(), SelectionRules(),     GatherRules(),
           AbsorbedReshapeRules(), RearrangementRules(), BroadcastRules(),
           ControlFlowRules(),     SequenceRules(),      ArithmeticRules(),
           FoldAffineRules(),      GemmRules(),          ClampRules(),
           PaddingRules(),         EinsumRules(),        LookupRules(),
           TiedWeightRules(),
       }) {
    std::ranges::copy(family, std::back_inserter(rules));
  }
  return rules;
}

std::vector<std::string> RuleNames() {
  std::vector<Rule> rules = AllRules();
  rules.push_back({.name = std::string(kInlineFunctions)});
  return NamesOf(rules);
}

void Count(PassReport& report, std::string_view step, int count) {
  if (count > 0) report.applied[std::string(step)] += count;
}

bool IsOverridable(const Value& input) { return input.initializer() && !input.constant(); }

void FreezeInitializers(Model& model, PassReport& report) {
  const auto count =
      static_cast<int>(std::ranges::count_if(model.graph().inputs(), [](Value* v) { return IsOverridable(*v); }));
  if (count == 0) return;
  model.graph().EraseInputs(IsOverridable);
  InferModel(model);
  Count(report, "freeze-initializers", count);
}

void AdviseFreezing(const Model& model, PassReport& report) {
  const auto count = std::ranges::count_if(
      model.graph().inputs(), [](const Value* input) { return IsOverridable(*input) && !input->uses().empty(); });
  if (count == 0) return;
  report.notes.push_back(absl::StrFormat(
      "%d %s, which a caller may override, so nothing is folded into %s; if no caller does, "
      "set freeze_initializers on the simplify pass",
      count, count == 1 ? "initializer is also an input" : "initializers are also inputs", count == 1 ? "it" : "them"));
}

void InlineLocalFunctions(Model& model, PassReport& report) {
  const InlinedCalls calls = InlineFunctions(model, [](const Function& function) { return !MayHaveKernel(function); });
  Count(report, kInlineFunctions, calls.count);
  for (const absl::Status& failure : calls.failures) {
    report.declined.push_back({std::string(kInlineFunctions), "a call", std::string(failure.message())});
  }
}

// Rules do not visit graph outputs or unknown operators, so a constant that only those read is shared afterwards.
int ShareUnvisitedConstants(Model& model) {
  const auto is_unvisited = [](const Value* value) {
    return value->constant() &&
           std::ranges::none_of(value->uses(), [](const Use& use) { return use.node->understood(); });
  };
  const int shared = std::ranges::any_of(model.graph().initializers(), is_unvisited) ? ShareConstants(model) : 0;
  if (shared > 0) RemoveDeadCode(model);
  return shared;
}

struct Simplify {
  struct Options {
    std::vector<std::string> skip;
    bool freeze_initializers = false;
    std::optional<ByteSize> max_growth;
    std::optional<ByteSize> max_total_growth;

    static void Describe(OptionTable<Options>& table) {
      table.Add("skip", &Options::skip, "Rules to leave out.").OneOf(RuleNames());
      table.Add("freeze_initializers", &Options::freeze_initializers,
                "Make constants of the initializers that are also inputs. Callers can then no longer override them.");
      table.Add("max_growth", &Options::max_growth,
                "The most that folding one node may add to the model. By default 0.5% of the weights, within 16KiB "
                "and 1MiB.");
      table.Add("max_total_growth", &Options::max_total_growth,
                "The most that all folding together may add. By default 2% of the weights, and at least four times "
                "max_growth.");
    }
  };
  static constexpr std::string_view kName = "simplify";
  static constexpr std::string_view kSummary =
      "Fold constants and shape arithmetic, and remove the nodes and weights that the result does not need.";

  static absl::Status Run(Model& model, const Options& options, PassContext& context) {
    const auto is_skipped = [&](std::string_view name) { return std::ranges::count(options.skip, name) > 0; };
    PassReport& report = context.report;
    if (options.freeze_initializers) FreezeInitializers(model, report);
    if (!is_skipped(kInlineFunctions)) InlineLocalFunctions(model, report);
    Count(report, "lift-constants", LiftConstants(model));

    const auto bytes = [](std::optional<ByteSize> size) { return size ? std::optional(size->bytes) : std::nullopt; };
    std::vector<Rule> rules = AllRules({bytes(options.max_growth), bytes(options.max_total_growth)});
    std::erase_if(rules, [&](const Rule& rule) { return is_skipped(rule.name); });
    ABSL_RETURN_IF_ERROR(ApplyRules(model, rules, context));

    if (!is_skipped(kEqualConstants)) Count(report, kEqualConstants, ShareUnvisitedConstants(model));
    Count(report, "unused-functions", RemoveUnusedFunctions(model));
    Count(report, "unused-opsets", RemoveUnusedOpsets(model));
    AdviseFreezing(model, report);
    return absl::OkStatus();
  }
};

}  // namespace

void AddSimplifyPasses(Registry& registry) {
  registry.Add<Simplify>();
  registry.Add<SetShapes>();
  registry.Add<SetInputs>();
}

}  // namespace ortopt
