#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_SIMULATOR_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_SIMULATOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ferry/autograd_hooks/options.h"
#include "ferry/autograd_hooks/planning/plan.h"
#include "ferry/autograd_hooks/planning/scheduler.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

struct Simulation {
  struct Read {
    uint32_t item = 0;
    uint32_t use = 0;
    size_t fetched = 0;  // The bytes that it had to fetch on demand.
  };

  double nanos = 0;
  double stall_nanos = 0;  // The part for which compute waited for copies.
  Scheduler::Ledger ledger;
  size_t codings = 0;
  // For each item, what its leaving freed on the device; 0 if it stayed.
  std::vector<size_t> offloaded;
  // The most that was on the device after the last item had left it.
  size_t peak_after_leaving = 0;
  size_t peak_pinned = 0;  // Copies, and room for spills.
  size_t overshoot = 0;    // The most by which the memory limit was exceeded.
  // How often each recipe ran.
  std::vector<uint32_t> runs;
  // Each time that backward or a recipe read an item, in order.
  std::vector<Read> reads;
  // For each use, the least Scheduler::room() from its start to the next one's.
  std::vector<int64_t> room;
  // For each use, the time at its start, had compute never waited.
  std::vector<double> use_nanos;
};

// Runs the real scheduler through a valid profile's events, against a model of
// one compute stream and a PCIe link that carries one copy at a time each way.
// `plan` may be null. Of a memory limit it reads only the bytes. Takes
// O(n log n).
Simulation Simulate(const StepProfile& profile,
                    std::shared_ptr<const Plan> plan,
                    const SavedTensorOptions& options);

// The modelled time to compress `size` bytes and to decompress them again.
double CodecNanos(const StepProfile::Rates& rates, size_t size);

// The time of one run of a recompute function: as measured, or else as its
// memory traffic suggests.
double RecipeNanos(const StepProfile& profile,
                   const StepProfile::Recipe& recipe);

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_SIMULATOR_H_
