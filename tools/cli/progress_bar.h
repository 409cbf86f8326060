// Progress on a terminal, and Ctrl-C.
#pragma once

#include <chrono>
#include <string>

#include "tools/progress.h"

namespace ortopt::cli {

// While one exists, a signal to stop ends the process at once if there is nothing to clean up, and otherwise cancels
// the work at its next report of progress.
class ProgressBar {
 public:
  // It shows only if `wanted`, on a terminal, once the work has proved to be long.
  explicit ProgressBar(bool wanted);
  ProgressBar(const ProgressBar&) = delete;
  // Erases the bar. Ends the process by the signal, if one cancelled the work.
  ~ProgressBar();

  ProgressCallback callback() {
    return [this](const Progress& progress) { return Update(progress); };
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool Update(const Progress& progress);
  void Draw(const Progress& progress, Clock::time_point now);

  bool enabled_;
  bool drawn_ = false;
  bool cancelled_ = false;
  std::string stage_;
  Clock::time_point stage_start_;
  Clock::time_point next_draw_;
};

}  // namespace ortopt::cli
