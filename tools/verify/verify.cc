#include "tools/verify/verify.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "graph/infer.h"
#include "graph/tensor_ops.h"
#include "io/io.h"
#include "tools/text.h"
#include "tools/verify/feeds.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;
using Verdict = Verification::Verdict;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

absl::StatusOr<LoadedModel> ReadInferred(const fs::path& path) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel loaded, ReadModel(path));
  InferModel(*loaded.model);
  return loaded;
}

// Huge values, such as the fill of a mask, say nothing about the rounding of the others.
constexpr double kHuge = 1e4;

double MedianMagnitude(std::vector<double> values) {
  for (double& value : values) value = std::abs(value);
  std::erase_if(values, [](double value) { return !(value < kHuge); });
  if (values.empty()) return 0;
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

// Passes may change how far below zero a mask's fill lies, which no Softmax sees.
TensorPtr WithMasksLevelled(const TensorPtr& tensor) {
  std::optional<std::vector<double>> values = IsFloat(tensor->dtype()) ? ReadDoubles(*tensor) : std::nullopt;
  if (!values) return tensor;
  for (double& value : *values) value = std::max(value, -kHuge);
  return TensorFromDoubles(tensor->dtype(), tensor->dims(), *values);
}

bool ComputesInHalf(const Model& model) {
  bool half = false;
  ForEachNode(model.graph(), [&](Node& node) {
    for (const Value* output : node.outputs()) {
      half |= output && IsFloat(output->dtype()) && BitWidth(output->dtype()) == 16;
    }
  });
  return half;
}

// Outputs that are all NaN would match whatever else had gone wrong.
bool OnlyNans(const Tensors& outputs) {
  bool any = false;
  for (const auto& [name, tensor] : outputs) {
    if (tensor->num_elements() == 0) continue;
    const auto values = IsFloat(tensor->dtype()) ? ReadDoubles(*tensor) : std::nullopt;
    if (!values || !std::ranges::all_of(*values, [](double value) { return std::isnan(value); })) return false;
    any = true;
  }
  return any;
}

// A pass may have removed an input or changed its type.
Feed Adapt(const Feed& feed, const Model& model) {
  Feed adapted{feed.label};
  for (const Value* input : model.graph().inputs()) {
    const auto found = feed.tensors.find(input->name);
    if (found == feed.tensors.end()) continue;
    const bool retyped = input->dtype() != found->second->dtype() && input->dtype() != DType::kUnknown;
    const TensorPtr converted = retyped ? Converted(found->second, input->dtype()) : nullptr;
    adapted.tensors[input->name] = converted ? converted : found->second;
  }
  return adapted;
}

std::vector<OutputError> CompareOutputs(const Tensors& want, const Tensors& got, Tolerance tolerance) {
  std::vector<OutputError> errors;
  for (const auto& [name, tensor] : want) {
    const auto found = got.find(name);
    errors.push_back(found == got.end() ? OutputError{"", kInfinity, "is missing"}
                                        : CompareTensors(*tensor, *found->second, tolerance));
    errors.back().output = name;
  }
  for (const auto& [name, tensor] : got) {
    // Another output is harmless, but another element of a sequence is not.
    if (name.ends_with(']') && !want.contains(name)) errors.push_back({name, kInfinity, "is not in the source"});
  }
  return errors;
}

bool Differs(const OutputError& error) { return !error.mismatch.empty(); }

// Values that nodes of the main graph compute, and that can be fetched, in order.
std::vector<Value*> ComputedValues(const Model& model) {
  std::vector<Value*> values;
  for (const Node& node : model.graph().nodes()) {
    for (Value* value : node.outputs()) {
      if (value && !value->uses().empty() && value->dtype() != DType::kUnknown && !value->constant()) {
        values.push_back(value);
      }
    }
  }
  return values;
}

}  // namespace

std::string_view Name(Verdict verdict) {
  return verdict == Verdict::kPassed ? "passed" : verdict == Verdict::kMismatch ? "mismatch" : "not verified";
}

OutputError CompareTensors(const Tensor& want, const Tensor& got, Tolerance tolerance) {
  const bool floats = IsFloat(want.dtype()) && IsFloat(got.dtype());
  if (want.dims() != got.dims() || (want.dtype() != got.dtype() && !floats)) {
    const auto type = [](const Tensor& t) {
      return absl::StrCat(Name(t.dtype()), "[", absl::StrJoin(t.dims(), ", "), "]");
    };
    return {"", kInfinity, absl::StrCat("is ", type(got), " instead of ", type(want))};
  }
  if (SameTensor(want, got)) return {};
  const auto wanted = ReadDoubles(want), actual = ReadDoubles(got);
  if (!wanted || !actual) return {"", kInfinity, "has other elements"};
  const double median = MedianMagnitude(*wanted);
  OutputError result;
  int64_t beyond = 0;
  for (size_t i = 0; i < wanted->size(); ++i) {
    const double a = (*wanted)[i], b = (*actual)[i];
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    const bool finite = std::isfinite(a) && std::isfinite(b);
    const double error = finite ? std::abs(a - b) : kInfinity;
    result.largest_error = std::max(result.largest_error, error);
    beyond += !floats || !finite || error > tolerance.atol + tolerance.rtol * (std::abs(a) + median);
  }
  if (beyond == 0 && !floats) return {"", kInfinity, "has other elements"};  // Integers too large for a double.
  if (beyond > 0) {
    result.mismatch = absl::StrFormat("differs by up to %.3g, in %s of %s", result.largest_error, FormatCount(beyond),
                                      Plural(want.num_elements(), "element"));
  }
  return result;
}

Verifier::Verifier(fs::path source, VerifyOptions options, OnnxRuntime runtime)
    : source_(std::move(source)), options_(std::move(options)), runtime_(std::move(runtime)) {}

absl::StatusOr<Verifier> Verifier::Create(fs::path source, VerifyOptions options, ProgressCallback progress) {
  ABSL_ASSIGN_OR_RETURN(OnnxRuntime runtime,
                        OnnxRuntime::Find(options.runtime, options.timeout_seconds, std::move(progress)));
  return Verifier(std::move(source), std::move(options), std::move(runtime));
}

absl::Status Verifier::Prepare(const Model& result) {
  ABSL_ASSIGN_OR_RETURN(const LoadedModel source, ReadInferred(source_));
  const bool half = ComputesInHalf(*source.model) || ComputesInHalf(result);
  tolerance_ = {options_.rtol.value_or(half ? 1e-2 : 1e-4), options_.atol.value_or(half ? 1e-3 : 1e-5)};
  absl::flat_hash_set<std::string_view> given;
  for (const Value* input : source.model->graph().inputs()) given.insert(input->name);
  for (const Value* input : RequiredInputs(result)) {
    if (!given.contains(input->name)) why_not_ = absl::StrCat("only the result has the input '", input->name, "'");
  }
  if (!why_not_.empty()) return absl::OkStatus();
  std::vector<Feed> candidates;
  for (const fs::path& path : options_.inputs) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Feed> feeds, ReadFeeds(path, *source.model));
    candidates.insert(candidates.end(), feeds.begin(), feeds.end());
  }
  if (!options_.inputs.empty()) return RunSource(std::move(candidates));

  absl::flat_hash_set<std::string_view> kept;
  for (const Value* input : result.graph().inputs()) kept.insert(input->name);
  for (const Value* input : RequiredInputs(*source.model)) {
    if (kept.contains(input->name) || input->uses().empty()) continue;
    why_not_ = absl::StrCat("only the source has the input '", input->name, "'; give its value with --inputs");
    return absl::OkStatus();
  }
  absl::StatusOr<std::vector<Feed>> generated = GenerateFeeds(*source.model, result);
  if (generated.ok()) return RunSource(*std::move(generated));
  why_not_ = generated.status().message();
  return absl::OkStatus();
}

// Keeps the generated feeds that the source accepts. It must accept all that the user gave.
absl::Status Verifier::RunSource(std::vector<Feed> candidates) {
  auto runs = runtime_.Run(source_, candidates);
  if (absl::IsCancelled(runs.status())) return runs.status();
  if (!runs.ok()) why_not_ = absl::StrCat("the source does not load: ", runs.status().message());
  for (size_t i = 0; runs.ok() && i < candidates.size(); ++i) {
    absl::StatusOr<Tensors>& outputs = (*runs)[i];
    if (outputs.ok() && OnlyNans(*outputs)) outputs = absl::FailedPreconditionError("its outputs are all NaN");
    if (outputs.ok()) {
      feeds_.push_back(std::move(candidates[i]));
      expected_.push_back(*std::move(outputs));
    } else if (why_not_.empty()) {
      why_not_ = absl::StrCat("the source does not run on ", candidates[i].label, ": ", outputs.status().message(),
                              options_.inputs.empty() ? "; give inputs with --inputs" : "");
    }
  }
  if (options_.inputs.empty() && !feeds_.empty()) why_not_.clear();
  return absl::OkStatus();
}

absl::Status Verifier::RunResult(const fs::path& path, const Model& result, const Names& unsteady,
                                 Verification& verification) {
  std::vector<Feed> feeds;
  for (const Feed& feed : feeds_) feeds.push_back(Adapt(feed, result));
  const auto runs = runtime_.Run(path, feeds);
  if (absl::IsCancelled(runs.status())) return runs.status();
  const auto mismatch = [&](size_t feed, std::string reason) {
    if (verification.reason.empty()) verification.reason = std::move(reason), failed_feed_ = feed;
  };
  if (!runs.ok()) mismatch(0, absl::StrCat("the result does not load: ", runs.status().message()));
  std::map<std::string, OutputError> worst;
  for (size_t i = 0; runs.ok() && i < feeds.size(); ++i) {
    verification.feeds.push_back(feeds[i].label);
    if (!(*runs)[i].ok()) {
      mismatch(i, absl::StrCat("the result does not run on ", feeds[i].label, ": ", (*runs)[i].status().message()));
      continue;
    }
    for (const OutputError& error : CompareOutputs(expected_[i], *(*runs)[i], tolerance_)) {
      if ((*runs)[i]->contains(error.output) ? unsteady.contains(error.output) : options_.allow_fewer_outputs) continue;
      if (Differs(error)) {
        mismatch(i, absl::StrCat("output '", error.output, "' ", error.mismatch, ", on ", feeds[i].label));
      }
      OutputError& kept = worst[error.output];
      kept = {error.output, std::max(kept.largest_error, error.largest_error),
              Differs(kept) ? kept.mismatch : error.mismatch};
    }
  }
  for (const auto& [name, error] : worst) verification.outputs.push_back(error);
  return absl::OkStatus();
}

absl::StatusOr<Verification> Verifier::Compare(const fs::path& result) {
  ABSL_ASSIGN_OR_RETURN(const LoadedModel loaded, ReadInferred(result));
  if (!std::exchange(prepared_, true)) {
    ABSL_RETURN_IF_ERROR(Prepare(*loaded.model));
  }
  Verification verification{Verdict::kNotVerified, "", runtime_.version(), tolerance_};
  if (!feeds_.empty()) {
    ABSL_RETURN_IF_ERROR(RunResult(result, *loaded.model, {}, verification));
  }
  if (verification.reason.empty()) {
    verification.reason = why_not_.empty() && verification.outputs.empty() ? "there is no output to compare" : why_not_;
    if (verification.reason.empty()) verification.verdict = Verdict::kPassed;
    return verification;
  }
  verification.verdict = Verdict::kMismatch;
  if (std::ranges::none_of(verification.outputs, Differs)) return verification;

  ABSL_ASSIGN_OR_RETURN(const Names unsteady, FindUnsteadyOutputs());
  if (unsteady.empty()) return verification;
  // Random outputs say nothing, but excuse none of the others.
  Verification steady{Verdict::kMismatch, "", runtime_.version(), tolerance_};
  ABSL_RETURN_IF_ERROR(RunResult(result, *loaded.model, unsteady, steady));
  if (steady.reason.empty()) {
    steady.verdict = Verdict::kNotVerified;
    steady.reason = absl::StrCat("the source gives other outputs each time it runs, such as '", *unsteady.begin(), "'");
  }
  return steady;
}

absl::StatusOr<Verifier::Names> Verifier::FindUnsteadyOutputs() const {
  ABSL_ASSIGN_OR_RETURN(const auto again, runtime_.Run(source_, feeds_));
  Names names;
  for (size_t i = 0; i < feeds_.size(); ++i) {
    if (!again[i].ok()) continue;
    for (const OutputError& error : CompareOutputs(expected_[i], *again[i], tolerance_)) {
      if (Differs(error)) names.insert(error.output);
    }
  }
  return names;
}

absl::StatusOr<std::string> Verifier::FindDivergence(const fs::path& before, const fs::path& after,
                                                     const fs::path& scratch) const {
  ABSL_ASSIGN_OR_RETURN(const LoadedModel old_model, ReadInferred(before));
  ABSL_ASSIGN_OR_RETURN(const LoadedModel new_model, ReadInferred(after));
  std::vector<Tensors> values;
  for (const LoadedModel* loaded : {&old_model, &new_model}) {
    Graph& graph = loaded->model->graph();
    absl::flat_hash_set<std::string> shared;
    for (const Value* value : ComputedValues(*(loaded == &old_model ? new_model : old_model).model)) {
      shared.insert(value->name);
    }
    for (const OutputPort& port : graph.output_ports) shared.erase(port.name);
    for (Value* value : ComputedValues(*loaded->model)) {
      if (shared.contains(value->name)) graph.AddOutput(*value, {value->name, {value->dtype()}});
    }
    ABSL_RETURN_IF_ERROR(WriteModel(*loaded->model, scratch / "probe.onnx", {loaded->files}).status());
    const Feed feed = Adapt(feeds_[failed_feed_], *loaded->model);
    const auto runs = runtime_.Run(scratch / "probe.onnx", {&feed, 1});
    if (absl::IsCancelled(runs.status())) return runs.status();
    if (!runs.ok() || !runs->front().ok()) return "";
    values.push_back(*runs->front());
  }
  for (const Value* value : ComputedValues(*new_model.model)) {
    if (!values[0].contains(value->name) || !values[1].contains(value->name)) continue;
    const OutputError error = CompareTensors(*WithMasksLevelled(values[0][value->name]),
                                             *WithMasksLevelled(values[1][value->name]), tolerance_);
    if (Differs(error)) {
      return absl::StrCat("'", value->name, "', from ", value->producer()->Describe(), ", which ", error.mismatch);
    }
  }
  return "";
}

std::string FormatVerdict(const Verification& verification) {
  const std::string runtime = absl::StrCat("ONNX Runtime ", verification.runtime_version);
  if (verification.verdict != Verdict::kPassed) {
    return Printable(absl::StrCat(verification.verdict == Verdict::kMismatch ? "Mismatch" : "Not verified", " on ",
                                  runtime, ": ", verification.reason));
  }
  double largest = 0;
  for (const OutputError& error : verification.outputs) largest = std::max(largest, error.largest_error);
  return absl::StrFormat("Verified on %s with %s of inputs; the largest error is %.3g.", Printable(runtime),
                         Plural(std::ssize(verification.feeds), "set"), largest);
}

std::string FormatOutputErrors(const Verification& verification) {
  if (verification.outputs.empty()) return "";
  std::vector<Row> rows = {
      {"output", "largest error",
       absl::StrFormat("at rtol %g, atol %g", verification.tolerance.rtol, verification.tolerance.atol)}};
  for (const OutputError& error : verification.outputs) {
    rows.push_back(
        {error.output, absl::StrFormat("%.3g", error.largest_error), Differs(error) ? error.mismatch : "ok"});
  }
  return FormatTable("lrl", rows);
}

}  // namespace ortopt
