#include "io/file_image.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "graph/lazy_tensor.h"
#include "graph/parallel.h"
#include "io/source_file.h"

namespace ortopt {
namespace {

using Piece = FileImage::Piece;

// Smaller lazy pieces are read like stored ones.
constexpr int64_t kMinComputedBytes = 128 << 10;
// Each write fills one aligned window of the file. The kernel then caches it in large folios, which takes a third less
// time than its own copy_file_range, and one thread reads while another writes.
constexpr int64_t kWindowBytes = 1 << 20;
constexpr int64_t kJobBytes = 8 * kWindowBytes;

struct Job {
  const OutputFile* file;
  std::span<const Piece> pieces;
  int64_t begin = 0;  // The range of the file to fill from them,
  int64_t end = 0;
  std::optional<int64_t> part;  // or else the part of the one lazy piece to compute.
};

int64_t EndOf(const Piece& piece) { return piece.offset + piece.size; }
int64_t NextMultiple(int64_t position, int64_t step) { return (position / step + 1) * step; }

// Fills `out` with what the file holds from `offset` on.
absl::Status ReadPieces(std::span<const Piece> pieces, int64_t offset, std::span<std::byte> out) {
  const int64_t end = offset + std::ssize(out);
  SmallTensorReader reader;
  int64_t filled = 0;
  auto piece = std::ranges::partition_point(pieces, [&](const Piece& p) { return EndOf(p) <= offset; });
  for (; piece != pieces.end() && piece->offset < end; ++piece) {
    const int64_t start = std::max(offset, piece->offset);
    std::ranges::fill(out.first(start - offset).subspan(filled), std::byte{0});
    filled = std::min(end, EndOf(*piece)) - offset;
    const std::span<std::byte> part = out.first(filled).subspan(start - offset);
    ABSL_RETURN_IF_ERROR(reader.Read(*piece->tensor, piece->from + start - piece->offset, part));
  }
  std::ranges::fill(out.subspan(filled), std::byte{0});
  return absl::OkStatus();
}

bool IsStored(const Tensor& tensor) {
  const Tensor* origin = FindOrigin(tensor).first;
  return origin->data() || dynamic_cast<const SourceFile*>(origin);
}

bool IsComputed(const Piece& piece) { return piece.size >= kMinComputedBytes && !IsStored(*piece.tensor); }

void AddJobs(const OutputFile& file, std::vector<Job>& jobs) {
  // A large stored piece stands alone too, so that its blocks can be shared.
  const auto stands_alone = [](const Piece& piece) { return piece.size >= kJobBytes || IsComputed(piece); };
  for (std::span<const Piece> rest = file.image.pieces; !rest.empty();) {
    const std::span<const Piece> run =
        rest.first(std::max<size_t>(std::ranges::find_if(rest, stands_alone) - rest.begin(), 1));
    rest = rest.subspan(run.size());
    if (IsComputed(run.front())) {
      for (int64_t part = 0; part < CountPieces(*run.front().tensor); ++part) jobs.push_back({&file, run, 0, 0, part});
      continue;
    }
    const int64_t end = rest.empty() ? file.image.size : rest.front().offset;
    for (int64_t begin = run.front().offset; begin < end; begin = jobs.back().end) {
      jobs.push_back({&file, run, begin, std::min(NextMultiple(begin, kJobBytes), end)});
    }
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
    ABSL_RETURN_IF_ERROR(job.part ? Compute(job.pieces.front(), *job.part) : Copy(job));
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

  absl::Status Copy(const Job& job) {
    ABSL_ASSIGN_OR_RETURN(written_bytes_, ShareBlocks(job));
    const auto buffer = std::make_unique_for_overwrite<std::byte[]>(std::min(kWindowBytes, job.end - job.begin));
    for (int64_t at = job.begin + written_bytes_; at < job.end; at = NextMultiple(at, kWindowBytes)) {
      const std::span window(buffer.get(), std::min(NextMultiple(at, kWindowBytes), job.end) - at);
      ABSL_RETURN_IF_ERROR(ReadPieces(job.pieces, at, window));
      ABSL_RETURN_IF_ERROR(Write(at, window));
    }
    return absl::OkStatus();
  }

  // Returns how many of the job's first bytes need no copy.
  absl::StatusOr<int64_t> ShareBlocks(const Job& job) {
    const Piece& piece = job.pieces.front();
    const auto [origin, origin_offset] = FindOrigin(*piece.tensor);
    const auto* source = dynamic_cast<const SourceFile*>(origin);
    if (!source || piece.size < kJobBytes) return 0;
    const int64_t from = origin_offset + piece.from + job.begin - piece.offset;
    return source->ShareBlocks(from, std::min(job.end, EndOf(piece)) - job.begin, fd_.get(), job.begin);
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
};

class ImageTensor final : public Tensor {
 public:
  explicit ImageTensor(FileImage image) : Tensor(DType::kUint8, {image.size}), pieces_(std::move(image.pieces)) {}

  absl::Status Read(int64_t offset, std::span<std::byte> out) const override {
    return ReadPieces(pieces_, offset, out);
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
  }
  for (const Job& job : jobs) total_bytes += job.part == 0 ? job.pieces.front().size : job.end - job.begin;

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
