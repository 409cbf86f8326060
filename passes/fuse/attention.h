// Attention, described by what it computes and not by how it was spelled:
//
//   scores = scale * query . key, capped if asked, then changed by each mask term in turn
//   output = softmax(scores) . value
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/layout.h"

namespace ortopt {

// A score this low is taken to shut its key out: the least extreme constant that exporters mask with.
inline constexpr double kMaskedScore = -1e4;

struct MaskTerm {
  enum class Kind {
    kAdd,        // scores + number * operand
    kKeepWhere,  // operand ? scores : number
    kFillWhere,  // operand ? number : scores
  };
  Kind kind;
  Value* operand;
  double number;
  Shape frame;  // The scores' shape at this point, which the operand broadcasts to.
};

// Keys and values that are past ones followed by new ones.
struct Cache {
  Node* keys;  // Each is a Concat of two tensors of [batch, heads, tokens, size].
  Node* values;
};

struct Attention {
  Node* softmax = nullptr;
  Node* product = nullptr;  // The MatMul that gives the output.
  Shape output_shape;       // That of the product's output.
  DType dtype = DType::kUnknown;

  // Each is [batch, its heads, tokens, size]. A key head serves heads() / key_heads() query heads in a row.
  View query;
  View key;
  View value;
  // All three as [batch, tokens, 3 * heads * size], if they are cut from one tensor.
  std::optional<View> packed;
  std::optional<Cache> cache;
  // Set if the mask might have many rows for one query, which must then be repeated: the number of rows.
  std::optional<Dim> mask_rows;

  double scale = 1;
  double softcap = 0;  // If not 0, scores become softcap * tanh(scores).
  std::vector<MaskTerm> mask;
  bool avoids_nan = false;  // A query that sees no key gives a finite result, even where the mask is -inf.

  bool repeats_keys = false;    // Several query heads share a key head, each as a product of its own.
  bool rows_are_heads = false;  // Or they already share one product, as its rows.
  int spare_steps = 0;          // Passes over the data that one scale and one additive mask would make needless.

  Dim batch() const { return query.layout.size(0); }
  int64_t heads() const { return query.layout.size(1).offset(); }
  int64_t key_heads() const { return key.layout.size(1).offset(); }
  Dim queries() const { return query.layout.size(2); }
  Dim keys() const { return key.layout.size(2); }
  int64_t head_size() const { return query.layout.size(3).offset(); }
  int64_t value_size() const { return value.layout.size(3).offset(); }
  Shape scores_shape() const { return {batch(), heads(), queries(), keys()}; }
  // Equal for blocks that mask their scores alike.
  Shape MaskKey() const;
};

// The error is kNotFound if the Softmax is not between two products at all, and otherwise says what is in the way.
absl::StatusOr<Attention> RecogniseAttention(Node& softmax);

// The sizes that count the sequences and the new tokens of a block, whether or not it is recognised.
std::vector<Dim> BatchSizes(const Node& softmax);

struct ArrangedOutput {
  Value* value;
  Layout layout;
};
// The last of the values that only rearrange the block's output, given where [batch, heads, queries, size] lies.
std::optional<ArrangedOutput> FollowOutput(const Attention& attention, const Layout& heads);

// A tensor of [batch, heads, tokens, size] as a view of what it was rearranged from.
View TraceHeads(Value& heads);
// Drops the repeats from the heads of such views, if they repeat alike, and returns whether they do.
bool ShareKeyHeads(View& key, View& value);

}  // namespace ortopt
