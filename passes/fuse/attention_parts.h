// Builds the operands of a recognised attention block, in the forms that fused operators take.
#pragma once

#include <span>

#include "passes/fuse/attention.h"
#include "passes/fuse/mask_pattern.h"
#include "passes/shape_builder.h"

namespace ortopt {

// What cannot be built is null, and then Finish declines.
class AttentionParts {
 public:
  AttentionParts(const Attention& attention, Rewriter& rw);

  ShapeBuilder& shapes() { return shapes_; }

  // In the block's type, and in the view's own shape.
  Value* Build(const View& view);
  // As [batch, tokens, heads * size].
  Value* BuildMerged(const View& view) { return Build(Merged(view)); }
  static View Merged(const View& view);
  // The new keys or values that `update`, a Concat of the cache, appends.
  static View Added(const Node& update) { return TraceHeads(*update.input(1)); }

  // The whole mask as one additive bias that broadcasts to [batch, heads, queries, keys].
  Value* Bias();
  // `value`, which broadcasts to `from`, as one that broadcasts to `to`, a reshaping of `from`.
  Value* Reframe(Value* value, const Shape& from, const Shape& to);
  // int32 [batch, keys]: 1 where a key is not padding.
  Value* KeyMask(const MaskPattern& pattern);
  // int32 [batch, queries, keys]: 1 where a query sees a key. The mask must have a pattern.
  Value* QueryKeyMask();

  Value* Cast(Value* value, DType dtype);
  // Null if an input is.
  Value* Add(std::string_view op, std::vector<Value*> inputs, Attributes attributes = {});

  // Replaces the block by `output`, which is [batch, queries, heads * size] if `merged`, and otherwise has the elements
  // of [batch, heads, queries, size]. If `updates_cache`, its producer's next two outputs replace the cache.
  Outcome Finish(Value* output, bool merged, bool updates_cache = false);

 private:
  Value* BuildBias();
  Value* BuildQueryKeyMask();
  Value* Apply(const MaskTerm& term, Value* bias);
  Value* WithoutInfinity(Value* bias);

  const Attention& attention_;
  Rewriter& rw_;
  ShapeBuilder shapes_;
  bool complete_ = true;
};

// Whether a fused operator at the block's place could be the one to append to the cache.
bool CanUpdateCache(const Attention& attention);

}  // namespace ortopt
