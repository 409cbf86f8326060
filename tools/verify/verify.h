// Whether two models give the same outputs on ONNX Runtime.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/model.h"
#include "tools/verify/onnx_runtime.h"

namespace ortopt {

struct VerifyOptions {
  std::vector<std::filesystem::path> inputs;  // As for ReadFeeds. With none, inputs are generated.
  std::filesystem::path runtime;              // As for OnnxRuntime::Find.
  // The defaults are 1e-4 and 1e-5, or 1e-2 and 1e-3 if either model computes in a 16-bit float.
  std::optional<double> rtol;
  std::optional<double> atol;
  int timeout_seconds = 600;         // For each model.
  bool allow_fewer_outputs = false;  // Whether the result may lack outputs of the source.
};

// An element may be off by atol + rtol * (its magnitude + the median magnitude of its tensor).
struct Tolerance {
  double rtol = 0;
  double atol = 0;
};

struct OutputError {
  std::string output;
  double largest_error = 0;  // Absolute. Infinite where the two cannot be compared.
  std::string mismatch;      // Empty if the output is within the tolerance.
};

// Types, shapes, integers and strings must be equal. NaN matches NaN.
OutputError CompareTensors(const Tensor& want, const Tensor& got, Tolerance tolerance);

struct Verification {
  enum class Verdict { kPassed, kMismatch, kNotVerified };
  Verdict verdict = Verdict::kNotVerified;
  std::string reason;  // Unless it passed.
  std::string runtime_version;
  Tolerance tolerance;
  std::vector<std::string> feeds;    // Those that were compared.
  std::vector<OutputError> outputs;  // Over all feeds.
};

std::string_view Name(Verification::Verdict verdict);

// Compares models with one source, which it runs once.
class Verifier {
 public:
  // Fails if there is no runtime.
  static absl::StatusOr<Verifier> Create(std::filesystem::path source, VerifyOptions options,
                                         ProgressCallback progress = nullptr);

  // The first call chooses the inputs and the tolerance. An error means that a file could not be read, or cancelling.
  absl::StatusOr<Verification> Compare(const std::filesystem::path& result);

  // After a mismatch: the first value that both main graphs have by name and that differs, in words; empty if none is
  // found. Writes models with more outputs into `scratch`.
  absl::StatusOr<std::string> FindDivergence(const std::filesystem::path& before, const std::filesystem::path& after,
                                             const std::filesystem::path& scratch) const;

 private:
  using Names = std::set<std::string>;

  Verifier(std::filesystem::path source, VerifyOptions options, OnnxRuntime runtime);

  absl::Status Prepare(const Model& result);
  absl::Status RunSource(std::vector<Feed> candidates);
  absl::Status RunResult(const std::filesystem::path& path, const Model& result, const Names& unsteady,
                         Verification& verification);
  // The outputs in which the source differs from itself, as it does if it draws random numbers.
  absl::StatusOr<Names> FindUnsteadyOutputs() const;

  std::filesystem::path source_;
  VerifyOptions options_;
  OnnxRuntime runtime_;
  bool prepared_ = false;
  Tolerance tolerance_;
  std::string why_not_;  // Why there are no feeds.
  std::vector<Feed> feeds_;
  std::vector<Tensors> expected_;
  size_t failed_feed_ = 0;
};

// For a terminal: one line without its end, and a table of the outputs.
std::string FormatVerdict(const Verification& verification);
std::string FormatOutputErrors(const Verification& verification);

}  // namespace ortopt
