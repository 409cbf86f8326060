#include <algorithm>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "graph/tensor_ops.h"
#include "io/io.h"
#include "miniz/miniz.h"
#include "tools/verify/feeds.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxArrayBytes = uint64_t{4} << 30;

// The text between two delimiters after `key`, in the Python dictionary that heads an .npy file.
std::optional<std::string_view> HeaderField(std::string_view header, std::string_view key, char open, char close) {
  const size_t found = header.find(key);
  const size_t start = found == header.npos ? found : header.find(open, found + key.size());
  const size_t end = start == header.npos ? start : header.find(close, start + 1);
  return end == header.npos ? std::nullopt : std::optional(header.substr(start + 1, end - start - 1));
}

std::optional<DType> NumpyType(std::string_view descr) {
  static constexpr std::pair<std::string_view, DType> kTypes[] = {
      {"|b1", DType::kBool},   {"|i1", DType::kInt8},    {"<i2", DType::kInt16},  {"<i4", DType::kInt32},
      {"<i8", DType::kInt64},  {"|u1", DType::kUint8},   {"<u2", DType::kUint16}, {"<u4", DType::kUint32},
      {"<u8", DType::kUint64}, {"<f2", DType::kFloat16}, {"<f4", DType::kFloat},  {"<f8", DType::kDouble}};
  const auto found = std::ranges::find(kTypes, descr, &std::pair<std::string_view, DType>::first);
  return found == std::end(kTypes) ? std::nullopt : std::optional(found->second);
}

absl::StatusOr<TensorPtr> ParseNpy(std::string_view bytes) {
  const absl::Status damaged = absl::InvalidArgumentError("is not a whole NumPy array");
  if (!absl::ConsumePrefix(&bytes, "\x93NUMPY") || bytes.size() < 6) return damaged;
  const size_t length_bytes = bytes[0] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, bytes.data() + 2, length_bytes);
  bytes.remove_prefix(2 + length_bytes);
  const std::string_view header = bytes.substr(0, length);
  bytes.remove_prefix(header.size());
  const auto descr = HeaderField(header, "'descr':", '\'', '\''), shape = HeaderField(header, "'shape':", '(', ')');
  if (!descr || !shape) return damaged;
  const std::optional<DType> dtype = NumpyType(*descr);
  if (!dtype) {
    return absl::InvalidArgumentError(absl::StrCat("has NumPy's type '", *descr,
                                                   "'; only little-endian real numbers and ",
                                                   "booleans are read from .npz files, so use an ONNX test folder"));
  }
  Ints dims;
  for (const std::string_view dim : absl::StrSplit(*shape, ',', absl::SkipWhitespace())) {
    if (!absl::SimpleAtoi(dim, &dims.emplace_back())) return damaged;
  }
  const std::optional<int64_t> count = CountElements(dims);
  if (!count || *count * BitWidth(*dtype) / 8 != std::ssize(bytes)) return damaged;
  if (!absl::StrContains(header, "'fortran_order': True")) return TensorFromBytes(*dtype, dims, std::string(bytes));
  Ints reversal;
  for (int64_t axis = std::ssize(dims); axis-- > 0;) reversal.push_back(axis);
  return Transposed(TensorFromBytes(*dtype, {dims.rbegin(), dims.rend()}, std::string(bytes)), reversal);
}

absl::StatusOr<Feed> ReadNpz(const fs::path& path) {
  mz_zip_archive zip{};
  const absl::Cleanup close = [&] { mz_zip_reader_end(&zip); };
  const auto failure = [&] {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), ": cannot be read as an .npz file (",
                                                   mz_zip_get_error_string(mz_zip_get_last_error(&zip)),
                                                   "); write it with numpy.savez(file, name=array, ...)"));
  };
  if (!mz_zip_reader_init_file(&zip, path.c_str(), 0)) return failure();
  Feed feed{path.string()};
  for (mz_uint i = 0; i < mz_zip_reader_get_num_files(&zip); ++i) {
    mz_zip_archive_file_stat entry;
    if (!mz_zip_reader_file_stat(&zip, i, &entry)) return failure();
    const std::string name(absl::StripSuffix(entry.m_filename, ".npy"));
    const std::string place = absl::StrCat(path.string(), ": '", name, "' ");
    if (entry.m_uncomp_size > kMaxArrayBytes) return absl::InvalidArgumentError(place + "is above the limit of 4 GiB");
    std::string bytes(entry.m_uncomp_size, '\0');
    if (!mz_zip_reader_extract_to_mem(&zip, i, bytes.data(), bytes.size(), 0)) return failure();
    const absl::StatusOr<TensorPtr> tensor = ParseNpy(bytes);
    if (!tensor.ok()) return absl::InvalidArgumentError(absl::StrCat(place, tensor.status().message()));
    feed.tensors[name] = *tensor;
  }
  return feed;
}

bool HasInput(const fs::path& folder, size_t index) {
  std::error_code ignored;
  return fs::exists(folder / absl::StrCat("input_", index, ".pb"), ignored);
}

// A tensor goes to the input of its name, or else to the one in its position.
absl::StatusOr<Feed> ReadTestFolder(const fs::path& folder, const Model& model) {
  const std::vector<Value*> required = RequiredInputs(model);
  Feed feed{folder.string()};
  for (size_t i = 0; HasInput(folder, i); ++i) {
    ABSL_ASSIGN_OR_RETURN(auto named, ReadTensorFile(folder / absl::StrCat("input_", i, ".pb")));
    auto& [name, tensor] = named;
    if (!tensor->strings()) {  // The runtime's process must not need the reader's locks.
      ABSL_ASSIGN_OR_RETURN(std::string bytes, ReadBytes(*tensor));
      tensor = TensorFromBytes(tensor->dtype(), tensor->dims(), std::move(bytes));
    }
    const bool known = std::ranges::count(model.graph().inputs(), name, &Value::name) > 0;
    feed.tensors[known || i >= required.size() ? name : required[i]->name] = tensor;
  }
  return feed;
}

}  // namespace

std::vector<Value*> RequiredInputs(const Model& model) {
  std::vector<Value*> inputs;
  for (Value* input : model.graph().inputs()) {
    if (!input->initializer() && !input->sparse_initializer) inputs.push_back(input);
  }
  return inputs;
}

absl::StatusOr<std::vector<Feed>> ReadFeeds(const fs::path& path, const Model& model) {
  std::error_code error;
  std::vector<fs::path> sources;
  if (!fs::is_directory(path, error) || HasInput(path, 0)) {
    sources.push_back(path);
  } else {
    for (fs::directory_iterator entry(path, error); !error && entry != fs::end(entry); entry.increment(error)) {
      if (entry->path().extension() == ".npz" || HasInput(entry->path(), 0)) sources.push_back(entry->path());
    }
    std::ranges::sort(sources);
  }
  if (error) return absl::NotFoundError(absl::StrCat(path.string(), ": cannot read the inputs: ", error.message()));
  if (sources.empty()) {
    return absl::NotFoundError(absl::StrCat(path.string(), ": holds no .npz file and no test folder with input_0.pb"));
  }
  std::vector<Feed> feeds;
  for (const fs::path& source : sources) {
    ABSL_ASSIGN_OR_RETURN(feeds.emplace_back(), HasInput(source, 0) ? ReadTestFolder(source, model) : ReadNpz(source));
  }
  return feeds;
}

}  // namespace ortopt
