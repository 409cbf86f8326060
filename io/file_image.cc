#include "io/file_image.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <utility>

#include "absl/status/status_macros.h"
#include "graph/lazy_tensor.h"
#include "graph/parallel.h"
#include "io/source_file.h"

namespace ortopt {
namespace {

using Piece = FileImage::Piece;

// Smaller pieces are gathered in a buffer and written together.
constexpr int64_t kMinLonePieceBytes = 128 << 10;
constexpr int64_t kBufferBytes = 1 << 20;
// Between two reports of progress.
constexpr int64_t kCopyBytes = 32 << 20;

struct Job {
  enum class Kind : uint8_t { kGather, kCopy, kCompute };
  Kind kind;
  const OutputFile* file;
  std::span<const Piece> pieces;  // One, except for kGather.
  int64_t part = 0;               // Of that one.
};

bool IsStored(const Tensor& tensor) {
  const Tensor* origin = FindOrigin(tensor).first;
  return origin->data() || dynamic_cast<const SourceFile*>(origin);
}

void AddJobs(const OutputFile& file, std::vector<Job>& jobs) {
  for (std::span<const Piece> rest = file.image.pieces; !rest.empty();) {
    const Piece& first = rest.front();
    size_t count = 1;
    if (first.size < kMinLonePieceBytes) {
      while (count < rest.size() && rest[count].size < kMinLonePieceBytes &&
             rest[count].offset + rest[count].size - first.offset <= kBufferBytes) {
        ++count;
      }
      jobs.push_back({Job::Kind::kGather, &file, rest.first(count)});
    } else {
      const bool stored = IsStored(*first.tensor);
      const int64_t parts = stored ? (first.size + kCopyBytes - 1) / kCopyBytes : CountPieces(*first.tensor);
      for (int64_t part = 0; part < parts; ++part) {
        jobs.push_back({stored ? Job::Kind::kCopy : Job::Kind::kCompute, &file, rest.first(1), part});
      }
    }
    rest = rest.subspan(count);
  }
}

absl::Status CreateFile(const OutputFile& file) {
  // Passing `ulimit -f` would end the process with a signal.
  if (rlimit limit = {}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(file.image.size, limit.rlim_cur)) {
    return FileError("write", file.shown, EFBIG);
  }
  const Descriptor fd(open(file.path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (fd.get() < 0) return FileError("write", file.shown, errno);
  // Reserving the space finds a full disk before the work is done. Not every file system can.
  if (file.image.size > 0 && fallocate(fd.get(), 0, 0, file.image.size) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    return FileError("write", file.shown, errno);
  }
  return absl::OkStatus();
}

// Each job opens its file, so that any number of files needs few descriptors.
class JobRunner {
 public:
  JobRunner(const OutputFile& file, std::mutex& writing) : file_(file), writing_(writing) {}

  // Returns the number of bytes written.
  absl::StatusOr<int64_t> Run(const Job& job) {
    fd_ = Descriptor(open(file_.path.c_str(), O_WRONLY | O_CLOEXEC));
    if (fd_.get() < 0) return FileError("write", file_.shown, errno);
    ABSL_RETURN_IF_ERROR(job.kind == Job::Kind::kGather ? Gather(job.pieces)
                         : job.kind == Job::Kind::kCopy ? Copy(job.pieces.front(), job.part)
                                                        : Compute(job.pieces.front(), job.part));
    if (close(fd_.Release()) != 0) return FileError("write", file_.shown, errno);  // As NFS reports a full disk.
    return written_bytes_;
  }

 private:
  absl::Status Write(int64_t offset, std::span<const std::byte> bytes) {
    const std::scoped_lock lock(writing_);
    while (!bytes.empty()) {
      const ssize_t count = pwrite(fd_.get(), bytes.data(), bytes.size(), offset);
      if (count < 0 && errno == EINTR) continue;
      if (count <= 0) return FileError("write", file_.shown, count < 0 ? errno : ENOSPC);
      offset += count;
      written_bytes_ += count;
      bytes = bytes.subspan(count);
    }
    return absl::OkStatus();
  }

  absl::Status Gather(std::span<const Piece> pieces) {
    const int64_t start = pieces.front().offset;
    buffer_.assign(pieces.back().offset + pieces.back().size - start, std::byte{0});
    SmallTensorReader reader;
    int64_t piece_bytes = 0;
    for (const Piece& piece : pieces) {
      const std::span<std::byte> out = std::span(buffer_).subspan(piece.offset - start, piece.size);
      ABSL_RETURN_IF_ERROR(reader.Read(*piece.tensor, piece.from, out));
      piece_bytes += piece.size;
    }
    ABSL_RETURN_IF_ERROR(Write(start, buffer_));
    written_bytes_ = piece_bytes;  // Padding is not progress.
    return absl::OkStatus();
  }

  absl::Status Copy(const Piece& piece, int64_t part) {
    const auto [origin, origin_offset] = FindOrigin(*piece.tensor);
    const int64_t skipped = part * kCopyBytes;
    const int64_t size = std::min(kCopyBytes, piece.size - skipped);
    const int64_t from = origin_offset + piece.from + skipped;
    const int64_t to = piece.offset + skipped;
    if (origin->data()) return Write(to, std::span(origin->data() + from, size));

    {
      const std::scoped_lock lock(writing_);
      ABSL_ASSIGN_OR_RETURN(written_bytes_, static_cast<const SourceFile*>(origin)->CopyTo(from, size, fd_.get(), to));
    }
    while (written_bytes_ < size) {
      buffer_.resize(std::min(kBufferBytes, size - written_bytes_));
      ABSL_RETURN_IF_ERROR(origin->Read(from + written_bytes_, buffer_));
      ABSL_RETURN_IF_ERROR(Write(to + written_bytes_, buffer_));
    }
    return absl::OkStatus();
  }

  absl::Status Compute(const Piece& piece, int64_t part) {
    return ProducePiece(*piece.tensor, part, [&](int64_t offset, std::span<const std::byte> bytes) {
      return Write(piece.offset + offset, bytes);
    });
  }

  const OutputFile& file_;
  // The kernel lets one thread at a time write to a file. The others would spin there, and slow it by half.
  std::mutex& writing_;
  Descriptor fd_;
  int64_t written_bytes_ = 0;
  std::vector<std::byte> buffer_;
};

class ImageTensor final : public Tensor {
 public:
  explicit ImageTensor(FileImage image) : Tensor(DType::kUint8, {image.size}), pieces_(std::move(image.pieces)) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    std::ranges::fill(out, std::byte{0});
    const int64_t end = offset + std::ssize(out);
    SmallTensorReader reader;
    auto piece = std::ranges::partition_point(pieces_, [&](const Piece& p) { return p.offset + p.size <= offset; });
    for (; piece != pieces_.end() && piece->offset < end; ++piece) {
      const int64_t start = std::max(offset, piece->offset);
      const std::span<std::byte> part = out.subspan(start - offset, std::min(end, piece->offset + piece->size) - start);
      ABSL_RETURN_IF_ERROR(reader.Read(*piece->tensor, piece->from + start - piece->offset, part));
    }
    return absl::OkStatus();
  }

 private:
  std::vector<Piece> pieces_;
};

}  // namespace

TensorPtr AsTensor(FileImage image) { return std::make_shared<ImageTensor>(std::move(image)); }

absl::Status WriteFiles(std::span<const OutputFile> files, const std::function<bool(int64_t, int64_t)>& progress) {
  std::vector<Job> jobs;
  int64_t total_bytes = 0;
  for (const OutputFile& file : files) {
    ABSL_RETURN_IF_ERROR(CreateFile(file));
    AddJobs(file, jobs);
    for (const Piece& piece : file.image.pieces) total_bytes += piece.size;
  }

  std::vector<std::mutex> file_mutexes(files.size());
  std::mutex progress_mutex;
  int64_t done_bytes = 0;
  return ParallelFor(std::ssize(jobs), [&](int64_t index) -> absl::Status {
    const Job& job = jobs[index];
    JobRunner runner(*job.file, file_mutexes[job.file - files.data()]);
    ABSL_ASSIGN_OR_RETURN(const int64_t written_bytes, runner.Run(job));
    const std::scoped_lock lock(progress_mutex);
    done_bytes += written_bytes;
    return !progress || progress(done_bytes, total_bytes) ? absl::OkStatus() : absl::CancelledError("cancelled");
  });
}

}  // namespace ortopt
