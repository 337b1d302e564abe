#ifndef FERRY_TESTS_MEMORY_DEVICE_BLOCKS_H_
#define FERRY_TESTS_MEMORY_DEVICE_BLOCKS_H_

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "ferry/memory/device/device.h"
#include "ferry/tests/support/status_matchers.h"

namespace ferry::testing {

// Device memory that is freed on the stream that allocated it.
class DeviceBlock {
 public:
  DeviceBlock(Stream& stream, size_t size)
      : stream_(stream),
        size_(size),
        data_(ValueOrDie(stream.device().Allocate(size, stream))) {}
  ~DeviceBlock() {
    stream_.device().Fail(stream_.device().Free(data_, size_, stream_));
  }
  DeviceBlock(const DeviceBlock&) = delete;
  DeviceBlock& operator=(const DeviceBlock&) = delete;

  uint8_t* data() const { return static_cast<uint8_t*>(data_); }

 private:
  Stream& stream_;
  size_t size_;
  void* data_;
};

// Zeroed pinned memory, which waits for the device before it goes.
class PinnedBlock {
 public:
  PinnedBlock(Device& device, size_t size)
      : device_(device),
        size_(size),
        data_(std::aligned_alloc(kPage, (size + kPage) / kPage * kPage)) {
    std::memset(data_, 0, size);
    FERRY_EXPECT_OK(device.Pin(data_, size));
  }
  ~PinnedBlock() {
    device_.Fail(device_.SynchronizeAll());
    device_.Fail(device_.Unpin(data_, size_));
    std::free(data_);
  }
  PinnedBlock(const PinnedBlock&) = delete;
  PinnedBlock& operator=(const PinnedBlock&) = delete;

  uint8_t* data() const { return static_cast<uint8_t*>(data_); }
  std::vector<uint8_t> bytes() const { return {data(), data() + size_}; }

  // No short run of these bytes repeats nearby.
  void FillWithPattern() const {
    uint8_t* out = data();
    for (size_t i = 0; i < size_; ++i) {
      out[i] = static_cast<uint8_t>((i * 2654435761U) >> 13);
    }
  }

 private:
  static constexpr size_t kPage = 4096;

  Device& device_;
  size_t size_;
  void* data_;
};

}  // namespace ferry::testing

#endif  // FERRY_TESTS_MEMORY_DEVICE_BLOCKS_H_
