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

// A serialized model, cut so that the nodes of its main graph can be parsed one at a time into the same message. That
// spares protobuf most of its allocations.
struct ModelPieces {
  std::vector<std::string_view> model;  // Runs of fields, to be merged.
  std::vector<std::string_view> graph;
  std::vector<std::string_view> nodes;
};

// `model` is in memory.
absl::StatusOr<ModelPieces> CutIntoPieces(const Tensor& model);

}  // namespace ortopt
