#ifndef FERRY_MEMORY_DEVICE_SIM_SIM_OPTIONS_H_
#define FERRY_MEMORY_DEVICE_SIM_SIM_OPTIONS_H_

#include <cstddef>
#include <cstdint>

namespace ferry {

struct SimOptions {
  // Decides when queued work runs, and in which of its legal orders. With 0,
  // work runs as late as it can.
  uint64_t seed = 0;

  // Allocate fails with kResourceExhausted above this many live bytes.
  size_t memory_limit = size_t{80} << 30;

  // What a host wait does when it needs stalled work. False: it forces that
  // work through and counts in SimCounters::forced_waits. True: it blocks until
  // another thread calls Resume, or the device fails.
  bool stalls_block_host = false;

  // The virtual clock. Each direction of PCIe serves one copy at a time.
  // Kernels and copies within the device take the time to touch their bytes.
  double link_bytes_per_second = 50e9;
  double device_bytes_per_second = 2e12;
  int64_t launch_ns = 2000;  // Added to every copy and kernel.
};

// Totals since the device was created.
struct SimCounters {
  uint64_t calls = 0;        // Those that FailCall counts.
  uint64_t allocations = 0;  // Those that FailAllocation counts.
  uint64_t injected_faults = 0;
  // Host waits for work that the host did not know to be done, and those of
  // them that needed stalled or delayed work.
  uint64_t host_waits = 0;
  uint64_t forced_waits = 0;
  uint64_t stream_waits = 0;
  uint64_t engine_copies = 0;  // Stream::Copy.
  uint64_t kernels = 0;        // Fills and copies by kernel included.
  uint64_t uploaded_bytes = 0;
  uint64_t downloaded_bytes = 0;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_SIM_SIM_OPTIONS_H_
