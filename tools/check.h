// Whether a model will load, without running it or reading its weights.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace ortopt {

struct Problem {
  std::string place;  // "the file", "the model", or a node with the nodes that enclose it.
  std::string message;
  std::string advice;   // May be empty.
  std::string command;  // One that was tried, and mends it; empty if there is none.
};

struct CheckResult {
  std::string model;
  std::string target;             // What it was judged by; empty if the graph could not be read.
  std::vector<Problem> problems;  // None if the model loads.
  std::string refusal;            // Why the repair passes refuse the model, if they do.
};

// A file that cannot be read as a model is a problem, not an error.
absl::StatusOr<CheckResult> CheckModel(const std::filesystem::path& path, std::string_view target = "auto",
                                       std::string_view provider = "");

std::string FormatCheck(const CheckResult& result);

}  // namespace ortopt
