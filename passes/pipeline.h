// Pipelines: the passes to run and their options, from a JSON file, a built-in preset or code.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "passes/registry.h"

namespace ortopt {

// The newest "version" of the file format; a file without that key is version 1. A release that renames or removes a
// key, pass or option raises this and translates the older versions in ParsePipeline.
inline constexpr int kPipelineVersion = 1;

struct Step {
  std::shared_ptr<const PassInfo> pass;
  OptionValues options;
};

struct Pipeline {
  std::string name;  // The preset or file, for messages.
  std::string description;
  std::filesystem::path input;  // Empty if not given, as are the next three.
  std::filesystem::path output;
  std::string target;
  std::string provider;
  std::vector<Step> steps;
  // From another tool's flags or file: what to tell the user of the translation, and sizes that they gave for the
  // model, which only get a note if the graph disagrees.
  std::vector<std::string> notes;
  int64_t stated_heads = 0;
  int64_t stated_hidden_size = 0;
};

// Checks the name and the options.
absl::StatusOr<Step> MakeStep(std::string_view pass, OptionValues options = {},
                              const Registry& registry = BuiltInPasses());

// Errors begin "origin:line: ". Paths stay as they are written.
absl::StatusOr<Pipeline> ParsePipeline(std::string_view json, std::string_view origin,
                                       const Registry& registry = BuiltInPasses());

// Names with commas between them, or the JSON for one step or a list of steps.
absl::StatusOr<std::vector<Step>> ParseSteps(std::string_view text, std::string_view origin,
                                             const Registry& registry = BuiltInPasses());

// A preset, without its input and output, or else a file, whose paths are taken relative to its folder.
absl::StatusOr<Pipeline> LoadPipeline(std::string_view name_or_file, const Registry& registry = BuiltInPasses(),
                                      decltype(&ParsePipeline) parse_file = ParsePipeline);

// The files of configs/, which are built in.
std::vector<std::string> PresetNames();

// What a value of the option must be, in words: "a list of strings".
std::string_view DescribeType(const OptionSpec& spec);

}  // namespace ortopt
