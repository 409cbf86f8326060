#include "graph/model.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "graph/pages.h"

namespace ortopt {
namespace {

// Before this version, broadcasting was an attribute and meant something else. No runtime that we target loads them.
constexpr int64_t kOldestKnownOpset = 7;

// Passes add nodes and values too.
size_t RoomFor(int expected, size_t size) { return (static_cast<size_t>(expected) * 3 / 2 + 16) * size; }

}  // namespace

Model::Model(int expected_nodes)
    : node_memory_(RoomFor(expected_nodes, sizeof(Node)), PageResource()),
      value_memory_(RoomFor(expected_nodes, sizeof(Value)), PageResource()),
      graph_(&NewGraph()) {}

int64_t Model::opset(std::string_view domain) const {
  int64_t version = 0;
  for (const OpsetImport& import : opsets_) {  // Runtimes let the last import of a domain win.
    if (CanonicalDomain(import.domain) == CanonicalDomain(domain)) version = import.version;
  }
  return version;
}

void Model::SetOpsets(std::vector<OpsetImport> opsets) {
  opsets_ = std::move(opsets);
  std::vector<bool> changed;
  bool any_changed = false;
  for (Op& op : ops_) any_changed |= changed.emplace_back(Resolve(op));
  if (!any_changed) return;
  for (Node& node : nodes_) {
    if (node.removed() || !changed[node.op().id]) continue;
    node.AttributesChanged();
    node.Edited();
  }
}

void Model::SetOpset(std::string_view domain, int64_t version) {
  if (opset(domain) == version) return;
  std::vector<OpsetImport> opsets = opsets_;
  std::erase_if(opsets, [&](const OpsetImport& old) { return CanonicalDomain(old.domain) == CanonicalDomain(domain); });
  opsets.push_back({std::string(domain), version});
  SetOpsets(std::move(opsets));
}

// Looks the operator up at the imported version, and returns whether its signature changed.
bool Model::Resolve(Op& op) const {
  // The contrib domain has one version, and a rule may build its operators before the model imports it.
  const int64_t version = op.domain == kContribDomain ? 1 : opset(op.domain);
  const bool too_old = op.domain.empty() && version < kOldestKnownOpset;
  const Signature* signature = too_old || !op.overload.empty() ? nullptr : FindSignature(op.domain, op.type, version);
  op.traits = signature ? TraitsOf(op.name) : OpTraits{};
  return std::exchange(op.signature, signature) != signature;
}

const Op& Model::FindOp(std::string_view domain, std::string_view type, std::string_view overload) {
  domain = CanonicalDomain(domain);
  const std::string_view separator("\0", 1);
  const auto [entry, is_new] =
      domain.empty() && overload.empty()
          ? ops_by_key_.try_emplace(type)
          : ops_by_key_.try_emplace(absl::StrCat(domain, separator, type, separator, overload));
  if (!is_new) return *entry->second;
  Op& op = ops_.emplace_back();
  op.id = static_cast<int>(ops_.size()) - 1;
  op.domain = domain;
  op.type = type;
  op.overload = overload;
  op.name = domain.empty() ? op.type : absl::StrCat(domain, ".", type);
  Resolve(op);
  entry->second = &op;
  return op;
}

const Op& Model::FindOp(std::string_view name) {
  const size_t dot = name.rfind('.');
  return dot == std::string_view::npos ? FindOp("", name) : FindOp(name.substr(0, dot), name.substr(dot + 1));
}

const Function* Model::FindFunction(const Op& op) {
  if (std::exchange(num_indexed_functions_, functions.size()) != functions.size()) {
    functions_by_op_.clear();
    for (size_t i = 0; i < functions.size(); ++i) {
      functions_by_op_[&FindOp(functions[i].domain, functions[i].name, functions[i].overload)] = i;
    }
  }
  const auto found = functions_by_op_.find(&op);
  return found == functions_by_op_.end() ? nullptr : &functions[found->second];
}

}  // namespace ortopt
