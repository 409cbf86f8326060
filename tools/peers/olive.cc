// Olive's workflow files, in the old shape, with nested "config" and "engine", and in the flat one.
#include <algorithm>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "passes/json_source.h"
#include "tools/peers/peers.h"

namespace ortopt {
namespace {

namespace fs = std::filesystem;
using Strings = std::vector<std::string>;
using Keys = std::initializer_list<std::string_view>;

// The members of an object and of the one nested in it, which wins. Each must be taken, or Finish refuses it. Null and
// empty values count as absent. The first error is kept for Finish.
class Settings {
 public:
  Settings(const JsonValue& object, std::string_view nested, std::string_view origin, std::string what)
      : origin_(origin), what_(std::move(what)), object_(object) {
    if (!object.As<JsonValue::Object>()) Refuse(object, "must be an object");
    for (const JsonValue* layer : {&object, object.Find(nested)}) {
      for (const JsonValue& member : layer ? std::span(layer->children) : std::span<const JsonValue>()) {
        const bool empty =
            member.As<std::monostate>() ||
            (member.children.empty() && (member.As<JsonValue::Array>() || member.As<JsonValue::Object>()));
        if (empty) left_.erase(member.key);
        if (!empty && (member.key != nested || !member.As<JsonValue::Object>())) left_[member.key] = &member;
      }
    }
  }

  const JsonValue* Take(std::string_view key) {
    const auto entry = left_.extract(key);
    return entry ? entry.mapped() : nullptr;
  }

  template <typename T>
  std::optional<T> Get(std::string_view key) {
    const JsonValue* value = Take(key);
    if (value && !value->As<T>()) Refuse(*value, absl::StrCat("cannot have ", value->Describe(), " for '", key, "'"));
    return value && value->As<T>() ? std::optional(*value->As<T>()) : std::nullopt;
  }

  Strings GetList(std::string_view key) {
    const JsonValue* list = Take(key);
    Strings strings;
    if (!list) return strings;
    for (const JsonValue& element : list->children) {
      if (element.As<std::string>()) strings.push_back(*element.As<std::string>());
    }
    if (!list->As<JsonValue::Array>() || strings.size() != list->children.size()) {
      Refuse(*list, absl::StrCat("needs a list of strings for '", key, "'"));
    }
    return strings;
  }

  // Takes the keys that have `value`, which asks for what we do anyway.
  template <typename T>
  void Accept(Keys keys, T value) {
    for (const std::string_view key : keys) {
      const auto entry = left_.find(key);
      if (entry != left_.end() && entry->second->As<T>() && *entry->second->As<T>() == value) left_.erase(entry);
    }
  }

  // Takes keys that do not bear on the result, and says so.
  void NoteUnused(Keys keys, Pipeline& pipeline) {
    Strings given;
    for (const std::string_view key : keys) {
      if (Take(key)) given.emplace_back(key);
    }
    if (!given.empty()) pipeline.notes.push_back(absl::StrCat(what_, ": no effect here: ", absl::StrJoin(given, ", ")));
  }

  void Refuse(const JsonValue& place, std::string_view message) {
    status_.Update(absl::InvalidArgumentError(absl::StrCat(origin_, ":", place.line, ": ", what_, " ", message)));
  }
  void Refuse(std::string_view message) { Refuse(object_, message); }
  void Check(const absl::Status& status) {
    if (!status.ok()) Refuse(absl::StrCat("cannot be translated: ", status.message()));
  }
  void Include(Settings& inner) { status_.Update(inner.Finish()); }

  absl::Status Finish() {
    for (const auto& [key, value] : left_) {
      Refuse(*value, absl::StrCat("sets '", key, "', which ortopt has no equivalent of"));
    }
    return status_;
  }

  const absl::Status& status() const { return status_; }
  std::string_view origin() const { return origin_; }

 private:
  std::string_view origin_;
  std::string what_;
  const JsonValue& object_;
  std::map<std::string_view, const JsonValue*> left_;
  absl::Status status_;
};

void TranslateFusionOptions(const JsonValue& json, Settings& pass, OrtOptimizerRequest& request) {
  Settings options(json, "", pass.origin(), "optimization_options");
  for (const std::string& name : OrtFusionNames()) {
    if (options.Get<bool>("enable_" + name) == false) request.disabled.push_back(name);
  }
  request.use_multi_head_attention = options.Get<bool>("use_multi_head_attention").value_or(false);
  options.Accept({"enable_shape_inference", "enable_qordered_matmul", "group_norm_channels_last"}, true);
  options.Accept({"enable_gelu_approximation", "enable_gemm_fast_gelu", "enable_qordered_matmul",
                  "disable_multi_head_attention_bias", "group_norm_channels_last"},
                 false);
  pass.Include(options);
}

void TranslateTransformers(Settings& pass, Pipeline& pipeline) {
  OrtOptimizerRequest request{.model_type = pass.Get<std::string>("model_type").value_or(""),
                              .num_heads = pass.Get<int64_t>("num_heads").value_or(0),
                              .hidden_size = pass.Get<int64_t>("hidden_size").value_or(0),
                              .opt_level = pass.Get<int64_t>("opt_level"),
                              .only_onnxruntime = pass.Get<bool>("only_onnxruntime").value_or(false),
                              .use_gpu = pass.Get<bool>("use_gpu").value_or(false),
                              .use_gqa = pass.Get<bool>("use_gqa").value_or(false),
                              .float16 = pass.Get<bool>("float16").value_or(false),
                              .keep_io_types = pass.Get<bool>("keep_io_types").value_or(true),
                              .force_fp32_ops = pass.GetList("force_fp32_ops"),
                              .force_fp32_nodes = pass.GetList("force_fp32_nodes")};
  pass.Accept({"input_int32"}, false);
  pass.NoteUnused({"num_key_value_heads"}, pipeline);
  if (const JsonValue* options = pass.Take("optimization_options")) TranslateFusionOptions(*options, pass, request);
  const absl::StatusOr<Pipeline> part = OrtOptimizerPipeline(request);
  pass.Check(part.status());
  if (!part.ok()) return;
  pipeline.steps.insert(pipeline.steps.end(), part->steps.begin(), part->steps.end());
  pipeline.notes.insert(pipeline.notes.end(), part->notes.begin(), part->notes.end());
  pipeline.stated_heads = part->stated_heads;
  pipeline.stated_hidden_size = part->stated_hidden_size;
  if (request.use_gpu) pipeline.provider = "cuda";
}

// Of `quantized`, those that "op_types_to_quantize" leaves out. Listing another operator is refused.
Strings OpsLeftOut(Settings& pass, Strings quantized, const Strings& by_default) {
  const Strings given = pass.GetList("op_types_to_quantize");
  for (const std::string& op : given.empty() ? by_default : given) {
    if (std::erase(quantized, op) == 0) pass.Refuse(absl::StrCat("quantizes ", op, ", which ortopt does not"));
  }
  return quantized;
}

void TranslateDynamicQuantization(Settings& pass, Pipeline& pipeline) {
  const std::string type = absl::AsciiStrToLower(
      pass.Get<std::string>("precision").value_or(pass.Get<std::string>("weight_type").value_or("int8")));
  const bool is_unsigned = type == "uint8" || type == "quint8";
  if (!is_unsigned && type != "int8" && type != "qint8") {
    pass.Refuse(absl::StrCat("asks for ", type, "; only int8 and uint8 are made"));
  }
  // Full-range int8 saturates on processors without VNNI, so it is made only on request.
  const bool full_range = pass.Get<bool>("reduce_range") == false;
  const Strings all = {"Attention", "Gather", "Gemm", "MatMul"};
  Strings excluded = OpsLeftOut(pass, all, all);
  if (std::ranges::count(excluded, "MatMul") == 0) std::erase(excluded, "Gemm");
  for (std::string& op : pass.GetList("op_types_to_exclude")) excluded.push_back(std::move(op));
  if (pass.Get<bool>("quant_preprocess").value_or(true)) {
    pass.Check(Append(pipeline, "simplify", {{"skip", Strings{"tied-weights"}}}));
  }
  pass.Accept({"quant_mode"}, std::string("dynamic"));
  pass.Accept({"activation_symmetric", "ActivationSymmetric", "ForceQuantizeNoInputCheck", "extra.Sigmoid.nnapi"},
              false);
  pass.Accept({"weight_symmetric", "WeightSymmetric", "EnableSubgraph", "MatMulConstBOnly"}, true);
  pass.Check(Append(pipeline, "int8",
                    {{"per_channel", pass.Get<bool>("per_channel").value_or(false)},
                     {"weight_type", std::string(is_unsigned  ? "uint8"
                                                 : full_range ? "int8"
                                                              : "int7")},
                     {"exclude_ops", excluded},
                     {"exclude_nodes", pass.GetList("nodes_to_exclude")}}));
}

void TranslateFourBits(Settings& pass, Pipeline& pipeline, int64_t block_size, const Strings& default_ops) {
  const Strings left_out = OpsLeftOut(pass, {"Gather", "MatMul"}, default_ops);
  pass.Accept({"axis"}, int64_t{0});
  pass.Accept({"algorithm"}, std::string("DEFAULT"));
  pass.Accept({"algorithm"}, std::string("RTN"));
  pass.Check(Append(pipeline, "int4",
                    {{"bits", pass.Get<int64_t>("bits").value_or(4)},
                     {"block_size", pass.Get<int64_t>("block_size").value_or(block_size)},
                     {"symmetric", pass.Get<bool>("is_symmetric").value_or(true)},
                     {"accuracy_level", pass.Get<int64_t>("accuracy_level").value_or(0)},
                     {"exclude_ops", left_out},
                     {"exclude_nodes", pass.GetList("nodes_to_exclude")}}));
}

void TranslateFloat16(Settings& pass, Pipeline& pipeline) {
  pass.NoteUnused({"use_symbolic_shape_infer", "disable_shape_infer"}, pipeline);
  pass.Check(Append(pipeline, "fp16",
                    {{"keep_io_types", pass.Get<bool>("keep_io_types").value_or(false)},
                     {"exclude_ops", pass.GetList("op_block_list")},
                     {"exclude_nodes", pass.GetList("node_block_list")}}));
}

void TranslateOpset(Settings& pass, Pipeline& pipeline) {
  const std::optional<int64_t> opset = pass.Get<int64_t>("target_opset");
  if (!opset) return pass.Refuse("needs a 'target_opset'");
  pass.Check(Append(pipeline, "convert-opset", {{"opset", *opset}}));
}

void TranslatePeephole(Settings& pass, Pipeline& pipeline) {
  pass.NoteUnused({"onnxscript_optimize", "onnxoptimizer_optimize", "fuse_reshape_operations", "cast_chain_elimination",
                   "fix_com_microsoft_opset"},
                  pipeline);
  pass.Check(Append(pipeline, "simplify"));
}

struct OlivePass {
  std::string_view type;
  void (*translate)(Settings&, Pipeline&);
};

constexpr OlivePass kPasses[] = {
    {"OnnxBlockWiseRtnQuantization",
     [](Settings& s, Pipeline& p) { TranslateFourBits(s, p, 128, {"Gather", "MatMul"}); }},
    {"OnnxDynamicQuantization", TranslateDynamicQuantization},
    {"OnnxFloatToFloat16", TranslateFloat16},
    {"OnnxMatMul4Quantizer", [](Settings& s, Pipeline& p) { TranslateFourBits(s, p, 32, {"MatMul"}); }},
    {"OnnxModelOptimizer", TranslatePeephole},
    {"OnnxOpVersionConversion", TranslateOpset},
    {"OnnxPeepholeOptimizer", TranslatePeephole},
    {"OrtTransformersOptimization", TranslateTransformers},
};

void TranslateStorage(Settings& pass, Pipeline& pipeline) {
  const bool one_file = pass.Get<bool>("all_tensors_to_one_file").value_or(true);
  const ByteSize threshold{pass.Get<int64_t>("size_threshold").value_or(1024)};
  pass.NoteUnused({"convert_attribute"}, pipeline);
  const std::optional<std::string> name = pass.Get<std::string>("external_data_name");
  if (!pass.Get<bool>("save_as_external_data").value_or(false)) return;
  if (name && one_file) {
    pipeline.notes.push_back(
        absl::StrCat("the data file is not called '", *name, "', but after the result, as in model.onnx_data"));
  }
  pass.Check(
      Append(pipeline, "reshard",
             {{"layout", std::string(one_file ? "one-file" : "file-per-tensor")}, {"size_threshold", threshold}}));
}

absl::Status TranslatePass(const JsonValue& json, const std::string& name, std::string_view origin,
                           Pipeline& pipeline) {
  Settings pass(json, "config", origin, absl::StrCat("Olive pass '", name, "'"));
  const std::string type = pass.Get<std::string>("type").value_or("");
  if (absl::EqualsIgnoreCase(type, "OnnxConversion") || absl::EqualsIgnoreCase(type, "OptimumConversion")) {
    pipeline.notes.push_back(
        absl::StrCat("Olive pass '", name, "' exports to ONNX, so it is skipped; the input must be an ONNX model"));
    TranslateStorage(pass, pipeline);
    return pass.status();  // Its other keys concern the export.
  }
  const auto known =
      std::ranges::find_if(kPasses, [&](const OlivePass& p) { return absl::EqualsIgnoreCase(p.type, type); });
  if (known == std::end(kPasses)) {
    Strings types;
    for (const OlivePass& other : kPasses) types.emplace_back(other.type);
    pass.Refuse(absl::StrCat("has the type '", type, "', which ortopt has no equivalent of; ", Suggest(type, types)));
    return pass.Finish();
  }
  pass.Take("disable_search");
  pass.Take("clean_run_cache");
  known->translate(pass, pipeline);
  TranslateStorage(pass, pipeline);
  return pass.Finish();
}

// In the order written, or in that of the one pass flow.
std::vector<const JsonValue*> OrderPasses(Settings& workflow) {
  const JsonValue *passes = workflow.Take("passes"), *flows = workflow.Take("pass_flows");
  std::vector<const JsonValue*> order;
  if (!passes || !passes->As<JsonValue::Object>()) return workflow.Refuse("needs an object of 'passes'"), order;
  if (flows && flows->children.size() != 1) {
    return workflow.Refuse(*flows, "must have one pass flow, not a choice"), order;
  }
  for (const JsonValue& entry : flows ? flows->children[0].children : passes->children) {
    const JsonValue* pass = !flows                    ? &entry
                            : entry.As<std::string>() ? passes->Find(*entry.As<std::string>())
                                                      : nullptr;
    if (!pass) return workflow.Refuse(entry, absl::StrCat("has no pass called ", entry.Describe())), order;
    order.push_back(pass);
  }
  return order;
}

void FindProviders(const JsonValue& json, std::set<std::string>& providers) {
  if (const std::string* text = json.As<std::string>(); text && text->ends_with("ExecutionProvider")) {
    providers.insert(*text);
  }
  for (const JsonValue& child : json.children) FindProviders(child, providers);
}

void TranslateTarget(Settings& workflow, Pipeline& pipeline) {
  const JsonValue *systems = workflow.Take("systems"), *target = workflow.Take("target");
  if (const std::string* name = target ? target->As<std::string>() : nullptr) {
    const JsonValue* system = systems ? systems->Find(*name) : nullptr;
    if (!system) workflow.Refuse(*target, absl::StrCat("targets '", *name, "', which is not among its 'systems'"));
    target = system;
  }
  std::set<std::string> providers;
  for (const JsonValue* place : {target, workflow.Take("execution_providers")}) {
    if (place) FindProviders(*place, providers);
  }
  const bool cpu = providers.erase("CPUExecutionProvider"), cuda = providers.erase("CUDAExecutionProvider");
  if (!providers.empty()) workflow.Refuse(absl::StrCat("targets ", *providers.begin(), "; ortopt knows CPU and CUDA"));
  if (cpu != cuda) pipeline.provider = cpu ? "cpu" : "cuda";
}

// Olive takes paths relative to the working directory.
void TranslatePaths(Settings& workflow, Pipeline& pipeline) {
  std::error_code ignored;
  const std::string name = workflow.Get<std::string>("output_name").value_or("model");
  if (const auto folder = workflow.Get<std::string>("output_dir")) {
    pipeline.output = fs::absolute(fs::path(*folder) / (name + ".onnx"), ignored);
  }
  const JsonValue* json = workflow.Take("input_model");
  if (!json) return;
  Settings model(*json, "config", workflow.origin(), "input_model");
  if (!absl::StartsWithIgnoreCase(model.Get<std::string>("type").value_or(""), "ONNXModel")) return;
  fs::path path = model.Get<std::string>("model_path").value_or("");
  if (const auto file = model.Get<std::string>("onnx_file_name"); file && path.extension() != ".onnx") path /= *file;
  if (!path.empty()) pipeline.input = fs::absolute(path, ignored);
  model.NoteUnused({"model_attributes", "inference_settings", "io_config"}, pipeline);
  workflow.Include(model);
}

absl::StatusOr<Pipeline> TranslateWorkflow(const JsonValue& json, std::string_view origin) {
  Pipeline pipeline{.name = std::string(origin)};
  Settings workflow(json, "engine", origin, "the Olive workflow");
  TranslatePaths(workflow, pipeline);
  TranslateTarget(workflow, pipeline);
  workflow.Accept({"search_strategy"}, false);
  workflow.NoteUnused({"cache_dir", "clean_cache", "clean_evaluation_cache", "data_configs", "evaluate_input_model",
                       "evaluator", "evaluators", "host", "log_severity_level", "log_to_file", "no_artifacts",
                       "ort_log_severity_level", "ort_py_log_severity_level", "workflow_id"},
                      pipeline);
  const std::vector<const JsonValue*> passes = OrderPasses(workflow);
  ABSL_RETURN_IF_ERROR(workflow.Finish());
  for (const JsonValue* pass : passes) {
    // A list holds alternatives to search among.
    const bool only_choice = pass->As<JsonValue::Array>() && pass->children.size() == 1;
    ABSL_RETURN_IF_ERROR(TranslatePass(only_choice ? pass->children[0] : *pass, pass->key, origin, pipeline));
  }
  return pipeline;
}

absl::StatusOr<Pipeline> ParseEither(std::string_view text, std::string_view origin, const Registry& registry) {
  ABSL_ASSIGN_OR_RETURN(const JsonValue json, ParseJson(text, origin));
  const JsonValue* passes = json.Find("passes");
  const bool is_olive =
      json.Find("input_model") || (passes && passes->As<JsonValue::Object>() && !passes->Find("pass"));
  return is_olive ? TranslateWorkflow(json, origin) : ParsePipeline(text, origin, registry);
}

}  // namespace

absl::StatusOr<Pipeline> OpenPipeline(std::string_view name_or_file, const Registry& registry) {
  return LoadPipeline(name_or_file, registry, ParseEither);
}

}  // namespace ortopt
