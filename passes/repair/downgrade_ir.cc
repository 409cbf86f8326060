#include "passes/repair/downgrade_ir.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/opaque.h"
#include "passes/dead_code.h"
#include "passes/inline.h"

namespace ortopt {
namespace {

constexpr int64_t kOldestIrVersion = 7;
constexpr int64_t kNewestKnownIrVersion = 14;
constexpr size_t kMaxListed = 5;

// The IR versions that brought each thing.
constexpr int64_t kFunctions = 8;
constexpr int64_t kOptionalAndSparseTypes = 8;
constexpr int64_t kFunctionDefaults = 9;
constexpr int64_t kOverloads = 10;
constexpr int64_t kInnerMetadata = 10;
constexpr int64_t kFunctionValueInfo = 10;
constexpr int64_t kDeviceConfigurations = 11;

struct Need {
  int64_t ir_version = 0;
  std::string_view type;

  void Add(int64_t version, std::string_view name) {
    if (version > ir_version) *this = {version, name};
  }
  void Add(DType dtype) { Add(FirstIrVersionWith(dtype), dtype > DType::kInt2 ? "of a newer type" : Name(dtype)); }
  void Add(const TypeParts& parts) {
    for (const DType dtype : parts.dtypes) Add(dtype);
    if (parts.has_optional) Add(kOptionalAndSparseTypes, "optional");
    if (parts.has_sparse_tensor) Add(kOptionalAndSparseTypes, "a sparse tensor");
  }
  void Add(DType dtype, const std::string& container) {
    Add(dtype);
    if (!container.empty()) Add(PartsOfType(container));
  }
};

Need NeedOf(const Declaration& declared) {
  Need need;
  need.Add(declared.dtype, declared.container);
  return need;
}

Need NeedOf(const Value& value) {
  Need need = value.is_input() && value.declared ? NeedOf(*value.declared) : Need();
  need.Add(value.dtype(), value.facts().container);
  if (value.initializer()) need.Add(value.initializer()->dtype());
  if (value.sparse_initializer) need.Add(value.sparse_initializer->values->dtype());
  return need;
}

Need NeedOf(const Attribute& attribute) {
  Need need;
  if (const auto* tensor = std::get_if<TensorPtr>(&attribute.value)) need.Add((*tensor)->dtype());
  if (const auto* tensors = std::get_if<std::vector<TensorPtr>>(&attribute.value)) {
    for (const TensorPtr& tensor : *tensors) need.Add(tensor->dtype());
  }
  if (const auto* opaque = std::get_if<std::shared_ptr<const OpaqueAttribute>>(&attribute.value)) {
    need.Add(PartsOfAttribute(**opaque));
  }
  return need;
}

// A function body is not inferred, so there only the attributes show the types that a node makes.
Need NeedOf(const Node& node) {
  Need need;
  const auto add = [&](const Need& part) { need.Add(part.ir_version, part.type); };
  for (const Attribute& attribute : node.attributes()) add(NeedOf(attribute));
  for (const Value* output : node.outputs()) add(output ? NeedOf(*output) : Need());
  const auto* to = node.op().name == "Cast" ? node.Get<int64_t>("to") : nullptr;
  if (to) need.Add(static_cast<DType>(*to));
  return need;
}

void ForEachGraphAnywhere(const Model& model, absl::FunctionRef<void(Graph&)> visit) {
  ForEachGraph(model.graph(), visit);
  for (const Function& function : model.functions) ForEachGraph(*function.body, visit);
}

bool CanKeep(const Function& function, int64_t ir_version) {
  const bool has_defaults = std::ranges::any_of(function.attributes, [](const Attribute& attribute) {
    return !std::holds_alternative<std::monostate>(attribute.value);
  });
  return ir_version >= kFunctions && (!has_defaults || ir_version >= kFunctionDefaults) &&
         (function.overload.empty() || ir_version >= kOverloads);
}

class Stripper {
 public:
  Stripper(int64_t ir_version, PassReport& report) : ir_version_(ir_version), report_(report) {}

  void Strip(AnnotationsPtr& annotations, bool keep_metadata = false) {
    if (!annotations) return;
    const bool metadata = !keep_metadata && ir_version_ < kInnerMetadata && !annotations->metadata.empty();
    const bool devices = ir_version_ < kDeviceConfigurations && !annotations->device_configurations.empty();
    if (!metadata && !devices) return;
    Annotations stripped = *annotations;
    if (metadata) report_.applied["strip-metadata"] += static_cast<int>(std::exchange(stripped.metadata, {}).size());
    if (devices) {
      report_.applied["strip-devices"] += static_cast<int>(std::exchange(stripped.device_configurations, {}).size());
    }
    annotations = std::make_shared<const Annotations>(std::move(stripped));
  }

  void Strip(Graph& graph, bool in_function) {
    Strip(graph.annotations);
    for (OutputPort& port : graph.output_ports) Strip(port.declared.annotations);
    for (Value* value : graph.inputs()) Strip(*value, in_function);
    for (Value* value : graph.initializers()) Strip(*value, in_function);
    for (Node& node : graph.nodes()) {
      Strip(node.annotations);
      for (Value* value : node.outputs()) {
        if (value) Strip(*value, in_function);
      }
      for (Graph* subgraph : node.Subgraphs()) Strip(*subgraph, false);
    }
    if (!in_function || ir_version_ >= kFunctionValueInfo) return;
    for (OutputPort& port : graph.output_ports) port.declared = {};
  }

 private:
  void Strip(Value& value, bool in_function) {
    Strip(value.initializer_annotations);
    if (!value.declared) return;
    if ((in_function && ir_version_ < kFunctionValueInfo) || NeedOf(*value.declared).ir_version > ir_version_) {
      value.declared = nullptr;  // It is only a hint.
    } else if (value.declared->annotations) {
      Declaration declared = *value.declared;
      Strip(declared.annotations);
      value.declared = std::make_shared<const Declaration>(std::move(declared));
    }
  }

  int64_t ir_version_;
  PassReport& report_;
};

absl::Status Refusal(int64_t from, int64_t to, std::vector<std::string> reasons) {
  if (const size_t count = reasons.size(); count > kMaxListed) {
    reasons.resize(kMaxListed);
    reasons.push_back(absl::StrCat("and ", count - kMaxListed, " more"));
  }
  return absl::FailedPreconditionError(absl::StrCat("cannot go from IR version ", from, " to ", to, ": ",
                                                    absl::StrJoin(reasons, "; "), ". Choose a newer target"));
}

}  // namespace

int64_t FirstIrVersionWith(DType dtype) {
  // Types were added in the order of their codes.
  constexpr auto kLastTypes = std::to_array<std::pair<DType, int64_t>>({{DType::kComplex128, 3},
                                                                        {DType::kBfloat16, 4},
                                                                        {DType::kFloat8E5M2Fnuz, 9},
                                                                        {DType::kInt4, 10},
                                                                        {DType::kFloat4E2M1, 11},
                                                                        {DType::kFloat8E8M0, 12},
                                                                        {DType::kInt2, 13}});
  for (const auto& [last, ir_version] : kLastTypes) {
    if (dtype <= last) return ir_version;
  }
  return kNewestKnownIrVersion;
}

std::vector<std::string> FindInexpressible(const Model& model, int64_t ir_version) {
  if (model.ir_version > kNewestKnownIrVersion) {
    return {absl::StrCat("what came after IR version ", kNewestKnownIrVersion, " is not known")};
  }
  std::vector<std::string> found;
  const auto check = [&](const Need& need, std::string_view kind, std::string_view name) {
    if (need.ir_version <= ir_version) return;
    found.push_back(absl::StrCat(kind, " '", name, "' is ", need.type, ", which needs IR version ", need.ir_version));
  };
  ForEachGraphAnywhere(model, [&](const Graph& graph) {
    for (const OutputPort& port : graph.output_ports) check(NeedOf(port.declared), "output", port.name);
    for (const Value* value : graph.inputs()) check(NeedOf(*value), "input", value->name);
    for (const Value* value : graph.initializers()) check(NeedOf(*value), "initializer", value->name);
    for (const Node& node : graph.nodes()) {
      if (const Need need = NeedOf(node); need.ir_version > ir_version) {
        found.push_back(absl::StrCat("a value of ", node.Describe(), " is ", need.type, ", which needs IR version ",
                                     need.ir_version));
      }
    }
  });
  for (const Function& function : model.functions) {
    for (const Attribute& attribute : function.attributes) check(NeedOf(attribute), "attribute", attribute.name);
  }
  return found;
}

absl::Status InlineAllFunctions(Model& model, PassReport& report) {
  const InlinedCalls inlined = InlineFunctions(model, [](const Function&) { return true; });
  if (inlined.count > 0) report.applied["inline-function"] += inlined.count;
  return inlined.failures.empty() ? absl::OkStatus() : inlined.failures.front();
}

void DowngradeIr::Options::Describe(OptionTable<Options>& table) {
  table.Add("ir_version", &Options::ir_version, "The highest IR version to allow. By default, the target's.")
      .AtLeast(kOldestIrVersion);
}

absl::Status DowngradeIr::Run(Model& model, const Options& options, PassContext& context) {
  const int64_t ir_version = options.ir_version.value_or(context.target.max_ir_version());
  if (model.ir_version <= ir_version) return absl::OkStatus();

  if (!std::ranges::all_of(model.functions, [&](const Function& f) { return CanKeep(f, ir_version); })) {
    ABSL_RETURN_IF_ERROR(InlineAllFunctions(model, context.report));
  }
  if (!FindInexpressible(model, ir_version).empty()) {
    RemoveDeadCode(model);  // Even an unused tensor of a newer type fails the load.
    RemoveUnusedFunctions(model);
    std::vector<std::string> reasons = FindInexpressible(model, ir_version);
    if (!reasons.empty()) return Refusal(model.ir_version, ir_version, std::move(reasons));
  }

  Stripper stripper(ir_version, context.report);
  stripper.Strip(model.annotations, /*keep_metadata=*/true);
  stripper.Strip(model.graph(), false);
  for (const Function& function : model.functions) stripper.Strip(*function.body, true);
  context.report.notes.push_back(absl::StrCat("lowered the IR version from ", model.ir_version, " to ", ir_version));
  model.ir_version = ir_version;
  return absl::OkStatus();
}

}  // namespace ortopt
