// The passes that a pipeline can name.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "passes/options.h"
#include "passes/pass.h"

namespace ortopt {

struct PassInfo {
  std::string name;
  std::string summary;
  std::vector<OptionSpec> options;
  std::function<absl::Status(Model&, const OptionValues&, PassContext&)> run;
  // Refuses options that do not go together, before any model is read. May be empty.
  std::function<absl::Status(const OptionValues&)> check;
};

// `Pass` is as pass.h describes. Its Options may have an `absl::Status Check() const`.
template <typename Pass>
PassInfo DescribePass() {
  using Options = typename Pass::Options;
  const auto table = std::make_shared<OptionTable<Options>>();
  Options::Describe(*table);
  PassInfo info{std::string(Pass::kName), std::string(Pass::kSummary), table->specs()};
  info.run = [table](Model& model, const OptionValues& values, PassContext& context) {
    return Pass::Run(model, table->Build(values), context);
  };
  if constexpr (requires(Options options) { options.Check(); }) {
    info.check = [table](const OptionValues& values) { return table->Build(values).Check(); };
  }
  return info;
}

// To add a pass of your own, copy BuiltInPasses() and add it to the copy.
class Registry {
 public:
  template <typename Pass>
  void Add() {
    Add(DescribePass<Pass>());
  }
  // Replaces any pass of the same name.
  void Add(PassInfo pass);

  // Null if there is none.
  std::shared_ptr<const PassInfo> Find(std::string_view name) const;
  // In alphabetical order.
  std::vector<std::string> Names() const;

 private:
  std::map<std::string, std::shared_ptr<const PassInfo>, std::less<>> passes_;
};

const Registry& BuiltInPasses();

// Each folder of passes lists its own.
void AddRepairPasses(Registry& registry);
void AddSimplifyPasses(Registry& registry);
void AddFusePasses(Registry& registry);
void AddPrecisionPasses(Registry& registry);
void AddStoragePasses(Registry& registry);

}  // namespace ortopt
