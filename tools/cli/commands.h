// What each command does with its arguments. Each returns the exit status.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ortopt::cli {

inline constexpr int kDone = 0;
inline constexpr int kFailed = 1;
inline constexpr int kWrongUsage = 2;

// Empty where it was not given.
struct Arguments {
  std::string input;
  std::string output;
  std::string pipeline;
  std::string passes;
  std::string target;
  std::string provider;
  std::string report;
  std::string dump;
  std::string pass;
  bool explain = false;
  bool json = false;
  bool quiet = false;
  bool markdown = false;
  bool print_pipeline = false;
};

int RunOptimize(const Arguments& arguments);
int RunPasses(const Arguments& arguments);

// Prints the message, and returns kWrongUsage.
int WrongUsage(std::string_view message);

}  // namespace ortopt::cli
