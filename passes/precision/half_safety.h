// Decides which nodes can compute in float16, by following what is known about each float value through the graph.
// No data is run, so an activation that is simply large is not seen.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "graph/model.h"

namespace ortopt {

// Stands for the lowest float in an attention mask. Two of these and a score still add up to a finite float16.
inline constexpr float kHalfMaskLimit = 30000;

struct HalfVerdict {
  bool use_half = false;
  std::string objection;          // Why not, unless there is just nothing to gain.
  const Value* misfit = nullptr;  // The constant that float16 cannot hold, if that is why.
  std::optional<int> mask_slot;   // An input to limit to kHalfMaskLimit first.
};

class HalfSafety {
 public:
  explicit HalfSafety(const Model& model);

  // Call for every node, in order, after those of its subgraphs and before changing its inputs.
  HalfVerdict Judge(const Node& node);
  // Whether a value that Judge has reached may be stored as float16.
  bool Fits(const Value& value);

 private:
  struct Estimate {
    enum Kind {
      kFixed,  // Made of small constants and bools. It stays in float until it meets something else.
      kWide,   // Needs float's range or digits: a sum, a square, a position.
      kData,   // An activation, or a weight.
    };
    Kind kind = kData;
    double size = 1;  // Its magnitude, if activations are about 1.
    bool too_large = false;
    bool from_caller = false;  // A graph input, at most rearranged.
  };

  Estimate EstimateOf(const Value& value);
  std::optional<int> FindMask(const Node& node);
  Estimate Propagate(const Node& node, std::optional<int> mask_slot);
  bool IsTooSmall(const Node& node, int slot);

  absl::flat_hash_map<const Value*, Estimate> estimates_;
  absl::flat_hash_set<const Value*> scores_;  // Values that reach a Softmax through sums and selections.
  absl::flat_hash_set<const Value*> angles_;  // Values that reach a function that magnifies their error.
};

}  // namespace ortopt
