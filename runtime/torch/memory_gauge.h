#ifndef FERRY_RUNTIME_TORCH_MEMORY_GAUGE_H_
#define FERRY_RUNTIME_TORCH_MEMORY_GAUGE_H_

#include <c10/core/Device.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "ferry/runtime/c_api/operations.h"

namespace ferry::pytorch {

// Reads PyTorch's allocator for device.memory_limit. Thread-safe.
class MemoryGauge {
 public:
  explicit MemoryGauge(c10::Device device) : device_(device) {}

  static void Install(std::shared_ptr<MemoryGauge> gauge,
                      FerrySavedTensors* policy);

  // As given to torch.cuda.set_per_process_memory_fraction.
  void set_usable_share(double share) { usable_share_ = share; }

  // The CPU's allocator keeps no statistics. There, the memory in use is taken
  // to be the saved tensors and this much.
  void set_host_bytes(size_t bytes) { host_bytes_ = bytes; }

  void NoteCompilation() { ++compilations_; }

  FerryMemoryReading Read() const;

 private:
  const c10::Device device_;
  std::atomic<double> usable_share_ = 1;
  std::atomic<size_t> host_bytes_ = 0;
  std::atomic<uint64_t> compilations_ = 0;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_MEMORY_GAUGE_H_
