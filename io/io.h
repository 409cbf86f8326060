// From files to the IR and back. Weights stay in their files until they are written.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/model.h"

namespace ortopt {

struct ModelFile {
  std::filesystem::path path;
  int64_t bytes = 0;
};

struct LoadedModel {
  std::unique_ptr<Model> model;  // Not inferred yet.
  std::vector<ModelFile> files;  // The model file, then its data files.
};

// Tensors for the main graph, by name, that the caller has and the model need not. An initializer takes the tensor
// in place of its own data, an input without a default becomes a constant, and a name that is read but not defined
// becomes an initializer. Any other name, type or shape is an error.
using Weights = std::map<std::string, TensorPtr>;

struct ReadOptions {
  // If set, data files that cannot be used are listed here instead of failing the read; reading their tensors fails.
  // So is whatever runtimes refuse but writing the model mends.
  std::vector<std::string>* problems = nullptr;
  Weights weights;
};

// An error lists every data file that cannot be used, or every fault in the graph's names, one to a line.
absl::StatusOr<LoadedModel> ReadModel(const std::filesystem::path& path, const ReadOptions& options = {});

// `bytes` is a uint8 tensor that holds a model file. Its large tensors are not copied. There are no files.
absl::StatusOr<LoadedModel> ReadModelBytes(const TensorPtr& bytes, const Weights& weights = {});

struct NamedTensor {
  std::string name;
  TensorPtr tensor;
};

// A serialized TensorProto, as in the test_data_set folders of ONNX's models.
absl::StatusOr<NamedTensor> ReadTensorFile(const std::filesystem::path& path);

struct WriteOptions {
  // The files that the model was read from. None is harmed, unless the output is that very model.
  std::vector<ModelFile> sources;
  // Called now and then, from one thread at a time, last just before the output is replaced. Returning false cancels.
  std::function<bool(int64_t done_bytes, int64_t total_bytes)> progress;
};

// Gives values unique names, and writes the model as model.storage says, creating folders as needed. Whatever happens,
// `path` holds the whole old model or the whole new one. Returns the model file, then its data files.
absl::StatusOr<std::vector<ModelFile>> WriteModel(Model& model, const std::filesystem::path& path,
                                                  const WriteOptions& options = {});

// The model file with all tensors inline, as a uint8 tensor that reads them when it is read.
absl::StatusOr<TensorPtr> SerializeModel(Model& model);

// A tensor's bytes, kept alive by the pointer: where they are in memory, or mapped from a file, or else a copy. They
// may be unaligned. Reading a mapping ends the process if another program has since truncated the file.
absl::StatusOr<std::shared_ptr<const std::byte>> ViewBytes(const TensorPtr& tensor);

// ONNX's text syntax. A tensor above 1 KiB is not read, and is printed as a reference to external data.
absl::StatusOr<std::unique_ptr<Model>> ParseModelText(std::string_view text);
absl::StatusOr<std::string> PrintModelText(Model& model);

}  // namespace ortopt
