#include "ferry/tests/runtime/torch/sim/allocators.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstddef>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "ferry/tests/runtime/torch/sim/device.h"

namespace ferry::torch_sim {
namespace {

class StreamOrderedAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, Free, TorchDevice()};
    auto block = std::make_unique<Block>();
    block->size = size;
    block->stream = CurrentStream();
    void* data = block->data = Check(Sim().Allocate(size, *block->stream));
    const std::scoped_lock lock(mutex_);
    bytes_.increase(size);
    return {data, block.release(), Free, TorchDevice()};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    Check(CurrentStream()->Copy({.dst = to, .src = from, .size = size}));
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    auto* block = data.cast_context<Block>(Free);
    if (block == nullptr) return;
    const std::shared_ptr<Stream> user = ToFerry(stream);
    const std::scoped_lock lock(mutex_);
    if (user != block->stream) block->users.insert(user);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {
    Check(Sim().SynchronizeAll());
    Check(Sim().TrimMemory());
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(
      c10::DeviceIndex) override {
    const std::scoped_lock lock(mutex_);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = bytes_;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {
    const std::scoped_lock lock(mutex_);
    bytes_.reset_accumulated();
  }
  void resetPeakStats(c10::DeviceIndex) override {
    const std::scoped_lock lock(mutex_);
    bytes_.reset_peak();
  }

 private:
  struct Block {
    void* data = nullptr;
    size_t size = 0;
    std::shared_ptr<Stream> stream;
    std::set<std::shared_ptr<Stream>> users;
  };

  // A free that races is kept in the device's findings.
  static void Free(void* context) {
    if (Sim().InForkedChild()) return;
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    auto& self = static_cast<StreamOrderedAllocator&>(TorchAllocator());
    {
      const std::scoped_lock lock(self.mutex_);
      self.bytes_.decrease(block->size);
    }
    Stream* last = block->stream.get();
    if (!block->users.empty()) {
      // The wait for the other users must order no stream that does work.
      last = self.reaper_.get();
      block->users.insert(block->stream);
      for (const auto& user : block->users) Sim().Fail(last->WaitFor(*user));
    }
    Sim().Free(block->data, block->size, *last).IgnoreError();
  }

  const std::shared_ptr<Stream> reaper_ =
      Check(Sim().CreateStream({.name = "record_stream"}));
  std::mutex mutex_;
  c10::CachingAllocator::Stat bytes_;
};

class PinnedBlocks final
    : public at::CachingHostAllocatorImpl<c10::Stream, Fence> {
  void allocate_host_memory(size_t size, void** data) override {
    *data = c10::alloc_cpu(size);
    std::memset(*data, SimDevice::kPoison, size);
    Check(Sim().Pin(*data, size));
  }
  void free_block(at::HostBlock<c10::Stream>* block) override {
    Check(Sim().Unpin(block->ptr_, block->size_));
    c10::free_cpu(block->ptr_);
  }
  void record_stream(std::optional<std::vector<Fence>>& fences,
                     c10::Stream stream) override {
    fences->push_back(Check(ToFerry(stream)->Record()));
  }
  bool query_event(Fence& fence) override { return Check(fence.IsDone()); }
};

void FreePinned(void* block);

auto& PinnedAllocator() {
  static auto* const allocator =
      new at::CachingHostAllocatorInterface<PinnedBlocks, FreePinned>;
  return *allocator;
}

void FreePinned(void* block) {
  if (!Sim().InForkedChild()) PinnedAllocator().free(block);
}

}  // namespace

c10::DeviceAllocator& TorchAllocator() {
  static auto* const allocator = new StreamOrderedAllocator;
  return *allocator;
}

void RegisterAllocators() {
  c10::SetAllocator(c10::kPrivateUse1, &TorchAllocator());
  at::setHostAllocator(c10::kPrivateUse1, &PinnedAllocator());
}

bool IsPinned(const void* data) {
  return Sim().SpaceOf(data).value_or(MemorySpace::kPageable) ==
         MemorySpace::kPinned;
}

}  // namespace ferry::torch_sim
