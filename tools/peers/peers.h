// Other tools' flags and workflow files, translated into pipelines. What has no equivalent is refused by name.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "passes/pipeline.h"

namespace ortopt {

// The options of ONNX Runtime's transformers optimizer.
struct OrtOptimizerRequest {
  std::string model_type;
  int64_t num_heads = 0;
  int64_t hidden_size = 0;
  std::optional<int64_t> opt_level;
  bool only_onnxruntime = false;
  bool use_gpu = false;
  bool use_multi_head_attention = false;
  bool use_gqa = false;
  bool float16 = false;
  bool keep_io_types = true;
  std::vector<std::string> force_fp32_ops;
  std::vector<std::string> force_fp32_nodes;
  bool use_external_data_format = false;
  std::vector<std::string> disabled;  // Of OrtFusionNames().
};

// Each X for which that tool has --disable_X.
std::vector<std::string> OrtFusionNames();
absl::StatusOr<Pipeline> OrtOptimizerPipeline(const OrtOptimizerRequest& request);

// The options of onnxsim and onnxslim.
struct SimplifyRequest {
  std::vector<std::string> skip;      // Passes and patterns of either tool, or rules of our `simplify`.
  bool skip_all_but_folding = false;  // onnxsim's --skip-optimization with no names.
  bool skip_shape_inference = false;
  ShapeMap input_shapes;  // The name "" stands for the only input.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::string> unused_outputs;
  std::optional<ByteSize> max_folded_size;
  bool mutable_initializer = false;
  std::optional<int64_t> target_opset;
  std::string dtype;  // fp16, fp32 or empty.
  bool save_as_external_data = false;
};

// Adds "name:1,3,224,224" or "1,3,224,224".
absl::Status AddInputShape(std::string_view text, ShapeMap& shapes);
// Reads only the names of the model's inputs and outputs.
absl::StatusOr<Pipeline> SimplifyPipeline(const SimplifyRequest& request, const Model& model);

// As LoadPipeline, but the file may also be an Olive workflow.
absl::StatusOr<Pipeline> OpenPipeline(std::string_view name_or_file, const Registry& registry = BuiltInPasses());

// For the translations: appends a checked step.
absl::Status Append(Pipeline& pipeline, std::string_view pass, OptionValues options = {});

}  // namespace ortopt
