#include "ferry/memory/residency/residency.h"

#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

absl::StatusOr<std::unique_ptr<Residency>> Residency::Create(
    TransferEngine& engine, const Options& options) {
  return std::unique_ptr<Residency>(new Residency(engine, options));
}

Residency::Residency(TransferEngine& engine, const Options& options)
    : engine_(engine.shared_from_this()),
      options_(options),
      counters_(std::make_shared<internal::ResidencyCounters>()) {}

std::unique_ptr<WeightTree> Residency::NewTree() const {
  return std::unique_ptr<WeightTree>(new WeightTree(*engine_, counters_));
}

absl::StatusOr<std::unique_ptr<WeightStreamer>> Residency::NewStreamer(
    WeightTree& tree, absl::Span<const WeightGroup> groups,
    Stream& stream) const {
  return WeightStreamer::Create(
      tree, groups, {.device_budget = options_.device_budget}, stream);
}

}  // namespace ferry
