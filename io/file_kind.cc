#include "io/file_kind.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace ortopt {
namespace {

using std::string_view_literals::operator""sv;

struct Magic {
  size_t offset;
  std::string_view bytes;
  std::string_view description;
};

constexpr std::string_view kCheckpoint = "a PyTorch checkpoint or another pickle. Export it with torch.onnx.export";

constexpr Magic kMagics[] = {
    {0, "PK\x03\x04", "a zip archive. Unpack it, and give the .onnx file inside"},
    {0, "\x1f\x8b", "a gzip archive. Unpack it, and give the .onnx file inside"},
    {257, "ustar", "a tar archive. Unpack it, and give the .onnx file inside"},
    {0, "\x80\x02", kCheckpoint},
    {0, "\x80\x03", kCheckpoint},
    {0, "\x80\x04", kCheckpoint},
    {0, "\x80\x05", kCheckpoint},
    {4, "ORTM", "in ONNX Runtime's .ort format, not ONNX. Give the .onnx file that it was converted from"},
    {4, "TFL3", "a TensorFlow Lite model. Convert it to ONNX first"},
    {0, "GGUF", "a GGUF file. Export the original model to ONNX first"},
    {0, "\x89HDF", "an HDF5 (Keras) file. Convert it to ONNX first"},
    {5, "\0\0\0{"sv, "a safetensors file, which has weights but no graph. Export the model to ONNX first"},
    {0, "{", "JSON text, not an ONNX model. Give the .onnx file"},
};

// Empty if the file cannot be read, which its reader reports.
std::string ReadHead(const Tensor& file) {
  std::string head(std::min<int64_t>(file.num_bytes(), 512), '\0');
  return file.Read(0, std::as_writable_bytes(std::span(head))).ok() ? head : "";
}

}  // namespace

std::optional<std::string> DescribeFailedDownload(const Tensor& file) {
  if (file.num_bytes() == 0) return "empty. Download or export it again";
  const std::string head = ReadHead(file);
  if (head.starts_with("version https://git-lfs")) {
    return "a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`";
  }
  const std::string_view text = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(head, "\xef\xbb\xbf"));
  for (const std::string_view opening : {"<!doctype html", "<html", "<head", "<?xml"}) {
    if (absl::StartsWithIgnoreCase(text, opening)) {
      return "a web page (HTML or XML), not the file itself. Download it again from a direct link";
    }
  }
  return std::nullopt;
}

std::optional<std::string> DescribeForeignFile(const Tensor& file) {
  if (std::optional<std::string> description = DescribeFailedDownload(file)) return description;
  const std::string head = ReadHead(file);
  if (head.starts_with("PK") && absl::StrContains(head, "data.pkl")) {
    return "a PyTorch checkpoint (a zip archive). Export the model with torch.onnx.export";
  }
  for (const Magic& magic : kMagics) {
    if (head.size() > magic.offset && head.compare(magic.offset, magic.bytes.size(), magic.bytes) == 0) {
      return std::string(magic.description);
    }
  }
  return std::nullopt;
}

}  // namespace ortopt
