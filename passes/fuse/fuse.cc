// The fuse pass.
#include <algorithm>
#include <iterator>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "graph/infer.h"
#include "passes/fuse/attention.h"
#include "passes/fuse/generation.h"
#include "passes/fuse/norms.h"
#include "passes/fuse/rules.h"
#include "passes/registry.h"
#include "passes/simplify/sharing.h"

namespace ortopt {
namespace {

std::vector<Rule> Join(std::initializer_list<std::vector<Rule>> families) {
  std::vector<Rule> rules;
  for (const std::vector<Rule>& family : families) std::ranges::copy(family, std::back_inserter(rules));
  return rules;
}

std::vector<Rule> EarlyRules() {
  return Join({ActivationRules(), NormRules(), RotaryRules(), AttentionSpellingRules()});
}

std::vector<Rule> JoiningRules() {
  return Join({BiasActivationRules(), ResidualNormRules(), GroupedProductRules(), ProjectionRules()});
}

std::vector<std::string> RuleNames() { return NamesOf(Join({EarlyRules(), AttentionRules(false), JoiningRules()})); }

// The sizes that would be 0 in an empty batch, for the blocks that sharper shapes might help.
std::vector<Dim> FindUnclearBatches(const Model& model) {
  absl::flat_hash_set<Dim> given;
  for (const Value* input : model.graph().inputs()) {
    for (const Dim size : input->shape().value_or(Shape())) given.insert(size);
  }
  std::vector<Dim> symbols;
  ForEachNode(model.graph(), [&](Node& node) {
    if (!node.Is("Softmax") || !node.input(0)->shape()) return;
    const std::vector<Dim> used = SymbolsOf(ElementCount(*node.input(0)->shape()));
    const bool is_clear = std::ranges::all_of(used, [&](Dim symbol) { return given.contains(symbol); });
    if (is_clear && !absl::IsFailedPrecondition(RecogniseAttention(node).status())) return;
    std::ranges::copy(BatchSizes(node), std::back_inserter(symbols));
  });
  return symbols;
}

void CountAttention(const Model& model, PassReport& report) {
  Tally blocks;
  ForEachNode(model.graph(), [&](Node& node) {
    if (node.known() && node.op().type.ends_with("Attention")) ++blocks.done, ++blocks.total;
    if (!node.Is("Softmax")) return;
    const absl::StatusOr<Attention> attention = RecogniseAttention(node);
    // One that could be better than it is was declined.
    blocks.done += attention.ok() && !attention->repeats_keys && !attention->mask_rows && attention->spare_steps == 0;
    blocks.total += !absl::IsNotFound(attention.status());
  });
  if (blocks.total > 0) report.found["attention"] = blocks;
}

// Any other block reads a shared buffer as if all of it were the past.
void WarnOfCopiedCaches(const Model& model, PassReport& report) {
  int in_place = 0;
  ForEachNode(model.graph(), [&](Node& node) { in_place += node.Is("com.microsoft.GroupQueryAttention"); });
  const auto blocks = report.found.find("attention");
  if (blocks == report.found.end() || in_place == blocks->second.total) return;
  report.notes.push_back(
      absl::StrFormat("%d of %d attention blocks append to their cache in place; do not bind the past and present of "
                      "the others to one buffer",
                      in_place, blocks->second.total));
}

void CountNorms(const Model& model, PassReport& report) {
  int fused = 0;
  ForEachNode(model.graph(), [&](Node& node) { fused += IsNormOperator(node); });
  const int total = fused + static_cast<int>(std::ranges::count(report.declined, "norm", &Declined::rule));
  if (total > 0) report.found["norms"] = {fused, total};
}

absl::Status InferAfresh(Model& model, std::span<const Dim> non_zero) {
  ABSL_RETURN_IF_ERROR(Validate(model));
  InferModel(model, non_zero);
  return absl::OkStatus();
}

// A Reshape reads a size of 0 as "copy this axis", so some exports have clear shapes only for a batch that is not
// empty. Fused attention needs one anyway. No other rule may rely on that, so it is forgotten afterwards.
absl::Status FuseAttention(Model& model, bool for_generation, PassContext& context) {
  const std::vector<Dim> non_zero = FindUnclearBatches(model);
  if (!non_zero.empty()) {
    ABSL_RETURN_IF_ERROR(InferAfresh(model, non_zero));
  }
  ABSL_RETURN_IF_ERROR(ApplyRules(model, AttentionRules(for_generation), context));
  CountAttention(model, context.report);
  if (for_generation) WarnOfCopiedCaches(model, context.report);
  // For generation: the operators that forced the mask's length to be past + new tokens are gone.
  if (!non_zero.empty() || for_generation) {
    ABSL_RETURN_IF_ERROR(InferAfresh(model, {}));
  }
  return for_generation ? ApplyRules(model, CacheLengthRules(), context) : absl::OkStatus();
}

struct Fuse {
  struct Options {
    std::vector<std::string> skip;
    bool generation = false;

    static void Describe(OptionTable<Options>& table) {
      table.Add("skip", &Options::skip, "Rules to leave out.").OneOf(RuleNames());
      table.Add(
          "generation", &Options::generation,
          "Use GroupQueryAttention, which can append to a cache in place. The model then takes no left padding, and "
          "several new tokens after a cache only in a batch of one.");
    }
  };
  static constexpr std::string_view kName = "fuse";
  static constexpr std::string_view kSummary =
      "Recognise attention, rotary embedding, norms and activations, and give each the target's fastest exact form.";

  static absl::Status Run(Model& model, const Options& options, PassContext& given) {
    const Target target = options.generation ? given.target.Raised() : given.target;
    PassContext context{target, given.report};
    const auto is_skipped = [&](std::string_view name) { return std::ranges::count(options.skip, name) > 0; };
    const auto apply = [&](std::vector<Rule> rules) {
      std::erase_if(rules, [&](const Rule& rule) { return is_skipped(rule.name); });
      return ApplyRules(model, rules, context);
    };

    ABSL_RETURN_IF_ERROR(apply(EarlyRules()));
    CountNorms(model, context.report);
    if (!is_skipped("attention")) {
      ABSL_RETURN_IF_ERROR(FuseAttention(model, options.generation, context));
    }
    // Each block has built its own mask and tables, and sharing keeps one of each.
    const bool built_twins = context.report.applied.contains("attention") || context.report.applied.contains("rotary");
    return apply(Join({built_twins ? SharingRules() : std::vector<Rule>(), JoiningRules()}));
  }
};

}  // namespace

void AddFusePasses(Registry& registry) {
  registry.Add<Fuse>();
  registry.Add<KeepLastLogits>();
}

}  // namespace ortopt
