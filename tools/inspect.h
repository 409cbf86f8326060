// What a model is: its interface, contents and architecture. Reads no weights.
#pragma once

#include <string>
#include <vector>

#include "io/io.h"
#include "tools/stats.h"

namespace ortopt {

struct Port {
  std::string name;
  std::string type;  // "float[batch, 8]": as declared for an input, as proved for an output.
  bool has_default = false;
};

// Attention blocks that are alike. A number is 0 where it is not known.
struct AttentionGroup {
  std::string form;  // The fused operator, or "Softmax".
  int64_t heads = 0;
  int64_t head_size = 0;
  int64_t count = 0;
};

// Of the graph with the most nodes: in a merged decoder, that is one branch.
struct Architecture {
  int64_t layers = 0;  // How often the block that covers most weights repeats.
  std::vector<AttentionGroup> attention;
  std::vector<Port> cache;  // The inputs that hold past keys and values.
  int64_t cache_heads = 0;
};

struct Inspection {
  ModelStats stats;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  int64_t functions = 0;
  Architecture architecture;
  std::vector<std::string> defects;
};

// The model must be inferred.
Inspection Inspect(const LoadedModel& loaded);
Architecture FindArchitecture(const Model& model);
std::vector<Port> InputPorts(const Model& model);
std::vector<Port> OutputPorts(const Model& model);

std::string FormatInspection(const Inspection& inspection);

}  // namespace ortopt
