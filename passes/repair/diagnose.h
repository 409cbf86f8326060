// Every reason why a model will not load or run on a target, at once.
#pragma once

#include <string>
#include <vector>

#include "passes/target.h"

namespace ortopt {

struct LoadProblem {
  std::string place;  // "the model", or a node with the nodes that enclose it.
  std::string message;
  std::string fix;  // What to do.
};

// `model` is inferred, and is not changed. Defects are among the problems. For `auto`, the target is the newest
// release.
std::vector<LoadProblem> WhyItWillNotLoad(const Model& model, const Target& target);

}  // namespace ortopt
