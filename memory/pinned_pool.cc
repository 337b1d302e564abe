#include "ferry/memory/pinned_pool.h"

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/free_list.h"
#include "ferry/memory/host_limits.h"
#include "ferry/memory/slab.h"

namespace ferry {

using internal::Extent;
using internal::FreeList;
using internal::Slab;

// Methods that take `lock` release it around their slow parts.
struct PinnedPool::State {
  using Lock = std::unique_lock<std::mutex>;

  size_t room() const {
    return RoundDown(stats.limit_bytes - stats.reserved_bytes, kAlignment);
  }

  // The free extents of one kind of slab. Two lists, so that a block in flight
  // never makes its idle neighbours wait.
  struct Shelf {
    FreeList idle;
    FreeList in_flight;
  };

  Shelf& ShelfOf(const Slab& slab) { return shelves[slab.inherited() ? 1 : 0]; }

  // Those that a request may use, the best first.
  absl::Span<Shelf> ShelvesFor(bool host_reads) {
    return absl::MakeSpan(shelves).subspan(host_reads ? 1 : 0);
  }

  size_t free_bytes() const {
    size_t bytes = 0;
    for (const Shelf& shelf : shelves) {
      bytes += shelf.idle.bytes() + shelf.in_flight.bytes();
    }
    return bytes;
  }

  void Free(Extent extent) {
    Shelf& shelf = ShelfOf(*slabs.at(extent.slab));
    (extent.fences.empty() ? shelf.idle : shelf.in_flight)
        .Insert(std::move(extent));
  }

  std::optional<Extent> TakeBestFit(size_t size, Request request) {
    for (Shelf& shelf : ShelvesFor(HostReads(request))) {
      std::optional<Extent> extent = shelf.idle.TakeBestFit(size);
      if (!extent && request != Request::kForHost) {
        extent = shelf.in_flight.TakeBestFit(size);
      }
      if (extent) return extent;
    }
    return std::nullopt;
  }

  // Idle memory is left to the host's requests, which can use no other.
  std::optional<Extent> TakeUpTo(size_t size) {
    for (Shelf& shelf : shelves) {
      if (shelf.in_flight.count() > 0) return shelf.in_flight.TakeUpTo(size);
      if (shelf.idle.count() > 0) return shelf.idle.TakeUpTo(size);
    }
    return std::nullopt;
  }

  static bool HostReads(Request request) {
    return request == Request::kForHost || request == Request::kForDownload;
  }

  // Moves the extents whose work is done from `in_flight` to `idle`.
  absl::Status Reap() {
    absl::Status status;
    for (Shelf& shelf : shelves) {
      for (Extent& extent : shelf.in_flight.TakeAll()) {
        status.Update(extent.fences.DropDone().status());
        Free(std::move(extent));
      }
    }
    return status;
  }

  FenceSet InFlightFences() {
    FenceSet fences;
    for (Shelf& shelf : shelves) {
      for (Extent& extent : shelf.in_flight.TakeAll()) {
        fences.Merge(extent.fences);
        shelf.in_flight.Insert(std::move(extent));
      }
    }
    return fences;
  }

  // Pins a slab, or waits for the thread that is pinning one. Either way the
  // caller then looks again.
  absl::Status Grow(Lock& lock, size_t size, bool host_reads) {
    if (growing) {
      grown.wait(lock, [this] { return !growing; });
      return absl::OkStatus();
    }
    growing = true;
    // No other slab can follow the last, so it has to serve every request.
    const bool inherited = host_reads || size == room();
    lock.unlock();
    const int64_t start = MonotonicNanos();
    absl::StatusOr<std::unique_ptr<Slab>> slab =
        Slab::Create(device, size, inherited);
    lock.lock();
    growing = false;
    grown.notify_all();
    FERRY_RETURN_IF_ERROR(slab.status());
    stats.pinning_ns += MonotonicNanos() - start;
    stats.reserved_bytes += size;
    stats.peak_reserved_bytes =
        std::max(stats.peak_reserved_bytes, stats.reserved_bytes);
    ++stats.slabs_pinned;
    const uintptr_t address = (*slab)->address();
    ShelfOf(**slab).idle.Insert({address, size, address, {}});
    slabs.emplace(address, *std::move(slab));
    return absl::OkStatus();
  }

  // Unpins the slabs that are wholly idle, and returns whether there were any.
  bool UnpinIdle(Lock& lock) {
    std::vector<std::unique_ptr<Slab>> unused;
    for (auto it = slabs.begin(); it != slabs.end();) {
      if (ShelfOf(*it->second)
              .idle.TakeExactly(it->first, it->second->size())) {
        stats.reserved_bytes -= it->second->size();
        unused.push_back(std::move(it->second));
        it = slabs.erase(it);
      } else {
        ++it;
      }
    }
    const bool any = !unused.empty();
    lock.unlock();
    unused.clear();
    lock.lock();
    return any;
  }

  // Takes one step towards a free block of `size` bytes.
  absl::Status MakeRoom(Lock& lock, size_t size, bool host_reads) {
    if (size <= room()) {
      return Grow(lock,
                  internal::NextSlabSize(size, stats.reserved_bytes, room()),
                  host_reads);
    }
    if (size > stats.limit_bytes - stats.live_bytes) return Exhausted(size);
    const FenceSet fences = InFlightFences();
    if (fences.empty()) {
      return UnpinIdle(lock) ? absl::OkStatus() : Exhausted(size);
    }
    ++stats.limit_waits;
    lock.unlock();
    absl::Status status = fences.Synchronize();
    lock.lock();
    return status;
  }

  void CountLive(size_t size) {
    stats.live_bytes += size;
    stats.peak_live_bytes = std::max(stats.peak_live_bytes, stats.live_bytes);
  }

  absl::Status Exhausted(size_t size) const {
    const bool fragmented = size <= stats.limit_bytes - stats.live_bytes;
    return absl::ResourceExhaustedError(
        absl::StrCat(FormatBytes(size), " of pinned memory are needed",
                     fragmented ? " in one piece" : "", ", but ",
                     FormatBytes(stats.live_bytes), " of the limit of ",
                     FormatBytes(stats.limit_bytes),
                     " are in use; raise pinned_pool.limit"));
  }

  absl::Status CheckRequest(size_t size) const {
    FERRY_RETURN_IF_ERROR(device->health());
    if (size <= kMaxBytes) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        "a pinned allocation of ", size, " bytes exceeds the limit of 1 PiB"));
  }

  std::shared_ptr<Device> device;
  std::mutex mutex;
  std::condition_variable grown;
  bool growing = false;
  std::map<uintptr_t, std::unique_ptr<Slab>> slabs;
  // Of the slabs that a forked child lacks, and of those that it inherits.
  std::array<Shelf, 2> shelves;
  Stats stats;
};

class PinnedPool::Block final : public StorageOwner {
 public:
  Block(std::shared_ptr<PinnedPool> pool, Extent extent)
      : pool_(std::move(pool)), extent_(std::move(extent)) {}

  ~Block() override {
    State& state = *pool_->state_;
    if (state.device->InForkedChild()) return;
    const std::scoped_lock lock(state.mutex);
    state.stats.live_bytes -= extent_.size;
    state.Free(std::move(extent_));
  }

  bool AdoptFences(const FenceSet& fences) override {
    extent_.fences.Merge(fences);
    return true;
  }

 private:
  std::shared_ptr<PinnedPool> pool_;
  Extent extent_;
};

absl::StatusOr<std::shared_ptr<PinnedPool>> PinnedPool::Create(
    std::shared_ptr<Device> device, const Options& options) {
  if (device == nullptr) {
    return absl::InvalidArgumentError("a pinned pool needs a device");
  }
  auto state = std::make_unique<State>();
  state->device = std::move(device);
  const size_t limit = options.limit ? *options.limit : DefaultPinnedLimit();
  state->stats.limit_bytes = limit;
  if (options.reserve > std::min(limit, kMaxBytes)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "pinned_pool.reserve is ", FormatBytes(options.reserve),
        ", but the limit is ", FormatBytes(std::min(limit, kMaxBytes)),
        "; reserve less, or raise pinned_pool.limit"));
  }
  if (const size_t size = RoundDown(options.reserve, kAlignment); size > 0) {
    State::Lock lock(state->mutex);
    FERRY_RETURN_IF_ERROR(state->Grow(lock, size, /*host_reads=*/true));
  }
  return std::shared_ptr<PinnedPool>(new PinnedPool(std::move(state)));
}

PinnedPool::PinnedPool(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

PinnedPool::~PinnedPool() {
  if (device().InForkedChild()) return;
  device().Fail(state_->InFlightFences().Synchronize());
}

Storage PinnedPool::Lend(Extent extent, size_t size) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the free list holds numbers.
  void* data = reinterpret_cast<void*>(extent.address);
  return Storage(
      data, size, MemorySpace::kPinned, &device(), nullptr,
      std::make_unique<Block>(shared_from_this(), std::move(extent)));
}

absl::StatusOr<PinnedPool::Scattered> PinnedPool::AllocateWhole(
    size_t size, Request request) {
  State& state = *state_;
  FERRY_RETURN_IF_ERROR(state.CheckRequest(size));
  if (size == 0) {
    return Scattered{{Storage(nullptr, 0, MemorySpace::kPinned, &device(),
                              nullptr, nullptr)},
                     {}};
  }
  const size_t padded = RoundUp(size, kAlignment);
  State::Lock lock(state.mutex);
  std::optional<Extent> extent = state.TakeBestFit(padded, request);
  while (!extent) {
    FERRY_RETURN_IF_ERROR(state.Reap());
    extent = state.TakeBestFit(padded, request);
    if (extent) break;
    if (request == Request::kTryForStreams) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "no free piece of pinned memory has ", FormatBytes(padded)));
    }
    FERRY_RETURN_IF_ERROR(
        state.MakeRoom(lock, padded, State::HostReads(request)));
  }
  state.CountLive(padded);
  lock.unlock();
  Scattered result;
  result.after = extent->fences;
  result.pieces.push_back(Lend(*std::move(extent), size));
  return result;
}

absl::StatusOr<Storage> PinnedPool::Allocate(size_t size) {
  FERRY_ASSIGN_OR_RETURN(Scattered block,
                         AllocateWhole(size, Request::kForHost));
  Storage& storage = block.pieces.front();
  if (size > 0) {
    FERRY_RETURN_IF_ERROR(device().NoteHostAccess(
        "reuse of a pinned block", Access::Write(storage.data(), size)));
  }
  return std::move(storage);
}

absl::StatusOr<Tensor> PinnedPool::AllocateTensor(
    DType dtype, absl::Span<const int64_t> shape) {
  FERRY_ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(dtype, shape));
  FERRY_ASSIGN_OR_RETURN(Storage storage, Allocate(layout.nbytes()));
  return Tensor::View(std::move(storage), std::move(layout));
}

absl::StatusOr<PinnedPool::Scattered> PinnedPool::AllocateForStreams(
    size_t size) {
  return AllocateWhole(size, Request::kForStreams);
}

absl::StatusOr<PinnedPool::Scattered> PinnedPool::AllocateForDownload(
    size_t size) {
  return AllocateWhole(size, Request::kForDownload);
}

absl::StatusOr<PinnedPool::Scattered> PinnedPool::TryAllocateForStreams(
    size_t size) {
  return AllocateWhole(size, Request::kTryForStreams);
}

absl::StatusOr<PinnedPool::Scattered> PinnedPool::AllocateScattered(
    size_t size) {
  State& state = *state_;
  FERRY_RETURN_IF_ERROR(state.CheckRequest(size));
  const size_t padded = RoundUp(size, kAlignment);
  State::Lock lock(state.mutex);
  while (state.free_bytes() < padded) {
    if (padded - state.free_bytes() > state.room()) {
      return state.Exhausted(padded);
    }
    FERRY_RETURN_IF_ERROR(
        state.Grow(lock,
                   internal::NextSlabSizeForPieces(padded, state.free_bytes(),
                                                   state.stats.reserved_bytes,
                                                   state.room()),
                   /*host_reads=*/false));
  }
  state.CountLive(padded);
  Scattered result;
  for (size_t left = size; left > 0;) {
    const size_t wanted = RoundUp(left, kAlignment);
    Extent extent = state.TakeUpTo(wanted).value_or(Extent());
    const size_t used = std::min(left, extent.size);
    left -= used;
    result.after.Merge(extent.fences);
    result.pieces.push_back(Lend(std::move(extent), used));
  }
  return result;
}

absl::Status PinnedPool::KeepFree(size_t size) {
  State& state = *state_;
  FERRY_RETURN_IF_ERROR(state.CheckRequest(size));
  State::Lock lock(state.mutex);
  while (state.free_bytes() < size && state.room() > 0) {
    // Not just the shortfall: slabs cut to fit one step's blocks would be of no
    // use to slightly larger ones in the next.
    const size_t room = state.room();
    FERRY_RETURN_IF_ERROR(
        state.Grow(lock,
                   internal::NextSlabSize(std::min(size, room),
                                          state.stats.reserved_bytes, room),
                   /*host_reads=*/false));
  }
  return absl::OkStatus();
}

absl::Status PinnedPool::Trim() {
  FERRY_RETURN_IF_ERROR(device().health());
  device().RunDeferred();
  State::Lock lock(state_->mutex);
  FERRY_RETURN_IF_ERROR(state_->Reap());
  state_->UnpinIdle(lock);
  return device().health();
}

Device& PinnedPool::device() const { return *state_->device; }

PinnedPool::Stats PinnedPool::stats() const {
  const std::scoped_lock lock(state_->mutex);
  Stats stats = state_->stats;
  stats.slabs = state_->slabs.size();
  return stats;
}

void PinnedPool::ResetPeaks() {
  const std::scoped_lock lock(state_->mutex);
  state_->stats.peak_reserved_bytes = state_->stats.reserved_bytes;
  state_->stats.peak_live_bytes = state_->stats.live_bytes;
}

}  // namespace ferry
