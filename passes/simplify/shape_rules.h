// The rule families of the simplify pass that rest on symbolic shapes.
#pragma once

#include <vector>

#include "passes/rewriter.h"

namespace ortopt {

// Shape arithmetic becomes constants, and what must stay is computed once.
std::vector<Rule> ShapeArithmeticRules();
// Reshape, Transpose and their relatives merge, and move through other operators until they cancel.
std::vector<Rule> RearrangementRules();
// Expand gives way to the broadcasting of its readers.
std::vector<Rule> BroadcastRules();
// Slice, Split and Concat.
std::vector<Rule> SelectionRules();
// Gather, GatherND and ScatterND.
std::vector<Rule> GatherRules();
// A Gather or a reduction takes in the Reshape after it.
std::vector<Rule> AbsorbedReshapeRules();

// Whether a node computes each element from the same place in its operands, all of which broadcast both ways or are
// scalars.
bool BroadcastsFreely(const Node& node);

// Whether a node stands between DequantizeLinear and QuantizeLinear, where runtimes look for it as it is.
bool IsBetweenQuantizers(const Node& node);

}  // namespace ortopt
