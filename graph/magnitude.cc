#include "graph/magnitude.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "graph/lazy_tensor.h"
#include "graph/parallel.h"
#include "graph/tensor_ops.h"

namespace ortopt {
namespace {

Magnitude Join(Magnitude a, Magnitude b) { return {std::max(a.largest, b.largest), a.all_finite && b.all_finite}; }

}  // namespace

absl::StatusOr<Magnitude> MeasureMagnitude(const TensorPtr& tensor) {
  const TensorPtr floats = Converted(tensor, DType::kFloat);
  if (!floats) return absl::InvalidArgumentError("the tensor cannot be read as floats");
  std::vector<Magnitude> pieces(CountPieces(*floats));
  ABSL_RETURN_IF_ERROR(ParallelFor(std::ssize(pieces), [&](int64_t piece) {
    return ProducePiece(*floats, piece, [&](int64_t, std::span<const std::byte> bytes) {
      pieces[piece] = Join(pieces[piece], MagnitudeOfFloats(bytes.data(), bytes.size() / sizeof(float)));
      return absl::OkStatus();
    });
  }));
  Magnitude whole;
  for (const Magnitude& piece : pieces) whole = Join(whole, piece);
  return whole;
}

}  // namespace ortopt
