// Copies subgraphs and function bodies to where they are called.
#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "graph/model.h"

namespace ortopt {

// Copies the nodes of `source`, which may belong to another model, to just before `before`, with `inputs` in place of
// its inputs. Captured values stay as they are, and initializers go to the main graph. Returns the values for the
// outputs. The copies are stale.
std::vector<Value*> CopyNodes(const Graph& source, std::span<Value* const> inputs, Node& before);

// Replaces `call` by a copy of the body of `function`, which may belong to another model, and imports the domains that
// the body needs. Calls within the body stay calls, and the copies are stale. Changes nothing if it fails, as it does
// where the function's opsets define an operator differently from the model's.
absl::Status InlineCall(Node& call, const Function& function);

// Whether a runtime may have a kernel of the function's name, which it then runs in place of the body.
bool MayHaveKernel(const Function& function);

struct InlinedCalls {
  int count = 0;
  // For each wanted call that stays, why: it is recursive, expands too far, or needs other opsets.
  std::vector<absl::Status> failures;
};

// Inlines the calls of the wanted local functions, and the calls that this exposes. Then drops the functions that
// nothing calls, and infers the model again.
InlinedCalls InlineFunctions(Model& model, absl::FunctionRef<bool(const Function&)> wanted);

// Each returns how many it removed. The standard domain stays imported.
int RemoveUnusedFunctions(Model& model);
int RemoveUnusedOpsets(Model& model);

}  // namespace ortopt
