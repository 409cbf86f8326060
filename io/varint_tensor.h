// Tensors kept in a packed int32_data, int64_data or uint64_data field, decoded from the file as they are read.
#pragma once

#include "absl/status/statusor.h"
#include "io/wire.h"

namespace ortopt {

// How many bytes of raw data each number of such a field stands for. Types below 8 bits have a packed byte in each.
int BytesPerVarint(DType dtype);

// Reads the field once, to count the numbers; num_bytes() tells how many there were.
absl::StatusOr<TensorPtr> IndexVarints(DType dtype, Ints dims, TensorPtr file, const WireField& field);

}  // namespace ortopt
