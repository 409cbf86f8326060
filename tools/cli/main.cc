// The command line's grammar.
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <string>

#include "CLI/CLI.hpp"
#include "tools/cli/commands.h"
#include "tools/version.h"

namespace ortopt::cli {
namespace {

void AddTarget(CLI::App& app, Arguments& arguments, const std::string& help) {
  app.add_option("--target", arguments.target, help)->option_text("TARGET");
  app.add_option("--provider", arguments.provider, "cpu or cuda, if only that one matters")->option_text("NAME");
}

void AddOptimize(CLI::App& app, Arguments& arguments) {
  app.add_option("INPUT", arguments.input, "The model to optimize")->option_text(" ");
  app.add_option("-o,--output", arguments.output, "Where to write the result")->option_text("FILE");
  CLI::Option* pipeline = app.add_option("--pipeline", arguments.pipeline, "A preset or a JSON file [default]");
  pipeline->option_text("NAME|FILE");
  app.add_option("--passes", arguments.passes, "Passes to run instead: names with commas, or JSON")
      ->option_text("LIST")
      ->excludes(pipeline);
  AddTarget(app, arguments, "Where the result must run: auto, ort-1.16 and up, ort, or onnx [auto]");
  app.add_flag("--explain", arguments.explain, "Say why rewrites were declined");
  app.add_flag("--print-pipeline", arguments.print_pipeline, "Print the pipeline as JSON, and do not run it");
  app.add_flag("--json", arguments.json, "Print the report as JSON");
  app.add_flag("-q,--quiet", arguments.quiet, "Print no summary and no progress");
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
    {"passes", "List the passes, their options, and the presets", AddPasses, RunPasses},
};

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
