#include "passes/json_source.h"

#include <algorithm>
#include <limits>
#include <sstream>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace ortopt {
namespace {

constexpr size_t kMaxDepth = 64;

// The parser's wording, or plainer words for the commonest slips.
std::string ExplainSyntaxError(std::string_view what) {
  if (absl::StrContains(what, "ill-formed UTF-8")) return "this line is not UTF-8; save the file as UTF-8";
  if (absl::StrContains(what, "after backslash") || absl::StrContains(what, "'\\u' must be followed")) {
    return "a backslash starts an escape in JSON; write paths with /";
  }
  if (absl::StrContains(what, "unexpected ']'; expected '['") ||
      absl::StrContains(what, "unexpected '}'; expected string literal")) {
    return "JSON allows no comma before a closing bracket; remove it";
  }
  if (absl::StrContains(what, "empty input")) return "the file is empty";
  const size_t dash = what.find(" - ");
  return absl::StrCat("not valid JSON: ", what.substr(dash == what.npos ? what.find("] ") + 2 : dash + 3, 200));
}

class TreeBuilder : public nlohmann::json::json_sax_t {
 public:
  explicit TreeBuilder(std::string_view text) : text_(text), stream_(std::string(text)) {}

  absl::StatusOr<JsonValue> Parse(std::string_view origin) {
    if (nlohmann::json::sax_parse(stream_, this, nlohmann::json::input_format_t::json, /*strict=*/true,
                                  /*ignore_comments=*/true)) {
      return std::move(root_);
    }
    return absl::InvalidArgumentError(absl::StrCat(origin, ":", Line(), ": ", error_));
  }

  bool null() override { return Add({}); }
  bool boolean(bool value) override { return Add({value}); }
  bool number_integer(number_integer_t value) override { return Add({int64_t{value}}); }
  bool number_unsigned(number_unsigned_t value) override {
    return std::in_range<int64_t>(value) ? Add({static_cast<int64_t>(value)}) : Add({static_cast<double>(value)});
  }
  bool number_float(number_float_t value, const string_t&) override { return Add({value}); }
  bool string(string_t& value) override { return Add({std::move(value)}); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return Open({JsonValue::Object{}}); }
  bool start_array(size_t) override { return Open({JsonValue::Array{}}); }
  bool end_object() override { return open_.pop_back(), true; }
  bool end_array() override { return open_.pop_back(), true; }

  bool key(string_t& name) override {
    const auto [entry, is_new] = open_.back().key_lines.emplace(name, Line());
    if (!is_new) return Fail(absl::StrCat("'", name, "' is already given on line ", entry->second, "; keep one"));
    key_ = std::move(name);
    return true;
  }

  bool parse_error(size_t, const std::string&, const nlohmann::json::exception& error) override {
    return Fail(ExplainSyntaxError(error.what()));
  }

 private:
  struct OpenValue {
    JsonValue* value;
    absl::flat_hash_map<std::string, int> key_lines;
  };

  // Of the token just read. The last character read is left out, since a number ends only with the one after it.
  int Line() {
    const auto read = static_cast<size_t>(stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in));
    for (; counted_ + 1 < read; ++counted_) line_ += text_[counted_] == '\n';
    return line_;
  }

  JsonValue& Place(JsonValue value) {
    value.line = Line();
    value.key = std::exchange(key_, {});
    return open_.empty() ? root_ = std::move(value) : open_.back().value->children.emplace_back(std::move(value));
  }
  bool Add(JsonValue value) { return Place(std::move(value)), true; }
  bool Open(JsonValue value) {
    if (open_.size() == kMaxDepth) return Fail(absl::StrCat("values are nested more than ", kMaxDepth, " deep"));
    open_.push_back({&Place(std::move(value))});
    return true;
  }
  bool Fail(std::string error) { return error_ = std::move(error), false; }

  std::string_view text_;
  std::istringstream stream_;
  size_t counted_ = 0;
  int line_ = 1;
  JsonValue root_;
  std::vector<OpenValue> open_;
  std::string key_;
  std::string error_;
};

}  // namespace

const JsonValue* JsonValue::Find(std::string_view member) const {
  const auto found = std::ranges::find(children, member, &JsonValue::key);
  return found == children.end() ? nullptr : &*found;
}

std::string JsonValue::Describe() const {
  if (const bool* flag = As<bool>()) return *flag ? "true" : "false";
  if (const int64_t* number = As<int64_t>()) return absl::StrCat("the number ", *number);
  if (const double* number = As<double>()) return absl::StrCat("the number ", *number);
  if (const std::string* text = As<std::string>()) return absl::StrCat("the string \"", text->substr(0, 80), "\"");
  return As<Array>() ? "a list" : As<Object>() ? "an object" : "null";
}

absl::StatusOr<JsonValue> ParseJson(std::string_view text, std::string_view origin) {
  // The parser would take a zero byte for the end of the text.
  if (absl::StrContains(text, '\0')) {
    return absl::InvalidArgumentError(
        absl::StrCat(origin, ":1: this is UTF-16 or binary data, not UTF-8 text; save the file as UTF-8"));
  }
  return TreeBuilder(text).Parse(origin);
}

}  // namespace ortopt
