// Mends operands whose element types break their operator's type constraints.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "passes/options.h"
#include "passes/pass.h"

namespace ortopt {

struct UnifyDtypes {
  struct Options {
    bool narrow = false;
    static void Describe(OptionTable<Options>& table);
  };
  static constexpr std::string_view kName = "unify-dtypes";
  static constexpr std::string_view kSummary =
      "Insert Casts and convert constants where an operator's inputs must have one type and do not.";
  static absl::Status Run(Model& model, const Options& options, PassContext& context);
};

// "'a' is float and 'b' is float16", if the node's inputs break its type constraints.
std::optional<std::string> DescribeTypeMismatch(const Node& node);

// Whether value_info gives a node's output another type than it has, which fails the load.
bool HasWrongValueInfo(const Value& value);

}  // namespace ortopt
