// What differs between two models.
#pragma once

#include <string>
#include <vector>

#include "io/io.h"

namespace ortopt {

struct Change {
  std::string section;  // "model", "metadata", "inputs", "outputs", "operators", "weights", "initializers" or "nodes".
  std::string item;
  std::string before;  // Empty if the item is new.
  std::string after;   // Empty if it is gone.
};

struct Diff {
  std::vector<Change> changes;  // By section.
  int64_t unread_tensors = 0;   // Pairs of one name, type and shape whose values were not compared.
};

// Initializers are matched by name, and nodes by the name of their first output. The values of tensors above 1 KiB are
// compared only if `read_weights`. Both models must be inferred.
Diff DiffModels(const LoadedModel& a, const LoadedModel& b, bool read_weights);

std::string FormatDiff(const Diff& diff);

}  // namespace ortopt
