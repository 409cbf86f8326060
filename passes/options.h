// A pass declares each option once, in its Options::Describe. Pipeline parsing, `ortopt passes`, the JSON Schema and
// docs/passes.md all derive from that. The member gives the option's type and default:
//
//   table.Add("bits", &Options::bits, "Bits for each weight.").AtLeast(2).AtMost(8);
//   table.Add("skip", &Options::skip, "Rules to leave out.").OneOf(RuleNames());
//   table.AddEnum("mode", &Options::mode, {{"fast", Mode::kFast}, {"exact", Mode::kExact}}, "How to round.");
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"

namespace ortopt {

// Written as a number of bytes, or with a unit: "2GB", "512MiB".
struct ByteSize {
  int64_t bytes = 0;
};

using SizeOrName = std::variant<int64_t, std::string>;
using ShapeMap = std::map<std::string, std::vector<SizeOrName>>;  // {"input_ids": ["batch", 128]}
using IntMap = std::map<std::string, int64_t>;                    // {"batch": 1}
using NumberMap = std::map<std::string, double>;                  // {"use_cache": true, "scale": 0.5}; true is 1.
using StringMap = std::map<std::string, std::string>;             // {"old": "new"}

// The types that an option can have. A member may also be a std::optional of one, and then has no default.
using OptionValue = std::variant<bool, int64_t, double, std::string, ByteSize, std::vector<std::string>,
                                 std::vector<int64_t>, ShapeMap, IntMap, NumberMap, StringMap>;

// The options that a pipeline gives a pass, by name.
using OptionValues = std::map<std::string, OptionValue, std::less<>>;

struct OptionSpec {
  // Inclusive limits for a number, a byte size, or each number of a list or map.
  OptionSpec& AtLeast(double limit) { return minimum = limit, *this; }
  OptionSpec& AtMost(double limit) { return maximum = limit, *this; }
  // The values allowed for a string, or for each string of a list.
  OptionSpec& OneOf(std::vector<std::string> names) { return choices = std::move(names), *this; }
  OptionSpec& Required() { return required = true, has_default = false, *this; }

  std::string name;
  std::string help;
  OptionValue default_value;  // Gives the type, even if there is no default.
  bool has_default = true;
  bool required = false;
  std::optional<double> minimum;
  std::optional<double> maximum;
  std::vector<std::string> choices;
};

// Whether `value` has the option's type and is within its limits and choices; if not, why.
absl::Status CheckOptionValue(const OptionSpec& spec, const OptionValue& value);

// Nothing if the text is no size. KB, MB and GB are powers of 1000; KiB, MiB and GiB are powers of 1024.
std::optional<ByteSize> ParseByteSize(std::string_view text);

// "did you mean 'x'?" if one of `names` is close to `word`; otherwise a list of them.
std::string Suggest(std::string_view word, const std::vector<std::string>& names);

template <typename Options>
class OptionTable {
 public:
  template <typename T>
  OptionSpec& Add(std::string name, T Options::* member, std::string help) {
    setters_.push_back([member](Options& options, const OptionValue& value) { options.*member = std::get<T>(value); });
    return Declare(std::move(name), std::move(help), OptionValue(std::in_place_type<T>, defaults_.*member), true);
  }

  template <typename T>
  OptionSpec& Add(std::string name, std::optional<T> Options::* member, std::string help) {
    setters_.push_back([member](Options& options, const OptionValue& value) { options.*member = std::get<T>(value); });
    return Declare(std::move(name), std::move(help), OptionValue(std::in_place_type<T>), false);
  }

  // The member is an enum, or a std::optional of one. If its default has no name, the option has no default.
  template <typename T>
  OptionSpec& AddEnum(std::string name, T Options::* member,
                      std::vector<std::pair<std::string, std::type_identity_t<T>>> names, std::string help) {
    OptionSpec& spec = Declare(std::move(name), std::move(help), std::string(), false);
    for (const auto& [choice, value] : names) {
      spec.choices.push_back(choice);
      if (value == defaults_.*member) spec.default_value = choice, spec.has_default = true;
    }
    setters_.push_back([member, names](Options& options, const OptionValue& given) {
      for (const auto& [choice, value] : names) {
        if (choice == std::get<std::string>(given)) options.*member = value;
      }
    });
    return spec;
  }

  const std::vector<OptionSpec>& specs() const { return specs_; }

  // The values must have passed CheckOptionValue.
  Options Build(const OptionValues& values) const {
    Options options = defaults_;
    for (size_t i = 0; i < specs_.size(); ++i) {
      if (const auto given = values.find(specs_[i].name); given != values.end()) setters_[i](options, given->second);
    }
    return options;
  }

 private:
  OptionSpec& Declare(std::string name, std::string help, OptionValue default_value, bool has_default) {
    specs_.push_back({std::move(name), std::move(help), std::move(default_value), has_default});
    return specs_.back();
  }

  Options defaults_;
  std::vector<OptionSpec> specs_;
  std::vector<std::function<void(Options&, const OptionValue&)>> setters_;
};

struct NoOptions {
  static void Describe(OptionTable<NoOptions>&) {}
};

}  // namespace ortopt
