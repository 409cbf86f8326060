#include "graph/contrib_signatures.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace ortopt {
namespace {

using Arity = Signature::Parameter::Arity;
using Pair = std::pair<std::string_view, std::string_view>;

// Each field but the name is a list of words.
struct Row {
  std::string_view name;
  std::string_view inputs;  // "bias:T?". The marks: ? optional, * variadic, + variadic of mixed types.
  std::string_view outputs;
  std::string_view types;       // "T=float,float16"
  std::string_view attributes;  // "axis=i:-1", "alpha=f:1.0", "mode=s:constant", "scale", or "num_heads!" if required.
};

constexpr Row kRows[] = {
// NOLINT(modernize-avoid-c-arrays): the included file decides the size.
#include "graph/contrib_signatures.inc"
};

auto Words(std::string_view text) { return absl::StrSplit(text, ' ', absl::SkipEmpty()); }

Signature::TypeVariable ParseTypeVariable(std::string_view name, std::string_view types) {
  Signature::TypeVariable variable{.name = std::string(name)};
  for (const std::string_view type : absl::StrSplit(types, ',')) {
    if (const std::optional<DType> dtype = DTypeNamed(type)) variable.dtypes.Insert(*dtype);
    variable.allows_containers |= type == "container";
  }
  return variable;
}

std::vector<Signature::Parameter> ParseParameters(std::string_view text,
                                                  std::vector<Signature::TypeVariable>& variables) {
  std::vector<Signature::Parameter> parameters;
  for (const std::string_view word : Words(text)) {
    auto [name, type] = Pair(absl::StrSplit(word, ':'));
    Arity arity = Arity::kSingle;
    if (absl::ConsumeSuffix(&type, "?")) arity = Arity::kOptional;
    if (absl::ConsumeSuffix(&type, "*")) arity = Arity::kVariadic;
    if (absl::ConsumeSuffix(&type, "+")) arity = Arity::kVariadicOfMixedTypes;
    const auto index = std::ranges::find(variables, type, &Signature::TypeVariable::name) - variables.begin();
    if (index == std::ssize(variables)) variables.push_back(ParseTypeVariable(type, type));
    parameters.push_back({std::string(name), static_cast<int>(index), arity});
  }
  return parameters;
}

AttributeValue ParseDefault(std::string_view text) {
  if (absl::ConsumePrefix(&text, "s:")) return std::string(text);
  if (int64_t number = 0; absl::ConsumePrefix(&text, "i:") && absl::SimpleAtoi(text, &number)) return number;
  if (float number = 0; absl::ConsumePrefix(&text, "f:") && absl::SimpleAtof(text, &number)) return number;
  return {};
}

}  // namespace

std::optional<Signature> ParseContribSignature(std::string_view name) {
  const Row* row = std::ranges::find(kRows, name, &Row::name);
  if (row == std::end(kRows)) return std::nullopt;
  Signature signature{.is_contrib = true};
  for (const std::string_view word : Words(row->types)) {
    const auto [variable, types] = Pair(absl::StrSplit(word, '='));
    signature.type_variables.push_back(ParseTypeVariable(variable, types));
  }
  signature.inputs = ParseParameters(row->inputs, signature.type_variables);
  signature.outputs = ParseParameters(row->outputs, signature.type_variables);
  for (const std::string_view word : Words(row->attributes)) {
    auto [attribute, value] = Pair(absl::StrSplit(word, '='));
    const bool required = absl::ConsumeSuffix(&attribute, "!");
    const AttributeValue default_value = ParseDefault(value);
    signature.attributes.push_back({std::string(attribute), required, default_value, default_value.index()});
  }
  return signature;
}

}  // namespace ortopt
