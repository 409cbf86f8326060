// Any model through loading, inference, a preset and saving. model_mutator.cc makes the inputs.
#include <array>
#include <string>

#include "graph/infer.h"
#include "io/source_file.h"
#include "tests/fuzz/require.h"
#include "tools/inspect.h"
#include "tools/optimize.h"

namespace ortopt {
namespace {

// The input's size chooses among these, so that a finding is a plain model file.
const OptimizeOptions& OptionsFor(size_t size) {
  const auto options = [](std::string_view preset, std::string_view target = "") {
    Pipeline pipeline = LoadPipeline(preset).value();
    if (!target.empty()) pipeline.target = target;
    return OptimizeOptions{.pipeline = std::move(pipeline)};
  };
  static const std::array kChoices = {options("default"),
                                      options("default", "ort"),
                                      options("default", "ort-1.16"),
                                      options("simplify"),
                                      options("fp16"),
                                      options("fp32"),
                                      options("int8"),
                                      options("int4")};
  return kChoices[size % kChoices.size()];
}

void Fuzz(std::string_view bytes) {
  const absl::StatusOr<LoadedModel> loaded = ReadModelBytes(ByteTensor(std::string(bytes)));
  if (!loaded.ok()) return;
  Model& model = *loaded->model;
  if (!Optimize(model, OptionsFor(bytes.size())).ok()) return;
  FormatInspection(Inspect(*loaded));

  const absl::StatusOr<TensorPtr> written = SerializeModel(model);
  Require(written.status(), "the result can be saved");
  const absl::StatusOr<std::string> result = ReadBytes(**written);
  // A weight that is damaged, or cannot be quantized, is refused only now.
  if (absl::IsDataLoss(result.status()) || absl::IsInvalidArgument(result.status())) return;
  Require(result.status(), "the result's weights can be computed");
  Require(ReadModelBytes(ByteTensor(*result)).status(), "the result can be read");
}

}  // namespace
}  // namespace ortopt

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ortopt::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
