// What one run of a pipeline did.
#pragma once

#include <string>
#include <vector>

#include "passes/runner.h"
#include "tools/stats.h"

namespace ortopt {

struct Report {
  std::string pipeline;
  std::string target;    // Never "auto".
  std::string provider;  // Empty for both.
  ModelStats before;
  ModelStats after;
  std::vector<PassResult> passes;
  std::vector<std::string> defects;  // Those that the source came with and that no pass mended.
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

// For a terminal.
std::string FormatSummary(const Report& report);
std::string FormatDeclines(const Report& report);
std::string FormatDefects(const Report& report);

}  // namespace ortopt
