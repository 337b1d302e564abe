#include "ferry/tools/trainer/report.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ferry/memory/base/byte_size.h"

namespace ferry::trainer {
namespace {

double Seconds(std::chrono::duration<double> time) { return time.count(); }

uint64_t ResidentBytes() {
  uint64_t total_pages = 0;
  uint64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

// Prints full precision. JSON has no NaN or infinity, so those become null.
std::string JsonNumbers(const std::vector<double>& numbers) {
  return absl::StrJoin(numbers, ", ", [](std::string* out, double number) {
    *out += std::isfinite(number) ? absl::StrFormat("%.17g", number) : "null";
  });
}

absl::Status CannotWrite(int error, const std::string& path) {
  return absl::ErrnoToStatus(error, "cannot write the report " + path);
}

}  // namespace

absl::Status Report::CheckWritable(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (fs::is_directory(path, error) || !fs::path(path).has_filename()) {
    return CannotWrite(EISDIR, path);
  }
  fs::path target = path;
  if (!fs::exists(target, error)) {
    target = fs::absolute(target, error).parent_path();
    fs::create_directories(target, error);
    if (error) return CannotWrite(error.value(), path);
  }
  if (access(target.c_str(), W_OK) != 0) return CannotWrite(errno, path);
  return absl::OkStatus();
}

Report::Report(const Runtime& runtime, const TrainOptions& options)
    : runtime_(runtime),
      steps_(options.steps),
      tokens_per_step_(options.model.batch * options.model.length),
      terminal_(isatty(STDOUT_FILENO) != 0) {}

double Report::TokensPerSecond() const {
  if (latest_ == first_) return 0;
  return static_cast<double>((losses_.size() - 1) * tokens_per_step_) /
         Seconds(latest_ - first_);
}

void Report::Add(const StepMetrics& metrics) {
  latest_ = Clock::now();
  if (empty()) first_ = latest_;
  losses_.push_back(metrics.loss);
  gradient_norms_.push_back(metrics.gradient_norm);

  const int64_t step = metrics.step;
  const bool tenth = step * 10 / steps_ != (step - 1) * 10 / steps_;
  if (tenth) {
    samples_.push_back({step, Seconds(latest_ - first_),
                        runtime_.device().stats(),
                        runtime_.engine().pinned_pool().stats().reserved_bytes,
                        ResidentBytes()});
  }

  // A terminal's line is rewritten in place; a log gets few lines.
  const bool keep = tenth || step == 1;
  if (!keep && Seconds(latest_ - printed_) < (terminal_ ? 0.1 : 10)) return;
  printed_ = latest_;
  absl::PrintF("%sstep %d/%d  loss %.4f  gradient norm %.3f",
               terminal_ ? "\r\033[K" : "", step, steps_, metrics.loss,
               metrics.gradient_norm);
  if (step > 1) absl::PrintF("  %.0f tokens/s", TokensPerSecond());
  if (keep || !terminal_) absl::PrintF("\n");
  std::fflush(stdout);
}

void Report::PrintSummary() const {
  const TransferEngine& engine = runtime_.engine();
  const TransferEngine::Stats link = engine.stats();
  const SavedTensors::Stats saved = runtime_.saved_tensors().stats();
  absl::PrintF("\nSteps:             %d, from loss %.4f to %.4f\n",
               losses_.size(), losses_.front(), losses_.back());
  absl::PrintF("Peak memory:       %s on the device, %s pinned\n",
               FormatBytes(engine.allocator().stats().peak_bytes),
               FormatBytes(engine.pinned_pool().stats().peak_reserved_bytes));
  absl::PrintF(
      "Saved activations: %s a step, at most %s of it on the device (budget "
      "%s)\n",
      FormatBytes(saved.peak_live_bytes), FormatBytes(saved.peak_device_bytes),
      FormatBytes(runtime_.options().saved_tensors.device_budget));
  absl::PrintF("                   %s offloaded and %s recomputed in all\n",
               FormatBytes(saved.offloaded_bytes),
               FormatBytes(saved.recomputed_bytes));
  absl::PrintF(
      "Transfers:         %s to the device, %s to the host\n",
      FormatBytes(link.upload.bulk_bytes + link.upload.express_bytes),
      FormatBytes(link.download.bulk_bytes + link.download.express_bytes));
  for (const std::string& advice : runtime_.Advice()) {
    absl::PrintF("Advice:            %s\n", advice);
  }
  std::fflush(stdout);
}

absl::Status Report::Write(const std::string& path) const {
  const auto format_sample = [](std::string* out, const Sample& s) {
    absl::StrAppendFormat(
        out,
        R"(  {"step": %d, "seconds": %.6f, "device_reserved_bytes": %d, )"
        R"("pinned_bytes": %d, "resident_bytes": %d, )"
        R"("driver_allocations": %d, "device_synchronizations": %d})",
        s.step, s.seconds, s.device.reserved_bytes, s.pinned_bytes,
        s.resident_bytes, s.device.driver_allocations,
        s.device.device_synchronizations);
  };
  std::ofstream file(path);
  file << absl::StrFormat(
      R"({"device": "%s",
"tokens_per_second": %.0f,
"peak_device_bytes": %d,
"losses": [%s],
"gradient_norms": [%s],
"memory": [
%s],
"stats": %s}
)",
      runtime_.device().name(), TokensPerSecond(),
      runtime_.engine().allocator().stats().peak_bytes, JsonNumbers(losses_),
      JsonNumbers(gradient_norms_),
      absl::StrJoin(samples_, ",\n", format_sample), runtime_.StatsJson());
  file.close();
  return file.fail() ? CannotWrite(errno, path) : absl::OkStatus();
}

}  // namespace ferry::trainer
