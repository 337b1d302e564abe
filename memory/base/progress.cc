#include "ferry/memory/base/progress.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <cstdio>
#include <memory>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/launcher.h"

namespace ferry::internal {
namespace {

constexpr absl::Duration kPeriod = absl::Milliseconds(250);

// A terminal has one last line.
std::atomic<bool> line_is_taken{false};

}  // namespace

struct Progress::Line {
  // The text never gets shorter, so it covers the last without escape codes.
  void Draw(const char* end) const {
    const absl::Duration elapsed = absl::Now() - start;
    if (elapsed < settings().delay) return;
    const std::string text = absl::StrFormat(
        "\rferry: %s: %d%% in %d s%s", title, done.load() * 100 / total,
        absl::ToInt64Seconds(elapsed), end);
    dprintf(settings().descriptor, "%s", text.c_str());
  }

  static void* Tick(void* self) {
    const auto& line = *static_cast<Line*>(self);
    while (!line.ended.WaitForNotificationWithTimeout(kPeriod)) line.Draw("");
    line.Draw("\n");
    return nullptr;
  }

  std::string title;
  size_t total = 0;
  std::atomic<size_t> done{0};
  absl::Time start = absl::Now();
  absl::Notification ended;
  pthread_t ticker = {};
};

Progress::Settings& Progress::settings() {
  static Settings settings;
  return settings;
}

Progress::Progress(absl::string_view what, size_t bytes, size_t passes) {
  if (bytes < settings().min_bytes || isatty(settings().descriptor) == 0 ||
      ReadLaunch().rank > 0 || line_is_taken.exchange(true)) {
    return;
  }
  line_ = std::make_unique<Line>();
  line_->title = absl::StrFormat("%s (%s)", what, FormatBytes(bytes));
  line_->total = bytes * passes;
  // std::thread would throw where the system has no more threads to give.
  if (pthread_create(&line_->ticker, nullptr, Line::Tick, line_.get()) != 0) {
    line_.reset();
    line_is_taken = false;
  }
}

Progress::~Progress() {
  if (line_ == nullptr) return;
  line_->ended.Notify();
  pthread_join(line_->ticker, nullptr);
  line_is_taken = false;
}

void Progress::Advance(size_t bytes) {
  if (line_ != nullptr) line_->done += bytes;
}

}  // namespace ferry::internal
