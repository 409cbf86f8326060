// A model file without its large payloads: small enough for protobuf, whatever the size of the weights.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "io/wire.h"

namespace ortopt {

// In place of its payload, a tensor has an external_data entry with this key, whose value indexes Skeleton::payloads.
inline constexpr std::string_view kPayloadKey = "ortopt.payload";

struct Skeleton {
  std::string bytes;
  std::vector<WireField> payloads;
};

absl::StatusOr<Skeleton> ReadSkeleton(const Tensor& file);

// A serialized model, cut so that the nodes of its main graph can be decoded one at a time.
struct ModelPieces {
  const Tensor* bytes = nullptr;
  std::vector<std::string_view> model;  // Runs of fields, to be merged.
  std::vector<std::string_view> graph;
  std::vector<WireField> nodes;
};

// `model` is in memory.
absl::StatusOr<ModelPieces> CutIntoPieces(const Tensor& model);

// One of those nodes. Protobuf need not copy its names, nor parse the other parts if an earlier node had the same.
struct NodePieces {
  std::vector<std::string_view> inputs;
  std::vector<std::string_view> outputs;
  std::string_view name;
  std::string_view op_type;
  std::vector<std::string_view> attributes;
  std::string other_fields;
};

// Reuses the memory of `pieces`.
absl::Status CutNode(ReadBuffer& bytes, const WireField& node, NodePieces& pieces);

}  // namespace ortopt
