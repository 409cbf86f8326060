// The runtimes that a result must load on and be right on.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "graph/model.h"

namespace ortopt {

// Kernel behaviour that some releases get wrong or reject.
enum class Capability {
  kSkipRmsNormBias,          // SkipSimplifiedLayerNormalization adds its bias.
  kAttentionBiasBroadcast,   // attention_bias may have 1 for its batch or heads.
  kAttentionUnidirectional,  // MultiHeadAttention has the attribute.
  kRotaryHeads,              // RotaryEmbedding takes 4-D input, num_heads and rotary_embedding_dim.
  kGroupQueryAttention,      // Right for new tokens after a past.
};

// A range of ONNX Runtime releases on some providers, or plain ONNX. Rules ask it questions, and never compare versions.
class Target {
 public:
  // `name` is auto, ort, ort-1.N or onnx; `provider` is cpu, cuda, or empty for both. `source` must be inferred.
  static absl::StatusOr<Target> Resolve(std::string_view name, std::string_view provider, const Model& source);

  std::string name() const;  // Never "auto".
  // Whether operators outside the standard may be emitted.
  bool allows_contrib() const { return allows_contrib_; }
  bool includes_cpu() const { return cpu_; }
  bool includes_cuda() const { return cuda_; }
  int64_t max_ir_version() const;
  int64_t max_opset(std::string_view domain = "") const;

  // Whether every runtime of the target can run this inferred node, by its types, ranks and attributes; if not, why.
  absl::Status Accepts(const Node& node) const;
  // The same for an operator whose first type variable is `dtype`, to choose a form before building it.
  bool HasKernel(const Op& op, DType dtype) const;
  bool Has(Capability capability) const;

 private:
  int oldest_release_ = 0;  // The N of 1.N.
  bool standard_only_ = false;
  bool allows_contrib_ = false;
  bool cpu_ = true;
  bool cuda_ = true;
};

}  // namespace ortopt
