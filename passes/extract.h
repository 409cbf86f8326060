#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "graph/model.h"
#include "passes/options.h"
#include "passes/pass.h"

namespace ortopt {

// Cuts the model down to what computes `outputs` from `inputs`, which name values of the main graph. With no outputs,
// the model's own stay. The model's own inputs stay where they are still needed. The model must be inferred.
absl::Status Extract(Model& model, const std::vector<std::string>& inputs, const std::vector<std::string>& outputs);

struct ExtractOptions {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;

  static void Describe(OptionTable<ExtractOptions>& table) {
    table.Add("inputs", &ExtractOptions::inputs,
              "Values that become inputs. The model's own stay where they are still needed.");
    table.Add("outputs", &ExtractOptions::outputs, "Values that become the outputs. With none, the model's own stay.");
  }
};

struct ExtractPass {
  using Options = ExtractOptions;
  static constexpr std::string_view kName = "extract";
  static constexpr std::string_view kSummary = "Keep only the part of the main graph between the values named.";
  static absl::Status Run(Model& model, const Options& options, PassContext&) {
    return Extract(model, options.inputs, options.outputs);
  }
};

}  // namespace ortopt
