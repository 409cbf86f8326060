#include "passes/registry.h"

#include <utility>

#include "passes/extract.h"
#include "passes/infer_shapes.h"

namespace ortopt {

void Registry::Add(PassInfo pass) {
  std::shared_ptr<const PassInfo>& entry = passes_[pass.name];
  entry = std::make_shared<const PassInfo>(std::move(pass));
}

std::shared_ptr<const PassInfo> Registry::Find(std::string_view name) const {
  const auto found = passes_.find(name);
  return found == passes_.end() ? nullptr : found->second;
}

std::vector<std::string> Registry::Names() const {
  std::vector<std::string> names;
  for (const auto& [name, pass] : passes_) names.push_back(name);
  return names;
}

const Registry& BuiltInPasses() {
  static const Registry kRegistry = [] {
    Registry registry;
    registry.Add<ExtractPass>();
    registry.Add<InferShapes>();
    AddRepairPasses(registry);
    AddSimplifyPasses(registry);
    AddFusePasses(registry);
    AddPrecisionPasses(registry);
    AddStoragePasses(registry);
    return registry;
  }();
  return kRegistry;
}

}  // namespace ortopt
