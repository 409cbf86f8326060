// Joins a decoder and its twin that takes a cache into one model, in the form that optimum and Transformers.js load:
// an If on the input `use_cache_branch`, with the weights stored once.
#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "io/io.h"

namespace ortopt {

// The result has the inputs of both models and the decoder's outputs. With the cache, an output that only the decoder
// has is empty. Inlines the local functions of both arguments.
absl::StatusOr<std::unique_ptr<Model>> MergeDecoders(Model& decoder, Model& with_cache);

// Reads and merges. The result's weights still lie in the files of both.
absl::StatusOr<LoadedModel> ReadAndMerge(const std::filesystem::path& decoder, const std::filesystem::path& with_cache);

}  // namespace ortopt
