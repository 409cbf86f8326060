// Any text as a pipeline file, an Olive workflow and the argument of --passes. What is accepted runs on a small model.
#include <sys/mman.h>
#include <unistd.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "tests/fuzz/require.h"
#include "tools/optimize.h"
#include "tools/peers/peers.h"

namespace ortopt {
namespace {

// seeds.py uses these names.
constexpr std::string_view kModel = R"(
  <ir_version: 8, opset_import: ["" : 17]>
  g (float[batch, tokens, 2] x, bool flag, int64[1] size) => (float[batch, tokens, 2] logits, float[N] flat)
  <float[2, 2] w = {1, 2, 3, 4}> {
    hidden = Relu(x)
    product = MatMul(hidden, w)
    logits = Where(flag, product, x)
    flat = Reshape(x, size)
  })";

absl::StatusOr<Pipeline> OpenAsFile(std::string_view text) {
  static const int kFile = memfd_create("pipeline", 0);
  Require(ftruncate(kFile, 0) == 0 && pwrite(kFile, text.data(), text.size(), 0) == std::ssize(text),
          "the input can be written to a file");
  return OpenPipeline(absl::StrCat("/dev/fd/", kFile));
}

void Run(Pipeline pipeline) {
  const absl::StatusOr<std::unique_ptr<Model>> model = ParseModelText(kModel);
  Require(model.status(), "the model parses");
  const absl::Status status = Optimize(**model, {.pipeline = std::move(pipeline)}).status();
  if (absl::IsInternal(status)) Require(status, "no option makes a pass break the graph");
}

void Fuzz(std::string_view text) {
  if (absl::StatusOr<std::vector<Step>> steps = ParseSteps(text, "--passes"); steps.ok()) {
    Run({.steps = *std::move(steps)});
  }
  absl::StatusOr<Pipeline> pipeline = OpenAsFile(text);
  if (pipeline.ok()) return Run(*std::move(pipeline));
  Require(pipeline.status().message().starts_with("/dev/fd/"), "an error names the file");
}

}  // namespace
}  // namespace ortopt

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ortopt::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
