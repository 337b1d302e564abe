#ifndef FERRY_MEMORY_BUFFERS_BUFFER_REGISTRY_H_
#define FERRY_MEMORY_BUFFERS_BUFFER_REGISTRY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/buffers/global_memory_buffer.h"  // IWYU pragma: export
#include "ferry/memory/buffers/memory_buffer.h"         // IWYU pragma: export
#include "ferry/memory/buffers/ring_mem_buffer.h"       // IWYU pragma: export
#include "ferry/memory/device/device.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

// Buffers and rings by name, and the workspaces. Thread-safe. What it hands out
// may outlive it.
class BufferRegistry {
 public:
  // What to allocate at once.
  struct Options {
    std::vector<MemoryBuffer::Options> buffers;
    std::vector<RingMemBuffer::Options> rings;
  };

  struct Footprint {
    size_t device_bytes = 0;
    size_t pinned_bytes = 0;
  };

  struct Stats {
    uint64_t device_bytes = 0;  // Without the workspaces.
    uint64_t pinned_bytes = 0;
    std::vector<MemoryBuffer::Stats> buffers;  // By name; those of rings too.
    GlobalMemoryBuffer::Stats workspaces;
  };

  // Checks `options` without allocating, and returns what they would take.
  static absl::StatusOr<Footprint> Measure(const Options& options);

  static absl::StatusOr<std::unique_ptr<BufferRegistry>> Create(
      TransferEngine& engine, const Options& options);
  ~BufferRegistry();

  // Creates and registers a buffer, or a ring and its buffers. kAlreadyExists
  // if a name is taken.
  absl::StatusOr<std::shared_ptr<MemoryBuffer>> Allocate(
      const MemoryBuffer::Options& options, Stream& stream);
  absl::StatusOr<std::shared_ptr<RingMemBuffer>> AllocateRing(
      const RingMemBuffer::Options& options, Stream& stream);

  // kNotFound, with the names that exist, if there is none.
  absl::StatusOr<std::shared_ptr<MemoryBuffer>> Get(
      absl::string_view name) const;
  absl::StatusOr<std::shared_ptr<RingMemBuffer>> GetRing(
      absl::string_view name) const;

  // Forgets a buffer, or a ring and its buffers. The memory is freed once
  // nothing else holds it.
  absl::Status Remove(absl::string_view name);

  GlobalMemoryBuffer& workspaces() const;
  Stats stats() const;

 private:
  struct State;

  explicit BufferRegistry(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_BUFFERS_BUFFER_REGISTRY_H_
