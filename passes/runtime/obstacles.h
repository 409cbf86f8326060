// Why a release of the runtime cannot run a node, or runs it wrongly.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/model.h"
#include "passes/runtime/releases.h"

namespace ortopt {

// Older CUDA kernels of MultiHeadAttention refuse `unidirectional`.
inline constexpr int kFirstUnidirectionalOnCuda = 20;

struct Runtimes {
  Releases releases;
  bool cpu = true;
  bool cuda = true;
};

struct Obstacle {
  enum class Kind {
    kUnknownOperator,  // The model does not load, on any provider.
    kNoKernel,         // The model does not load.
    kFails,            // Running it gives an error.
    kWrong,            // Running it gives another answer.
    kUnproved,         // It may meet one of those. That stops us from emitting a node, but not from keeping one.
  };
  Kind kind;
  Releases releases;
  std::string reason;  // Names neither the node nor the releases.

  // "ONNX Runtime 1.16 has no ..."
  std::string ToString() const { return releases.ToString() + " " + reason; }
};

// The obstacles for one inferred node, worst first. An operator that we do not know has none.
std::vector<Obstacle> FindObstacles(const Node& node, const Runtimes& runtimes);
// The first of them, if it is proved.
std::optional<Obstacle> WorstObstacle(const Node& node, const Runtimes& runtimes);

}  // namespace ortopt
