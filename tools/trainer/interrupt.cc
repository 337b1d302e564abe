#include "ferry/tools/trainer/interrupt.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>

namespace ferry::trainer {
namespace {

std::atomic<int> caught_signal = 0;
std::atomic<int64_t> caught_at_ms = 0;

// Launchers often forward a signal that the terminal has sent already, so a
// repeat counts only after a pause.
void Note(int signal) {
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
  if (caught_signal == 0) {
    caught_at_ms = now_ms;
    caught_signal = signal;
  } else if (now_ms - caught_at_ms >= 1000) {
    _exit(128 + signal);
  }
}

}  // namespace

void CatchInterrupts() {
  std::signal(SIGINT, Note);
  std::signal(SIGTERM, Note);
}

int CaughtSignal() { return caught_signal; }

}  // namespace ferry::trainer
