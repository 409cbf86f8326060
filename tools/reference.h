// The reference of passes and presets, written from their declarations.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "passes/registry.h"

namespace ortopt {

// For a terminal: one pass with its options; all passes and presets.
std::string FormatPassHelp(const PassInfo& pass);
absl::StatusOr<std::string> FormatPassList(const Registry& registry);

// docs/passes.md
absl::StatusOr<std::string> FormatPassesPage(const Registry& registry);

}  // namespace ortopt
