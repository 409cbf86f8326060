// Recognises the files that people have in hand when they think that they have a model or its weights.
#pragma once

#include <optional>
#include <string>

#include "graph/tensor.h"

namespace ortopt {

// Each gives what the file is and what to do about it, to follow "is": "empty. Download or export it again".

// What a download leaves in place of any file: nothing, a Git LFS pointer, a web page.
std::optional<std::string> DescribeFailedDownload(const Tensor& file);
// Those, and other formats for models.
std::optional<std::string> DescribeForeignFile(const Tensor& file);

}  // namespace ortopt
