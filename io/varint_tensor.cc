#include "io/varint_tensor.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"

namespace ortopt {
namespace {

constexpr int64_t kBlockBytes = 16 << 10;

// The field is cut between numbers into blocks, so that any range can be found without decoding what precedes it.
struct Block {
  int64_t file_offset;
  int64_t raw_offset;
};

class VarintTensor final : public Tensor {
 public:
  // The last of `blocks` marks the end.
  VarintTensor(DType dtype, Ints dims, TensorPtr file, std::vector<Block> blocks)
      : Tensor(dtype, std::move(dims)), file_(std::move(file)), blocks_(std::move(blocks)) {}

  int64_t num_bytes() const override { return blocks_.back().raw_offset; }

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    const int width = BytesPerVarint(dtype());
    ReadBuffer bytes(*file_, kBlockBytes);
    std::vector<std::byte> raw;
    for (auto block = std::ranges::upper_bound(blocks_, offset, {}, &Block::raw_offset) - 1; !out.empty(); ++block) {
      ABSL_ASSIGN_OR_RETURN(std::string_view encoded, bytes.Peek(block->file_offset, kBlockBytes));
      const int64_t size = block[1].raw_offset - block->raw_offset;
      raw.resize(size + sizeof(uint64_t));
      for (int64_t at = 0; at < size; at += width) {
        const std::optional<uint64_t> number = TakeVarint(encoded);
        if (!number) return absl::DataLossError("a tensor holds a damaged number. Download the model again");
        std::memcpy(&raw[at], &*number, sizeof(uint64_t));  // The next number overwrites the excess.
      }
      const int64_t skipped = offset - block->raw_offset;
      const int64_t count = std::min(size - skipped, std::ssize(out));
      std::memcpy(out.data(), &raw[skipped], count);
      offset += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  }

 private:
  TensorPtr file_;
  std::vector<Block> blocks_;
};

bool EndsNumber(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

}  // namespace

int BytesPerVarint(DType dtype) { return std::max(BitWidth(dtype) / 8, 1); }

absl::StatusOr<TensorPtr> IndexVarints(DType dtype, Ints dims, TensorPtr file, const WireField& field) {
  ReadBuffer bytes(*file, std::min(16 * kBlockBytes, field.size()));
  std::vector<Block> blocks = {{field.begin, 0}};
  while (blocks.back().file_offset < field.end) {
    const Block last = blocks.back();
    const int64_t size = std::min(kBlockBytes, field.end - last.file_offset);
    ABSL_ASSIGN_OR_RETURN(std::string_view encoded, bytes.Peek(last.file_offset, size));
    encoded = encoded.substr(0, size);
    while (!encoded.empty() && !EndsNumber(encoded.back())) encoded.remove_suffix(1);
    if (encoded.empty()) return absl::DataLossError("it holds a damaged number");
    blocks.push_back({last.file_offset + std::ssize(encoded),
                      last.raw_offset + std::ranges::count_if(encoded, EndsNumber) * BytesPerVarint(dtype)});
  }
  return std::make_shared<VarintTensor>(dtype, std::move(dims), std::move(file), std::move(blocks));
}

}  // namespace ortopt
