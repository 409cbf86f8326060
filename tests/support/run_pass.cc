#include "tests/support/run_pass.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "catch2/catch_test_macros.hpp"
#include "graph/infer.h"
#include "io/io.h"
#include "passes/rewriter.h"
#include "passes/runner.h"

namespace ortopt {
namespace {

template <typename T>
T ValueOrFail(absl::StatusOr<T> result) {
  if (!result.ok()) FAIL(std::string(result.status().message()));
  return *std::move(result);
}

TestRun Try(std::span<const Step> steps, std::string_view text, std::string_view target, std::string_view provider) {
  TestRun run{ParseModel(text)};
  // Validation after a pass visits only what is stale, and must leave nothing for a full one to find.
  RunHooks hooks;
  hooks.after = [&](const PassResult& pass) {
    const std::vector<Facts> incremental = AllFacts(*run.model);
    const absl::Status status = Audit(*run.model);
    if (status.ok() && incremental != AllFacts(*run.model)) FAIL("facts are out of date after " << pass.name);
    return status;
  };
  const auto results = RunSteps(*run.model, steps, ValueOrFail(Target::Resolve(target, provider, *run.model)), hooks);
  run.status = results.status();
  if (!results.ok()) return run;
  for (const PassResult& result : *results) {
    for (const auto& [rule, count] : result.report.applied) run.applied[rule] += count;
    for (const Declined& declined : result.report.declined) run.declined.push_back(declined.reason);
    for (const std::string& note : result.report.notes) run.notes.push_back(note);
  }
  return run;
}

TestRun Succeeded(TestRun run) {
  if (!run.status.ok()) FAIL(std::string(run.status.message()));
  return run;
}

std::string TensorText(const Tensor& tensor) {
  std::string elements;
  if (tensor.strings()) {
    elements = absl::StrJoin(*tensor.strings(), ", ");
  } else if (const auto ints = ReadInts(tensor)) {
    elements = absl::StrJoin(*ints, ", ");
  } else if (const auto doubles = ReadDoubles(tensor)) {
    elements = absl::StrJoin(*doubles, ", ");
  } else {
    elements = absl::BytesToHexString(ValueOrFail(ReadBytes(tensor)));
  }
  return absl::StrCat(Name(tensor.dtype()), "[", absl::StrJoin(tensor.dims(), ","), "]{", elements, "}");
}

// Empty for the kinds that hold graphs.
std::string AttributeText(const AttributeValue& value) {
  if (const auto* number = std::get_if<int64_t>(&value)) return absl::StrCat(*number);
  if (const auto* number = std::get_if<float>(&value)) return absl::StrCat(*number);
  if (const auto* text = std::get_if<std::string>(&value)) return absl::StrCat("\"", *text, "\"");
  if (const auto* tensor = std::get_if<TensorPtr>(&value)) return TensorText(**tensor);
  if (const auto* list = std::get_if<Ints>(&value)) return absl::StrCat("[", absl::StrJoin(*list, ", "), "]");
  if (const auto* list = std::get_if<std::vector<float>>(&value)) {
    return absl::StrCat("[", absl::StrJoin(*list, ", "), "]");
  }
  if (const auto* list = std::get_if<std::vector<std::string>>(&value)) {
    return absl::StrCat("[", absl::StrJoin(*list, ", "), "]");
  }
  if (const auto* reference = std::get_if<AttributeReference>(&value)) return "@" + reference->name;
  return "";
}

// Walks back from the outputs, and numbers the values in the order that it meets them.
class CanonicalPrinter {
 public:
  std::string Print(const Graph& graph) {
    const bool is_main = graph.owner() == nullptr;
    std::string text;
    for (const Value* input : graph.inputs()) {
      if (is_main && input->constant()) continue;
      names_[input] = is_main ? input->name : absl::StrCat("%", next_name_++);
      absl::StrAppend(&text, "input ", names_[input], is_main ? ": " + ToString(input->facts()) : "",
                      input->initializer() ? " = " + TensorText(*input->initializer()) : "", "\n");
    }
    std::string outputs;
    for (size_t i = 0; i < graph.outputs().size(); ++i) {
      absl::StrAppend(&outputs, "output ", is_main ? graph.output_ports[i].name + " = " : "",
                      NameOf(graph.outputs()[i]), "\n");
    }
    std::vector<const Node*> dead;
    for (const Node& node : graph.nodes()) {
      if (!node.IsUsed()) dead.push_back(&node);
    }
    std::ranges::stable_sort(dead, {}, [](const Node* node) { return node->op().name; });
    for (const Node* node : dead) Visit(*node);
    return absl::StrCat(text, lines_[&graph], outputs);
  }

 private:
  std::string NameOf(const Value* value) {
    if (!value) return "_";
    const Node* producer = value->producer();
    if (value->constant() && (!producer || producer->Is("Constant"))) return TensorText(*value->constant());
    if (producer) Visit(*producer);
    const auto name = names_.find(value);
    return name == names_.end() ? value->name : name->second;
  }

  void Visit(const Node& node) {
    if (!visited_.insert(&node).second) return;
    std::vector<std::string> inputs, outputs;
    for (const Value* input : node.inputs()) inputs.push_back(NameOf(input));
    const std::string attributes = AttributesOf(node);
    for (const Value* output : node.outputs()) {
      outputs.push_back(output ? names_[output] = absl::StrCat("%", next_name_++) : "_");
    }
    for (std::vector<std::string>* names : {&inputs, &outputs}) {
      while (!names->empty() && names->back() == "_") names->pop_back();
    }
    absl::StrAppend(&lines_[&node.graph()], absl::StrJoin(outputs, ", "), " = ", node.op().name, attributes, "(",
                    absl::StrJoin(inputs, ", "), ")\n");
  }

  std::string AttributesOf(const Node& node) {
    std::map<std::string, const AttributeValue*> sorted;
    for (const Attribute& attribute : node.attributes()) sorted[attribute.name] = &attribute.value;
    std::vector<std::string> parts;
    for (const auto& [name, value] : sorted) {
      Graph* const* graph = std::get_if<Graph*>(value);
      const std::string text = graph ? absl::StrCat("{\n", Print(**graph), "}") : AttributeText(*value);
      const auto* spec = node.op().signature ? node.op().signature->FindAttribute(name) : nullptr;
      if (!spec || text != AttributeText(spec->default_value)) parts.push_back(absl::StrCat(name, " = ", text));
    }
    return parts.empty() ? "" : absl::StrCat("<", absl::StrJoin(parts, ", "), ">");
  }

  int next_name_ = 0;
  absl::flat_hash_map<const Value*, std::string> names_;
  absl::flat_hash_set<const Node*> visited_;
  absl::flat_hash_map<const Graph*, std::string> lines_;
};

}  // namespace

std::unique_ptr<Model> ParseModel(std::string_view text) {
  std::unique_ptr<Model> model = ValueOrFail(ParseModelText(text));
  InferModel(*model);
  return model;
}

TestRun TryPass(std::string_view passes, std::string_view text, std::string_view target, std::string_view provider) {
  const auto steps = ParseSteps(passes, "test");
  return steps.ok() ? Try(*steps, text, target, provider) : TestRun{ParseModel(text), steps.status()};
}

TestRun RunPass(std::string_view passes, std::string_view text, std::string_view target, std::string_view provider) {
  return Succeeded(TryPass(passes, text, target, provider));
}

TestRun RunRules(std::span<const Rule> rules, std::string_view text, std::string_view target,
                 std::string_view provider) {
  PassInfo pass{.name = "rules"};
  pass.run = [&](Model& model, const OptionValues&, PassContext& context) { return ApplyRules(model, rules, context); };
  const Step step{std::make_shared<PassInfo>(std::move(pass))};
  return Succeeded(Try({&step, 1}, text, target, provider));
}

std::vector<Facts> AllFacts(const Model& model) {
  std::vector<Facts> facts;
  ForEachNode(model.graph(), [&](const Node& node) {
    for (const Value* output : node.outputs()) facts.push_back(output ? output->facts() : Facts());
  });
  return facts;
}

int CountOps(const Model& model, std::string_view op_name) {
  int count = 0;
  ForEachNode(model.graph(), [&](Node& node) { count += node.op().name == op_name; });
  return count;
}

std::string CanonicalText(const Model& model) {
  std::string text = absl::StrCat("ir ", model.ir_version, ", opset ", model.opset(), "\n");
  for (const Function& function : model.functions) absl::StrAppend(&text, "function ", function.name, "\n");
  return text + CanonicalPrinter().Print(model.graph());
}

bool IsSameGraphAs::match(const Model& model) const {
  actual_ = CanonicalText(model);
  return actual_ == expected_;
}

std::string IsSameGraphAs::describe() const {
  const std::vector<std::string_view> want = absl::StrSplit(expected_, '\n'), got = absl::StrSplit(actual_, '\n');
  const size_t same = std::ranges::mismatch(want, got).in1 - want.begin();
  std::string text = "is the expected graph (-), not this one (+):\n";
  for (size_t i = 0; i + 1 < want.size(); ++i) absl::StrAppend(&text, i < same ? "  " : "- ", want[i], "\n");
  for (size_t i = same; i + 1 < got.size(); ++i) absl::StrAppend(&text, "+ ", got[i], "\n");
  return text;
}

}  // namespace ortopt
