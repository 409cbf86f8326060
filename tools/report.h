// What one run of a pipeline did.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "passes/runner.h"
#include "tools/block.h"
#include "tools/stats.h"
#include "tools/verify/verify.h"

namespace ortopt {

struct Report {
  std::string pipeline;
  std::string target;    // Never "auto".
  std::string provider;  // Empty for both.
  ModelStats before;
  ModelStats after;
  std::vector<PassResult> passes;
  std::vector<std::string> defects;  // Those that the source came with and that no pass mended.
  std::vector<std::string> notes;    // On the pipeline as a whole.
  std::optional<Verification> verification;
  Block block_before;  // Empty unless asked for.
  Block block_after;
  double seconds = 0;
};

// Declines of one rule whose reasons differ only in names and numbers.
struct DeclineGroup {
  std::string pass;
  std::string rule;
  std::string reason;  // That of the first node.
  std::vector<std::string> nodes;
};

// The largest group first. Of a pass that ran more than once, only the last run counts.
std::vector<DeclineGroup> GroupDeclines(const Report& report);

// By pass, what its last run counted: "attention", 12 of 12.
std::map<std::string, std::map<std::string, Tally>> Tallies(const Report& report);

// Sentences on the runtimes that the result needs.
std::vector<std::string> WhereItLoads(const Report& report);

// For a terminal. Only the first notes of each pass are shown, unless `all_notes`.
std::string FormatSummary(const Report& report, bool all_notes = false);
std::string FormatDeclines(const Report& report);
std::string FormatWarnings(const Report& report);

}  // namespace ortopt
