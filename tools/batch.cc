#include "tools/batch.h"

#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <mutex>
#include <set>
#include <thread>

#include "absl/algorithm/container.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "io/data_files.h"
#include "passes/stopwatch.h"
#include "tools/files.h"
#include "tools/json.h"
#include "tools/text.h"
#include "tools/version.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;
using State = BatchItem::State;

// What transformers, optimum, diffusers and their kin read. Text files go by their whole name: results get published,
// and a working folder also holds keys, notes and data.
constexpr std::string_view kCompanionNames =
    "added_tokens.json audio_processor_config.json chat_template.json config.json config_sentence_transformers.json "
    "dict.txt entity_vocab.json feature_extractor_config.json genai_config.json generation_config.json merges.txt "
    "model_index.json modules.json normalizer.json ort_config.json preprocessor_config.json processor_config.json "
    "quantization_config.json quantize_config.json scheduler_config.json sentence_bert_config.json "
    "special_tokens_map.json target_vocab.json tekken.json tokenizer.json tokenizer_config.json "
    "video_preprocessor_config.json vocab-src.json vocab-tgt.json vocab.json vocab.txt";
constexpr std::string_view kTokenizerExtensions = ".bpe .codes .jinja .model .spm .tiktoken .vocab";
// A file of these kinds may be missed, so leaving it behind gets a warning.
constexpr std::string_view kTextExtensions = ".json .txt .yaml .yml";

bool IsListed(std::string_view word, std::string_view list) {
  return absl::c_linear_search(absl::StrSplit(list, ' '), word);
}

void WarnOfFilesLeft(std::vector<std::string> names, const fs::path& folder, BatchPlan& plan) {
  constexpr size_t kMaxListed = 10;
  const size_t count = names.size();
  if (count == 0) return;
  names.resize(std::min(count, kMaxListed));
  if (count > kMaxListed) names.push_back(absl::StrCat("and ", count - kMaxListed, " more"));
  plan.warnings.push_back(absl::StrCat(
      folder.string(), ": not copied, being no known config or tokenizer file: ", absl::StrJoin(names, ", ")));
}

fs::path Resolved(const fs::path& path) {
  std::error_code ignored;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path, ignored), ignored);
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

// A link must not bring a private file into the output.
bool StaysInside(const fs::path& file, const fs::path& root) {
  std::error_code ignored;
  const fs::path target = fs::canonical(file, ignored);
  return IsWithin(target, root) || IsCacheBlobFor(target, Resolved(file.parent_path()));
}

absl::Status AddFolder(const fs::path& folder, const fs::path& destination, const fs::path& output, BatchPlan& plan) {
  const fs::path root = Resolved(folder), skipped = Resolved(output);
  std::error_code error, ignored;
  std::set<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    const bool is_folder = entry->is_directory(ignored);
    if (name.starts_with('.') || name == kBatchReportName || (is_folder && Resolved(entry->path()) == skipped)) {
      entry.disable_recursion_pending();
    } else if (!is_folder) {
      files.insert(entry->path());
    } else if (entry->is_symlink(ignored)) {
      plan.warnings.push_back(absl::StrCat(entry->path().string(), " is a link to a folder, and was not followed"));
    }
  }
  if (error) return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot list '", folder.string(), "'"));
  const size_t earlier_models = plan.models.size();
  std::vector<std::string> left;
  for (const fs::path& file : files) {
    const std::string extension = absl::AsciiStrToLower(file.extension().string());
    const FilePair pair{file, destination / file.lexically_relative(folder)};
    if (extension == ".onnx") plan.models.push_back(pair);
    if (!IsListed(file.filename().string(), kCompanionNames) && !IsListed(extension, kTokenizerExtensions)) {
      if (IsListed(extension, kTextExtensions)) left.push_back(file.lexically_relative(folder));
    } else if (fs::is_regular_file(file, ignored) && StaysInside(file, root)) {
      plan.companions.push_back(pair);
    } else {
      plan.warnings.push_back(absl::StrCat(file.string(), " was not copied: it leads to no file inside the folder"));
    }
  }
  WarnOfFilesLeft(std::move(left), folder, plan);
  if (plan.models.size() > earlier_models) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat("the folder '", folder.string(), "' holds no .onnx file"));
}

absl::Status CheckDestinations(const BatchPlan& plan) {
  const auto entry_of = [](const fs::path& file) { return Resolved(file.parent_path() / ".") / file.filename(); };
  std::map<fs::path, const FilePair*> by_output;
  for (const std::vector<FilePair>* list : {&plan.models, &plan.companions}) {
    for (const FilePair& files : *list) {
      const auto [entry, is_new] = by_output.emplace(entry_of(files.output), &files);
      if (is_new) continue;
      return absl::InvalidArgumentError(
          absl::StrFormat("'%s' and '%s' would both become '%s'; give their folders instead",
                          entry->second->input.string(), files.input.string(), files.output.string()));
    }
  }
  for (const auto& [output, files] : by_output) {
    if (!by_output.contains(entry_of(files->input)) && !by_output.contains(Resolved(files->input))) continue;
    return absl::InvalidArgumentError(absl::StrCat("the batch would overwrite its input '", files->input.string(),
                                                   "'; choose another output folder"));
  }
  return absl::OkStatus();
}

// Changes whenever the file is written or replaced; empty if it is missing.
std::string Signature(const fs::path& file) {
  struct stat status;
  if (stat(file.c_str(), &status) != 0) return "";
  return absl::StrCat(status.st_ino, " ", status.st_size, " ", status.st_mtim.tv_sec, ".", status.st_mtim.tv_nsec);
}

// A stamp is fields with zero bytes between: the key, the warnings, the four counts, then each file with its signature.
constexpr size_t kStampHeaderFields = 6;
constexpr std::string_view kSeparator("\0", 1);

fs::path StampPath(const fs::path& output) {
  return output.parent_path() / ".ortopt" / (output.filename().string() + ".stamp");
}

void AddFiles(const std::vector<fs::path>& files, std::vector<std::string>& fields) {
  std::error_code ignored;
  for (const fs::path& file : files) fields.insert(fields.end(), {fs::absolute(file, ignored), Signature(file)});
}

std::vector<fs::path> PathsOf(const std::vector<ModelFile>& files) {
  std::vector<fs::path> paths;
  for (const ModelFile& file : files) paths.push_back(file.path);
  return paths;
}

std::string StampKey(const FilePair& files, const OptimizeOptions& options) {
  const Pipeline& pipeline = options.pipeline;
  std::vector<std::string> parts = {
      std::string(Version()),
      ToJson(Pipeline{.target = pipeline.target, .provider = pipeline.provider, .steps = pipeline.steps})};
  AddFiles({files.input, files.output}, parts);
  if (const std::optional<VerifyOptions>& verify = options.verify) {
    parts.push_back(absl::StrCat("verify ", verify->rtol.value_or(-1), " ", verify->atol.value_or(-1), " ",
                                 verify->runtime.string()));
    AddFiles(verify->inputs, parts);
  }
  return absl::StrJoin(parts, "\n");
}

std::optional<BatchItem> ReadStamp(const FilePair& files, const OptimizeOptions& options) {
  std::ifstream stream(StampPath(files.output), std::ios::binary);
  std::vector<std::string> fields;
  for (std::string field; std::getline(stream, field, '\0');) fields.push_back(field);
  if (fields.size() < kStampHeaderFields || fields[0] != StampKey(files, options)) return std::nullopt;
  for (size_t i = kStampHeaderFields; i < fields.size(); i += 2) {
    if (i + 1 == fields.size() || Signature(fields[i]) != fields[i + 1]) return std::nullopt;
  }
  BatchItem item{files, State::kUpToDate, fields[1]};
  const bool parsed = absl::SimpleAtoi(fields[2], &item.nodes_before) &&
                      absl::SimpleAtoi(fields[3], &item.nodes_after) &&
                      absl::SimpleAtoi(fields[4], &item.bytes_before) && absl::SimpleAtoi(fields[5], &item.bytes_after);
  return parsed ? std::optional(item) : std::nullopt;
}

absl::StatusOr<BatchItem> OptimizeAndStamp(const FilePair& files, const OptimizeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel source, ReadModel(files.input));
  std::vector<std::string> signatures;
  AddFiles(PathsOf(source.files), signatures);
  ABSL_ASSIGN_OR_RETURN(Report report, OptimizeAndWrite(source, files.output, options));
  AddFiles(PathsOf(report.after.files), signatures);
  BatchItem item{files,
                 State::kOptimized,
                 FormatWarnings(report),
                 report.before.nodes,
                 report.after.nodes,
                 report.before.FileBytes(),
                 report.after.FileBytes()};
  const std::string header = absl::StrJoin(std::tuple(StampKey(files, options), item.message, item.nodes_before,
                                                      item.nodes_after, item.bytes_before, item.bytes_after),
                                           kSeparator);
  // Without a stamp, the next run only does the work again.
  WriteTextFile(StampPath(files.output), absl::StrCat(header, kSeparator, absl::StrJoin(signatures, kSeparator)))
      .IgnoreError();
  item.report = std::move(report);
  return item;
}

}  // namespace

absl::StatusOr<BatchPlan> PlanBatch(const std::vector<fs::path>& inputs, const fs::path& output) {
  std::error_code ignored;
  const auto is_folder = [&](const fs::path& path) { return fs::is_directory(path, ignored); };
  const bool several_folders = std::ranges::count_if(inputs, is_folder) > 1;
  BatchPlan plan;
  for (const fs::path& input : inputs) {
    if (is_folder(input)) {
      ABSL_RETURN_IF_ERROR(
          AddFolder(input, several_folders ? output / Resolved(input).filename() : output, output, plan));
    } else {
      plan.models.push_back({input, output / input.filename()});
    }
  }
  ABSL_RETURN_IF_ERROR(CheckDestinations(plan));
  return plan;
}

bool BatchPlan::Touches(const fs::path& file) const {
  const fs::path resolved = Resolved(file);
  const auto is_it = [&](const FilePair& files) {
    return Resolved(files.input) == resolved || Resolved(files.output) == resolved;
  };
  return std::ranges::any_of(models, is_it) || std::ranges::any_of(companions, is_it);
}

std::string_view Name(State state) {
  return state == State::kOptimized ? "optimized" : state == State::kUpToDate ? "up to date" : "failed";
}

BatchItem UpdateModel(const FilePair& files, const OptimizeOptions& options, bool force) {
  if (std::optional<BatchItem> item = force ? std::nullopt : ReadStamp(files, options)) return *std::move(item);
  absl::StatusOr<BatchItem> item = OptimizeAndStamp(files, options);
  return item.ok() ? *std::move(item) : BatchItem{files, State::kFailed, std::string(item.status().message())};
}

absl::Status CopyCompanion(const FilePair& files) {
  std::ifstream stream(files.input, std::ios::binary);
  std::string text;
  char chunk[1 << 16];
  while (stream) text.append(chunk, stream.read(chunk, sizeof chunk).gcount());
  if (!stream.eof()) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read '", files.input.string(), "'"));
  std::error_code ignored;
  return WriteTextFile(files.output, text, fs::status(files.input, ignored).permissions() | fs::perms::owner_write);
}

bool BatchReport::ok() const {
  return errors.empty() && std::ranges::count(models, State::kFailed, &BatchItem::state) == 0;
}

absl::StatusOr<BatchReport> RunBatch(const BatchPlan& plan, const OptimizeOptions& options, int jobs, bool force) {
  const Stopwatch stopwatch;
  BatchReport report{.models = std::vector<BatchItem>(plan.models.size()), .warnings = plan.warnings};
  std::atomic<size_t> next = 0, done = 0;
  std::mutex mutex;
  bool cancelled = false;
  OptimizeOptions shared = options;
  shared.progress = [&](const Progress&) {
    const std::lock_guard lock(mutex);
    const std::string stage = absl::StrCat(done.load(), " of ", plan.models.size(), " models done");
    cancelled = cancelled || (options.progress && !options.progress({.stage = stage, .needs_clean_up = true}));
    return !cancelled;
  };
  {
    std::vector<std::jthread> threads(std::min<size_t>(std::max(jobs, 1), plan.models.size()));
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (size_t i = next++; i < plan.models.size() && shared.progress({}); i = next++, ++done) {
          report.models[i] = UpdateModel(plan.models[i], shared, force);
        }
      });
    }
  }
  for (const FilePair& files : plan.companions) {
    if (!shared.progress({})) break;
    const absl::Status status = CopyCompanion(files);
    (status.ok() ? report.copied : report.errors).emplace_back(status.ok() ? files.output.string() : status.message());
  }
  if (cancelled) return absl::CancelledError("cancelled");
  report.seconds = stopwatch.seconds();
  return report;
}

std::string FormatBatch(const BatchReport& report) {
  std::vector<Row> rows = {{"model", "", "nodes", "", "", "size", "", ""}};
  std::map<State, int> counts;
  for (const BatchItem& item : report.models) {
    ++counts[item.state];
    rows.push_back({item.files.input.string(), std::string(Name(item.state))});
    if (item.state == State::kFailed) continue;
    rows.back().insert(rows.back().end(), {FormatCount(item.nodes_before), "->", FormatCount(item.nodes_after),
                                           FormatBytes(item.bytes_before), "->", FormatBytes(item.bytes_after)});
  }
  const std::string totals = absl::StrJoin(counts, ", ", [](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.second, " ", Name(entry.first));
  });
  return absl::StrCat(
      FormatTable("llrlrrlr", rows), "\n", totals,
      report.copied.empty() ? "" : absl::StrCat("; ", Plural(std::ssize(report.copied), "other file"), " copied"), " (",
      FormatSeconds(report.seconds), ")\n");
}

std::string FormatBatchProblems(const BatchReport& report) {
  std::string text;
  for (const std::string& warning : report.warnings) absl::StrAppend(&text, "warning: ", Printable(warning), "\n");
  for (const BatchItem& item : report.models) {
    if (item.state == State::kFailed) {
      absl::StrAppend(&text, "error: ", PrintableLines(item.message), "\n");
    } else if (!item.message.empty()) {
      absl::StrAppend(&text, Printable(item.files.input.string()), ": ", PrintableLines(item.message));
    }
  }
  for (const std::string& error : report.errors) absl::StrAppend(&text, "error: ", Printable(error), "\n");
  return text;
}

}  // namespace ortopt
