#ifndef FERRY_MEMORY_SLAB_H_
#define FERRY_MEMORY_SLAB_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal {

// One mapping of pinned host memory. Faulting in huge pages on many threads and
// then registering them is several times as fast as cudaHostAlloc, which is
// used only where the GPU cannot address registered memory.
class Slab {
 public:
  // A forked child can read a slab only if it is `inherited`. Such a slab is
  // shared memory, which most systems do not give huge pages.
  static absl::StatusOr<std::unique_ptr<Slab>> Create(
      std::shared_ptr<Device> device, size_t size, bool inherited);

  // No queued work may still use the slab.
  ~Slab();
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data_); }
  size_t size() const { return size_; }
  bool inherited() const { return inherited_; }

 private:
  Slab(std::shared_ptr<Device> device, std::byte* data, size_t size,
       bool inherited)
      : device_(std::move(device)),
        data_(data),
        size_(size),
        inherited_(inherited) {}

  std::shared_ptr<Device> device_;
  std::byte* data_;
  size_t size_;
  bool inherited_;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_SLAB_H_
