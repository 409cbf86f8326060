// Each of this folder's passes is private to its file, and registers itself through one of these.
#pragma once

#include "passes/registry.h"

namespace ortopt {

void AddFp16Pass(Registry& registry);
void AddFp32Pass(Registry& registry);
void AddInt8Pass(Registry& registry);
void AddInt4Pass(Registry& registry);

}  // namespace ortopt
