// Work on what is looked up in a constant table, done once on the table itself.
#include <algorithm>
#include <string>
#include <type_traits>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "graph/evaluate.h"
#include "passes/emit.h"
#include "passes/match.h"
#include "passes/simplify/rules.h"

namespace ortopt {
namespace {

constexpr std::string_view kLabelEncoder = "ai.onnx.ml.LabelEncoder";

// Whether the node is a Gather or Slice that leaves the last axis as it is.
bool SelectsRows(const Node& node) {
  if (!node.Is("Gather") && !node.Is("Slice")) return false;
  const int rank = node.input(0)->rank().value_or(0);
  const std::optional<Ints> axes = node.Is("Gather") ? Ints{node.GetInt("axis").value_or(0)} : node.GetInts("axes");
  if (axes) return std::ranges::none_of(*axes, [&](int64_t axis) { return NormalizeAxis(axis, rank) == rank - 1; });
  const Value* starts = node.FindInput("starts");
  return !node.Has("axes") && starts && starts->rank() == 1 && ProvedLessOrEqual(starts->shape()->front(), rank - 1);
}

// table[rows] . weight = (table . weight)[rows], where the model does not grow.
Outcome MultiplyTable(Node& product, Rewriter& rw) {
  const Value* weight = product.input(1);
  const Node* lookup = SoleReader(product.input(0)) ? product.input(0)->producer() : nullptr;
  if (!lookup || !weight->constant() || weight->rank() != 2 || !SelectsRows(*lookup)) return Outcome::kNoMatch;
  const Value* table = lookup->input(0);
  if (!table->constant() || table->rank() < 2 || table->constant()->num_elements() == 0) return Outcome::kNoMatch;

  const auto freed = [](const Value* value) { return value->has_one_use() ? value->constant()->num_elements() : 0; };
  const int64_t rows = table->constant()->num_elements() / table->constant()->dims().back();
  if (weight->constant()->dims()[1] > (freed(table) + freed(weight)) / rows) {
    return rw.Decline("the product of all of '%s' would take more room", table->name);
  }
  const auto whole = Evaluate(product, {{table->constant(), weight->constant()}});
  if (!whole) return rw.Decline("the product of all of '%s' would take too long to compute", table->name);
  Node& copy = rw.AddCopy(*lookup, InputsWith(*lookup, 0, rw.Constant(whole->front(), table->name)));
  return rw.Replace(product.output(), copy.output(), SameShape::kByConstruction);
}

// How a LabelEncoder's attributes name an element type.
template <typename T>
constexpr std::string_view kLabelType = std::is_same_v<T, int64_t> ? "int64"
                                        : std::is_same_v<T, float> ? "float"
                                                                   : "string";

template <typename T>
const std::vector<T>* Labels(const Node& encoder, std::string_view side) {
  return encoder.Get<std::vector<T>>(absl::StrCat(side, "_", kLabelType<T>, "s"));
}

template <typename T>
const T* DefaultLabel(const Node& encoder) {
  return encoder.FindAttribute("default_tensor") ? nullptr : encoder.Get<T>(absl::StrCat("default_", kLabelType<T>));
}

// The values and the default of `first`, passed through `second`. Empty unless both list labels of these types.
template <typename Middle, typename Last>
Attributes EncodeLabels(const Node& first, const Node& second) {
  const auto* given = Labels<Middle>(first, "values");
  const auto* keys = Labels<Middle>(second, "keys");
  const auto* values = Labels<Last>(second, "values");
  const auto* first_default = DefaultLabel<Middle>(first);
  const auto* second_default = DefaultLabel<Last>(second);
  if (!given || !keys || !values || !first_default || !second_default || keys->size() != values->size()) return {};
  absl::flat_hash_map<Middle, Last> table;
  for (size_t i = 0; i < keys->size(); ++i) {
    if (!table.emplace((*keys)[i], (*values)[i]).second) return {};  // Runtimes differ on which of two equal keys wins.
  }
  const auto encode = [&](const Middle& key) { return table.contains(key) ? table.at(key) : *second_default; };
  std::vector<Last> encoded(given->size());
  std::ranges::transform(*given, encoded.begin(), encode);
  return {{absl::StrCat("values_", kLabelType<Last>, "s"), std::move(encoded)},
          {absl::StrCat("default_", kLabelType<Last>), encode(*first_default)}};
}

// Not through floats, since versions differ on whether NaN is a key.
Outcome MergeEncoders(Node& second, Rewriter& rw) {
  const Node* first = SolelyProducedBy(second.input(0), kLabelEncoder);
  if (!first || first->FindAttribute("keys_tensor")) return Outcome::kNoMatch;
  for (const auto encode :
       {EncodeLabels<int64_t, int64_t>, EncodeLabels<int64_t, float>, EncodeLabels<int64_t, std::string>,
        EncodeLabels<std::string, int64_t>, EncodeLabels<std::string, float>, EncodeLabels<std::string, std::string>}) {
    Attributes attributes = encode(*first, second);
    if (attributes.empty()) continue;
    std::ranges::copy_if(first->attributes(), std::back_inserter(attributes),
                         [](const Attribute& attribute) { return attribute.name.starts_with("keys_"); });
    Value* merged = rw.Add(kLabelEncoder, {first->input(0)}, std::move(attributes));
    return rw.Replace(second.output(), merged, SameShape::kByConstruction);
  }
  return Outcome::kNoMatch;
}

}  // namespace

std::vector<Rule> LookupRules() {
  return {{"table-product", {"MatMul"}, MultiplyTable}, {"encoder-chain", {kLabelEncoder}, MergeEncoders}};
}

}  // namespace ortopt
