// Text in, text out: runs passes on a model in ONNX's text syntax, and compares whole graphs.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "catch2/matchers/catch_matchers_templated.hpp"
#include "graph/model.h"

namespace ortopt {

struct Rule;

struct TestRun {
  std::unique_ptr<Model> model;
  absl::Status status;
  std::map<std::string, int> applied;
  std::vector<std::string> declined;  // The reasons.
  std::vector<std::string> notes;
};

// Parsed and inferred. Fails the test if the text is wrong.
std::unique_ptr<Model> ParseModel(std::string_view text);

// `passes` is "fuse", "simplify,fuse", or the JSON for a step or a list of steps. The result is validated and audited.
// Fails the test if a pass fails.
TestRun RunPass(std::string_view passes, std::string_view text, std::string_view target = "ort",
                std::string_view provider = "");
// The same, but a failure is left in `status`.
TestRun TryPass(std::string_view passes, std::string_view text, std::string_view target = "ort",
                std::string_view provider = "");
// As RunPass, for a pass that applies these rules.
TestRun RunRules(std::span<const Rule> rules, std::string_view text, std::string_view target = "ort",
                 std::string_view provider = "");

// Of each node's outputs, subgraphs included.
std::vector<Facts> AllFacts(const Model& model);

// By qualified name, subgraphs included.
int CountOps(const Model& model, std::string_view op_name);

// One line for each node, in an order and with names that depend only on the graph's structure.
std::string CanonicalText(const Model& model);

// Compares the IR version, the standard opset, the inputs, the outputs' names, the names of functions, and all nodes.
// Ignores inner names, node order, attributes that have their default, unused initializers, and whether a constant is
// a node or an initializer. Floats are compared to six digits.
class IsSameGraphAs : public Catch::Matchers::MatcherGenericBase {
 public:
  explicit IsSameGraphAs(std::string_view text) : expected_(CanonicalText(*ParseModel(text))) {}

  // Catch2 fixes these names.
  bool match(const Model& model) const;
  bool match(const std::unique_ptr<Model>& model) const { return match(*model); }
  std::string describe() const override;

 private:
  std::string expected_;
  mutable std::string actual_;
};

}  // namespace ortopt
