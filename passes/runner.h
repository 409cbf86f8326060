// Runs the steps of a pipeline, and checks the graph after each.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "passes/pipeline.h"

namespace ortopt {

struct PassResult {
  std::string name;
  double seconds = 0;    // Validation included.
  bool changed = false;  // Whether a graph was edited.
  int64_t nodes_before = 0;
  int64_t nodes_after = 0;
  PassReport report;
  double validation_seconds = 0;  // The last pass's include the audit.
};

// Either may be empty. An error from one stops the run, and is returned as it is.
struct RunHooks {
  std::function<absl::Status(const Step& step)> before;
  std::function<absl::Status(const PassResult& result)> after;
};

// `model` must be inferred. If a pass fails or breaks the graph, the error names it, and the model must not be saved.
// Otherwise a model that was edited is audited, and its declared types are brought up to date.
absl::StatusOr<std::vector<PassResult>> RunSteps(Model& model, std::span<const Step> steps, const Target& target,
                                                 const RunHooks& hooks = {});

// In the main graph and its subgraphs.
int64_t CountNodes(const Model& model);

}  // namespace ortopt
