// The command line's grammar.
#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <string>

#include "CLI/CLI.hpp"
#include "passes/options.h"
#include "tools/cli/commands.h"
#include "tools/cli/heap.h"
#include "tools/version.h"

namespace ortopt::cli {
namespace {

void AddPositional(CLI::App& app, const char* name, std::string& value, const char* help) {
  app.add_option(name, value, help)->option_text(" ")->required();
}

// An unset shell variable must not stand for the default.
std::string RefuseEmpty(const std::string& value) { return value.empty() ? "its value is empty" : ""; }

void AddTarget(CLI::App& app, Arguments& arguments) {
  app.add_option("--target", arguments.target, "Where it must run: auto, ort-1.16 and up, ort, or onnx [auto]")
      ->option_text("TARGET")
      ->check(RefuseEmpty);
  app.add_option("--provider", arguments.provider, "cpu or cuda, if only that one matters")->option_text("NAME");
}

CLI::Option* AddJson(CLI::App& app, Arguments& arguments) {
  return app.add_flag("--json", arguments.json, "Print JSON");
}

CLI::Option* AddOutput(CLI::App& app, Arguments& arguments) {
  CLI::Option* output =
      app.add_option("-o,--output", arguments.output, "Where to write the result")->option_text("FILE");
  AddJson(app, arguments);
  app.add_flag("-q,--quiet", arguments.quiet, "Print no summary and no progress");
  return output;
}

void AddPipeline(CLI::App& app, Arguments& arguments, const std::string& preset) {
  CLI::Option* pipeline = app.add_option("--pipeline", arguments.pipeline, "A preset or a JSON file [" + preset + "]");
  pipeline->option_text("NAME|FILE")->check(RefuseEmpty);
  app.add_option("--passes", arguments.passes, "Passes to run instead: names with commas, or JSON")
      ->option_text("LIST")
      ->check(RefuseEmpty)
      ->excludes(pipeline);
  AddTarget(app, arguments);
  app.add_flag("--explain", arguments.explain, "Say why rewrites were declined");
  app.add_option("--report", arguments.reports, "Write a report, as .json or .html")
      ->option_text("FILE")
      ->allow_extra_args(false);
  app.add_option("--dump", arguments.dump, "Write each pass's result as ONNX text")->option_text("FOLDER");
}

std::vector<CLI::Option*> AddVerifying(CLI::App& app, Arguments& arguments) {
  return {
      app.add_option("--inputs", arguments.inputs, "An .npz file, an ONNX test folder, or a folder of those")
          ->option_text("PATH")
          ->allow_extra_args(false),
      app.add_option("--rtol", arguments.rtol, "Relative tolerance [1e-4; 1e-2 with 16-bit floats]")->option_text("X"),
      app.add_option("--atol", arguments.atol, "Absolute tolerance [1e-5; 1e-3 with 16-bit floats]")->option_text("X"),
      app.add_option("--runtime", arguments.runtime, "A libonnxruntime.so, or a Python environment with one")
          ->option_text("PATH"),
      app.add_option("--timeout", arguments.timeout, "The time that each model may take [600]")
          ->option_text("SECONDS")};
}

void AddPrintPipeline(CLI::App& app, Arguments& arguments) {
  app.add_flag("--print-pipeline", arguments.print_pipeline, "Print the pipeline as JSON, and do not run it");
}

void AddVerifyFlag(CLI::App& app, Arguments& arguments) {
  CLI::Option* verify =
      app.add_flag("--verify", arguments.verify, "Write the result only if it computes what the source does");
  verify->group("VERIFYING");
  for (CLI::Option* option : AddVerifying(app, arguments)) option->needs(verify)->group("VERIFYING");
}

void AddOptimize(CLI::App& app, Arguments& arguments) {
  app.add_option("INPUT", arguments.models, "The model; or, for a batch, models and folders")->option_text(" ");
  AddOutput(app, arguments);
  AddPipeline(app, arguments, "default");
  AddPrintPipeline(app, arguments);
  app.add_option("-j,--jobs", arguments.jobs, "Models of a batch to work on at once [one for each core]")
      ->option_text("N");
  app.add_flag("--force", arguments.force, "Redo the models of a batch that are up to date");
  AddVerifyFlag(app, arguments);
}

// Flags of another tool that ask for what ortopt does anyway.
void AddSatisfied(CLI::App& app, std::initializer_list<const char*> names) {
  for (const char* name : names) app.add_flag(name)->group("");
}

void AddOrtOptimizer(CLI::App& app, Arguments& arguments) {
  OrtOptimizerRequest& request = arguments.ort;
  app.add_option("--input", arguments.input, "The model to optimize")->required();
  AddOutput(app, arguments);
  app.add_option("--model_type", request.model_type, "Not needed");
  app.add_option("--num_heads", request.num_heads, "Not needed; checked against the graph");
  app.add_option("--hidden_size", request.hidden_size, "Not needed; checked against the graph");
  app.add_option("--opt_level", request.opt_level, "Every level acts as 0");
  app.add_flag("--only_onnxruntime", request.only_onnxruntime, "Simplify, and do not fuse");
  app.add_flag("--use_gpu", request.use_gpu, "As --provider cuda");
  app.add_flag("--float16", request.float16, "Compute in float16, keeping the types of inputs and outputs");
  app.add_flag("--use_external_data_format", request.use_external_data_format, "Put the weights in a data file");
  app.add_flag("--use_multi_head_attention", request.use_multi_head_attention, "Never emit com.microsoft.Attention");
  app.add_flag("--verbose,--explain", arguments.explain, "Say why rewrites were declined");
  for (const std::string& name : OrtFusionNames()) {
    app.add_flag_callback("--disable_" + name, [&request, name] { request.disabled.push_back(name); })
        ->group("FUSIONS");
  }
  AddSatisfied(app, {"--convert_attribute", "--use_raw_attention_mask", "--use_group_norm_channels_first",
                     "--disable_symbolic_shape_infer"});
  AddTarget(app, arguments);
  AddPrintPipeline(app, arguments);
  AddVerifyFlag(app, arguments);
}

void AddSimplify(CLI::App& app, Arguments& arguments) {
  using Words = std::vector<std::string>;
  SimplifyRequest& request = arguments.simplify;
  const auto skip = [&request](const Words& names) {
    for (const std::string& name : names) {
      if (name.empty()) request.skip_all_but_folding = true;
      if (!name.empty()) request.skip.push_back(name);
    }
  };
  AddPositional(app, "INPUT", arguments.input, "The model to simplify");
  CLI::Option* output = app.add_option("OUTPUT", arguments.output, "Where to write the result")->option_text(" ");
  app.add_option("CHECK_N", arguments.check_n, "Above 0, as --verify")->option_text(" ");
  AddOutput(app, arguments)->excludes(output);
  app.add_option_function<Words>("--skip-optimization,--skip-optimizer", skip,
                                 "Rewrites to skip; with no names, all but folding")
      ->expected(0, -1)
      ->option_text("[NAME...]");
  app.add_option_function<Words>("--skip-optimizations,--skip-fusion-patterns", skip, "Rewrites to skip")
      ->option_text("NAME...");
  app.add_flag_callback("--skip-fuse-bn", [skip] { skip({"fuse_bn_into_conv"}); }, "Keep BatchNormalization");
  app.add_flag_callback("--skip-constant-folding", [skip] { skip({"constant_folding"}); }, "Fold no constants");
  app.add_flag("--skip-shape-inference,--no-shape-infer", request.skip_shape_inference)->group("");
  app.add_option("--overwrite-input-shape,--input-shape,--input-shapes", arguments.shapes, "Fix the shapes of inputs")
      ->option_text("[NAME:]1,3,...");
  app.add_option("--test-input-shape", arguments.test_shapes)->group("");
  app.add_option("--inputs", request.inputs, "Cut the graph at these values")->option_text("NAME...");
  app.add_option("--outputs", request.outputs, "End the graph at these values")->option_text("NAME...");
  app.add_option("--unused-output", request.unused_outputs, "Drop these outputs")->option_text("NAME...");
  app.add_option("--no-large-tensor,--size-threshold", arguments.max_folded_size,
                 "The most that folding a node may add")
      ->expected(0, 1)
      ->default_str("1KiB")
      ->option_text("[SIZE]");
  app.add_flag("--mutable-initializer", request.mutable_initializer,
               "Let callers still override initializers that are inputs");
  app.add_option("--target-opset", request.target_opset, "Convert to this opset")->option_text("N");
  app.add_option("--dtype", request.dtype, "Convert to fp16 or fp32, inputs and outputs too")->option_text("TYPE");
  app.add_flag("--save-as-external-data", request.save_as_external_data, "Put the weights in a data file");
  app.add_flag("--model-check,--verify", arguments.verify, "Write the result only if it computes what the source does");
  app.add_option("--check-rtol", arguments.rtol, "Relative tolerance of that check")->option_text("X");
  app.add_option("--check-atol", arguments.atol, "Absolute tolerance of that check")->option_text("X");
  app.add_flag("--verbose,--explain", arguments.explain, "Say why rewrites were declined");
  AddSatisfied(app, {"--inline-functions", "--include-subgraph", "--enable-fuse-bn", "--dynamic-input-shape",
                     "--skip-schema-import"});
  AddPrintPipeline(app, arguments);
}

void AddCheck(CLI::App& app, Arguments& arguments) {
  AddPositional(app, "MODEL", arguments.input, "The model to check");
  AddTarget(app, arguments);
  AddJson(app, arguments);
}

void AddInspect(CLI::App& app, Arguments& arguments) {
  AddPositional(app, "MODEL", arguments.input, "The model to describe");
  app.add_flag("--text", arguments.text, "Print the whole graph as ONNX text")->excludes(AddJson(app, arguments));
}

void AddTwoModels(CLI::App& app, Arguments& arguments) {
  AddPositional(app, "A", arguments.input, "The source");
  AddPositional(app, "B", arguments.second_input, "The model to compare with it");
  AddJson(app, arguments);
}

void AddDiff(CLI::App& app, Arguments& arguments) {
  AddTwoModels(app, arguments);
  app.add_flag("--weights", arguments.weights, "Compare the values of tensors above 1 KiB too");
}

void AddVerify(CLI::App& app, Arguments& arguments) {
  AddTwoModels(app, arguments);
  AddVerifying(app, arguments);
}

void AddExtract(CLI::App& app, Arguments& arguments) {
  AddPositional(app, "MODEL", arguments.input, "The model to cut");
  AddOutput(app, arguments)->required();
  app.add_option("--inputs", arguments.inputs, "The values to start from")->option_text("NAME...");
  app.add_option("--outputs", arguments.outputs, "The values to end at [the model's outputs]")->option_text("NAME...");
}

void AddMerge(CLI::App& app, Arguments& arguments) {
  AddPositional(app, "DECODER", arguments.input, "The decoder for the first step");
  AddPositional(app, "WITH_CACHE", arguments.second_input, "The decoder that takes a cache");
  AddOutput(app, arguments)->required();
  AddPipeline(app, arguments, "copy");
}

void AddPasses(CLI::App& app, Arguments& arguments) {
  CLI::Option* pass = app.add_option("PASS", arguments.pass, "Only this pass")->option_text(" ");
  CLI::Option* json = app.add_flag("--json", arguments.json, "Print the JSON Schema of pipeline files")->excludes(pass);
  app.add_flag("--markdown", arguments.markdown, "Print the reference page")->excludes(pass, json);
}

struct Command {
  const char* name;
  const char* help;
  void (*add_options)(CLI::App&, Arguments&);
  int (*run)(const Arguments&);
};

constexpr Command kCommands[] = {
    {"check", "Say whether a model will load, and how to mend it", AddCheck, RunCheck},
    {"inspect", "Describe a model's interface, weights and architecture", AddInspect, RunInspect},
    {"diff", "List what differs between two models", AddDiff, RunDiff},
    {"verify", "Run two models on ONNX Runtime, and compare their outputs", AddVerify, RunVerify},
    {"extract", "Cut out the graph between named values", AddExtract, RunExtract},
    {"simplify", "Simplify to standard operators, with the flags of onnxsim and onnxslim", AddSimplify, RunSimplify},
    {"merge", "Join a decoder and its twin that takes a cache", AddMerge, RunMerge},
    {"passes", "List the passes, their options, and the presets", AddPasses, RunPasses},
};

// The exit status, if parsing ends the run.
std::optional<int> Parse(CLI::App& app, int argc, char** argv) {
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : WrongUsage(error.what());
  }
  return std::nullopt;
}

// ONNX Runtime's optimizer is known by its --input.
bool HasOrtOptimizerFlags(int argc, char** argv) {
  return argc > 1 && argv[1][0] == '-' && std::any_of(argv + 1, argv + argc, [](std::string_view word) {
           return word == "--input" || word.starts_with("--input=");
         });
}

int Run(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Repairs, simplifies and fuses ONNX models.", "ortopt");
  app.get_formatter()->right_column_width(75);
  if (HasOrtOptimizerFlags(argc, argv)) {
    AddOrtOptimizer(app, arguments);
    const std::optional<int> status = Parse(app, argc, argv);
    return status ? *status : RunOrtOptimizer(arguments);
  }
  app.usage("Usage: ortopt INPUT... -o OUTPUT [OPTIONS]\n       ortopt COMMAND ...");
  app.set_version_flag("--version", "ortopt " + std::string(Version()));
  app.require_subcommand(0, 1);
  AddOptimize(app, arguments);
  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    command.add_options(*app.add_subcommand(command.name, command.help)->group("COMMANDS")->usage(""), arguments);
    names.emplace_back(command.name);
  }
  if (const std::optional<int> status = Parse(app, argc, argv)) return *status;
  for (const Command& command : kCommands) {
    if (!app.got_subcommand(command.name)) continue;
    if (std::strcmp(argv[1], command.name) == 0) return command.run(arguments);
    return WrongUsage("the command '" + std::string(command.name) + "' must come first");
  }
  const std::vector<std::string>& words = arguments.models;
  if (std::error_code ignored; words.size() > 1 && words[0].find_first_of("./") == std::string::npos &&
                               !std::filesystem::exists(words[0], ignored)) {
    return WrongUsage("unknown command '" + words[0] + "'; " + Suggest(words[0], names));
  }
  return RunOptimize(arguments);
}

}  // namespace
}  // namespace ortopt::cli

int main(int argc, char** argv) {
  ortopt::cli::PutHeapInHugePages();
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size then gives an error, after which the writer cleans up.
  const int status = ortopt::cli::Run(argc, argv);
  if (std::fflush(stdout) == 0 && !std::ferror(stdout)) return status;
  std::fprintf(stderr, "error: cannot write to standard output: %s\n", std::strerror(errno));
  return ortopt::cli::kFailed;
}
