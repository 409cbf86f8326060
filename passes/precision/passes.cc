#include "passes/precision/passes.h"

namespace ortopt {

void AddPrecisionPasses(Registry& registry) {
  AddFp16Pass(registry);
  AddFp32Pass(registry);
  AddInt8Pass(registry);
  AddInt4Pass(registry);
}

}  // namespace ortopt
