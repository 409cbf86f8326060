// Files that are being read, seen as tensors of bytes, and tensors that lie in them.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "graph/tensor.h"

namespace ortopt {

// "cannot <action> '<path>': <what errno says>"
absl::Status FileError(std::string_view action, const std::filesystem::path& path, int error_number);

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(other.Release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept { return std::swap(fd_, other.fd_), *this; }
  ~Descriptor();

  int get() const { return fd_; }
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_;
};

// Only a few source files are open at any time; the others are opened again when they are read. Every read fails if
// the file is no longer as it was found.
class SourceFile final : public Tensor {
 public:
  static absl::StatusOr<std::shared_ptr<const SourceFile>> Open(const std::filesystem::path& path);

  SourceFile(std::filesystem::path path, const struct stat& status);
  ~SourceFile() override;

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override;

  // Lets another file share the blocks of a range instead of copying them, and returns how many bytes it now shares.
  // That is 0 unless both offsets are aligned, on a file system such as XFS or Btrfs.
  absl::StatusOr<int64_t> ShareBlocks(int64_t offset, int64_t size, int out_fd, int64_t out_offset) const;

  // A read-only mapping, which lasts as long as the pointer.
  absl::StatusOr<std::shared_ptr<const std::byte>> Map(int64_t offset, int64_t size) const;

 private:
  absl::StatusOr<std::shared_ptr<const Descriptor>> Acquire() const;
  absl::Status CheckUnchanged(const Descriptor& descriptor) const;
  absl::Status ChangedError() const;

  std::filesystem::path path_;
  struct stat status_;
};

// A run of the bytes of `whole`. The size is given because that of an unknown element type cannot be worked out.
class RangeTensor : public Tensor {
 public:
  RangeTensor(DType dtype, Ints dims, TensorPtr whole, int64_t offset, int64_t size)
      : Tensor(dtype, std::move(dims)), whole_(std::move(whole)), offset_(offset), size_(size) {}

  int64_t num_bytes() const override { return size_; }
  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    return whole_->Read(offset_ + offset, out);
  }
  std::pair<const Tensor*, int64_t> alias() const override { return {whole_.get(), offset_}; }

 private:
  TensorPtr whole_;
  int64_t offset_;
  int64_t size_;
};

// A tensor of an element type that we do not know, kept in typed fields. Its bytes are those fields, in wire format.
class UndecodedTensor final : public RangeTensor {
 public:
  using RangeTensor::RangeTensor;
};

// A tensor of uint8.
TensorPtr ByteTensor(std::string bytes);

// Follows Tensor::alias() to its end.
std::pair<const Tensor*, int64_t> FindOrigin(const Tensor& tensor);

// Serves many small reads that lie close together with few large ones.
class ReadBuffer {
 public:
  explicit ReadBuffer(const Tensor& source, int64_t read_ahead_bytes = 16 << 10);

  const Tensor& source() const { return *source_; }
  // The bytes from `offset` on that need no reading, perhaps none. Valid until the next call.
  std::string_view HeldFrom(int64_t offset) const {
    const int64_t start = offset - held_offset_;
    return start < 0 || start > std::ssize(held_) ? std::string_view() : held_.substr(start);
  }
  // The same, but at least `size` of them, or as many as the source has.
  absl::StatusOr<std::string_view> Peek(int64_t offset, int64_t size) {
    const std::string_view held = HeldFrom(offset);
    return std::ssize(held) < size ? Refill(offset, size) : held;
  }
  absl::Status Read(int64_t offset, std::span<std::byte> out);

 private:
  absl::StatusOr<std::string_view> Refill(int64_t offset, int64_t size);

  const Tensor* source_;
  int64_t read_ahead_bytes_;
  std::string storage_;
  std::string_view held_;
  int64_t held_offset_ = 0;
};

// Reads small tensors that are neighbours in a file without a system call for each. Any other tensor is simply read.
class SmallTensorReader {
 public:
  absl::Status Read(const Tensor& tensor, int64_t offset, std::span<std::byte> out);

 private:
  std::optional<ReadBuffer> file_;
};

}  // namespace ortopt
