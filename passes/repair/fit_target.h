// Makes a model load and run on the target, and says why it would not.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "passes/options.h"
#include "passes/pass.h"

namespace ortopt {

struct FitTarget {
  using Options = NoOptions;
  static constexpr std::string_view kName = "fit-target";
  static constexpr std::string_view kSummary =
      "Make the model load and run on the target: lower its IR version and opset, and spell out the operators that the "
      "target lacks or gets wrong.";
  static absl::Status Run(Model& model, const Options& options, PassContext& context);
};

// The parts of that pass's judgement that diagnose.h shares.

// Whether two functions differ only in their overload. ONNX Runtime runs the same body for both.
bool HasAmbiguousOverloads(const Model& model);
// What stops the target from running this node, if anything is proved to.
std::optional<std::string> WhyItWillNotRun(const Node& node, const Target& target);

}  // namespace ortopt
