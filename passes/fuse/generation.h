// Rewrites for generating text. They narrow the inputs that a model accepts, so only the user can ask for them.
#pragma once

#include "passes/fuse/attention.h"
#include "passes/registry.h"
#include "passes/rewriter.h"

namespace ortopt {

// To GroupQueryAttention, which can append to a cache in place.
Outcome LowerToGroupQuery(const Attention& attention, Rewriter& rw);
// The same for a node of the standard Attention.
Outcome LowerStandardToGroupQuery(Node& node, Rewriter& rw);

// A cache that is appended to in place is longer than its contents. These make whatever reads its length compute it
// from the attention mask instead.
std::vector<Rule> CacheLengthRules();

struct KeepLastLogits {
  struct Options {
    std::string output = "logits";

    static void Describe(OptionTable<Options>& table) {
      table.Add("output", &Options::output, "The output to shorten, which has the shape [batch, tokens, vocabulary].");
    }
  };
  static constexpr std::string_view kName = "keep-last-logits";
  static constexpr std::string_view kSummary =
      "Compute the logits of the last position only. The output becomes [batch, 1, vocabulary].";
  static absl::Status Run(Model& model, const Options& options, PassContext& context);
};

}  // namespace ortopt
