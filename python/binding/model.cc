// Models, pipelines and batches: the calls of tools/, without the GIL.
#include <chrono>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "graph/infer.h"
#include "python/binding/binding.h"
#include "tools/batch.h"
#include "tools/json.h"
#include "tools/optimize.h"
#include "tools/peers/peers.h"

namespace ortopt::python {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;
using Arrays = std::map<std::string, TensorRef>;

constexpr const char* kPipelineError = "PipelineError";
constexpr auto kSignalInterval = std::chrono::milliseconds(50);

// Lets Ctrl-C cancel. The interrupt stays pending on this thread until Raise finds it.
OptimizeOptions Interruptible(OptimizeOptions options) {
  options.progress = [caller = std::this_thread::get_id(), last = Clock::now()](const Progress&) mutable {
    if (std::this_thread::get_id() != caller || Clock::now() - last < kSignalInterval) return true;
    last = Clock::now();
    const nb::gil_scoped_acquire acquire;
    return !PyErr_Occurred() && PyErr_CheckSignals() == 0;
  };
  return options;
}

// The report as JSON, and its warnings.
std::pair<std::string, std::string> Describe(const absl::StatusOr<Report>& report, const OptimizeOptions& options) {
  const absl::Status& status = report.status();
  if (report.ok() && PyErr_Occurred()) throw nb::python_error();
  if (report.ok()) return {ToJson(*report), FormatWarnings(*report)};
  if (options.verify && absl::IsDataLoss(status)) Raise("VerificationError", status.message());
  Raise(absl::IsInternal(status) || absl::IsAborted(status) ? "PassError" : "OptimizeError", status.message());
}

// Runs `work` without the GIL, and keeps other threads away from the model meanwhile.
template <typename Work>
auto Exclusively(ModelState& state, const Work& work) {
  state.Get();
  if (!state.loaded.model) Raise("EditError", "a pass cannot run, save or print the model that it is lent");
  state.busy = true;
  const absl::Cleanup done = [&] {
    state.busy = false;
    state.checked_revision = state.model->revision();
  };
  return WithoutGil(work);
}

void CheckEdits(const ModelRef& self) {
  ModelState& state = *self.state;
  Model& model = state.Get();
  if (!state.loaded.model) return Check("EditError", Validate(model));
  if (model.revision() == state.checked_revision) return;
  const absl::Status status = Exclusively(state, [&] { return FinishEdits(model); });
  if (!status.ok()) state.checked_revision = -1;
  Check("EditError", status);
}

ModelRef Load(const std::variant<TensorRef, fs::path>& source, const Arrays& arrays) {
  Weights weights;
  for (const auto& [name, array] : arrays) weights[name] = array.tensor;
  const auto read = [&] {
    const auto* bytes = std::get_if<TensorRef>(&source);
    auto loaded = bytes ? ReadModelBytes(bytes->tensor, weights) : ReadModel(std::get<1>(source), {.weights = weights});
    if (loaded.ok()) InferModel(*loaded->model);
    return loaded;
  };
  const auto state = std::make_shared<ModelState>();
  state->loaded = Check("ModelError", WithoutGil(read));
  state->model = state->loaded.model.get();
  state->checked_revision = state->model->revision();
  return {state};
}

std::pair<std::string, std::string> Run(const ModelRef& self, const OptimizeOptions& options,
                                        const std::optional<fs::path>& output) {
  CheckEdits(self);
  ModelState& state = *self.state;
  const auto report = Exclusively(state, [&] {
    const OptimizeOptions interruptible = Interruptible(options);
    return output ? OptimizeAndWrite(state.loaded, *output, interruptible) : Optimize(*state.model, interruptible);
  });
  state.spoiled = !report.ok();
  return Describe(report, options);
}

void Save(const ModelRef& self, const fs::path& path) {
  CheckEdits(self);
  ModelState& state = *self.state;
  const OptimizeOptions options = Interruptible({});
  const WriteOptions write{state.loaded.files, [&](int64_t, int64_t) { return options.progress({}); }};
  Check("OptimizeError", Exclusively(state, [&] { return WriteModel(*state.model, path, write).status(); }));
}

TensorRef Serialize(const ModelRef& self) {
  CheckEdits(self);
  return {Check("OptimizeError", Exclusively(*self.state, [&] { return SerializeModel(*self.state->model); }))};
}

nb::str Print(const ModelRef& self) {
  CheckEdits(self);
  return Text(Check("OptimizeError", Exclusively(*self.state, [&] { return PrintModelText(*self.state->model); })));
}

std::string InspectModel(const ModelRef& self) {
  CheckEdits(self);
  return Exclusively(*self.state, [&] { return ToJson(Inspect(self.state->loaded)); });
}

std::pair<std::string, std::string> RunOnFile(const fs::path& input, const fs::path& output,
                                              const OptimizeOptions& options) {
  LoadedModel source = Check("ModelError", WithoutGil([&] { return ReadModel(input); }));
  const auto run = [&] {
    LoadedModel owned = std::move(source);  // So that it is also freed without the GIL.
    return OptimizeAndWrite(owned, output, Interruptible(options));
  };
  return Describe(WithoutGil(run), options);
}

// The function's exception stays pending on this thread until Raise finds it.
absl::Status CallPass(nb::handle function, Model& model, PassReport& report) {
  const nb::gil_scoped_acquire acquire;
  if (PyErr_Occurred()) return absl::CancelledError("cancelled");
  const auto state = std::make_shared<ModelState>();
  state->model = &model;
  try {
    const absl::Cleanup end_loan = [&] { state->model = nullptr; };
    if (std::string note; nb::try_cast(function(ModelRef{state}), note)) report.notes.push_back(note);
    return absl::OkStatus();
  } catch (nb::python_error& error) {
    const absl::Status status = absl::AbortedError(absl::StrCat("it raised ", nb::repr(error.value()).c_str()));
    error.restore();
    return status;
  }
}

void AddFunction(OptimizeOptions& self, const std::string& name, const nb::callable& function) {
  const auto run = [function](Model& model, const OptionValues&, PassContext& context) {
    return CallPass(function, model, context.report);
  };
  // The options that Python holds outlive every copy, so the function is released with the GIL held.
  self.pipeline.steps.push_back({std::make_shared<PassInfo>(PassInfo{.name = name, .run = run})});
}

void AddSteps(OptimizeOptions& self, std::string_view json) {
  for (Step& step : Check(kPipelineError, ParseSteps(json, "pipeline"))) self.pipeline.steps.push_back(std::move(step));
}

void SetTarget(OptimizeOptions& self, const std::optional<std::string>& target,
               const std::optional<std::string>& provider) {
  Pipeline& pipeline = self.pipeline;
  pipeline.target = target.value_or(pipeline.target);
  pipeline.provider = provider.value_or(pipeline.provider);
  Check(kPipelineError, Target::CheckNames(pipeline.target.empty() ? "auto" : pipeline.target, pipeline.provider));
}

void SetVerify(OptimizeOptions& self, const std::vector<fs::path>& inputs, const std::optional<fs::path>& runtime,
               std::optional<double> rtol, std::optional<double> atol, int timeout) {
  self.verify = {.inputs = inputs,
                 .runtime = runtime.value_or(fs::path()),
                 .rtol = rtol,
                 .atol = atol,
                 .timeout_seconds = timeout};
}

OptimizeOptions ForSimplify(const ModelRef& model, const std::vector<std::string>& skip, bool only_fold,
                            bool skip_shape_inference, const std::vector<std::string>& input_shapes,
                            const std::vector<std::string>& unused_outputs, const std::optional<std::string>& max_size,
                            bool mutable_initializer, std::optional<int64_t> opset) {
  SimplifyRequest request{.skip = skip,
                          .skip_all_but_folding = only_fold,
                          .skip_shape_inference = skip_shape_inference,
                          .unused_outputs = unused_outputs,
                          .mutable_initializer = mutable_initializer,
                          .target_opset = opset};
  for (const std::string& shape : input_shapes) Check(kPipelineError, AddInputShape(shape, request.input_shapes));
  if (max_size) {
    request.max_folded_size = ParseByteSize(*max_size);
    if (!request.max_folded_size) Raise(kPipelineError, absl::StrCat("'", *max_size, "' is not a size such as 1.5GB"));
  }
  return {Check(kPipelineError, SimplifyPipeline(request, model.state->Get()))};
}

nb::tuple Plan(const std::vector<fs::path>& inputs, const fs::path& output) {
  const BatchPlan plan = Check("ModelError", WithoutGil([&] { return PlanBatch(inputs, output); }));
  const auto list = [](const std::vector<FilePair>& all) {
    nb::list pairs;
    for (const FilePair& files : all) pairs.append(nb::make_tuple(files.input, files.output));
    return pairs;
  };
  nb::list warnings;
  for (const std::string& warning : plan.warnings) warnings.append(Text(warning));
  return nb::make_tuple(list(plan.models), list(plan.companions), warnings);
}

std::string Update(const fs::path& input, const fs::path& output, const OptimizeOptions& options, bool force) {
  const BatchItem item = WithoutGil([&] { return UpdateModel({input, output}, Interruptible(options), force); });
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
  PyErr_Clear();  // The item tells of a pass that raised.
  return ToJson(item);
}

void BindOptions(nb::module_& module) {
  nb::class_<OptimizeOptions>(module, "Options")
      .def(nb::init<>())
      .def_static(
          "open",
          [](const fs::path& name) { return OptimizeOptions{Check(kPipelineError, OpenPipeline(name.native()))}; })
      .def_static(
          "parse",
          [](std::string_view json) { return OptimizeOptions{Check(kPipelineError, ParsePipeline(json, "pipeline"))}; })
      .def_static("for_simplify", ForSimplify, nb::arg("model"), nb::arg("skip"), nb::arg("only_fold"),
                  nb::arg("skip_shape_inference"), nb::arg("input_shapes"), nb::arg("unused_outputs"),
                  nb::arg("max_size").none(), nb::arg("mutable_initializer"), nb::arg("opset").none())
      .def("copy", [](const OptimizeOptions& self) { return self; })
      .def_prop_ro("notes", [](const OptimizeOptions& self) { return self.pipeline.notes; })
      .def("add_steps", AddSteps)
      .def("add_function", AddFunction)
      .def("set_target", SetTarget, nb::arg("target").none(), nb::arg("provider").none())
      .def("set_verify", SetVerify, nb::arg("inputs"), nb::arg("runtime").none(), nb::arg("rtol").none(),
           nb::arg("atol").none(), nb::arg("timeout"))
      .def("to_json", [](const OptimizeOptions& self) { return ToJson(self.pipeline); });
}

}  // namespace

void BindModel(nb::module_& module) {
  BindOptions(module);
  nb::class_<ModelRef>(module, "Model")
      .def_prop_ro("graph", [](const ModelRef& self) { return Ref<Graph>{self.state, &self.state->Get().graph()}; })
      .def_prop_ro("ir_version", [](const ModelRef& self) { return self.state->Get().ir_version; })
      .def("opset", [](const ModelRef& self, std::string_view domain) { return self.state->Get().opset(domain); })
      .def("validate", CheckEdits)
      .def("run", Run, nb::arg("options"), nb::arg("output").none())
      .def("save", Save)
      .def("serialize", Serialize)
      .def("text", Print)
      .def("inspect", InspectModel);
  module.def("load", Load);
  module.def("optimize_file", RunOnFile);
  module.def("plan_batch", Plan);
  module.def("update_model", Update);
  module.def("failed_model", [](const fs::path& input, const fs::path& output, const fs::path& message) {
    return ToJson(BatchItem{.files = {input, output}, .message = message});  // As a path, any bytes convert.
  });
  module.def("copy_companion", [](const fs::path& input, const fs::path& output) {
    Check("OptimizeError", WithoutGil([&] { return CopyCompanion({input, output}); }));
  });
}

}  // namespace ortopt::python
