// The runtimes that a result must load on and be right on.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "graph/model.h"
#include "passes/runtime/obstacles.h"

namespace ortopt {

// Kernel behaviour that some releases get wrong or reject.
enum class Capability {
  kSkipRmsNormBias,          // SkipSimplifiedLayerNormalization adds its bias.
  kAttentionBiasBroadcast,   // attention_bias may have 1 for its batch or heads.
  kAttentionUnidirectional,  // MultiHeadAttention has the attribute.
  kRotaryHeads,              // RotaryEmbedding takes 4-D input, num_heads and rotary_embedding_dim.
  kGroupQueryAttention,      // Right for new tokens after a past.
  kGroupQuerySoftcap,
  kGroupQueryWindowCountsSelf,  // A local_window_size of w sees w keys. Older releases see w + 1.
};

// A range of ONNX Runtime releases on some providers, or plain ONNX. Rules ask it questions, and never compare
// versions.
class Target {
 public:
  // `name` is auto, ort, ort-1.N or onnx; `provider` is cpu, cuda, or empty for both. `source` must be inferred.
  static absl::StatusOr<Target> Resolve(std::string_view name, std::string_view provider, const Model& source);
  // Refuses what Resolve would, before any model is read.
  static absl::Status CheckNames(std::string_view name, std::string_view provider);

  // Accepts every known operator. For lowerings, whose result is checked against the real target afterwards.
  static Target Unchecked();

  std::string name() const;  // Never "auto".
  bool is_auto() const { return mode_ == Mode::kAuto; }
  bool standard_only() const { return mode_ == Mode::kStandardOnly; }
  // Whether operators outside the standard may be emitted.
  bool allows_contrib() const { return !standard_only() && !newer_than_known_; }
  bool includes_cpu() const { return runtimes_.cpu; }
  bool includes_cuda() const { return runtimes_.cuda; }
  // For `onnx`, these are the ones that `auto` gives: rules should not emit what the source's runtimes lack.
  const Runtimes& runtimes() const { return runtimes_; }
  int64_t max_ir_version() const;
  int64_t max_opset(std::string_view domain = "") const;

  // For a pass that the user names, which may need a newer runtime than the source did: the newest release if this is
  // `auto`, and otherwise this target.
  Target Raised() const;

  // Whether every runtime of the target can run this inferred node, by its types, ranks and attributes; if not, why.
  absl::Status Accepts(const Node& node) const;
  // The same for an operator whose first type variable is `dtype`, to choose a form before building it.
  bool HasKernel(const Op& op, DType dtype) const;
  // Whether it runs at full speed too: the CPU needs no casts around it, and a fused operator does not leave CUDA.
  bool HasNativeKernel(const Op& op, DType dtype) const;
  bool Has(Capability capability) const;

 private:
  enum class Mode { kAuto, kNamedRelease, kStandardOnly, kUnchecked };

  bool MayEmit(const Op& op, DType dtype) const;
  bool is_unlimited() const { return standard_only() || newer_than_known_; }

  Mode mode_ = Mode::kNamedRelease;
  Runtimes runtimes_ = {Releases::Known()};
  int64_t source_opset_ = 0;
  bool newer_than_known_ = false;  // No release that we know loads the source's versions.
};

// The oldest release that loads an inferred model, as "1.17"; nothing if its versions are newer than we know. Unknown
// operators, defects and nodes that no release runs do not count.
std::optional<std::string> OldestRuntime(const Model& model, std::string_view provider = "");

// Whether the model has operators that only ONNX Runtime defines.
bool NeedsOnnxRuntime(const Model& model);

}  // namespace ortopt
