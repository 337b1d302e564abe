#include "ferry/memory/pinned_pool.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/device/graph_capture.h"
#include "ferry/memory/free_list.h"
#include "ferry/memory/host_limits.h"
#include "ferry/memory/slab.h"

namespace ferry {

using internal::Extent;
using internal::FreeList;
using internal::MutexLock;
using internal::Slab;

struct PinnedPool::State {
  // Work that is too slow to do under the lock. A caller plans it under the
  // lock, calls Run outside, and calls Finish as soon as it has the lock again,
  // so that no other thread takes the new slab first.
  struct SlowStep {
    size_t slab_size = 0;  // Of a slab to pin, if above zero.
    bool inherited = false;
    FenceSet wait_for;
    std::vector<std::unique_ptr<Slab>> unpin;
    // What Run leaves for Finish.
    absl::Status status;
    std::unique_ptr<Slab> slab;
    int64_t pinning_ns = 0;
  };

  size_t room() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    assert(stats.reserved_bytes <= stats.limit_bytes);
    return RoundDown(stats.limit_bytes - stats.reserved_bytes, kAlignment);
  }

  // The free extents of one kind of slab. Two lists, so that a block in flight
  // never makes its idle neighbours wait.
  struct Shelf {
    FreeList idle;
    FreeList in_flight;
  };

  Shelf& ShelfOf(const Slab& slab) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return shelves[slab.inherited() ? 1 : 0];
  }

  // The shelves that a request may use, the best first.
  absl::Span<Shelf> ShelvesFor(bool host_reads)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return absl::MakeSpan(shelves).subspan(host_reads ? 1 : 0);
  }

  size_t free_bytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    size_t bytes = 0;
    for (const Shelf& shelf : shelves) {
      bytes += shelf.idle.bytes() + shelf.in_flight.bytes();
    }
    return bytes;
  }

  void Free(Extent extent) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    Shelf& shelf = ShelfOf(*slabs.at(extent.slab));
    (extent.fences.empty() ? shelf.idle : shelf.in_flight)
        .Insert(std::move(extent));
  }

  std::optional<Extent> TakeBestFit(size_t size, Request request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    for (Shelf& shelf : ShelvesFor(HostReads(request))) {
      std::optional<Extent> extent = shelf.idle.TakeBestFit(size);
      if (!extent && request != Request::kForHost) {
        extent = shelf.in_flight.TakeBestFit(size);
      }
      if (extent) return extent;
    }
    return std::nullopt;
  }

  // Prefers blocks in flight, because requests for the host can use only idle
  // ones.
  std::optional<Extent> TakeUpTo(size_t size)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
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
  absl::Status Reap() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    absl::Status status;
    for (Shelf& shelf : shelves) {
      for (Extent& extent : shelf.in_flight.TakeAll()) {
        status.Update(extent.fences.DropDone().status());
        Free(std::move(extent));
      }
    }
    return status;
  }

  FenceSet InFlightFences() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    FenceSet fences;
    for (Shelf& shelf : shelves) {
      for (Extent& extent : shelf.in_flight.TakeAll()) {
        fences.Merge(extent.fences);
        shelf.in_flight.Insert(std::move(extent));
      }
    }
    return fences;
  }

  // Plans to pin a slab, or waits for the thread that is pinning one. Either
  // way the caller then looks at the free lists again.
  SlowStep PlanGrowth(size_t size, bool host_reads)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    assert(size > 0 && size <= room());
    if (!may_grow) {
      mutex.Await(absl::Condition(&may_grow));
      return {};
    }
    may_grow = false;
    // No other slab can follow the last, so it has to serve every request.
    return {.slab_size = size, .inherited = host_reads || size == room()};
  }

  // Plans to unpin the slabs that are wholly idle.
  SlowStep PlanUnpinning() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    SlowStep step;
    for (auto it = slabs.begin(); it != slabs.end();) {
      if (ShelfOf(*it->second)
              .idle.TakeExactly(it->first, it->second->size())) {
        stats.reserved_bytes -= it->second->size();
        step.unpin.push_back(std::move(it->second));
        it = slabs.erase(it);
      } else {
        ++it;
      }
    }
    return step;
  }

  // Plans one step towards a free block of `size` bytes.
  absl::StatusOr<SlowStep> PlanRoom(size_t size, bool host_reads)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (size <= room()) {
      return PlanGrowth(
          internal::NextSlabSize(size, stats.reserved_bytes, room()),
          host_reads);
    }
    if (size > stats.limit_bytes - stats.live_bytes) return Exhausted(size);
    if (FenceSet fences = InFlightFences(); !fences.empty()) {
      ++stats.limit_waits;
      return SlowStep{.wait_for = std::move(fences)};
    }
    SlowStep step = PlanUnpinning();
    if (step.unpin.empty()) return Exhausted(size);
    return step;
  }

  void Run(SlowStep& step) const ABSL_LOCKS_EXCLUDED(mutex) {
    step.unpin.clear();
    step.status = step.wait_for.Synchronize();
    if (step.slab_size == 0) return;
    const int64_t start = MonotonicNanos();
    absl::StatusOr<std::unique_ptr<Slab>> slab =
        Slab::Create(device, step.slab_size, step.inherited);
    step.pinning_ns = MonotonicNanos() - start;
    step.status = slab.status();
    if (slab.ok()) step.slab = *std::move(slab);
  }

  absl::Status Finish(SlowStep& step) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    if (step.slab_size > 0) may_grow = true;
    if (step.slab == nullptr) return step.status;
    stats.pinning_ns += step.pinning_ns;
    stats.reserved_bytes += step.slab_size;
    stats.peak_reserved_bytes =
        std::max(stats.peak_reserved_bytes, stats.reserved_bytes);
    ++stats.slabs_pinned;
    const uintptr_t address = step.slab->address();
    ShelfOf(*step.slab).idle.Insert({address, step.slab_size, address, {}});
    slabs.emplace(address, std::move(step.slab));
    return absl::OkStatus();
  }

  // One free extent of `size` bytes. It makes room if the request allows that.
  absl::StatusOr<Extent> TakeWhole(size_t size, Request request)
      ABSL_LOCKS_EXCLUDED(mutex) {
    SlowStep step;
    for (bool first = true;; first = false, Run(step)) {
      const MutexLock lock(&mutex);
      FERRY_RETURN_IF_ERROR(Finish(step));
      std::optional<Extent> extent;
      if (first) extent = TakeBestFit(size, request);
      if (!extent) {
        FERRY_RETURN_IF_ERROR(Reap());
        extent = TakeBestFit(size, request);
      }
      if (extent) {
        CountLive(size);
        return *std::move(extent);
      }
      if (request == Request::kTryForStreams) {
        return absl::ResourceExhaustedError(absl::StrCat(
            "no free piece of pinned memory has ", FormatBytes(size)));
      }
      FERRY_ASSIGN_OR_RETURN(step, PlanRoom(size, HostReads(request)));
    }
  }

  void CountLive(size_t size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    stats.live_bytes += size;
    assert(stats.live_bytes <= stats.reserved_bytes);
    stats.peak_live_bytes = std::max(stats.peak_live_bytes, stats.live_bytes);
  }

  absl::Status Exhausted(size_t size) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const bool fragmented = size <= stats.limit_bytes - stats.live_bytes;
    return absl::ResourceExhaustedError(
        absl::StrCat(FormatBytes(size), " of pinned memory are needed",
                     fragmented ? " in one piece" : "", ", but ",
                     FormatBytes(stats.live_bytes), " of the limit of ",
                     FormatBytes(stats.limit_bytes),
                     " are in use; raise pinned_pool.limit"));
  }

  absl::Status BeginRequest(size_t size) const ABSL_LOCKS_EXCLUDED(mutex) {
    FERRY_RETURN_IF_ERROR(device->health());
    internal::ReleaseWhatGraphsKept();
    if (size <= kMaxBytes) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat(
        "a pinned allocation of ", size, " bytes exceeds the limit of 1 PiB"));
  }

  std::shared_ptr<Device> device;
  absl::Mutex mutex;
  // False while a thread is pinning a slab.
  bool may_grow ABSL_GUARDED_BY(mutex) = true;
  std::map<uintptr_t, std::unique_ptr<Slab>> slabs ABSL_GUARDED_BY(mutex);
  // The first is for slabs that a forked child lacks, the second for those that
  // it inherits.
  std::array<Shelf, 2> shelves ABSL_GUARDED_BY(mutex);
  Stats stats ABSL_GUARDED_BY(mutex);
};

class PinnedPool::Block final : public StorageOwner {
 public:
  Block(std::shared_ptr<PinnedPool> pool, Extent extent)
      : pool_(std::move(pool)), extent_(std::move(extent)) {}

  ~Block() override {
    State& state = *pool_->state_;
    if (state.device->InForkedChild()) return;
    const MutexLock lock(&state.mutex);
    assert(extent_.size <= state.stats.live_bytes);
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
  if (options.reserve > std::min(limit, kMaxBytes)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "pinned_pool.reserve is ", FormatBytes(options.reserve),
        ", but the limit is ", FormatBytes(std::min(limit, kMaxBytes)),
        "; reserve less, or raise pinned_pool.limit"));
  }
  State::SlowStep step = {.slab_size = RoundDown(options.reserve, kAlignment),
                          .inherited = true};
  state->Run(step);
  {
    const MutexLock lock(&state->mutex);
    state->stats.limit_bytes = limit;
    FERRY_RETURN_IF_ERROR(state->Finish(step));
  }
  return std::shared_ptr<PinnedPool>(new PinnedPool(std::move(state)));
}

PinnedPool::PinnedPool(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

PinnedPool::~PinnedPool() {
  if (device().InForkedChild()) return;
  const MutexLock lock(&state_->mutex);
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
  FERRY_RETURN_IF_ERROR(state.BeginRequest(size));
  if (size == 0) {
    return Scattered{{Storage(nullptr, 0, MemorySpace::kPinned, &device(),
                              nullptr, nullptr)},
                     {}};
  }
  FERRY_ASSIGN_OR_RETURN(Extent extent,
                         state.TakeWhole(RoundUp(size, kAlignment), request));
  Scattered result;
  result.after = extent.fences;
  result.pieces.push_back(Lend(std::move(extent), size));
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
  FERRY_RETURN_IF_ERROR(state.BeginRequest(size));
  const size_t padded = RoundUp(size, kAlignment);
  for (State::SlowStep step;; state.Run(step)) {
    const MutexLock lock(&state.mutex);
    FERRY_RETURN_IF_ERROR(state.Finish(step));
    const size_t free = state.free_bytes();
    if (free < padded) {
      if (padded - free > state.room()) return state.Exhausted(padded);
      step = state.PlanGrowth(
          internal::NextSlabSizeForPieces(
              padded, free, state.stats.reserved_bytes, state.room()),
          /*host_reads=*/false);
      continue;
    }
    state.CountLive(padded);
    Scattered result;
    for (size_t left = size; left > 0;) {
      Extent extent = *state.TakeUpTo(RoundUp(left, kAlignment));
      const size_t used = std::min(left, extent.size);
      left -= used;
      result.after.Merge(extent.fences);
      result.pieces.push_back(Lend(std::move(extent), used));
    }
    return result;
  }
}

absl::Status PinnedPool::KeepFree(size_t size) {
  State& state = *state_;
  FERRY_RETURN_IF_ERROR(state.BeginRequest(size));
  for (State::SlowStep step;; state.Run(step)) {
    const MutexLock lock(&state.mutex);
    FERRY_RETURN_IF_ERROR(state.Finish(step));
    const size_t room = state.room();
    if (state.free_bytes() >= size || room == 0) return absl::OkStatus();
    // Pin more than the shortfall: slabs cut to fit one step's blocks would be
    // of no use to slightly larger ones in the next.
    step = state.PlanGrowth(
        internal::NextSlabSize(std::min(size, room), state.stats.reserved_bytes,
                               room),
        /*host_reads=*/false);
  }
}

absl::Status PinnedPool::Trim() {
  FERRY_RETURN_IF_ERROR(device().health());
  device().RunDeferred();
  internal::ReleaseWhatGraphsKept();
  State::SlowStep step;
  {
    const MutexLock lock(&state_->mutex);
    FERRY_RETURN_IF_ERROR(state_->Reap());
    step = state_->PlanUnpinning();
  }
  state_->Run(step);
  return device().health();
}

Device& PinnedPool::device() const { return *state_->device; }

PinnedPool::Stats PinnedPool::stats() const {
  const MutexLock lock(&state_->mutex);
  Stats stats = state_->stats;
  stats.slabs = state_->slabs.size();
  return stats;
}

void PinnedPool::ResetPeaks() {
  const MutexLock lock(&state_->mutex);
  state_->stats.peak_reserved_bytes = state_->stats.reserved_bytes;
  state_->stats.peak_live_bytes = state_->stats.live_bytes;
}

}  // namespace ferry
