#include "ferry/memory/storage.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/counters.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/process.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"

namespace ferry {
namespace {

// Smaller pageable blocks come from malloc. Larger ones are mapped, because
// malloc may keep what it is given back.
constexpr size_t kMapThreshold = 64 * kKiB;

class PageableOwner final : public StorageOwner {
 public:
  PageableOwner(void* data, size_t size) : data_(data), size_(size) {}
  ~PageableOwner() override {
    if (size_ < kMapThreshold) {
      std::free(data_);
    } else {
      munmap(data_, size_);
    }
  }

 private:
  void* data_;
  size_t size_;
};

// The work that uses a storage's bytes, beyond its owning stream's.
struct Uses {
  bool empty() const { return fences.empty() && readers.empty(); }

  absl::StatusOr<FenceSet> AsFences() const {
    FenceSet all = fences;
    for (const std::shared_ptr<Stream>& reader : readers) {
      FERRY_ASSIGN_OR_RETURN(const Fence fence, reader->Record());
      all.Add(fence);
    }
    return all;
  }

  FenceSet fences;
  absl::InlinedVector<std::shared_ptr<Stream>, 1> readers;
};

// What has to be released, in stream order, once a storage's last handle is
// gone.
struct Remains {
  // Frees the bytes after their uses. Returns false if a graph capture forbids
  // that for now.
  bool Free() {
    if (Capturing()) return false;
    // Nothing runs on a failed device, so the bytes can go all the same.
    device().Fail(OrderAfterUses());
    owner.reset();
    return true;
  }

  bool Capturing() const {
    const auto capturing = [](const std::shared_ptr<Stream>& s) {
      return s != nullptr && s->IsCapturing().value_or(false);
    };
    return capturing(stream) || std::ranges::any_of(uses.readers, capturing);
  }

  absl::Status OrderAfterUses() const {
    FERRY_ASSIGN_OR_RETURN(const FenceSet fences, uses.AsFences());
    if (owner != nullptr && owner->AdoptFences(fences)) return absl::OkStatus();
    if (stream != nullptr) return stream->WaitFor(fences);
    return fences.Synchronize();
  }

  // Pageable storage learns its device from the first use recorded on it, so
  // every storage that has uses has a device.
  void Hold(Device& user) {
    if (stream == nullptr && held_device == nullptr) {
      held_device = user.shared_from_this();
    }
  }

  Device& device() const {
    assert(stream != nullptr || held_device != nullptr);
    return stream != nullptr ? stream->device() : *held_device;
  }

  std::shared_ptr<Device> held_device;  // Null if `stream` holds the device.
  std::shared_ptr<Stream> stream;
  std::unique_ptr<StorageOwner> owner;
  Uses uses;
};

}  // namespace

struct Storage::Rep : Shared {
  Rep(const Header& header, std::unique_ptr<StorageOwner> held_owner,
      std::shared_ptr<Gauge> gauge)
      : Shared{header, std::make_shared<std::atomic<uint64_t>>(0)},
        live_bytes(std::move(gauge)) {
    if (live_bytes != nullptr) live_bytes->Add(size);
    if (stream != nullptr) {
      remains.stream = stream->shared_from_this();
    } else if (device != nullptr) {
      remains.Hold(*device);
    }
    remains.owner = std::move(held_owner);
  }

  ~Rep() {
    if (live_bytes != nullptr) live_bytes->Subtract(size);
    if (remains.uses.empty() || remains.device().InForkedChild()) return;
    if (remains.Free()) return;
    const std::shared_ptr<Device> held = remains.device().shared_from_this();
    held->Defer([rest = std::make_shared<Remains>(std::move(remains))] {
      return rest->Free();
    });
  }

  const std::shared_ptr<Gauge> live_bytes;
  absl::Mutex mutex;
  Remains remains ABSL_GUARDED_BY(mutex);
};

constinit const Storage::Header Storage::kNoBytes;

Storage::Storage(void* data, size_t size, MemorySpace space, Device* device,
                 Stream* stream, std::unique_ptr<StorageOwner> owner,
                 std::shared_ptr<Gauge> live_bytes) {
  assert((stream != nullptr) == (space == MemorySpace::kDevice));
  assert((device == nullptr) == (space == MemorySpace::kPageable));
  const Header header = {.data = static_cast<std::byte*>(data),
                         .size = size,
                         .space = space,
                         .stream = stream,
                         .device = device,
                         .owner = owner.get(),
                         .id = NextUniqueId()};
  rep_ = std::make_shared<Rep>(header, std::move(owner), std::move(live_bytes));
}

inline Storage::Rep& Storage::rep() const { return static_cast<Rep&>(*rep_); }

Storage Storage::WrapDevice(void* data, size_t size, Stream& stream,
                            std::unique_ptr<StorageOwner> owner) {
  return Storage(data, size, MemorySpace::kDevice, &stream.device(), &stream,
                 std::move(owner));
}

absl::StatusOr<Storage> Storage::WrapPinned(
    void* data, size_t size, Device& device,
    std::unique_ptr<StorageOwner> owner) {
  // The `host` back end copies with memcpy, so it needs no pinned memory.
  if (size > 0 && device.kind() != DeviceKind::kHost) {
    const auto* first = static_cast<const std::byte*>(data);
    for (const std::byte* byte : {first, first + size - 1}) {
      FERRY_ASSIGN_OR_RETURN(const MemorySpace space, device.SpaceOf(byte));
      if (space != MemorySpace::kPinned) {
        return absl::InvalidArgumentError(absl::StrCat(
            "the ", FormatBytes(size), " given as pinned memory include ",
            MemorySpaceName(space),
            " memory; take them from the pinned pool or from cudaHostAlloc"));
      }
    }
  }
  return Storage(data, size, MemorySpace::kPinned, &device, nullptr,
                 std::move(owner));
}

Storage Storage::WrapPageable(void* data, size_t size,
                              std::unique_ptr<StorageOwner> owner) {
  return Storage(data, size, MemorySpace::kPageable, nullptr, nullptr,
                 std::move(owner));
}

absl::StatusOr<Storage> Storage::AllocatePageable(size_t size) {
  if (size == 0) return WrapPageable(nullptr, 0);
  void* data = nullptr;
  if (size < kMapThreshold) {
    data = std::calloc(size, 1);
  } else if (size <= kMaxBytes) {
    data = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    // Huge pages are only advice: without them first touches are slower.
    if (data != MAP_FAILED) madvise(data, size, MADV_HUGEPAGE);
  }
  if (data == nullptr || data == MAP_FAILED) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the host has no room for ", FormatBytes(size), " of ordinary memory"));
  }
  return WrapPageable(data, size, std::make_unique<PageableOwner>(data, size));
}

std::shared_ptr<const std::atomic<uint64_t>> Storage::WatchVersion() const {
  return rep_ ? rep_->version : std::make_shared<std::atomic<uint64_t>>(0);
}

bool Storage::IsShared() const {
  return use_count() > 1 || (owner() != nullptr && owner()->HeldElsewhere());
}

void Storage::RecordFence(const Fence& fence, CallSite site) const {
  if (!rep_ || fence.empty()) return;
  const Event& event = *fence.event();
  if (event.device().OmitsWaitAt(site)) return;
  Rep& state = rep();
  const internal::MutexLock lock(&state.mutex);
  state.remains.Hold(event.device());
  state.remains.uses.fences.Add(fence);
}

void Storage::RecordStream(Stream& reader, CallSite site) const {
  if (!rep_ || &reader == stream() || reader.device().OmitsWaitAt(site)) return;
  Rep& state = rep();
  const internal::MutexLock lock(&state.mutex);
  for (const std::shared_ptr<Stream>& known : state.remains.uses.readers) {
    if (known.get() == &reader) return;
  }
  state.remains.Hold(reader.device());
  state.remains.uses.readers.push_back(reader.shared_from_this());
}

absl::StatusOr<FenceSet> Storage::RecordedUses() const {
  if (!rep_) return FenceSet();
  Rep& state = rep();
  const internal::MutexLock lock(&state.mutex);
  return state.remains.uses.AsFences();
}

absl::string_view MemorySpaceName(MemorySpace space) {
  switch (space) {
    case MemorySpace::kDevice:
      return "device";
    case MemorySpace::kPinned:
      return "pinned";
    case MemorySpace::kPageable:
      break;
  }
  return "pageable";
}

}  // namespace ferry
