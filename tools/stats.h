// What a model holds, counted without reading its weights.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "graph/model.h"
#include "io/io.h"

namespace ortopt {

struct WeightStats {
  int64_t tensors = 0;
  int64_t elements = 0;
  int64_t bytes = 0;
};

struct ModelStats {
  int64_t ir_version = 0;
  std::map<std::string, int64_t> opsets;  // The standard domain is "ai.onnx".
  int64_t nodes = 0;                      // In the main graph, subgraphs and functions.
  std::map<std::string, int64_t> operators;
  std::map<std::string, WeightStats> weights;  // By element type: initializers and tensor attributes.
  std::vector<ModelFile> files;                // Empty for a model in memory.
  std::string oldest_runtime;                  // "1.17"; empty if no release that we know loads it.
  bool needs_onnx_runtime = false;             // It has operators that only ONNX Runtime has.

  int64_t FileBytes() const;
  WeightStats AllWeights() const;
};

// `model` must be inferred. `provider` is as for Target.
ModelStats CollectStats(const Model& model, std::string_view provider = "");
// The same, without what it takes to run the model.
ModelStats CountParts(const Model& model);

struct OperatorChange {
  std::string op;
  int64_t before = 0;
  int64_t after = 0;
};

// Every operator of either model, the largest change first.
std::vector<OperatorChange> CompareOperators(const ModelStats& before, const ModelStats& after);

}  // namespace ortopt
