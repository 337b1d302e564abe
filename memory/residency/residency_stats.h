#ifndef FERRY_MEMORY_RESIDENCY_RESIDENCY_STATS_H_
#define FERRY_MEMORY_RESIDENCY_RESIDENCY_STATS_H_

#include <cstdint>

#include "ferry/memory/base/counters.h"

namespace ferry {

struct ResidencyStats {
  // By WeightTree::Move and Pin.
  uint64_t moved_to_device_bytes = 0;
  uint64_t moved_to_host_bytes = 0;
  // By weight streaming.
  uint64_t fetched_bytes = 0;
  uint64_t written_back_bytes = 0;
  uint64_t prefetch_hits = 0;   // Groups that were there, or on their way.
  uint64_t demand_fetches = 0;  // Groups that were not.
  uint64_t device_bytes = 0;    // Slots and tied weights.
  uint64_t peak_device_bytes = 0;
};

namespace internal {

// Shared by the trees and streamers that report together.
struct ResidencyCounters {
  ResidencyStats Read() const {
    return {.moved_to_device_bytes = moved_to_device_bytes.value(),
            .moved_to_host_bytes = moved_to_host_bytes.value(),
            .fetched_bytes = fetched_bytes.value(),
            .written_back_bytes = written_back_bytes.value(),
            .prefetch_hits = prefetch_hits.value(),
            .demand_fetches = demand_fetches.value(),
            .device_bytes = device_bytes.value(),
            .peak_device_bytes = device_bytes.peak()};
  }

  Counter moved_to_device_bytes;
  Counter moved_to_host_bytes;
  Counter fetched_bytes;
  Counter written_back_bytes;
  Counter prefetch_hits;
  Counter demand_fetches;
  Gauge device_bytes;
};

}  // namespace internal
}  // namespace ferry

#endif  // FERRY_MEMORY_RESIDENCY_RESIDENCY_STATS_H_
