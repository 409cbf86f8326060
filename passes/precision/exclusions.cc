#include "passes/precision/exclusions.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace ortopt {
namespace {

bool Names(const std::string& pattern, const Node& node) {
  const auto fits = [&](const std::string& name) {
    return name == pattern || fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  return fits(node.name) ||
         std::ranges::any_of(node.outputs(), [&](const Value* output) { return output && fits(output->name); }) ||
         std::ranges::any_of(node.inputs(), [&](const Value* in) { return in && in->constant() && fits(in->name); });
}

bool NamesOperator(const std::string& name, const Node& node) {
  return name == node.op().type || name == node.op().name;
}

bool IsKnownOperator(std::string_view name) {
  const std::string_view type = name.substr(name.rfind('.') + 1);
  return FindSignature("", type, NewestKnownOpset()) || FindSignature(kContribDomain, type, 1) ||
         FindSignature(kMlDomain, type, 1);
}

}  // namespace

bool Exclusions::Excludes(const Node& node) const {
  return std::ranges::any_of(exclude_ops, [&](const auto& op) { return NamesOperator(op, node); }) ||
         std::ranges::any_of(exclude_nodes, [&](const auto& pattern) { return Names(pattern, node); });
}

void Exclusions::NoteUnmatched(const Model& model, PassReport& report) const {
  std::vector<std::string> unknown_ops = exclude_ops;
  std::erase_if(unknown_ops, IsKnownOperator);
  std::vector<std::string> unmatched = exclude_nodes;
  ForEachNode(model.graph(), [&](const Node& node) {
    std::erase_if(unknown_ops, [&](const std::string& op) { return NamesOperator(op, node); });
    std::erase_if(unmatched, [&](const std::string& pattern) { return Names(pattern, node); });
  });
  for (const std::string& op : unknown_ops) {
    report.notes.push_back(absl::StrCat("exclude_ops: no operator is named '", op, "'; check its spelling"));
  }
  for (const std::string& pattern : unmatched) {
    report.notes.push_back(absl::StrCat("exclude_nodes: no node, output or weight is named '", pattern, "'"));
  }
}

}  // namespace ortopt
