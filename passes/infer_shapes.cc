#include "passes/infer_shapes.h"

#include "graph/infer.h"

namespace ortopt {

absl::Status InferShapes::Run(Model& model, const Options&, PassContext& context) {
  DeclareInferredTypes(model);
  Tally& shapes = context.report.found["shapes"];
  ForEachNode(model.graph(), [&](const Node& node) {
    for (const Value* output : node.outputs()) {
      shapes.total += output != nullptr;
      shapes.done += output && output->shape();
    }
  });
  return absl::OkStatus();
}

}  // namespace ortopt
