#include "ferry/loader/batch_uploader.h"

#include <pthread.h>

#include <algorithm>
#include <cassert>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/counters.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/residency/parallel_pieces.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {
namespace {

using std::chrono::nanoseconds;

// Up to this size, waking a thread or involving a second stream would cost the
// host more than the copy does.
constexpr size_t kSmallSize = 256 * kKiB;

// Batches are staged in short blocks, so that what one batch has freed fits the
// next, however their sizes vary. Each block is one copy, so a large batch gets
// longer ones.
size_t BlockSizeFor(size_t staged_size) {
  return staged_size < 16 * kMiB ? 512 * kKiB : 2 * kMiB;
}

// What the copy kernel needs for its widest loads.
constexpr size_t kPartAlignment = 16;

// The uploads that may be in flight: a few of any size, or more that together
// are smaller than 1 MiB.
constexpr size_t kLargeInFlight = 3;
constexpr size_t kSmallInFlight = 16;

// A wait of this length never sleeps. Nothing crosses PCIe between the end of
// one upload and the start of the next, so oversleeping would slow the loop.
constexpr nanoseconds kSharpWait = std::chrono::microseconds(100);

absl::Status Check(const BatchUploader::Part& part) {
  const auto& [source, target] = part;
  if (source.space() != MemorySpace::kDevice &&
      target.space() == MemorySpace::kDevice && source.is_contiguous() &&
      target.is_contiguous() && source.nbytes() == target.nbytes()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "cannot upload ", MemorySpaceName(source.space()), " ",
      source.layout().ToString(), " to ", MemorySpaceName(target.space()), " ",
      target.layout().ToString(),
      "; give contiguous tensors of one size, on the host and on the device"));
}

size_t StagedSize(const Tensor& source) {
  return source.space() == MemorySpace::kPageable
             ? RoundUp(source.nbytes(), kPartAlignment)
             : 0;
}

}  // namespace

// Until the copy has been queued, only the thread that runs the job may use the
// fields that have no lock.
struct BatchUploader::Job {
  struct Queued {
    absl::Status status;
    Fence copied;  // Empty if the copy could not be queued.
  };

  // Takes the pinned blocks, and lists the copies into and out of them.
  absl::Status Plan(absl::Span<const Part> parts) {
    for (const Part& part : parts) {
      FERRY_RETURN_IF_ERROR(Check(part));
      size += part.source.nbytes();
      staged_size += StagedSize(part.source);
    }
    const size_t block_size = BlockSizeFor(staged_size);
    for (size_t done = 0; done < staged_size; done += block_size) {
      absl::StatusOr<Storage> block = engine->pinned_pool().Allocate(
          std::min(block_size, staged_size - done));
      FERRY_RETURN_IF_ERROR(Annotate(block.status(), "staging a batch"));
      blocks.push_back(*std::move(block));
    }
    // The regions point into these.
    targets.reserve(parts.size());
    pinned.reserve(parts.size());
    size_t position = 0;
    for (const auto& [source, target] : parts) {
      if (source.nbytes() == 0) continue;
      const Storage* dst = &targets.emplace_back(target.storage());
      if (source.space() == MemorySpace::kPinned) {
        regions.push_back({dst, target.offset(),
                           &pinned.emplace_back(source.storage()),
                           source.offset(), source.nbytes()});
        continue;
      }
      pageable.push_back(source.storage());
      for (size_t done = 0; done < source.nbytes();) {
        const Storage& block = blocks[(position + done) / block_size];
        const size_t offset = (position + done) % block_size;
        const size_t length =
            std::min(source.nbytes() - done, block_size - offset);
        fills.push_back({block.data() + offset, source.data() + done, length});
        regions.push_back(
            {dst, target.offset() + done, &block, offset, length});
        done += length;
      }
      position += StagedSize(source);
    }
    reads_pinned = !pinned.empty();
    return absl::OkStatus();
  }

  absl::Status FillBlocks() const {
    if (fills.empty()) return absl::OkStatus();
    const TraceRange range(engine->trace(), "stage a batch");
    // Asking how many cores there are takes longer than a small copy.
    if (staged_size <= kSmallSize) {
      for (const RawCopy& fill : fills) {
        std::memcpy(fill.dst, fill.src, fill.size);
      }
      return absl::OkStatus();
    }
    std::vector<size_t> sizes;
    sizes.reserve(fills.size());
    for (const RawCopy& fill : fills) sizes.push_back(fill.size);
    return ForEachPiece(sizes, [&](size_t i, size_t offset, size_t length) {
      std::memcpy(static_cast<std::byte*>(fills[i].dst) + offset,
                  static_cast<const std::byte*>(fills[i].src) + offset, length);
      return absl::OkStatus();
    });
  }

  // Copies on `stream` or, if that is null, on the engine's bulk streams.
  absl::StatusOr<Fence> Send(Stream* stream) const {
    FERRY_RETURN_IF_ERROR(FillBlocks());
    if (stream == nullptr) {
      return engine->Bulk(regions, after, {.urgent = true, .name = "batch"});
    }
    FERRY_RETURN_IF_ERROR(stream->WaitFor(after));
    return engine->Express(regions, *stream);
  }

  void Run(Stream* stream) {
    absl::StatusOr<Fence> sent = Send(stream);
    // Unmapping a large source takes milliseconds, so it is released only after
    // the lock, when the waiters have been woken.
    const std::vector<Storage> spent = std::move(pageable);
    const MutexLock lock(&mutex);
    assert(!queued.has_value());
    queued = {sent.status(), std::move(sent).value_or(Fence())};
  }

  bool IsQueued() const ABSL_SHARED_LOCKS_REQUIRED(mutex) {
    return queued.has_value();
  }

  // Returns nothing if the timeout passes first.
  std::optional<Queued> AwaitQueued(nanoseconds timeout) {
    const MutexLock lock(&mutex);
    if (!IsQueued() && timeout > nanoseconds::zero()) {
      mutex.AwaitWithTimeout(absl::Condition(this, &Job::IsQueued),
                             absl::FromChrono(timeout));
    }
    return queued;
  }

  // The fence that follows the copy, or why the copy has not been queued.
  absl::StatusOr<Fence> Outcome(nanoseconds timeout) {
    FERRY_RETURN_IF_ERROR(engine->device().health());
    std::optional<Queued> result = AwaitQueued(timeout);
    if (!result) {
      return absl::DeadlineExceededError("the batch is still being staged");
    }
    FERRY_RETURN_IF_ERROR(result->status);
    return std::move(result->copied);
  }

  std::shared_ptr<TransferEngine> engine;
  size_t size = 0;
  size_t staged_size = 0;
  bool reads_pinned = false;
  std::vector<Storage> pageable;
  std::vector<Storage> targets;  // Until the Upload is dropped.
  // Both are held until the copy has finished. If a block were freed earlier,
  // the pool would merge it with those of later batches, and could reuse none
  // of them before the last copy had finished.
  std::vector<Storage> pinned;
  std::vector<Storage> blocks;
  std::vector<RawCopy> fills;
  std::vector<CopyRegion> regions;
  FenceSet after;

  absl::Mutex mutex;
  std::optional<Queued> queued ABSL_GUARDED_BY(mutex);
};

struct BatchUploader::State {
  bool HasRoomFor(size_t size) const {
    for (const std::shared_ptr<Job>& job : in_flight) size += job->size;
    return in_flight.size() < (size < kMiB ? kSmallInFlight : kLargeInFlight);
  }

  // Releases the pinned memory of the uploads that have finished.
  absl::Status Reap() {
    while (!in_flight.empty()) {
      const auto oldest = in_flight.front()->AwaitQueued(nanoseconds::zero());
      if (!oldest) break;
      FERRY_ASSIGN_OR_RETURN(const bool done, oldest->copied.IsDone());
      if (!done) break;
      RetireOldest();
    }
    return absl::OkStatus();
  }

  void RetireOldest() {
    assert(in_flight.front()->AwaitQueued(nanoseconds::zero()).has_value());
    in_flight.front()->pinned.clear();
    in_flight.front()->blocks.clear();
    in_flight.pop_front();
  }

  absl::Status AwaitOldest(nanoseconds timeout) {
    const TraceRange range(engine->trace(), "wait for an earlier batch");
    const int64_t start_ns = MonotonicNanos();
    const auto oldest = in_flight.front()->AwaitQueued(timeout);
    const absl::Status status =
        oldest ? oldest->copied.Synchronize(timeout)
               : absl::DeadlineExceededError("a batch is still being staged");
    wait_ns.Add(MonotonicNanos() - start_ns);
    FERRY_RETURN_IF_ERROR(status);
    waits.Add();
    RetireOldest();
    return absl::OkStatus();
  }

  // Waits for earlier uploads until there is room for one of `size` bytes, both
  // among those in flight and in the pinned pool.
  absl::StatusOr<std::shared_ptr<Job>> NewJob(absl::Span<const Part> parts,
                                              size_t size,
                                              nanoseconds timeout) {
    FERRY_RETURN_IF_ERROR(Reap());
    while (true) {
      if (HasRoomFor(size)) {
        auto job = std::make_shared<Job>();
        job->engine = engine;
        absl::Status status = job->Plan(parts);
        if (status.ok()) return job;
        if (!absl::IsResourceExhausted(status) || in_flight.empty()) {
          return status;
        }
      }
      FERRY_RETURN_IF_ERROR(AwaitOldest(timeout));
    }
  }

  absl::Status GiveToThread(std::shared_ptr<Job> job) {
    if (!thread) {
      // std::thread would throw where the system has no more threads to give.
      pthread_t started;
      if (const int error = pthread_create(&started, nullptr, Work, this)) {
        return absl::ResourceExhaustedError(
            absl::ErrnoToStatus(error,
                                "the thread that stages batches cannot start; "
                                "raise the limit on processes")
                .message());
      }
      thread = started;
    }
    const MutexLock lock(&mutex);
    to_run.push_back(std::move(job));
    return absl::OkStatus();
  }

  bool IsIdle() const ABSL_SHARED_LOCKS_REQUIRED(mutex) {
    return to_run.empty();
  }

  bool ShouldWake() const ABSL_SHARED_LOCKS_REQUIRED(mutex) {
    return stopping || !to_run.empty();
  }

  // Returns null once the uploader is stopping and every job has run.
  Job* AwaitJob() {
    const MutexLock lock(&mutex);
    mutex.Await(absl::Condition(this, &State::ShouldWake));
    return to_run.empty() ? nullptr : to_run.front().get();
  }

  static void* Work(void* state) {
    State& self = *static_cast<State*>(state);
    const HostScope scope(self.engine->host_clock(), HostWork::kBackground);
    while (Job* job = self.AwaitJob()) {
      job->Run(nullptr);
      const MutexLock lock(&self.mutex);
      self.to_run.pop_front();
    }
    return nullptr;
  }

  std::shared_ptr<TransferEngine> engine;
  std::deque<std::shared_ptr<Job>> in_flight;  // Oldest first.
  std::optional<pthread_t> thread;

  absl::Mutex mutex;
  // Includes the job that is running.
  std::deque<std::shared_ptr<Job>> to_run ABSL_GUARDED_BY(mutex);
  bool stopping ABSL_GUARDED_BY(mutex) = false;

  Counter batches;
  Counter uploaded_bytes;
  Counter waits;
  Counter wait_ns;
};

BatchUploader::BatchUploader(TransferEngine& engine)
    : state_(std::make_unique<State>()) {
  state_->engine = engine.shared_from_this();
}

BatchUploader::~BatchUploader() {
  State& state = *state_;
  if (state.engine->device().InForkedChild()) {
    // The thread is gone, and may have been in the middle of anything.
    std::ignore = state_.release();
    return;
  }
  if (state.thread) {
    {
      const MutexLock lock(&state.mutex);
      state.stopping = true;
    }
    pthread_join(*state.thread, nullptr);
  }
  while (!state.in_flight.empty()) state.RetireOldest();
}

absl::StatusOr<BatchUploader::Upload> BatchUploader::Start(
    absl::Span<const Part> parts, Stream& stream,
    absl::Span<Stream* const> writers, nanoseconds timeout) {
  State& state = *state_;
  FERRY_RETURN_IF_ERROR(state.engine->device().CheckStream(stream));
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("uploading a batch"));
  const HostScope scope(state.engine->host_clock(), HostWork::kBatches);
  const TraceRange range(state.engine->trace(), "start a batch");
  size_t size = 0;
  for (const Part& part : parts) size += part.source.nbytes();
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Job> job,
                         state.NewJob(parts, size, timeout));
  for (Stream* writer : writers) {
    FERRY_ASSIGN_OR_RETURN(const Fence filled, writer->Record());
    job->after.Add(filled);
  }
  const bool small = size <= kSmallSize;
  if (!small) {
    FERRY_ASSIGN_OR_RETURN(const Fence writable, stream.Record());
    job->after.Add(writable);
  }
  if (small || job->staged_size <= kSmallSize) {
    job->Run(small ? &stream : nullptr);
    FERRY_RETURN_IF_ERROR(job->AwaitQueued(nanoseconds::zero())->status);
  } else {
    FERRY_RETURN_IF_ERROR(state.GiveToThread(job));
  }
  state.in_flight.push_back(job);
  state.batches.Add();
  state.uploaded_bytes.Add(size);
  return Upload(std::move(job));
}

void BatchUploader::AwaitIdle() {
  State& state = *state_;
  if (state.engine->device().InForkedChild()) return;
  const MutexLock lock(&state.mutex);
  state.mutex.Await(absl::Condition(&state, &State::IsIdle));
}

BatchUploader::Stats BatchUploader::stats() const {
  const State& state = *state_;
  return {.batches = state.batches.value(),
          .uploaded_bytes = state.uploaded_bytes.value(),
          .slot_waits = state.waits.value(),
          .slot_wait_ns = static_cast<int64_t>(state.wait_ns.value())};
}

BatchUploader::Upload::~Upload() {
  if (job_ == nullptr) return;
  if (job_->engine->device().InForkedChild()) {
    // A lock that the uploader's thread held at the fork is never released.
    static auto* const inherited = new std::vector<std::shared_ptr<Job>>;
    inherited->push_back(std::move(job_));
    return;
  }
  job_->AwaitQueued(nanoseconds::max());
  job_->targets.clear();
}

absl::Status BatchUploader::Upload::AwaitRead(nanoseconds timeout) {
  const HostScope scope(job_->engine->host_clock(), HostWork::kBatches);
  const int64_t start_ns = MonotonicNanos();
  FERRY_ASSIGN_OR_RETURN(const Fence copied, job_->Outcome(timeout));
  if (!job_->reads_pinned) return absl::OkStatus();
  const TraceRange range(job_->engine->trace(), "wait for a pinned batch");
  while (true) {
    absl::Status status = copied.Synchronize(kSharpWait);
    if (!absl::IsDeadlineExceeded(status) ||
        nanoseconds(MonotonicNanos() - start_ns) >= timeout) {
      return status;
    }
  }
}

absl::Status BatchUploader::Upload::HandOver(Stream& consumer,
                                             nanoseconds timeout) {
  FERRY_RETURN_IF_ERROR(consumer.RefuseCapture("taking a batch"));
  const HostScope scope(job_->engine->host_clock(), HostWork::kBatches);
  FERRY_ASSIGN_OR_RETURN(const Fence copied, job_->Outcome(timeout));
  FERRY_RETURN_IF_ERROR(consumer.WaitFor(copied));
  for (const Storage& target : job_->targets) target.RecordStream(consumer);
  return absl::OkStatus();
}

}  // namespace ferry::internal
