#include <algorithm>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tools/peers/peers.h"
#include "tools/verify/feeds.h"

namespace ortopt {
namespace {

using Strings = std::vector<std::string>;

// Another tool's name for a rewrite, and our rules that do it. Where there are none, we never make that rewrite.
using Alias = std::pair<std::string_view, std::string_view>;

constexpr Alias kOrtFusions[] = {{"attention", "attention packed-attention"},
                                 {"bias_add", ""},
                                 {"bias_gelu", "bias-gelu"},
                                 {"bias_skip_layer_norm", "residual-norm"},
                                 {"bias_splitgelu", ""},
                                 {"embed_layer_norm", ""},
                                 {"gelu", "gelu bias-gelu"},
                                 {"group_norm", ""},
                                 {"layer_norm", "norm norm-parameters norm-casts residual-norm"},
                                 {"nhwc_conv", ""},
                                 {"packed_kv", ""},
                                 {"packed_qkv", "packed-attention"},
                                 {"rotary_embeddings", "rotary"},
                                 {"skip_group_norm", ""},
                                 {"skip_layer_norm", "residual-norm"}};

constexpr std::string_view kFolding = "fold-constants known-contents shared-shapes";
constexpr std::string_view kMovement = "movement-chain cancel-transposes cancel-reshapes";

constexpr Alias kSimplifications[] = {
    // onnxsim
    {"eliminate_common_subexpression", "common-subexpression"},
    {"eliminate_duplicate_initializer", "equal-constants tied-weights"},
    {"eliminate_identity", "identity"},
    {"eliminate_if_with_const_cond", "known-if"},
    {"eliminate_nop_cast", "idle-cast"},
    {"eliminate_nop_dropout", "dropout"},
    {"eliminate_nop_pad", "idle-pad"},
    {"eliminate_nop_transpose", kMovement},
    {"fuse_add_bias_into_conv", "fold-output-affine"},
    {"fuse_bn_into_conv", "fold-output-affine fold-input-affine"},
    {"fuse_consecutive_concats", "concat-operands"},
    {"fuse_consecutive_transposes", kMovement},
    {"fuse_matmul_add_bias_into_gemm", "add-into-gemm"},
    {"fuse_pad_into_conv", "absorb-pad"},
    {"fuse_pad_into_pool", "absorb-pad"},
    {"fuse_qkv", ""},
    {"fuse_transpose_into_gemm", "transpose-into-gemm"},
    // onnxslim
    {"constant_folding", kFolding},
    {"subexpression_elimination", "common-subexpression"},
    {"weight_tying", "equal-constants tied-weights"},
    {"EliminationConcat", "concat-operands"},
    {"EliminationReshape", kMovement},
    {"EliminationReshapeAs", "constant-reshape"},
    {"EliminationSlice", "idle-slice slice-chain"},
    {"EliminationTranspose", kMovement},
    {"EliminationUnsqueeze", kMovement},
    {"FusionConcatReshape", "constant-reshape"},
    {"FusionConvAdd", "fold-output-affine"},
    {"FusionConvBN", "fold-output-affine"},
    {"FusionConvMul", "fold-output-affine"},
    {"FusionConvTransposeAdd", "fold-output-affine"},
    {"FusionConvTransposeBN", "fold-output-affine"},
    {"FusionConvTransposeMul", "fold-output-affine"},
    {"FusionGemm", "add-into-gemm"},
    {"FusionGemmAdd", "add-into-gemm fold-output-affine"},
    {"FusionGemmMul", "fold-output-affine"},
    {"FusionPadConv", "absorb-pad"},
    {"FusionReduce", "keepdims"},
};

// A name may also be one of `own_rules`.
absl::StatusOr<Strings> RulesFor(const Strings& names, std::span<const Alias> aliases, const Strings& own_rules = {}) {
  std::set<std::string> rules;
  for (const std::string& name : names) {
    if (const auto alias = std::ranges::find(aliases, name, &Alias::first); alias != aliases.end()) {
      for (const std::string_view rule : absl::StrSplit(alias->second, ' ', absl::SkipEmpty())) rules.emplace(rule);
    } else if (std::ranges::count(own_rules, name) > 0) {
      rules.insert(name);
    } else {
      Strings known;
      for (const Alias& other : aliases) known.emplace_back(other.first);
      return absl::InvalidArgumentError(absl::StrCat("ortopt cannot skip '", name, "'; ", Suggest(name, known)));
    }
  }
  return Strings(rules.begin(), rules.end());
}

absl::StatusOr<OptionValues> SimplifyOptions(const SimplifyRequest& request) {
  const std::vector<OptionSpec>& specs = BuiltInPasses().Find("simplify")->options;
  const Strings& all_rules = std::ranges::find(specs, "skip", &OptionSpec::name)->choices;
  Strings names = request.skip;
  if (std::erase(names, "graph_fusion") > 0 || request.skip_all_but_folding) {
    const Strings folding = absl::StrSplit(kFolding, ' ');
    for (const std::string& rule : all_rules) {
      if (std::ranges::count(folding, rule) == 0) names.push_back(rule);
    }
  }
  ABSL_ASSIGN_OR_RETURN(const Strings skip, RulesFor(names, kSimplifications, all_rules));
  OptionValues options;
  if (!skip.empty()) options["skip"] = skip;
  if (!request.mutable_initializer) options["freeze_initializers"] = true;
  if (request.max_folded_size) options["max_growth"] = *request.max_folded_size;
  return options;
}

absl::Status AppendCut(const SimplifyRequest& request, const Model& model, Pipeline& pipeline) {
  Strings outputs = request.outputs;
  if (outputs.empty() && !request.unused_outputs.empty()) {
    for (const OutputPort& port : model.graph().output_ports) outputs.push_back(port.name);
  }
  for (const std::string& name : request.unused_outputs) {
    if (std::erase(outputs, name) == 0) {
      return absl::InvalidArgumentError(absl::StrCat("there is no output '", name, "'; ", Suggest(name, outputs)));
    }
    if (outputs.empty()) return absl::InvalidArgumentError("at least one output must stay");
  }
  if (outputs.empty() && request.inputs.empty()) return absl::OkStatus();
  return Append(pipeline, "extract", {{"inputs", request.inputs}, {"outputs", outputs}});
}

absl::Status AppendShapes(ShapeMap shapes, const Model& model, Pipeline& pipeline) {
  if (auto unnamed = shapes.extract("")) {
    const std::vector<Value*> inputs = RequiredInputs(model);
    if (inputs.size() != 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("the model has ", inputs.size(), " inputs, so a shape needs a name, as in input_ids:1,128"));
    }
    shapes[inputs[0]->name] = unnamed.mapped();
  }
  return shapes.empty() ? absl::OkStatus() : Append(pipeline, "set-shapes", {{"inputs", shapes}});
}

absl::Status AppendIf(bool wanted, Pipeline& pipeline, std::string_view pass, OptionValues options = {}) {
  return wanted ? Append(pipeline, pass, std::move(options)) : absl::OkStatus();
}

}  // namespace

absl::Status Append(Pipeline& pipeline, std::string_view pass, OptionValues options) {
  ABSL_ASSIGN_OR_RETURN(Step step, MakeStep(pass, std::move(options)));
  pipeline.steps.push_back(std::move(step));
  return absl::OkStatus();
}

Strings OrtFusionNames() {
  Strings names;
  for (const Alias& alias : kOrtFusions) names.emplace_back(alias.first);
  return names;
}

absl::StatusOr<Pipeline> OrtOptimizerPipeline(const OrtOptimizerRequest& request) {
  Pipeline pipeline{.name = "the transformers optimizer's flags",
                    .provider = request.use_gpu ? "cuda" : "",
                    .stated_heads = request.num_heads,
                    .stated_hidden_size = request.hidden_size};
  if (request.opt_level > 0) {
    pipeline.notes.push_back(absl::StrCat("opt_level ", *request.opt_level,
                                          " acts as 0: the graph is always simplified, ",
                                          "and the runtime makes the rewrites for its hardware on loading"));
  }
  Strings disabled = request.disabled;
  if (request.use_multi_head_attention) disabled.emplace_back("packed_qkv");
  ABSL_ASSIGN_OR_RETURN(const Strings skip, RulesFor(disabled, kOrtFusions));
  OptionValues fuse;
  if (!skip.empty()) fuse["skip"] = skip;
  if (request.use_gqa) fuse["generation"] = true;
  for (const char* pass : {"unify-dtypes", "simplify", "fit-target"}) ABSL_RETURN_IF_ERROR(Append(pipeline, pass));
  ABSL_RETURN_IF_ERROR(AppendIf(!request.only_onnxruntime, pipeline, "fuse", fuse));
  ABSL_RETURN_IF_ERROR(Append(pipeline, "simplify"));
  ABSL_RETURN_IF_ERROR(AppendIf(request.float16, pipeline, "fp16",
                                {{"keep_io_types", request.keep_io_types},
                                 {"exclude_ops", request.force_fp32_ops},
                                 {"exclude_nodes", request.force_fp32_nodes}}));
  ABSL_RETURN_IF_ERROR(AppendIf(request.use_external_data_format, pipeline, "reshard"));
  ABSL_RETURN_IF_ERROR(Append(pipeline, "fit-target"));
  return pipeline;
}

absl::Status AddInputShape(std::string_view text, ShapeMap& shapes) {
  const size_t colon = text.rfind(':');  // A name may have colons of its own.
  std::vector<SizeOrName>& shape = shapes[std::string(colon == text.npos ? "" : text.substr(0, colon))] = {};
  for (const std::string_view dim : absl::StrSplit(text.substr(colon + 1), ',')) {
    int64_t size = 0;
    if (!absl::SimpleAtoi(dim, &size) || size < 0) {
      return absl::InvalidArgumentError(absl::StrCat("'", text, "' is no shape; write it as name:1,3,224,224"));
    }
    shape.emplace_back(size);
  }
  return absl::OkStatus();
}

absl::StatusOr<Pipeline> SimplifyPipeline(const SimplifyRequest& request, const Model& model) {
  if (!request.dtype.empty() && request.dtype != "fp16" && request.dtype != "fp32") {
    return absl::InvalidArgumentError(absl::StrCat("the dtype must be fp16 or fp32, not '", request.dtype, "'"));
  }
  Pipeline pipeline{.name = "simplify", .target = "onnx"};
  if (request.skip_shape_inference) {
    pipeline.notes.emplace_back("shapes are inferred all the same: every rewrite is proved by them");
  }
  ABSL_ASSIGN_OR_RETURN(const OptionValues simplify, SimplifyOptions(request));
  ABSL_RETURN_IF_ERROR(AppendCut(request, model, pipeline));
  ABSL_RETURN_IF_ERROR(AppendShapes(request.input_shapes, model, pipeline));
  ABSL_RETURN_IF_ERROR(Append(pipeline, "unify-dtypes"));
  ABSL_RETURN_IF_ERROR(AppendIf(request.dtype == "fp32", pipeline, "fp32", {{"keep_io_types", false}}));
  ABSL_RETURN_IF_ERROR(Append(pipeline, "simplify", simplify));
  ABSL_RETURN_IF_ERROR(AppendIf(request.target_opset.has_value(), pipeline, "convert-opset",
                                {{"opset", request.target_opset.value_or(0)}}));
  ABSL_RETURN_IF_ERROR(Append(pipeline, "fit-target"));
  ABSL_RETURN_IF_ERROR(Append(pipeline, "simplify", simplify));
  ABSL_RETURN_IF_ERROR(AppendIf(request.dtype == "fp16", pipeline, "fp16", {{"keep_io_types", false}}));
  ABSL_RETURN_IF_ERROR(AppendIf(request.save_as_external_data, pipeline, "reshard"));
  return pipeline;
}

}  // namespace ortopt
