// Type and symbolic shape inference, and validation on top of it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "graph/model.h"

namespace ortopt {

// Infers everything afresh from the main graph's declared inputs, and learns which dimensions are forced to be equal.
// A contradiction is a defect that the model came with: it is recorded, and inference carries on past it.
// Call this after loading, and after changing an input's declaration.
// Sizes in `non_zero` are taken never to be 0, until the next call.
void InferModel(Model& model, std::span<const Dim> non_zero = {});

// Infers one node from its inputs' facts, with the stale nodes of its subgraphs. Sets or clears its defect, and
// returns it. The readers of outputs whose facts changed become stale.
absl::Status InferNode(Node& node);

// Infers the stale nodes. Fails, naming the node, if one has a defect that the model did not come with.
absl::Status Validate(Model& model);

// Validates as if every node were stale, and checks the IR's own invariants: order, visibility and use lists.
absl::Status Audit(Model& model);

// The defects that remain, in graph order, each naming its node.
std::vector<std::string> ListDefects(const Model& model);

// Replaces value_info with what is proved, and corrects output declarations that contradict it.
void DeclareInferredTypes(Model& model);

}  // namespace ortopt
