// Plain descriptions of the work that a stream takes. Device code includes
// this header, so it needs nothing but the standard library.

#ifndef FERRY_MEMORY_DEVICE_OPERATIONS_H_
#define FERRY_MEMORY_DEVICE_OPERATIONS_H_

#include <cstddef>
#include <cstdint>

namespace ferry {

enum class MemorySpace : uint8_t {
  kDevice,
  kPinned,    // Page-locked host memory, which kernels can address too.
  kPageable,  // Ordinary host memory. Refused on every asynchronous path.
};

// A range of bytes that some work reads or writes.
struct Access {
  static Access Read(const void* data, size_t size) {
    return {data, size, false};
  }
  static Access Write(const void* data, size_t size) {
    return {data, size, true};
  }

  const void* data = nullptr;
  size_t size = 0;
  bool write = false;
};

// A copy between two ranges that do not overlap, at any alignment.
struct RawCopy {
  void* dst = nullptr;
  const void* src = nullptr;
  size_t size = 0;
};

// A copy between two layouts of one shape. Source elements may repeat;
// destination elements may not. Addresses and strides are multiples of
// `element_size`.
struct StridedCopy {
  static constexpr int kMaxRank = 16;

  void* dst = nullptr;
  const void* src = nullptr;
  size_t element_size = 1;  // 1, 2, 4, 8 or 16.
  int rank = 0;             // The last dimension varies fastest.
  // NOLINTBEGIN(*-avoid-c-arrays): passed to a kernel by value.
  size_t shape[kMaxRank] = {};
  size_t dst_strides[kMaxRank] = {};  // In bytes.
  size_t src_strides[kMaxRank] = {};  // In bytes.
  // NOLINTEND(*-avoid-c-arrays)
};

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_OPERATIONS_H_
