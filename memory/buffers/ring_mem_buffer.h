#ifndef FERRY_MEMORY_BUFFERS_RING_MEM_BUFFER_H_
#define FERRY_MEMORY_BUFFERS_RING_MEM_BUFFER_H_

#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/buffers/memory_buffer.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

// Memory buffers that are used in turn. Thread-safe.
class RingMemBuffer {
 public:
  static constexpr size_t kMaxBuffers = 4096;

  struct Options {
    // Describes each buffer. Buffer i is named "<name> <i>".
    MemoryBuffer::Options buffer;
    size_t num_buffers = 2;
  };

  static std::string BufferName(const Options& options, size_t index);

  // Checks `options` without allocating, and returns the size of all buffers.
  static absl::StatusOr<size_t> SizeInBytes(const Options& options);

  // Device memory is allocated on `stream`. Refused under graph capture.
  static absl::StatusOr<std::unique_ptr<RingMemBuffer>> Create(
      TransferEngine& engine, const Options& options, Stream& stream);

  // The next buffer in turn. Fails if that one has not been reset, and then
  // offers the same one next time. Never blocks.
  absl::StatusOr<std::shared_ptr<MemoryBuffer>> GetNextBuffer();

  absl::Span<const std::shared_ptr<MemoryBuffer>> buffers() const {
    return buffers_;
  }

 private:
  explicit RingMemBuffer(std::vector<std::shared_ptr<MemoryBuffer>> buffers)
      : buffers_(std::move(buffers)) {}

  const std::vector<std::shared_ptr<MemoryBuffer>> buffers_;
  absl::Mutex mutex_;
  size_t next_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_BUFFERS_RING_MEM_BUFFER_H_
