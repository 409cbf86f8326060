#include "tools/verify/onnx_runtime.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <memory>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;

// What the child tells the parent: a file of length-prefixed strings.
class Channel {
 public:
  bool ok() const { return file_ != nullptr; }
  void Flush() { std::fflush(file_.get()); }
  void Rewind() { std::rewind(file_.get()); }

  void Put(std::string_view bytes) {
    const size_t size = bytes.size();
    std::fwrite(&size, sizeof size, 1, file_.get());
    std::fwrite(bytes.data(), 1, size, file_.get());
  }

  // An error where the child wrote no more.
  absl::StatusOr<std::string> Get() {
    size_t size = 0;
    if (std::fread(&size, sizeof size, 1, file_.get()) != 1) return absl::UnavailableError(ending);
    std::string bytes(size, '\0');
    if (std::fread(bytes.data(), 1, size, file_.get()) != size) return absl::UnavailableError(ending);
    return bytes;
  }

  void PutStatus(const absl::Status& status) { Put(status.message()), Flush(); }
  absl::Status GetStatus() {
    ABSL_ASSIGN_OR_RETURN(const std::string error, Get());
    return error.empty() ? absl::OkStatus() : absl::FailedPreconditionError(error);
  }

  // The header is the type, then the dimensions. The elements follow: their bytes, or each string.
  void PutHeader(std::string_view name, int dtype, Ints dims) {
    dims.insert(dims.begin(), dtype);
    Put({reinterpret_cast<const char*>(dims.data()), dims.size() * sizeof(int64_t)});
    Put(name);
  }
  void EndTensors() { Put(""); }

  absl::StatusOr<Tensors> GetTensors() {
    for (Tensors tensors;;) {
      ABSL_ASSIGN_OR_RETURN(const std::string header, Get());
      if (header.empty()) return tensors;
      ABSL_ASSIGN_OR_RETURN(const std::string name, Get());
      Ints numbers(header.size() / sizeof(int64_t));
      std::memcpy(numbers.data(), header.data(), header.size());
      ABSL_ASSIGN_OR_RETURN(tensors[name],
                            GetElements(static_cast<DType>(numbers[0]), {numbers.begin() + 1, numbers.end()}));
    }
  }

  std::string ending = "the outputs could not be stored; is the temporary folder full?";

 private:
  absl::StatusOr<TensorPtr> GetElements(DType dtype, const Ints& dims) {
    if (dtype != DType::kString) {
      ABSL_ASSIGN_OR_RETURN(std::string bytes, Get());
      return TensorFromBytes(dtype, dims, std::move(bytes));
    }
    std::vector<std::string> strings(*CountElements(dims));
    for (std::string& element : strings) {
      ABSL_ASSIGN_OR_RETURN(element, Get());
    }
    return TensorFromStrings(dims, std::move(strings));
  }

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{std::tmpfile(), std::fclose};
};

constexpr uint32_t kApiVersion = 10;

// Places in the runtime's table of functions, the struct OrtApi, which only grows at its end.
enum class Ort {
  kGetErrorMessage = 2,
  kCreateEnv = 3,
  kCreateSession = 7,
  kRun = 9,
  kCreateSessionOptions = 10,
  kSetSessionGraphOptimizationLevel = 23,
  kSessionGetOutputCount = 31,
  kSessionGetOutputName = 37,
  kCreateTensorAsOrtValue = 48,
  kGetTensorMutableData = 51,
  kFillStringTensor = 52,
  kGetStringTensorDataLength = 53,
  kGetStringTensorContent = 54,
  kGetTensorElementType = 60,
  kGetDimensionsCount = 61,
  kGetDimensions = 62,
  kGetTensorTypeAndShape = 65,
  kGetValueType = 67,
  kGetAllocatorWithDefaultOptions = 78,
  kGetValue = 80,
  kGetValueCount = 81,
  kHasValue = 192,
};

// Lives in the child, which ends without releasing anything.
class Session {
 public:
  // Returns the runtime's version.
  absl::StatusOr<std::string> Open(const fs::path& library) {
    struct ApiBase {
      void* const* (*get_api)(uint32_t version);
      const char* (*get_version_string)();
    };
    setenv("ORT_DISABLE_TELEMETRY", "1", /*overwrite=*/1);
    void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = handle ? dlsym(handle, "OrtGetApiBase") : nullptr;
    if (!entry) return absl::NotFoundError(dlerror());
    const ApiBase* base = reinterpret_cast<const ApiBase* (*)()>(entry)();
    api_ = base->get_api(kApiVersion);
    if (!api_) return absl::NotFoundError("it is too old");
    return base->get_version_string();
  }

  absl::Status Load(const fs::path& model) {
    constexpr int kLogOnlyFatal = 4, kDisableAll = 0;
    void *env = nullptr, *options = nullptr;
    ABSL_RETURN_IF_ERROR(Call(Ort::kCreateEnv, kLogOnlyFatal, "ortopt", &env));
    ABSL_RETURN_IF_ERROR(Call(Ort::kGetAllocatorWithDefaultOptions, &allocator_));
    ABSL_RETURN_IF_ERROR(Call(Ort::kCreateSessionOptions, &options));
    ABSL_RETURN_IF_ERROR(Call(Ort::kSetSessionGraphOptimizationLevel, options, kDisableAll));
    ABSL_RETURN_IF_ERROR(Call(Ort::kCreateSession, env, model.c_str(), options, &session_));
    size_t count = 0;
    ABSL_RETURN_IF_ERROR(Call(Ort::kSessionGetOutputCount, session_, &count));
    output_names_.resize(count);
    for (size_t i = 0; i < count; ++i) {
      ABSL_RETURN_IF_ERROR(Call(Ort::kSessionGetOutputName, session_, i, allocator_, &output_names_[i]));
    }
    return absl::OkStatus();
  }

  absl::Status Run(const Tensors& feed, Channel& channel) const {
    std::vector<const char*> names;
    std::vector<void*> inputs, outputs(output_names_.size());
    for (const auto& [name, tensor] : feed) {
      names.push_back(name.c_str());
      ABSL_ASSIGN_OR_RETURN(inputs.emplace_back(), MakeValue(*tensor));
    }
    ABSL_RETURN_IF_ERROR(Call(Ort::kRun, session_, static_cast<void*>(nullptr), names.data(), inputs.data(),
                              inputs.size(), output_names_.data(), outputs.size(), outputs.data()));
    for (size_t i = 0; i < outputs.size(); ++i) ABSL_RETURN_IF_ERROR(Send(output_names_[i], outputs[i], channel));
    return absl::OkStatus();
  }

 private:
  // Each argument must have the size of its parameter in the C API.
  template <typename... Args>
  absl::Status Call(Ort function, Args... args) const {
    void* status = reinterpret_cast<void* (*)(Args...)>(api_[static_cast<int>(function)])(args...);
    if (!status) return absl::OkStatus();
    const auto message = reinterpret_cast<const char* (*)(void*)>(api_[static_cast<int>(Ort::kGetErrorMessage)]);
    const std::string_view text = absl::StripAsciiWhitespace(message(status));
    return absl::FailedPreconditionError(text.empty() ? "an error with no message" : text);
  }

  absl::StatusOr<void*> MakeValue(const Tensor& tensor) const {
    void* value = nullptr;
    ABSL_RETURN_IF_ERROR(Call(Ort::kCreateTensorAsOrtValue, allocator_, tensor.dims().data(), tensor.dims().size(),
                              static_cast<int>(tensor.dtype()), &value));
    if (tensor.num_elements() == 0) return value;
    if (tensor.strings()) {
      std::vector<const char*> strings;
      for (const std::string& element : *tensor.strings()) strings.push_back(element.c_str());
      ABSL_RETURN_IF_ERROR(Call(Ort::kFillStringTensor, value, strings.data(), strings.size()));
      return value;
    }
    std::byte* data = nullptr;
    ABSL_RETURN_IF_ERROR(Call(Ort::kGetTensorMutableData, value, &data));
    ABSL_RETURN_IF_ERROR(tensor.Read(0, {data, static_cast<size_t>(tensor.num_bytes())}));
    return value;
  }

  absl::Status Send(const std::string& name, void* value, Channel& channel) const {
    constexpr int kTensor = 1;
    int present = 0, kind = 0;
    ABSL_RETURN_IF_ERROR(Call(Ort::kHasValue, value, &present));
    if (!present) {
      channel.PutHeader(name + "[none]", static_cast<int>(DType::kBool), {0});
      channel.Put("");
      return absl::OkStatus();
    }
    ABSL_RETURN_IF_ERROR(Call(Ort::kGetValueType, value, &kind));
    if (kind == kTensor) return SendTensor(name, value, channel);
    size_t count = 0;
    ABSL_RETURN_IF_ERROR(Call(Ort::kGetValueCount, value, &count));
    for (int i = 0; i < static_cast<int>(count); ++i) {
      void* part = nullptr;
      ABSL_RETURN_IF_ERROR(Call(Ort::kGetValue, value, i, allocator_, &part));
      ABSL_RETURN_IF_ERROR(Send(absl::StrCat(name, "[", i, "]"), part, channel));
    }
    return absl::OkStatus();
  }

  absl::Status SendTensor(const std::string& name, void* value, Channel& channel) const {
    void* info = nullptr;
    int dtype = 0;
    size_t rank = 0;
    ABSL_RETURN_IF_ERROR(Call(Ort::kGetTensorTypeAndShape, value, &info));
    ABSL_RETURN_IF_ERROR(Call(Ort::kGetTensorElementType, info, &dtype));
    ABSL_RETURN_IF_ERROR(Call(Ort::kGetDimensionsCount, info, &rank));
    Ints dims(rank);
    ABSL_RETURN_IF_ERROR(Call(Ort::kGetDimensions, info, dims.data(), rank));
    const auto count = static_cast<size_t>(*CountElements(dims));
    if (static_cast<DType>(dtype) != DType::kString) {
      char* data = nullptr;
      ABSL_RETURN_IF_ERROR(Call(Ort::kGetTensorMutableData, value, &data));
      channel.PutHeader(name, dtype, dims);
      channel.Put({data, (count * BitWidth(static_cast<DType>(dtype)) + 7) / 8});
      return absl::OkStatus();
    }
    size_t length = 0;
    ABSL_RETURN_IF_ERROR(Call(Ort::kGetStringTensorDataLength, value, &length));
    std::string text(length, '\0');
    std::vector<size_t> starts(count + 1, length);
    ABSL_RETURN_IF_ERROR(Call(Ort::kGetStringTensorContent, value, text.data(), length, starts.data(), count));
    channel.PutHeader(name, dtype, dims);
    for (size_t i = 0; i < count; ++i) channel.Put(std::string_view(text).substr(starts[i], starts[i + 1] - starts[i]));
    return absl::OkStatus();
  }

  void* const* api_ = nullptr;
  void* allocator_ = nullptr;
  void* session_ = nullptr;
  std::vector<char*> output_names_;
};

// Runs `work` in a child, and leaves `channel` ready to read. A child that crashes or is stopped only ends the channel.
absl::Status RunInChild(absl::FunctionRef<void()> work, Channel& channel, int timeout_seconds,
                        const ProgressCallback& progress) {
  const pid_t child = channel.ok() ? fork() : -1;
  if (child < 0) return absl::ErrnoToStatus(errno, "cannot start a process for ONNX Runtime");
  if (child == 0) {
    const absl::Cleanup never_return = [] { _exit(0); };
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(open("/dev/null", O_WRONLY), stream);
    work();
    channel.Flush();
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(timeout_seconds);
  int status = 0;
  bool cancelled = false, late = false;
  while (waitpid(child, &status, WNOHANG) == 0) {
    cancelled |= progress && !progress({.stage = "verifying", .needs_clean_up = true});
    late = std::chrono::steady_clock::now() > deadline;
    if (cancelled || late) kill(child, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  if (cancelled) return absl::CancelledError("cancelled");
  if (WIFSIGNALED(status)) {
    channel.ending = late ? absl::StrCat("ONNX Runtime gave no answer in ", timeout_seconds, " s; see --timeout")
                          : absl::StrCat("ONNX Runtime crashed: ", strsignal(WTERMSIG(status)));
  }
  channel.Rewind();
  return absl::OkStatus();
}

// The library in a Python or conda environment; empty if there is none.
fs::path LibraryIn(const fs::path& prefix) {
  std::string escaped;
  for (const char c : prefix.string()) {
    absl::StrAppend(&escaped, std::strchr("*?[\\", c) ? "\\" : "", std::string(1, c));
  }
  for (const char* pattern :
       {"/lib/python3*/site-packages/onnxruntime/capi/libonnxruntime.so*", "/lib/libonnxruntime.so*"}) {
    glob_t found{};
    const absl::Cleanup release = [&] { globfree(&found); };
    if (glob((escaped + pattern).c_str(), 0, nullptr, &found) == 0) return found.gl_pathv[0];
  }
  return {};
}

fs::path ChooseLibrary(fs::path given) {
  std::error_code ignored;
  if (const char* variable = std::getenv("ORTOPT_ONNXRUNTIME"); variable && given.empty()) given = variable;
  if (!given.empty()) {
    const fs::path inside = fs::is_directory(given, ignored) ? LibraryIn(given) : fs::path();
    return fs::absolute(inside.empty() ? given : inside, ignored);
  }
  std::vector<fs::path> prefixes;
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const char* prefix = std::getenv(name); prefix && *prefix) prefixes.emplace_back(prefix);
  }
  const fs::path home = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  prefixes.push_back(home.filename() == "build" ? home.parent_path() / ".venv" : home);
  for (const fs::path& prefix : prefixes) {
    if (fs::path library = LibraryIn(prefix); !library.empty()) return library;
  }
  return "libonnxruntime.so.1";
}

}  // namespace

absl::StatusOr<OnnxRuntime> OnnxRuntime::Find(const fs::path& library, int timeout_seconds, ProgressCallback progress) {
  OnnxRuntime runtime;
  runtime.library_ = ChooseLibrary(library);
  runtime.timeout_seconds_ = timeout_seconds;
  runtime.progress_ = std::move(progress);
  Channel channel;
  const auto probe = [&] {
    const absl::StatusOr<std::string> version = Session().Open(runtime.library_);
    channel.PutStatus(version.status());
    channel.Put(version.value_or(""));
  };
  ABSL_RETURN_IF_ERROR(RunInChild(probe, channel, timeout_seconds, nullptr));
  if (const absl::Status status = channel.GetStatus(); !status.ok()) {
    return absl::NotFoundError(
        absl::StrCat("verifying needs ONNX Runtime's library, which did not load: ", status.message(),
                     ". Install it with `pip install onnxruntime` (1.19 or later) in the "
                     "active environment, or name a libonnxruntime.so with --runtime"));
  }
  ABSL_ASSIGN_OR_RETURN(runtime.version_, channel.Get());
  return runtime;
}

absl::StatusOr<std::vector<absl::StatusOr<Tensors>>> OnnxRuntime::Run(const fs::path& model,
                                                                      std::span<const Feed> feeds) const {
  Channel channel;
  const auto work = [&] {
    Session session;
    absl::Status loaded = session.Open(library_).status();
    if (loaded.ok()) loaded = session.Load(model);
    channel.PutStatus(loaded);
    for (size_t i = 0; loaded.ok() && i < feeds.size(); ++i) {
      const absl::Status status = session.Run(feeds[i].tensors, channel);
      channel.EndTensors();
      channel.PutStatus(status);
    }
  };
  ABSL_RETURN_IF_ERROR(RunInChild(work, channel, timeout_seconds_, progress_));
  ABSL_RETURN_IF_ERROR(channel.GetStatus());
  std::vector<absl::StatusOr<Tensors>> results;
  for (size_t i = 0; i < feeds.size(); ++i) {
    results.push_back(channel.GetTensors());
    if (const absl::Status status = channel.GetStatus(); !status.ok()) results.back() = status;
  }
  return results;
}

}  // namespace ortopt
