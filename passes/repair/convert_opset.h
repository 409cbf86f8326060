// Moves a model to another version of the standard operators.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "passes/options.h"
#include "passes/pass.h"

namespace ortopt {

struct ConvertOpset {
  static constexpr int64_t kOldest = 11;

  struct Options {
    std::optional<int64_t> opset;
    static void Describe(OptionTable<Options>& table);
  };
  static constexpr std::string_view kName = "convert-opset";
  static constexpr std::string_view kSummary =
      "Move to another opset: spell out the operators that it lacks, and refuse what it cannot express.";
  static absl::Status Run(Model& model, const Options& options, PassContext& context);
};

}  // namespace ortopt
