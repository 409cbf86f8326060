#pragma once

#include <string_view>

#include "passes/options.h"
#include "passes/pass.h"

namespace ortopt {

// A pipeline that changes the graph does this at its end anyway. The pass is for one that changes nothing else.
struct InferShapes {
  using Options = NoOptions;
  static constexpr std::string_view kName = "infer-shapes";
  static constexpr std::string_view kSummary =
      "Write the inferred type and symbolic shape of every value into the model.";
  static absl::Status Run(Model& model, const Options& options, PassContext& context);
};

}  // namespace ortopt
