// A model: the main graph, local functions, versions, and the memory of all their parts.
#pragma once

#include <cstdint>
#include <deque>
#include <memory_resource>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "graph/graph.h"

namespace ortopt {

struct OpsetImport {
  std::string domain;  // As written: the standard domain is "" or "ai.onnx".
  int64_t version = 0;
};

// Passes do not edit a function's body; they inline it.
struct Function {
  std::string domain;
  std::string name;
  std::string overload;
  std::vector<OpsetImport> opsets;
  Attributes attributes;  // The value is the default, or monostate.
  Graph* body = nullptr;  // Holds the function's annotations.
};

// Where the writer puts the weights. The reader sets this to match the source.
struct Storage {
  enum class Layout { kInline, kOneFile, kShards, kFilePerTensor };
  Layout layout = Layout::kInline;    // A result too large to be inline gets one file.
  int64_t max_shard_bytes = 0;        // For kShards: a limit on the size of each,
  int shard_count = 0;                // or, if that is 0, their number.
  int64_t min_external_bytes = 1024;  // Smaller tensors stay inline.
};

struct InferenceState;

class Model {
 public:
  explicit Model(int expected_nodes = 0);
  Model(const Model&) = delete;

  Graph& graph() const { return *graph_; }
  // An empty graph, to become an attribute or a function body.
  Graph& NewGraph() { return graphs_.emplace_back(*this); }

  const std::vector<OpsetImport>& opsets() const { return opsets_; }
  // The version of a domain; 0 if it is not imported.
  int64_t opset(std::string_view domain = "") const;
  // Nodes of these domains are read by the new versions from here on; converting them is the caller's job.
  void SetOpsets(std::vector<OpsetImport> opsets);
  // Adds the import or changes its version.
  void SetOpset(std::string_view domain, int64_t version);

  const Op& FindOp(std::string_view domain, std::string_view type, std::string_view overload = "");
  // By qualified name: "Add", "com.microsoft.Gelu".
  const Op& FindOp(std::string_view name);
  // The local function that has the operator's name, or null. Of several, the last counts.
  const Function* FindFunction(const Op& op);

  // Ids are below these.
  int num_value_ids() const { return num_value_ids_; }
  int num_node_ids() const { return num_node_ids_; }
  int num_graphs() const { return static_cast<int>(graphs_.size()); }
  // Grows with every edit of a graph.
  int64_t revision() const { return revision_; }
  // For when every edit since that revision, which had no dead code, has been taken back.
  void RestoreRevision(int64_t revision) { revision_ = pruned_revision = revision; }

  int64_t source_revision = -1;  // revision() when it was read. The writer renames nothing in an unchanged model.
  int64_t pruned_revision = -1;  // revision() when dead code was last removed.
  int64_t ir_version = 0;
  std::vector<Function> functions;
  AnnotationsPtr annotations;
  Storage storage;

  DimPool dims;
  std::shared_ptr<InferenceState> inference;  // What inference keeps between calls.
  // By node id, the contradiction at each defective node.
  absl::flat_hash_map<int, std::string> defects;

 private:
  friend class Graph;
  friend class Node;

  Node& NewNode(Graph& graph, const Op& op) { return nodes_.emplace_back(num_node_ids_++, graph, op); }
  Value& NewValue(Graph& graph) { return values_.emplace_back(num_value_ids_++, graph); }
  bool Resolve(Op& op) const;

  int64_t revision_ = 0;
  int num_node_ids_ = 0;
  int num_value_ids_ = 0;
  std::vector<OpsetImport> opsets_;
  std::deque<Op> ops_;
  absl::flat_hash_map<std::string, const Op*> ops_by_key_;
  // Made again when the number of functions changes: they are only added on reading, and only removed later.
  absl::flat_hash_map<const Op*, size_t> functions_by_op_;
  size_t num_indexed_functions_ = 0;
  // Nodes lie side by side, and so do values, so that a walk over a large graph does not wait for memory.
  std::pmr::monotonic_buffer_resource node_memory_;
  std::pmr::monotonic_buffer_resource value_memory_;
  std::pmr::deque<Node> nodes_{&node_memory_};
  std::pmr::deque<Value> values_{&value_memory_};
  std::deque<Graph> graphs_;
  Graph* graph_;
};

}  // namespace ortopt
