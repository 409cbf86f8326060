// The command line's grammar.
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <string>

#include "CLI/CLI.hpp"
#include "passes/options.h"
#include "tools/cli/commands.h"
#include "tools/version.h"

namespace ortopt::cli {
namespace {

void AddPositional(CLI::App& app, const char* name, std::string& value, const char* help) {
  app.add_option(name, value, help)->option_text(" ")->required();
}

void AddTarget(CLI::App& app, Arguments& arguments) {
  app.add_option("--target", arguments.target, "Where it must run: auto, ort-1.16 and up, ort, or onnx [auto]")
      ->option_text("TARGET");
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
  pipeline->option_text("NAME|FILE");
  app.add_option("--passes", arguments.passes, "Passes to run instead: names with commas, or JSON")
      ->option_text("LIST")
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

void AddOptimize(CLI::App& app, Arguments& arguments) {
  app.add_option("INPUT", arguments.input, "The model to optimize")->option_text(" ");
  AddOutput(app, arguments);
  AddPipeline(app, arguments, "default");
  app.add_flag("--print-pipeline", arguments.print_pipeline, "Print the pipeline as JSON, and do not run it");
  CLI::Option* verify =
      app.add_flag("--verify", arguments.verify, "Write the result only if it computes what the source does");
  verify->group("VERIFYING");
  for (CLI::Option* option : AddVerifying(app, arguments)) option->needs(verify)->group("VERIFYING");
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
    {"merge", "Join a decoder and its twin that takes a cache", AddMerge, RunMerge},
    {"passes", "List the passes, their options, and the presets", AddPasses, RunPasses},
};

// `first` was taken for the input, and another word followed.
std::string ExplainExtraWord(const std::string& first) {
  if (first.find_first_of("./") != std::string::npos) return "give one input, and the output after -o";
  std::vector<std::string> names;
  for (const Command& command : kCommands) names.emplace_back(command.name);
  return "unknown command '" + first + "'; " + Suggest(first, names);
}

int Run(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Repairs, simplifies and fuses ONNX models.", "ortopt");
  app.usage("Usage: ortopt INPUT -o OUTPUT [OPTIONS]\n       ortopt COMMAND ...");
  app.set_version_flag("--version", "ortopt " + std::string(Version()));
  app.get_formatter()->right_column_width(75);
  app.require_subcommand(0, 1);
  AddOptimize(app, arguments);
  for (const Command& command : kCommands) {
    CLI::App* subcommand = app.add_subcommand(command.name, command.help)->group("COMMANDS")->usage("");
    command.add_options(*subcommand, arguments);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ExtrasError& error) {
    const bool extra_model = app.get_subcommands().empty() && app.remaining().front()[0] != '-';
    return WrongUsage(extra_model ? ExplainExtraWord(arguments.input) : error.what());
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : WrongUsage(error.what());
  }
  for (const Command& command : kCommands) {
    if (!app.got_subcommand(command.name)) continue;
    if (std::strcmp(argv[1], command.name) == 0) return command.run(arguments);
    return WrongUsage("the command '" + std::string(command.name) + "' must come first");
  }
  return RunOptimize(arguments);
}

}  // namespace
}  // namespace ortopt::cli

int main(int argc, char** argv) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size then gives an error, after which the writer cleans up.
  const int status = ortopt::cli::Run(argc, argv);
  if (std::fflush(stdout) == 0 && !std::ferror(stdout)) return status;
  std::fprintf(stderr, "error: cannot write to standard output: %s\n", std::strerror(errno));
  return ortopt::cli::kFailed;
}
