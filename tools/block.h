// The block of nodes that a model repeats, such as a transformer's layer.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/model.h"

namespace ortopt {

struct BlockNode {
  std::string op;
  std::string name;
  std::string type;         // Of its first output.
  std::vector<int> inputs;  // Earlier nodes of the block.
};

struct Block {
  int64_t repeats = 0;           // 0 if nothing repeats; the nodes are then the graph's first.
  std::vector<BlockNode> nodes;  // In order, without Constant nodes; at most 300.
};

// Finds the period in the sequence of nodes that read weights. Those keep their order and shapes through most rewrites,
// so a model gives the same block before and after.
Block FindRepeatedBlock(const Model& model);

// The main graph or a subgraph, whichever has the most nodes of its own.
const Graph& LargestGraph(const Model& model);

}  // namespace ortopt
