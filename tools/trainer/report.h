#ifndef FERRY_TOOLS_TRAINER_REPORT_H_
#define FERRY_TOOLS_TRAINER_REPORT_H_

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "ferry/runtime/runtime.h"
#include "ferry/tools/trainer/train.h"

namespace ferry::trainer {

// What a run tells its user: progress, a closing summary and a JSON file.
class Report {
 public:
  // Creates missing folders up front, so that a long run does not fail at its
  // end.
  static absl::Status CheckWritable(const std::string& path);

  // `runtime` must outlive the report.
  Report(const Runtime& runtime, const TrainOptions& options);

  // Keeps the step's metrics, and prints the progress.
  void Add(const StepMetrics& metrics);

  bool empty() const { return losses_.empty(); }
  void PrintSummary() const;
  absl::Status Write(const std::string& path) const;

 private:
  using Clock = std::chrono::steady_clock;

  // The state of memory at each tenth of the run.
  struct Sample {
    int64_t step;
    double seconds;
    DeviceStats device;
    uint64_t pinned_bytes;
    uint64_t resident_bytes;
  };

  double TokensPerSecond() const;

  const Runtime& runtime_;
  int64_t steps_;
  int64_t tokens_per_step_;
  bool terminal_;
  std::vector<double> losses_;
  std::vector<double> gradient_norms_;
  std::vector<Sample> samples_;
  // When the first and the latest metrics arrived, and the last line printed.
  Clock::time_point first_, latest_, printed_;
};

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_REPORT_H_
