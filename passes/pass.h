// What a pass is given and what it reports.
//
// A pass is a struct with:
//   Options    a struct whose Describe(OptionTable<Options>&) declares each option once;
//   kName      verb first, as in pipeline files;
//   kSummary   one sentence;
//   static absl::Status Run(Model&, const Options&, PassContext&).
// Its only other mention is one line in registry.cc. The model is inferred before it runs, and validated after.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "passes/target.h"

namespace ortopt {

// A rewrite that nearly matched.
struct Declined {
  std::string rule;
  std::string node;
  std::string reason;
};

// "attention 12/12"
struct Tally {
  int done = 0;
  int total = 0;
};

struct PassReport {
  std::map<std::string, Tally> found;  // How many blocks of each kind were recognised, of those that the model has.
  std::map<std::string, int> applied;  // How often each rule fired.
  std::vector<Declined> declined;      // For --explain.
  std::vector<std::string> notes;      // Always shown: repairs, advice.
};

struct PassContext {
  const Target& target;
  PassReport& report;
  bool runs_again = false;  // Whether a later step of the pipeline is the same pass.
};

}  // namespace ortopt
