#include "ferry/runtime/torch/memory_gauge.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

namespace ferry::pytorch {

void MemoryGauge::Install(std::shared_ptr<MemoryGauge> gauge,
                          FerrySavedTensors* policy) {
  using Held = std::shared_ptr<MemoryGauge>;
  FerrySavedTensorsSetGauge(
      policy, [](void* held) { return (*static_cast<Held*>(held))->Read(); },
      {new Held(std::move(gauge)),
       [](void* held) { delete static_cast<Held*>(held); }, nullptr});
}

FerryMemoryReading MemoryGauge::Read() const {
  FerryMemoryReading reading = {};
  reading.usable_share = usable_share_;
  reading.disturbances = compilations_;
  if (device_.is_cpu()) {
    reading.in_use = host_bytes_;
    return reading;
  }
  const c10::CachingDeviceAllocator::DeviceStats stats =
      c10::getDeviceAllocator(device_.type())->getDeviceStats(device_.index());
  const auto all =
      static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  reading.in_use = stats.allocated_bytes[all].current;
  reading.peak_in_use = stats.allocated_bytes[all].peak;
  reading.allocated_total = stats.allocated_bytes[all].allocated;
  reading.reserved = stats.reserved_bytes[all].current;
  reading.fragmented = stats.inactive_split_bytes[all].current;
  reading.retries = stats.num_alloc_retries;
  reading.includes_saved = true;
  return reading;
}

}  // namespace ferry::pytorch
