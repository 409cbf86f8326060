// Lowers a model's IR version, by checking for and stripping what the older version lacks.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "passes/options.h"
#include "passes/pass.h"

namespace ortopt {

struct DowngradeIr {
  struct Options {
    std::optional<int64_t> ir_version;
    static void Describe(OptionTable<Options>& table);
  };
  static constexpr std::string_view kName = "downgrade-ir";
  static constexpr std::string_view kSummary =
      "Lower the IR version: strip what the older version lacks, and refuse what it cannot express.";
  static absl::Status Run(Model& model, const Options& options, PassContext& context);
};

// The first IR version with this element type, or 3.
int64_t FirstIrVersionWith(DType dtype);

// What the IR version cannot express: "output 'y' is int4, which needs IR version 10".
std::vector<std::string> FindInexpressible(const Model& model, int64_t ir_version);

// Inlines all local functions, or says why it cannot.
absl::Status InlineAllFunctions(Model& model, PassReport& report);

}  // namespace ortopt
