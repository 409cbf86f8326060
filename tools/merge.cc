#include "tools/merge.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "graph/errors.h"
#include "graph/infer.h"
#include "passes/dead_code.h"
#include "passes/inline.h"
#include "passes/simplify/sharing.h"

namespace ortopt {
namespace {

constexpr std::string_view kSwitch = "use_cache_branch";

// An input or output, as each of the two models declares it; null where one lacks it.
struct Port {
  std::string name;
  const Declaration* plain = nullptr;
  const Declaration* cached = nullptr;
};

absl::Status CheckAlike(const Port& port) {
  if (!port.plain || !port.cached) return absl::OkStatus();
  if (port.plain->dtype != port.cached->dtype || port.plain->container != port.cached->container) {
    return Refusal("'%s' is %s in the decoder and %s in the model with the cache; export both alike", port.name,
                   Name(port.plain->dtype), Name(port.cached->dtype));
  }
  if (port.plain->shape && port.cached->shape && port.plain->shape->size() != port.cached->shape->size()) {
    return Refusal("'%s' has %d dimensions in the decoder and %d in the model with the cache; export both alike",
                   port.name, port.plain->shape->size(), port.cached->shape->size());
  }
  return absl::OkStatus();
}

// Dimensions with one name are equal, so two may share a name only if they are equal in both models. A mask that is as
// long as the tokens in one, and longer in the other, needs a name of its own.
class DimNames {
 public:
  // A dimension that both models call the same keeps its name, also in the ports that only the decoder has. Until there
  // is a cache, callers pass a dummy for it, of which only the batch size is right.
  void Reserve(const Port& port) {
    if (!port.plain || !port.cached || !port.plain->shape || !port.cached->shape) return;
    for (size_t axis = 0; axis < port.plain->shape->size(); ++axis) {
      const std::string& name = (*port.plain->shape)[axis].name;
      if (!(*port.plain->shape)[axis].is_named() || name != (*port.cached->shape)[axis].name) continue;
      names_[{name, name}] = names_[{name, ""}] = name;
      if (axis == 0) names_[{"", name}] = name;
      taken_.insert(name);
    }
  }

  Declaration Join(const Port& port) {
    Declaration joined = port.plain ? *port.plain : *port.cached;
    if (port.cached && !port.cached->shape) joined.shape.reset();
    for (size_t axis = 0; joined.shape && axis < joined.shape->size(); ++axis) {
      DeclaredDim& dim = (*joined.shape)[axis];
      const DeclaredDim* plain = port.plain ? &(*port.plain->shape)[axis] : nullptr;
      const DeclaredDim* cached = port.cached ? &(*port.cached->shape)[axis] : nullptr;
      if (dim.size >= 0 && (!cached || cached->size == dim.size)) continue;
      dim = {.name = NameFor(plain, cached), .denotation = dim.denotation};
    }
    return joined;
  }

 private:
  static std::string Key(const DeclaredDim* dim) {
    return !dim ? "" : dim->size ? absl::StrCat("\n", *dim->size) : dim->name;
  }

  std::string NameFor(const DeclaredDim* plain, const DeclaredDim* cached) {
    std::vector<std::string> wishes;
    for (const DeclaredDim* dim : {plain, cached}) {
      if (dim && dim->is_named()) wishes.push_back(dim->name);
      if (dim && !dim->is_named() && !(dim->size >= 0)) return "";
    }
    if (wishes.empty()) return "";
    std::string& name = names_[{Key(plain), Key(cached)}];
    for (size_t i = 0; name.empty(); ++i) {
      std::string wish = i < wishes.size() ? wishes[i] : absl::StrCat(wishes.front(), "_", i + 1);
      if (taken_.insert(wish).second) name = std::move(wish);
    }
    return name;
  }

  std::map<std::pair<std::string, std::string>, std::string> names_;
  absl::flat_hash_set<std::string> taken_;
};

std::vector<Port> InputPorts(const Model& decoder, const Model& with_cache) {
  std::vector<Port> ports;
  absl::flat_hash_map<std::string, size_t> positions;
  for (const Model* model : {&decoder, &with_cache}) {
    for (const Value* input : model->graph().inputs()) {
      if (input->constant()) continue;
      const auto [position, is_new] = positions.try_emplace(input->name, ports.size());
      Port& port = is_new ? ports.emplace_back(Port{input->name}) : ports[position->second];
      (model == &decoder ? port.plain : port.cached) = input->declared.get();
    }
  }
  return ports;
}

absl::StatusOr<std::vector<Port>> OutputPorts(const Model& decoder, const Model& with_cache) {
  std::vector<Port> ports;
  absl::flat_hash_map<std::string, size_t> positions;
  for (const OutputPort& output : decoder.graph().output_ports) {
    positions[output.name] = ports.size();
    ports.push_back({output.name, &output.declared});
  }
  for (const OutputPort& output : with_cache.graph().output_ports) {
    const auto position = positions.find(output.name);
    if (position == positions.end()) {
      return Refusal(
          "the decoder lacks the output '%s' of the model with the cache; give the decoder first, and "
          "export it with its cache as outputs",
          output.name);
    }
    ports[position->second].cached = &output.declared;
  }
  return ports;
}

absl::Status CheckInputs(const std::vector<Port>& inputs) {
  if (std::ranges::count(inputs, kSwitch, &Port::name) > 0) {
    return Refusal("a model already has the input '%s', so it is merged already", kSwitch);
  }
  if (std::ranges::all_of(inputs, [](const Port& port) { return port.plain != nullptr; })) {
    return Refusal(
        "the second model has no input that the first lacks; give the decoder first, then the model with the cache");
  }
  return absl::OkStatus();
}

absl::Status JoinVersions(const Model& decoder, const Model& with_cache, Model& merged) {
  // From version 4, initializers need not be inputs.
  merged.ir_version = std::max({decoder.ir_version, with_cache.ir_version, int64_t{4}});
  merged.SetOpsets(decoder.opsets());
  for (const OpsetImport& import : with_cache.opsets()) {
    const int64_t first = decoder.opset(import.domain);
    const int64_t second = with_cache.opset(import.domain);
    if (first != 0 && first != second) {
      return Refusal(
          "the decoder imports version %d of the domain '%s', and the model with the cache version %d; "
          "bring them to one with convert-opset",
          first, import.domain.empty() ? "ai.onnx" : import.domain, second);
    }
    merged.SetOpset(import.domain, second);
  }
  return absl::OkStatus();
}

// The first free dimension is 0 and the others are 1, as optimum makes it.
absl::StatusOr<TensorPtr> EmptyStandIn(const Port& port) {
  Ints dims;
  bool is_empty = false;
  for (const DeclaredDim& dim : port.plain->shape.value_or(std::vector<DeclaredDim>())) {
    dims.push_back(dim.size >= 0 ? *dim.size : std::exchange(is_empty, true) ? 1 : 0);
  }
  if (!is_empty || BitWidth(port.plain->dtype) == 0 || !CountElements(dims)) {
    return Refusal("the model with the cache lacks the output '%s', which is not a tensor that can be empty",
                   port.name);
  }
  return TensorFromBytes(port.plain->dtype, dims, "");
}

using ValuesByName = absl::flat_hash_map<std::string, Value*>;

absl::StatusOr<std::vector<Value*>> BindInputs(const Model& source, const ValuesByName& inputs, Graph& main) {
  std::vector<Value*> bound;
  for (const Value* input : source.graph().inputs()) {
    bound.push_back(input->constant() ? &main.AddInitializer(input->name, input->constant()) : inputs.at(input->name));
    if (input->constant() || !input->initializer()) continue;
    if (bound.back()->initializer() && !SameTensor(*bound.back()->initializer(), *input->initializer())) {
      return Refusal("the models give the input '%s' different defaults", input->name);
    }
    main.SetInitializer(*bound.back(), input->initializer());
  }
  return bound;
}

absl::StatusOr<Graph*> AddBranch(const Model& source, std::string name, const ValuesByName& inputs,
                                 const std::vector<Port>& outputs, Model& merged) {
  Graph& branch = merged.NewGraph();
  branch.name = std::move(name);
  ABSL_ASSIGN_OR_RETURN(const std::vector<Value*> bound, BindInputs(source, inputs, merged.graph()));
  const std::vector<Value*> copies = CopyNodes(source.graph(), bound, branch.sink());
  ValuesByName results;
  for (size_t slot = 0; slot < copies.size(); ++slot) results[source.graph().output_ports[slot].name] = copies[slot];
  for (const Port& port : outputs) {
    Value*& result = results[port.name];
    if (!result) {
      ABSL_ASSIGN_OR_RETURN(const TensorPtr empty, EmptyStandIn(port));
      result = &merged.graph().AddInitializer("empty", empty);
    }
    branch.AddOutput(*result, {absl::StrCat(branch.name, "/", port.name),
                               {.dtype = port.plain->dtype, .container = port.plain->container}});
  }
  return &branch;
}

absl::Status Prepare(Model& model) {
  const InlinedCalls calls = InlineFunctions(model, [](const Function&) { return true; });
  InferModel(model);
  return calls.failures.empty() ? absl::OkStatus() : calls.failures.front();
}

absl::Status StoreWeightsOnce(Model& model) {
  InferModel(model);
  LiftConstants(model);
  ShareConstants(model);
  RemoveDeadCode(model);
  ABSL_RETURN_IF_ERROR(Audit(model));
  DeclareInferredTypes(model);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> MergeDecoders(Model& decoder, Model& with_cache) {
  ABSL_RETURN_IF_ERROR(Prepare(decoder));
  ABSL_RETURN_IF_ERROR(Prepare(with_cache));
  const std::vector<Port> inputs = InputPorts(decoder, with_cache);
  ABSL_RETURN_IF_ERROR(CheckInputs(inputs));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Port> outputs, OutputPorts(decoder, with_cache));
  DimNames dim_names;
  for (const std::vector<Port>* ports : {&inputs, &outputs}) {
    for (const Port& port : *ports) {
      ABSL_RETURN_IF_ERROR(CheckAlike(port));
      if (ports == &inputs) dim_names.Reserve(port);
    }
  }

  auto merged = std::make_unique<Model>();
  ABSL_RETURN_IF_ERROR(JoinVersions(decoder, with_cache, *merged));
  merged->annotations = decoder.annotations;
  merged->storage = decoder.storage;
  Graph& main = merged->graph();
  main.name = "merged";
  ValuesByName values;
  for (const Port& port : inputs) values[port.name] = &main.AddInput(port.name, dim_names.Join(port));
  Value* use_cache = &main.AddInput(std::string(kSwitch), {.dtype = DType::kBool, .shape = {{DeclaredDim{1}}}});

  ABSL_ASSIGN_OR_RETURN(Graph * no_past, AddBranch(decoder, "no_past", values, outputs, *merged));
  ABSL_ASSIGN_OR_RETURN(Graph * with_past, AddBranch(with_cache, "with_past", values, outputs, *merged));
  const Node& choice =
      main.AddNode(main.sink(), merged->FindOp("If"), {&use_cache, 1},
                   {{"then_branch", with_past}, {"else_branch", no_past}}, static_cast<int>(outputs.size()));
  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    main.AddOutput(*choice.output(slot), {outputs[slot].name, dim_names.Join(outputs[slot])});
  }
  ABSL_RETURN_IF_ERROR(StoreWeightsOnce(*merged));
  return merged;
}

absl::StatusOr<LoadedModel> ReadAndMerge(const std::filesystem::path& decoder,
                                         const std::filesystem::path& with_cache) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel first, ReadModel(decoder));
  ABSL_ASSIGN_OR_RETURN(const LoadedModel second, ReadModel(with_cache));
  absl::StatusOr<std::unique_ptr<Model>> merged = MergeDecoders(*first.model, *second.model);
  if (!merged.ok()) {
    return Refusal("cannot merge %s with %s: %s", decoder.string(), with_cache.string(), merged.status().message());
  }
  first.model = *std::move(merged);
  first.files.insert(first.files.end(), second.files.begin(), second.files.end());
  return first;
}

}  // namespace ortopt
