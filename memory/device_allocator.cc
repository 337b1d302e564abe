#include "ferry/memory/device_allocator.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry {
namespace {

class PoolBlock final : public StorageOwner {
 public:
  PoolBlock(void* data, size_t size, Stream& stream)
      : data_(data), size_(size), stream_(stream.shared_from_this()) {}

  ~PoolBlock() override {
    Device& device = stream_->device();
    if (!device.InForkedChild()) {
      device.Fail(device.Free(data_, size_, *stream_));
    }
  }

 private:
  void* data_;
  size_t size_;
  std::shared_ptr<Stream> stream_;
};

}  // namespace

DeviceAllocator::DeviceAllocator() : live_bytes_(std::make_shared<Gauge>()) {}

absl::StatusOr<Storage> DeviceAllocator::Allocate(size_t size, Stream& stream) {
  if (size == 0) return Storage::WrapDevice(nullptr, 0, stream);
  if (size > kMaxBytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a device allocation of ", size, " bytes exceeds the limit of 1 PiB"));
  }
  stream.device().RunDeferred();
  FERRY_ASSIGN_OR_RETURN(Block block, AllocateBlock(size, stream));
  allocations_.Add();
  allocated_bytes_.Add(size);
  return Storage(block.data, size, MemorySpace::kDevice, &stream.device(),
                 &stream, std::move(block.owner), live_bytes_);
}

absl::StatusOr<Tensor> DeviceAllocator::AllocateTensor(
    DType dtype, absl::Span<const int64_t> shape, Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(dtype, shape));
  FERRY_ASSIGN_OR_RETURN(Storage storage, Allocate(layout.nbytes(), stream));
  return Tensor::View(std::move(storage), std::move(layout));
}

DeviceAllocator::Stats DeviceAllocator::stats() const {
  return {.allocations = allocations_.value(),
          .live_bytes = live_bytes_->value(),
          .peak_bytes = live_bytes_->peak(),
          .allocated_bytes = allocated_bytes_.value()};
}

absl::StatusOr<DeviceAllocator::Block> DeviceAllocator::AllocateBlock(
    size_t size, Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(void* data, stream.device().Allocate(size, stream));
  return Block{data, std::make_unique<PoolBlock>(data, size, stream)};
}

}  // namespace ferry
