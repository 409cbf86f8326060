#include "tools/cli/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tools/text.h"

namespace ortopt::cli {
namespace {

constexpr std::chrono::milliseconds kQuietStart(400);
constexpr std::chrono::milliseconds kRedrawInterval(100);
constexpr char kEraseLine[] = "\r\x1b[K";

std::atomic<bool> needs_clean_up = false;
std::atomic<int> stop_signal = 0;

// Dying by the signal tells a calling shell script to stop too.
void DieBy(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// A second Ctrl-C does not wait.
void OnStopSignal(int signal) {
  const bool again = stop_signal.exchange(signal) == SIGINT && signal == SIGINT;
  if (again || !needs_clean_up) DieBy(signal);
}

}  // namespace

ProgressBar::ProgressBar(bool wanted)
    : enabled_(wanted && isatty(STDERR_FILENO)), next_draw_(Clock::now() + kQuietStart) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(signal, OnStopSignal) == SIG_IGN) std::signal(signal, SIG_IGN);  // As under nohup.
  }
}

ProgressBar::~ProgressBar() {
  needs_clean_up = false;
  if (drawn_) std::fputs(kEraseLine, stderr);
  if (!cancelled_) return;
  std::fputs("interrupted\n", stderr);
  DieBy(stop_signal);
}

bool ProgressBar::Update(const Progress& progress) {
  needs_clean_up = progress.needs_clean_up;
  const Clock::time_point now = Clock::now();
  if (progress.stage != stage_) stage_ = progress.stage, stage_start_ = now;
  if (enabled_ && now >= next_draw_) Draw(progress, now);
  cancelled_ = stop_signal != 0;
  return !cancelled_;
}

void ProgressBar::Draw(const Progress& progress, Clock::time_point now) {
  constexpr int kCells = 24;
  std::string line = absl::StrCat(kEraseLine, stage_, " ");
  if (progress.total_bytes > 0) {
    const double part = std::min(static_cast<double>(progress.done_bytes) / progress.total_bytes, 1.0);
    absl::StrAppendFormat(&line, "[%-*s] %s of %s", kCells, std::string(static_cast<int>(part * kCells), '#'),
                          FormatBytes(progress.done_bytes), FormatBytes(progress.total_bytes));
    const double elapsed = std::chrono::duration<double>(now - stage_start_).count();
    if (part > 0) absl::StrAppend(&line, ", ", FormatSeconds(elapsed * (1 - part) / part), " left");
  } else {
    line += "...";
  }
  std::fputs(line.c_str(), stderr);
  drawn_ = true;
  next_draw_ = now + kRedrawInterval;
}

}  // namespace ortopt::cli
