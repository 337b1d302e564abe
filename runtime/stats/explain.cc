#include "ferry/runtime/stats/explain.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/runtime/io/spelling.h"
#include "ferry/runtime/proto/stats.pb.h"

namespace ferry::internal {
namespace {

// Lost time is reported if it is at least this share of the run, and this long.
constexpr double kNotableShare = 0.01;
constexpr int64_t kNotableNanos = 1'000'000;
// Pinning happens once, so it is reported only if it takes this long.
constexpr int64_t kNotablePinningNanos = 250'000'000;
constexpr size_t kNotableBytes = 64 * kMiB;
constexpr double kUsefulRatio = 1.1;
constexpr uint64_t kStepsToLearn = 10;
constexpr uint64_t kFewestCalls = 4;

// Host work costs nothing while the device has work queued, so its threshold is
// higher.
constexpr double kNotableHostShare = 0.1;

double Share(const TimingStats& timing, int64_t nanos) {
  const int64_t elapsed = timing.elapsed_ns();
  return elapsed > 0 ? static_cast<double>(nanos) / elapsed : 0;
}

// Statistics that an earlier release wrote have only the whole run to go by.
TimingStats Recent(const RuntimeStats& stats) {
  if (stats.has_recent()) return stats.recent();
  TimingStats run = stats.timing();
  run.set_data_wait_ns(stats.loader().starved_ns());
  run.set_data_waits(stats.loader().starvations());
  TimingStats::Host& readback = *run.add_host();
  readback.set_cause("readback");
  readback.set_device_wait_ns(stats.readback().wait_ns());
  return run;
}

struct HostRemedy {
  absl::string_view cause;
  absl::string_view doing;
  absl::string_view setting;
  absl::string_view remedy;
};

constexpr absl::string_view kFewerMoves =
    "raise saved_tensors.min_size or saved_tensors.device_budget, so that "
    "fewer tensors move";

constexpr auto kHostRemedies = std::to_array<HostRemedy>({
    {"batches", "staging batches", "loader.prefetch",
     "have a helper thread prepare them (loader.prefetch, or `ahead` in "
     "rt.batches), or send fewer bytes, such as images as uint8"},
    {"readback", "reading values back", "readback",
     "read back fewer tensors, or less often"},
    {"pack", "saving tensors", "saved_tensors.min_size", kFewerMoves},
    {"unpack", "restoring saved tensors", "saved_tensors.min_size",
     kFewerMoves},
    {"recompute", "running recompute functions", "saved_tensors.device_budget",
     "raise saved_tensors.device_budget, or recompute only large tensors"},
    {"weights", "moving weights", "residency.device_budget",
     "raise residency.device_budget, or stream fewer and larger groups"},
    {"copies", "copying tensors", "transfer",
     "make fewer and larger copies, from pinned memory"},
});

// A size for a config, rounded up to whole MiB.
std::string Setting(uint64_t bytes) {
  return Quote(
      FormatBytesExactly(RoundUp(std::min<size_t>(bytes, kMaxBytes), kMiB)));
}

class Advisor {
 public:
  explicit Advisor(const RuntimeStats& stats)
      : stats_(stats), recent_(Recent(stats)) {}

  std::vector<Recommendation> Advise() && {
    SavedTensors();
    Weights();
    Loader();
    Host();
    Readback();
    PinnedPool();
    Buffers();
    std::stable_sort(
        found_.begin(), found_.end(),
        [](const auto& a, const auto& b) { return a.lost_ns > b.lost_ns; });
    return std::move(found_);
  }

 private:
  bool Notable(int64_t nanos) const {
    return nanos >= kNotableNanos && Share(recent_, nanos) >= kNotableShare;
  }

  std::string Lost(int64_t nanos) const {
    return absl::StrFormat("%s (%.1f%% of %s)", FormatNanos(nanos),
                           100 * Share(recent_, nanos),
                           stats_.has_recent() ? "recent steps" : "the run");
  }

  int64_t Waited(absl::string_view cause, int64_t whole_run_ns) const {
    if (!stats_.has_recent()) return whole_run_ns;
    for (const TimingStats::Wait& wait : recent_.waits()) {
      if (wait.cause() == cause) return wait.wait_ns();
    }
    return 0;
  }

  template <typename... Pieces>
  void Add(absl::string_view setting, int64_t lost_ns, const Pieces&... text) {
    found_.push_back({std::string(setting), absl::StrCat(text...), lost_ns});
  }

  void SavedTensors() {
    const SavedTensorsStats& saved = stats_.saved_tensors();
    const bool lossless = saved.compression() == "LOSSLESS";
    int64_t waited = 0;
    if (__builtin_add_overflow(Waited("offload", saved.offload_wait_ns()),
                               Waited("restore", saved.restore_wait_ns()),
                               &waited)) {
      waited = 0;  // The statistics came from a damaged file.
    }
    if (Notable(waited) && saved.memory_limit_bytes() > 0 && lossless &&
        saved.recompute() == "AUTO") {
      Add("device.memory_limit", waited, "Compute waited ", Lost(waited),
          " for saved tensors. Raise device.memory_limit or pinned_pool.limit "
          "if you can, or use a smaller batch; `ferryctl plan --memory_limit` "
          "predicts the time at another limit.");
    } else if (Notable(waited)) {
      Add(lossless ? "saved_tensors.device_budget"
                   : "saved_tensors.compression",
          waited, "Compute waited ", Lost(waited), " for saved tensors. ",
          lossless && saved.recompute() == "AUTO" ? "Use a smaller batch"
          : lossless ? "Give norms and activations recompute functions or set "
                       "saved_tensors.recompute to AUTO"
                     : "Set saved_tensors.compression to LOSSLESS",
          ", or raise saved_tensors.device_budget towards ",
          Setting(saved.peak_live_bytes()),
          "; `ferryctl plan` predicts the time at each budget.");
      if (saved.steps() >= kStepsToLearn &&
          saved.planned_steps() < saved.steps() / 2) {
        Add("saved_tensors.rules", 0, "Only ", saved.planned_steps(), " of ",
            saved.steps(),
            " steps repeated an earlier step, so offloading started late. Give "
            "the first layers' tags the placement OFFLOAD in "
            "saved_tensors.rules.");
      }
    }
    const size_t budget =
        ParseByteSize(saved.device_budget()).value_or(kUnlimited);
    if (saved.peak_device_bytes() > budget) {
      Add("saved_tensors.min_size", 0, "Saved tensors held ",
          FormatBytes(saved.peak_device_bytes()),
          " of device memory, above the budget of ", FormatBytes(budget),
          ", because that much was not allowed to be offloaded. Lower "
          "saved_tensors.min_size, or give fewer tags the placement KEEP.");
    }
    // A step always holds a few tensors that it is still working on.
    const uint64_t released =
        saved.peak_live_bytes() -
        std::min(saved.peak_device_bytes(), saved.peak_live_bytes());
    if (saved.peak_held_bytes() >=
        std::max<uint64_t>(
            {kNotableBytes / 2, saved.peak_live_bytes() / 4, released / 2})) {
      Add("saved_tensors.device_budget", 0,
          FormatBytes(saved.peak_held_bytes()),
          " of saved tensors could not leave the device, because the program "
          "held them too. Release activations that a list, a cache or a hook "
          "keeps, or compile each block by itself.");
    }
    if (saved.codec_input_bytes() >= kNotableBytes &&
        saved.compression_ratio() < kUsefulRatio) {
      Add("saved_tensors.compression", 0,
          absl::StrFormat("Saved tensors compressed by only %.2fx. Set "
                          "saved_tensors.compression to OFF.",
                          saved.compression_ratio()));
    }
  }

  void Weights() {
    for (const TimingStats::Wait& wait : recent_.waits()) {
      if (wait.cause() != "weights" || !Notable(wait.wait_ns())) continue;
      Add("residency.device_budget", wait.wait_ns(), "Compute waited ",
          Lost(wait.wait_ns()),
          " for weights. Raise residency.device_budget above ",
          Setting(stats_.residency().peak_device_bytes()),
          ", or give each group more work with a larger batch.");
    }
  }

  void Loader() {
    const LoaderStats& loader = stats_.loader();
    // Every run waits for its first batch.
    const int64_t waited = recent_.data_wait_ns();
    if (!Notable(waited) || recent_.data_waits() < 2) return;
    if (loader.starvations() < 2) {
      Add("loader.prefetch", waited, "The trainer waited ", Lost(waited),
          " for its source of batches. Give the source more workers, or less "
          "to do.");
      return;
    }
    const bool always =
        loader.prefetch() > 0 && loader.starvations() > loader.batches() / 2;
    Add("loader.prefetch", waited, "The trainer waited ", Lost(waited),
        " for batches to be read; ", loader.starvations(), " of ",
        loader.batches(), " have come late. ",
        always
            ? "Reading is slower than training, which loader.prefetch "
              "cannot hide: put the files on faster storage, or do less work "
              "in the derive callback."
            : absl::StrCat("Raise loader.prefetch to ",
                           2 * std::max<int64_t>(1, loader.prefetch()), "."));
  }

  void Host() {
    if (!Notable(recent_.host_work_ns()) ||
        Share(recent_, recent_.host_work_ns()) < kNotableHostShare) {
      return;
    }
    const auto most = std::ranges::max_element(recent_.host(), {},
                                               &TimingStats::Host::work_ns);
    // A single call, such as loading a model, says nothing about the steps.
    if (most == recent_.host().end() || most->calls() < kFewestCalls) return;
    for (const auto& [cause, doing, setting, remedy] : kHostRemedies) {
      if (cause != most->cause()) continue;
      Add(setting, recent_.host_work_ns(), "The host worked ",
          Lost(recent_.host_work_ns()), " inside Ferry, most of all on ", doing,
          ". If the device idles meanwhile, ", remedy, ".");
    }
  }

  // The host's waiting costs nothing while the device has work queued.
  void Readback() {
    const ReadbackStats& readback = stats_.readback();
    int64_t waited = 0;
    for (const TimingStats::Host& host : recent_.host()) {
      if (host.cause() == "readback") waited = host.device_wait_ns();
    }
    if (!Notable(waited) ||
        readback.drains() <= std::max<uint64_t>(1, readback.delivered() / 2)) {
      return;
    }
    Add("readback.lag", 0, "The host waited for ", readback.drains(), " of ",
        readback.delivered(),
        " results, and the device may then idle until the next step is "
        "queued. Raise readback.lag to 2.");
  }

  void PinnedPool() {
    const PinnedPoolStats& pool = stats_.pinned_pool();
    if (pool.limit_waits() > 0) {
      Add("pinned_pool.limit", 0, "The host waited ", pool.limit_waits(),
          " times for pinned memory. Raise pinned_pool.limit above ",
          Setting(pool.limit_bytes()), ".");
    }
    if (pool.pinning_ns() >= kNotablePinningNanos && pool.slabs_pinned() > 1 &&
        Share(stats_.timing(), pool.pinning_ns()) >= kNotableShare) {
      Add("pinned_pool.reserve", 0, "Pinning took ",
          FormatNanos(pool.pinning_ns()), ". Set pinned_pool.reserve to ",
          Setting(pool.peak_reserved_bytes()),
          " to have it done before the first step.");
    }
  }

  void Buffers() {
    for (const BuffersStats::Buffer& buffer : stats_.buffers().buffer()) {
      if (buffer.allocations() == 0 ||
          buffer.capacity_bytes() < 2 * kNotableBytes ||
          buffer.high_water_bytes() > buffer.capacity_bytes() / 2) {
        continue;
      }
      Add("buffers.buffer.numel", 0, "Buffer ", Quote(buffer.name()),
          " never held more than ", FormatBytes(buffer.high_water_bytes()),
          " of its ", FormatBytes(buffer.capacity_bytes()),
          ". Lower its numel.");
    }
  }

  const RuntimeStats& stats_;
  const TimingStats recent_;
  std::vector<Recommendation> found_;
};

}  // namespace

std::string Summarize(const RuntimeStats& stats) {
  std::vector<std::string> parts;
  if (const SavedTensorsStats& saved = stats.saved_tensors();
      saved.saves() > 0) {
    parts.push_back(absl::StrCat(
        "saved ", FormatBytes(saved.peak_live_bytes()), " at peak, ",
        FormatBytes(saved.peak_device_bytes()), " on device"));
    if (saved.peak_held_bytes() > 0) {
      absl::StrAppend(&parts.back(), " and ",
                      FormatBytes(saved.peak_held_bytes()),
                      " more that the program held");
    }
    if (saved.compression_ratio() > 0) {
      absl::StrAppendFormat(&parts.back(), ", compressed %.2fx",
                            saved.compression_ratio());
    }
  }
  const TransferStats::Direction& up = stats.transfer().upload();
  const TransferStats::Direction& down = stats.transfer().download();
  parts.push_back(
      absl::StrFormat("PCIe %s H2D, %s D2H, %.0f%% busy",
                      FormatBytes(up.bulk_bytes() + up.express_bytes()),
                      FormatBytes(down.bulk_bytes() + down.express_bytes()),
                      100 * std::max(up.utilization(), down.utilization())));
  parts.push_back("pinned " +
                  FormatBytes(stats.pinned_pool().reserved_bytes()));
  const TimingStats timing = Recent(stats);
  parts.push_back(absl::StrFormat(
      "compute waited %.1f%%", 100 * Share(timing, timing.compute_wait_ns())));
  if (timing.compute_wait_ns() > 0 && !timing.waits().empty()) {
    absl::StrAppend(&parts.back(), " (most on ", timing.waits(0).cause(), ")");
  }
  if (timing.host_work_ns() > 0 && !timing.host().empty()) {
    parts.push_back(absl::StrFormat("host in Ferry %.1f%% (most on %s)",
                                    100 * Share(timing, timing.host_work_ns()),
                                    timing.host(0).cause()));
    if (const double blocked = Share(timing, timing.host_device_wait_ns());
        blocked >= kNotableShare) {
      absl::StrAppendFormat(&parts.back(), ", and %.1f%% blocked on the device",
                            100 * blocked);
    }
  }
  if (timing.data_wait_ns() > 0) {
    parts.push_back(absl::StrFormat(
        "loader starved %.1f%%", 100 * Share(timing, timing.data_wait_ns())));
  }
  return "ferry: " + absl::StrJoin(parts, " | ");
}

std::vector<Recommendation> Recommend(const RuntimeStats& stats) {
  return Advisor(stats).Advise();
}

std::string FormatNanos(double nanos) {
  if (nanos >= 1e9) return absl::StrFormat("%.2f s", nanos / 1e9);
  if (nanos >= 1e6) return absl::StrFormat("%.2f ms", nanos / 1e6);
  return absl::StrFormat("%.0f us", nanos / 1e3);
}

}  // namespace ferry::internal
