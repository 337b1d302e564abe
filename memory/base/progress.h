// A line on the terminal that shows how far slow start-up work has come.

#ifndef FERRY_MEMORY_BASE_PROGRESS_H_
#define FERRY_MEMORY_BASE_PROGRESS_H_

#include <unistd.h>

#include <cstddef>
#include <memory>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "ferry/memory/base/byte_size.h"

namespace ferry::internal {

// Writes nothing unless the standard error is a terminal and the work turns out
// to be slow. Only a job's first rank writes, and only for the outermost work.
// The seconds go on counting during a long call into the driver.
class Progress {
 public:
  struct Settings {
    int descriptor = STDERR_FILENO;
    size_t min_bytes = 256 * kMiB;
    absl::Duration delay = absl::Seconds(1);
  };
  // Tests change them, while no Progress exists.
  static Settings& settings();

  // `what` reads like "pinning weights". The work makes `passes` passes over
  // `bytes` bytes.
  Progress(absl::string_view what, size_t bytes, size_t passes);
  // Ends the line.
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  // Thread-safe.
  void Advance(size_t bytes);

 private:
  struct Line;

  std::unique_ptr<Line> line_;  // Null if nothing is to be shown.
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_BASE_PROGRESS_H_
