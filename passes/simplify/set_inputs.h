// Passes that narrow what a model's inputs may be, so that simplify can do more.
#pragma once

#include "passes/options.h"
#include "passes/pass.h"

namespace ortopt {

struct SetShapes {
  struct Options {
    ShapeMap inputs;
    IntMap sizes;
    StringMap rename;

    static void Describe(OptionTable<Options>& table);
    absl::Status Check() const;
  };
  static constexpr std::string_view kName = "set-shapes";
  static constexpr std::string_view kSummary = "Fix, rename or free the dimensions of inputs.";
  static absl::Status Run(Model& model, const Options& options, PassContext& context);
};

struct SetInputs {
  struct Options {
    NumberMap values;

    static void Describe(OptionTable<Options>& table);
  };
  static constexpr std::string_view kName = "set-inputs";
  static constexpr std::string_view kSummary = "Turn inputs into constants.";
  static absl::Status Run(Model& model, const Options& options, PassContext& context);
};

}  // namespace ortopt
