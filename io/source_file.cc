#include "io/source_file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace ortopt {
namespace {

// The descriptors of the files read most lately, for the whole process. A reader shares ownership of its descriptor,
// so one that is evicted stays open until the read is over.
class OpenFiles {
 public:
  static OpenFiles& Get() {
    static absl::NoDestructor<OpenFiles> open_files;
    return *open_files;
  }

  std::shared_ptr<const Descriptor> Find(const SourceFile* file) {
    const std::scoped_lock lock(mutex_);
    const auto entry = std::ranges::find(entries_, file, &Entry::first);
    if (entry == entries_.end()) return nullptr;
    std::rotate(entries_.begin(), entry, entry + 1);
    return entries_.front().second;
  }

  void Add(const SourceFile* file, std::shared_ptr<const Descriptor> descriptor) {
    const std::scoped_lock lock(mutex_);
    if (entries_.size() == kCapacity) entries_.pop_back();
    entries_.emplace(entries_.begin(), file, std::move(descriptor));
  }

  void Remove(const SourceFile* file) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(entries_, [&](const Entry& entry) { return entry.first == file; });
  }

 private:
  using Entry = std::pair<const SourceFile*, std::shared_ptr<const Descriptor>>;
  static constexpr size_t kCapacity = 32;

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

absl::StatusOr<std::shared_ptr<const Descriptor>> OpenForReading(const std::filesystem::path& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // Opening a pipe would otherwise wait.
  if (fd < 0) return FileError("open", path, errno);
  return std::make_shared<const Descriptor>(fd);
}

}  // namespace

absl::Status FileError(std::string_view action, const std::filesystem::path& path, int error_number) {
  return absl::ErrnoToStatus(error_number, absl::StrCat("cannot ", action, " '", path.native(), "'"));
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<std::shared_ptr<const SourceFile>> SourceFile::Open(const std::filesystem::path& path) {
  struct stat status = {};
  if (stat(path.c_str(), &status) != 0) return FileError("open", path, errno);
  if (!S_ISREG(status.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat("'", path.native(), "' is ",
                                                   S_ISDIR(status.st_mode) ? "a folder" : "a pipe, socket or device",
                                                   ", where a regular file is needed"));
  }
  std::error_code error;
  std::filesystem::path absolute = std::filesystem::absolute(path, error);  // The caller may change directory.
  if (error) return FileError("open", path, error.value());
  auto file = std::make_shared<const SourceFile>(std::move(absolute), status);
  ABSL_RETURN_IF_ERROR(file->Acquire().status());
  return file;
}

SourceFile::SourceFile(std::filesystem::path path, const struct stat& status)
    : Tensor(DType::kUint8, {status.st_size}), path_(std::move(path)), status_(status) {}

SourceFile::~SourceFile() { OpenFiles::Get().Remove(this); }

absl::StatusOr<std::shared_ptr<const Descriptor>> SourceFile::Acquire() const {
  if (std::shared_ptr<const Descriptor> descriptor = OpenFiles::Get().Find(this)) return descriptor;
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const Descriptor> descriptor, OpenForReading(path_));
  OpenFiles::Get().Add(this, descriptor);
  return descriptor;
}

absl::Status SourceFile::ChangedError() const {
  return absl::AbortedError(absl::StrCat("'", path_.native(), "' changed after the model was opened. ",
                                         "Wait until nothing else writes to it, and run again"));
}

// Called after reading: if the file is unchanged now, the bytes were those of the file that was opened.
absl::Status SourceFile::CheckUnchanged(const Descriptor& descriptor) const {
  struct stat now = {};
  if (fstat(descriptor.get(), &now) != 0) return FileError("read", path_, errno);
  const bool same = now.st_dev == status_.st_dev && now.st_ino == status_.st_ino && now.st_size == status_.st_size &&
                    now.st_mtim.tv_sec == status_.st_mtim.tv_sec && now.st_mtim.tv_nsec == status_.st_mtim.tv_nsec;
  return same ? absl::OkStatus() : ChangedError();
}

absl::Status SourceFile::Read(int64_t offset, std::span<std::byte> out) const {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Descriptor> descriptor, Acquire());
  while (!out.empty()) {
    const ssize_t count = pread(descriptor->get(), out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError("read", path_, errno);
    if (count == 0) return ChangedError();
    offset += count;
    out = out.subspan(count);
  }
  return CheckUnchanged(*descriptor);
}

absl::StatusOr<int64_t> SourceFile::ShareBlocks(int64_t offset, int64_t size, int out_fd, int64_t out_offset) const {
  size -= size % status_.st_blksize;
  if (size <= 0) return 0;  // To the kernel, 0 means the rest of the file.
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Descriptor> descriptor, Acquire());
  const file_clone_range range{descriptor->get(), static_cast<uint64_t>(offset), static_cast<uint64_t>(size),
                               static_cast<uint64_t>(out_offset)};
  if (ioctl(out_fd, FICLONERANGE, &range) != 0) return 0;
  ABSL_RETURN_IF_ERROR(CheckUnchanged(*descriptor));
  return size;
}

absl::StatusOr<std::shared_ptr<const std::byte>> SourceFile::Map(int64_t offset, int64_t size) const {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Descriptor> descriptor, Acquire());
  ABSL_RETURN_IF_ERROR(offset + size > num_bytes() ? ChangedError() : CheckUnchanged(*descriptor));
  const int64_t skipped = offset % sysconf(_SC_PAGESIZE);
  const size_t length = size + skipped;
  void* pages = mmap(nullptr, length, PROT_READ, MAP_PRIVATE, descriptor->get(), offset - skipped);
  if (pages == MAP_FAILED) return FileError("map", path_, errno);
  return std::shared_ptr<const std::byte>(static_cast<const std::byte*>(pages) + skipped,
                                          [pages, length](const std::byte*) { munmap(pages, length); });
}

TensorPtr ByteTensor(std::string bytes) {
  const int64_t size = std::ssize(bytes);
  return TensorFromBytes(DType::kUint8, {size}, std::move(bytes));
}

std::pair<const Tensor*, int64_t> FindOrigin(const Tensor& tensor) {
  std::pair<const Tensor*, int64_t> origin = {&tensor, 0};
  for (auto link = tensor.alias(); link.first; link = link.first->alias()) {
    origin = {link.first, origin.second + link.second};
  }
  return origin;
}

ReadBuffer::ReadBuffer(const Tensor& source, int64_t read_ahead_bytes)
    : source_(&source), read_ahead_bytes_(read_ahead_bytes) {
  if (source.data()) held_ = std::string_view(reinterpret_cast<const char*>(source.data()), source.num_bytes());
}

absl::StatusOr<std::string_view> ReadBuffer::Refill(int64_t offset, int64_t size) {
  constexpr int64_t kAfterJumpBytes = 512;
  const int64_t available = source_->num_bytes() - offset;
  if (offset < held_offset_ || offset + std::min(size, available) > held_offset_ + std::ssize(held_)) {
    // After a jump over a payload, another is likely to follow.
    const bool jumps = offset > held_offset_ + std::ssize(held_) + kAfterJumpBytes;
    const int64_t ahead = jumps ? std::min(kAfterJumpBytes, read_ahead_bytes_) : read_ahead_bytes_;
    held_ = {};
    const int64_t count = std::min(std::max(size, ahead), available);
    if (std::ssize(storage_) < count) storage_.resize(count);
    ABSL_RETURN_IF_ERROR(source_->Read(offset, std::as_writable_bytes(std::span(storage_).first(count))));
    held_ = std::string_view(storage_).substr(0, count);
    held_offset_ = offset;
  }
  return held_.substr(offset - held_offset_);
}

absl::Status ReadBuffer::Read(int64_t offset, std::span<std::byte> out) {
  if (out.empty()) return absl::OkStatus();
  // The source itself says what is wrong with a range past its end.
  const bool past_end = offset + std::ssize(out) > source_->num_bytes();
  if (past_end || std::ssize(out) >= read_ahead_bytes_ / 2) return source_->Read(offset, out);
  ABSL_ASSIGN_OR_RETURN(const std::string_view bytes, Peek(offset, std::ssize(out)));
  std::memcpy(out.data(), bytes.data(), out.size());
  return absl::OkStatus();
}

absl::Status SmallTensorReader::Read(const Tensor& tensor, int64_t offset, std::span<std::byte> out) {
  const auto [origin, start] = FindOrigin(tensor);
  if (!dynamic_cast<const SourceFile*>(origin)) return tensor.Read(offset, out);
  if (!file_ || &file_->source() != origin) file_.emplace(*origin, 32 << 10);
  return file_->Read(start + offset, out);
}

}  // namespace ortopt
