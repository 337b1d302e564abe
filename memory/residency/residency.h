#ifndef FERRY_MEMORY_RESIDENCY_RESIDENCY_H_
#define FERRY_MEMORY_RESIDENCY_RESIDENCY_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/residency/residency_stats.h"  // IWYU pragma: export
#include "ferry/memory/residency/weight_streamer.h"  // IWYU pragma: export
#include "ferry/memory/residency/weight_tree.h"      // IWYU pragma: export
#include "ferry/memory/transfer_engine.h"

namespace ferry {

// Makes trees and streamers that share options and statistics. Thread-safe.
// What it makes may outlive it.
class Residency {
 public:
  struct Options {
    // Each streamer's budget; see WeightStreamer.
    size_t device_budget = kUnlimited;
  };
  using Stats = ResidencyStats;

  static absl::StatusOr<std::unique_ptr<Residency>> Create(
      TransferEngine& engine, const Options& options);

  std::unique_ptr<WeightTree> NewTree() const;

  // WeightStreamer::Create with this object's budget.
  absl::StatusOr<std::unique_ptr<WeightStreamer>> NewStreamer(
      WeightTree& tree, absl::Span<const WeightGroup> groups,
      Stream& stream) const;

  const Options& options() const { return options_; }
  Stats stats() const { return counters_->Read(); }
  void ResetPeaks() { counters_->device_bytes.ResetPeak(); }

 private:
  Residency(TransferEngine& engine, const Options& options);

  std::shared_ptr<TransferEngine> engine_;
  Options options_;
  std::shared_ptr<internal::ResidencyCounters> counters_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_RESIDENCY_RESIDENCY_H_
