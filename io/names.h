// Makes a model expressible in ONNX, where names are identities.
#pragma once

#include "graph/model.h"

namespace ortopt {

// Before this version, every initializer is also an input.
inline constexpr int64_t kFirstIrWithFreeInitializers = 4;

// Whether no graph has been edited since the model was read.
bool IsUnchanged(const Model& model);

// Whether ONNX Runtime refuses another node of this name. It turns Constant nodes into initializers first.
bool NeedsUniqueName(const Node& node);

// Gives every value a name that is unique in the model, and inserts Identity nodes where an output cannot simply take
// its value's place. The main graph's inputs and outputs keep their names. A model that is unchanged since it was read
// keeps all its names, which may repeat in different scopes. Function bodies are left alone.
void NameValues(Model& model);

// Also makes the names of each graph's nodes unique and, if the model has changed, names the nodes that have no name.
void NameValuesAndNodes(Model& model);

}  // namespace ortopt
