// Proves which keys an attention mask shuts out, however the mask is computed.
#pragma once

#include <cstdint>
#include <optional>

#include "passes/fuse/attention.h"
#include "passes/rewriter.h"

namespace ortopt {

// The mask adds 0 to the scores of the keys that a query sees, and shuts all others out.
struct MaskPattern {
  bool causal = false;  // A query sees no key after its own. The last query's own key is the last one.
  int64_t window = 0;   // If not 0, it sees only this many keys, its own included.
  // If not null, a tensor of [batch, keys or more]: no query sees a key for which it holds 0.
  Value* padding = nullptr;
  // If not, the pattern holds only where `padding` has nothing but 0 and 1, and a column for every key.
  bool exact = true;
};

std::optional<MaskPattern> ProveMaskPattern(const Attention& attention, Rewriter& rw);

}  // namespace ortopt
