#include "passes/options.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace ortopt {
namespace {

// Edits, of which swapping two neighbours is one.
size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> before(b.size() + 1), previous(b.size() + 1), row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    before.swap(previous);
    previous.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({previous[j] + 1, row[j - 1] + 1, previous[j - 1] + (a[i - 1] != b[j - 1])});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) row[j] = std::min(row[j], before[j - 2] + 1);
    }
  }
  return row.back();
}

class ValueChecker {
 public:
  explicit ValueChecker(const OptionSpec& spec) : spec_(spec) {}

  absl::Status operator()(bool) const { return absl::OkStatus(); }
  absl::Status operator()(int64_t number) const { return (*this)(static_cast<double>(number)); }
  absl::Status operator()(ByteSize size) const { return (*this)(size.bytes); }
  absl::Status operator()(const SizeOrName& size) const { return std::visit(*this, size); }

  absl::Status operator()(double number) const {
    if (spec_.minimum && number < *spec_.minimum) {
      return absl::InvalidArgumentError(absl::StrFormat("must be at least %.15g, not %.15g", *spec_.minimum, number));
    }
    if (spec_.maximum && number > *spec_.maximum) {
      return absl::InvalidArgumentError(absl::StrFormat("must be at most %.15g, not %.15g", *spec_.maximum, number));
    }
    return absl::OkStatus();
  }

  absl::Status operator()(const std::string& text) const {
    if (spec_.choices.empty() || std::ranges::count(spec_.choices, text) > 0) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("cannot be '", text, "'; ", Suggest(text, spec_.choices)));
  }

  template <typename T>
  absl::Status operator()(const std::vector<T>& list) const {
    for (const T& element : list) ABSL_RETURN_IF_ERROR((*this)(element));
    return absl::OkStatus();
  }

  template <typename T>
  absl::Status operator()(const std::map<std::string, T>& map) const {
    for (const auto& [key, element] : map) ABSL_RETURN_IF_ERROR((*this)(element));
    return absl::OkStatus();
  }

 private:
  const OptionSpec& spec_;
};

}  // namespace

absl::Status CheckOptionValue(const OptionSpec& spec, const OptionValue& value) {
  if (value.index() != spec.default_value.index()) return absl::InvalidArgumentError("has the wrong type");
  return std::visit(ValueChecker(spec), value);
}

std::optional<ByteSize> ParseByteSize(std::string_view text) {
  static constexpr std::pair<std::string_view, double> kUnits[] = {
      {"", 1},      {"B", 1},        {"KB", 1e3},     {"MB", 1e6},     {"GB", 1e9},
      {"TB", 1e12}, {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
  text = absl::StripAsciiWhitespace(text);
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  double number = 0;
  if (!absl::SimpleAtod(text.substr(0, digits), &number)) return std::nullopt;
  for (const auto& [unit, factor] : kUnits) {
    if (absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(text.substr(digits)), unit) && number * factor < 0x1p62) {
      return ByteSize{std::llround(number * factor)};
    }
  }
  return std::nullopt;
}

std::string Suggest(std::string_view word, const std::vector<std::string>& names) {
  constexpr size_t kMaxCompared = 200, kMaxListed = 24;
  const std::string wanted = absl::AsciiStrToLower(word.substr(0, kMaxCompared));
  const std::string* nearest = nullptr;
  size_t least = std::max<size_t>(wanted.size() / 3, 1) + 1;
  for (const std::string& name : names) {
    const std::string candidate = absl::AsciiStrToLower(name.substr(0, kMaxCompared));
    size_t distance = EditDistance(wanted, candidate);
    const bool overlaps = absl::StrContains(candidate, wanted) || absl::StrContains(wanted, candidate);
    if (overlaps && !nearest && std::min(wanted.size(), candidate.size()) >= 4) {
      distance = std::min(distance, least - 1);
    }
    if (distance < least) least = distance, nearest = &name;
  }
  if (nearest) return absl::StrCat("did you mean '", *nearest, "'?");
  if (names.empty()) return "there are none to choose from";
  const auto end = names.begin() + std::min(names.size(), kMaxListed);
  return absl::StrCat("choose from ", absl::StrJoin(names.begin(), end, ", "), end == names.end() ? "" : ", ...");
}

}  // namespace ortopt
