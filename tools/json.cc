#include "tools/json.h"

#include <cmath>

#include "nlohmann/json.hpp"
#include "tools/version.h"

namespace ortopt {
namespace {

using Json = nlohmann::ordered_json;

std::string Dump(const Json& json, int indent = 2) {
  return json.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + (indent < 0 ? "" : "\n");
}

Json Encode(const auto& plain) { return plain; }
Json Encode(ByteSize size) { return size.bytes; }
Json Encode(const SizeOrName& size) {
  return std::visit([](const auto& value) { return Json(value); }, size);
}
Json Encode(const OptionValue& value);
Json Encode(const ModelFile& file);
Json Encode(const WeightStats& weights);
Json Encode(const Tally& tally);
Json Encode(const PassResult& pass);
Json Encode(const DeclineGroup& group);
Json Encode(const Step& step);
Json Encode(const BlockNode& node);
Json Encode(const OutputError& error);
Json Encode(const Problem& problem);
Json Encode(const Port& port);
Json Encode(const AttentionGroup& group);
Json Encode(const Change& change);
Json Encode(const BatchItem& item);

template <typename T>
Json Encode(const std::vector<T>& list) {
  Json json = Json::array();
  for (const T& element : list) json.push_back(Encode(element));
  return json;
}

template <typename T>
Json Encode(const std::map<std::string, T>& map) {
  Json::object_t object;
  // The keys are distinct, and an ordered object would search all earlier ones for each.
  for (const auto& [key, element] : map) object.push_back({key, Encode(element)});
  return object;
}

Json OrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json Encode(const OptionValue& value) {
  return std::visit([](const auto& typed) { return Encode(typed); }, value);
}

Json Encode(const Step& step) {
  if (step.options.empty()) return step.pass->name;
  Json json = {{"pass", step.pass->name}};
  for (const auto& [name, value] : step.options) json[name] = Encode(value);
  return json;
}

Json Encode(const ModelFile& file) { return {{"path", file.path.string()}, {"bytes", file.bytes}}; }

Json Encode(const WeightStats& weights) {
  return {{"tensors", weights.tensors}, {"elements", weights.elements}, {"bytes", weights.bytes}};
}

Json Encode(const ModelStats& stats) {
  return {{"files", Encode(stats.files)},
          {"bytes", stats.FileBytes()},
          {"ir_version", stats.ir_version},
          {"opsets", Encode(stats.opsets)},
          {"oldest_runtime", OrNull(stats.oldest_runtime)},
          {"needs_onnx_runtime", stats.needs_onnx_runtime},
          {"nodes", stats.nodes},
          {"operators", Encode(stats.operators)},
          {"weights", Encode(stats.weights)}};
}

Json Encode(const Tally& tally) { return {{"done", tally.done}, {"total", tally.total}}; }

Json Encode(const PassResult& pass) {
  return {{"pass", pass.name},
          {"seconds", pass.seconds},
          {"validation_seconds", pass.validation_seconds},
          {"changed", pass.changed},
          {"nodes_before", pass.nodes_before},
          {"nodes_after", pass.nodes_after},
          {"applied", Encode(pass.report.applied)},
          {"found", Encode(pass.report.found)},
          {"notes", pass.report.notes}};
}

Json Encode(const DeclineGroup& group) {
  return {{"pass", group.pass}, {"rule", group.rule}, {"reason", group.reason}, {"nodes", group.nodes}};
}

Json Encode(const BlockNode& node) {
  return {{"op", node.op}, {"name", node.name}, {"type", node.type}, {"inputs", node.inputs}};
}

Json Encode(const Block& block) {
  return block.nodes.empty() ? Json() : Json{{"repeats", block.repeats}, {"nodes", Encode(block.nodes)}};
}

Json Encode(const OutputError& error) {
  return {{"output", error.output}, {"largest_error", error.largest_error}, {"mismatch", OrNull(error.mismatch)}};
}

Json Encode(const Verification& verification) {
  return {{"verdict", Name(verification.verdict)},   {"reason", OrNull(verification.reason)},
          {"runtime", verification.runtime_version}, {"rtol", verification.tolerance.rtol},
          {"atol", verification.tolerance.atol},     {"inputs", verification.feeds},
          {"outputs", Encode(verification.outputs)}};
}

Json Encode(const Problem& problem) {
  return {{"place", problem.place},
          {"message", problem.message},
          {"advice", OrNull(problem.advice)},
          {"command", OrNull(problem.command)}};
}

Json Encode(const Port& port) { return {{"name", port.name}, {"type", port.type}, {"has_default", port.has_default}}; }

Json Known(int64_t number) { return number > 0 ? Json(number) : Json(); }

Json Encode(const AttentionGroup& group) {
  return {{"form", group.form},
          {"count", group.count},
          {"heads", Known(group.heads)},
          {"head_size", Known(group.head_size)}};
}

Json Encode(const Change& change) {
  return {{"section", change.section},
          {"item", change.item},
          {"before", OrNull(change.before)},
          {"after", OrNull(change.after)}};
}

Json Encode(const Report& report) {
  return {{"ortopt", Version()},
          {"pipeline", report.pipeline},
          {"target", report.target},
          {"provider", OrNull(report.provider)},
          {"seconds", report.seconds},
          {"before", Encode(report.before)},
          {"after", Encode(report.after)},
          {"passes", Encode(report.passes)},
          {"declined", Encode(GroupDeclines(report))},
          {"notes", report.notes},
          {"defects", report.defects},
          {"verification", report.verification ? Encode(*report.verification) : Json()},
          {"block_before", Encode(report.block_before)},
          {"block_after", Encode(report.block_after)}};
}

Json Encode(const BatchItem& item) {
  Json json = {{"input", item.files.input.string()},
               {"output", item.files.output.string()},
               {"state", Name(item.state)},
               {"message", OrNull(item.message)}};
  if (item.state == BatchItem::State::kFailed) return json;
  json.update({{"nodes_before", item.nodes_before},
               {"nodes_after", item.nodes_after},
               {"bytes_before", item.bytes_before},
               {"bytes_after", item.bytes_after},
               {"report", item.report ? Encode(*item.report) : Json()}});
  return json;
}

Json Limit(double limit) { return limit == std::floor(limit) ? Json(static_cast<int64_t>(limit)) : Json(limit); }

Json OptionSchema(const OptionSpec& spec) {
  const auto scalar = [&](Json type) {
    Json schema = {{"type", std::move(type)}};
    if (spec.minimum) schema["minimum"] = Limit(*spec.minimum);
    if (spec.maximum) schema["maximum"] = Limit(*spec.maximum);
    if (!spec.choices.empty()) schema["enum"] = spec.choices;
    return schema;
  };
  const auto list = [](Json items) { return Json{{"type", "array"}, {"items", std::move(items)}}; };
  const auto map = [](Json values) { return Json{{"type", "object"}, {"additionalProperties", std::move(values)}}; };
  const Json integer_or_string = scalar(Json::array({"integer", "string"}));
  const Json by_type[] = {scalar("boolean"),       scalar("integer"),
                          scalar("number"),        scalar("string"),
                          integer_or_string,       list(scalar("string")),
                          list(scalar("integer")), map(list(integer_or_string)),
                          map(scalar("integer")),  map(scalar(Json::array({"number", "boolean"}))),
                          map(scalar("string"))};
  static_assert(std::size(by_type) == std::variant_size_v<OptionValue>);
  Json schema = {{"description", spec.help}};
  schema.update(by_type[spec.default_value.index()]);
  if (spec.has_default) schema["default"] = Encode(spec.default_value);
  return schema;
}

Json StepSchema(const PassInfo& pass) {
  Json properties = {{"pass", {{"const", pass.name}}}};
  std::vector<std::string> required = {"pass"};
  for (const OptionSpec& spec : pass.options) {
    properties[spec.name] = OptionSchema(spec);
    if (spec.required) required.push_back(spec.name);
  }
  return {{"description", pass.summary},
          {"type", "object"},
          {"properties", properties},
          {"required", required},
          {"additionalProperties", false}};
}

}  // namespace

std::string ToJson(const OptionValue& value) { return Dump(Encode(value), -1); }

std::string ToJson(const Pipeline& pipeline) {
  Json json = {{"version", kPipelineVersion}};
  for (const auto& [key, text] : {std::pair("description", pipeline.description),
                                  {"input", pipeline.input.string()},
                                  {"output", pipeline.output.string()},
                                  {"target", pipeline.target},
                                  {"provider", pipeline.provider}}) {
    if (!text.empty()) json[key] = text;
  }
  json["passes"] = Encode(pipeline.steps);
  return Dump(json);
}

std::string ToJson(const Report& report) { return Dump(Encode(report)); }

std::string ToJson(const BatchItem& item) { return Dump(Encode(item)); }

std::string ToJson(const BatchReport& report) {
  return Dump({{"ortopt", Version()},
               {"seconds", report.seconds},
               {"models", Encode(report.models)},
               {"copied", report.copied},
               {"warnings", report.warnings},
               {"errors", report.errors}});
}

std::string ToJson(const CheckResult& result) {
  return Dump({{"model", result.model},
               {"target", OrNull(result.target)},
               {"loads", result.problems.empty()},
               {"problems", Encode(result.problems)},
               {"refusal", OrNull(result.refusal)}});
}

std::string ToJson(const Inspection& inspection) {
  const Architecture& architecture = inspection.architecture;
  Json json = Encode(inspection.stats);
  json.update({{"parameters", inspection.stats.AllWeights().elements},
               {"functions", inspection.functions},
               {"inputs", Encode(inspection.inputs)},
               {"outputs", Encode(inspection.outputs)},
               {"layers", Known(architecture.layers)},
               {"attention", Encode(architecture.attention)},
               {"cache", Encode(architecture.cache)},
               {"cache_heads", Known(architecture.cache_heads)},
               {"defects", inspection.defects}});
  return Dump(json);
}

std::string ToJson(const Diff& diff) {
  return Dump({{"changes", Encode(diff.changes)}, {"unread_tensors", diff.unread_tensors}});
}

std::string ToJson(const Verification& verification) { return Dump(Encode(verification)); }

std::string PipelineSchema(const Registry& registry) {
  std::vector<std::string> bare_names;
  Json steps = Json::array({nullptr});
  for (const std::string& name : registry.Names()) {
    steps.push_back(StepSchema(*registry.Find(name)));
    if (steps.back()["required"].size() == 1) bare_names.push_back(name);
  }
  steps[0] = {{"enum", bare_names}};
  const auto text = [](std::string_view help) { return Json{{"description", help}, {"type", "string"}}; };
  const Json properties = {
      {"$schema", text("This schema, for editors.")},
      {"version",
       {{"description", "The format's version."}, {"type", "integer"}, {"minimum", 1}, {"maximum", kPipelineVersion}}},
      {"description", text("What the pipeline is for.")},
      {"input", text("The model to read, relative to this file.")},
      {"output", text("The model to write, relative to this file.")},
      {"target", text("auto, ort, ort-1.N or onnx.")},
      {"provider", {{"description", "The one provider to optimize for."}, {"enum", Json::array({"cpu", "cuda"})}}},
      {"passes", {{"description", "The passes, in order."}, {"type", "array"}, {"items", {{"anyOf", steps}}}}}};
  return Dump({{"$schema", "http://json-schema.org/draft-07/schema#"},
               {"title", "ortopt pipeline"},
               {"type", "object"},
               {"properties", properties},
               {"required", Json::array({"passes"})},
               {"additionalProperties", false}});
}

}  // namespace ortopt
