// What each command does with its arguments. Each returns the exit status.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tools/peers/peers.h"

namespace ortopt::cli {

inline constexpr int kDone = 0;
inline constexpr int kFailed = 1;
inline constexpr int kWrongUsage = 2;

// Empty where it was not given.
struct Arguments {
  std::vector<std::string> models;  // To optimize.
  std::string input;
  std::string second_input;
  std::string output;
  std::string pipeline;
  std::string passes;
  std::string target;
  std::string provider;
  std::vector<std::string> reports;
  std::string dump;
  std::string pass;
  std::vector<std::string> inputs;  // Files to verify with, or values to cut at.
  std::vector<std::string> outputs;
  std::string runtime;
  std::optional<double> rtol;
  std::optional<double> atol;
  std::optional<int> timeout;
  std::optional<int> jobs;
  OrtOptimizerRequest ort;
  SimplifyRequest simplify;
  std::vector<std::string> shapes;
  std::vector<std::string> test_shapes;
  std::string max_folded_size;
  std::string check_n = "0";  // As text, since the value of an unknown flag lands here, and that flag is the error.
  bool force = false;
  bool verify = false;
  bool explain = false;
  bool json = false;
  bool quiet = false;
  bool markdown = false;
  bool print_pipeline = false;
  bool text = false;
  bool weights = false;
};

int RunOptimize(const Arguments& arguments);
int RunOrtOptimizer(const Arguments& arguments);
int RunSimplify(const Arguments& arguments);
int RunCheck(const Arguments& arguments);
int RunInspect(const Arguments& arguments);
int RunDiff(const Arguments& arguments);
int RunVerify(const Arguments& arguments);
int RunExtract(const Arguments& arguments);
int RunMerge(const Arguments& arguments);
int RunPasses(const Arguments& arguments);

// Prints the message, and returns kWrongUsage.
int WrongUsage(std::string_view message);

}  // namespace ortopt::cli
