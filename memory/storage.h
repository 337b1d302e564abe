#ifndef FERRY_MEMORY_STORAGE_H_
#define FERRY_MEMORY_STORAGE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/device/device.h"

namespace ferry {

class Gauge;

// Keeps a storage's bytes allocated; its destructor frees them. It may run on
// any thread, and must not call Ferry's components.
class StorageOwner {
 public:
  virtual ~StorageOwner() = default;

  // Whether something outside Ferry also keeps the bytes alive, so that
  // dropping the storage would free nothing.
  virtual bool HeldElsewhere() const { return false; }

  // Called just before the destructor with the work that still uses the bytes.
  // An owner that delays their reuse by itself keeps `fences` and returns true.
  virtual bool AdoptFences(const FenceSet& /*fences*/) { return false; }
};

// A shared handle on a range of bytes. Thread-safe; copies name the same bytes.
// A storage may outlive whatever made it.
//
// Note [Lifetimes follow stream order]
// Device storage belongs to one stream. When its last handle is dropped, that
// stream first waits for everything recorded with RecordFence and RecordStream,
// and the bytes are then freed in that stream's order; the host does not block.
// So dropping is always safe, and the only question is when the owning stream
// can afford the wait. Pinned storage from the pool is not reused until the
// recorded work is done. For other host storage the host waits.
class Storage {
 public:
  // No bytes, in pageable memory.
  Storage() = default;

  // Adopts the trainer's device memory. `stream` is where it will be freed or
  // reused. Without an owner, the trainer keeps the memory until the last
  // handle is gone, and frees it in `stream`'s order.
  static Storage WrapDevice(void* data, size_t size, Stream& stream,
                            std::unique_ptr<StorageOwner> owner = nullptr);

  // Adopts the trainer's pinned memory. Fails if it is not pinned.
  static absl::StatusOr<Storage> WrapPinned(
      void* data, size_t size, Device& device,
      std::unique_ptr<StorageOwner> owner = nullptr);

  // Adopts ordinary host memory.
  static Storage WrapPageable(void* data, size_t size,
                              std::unique_ptr<StorageOwner> owner = nullptr);

  // Ordinary host memory, zeroed, that returns to the system when dropped.
  static absl::StatusOr<Storage> AllocatePageable(size_t size);

  explicit operator bool() const { return rep_ != nullptr; }
  void Reset() { rep_.reset(); }

  std::byte* data() const { return header().data; }
  size_t size() const { return header().size; }
  MemorySpace space() const { return header().space; }

  // The owning stream of device storage; otherwise null.
  Stream* stream() const { return header().stream; }

  // The device of device and pinned storage; otherwise null.
  Device* device() const { return header().device; }

  StorageOwner* owner() const { return header().owner; }

  // Identity is id() and version(), never an address. Ids are never reused.
  uint64_t id() const { return header().id; }
  uint64_t version() const { return rep_ ? rep_->version->load() : 0; }

  // Raises the version. Ferry calls it when it writes; the trainer calls it
  // when its own kernels overwrite bytes that Ferry may have seen.
  void MarkModified() const {
    if (rep_) ++*rep_->version;
  }

  // The version, in a form that outlives the bytes.
  std::shared_ptr<const std::atomic<uint64_t>> WatchVersion() const;

  // The number of handles, this one included.
  size_t use_count() const { return static_cast<size_t>(rep_.use_count()); }

  // Whether another handle, or something outside Ferry, holds the bytes.
  bool IsShared() const;

  // Keeps the bytes from being reused before `fence` is done.
  void RecordFence(const Fence& fence,
                   CallSite site = CallSite::current()) const;

  // Keeps the bytes from being reused before the work that `reader` has been
  // given by the time of the last drop is done.
  void RecordStream(Stream& reader, CallSite site = CallSite::current()) const;

  // The fences recorded so far, and one for each recorded stream as it stands
  // now: what must be done before the bytes are overwritten.
  absl::StatusOr<FenceSet> RecordedUses() const;

 private:
  friend class DeviceAllocator;
  friend class PinnedPool;

  // The fields that never change, and so are read without a lock.
  struct Header {
    std::byte* data = nullptr;
    size_t size = 0;
    MemorySpace space = MemorySpace::kPageable;
    Stream* stream = nullptr;
    Device* device = nullptr;
    StorageOwner* owner = nullptr;
    uint64_t id = 0;
  };
  struct Shared : Header {
    std::shared_ptr<std::atomic<uint64_t>> version;
  };
  struct Rep;  // Derives from Shared.

  static const Header kNoBytes;

  const Header& header() const { return rep_ ? *rep_ : kNoBytes; }
  inline Rep& rep() const;

  Storage(void* data, size_t size, MemorySpace space, Device* device,
          Stream* stream, std::unique_ptr<StorageOwner> owner,
          std::shared_ptr<Gauge> live_bytes = nullptr);

  std::shared_ptr<Shared> rep_;
};

// "device", "pinned" or "pageable".
absl::string_view MemorySpaceName(MemorySpace space);

}  // namespace ferry

#endif  // FERRY_MEMORY_STORAGE_H_
