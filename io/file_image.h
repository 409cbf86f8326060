// What an output file will hold, described without reading any of it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "graph/tensor.h"

namespace ortopt {

struct FileImage {
  // `size` bytes of `tensor`, from `from` on, go to `offset` in the file.
  struct Piece {
    int64_t offset = 0;
    TensorPtr tensor;
    int64_t from = 0;
    int64_t size = 0;
  };

  // The gap that `offset` may leave holds zeros.
  void Put(int64_t offset, const TensorPtr& tensor, int64_t from, int64_t count) {
    if (count > 0) pieces.push_back({offset, tensor, from, count});
    size = offset + count;
  }

  std::vector<Piece> pieces;  // In order.
  int64_t size = 0;
};

// The file's bytes, as a uint8 tensor that reads the pieces when it is read.
TensorPtr AsTensor(FileImage image);

struct OutputFile {
  std::filesystem::path path;   // Where it is written. Nothing may be there yet.
  std::filesystem::path shown;  // What an error calls it.
  FileImage image;
};

// Creates the files, on several threads and in bounded memory. `progress` is as in WriteOptions.
absl::Status WriteFiles(std::span<const OutputFile> files, const std::function<bool(int64_t, int64_t)>& progress);

}  // namespace ortopt
