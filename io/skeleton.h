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

}  // namespace ortopt
