// Writes what inference has proved into the model's declarations.
#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "graph/infer/state.h"

namespace ortopt {
namespace {

constexpr size_t kMaxComposedName = 48;

// A runtime shares buffers between values whose sizes have the same names. So each expression gets one name, which
// nothing else in the model has.
class Declarer {
 public:
  explicit Declarer(Model& model) : model_(model), state_(StateOf(model)) {
    for (const Dim symbol : state_.input_symbols) {
      if (!symbol.atom()->name.empty()) input_symbols_.emplace(symbol.atom()->name, symbol);
    }
  }

  void Run() {
    ForEachGraph(model_.graph(), [&](Graph& graph) { ReserveKeptNames(graph); });
    ForEachGraph(model_.graph(), [&](Graph& graph) { Declare(graph); });
  }

 private:
  // A runtime may need the model's word on an operator that we do not know.
  static bool KeepsDeclaration(const Value& value) {
    return value.dtype() == DType::kUnknown || (!value.producer()->known() && !value.shape());
  }

  // `shape` is what the declaration is proved to describe, if anything.
  void Reserve(const Declaration* declared, const std::optional<Shape>& shape = std::nullopt) {
    if (!declared || !declared->shape) return;
    const bool proved = shape && shape->size() == declared->shape->size();
    for (size_t axis = 0; axis < declared->shape->size(); ++axis) {
      const std::optional<Dim> meaning = proved ? std::optional((*shape)[axis]) : std::nullopt;
      const auto [entry, is_new] = meanings_.emplace((*declared->shape)[axis].name, meaning);
      if (entry->second != meaning) entry->second.reset();
    }
  }

  void ReserveKeptNames(const Graph& graph) {
    for (const Value* input : graph.inputs()) Reserve(input->declared.get(), input->shape());
    for (size_t slot = 0; slot < graph.output_ports.size(); ++slot) {
      const Value* output = graph.sink().input(slot);
      Reserve(&graph.output_ports[slot].declared, output ? output->shape() : kNoShape);
    }
    for (const Node& node : graph.nodes()) {
      for (const Value* value : node.outputs()) {
        if (value && KeepsDeclaration(*value)) Reserve(value->declared.get());
      }
    }
  }

  // A name that the model has may be used again for the same size, so that a second run chooses the same names.
  bool Claim(const std::string& name, Dim dim) { return meanings_.emplace(name, dim).first->second == dim; }

  bool IsFromInputs(Dim dim) const {
    return std::ranges::all_of(SymbolsOf(dim), [&](Dim symbol) { return state_.input_symbols.contains(symbol); });
  }

  DeclaredDim ToDeclared(Dim dim) {
    if (dim.is_constant()) return {.size = dim.offset()};
    if (dim.atom() && !dim.atom()->name.empty()) return {.name = dim.atom()->name};
    std::string& name = names_[dim];
    if (name.empty()) {
      if (std::ranges::none_of(SymbolsOf(dim), [](Dim symbol) { return symbol.atom()->name.empty(); })) {
        name = dim.ToString();
      }
      while (name.empty() || name.size() > kMaxComposedName || !Claim(name, dim)) {
        name = absl::StrCat("dim_", num_numbered_++);
      }
    }
    return {.name = name};
  }

  std::vector<DeclaredDim> ToDeclared(const Shape& shape) {
    std::vector<DeclaredDim> dims;
    for (const Dim dim : shape) dims.push_back(ToDeclared(dim));
    return dims;
  }

  // A declared size stands unless the inputs alone give it another value.
  bool Contradicts(const DeclaredDim& declared, Dim inferred) {
    if (declared.size && *declared.size >= 0) return inferred != *declared.size && IsFromInputs(inferred);
    const auto symbol = input_symbols_.find(declared.name);
    if (symbol == input_symbols_.end() || inferred == symbol->second) return false;
    return inferred != state_.constraints[&model_.graph()].Normalize(symbol->second) && IsFromInputs(inferred);
  }

  void Correct(Declaration& declared, const Facts& facts, bool needs_shape) {
    if (!declared.container.empty()) return;
    if (declared.dtype == DType::kUnknown) declared.container = facts.container;
    if (declared.dtype == DType::kUnknown) declared.dtype = facts.dtype;
    if (!facts.shape || (!declared.shape && !needs_shape)) return;
    if (!declared.shape || declared.shape->size() != facts.shape->size()) {
      declared.shape = ToDeclared(*facts.shape);
      return;
    }
    for (size_t axis = 0; axis < facts.shape->size(); ++axis) {
      if (Contradicts((*declared.shape)[axis], (*facts.shape)[axis])) {
        (*declared.shape)[axis] = ToDeclared((*facts.shape)[axis]);
      }
    }
  }

  // Values of one type and shape share a declaration, unless the old one has more to say.
  void Declare(Value& value, bool with_shape) {
    const std::optional<Shape>& shape = with_shape ? value.shape() : kNoShape;
    const bool annotated = value.declared && (value.declared->annotations || !value.declared->denotation.empty());
    std::shared_ptr<const Declaration>& shared = shared_[{value.dtype(), shape}];
    if (!shared) {
      Declaration declared{.dtype = value.dtype()};
      if (shape) declared.shape = ToDeclared(*shape);
      shared = std::make_shared<Declaration>(std::move(declared));
    }
    if (!annotated) {
      value.declared = shared;
      return;
    }
    Declaration own = *value.declared;
    own.dtype = shared->dtype;
    own.shape = shared->shape;
    value.declared = std::make_shared<Declaration>(std::move(own));
  }

  void Declare(Graph& graph) {
    // Shapes that contradict each other would stop a runtime from loading a branch that it never has to run.
    bool consistent = true;
    for (const Node& node : graph.nodes()) consistent &= !node.defective;
    for (const Node& node : graph.nodes()) {
      for (Value* value : node.outputs()) {
        if (value && !KeepsDeclaration(*value)) Declare(*value, consistent);
      }
    }
    for (Value* value : graph.initializers()) {
      if (value->is_input() || !value->declared || !value->initializer()) continue;
      if (value->declared->annotations) {
        Declare(*value, true);
      } else {
        value->declared = nullptr;
      }
    }
    const bool is_main = &graph == &model_.graph();
    for (Value* input : graph.inputs()) {
      if (is_main || !input->declared || !consistent) continue;
      Declaration declared = *input->declared;
      if (input->dtype() != DType::kUnknown) declared.dtype = input->dtype();
      Correct(declared, input->facts(), false);
      input->declared = std::make_shared<Declaration>(std::move(declared));
    }
    for (size_t slot = 0; consistent && slot < graph.output_ports.size(); ++slot) {
      if (const Value* output = graph.sink().input(slot)) {
        Correct(graph.output_ports[slot].declared, output->facts(), is_main);
      }
    }
  }

  static inline const std::optional<Shape> kNoShape;

  Model& model_;
  InferenceState& state_;
  absl::flat_hash_map<std::string, Dim> input_symbols_;
  absl::flat_hash_map<std::string, std::optional<Dim>> meanings_;  // Of each name that is taken.
  absl::flat_hash_map<Dim, std::string> names_;
  absl::flat_hash_map<std::pair<DType, std::optional<Shape>>, std::shared_ptr<const Declaration>> shared_;
  int num_numbered_ = 0;
};

}  // namespace

void DeclareInferredTypes(Model& model) {
  UpdateStaleFacts(model.graph());
  Declarer(model).Run();
}

}  // namespace ortopt
