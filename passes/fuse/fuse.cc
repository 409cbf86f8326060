// The fuse pass.
#include <algorithm>
#include <iterator>

#include "absl/status/status_macros.h"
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

std::vector<Rule> RecognisingRules(bool for_generation) {
  return Join({ActivationRules(), NormRules(), RotaryRules(), AttentionRules(for_generation)});
}

std::vector<Rule> JoiningRules() { return Join({BiasActivationRules(), ResidualNormRules(), ProjectionRules()}); }

std::vector<std::string> RuleNames() {
  std::vector<std::string> names;
  for (const Rule& rule : Join({RecognisingRules(false), JoiningRules()})) {
    if (std::ranges::count(names, rule.name) == 0) names.push_back(rule.name);
  }
  return names;
}

void CountBlocks(Model& model, bool attention_is_skipped, PassReport& report) {
  Tally attention;
  Tally norms;
  ForEachNode(model.graph(), [&](Node& node) {
    if (node.known() && node.op().type.ends_with("Attention")) ++attention.done, ++attention.total;
    if (IsNormOperator(node)) ++norms.done, ++norms.total;
    if (!node.Is("Softmax")) return;
    const absl::Status status = RecogniseAttention(node).status();
    attention.done += status.ok() && !attention_is_skipped;
    attention.total += !absl::IsNotFound(status);
  });
  norms.total += static_cast<int>(std::ranges::count(report.declined, "norm", &Declined::rule));
  if (attention.total > 0) report.found["attention"] = attention;
  if (norms.total > 0) report.found["norms"] = norms;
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

    ABSL_RETURN_IF_ERROR(apply(RecognisingRules(options.generation)));
    if (options.generation) {
      ABSL_RETURN_IF_ERROR(ReadCacheLengthFromMask(model, context));
    }
    // Each block has built its own mask and tables, and sharing keeps one of each.
    const bool built_twins = context.report.applied.contains("attention") || context.report.applied.contains("rotary");
    ABSL_RETURN_IF_ERROR(apply(Join({built_twins ? SharingRules() : std::vector<Rule>(), JoiningRules()})));
    CountBlocks(model, is_skipped("attention"), context.report);
    return absl::OkStatus();
  }
};

}  // namespace

void AddFusePasses(Registry& registry) {
  registry.Add<Fuse>();
  registry.Add<KeepLastLogits>();
}

}  // namespace ortopt
