#include "passes/pipeline.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "passes/json_source.h"

namespace ortopt {
namespace {

constexpr int64_t kMaxFileBytes = 4 << 20;

constexpr std::pair<std::string_view, std::string_view> kPresets[] = {
#include "presets.inc"
};

// Each Read fills `out` and returns null, or returns the value that has the wrong type.
const JsonValue* Read(const JsonValue& json, bool& out) {
  return json.As<bool>() ? (out = *json.As<bool>(), nullptr) : &json;
}

const JsonValue* Read(const JsonValue& json, std::string& out) {
  return json.As<std::string>() ? (out = *json.As<std::string>(), nullptr) : &json;
}

const JsonValue* Read(const JsonValue& json, int64_t& out) {
  if (const int64_t* number = json.As<int64_t>()) return out = *number, nullptr;
  const double* number = json.As<double>();  // 2e9 is a whole number too.
  if (!number || *number != std::floor(*number) || std::abs(*number) >= 0x1p63) return &json;
  return out = static_cast<int64_t>(*number), nullptr;
}

const JsonValue* Read(const JsonValue& json, double& out) {
  if (const int64_t* number = json.As<int64_t>()) return out = static_cast<double>(*number), nullptr;
  return json.As<double>() ? (out = *json.As<double>(), nullptr) : &json;
}

const JsonValue* Read(const JsonValue& json, ByteSize& out) {
  if (!json.As<std::string>()) return Read(json, out.bytes) || out.bytes < 0 ? &json : nullptr;
  const std::optional<ByteSize> size = ParseByteSize(*json.As<std::string>());
  return size ? (out = *size, nullptr) : &json;
}

const JsonValue* Read(const JsonValue& json, SizeOrName& out) {
  return json.As<std::string>() ? Read(json, out.emplace<std::string>()) : Read(json, out.emplace<int64_t>());
}

template <typename T>
const JsonValue* Read(const JsonValue& json, std::vector<T>& out) {
  if (!json.As<JsonValue::Array>()) return &json;
  out.clear();
  for (const JsonValue& element : json.children) {
    if (const JsonValue* wrong = Read(element, out.emplace_back())) return wrong;
  }
  return nullptr;
}

template <typename T>
const JsonValue* Read(const JsonValue& json, std::map<std::string, T>& out) {
  if (!json.As<JsonValue::Object>()) return &json;
  out.clear();
  for (const JsonValue& member : json.children) {
    if constexpr (std::is_same_v<T, double>) {
      if (const bool* flag = member.As<bool>()) {
        out[member.key] = *flag;
        continue;
      }
    }
    if (const JsonValue* wrong = Read(member, out[member.key])) return wrong;
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<const PassInfo>> FindPass(std::string_view name, const Registry& registry) {
  if (auto pass = registry.Find(name)) return pass;
  return absl::InvalidArgumentError(absl::StrCat("unknown pass '", name, "'; ", Suggest(name, registry.Names())));
}

absl::StatusOr<const OptionSpec*> FindOption(const PassInfo& pass, std::string_view name) {
  std::vector<std::string> names;
  for (const OptionSpec& spec : pass.options) {
    if (spec.name == name) return &spec;
    names.push_back(spec.name);
  }
  return absl::InvalidArgumentError(absl::StrCat("pass '", pass.name, "' has no option '", name, "'; ",
                                                 names.empty() ? "it takes none" : Suggest(name, names)));
}

absl::Status CheckOption(const PassInfo& pass, const OptionSpec& spec, const OptionValue& value) {
  const absl::Status status = CheckOptionValue(spec, value);
  if (status.ok()) return status;
  return absl::InvalidArgumentError(absl::StrCat("'", spec.name, "' of pass '", pass.name, "' ", status.message()));
}

absl::Status CheckTogether(const Step& step) {
  const PassInfo& pass = *step.pass;
  for (const OptionSpec& spec : pass.options) {
    if (spec.required && !step.options.contains(spec.name)) {
      return absl::InvalidArgumentError(
          absl::StrCat("pass '", pass.name, "' needs the option '", spec.name, "', which is ", DescribeType(spec)));
    }
  }
  const absl::Status status = pass.check ? pass.check(step.options) : absl::OkStatus();
  return status.ok() ? status : absl::InvalidArgumentError(absl::StrCat("pass '", pass.name, "': ", status.message()));
}

class Reader {
 public:
  Reader(std::string_view origin, const Registry& registry) : origin_(origin), registry_(registry) {}

  absl::StatusOr<Pipeline> ReadPipeline(const JsonValue& json) const {
    if (!json.As<JsonValue::Object>()) return WrongType(json, "a pipeline", R"(an object such as {"passes": [...]})");
    if (const JsonValue* version = json.Find("version")) {
      ABSL_RETURN_IF_ERROR(CheckVersion(*version));
    }
    Pipeline pipeline{.name = std::string(origin_)};
    std::string input, output, schema;
    const std::map<std::string, std::string*> texts = {
        {"$schema", &schema}, {"description", &pipeline.description}, {"input", &input},
        {"output", &output},  {"provider", &pipeline.provider},       {"target", &pipeline.target}};
    for (const JsonValue& member : json.children) {
      if (member.key == "passes") {
        ABSL_ASSIGN_OR_RETURN(pipeline.steps, ReadSteps(member));
      } else if (const auto text = texts.find(member.key); text != texts.end()) {
        if (Read(member, *text->second)) return WrongType(member, absl::StrCat("'", member.key, "'"), "a string");
      } else if (member.key != "version") {
        std::vector<std::string> keys = {"passes", "version"};
        for (const auto& [key, unused] : texts) keys.push_back(key);
        return Error(member, absl::StrCat("unknown key '", member.key, "'; ", Suggest(member.key, keys)));
      }
    }
    if (const JsonValue* target = json.Find("target")) {
      ABSL_RETURN_IF_ERROR(At(*target, Target::CheckNames(pipeline.target, "")));
    }
    if (const JsonValue* provider = json.Find("provider")) {
      ABSL_RETURN_IF_ERROR(At(*provider, Target::CheckNames("auto", pipeline.provider)));
    }
    if (!json.Find("passes")) return Error(json, "the key 'passes' is missing; `ortopt passes` lists the passes");
    pipeline.input = input;
    pipeline.output = output;
    return pipeline;
  }

  absl::StatusOr<std::vector<Step>> ReadSteps(const JsonValue& json) const {
    if (!json.As<JsonValue::Array>()) return WrongType(json, "'passes'", "a list");
    std::vector<Step> steps;
    for (const JsonValue& element : json.children) {
      ABSL_ASSIGN_OR_RETURN(steps.emplace_back(), ReadStep(element));
    }
    return steps;
  }

  absl::StatusOr<Step> ReadStep(const JsonValue& json) const {
    const JsonValue* name = json.As<JsonValue::Object>() ? json.Find("pass") : &json;
    if (!name) return Error(json, R"(this step lacks the key 'pass', as in {"pass": "fuse"})");
    if (!name->As<std::string>()) return WrongType(*name, "a step", R"(a name, or an object such as {"pass": "fuse"})");
    const auto pass = FindPass(*name->As<std::string>(), registry_);
    ABSL_RETURN_IF_ERROR(At(*name, pass.status()));
    Step step{*pass};
    for (const JsonValue& member : json.children) {
      if (&member != name) {
        ABSL_RETURN_IF_ERROR(ReadOption(member, step));
      }
    }
    ABSL_RETURN_IF_ERROR(At(json, CheckTogether(step)));
    return step;
  }

 private:
  absl::Status ReadOption(const JsonValue& json, Step& step) const {
    const auto spec = FindOption(*step.pass, json.key);
    ABSL_RETURN_IF_ERROR(At(json, spec.status()));
    OptionValue& value = step.options[json.key] = (*spec)->default_value;
    if (const JsonValue* wrong = std::visit([&](auto& typed) { return Read(json, typed); }, value)) {
      return Error(*wrong,
                   absl::StrCat("'", json.key, "' of pass '", step.pass->name, "' must be ", DescribeType(**spec),
                                wrong == &json ? ", not " : ", but holds ", wrong->Describe()));
    }
    return At(json, CheckOption(*step.pass, **spec, value));
  }

  absl::Status CheckVersion(const JsonValue& json) const {
    int64_t version = 0;
    if (Read(json, version) || version < 1) return WrongType(json, "'version'", "a whole number from 1");
    if (version <= kPipelineVersion) return absl::OkStatus();
    return Error(json, absl::StrCat("this pipeline has version ", version, ", and this ortopt reads up to version ",
                                    kPipelineVersion, "; install a newer ortopt"));
  }

  absl::Status Error(const JsonValue& place, std::string_view message) const {
    return absl::InvalidArgumentError(absl::StrCat(origin_, ":", place.line, ": ", message));
  }
  absl::Status At(const JsonValue& place, const absl::Status& status) const {
    return status.ok() ? status : Error(place, status.message());
  }
  absl::Status WrongType(const JsonValue& json, std::string_view what, std::string_view expected) const {
    return Error(json, absl::StrCat(what, " must be ", expected, ", not ", json.Describe()));
  }

  std::string_view origin_;
  const Registry& registry_;
};

absl::StatusOr<std::string> ReadPipelineFile(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file && errno == ENOENT) {
    return absl::NotFoundError(absl::StrCat("'", path.string(), "' is neither a pipeline file nor a preset; ",
                                            Suggest(path.stem().string(), PresetNames())));
  }
  std::string text;
  char chunk[1 << 14];
  while (file && std::ssize(text) <= kMaxFileBytes) text.append(chunk, file.read(chunk, sizeof chunk).gcount());
  if (std::ssize(text) > kMaxFileBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), ": a pipeline file has at most ", kMaxFileBytes >> 20, " MiB; is this a model?"));
  }
  if (file.eof()) return text;
  return absl::InvalidArgumentError(absl::StrCat(path.string(), ": cannot read the pipeline: ", std::strerror(errno)));
}

}  // namespace

absl::StatusOr<Step> MakeStep(std::string_view pass, OptionValues options, const Registry& registry) {
  Step step{.options = std::move(options)};
  ABSL_ASSIGN_OR_RETURN(step.pass, FindPass(pass, registry));
  for (const auto& [name, value] : step.options) {
    ABSL_ASSIGN_OR_RETURN(const OptionSpec* spec, FindOption(*step.pass, name));
    ABSL_RETURN_IF_ERROR(CheckOption(*step.pass, *spec, value));
  }
  ABSL_RETURN_IF_ERROR(CheckTogether(step));
  return step;
}

absl::StatusOr<Pipeline> ParsePipeline(std::string_view json, std::string_view origin, const Registry& registry) {
  ABSL_ASSIGN_OR_RETURN(const JsonValue root, ParseJson(json, origin));
  return Reader(origin, registry).ReadPipeline(root);
}

absl::StatusOr<std::vector<Step>> ParseSteps(std::string_view text, std::string_view origin, const Registry& registry) {
  std::vector<Step> steps;
  if (text.find_first_of("[{\"") == std::string_view::npos) {
    for (const std::string_view name : absl::StrSplit(text, ',')) {
      ABSL_ASSIGN_OR_RETURN(steps.emplace_back(), MakeStep(absl::StripAsciiWhitespace(name), {}, registry));
    }
    return steps;
  }
  ABSL_ASSIGN_OR_RETURN(const JsonValue root, ParseJson(text, origin));
  const Reader reader(origin, registry);
  if (root.As<JsonValue::Array>()) return reader.ReadSteps(root);
  ABSL_ASSIGN_OR_RETURN(steps.emplace_back(), reader.ReadStep(root));
  return steps;
}

absl::StatusOr<Pipeline> LoadPipeline(std::string_view name_or_file, const Registry& registry,
                                      decltype(&ParsePipeline) parse_file) {
  for (const auto& [name, json] : kPresets) {
    if (name != name_or_file) continue;
    ABSL_ASSIGN_OR_RETURN(Pipeline preset, ParsePipeline(json, name, registry));
    preset.input.clear();
    preset.output.clear();
    return preset;
  }
  const std::filesystem::path path(name_or_file);
  ABSL_ASSIGN_OR_RETURN(const std::string json, ReadPipelineFile(path));
  ABSL_ASSIGN_OR_RETURN(Pipeline pipeline, parse_file(json, name_or_file, registry));
  for (std::filesystem::path* file : {&pipeline.input, &pipeline.output}) {
    if (!file->empty()) *file = path.parent_path() / *file;
  }
  return pipeline;
}

std::vector<std::string> PresetNames() {
  std::vector<std::string> names;
  for (const auto& [name, json] : kPresets) names.emplace_back(name);
  return names;
}

std::string_view DescribeType(const OptionSpec& spec) {
  static constexpr std::string_view kTypes[] = {"true or false",
                                                "a whole number",
                                                "a number",
                                                "a string",
                                                "a size such as 1024 or \"2GB\"",
                                                "a list of strings",
                                                "a list of whole numbers",
                                                "an object of lists of sizes or names",
                                                "an object of whole numbers",
                                                "an object of numbers or booleans",
                                                "an object of strings"};
  static_assert(std::size(kTypes) == std::variant_size_v<OptionValue>);
  return kTypes[spec.default_value.index()];
}

}  // namespace ortopt
