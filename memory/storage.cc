#include "ferry/memory/storage.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/counters.h"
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
  std::vector<std::shared_ptr<Stream>> readers;
};

// What is left of a storage after its last handle has gone.
struct Remains {
  // Frees the bytes after their uses. Returns false if a graph capture forbids
  // that for now.
  bool Free() {
    if (Capturing()) return false;
    const absl::Status status = OrderAfterUses();
    // Nothing runs on a failed device, so the bytes can go all the same.
    if (device != nullptr) device->Fail(status);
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

  std::shared_ptr<Device> device;
  std::shared_ptr<Stream> stream;
  std::unique_ptr<StorageOwner> owner;
  Uses uses;
};

}  // namespace

struct Storage::Rep {
  ~Rep() {
    if (live_bytes != nullptr) live_bytes->Subtract(size);
    if (remains.uses.empty()) return;
    if (remains.device != nullptr && remains.device->InForkedChild()) return;
    if (remains.Free()) return;
    // Uses are only ever recorded with a device at hand.
    const std::shared_ptr<Device> device = remains.device;
    device->Defer([rest = std::make_shared<Remains>(std::move(remains))] {
      return rest->Free();
    });
  }

  // Pageable storage learns its device from the first use recorded on it.
  void NoteDevice(Device& device) {
    if (remains.device == nullptr) remains.device = device.shared_from_this();
  }

  std::byte* data = nullptr;
  size_t size = 0;
  MemorySpace space = MemorySpace::kPageable;
  uint64_t id = NextUniqueId();
  std::shared_ptr<std::atomic<uint64_t>> version =
      std::make_shared<std::atomic<uint64_t>>(0);
  std::shared_ptr<Gauge> live_bytes;
  std::mutex mutex;  // Guards `remains.uses`.
  Remains remains;
};

Storage::Storage(void* data, size_t size, MemorySpace space, Device* device,
                 Stream* stream, std::unique_ptr<StorageOwner> owner,
                 std::shared_ptr<Gauge> live_bytes)
    : rep_(std::make_shared<Rep>()) {
  rep_->data = static_cast<std::byte*>(data);
  rep_->size = size;
  rep_->space = space;
  if (device != nullptr) rep_->NoteDevice(*device);
  if (stream != nullptr) rep_->remains.stream = stream->shared_from_this();
  rep_->remains.owner = std::move(owner);
  if (live_bytes != nullptr) live_bytes->Add(size);
  rep_->live_bytes = std::move(live_bytes);
}

Storage Storage::WrapDevice(void* data, size_t size, Stream& stream,
                            std::unique_ptr<StorageOwner> owner) {
  return Storage(data, size, MemorySpace::kDevice, &stream.device(), &stream,
                 std::move(owner));
}

absl::StatusOr<Storage> Storage::WrapPinned(
    void* data, size_t size, Device& device,
    std::unique_ptr<StorageOwner> owner) {
  // The `host` back end has no link, so any memory will do.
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

std::byte* Storage::data() const { return rep_ ? rep_->data : nullptr; }

size_t Storage::size() const { return rep_ ? rep_->size : 0; }

MemorySpace Storage::space() const {
  return rep_ ? rep_->space : MemorySpace::kPageable;
}

Stream* Storage::stream() const {
  return rep_ ? rep_->remains.stream.get() : nullptr;
}

Device* Storage::device() const {
  return space() == MemorySpace::kPageable ? nullptr
                                           : rep_->remains.device.get();
}

StorageOwner* Storage::owner() const {
  return rep_ ? rep_->remains.owner.get() : nullptr;
}

uint64_t Storage::id() const { return rep_ ? rep_->id : 0; }

uint64_t Storage::version() const { return rep_ ? rep_->version->load() : 0; }

void Storage::MarkModified() const {
  if (rep_) ++*rep_->version;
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
  const std::scoped_lock lock(rep_->mutex);
  rep_->NoteDevice(event.device());
  rep_->remains.uses.fences.Add(fence);
}

void Storage::RecordStream(Stream& reader, CallSite site) const {
  if (!rep_ || &reader == stream() || reader.device().OmitsWaitAt(site)) return;
  std::shared_ptr<Stream> held = reader.shared_from_this();
  const std::scoped_lock lock(rep_->mutex);
  rep_->NoteDevice(reader.device());
  std::vector<std::shared_ptr<Stream>>& readers = rep_->remains.uses.readers;
  if (std::ranges::find(readers, held) == readers.end()) {
    readers.push_back(std::move(held));
  }
}

absl::StatusOr<FenceSet> Storage::RecordedUses() const {
  if (!rep_) return FenceSet();
  const std::scoped_lock lock(rep_->mutex);
  return rep_->remains.uses.AsFences();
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
