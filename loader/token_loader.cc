#include "ferry/loader/token_loader.h"

#include <pthread.h>

#include <algorithm>
#include <cassert>
#include <chrono>
#include <cstddef>
#include <cstdint>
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
#include "ferry/loader/batch_plan.h"
#include "ferry/loader/batching/plan_checks.h"
#include "ferry/loader/batching/slot_filler.h"
#include "ferry/loader/deliver.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/loader/token_source.h"
#include "ferry/memory/base/counters.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/base/trace_sink.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {
namespace {

using internal::HostScope;
using internal::HostWork;
using internal::MutexLock;
using std::chrono::nanoseconds;

// How often a thread that waits for a slot checks whether it should stop.
constexpr nanoseconds kStopInterval = std::chrono::milliseconds(5);

// Device memory for one batch that was read ahead: a destination for each
// field. It is allocated once, so the thread never calls the trainer's
// allocator, which may not be safe during a graph capture.
using Landing = std::vector<Destination>;

absl::StatusOr<Landing> AllocateLanding(const PinnedStaging& staging,
                                        Stream& stream) {
  const BatchSchema& schema = staging.schema();
  FERRY_ASSIGN_OR_RETURN(
      const Storage storage,
      staging.engine().allocator().Allocate(schema.slot_bytes(), stream));
  Landing landing;
  for (size_t i = 0; i < schema.size(); ++i) {
    const FieldSpec& field = schema.fields()[i];
    FERRY_ASSIGN_OR_RETURN(
        Tensor tensor, Tensor::View(storage, field.dtype,
                                    {static_cast<int64_t>(field.max_elements)},
                                    schema.offset(i)));
    landing.push_back({field.name, std::move(tensor)});
  }
  return landing;
}

// A batch that has been read and whose upload is queued.
struct Uploaded {
  Batch device;
  Batch host;
  BatchPosition end;
  int64_t read_start_ns = 0;
};

}  // namespace

class TokenLoader::Impl {
 public:
  Impl(std::shared_ptr<PinnedStaging> staging,
       std::shared_ptr<const TokenSource> source, Options& options)
      : staging_(std::move(staging)),
        engine_(staging_->engine()),
        epochs_(options.epochs),
        block_is_open_(options.plan.shuffle_block == 0),
        consumed_{.batch_size = options.batch_size,
                  .plan = options.plan,
                  .data_name = source->name(),
                  .data_shards = source->shards().size(),
                  .data_tokens = source->tokens(),
                  .data_fingerprint = source->fingerprint()},
        filler_(std::move(source), options.epochs, options.plan.rank,
                std::move(options.derive)) {
    consumed_.plan.rank = 0;
    if (consumed_.plan.shuffle_seed && block_is_open_) {
      consumed_.plan.shuffle_block = options.batch_size.tokens;
    }
    published_ = consumed_;
  }

  ~Impl() {
    if (!thread_) return;
    {
      const MutexLock lock(&mutex_);
      stopping_ = true;
    }
    pthread_join(*thread_, nullptr);
  }

  // A thread cannot join itself. So if `derive` destroys the loader, the thread
  // takes it over, and frees it once that call has returned.
  static void Destroy(std::unique_ptr<Impl> impl) {
    if (!impl->thread_ || !pthread_equal(*impl->thread_, pthread_self())) {
      return;
    }
    Impl& self = *impl;
    const MutexLock lock(&self.mutex_);
    self.stopping_ = true;
    pthread_detach(pthread_self());
    self.thread_.reset();
    self.abandoned_ = std::move(impl);
  }

  Device& device() const { return engine_.device(); }

  absl::Status StartThread(int prefetch) {
    FERRY_ASSIGN_OR_RETURN(
        upload_stream_,
        device().CreateStream({.name = "loader", .high_priority = true}));
    for (int i = 0; i < prefetch; ++i) {
      FERRY_ASSIGN_OR_RETURN(Landing landing,
                             AllocateLanding(*staging_, *upload_stream_));
      landings_.push_back(std::move(landing));
    }
    // std::thread would throw where the system has no more threads to give.
    pthread_t thread;
    if (const int error = pthread_create(&thread, nullptr, Run, this)) {
      return absl::ResourceExhaustedError(
          absl::ErrnoToStatus(
              error,
              "the loader's thread cannot start; raise the limit on "
              "processes, or set loader.prefetch to 0")
              .message());
    }
    thread_ = thread;
    return absl::OkStatus();
  }

  absl::StatusOr<TokenBatch> Next(Stream& consumer,
                                  absl::Span<const Destination> into) {
    FERRY_RETURN_IF_ERROR(device().health());
    FERRY_RETURN_IF_ERROR(device().CheckStream(consumer));
    FERRY_RETURN_IF_ERROR(consumer.RefuseCapture("taking a loader's batch"));
    const HostScope scope(engine_.host_clock(), HostWork::kBatches);
    const TraceRange range(engine_.trace(), "next batch");
    const int64_t start_ns = MonotonicNanos();
    FERRY_ASSIGN_OR_RETURN(Uploaded batch,
                           landings_.empty()
                               ? ReadNow(consumer, into)
                               : TakeReady(consumer, into, start_ns));
    batches_.Add();
    tokens_.Add(consumed_.batch_size.tokens);
    return TokenBatch{std::move(batch.device), std::move(batch.host),
                      batch.end.batches - 1, batch.end.epoch};
  }

  bool WaitReady(nanoseconds timeout) {
    if (landings_.empty() || device().InForkedChild()) return true;
    const HostScope scope(engine_.host_clock(), HostWork::kBatches);
    const MutexLock lock(&mutex_);
    return AwaitReader(MonotonicNanos(), absl::FromChrono(timeout));
  }

  absl::Status SetBatchSize(const BatchSize& size) {
    if (size == consumed_.batch_size) return absl::OkStatus();
    LoaderCursor cursor = consumed_;
    cursor.batch_size = size;
    return Restart(cursor);
  }

  absl::Status Seek(const LoaderCursor& saved) {
    LoaderCursor cursor = consumed_;
    if (block_is_open_) cursor.plan.shuffle_block = 0;
    FERRY_RETURN_IF_ERROR(internal::CheckResumable(saved, cursor));
    cursor.position = saved.position;
    cursor.batch_size = saved.batch_size;
    cursor.plan.shuffle_block = saved.plan.shuffle_block;
    return Restart(cursor);
  }

  LoaderCursor cursor() const {
    // In a forked child the lock may never be released, and nothing changes.
    if (device().InForkedChild()) return consumed_;
    const MutexLock lock(&mutex_);
    return published_;
  }

  Stats stats() const {
    return {batches_.value(), tokens_.value(), starvations_.value(),
            static_cast<int64_t>(starved_ns_.value())};
  }

 private:
  // Discards what was read ahead, and goes on from `cursor`.
  absl::Status Restart(const LoaderCursor& cursor) {
    FERRY_RETURN_IF_ERROR(device().health());
    FERRY_RETURN_IF_ERROR(internal::CheckTokenFields(
        staging_->schema(), cursor.plan, cursor.batch_size));
    std::deque<Uploaded> discarded;  // Destroyed after the lock is released.
    const MutexLock lock(&mutex_);
    published_ = consumed_ = cursor;
    discarded.swap(ready_);
    failure_ = absl::OkStatus();
    ++generation_;
    return absl::OkStatus();
  }

  absl::StatusOr<Uploaded> Read(PinnedStaging::Slot slot, const BatchPlan& plan,
                                const BatchSize& size,
                                const BatchPosition& from, Stream& stream,
                                absl::Span<const Destination> into) {
    const TraceRange range(engine_.trace(), "read a batch");
    Uploaded batch = {.read_start_ns = MonotonicNanos()};
    std::optional<BatchPosition> end;
    {
      const HostScope scope(engine_.host_clock(), HostWork::kData);
      FERRY_ASSIGN_OR_RETURN(
          end, filler_.Fill(staging_->schema(), plan, size, from, slot));
    }
    if (!end) {
      return absl::OutOfRangeError(absl::StrCat("the data has ended, after ",
                                                epochs_, " epochs and ",
                                                from.batches, " batches"));
    }
    batch.end = *end;
    batch.host = slot.host();
    FERRY_ASSIGN_OR_RETURN(batch.device,
                           staging_->Submit(std::move(slot), stream, into));
    return batch;
  }

  absl::StatusOr<Uploaded> ReadNow(Stream& consumer,
                                   absl::Span<const Destination> into) {
    FERRY_ASSIGN_OR_RETURN(PinnedStaging::Slot slot, staging_->Acquire());
    FERRY_ASSIGN_OR_RETURN(
        Uploaded batch,
        Read(std::move(slot), consumed_.plan, consumed_.batch_size,
             consumed_.position, consumer, into));
    AddStarvation(MonotonicNanos() - batch.read_start_ns, true);
    const MutexLock lock(&mutex_);
    published_.position = consumed_.position = batch.end;
    return batch;
  }

  bool HasAnswer() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return !ready_.empty() || !failure_.ok();
  }

  // Waits until there is a batch or a failure. Only the time since the reader
  // got its slot counts as starvation; before that it waited for the device.
  bool AwaitReader(int64_t start_ns, absl::Duration timeout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (HasAnswer()) return true;
    paused_ = false;
    const HostScope untimed(engine_.host_clock(), HostWork::kCallback);
    mutex_.AwaitWithTimeout(absl::Condition(this, &Impl::HasAnswer), timeout);
    const std::optional<int64_t> since =
        ready_.empty() ? reading_since_ns_ : ready_.front().read_start_ns;
    const int64_t now_ns = MonotonicNanos();
    const int64_t starved_ns = since ? now_ns - std::max(start_ns, *since) : 0;
    if (since) AddStarvation(starved_ns, !ready_.empty());
    if (untimed.is_open()) {
      engine_.host_clock().Add(
          HostWork::kData,
          {.calls = ready_.empty() ? 0U : 1U, .work_ns = starved_ns});
      engine_.host_clock().Add(
          HostWork::kBatches,
          {.device_wait_ns = now_ns - start_ns - starved_ns});
    }
    return HasAnswer();
  }

  // The batch may be used without the lock, because only the consumer removes
  // batches, and adding one to a deque moves none.
  absl::StatusOr<const Batch*> AwaitFront(int64_t start_ns) {
    const MutexLock lock(&mutex_);
    AwaitReader(start_ns, absl::InfiniteDuration());
    if (!ready_.empty()) return &ready_.front().device;
    paused_ = true;
    return std::exchange(failure_, absl::OkStatus());
  }

  absl::StatusOr<Uploaded> TakeReady(Stream& consumer,
                                     absl::Span<const Destination> into,
                                     int64_t start_ns) {
    FERRY_ASSIGN_OR_RETURN(const Batch* front, AwaitFront(start_ns));
    FERRY_RETURN_IF_ERROR(consumer.WaitFor(front->ready()));
    FERRY_ASSIGN_OR_RETURN(
        Batch delivered,
        internal::Deliver(engine_, staging_->schema().shared_from_this(),
                          front->tensors(), consumer, into));

    const MutexLock lock(&mutex_);
    assert(front == &ready_.front().device);
    Uploaded batch = std::move(ready_.front());
    ready_.pop_front();
    published_.position = consumed_.position = batch.end;
    std::swap(batch.device, delivered);
    return batch;
  }

  void AddStarvation(int64_t nanos, bool ended) {
    starvations_.Add(ended ? 1 : 0);
    starved_ns_.Add(nanos);
    staging_->AddStarvation(ended ? 1 : 0, nanos);
  }

  static void* Run(void* impl) {
    Impl& self = *static_cast<Impl*>(impl);
    self.ReadAhead();
    const std::unique_ptr<Impl> abandoned = std::move(self.abandoned_);
    return nullptr;
  }

  // What the thread is to read next.
  struct Request {
    uint64_t generation;
    BatchPlan plan;
    BatchSize size;
    BatchPosition from;
  };

  bool ShouldWakeReader() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ ||
           (ready_.size() < landings_.size() && failure_.ok() && !paused_);
  }

  // Waits until another batch is wanted. Returns false if the loader stops.
  bool AwaitRoom() {
    const MutexLock lock(&mutex_);
    mutex_.Await(absl::Condition(this, &Impl::ShouldWakeReader));
    return !stopping_;
  }

  // Returns nothing if the loader is stopping.
  std::optional<Request> BeginRead() {
    const MutexLock lock(&mutex_);
    if (stopping_) return std::nullopt;
    reading_since_ns_ = MonotonicNanos();
    return Request{generation_, published_.plan, published_.batch_size,
                   ready_.empty() ? published_.position : ready_.back().end};
  }

  // The loader's thread. Landings are used in turn, so the next is free
  // whenever fewer batches are ready than there are landings; Submit then
  // orders its upload after the copy that last read it.
  void ReadAhead() {
    const HostScope scope(engine_.host_clock(), HostWork::kBackground);
    size_t next_landing = 0;
    while (AwaitRoom()) {
      absl::StatusOr<PinnedStaging::Slot> slot =
          staging_->Acquire(kStopInterval);
      if (absl::IsDeadlineExceeded(slot.status())) continue;
      const std::optional<Request> request = BeginRead();
      if (!request) return;
      absl::StatusOr<Uploaded> batch =
          slot.ok()
              ? Read(*std::move(slot), request->plan, request->size,
                     request->from, *upload_stream_, landings_[next_landing])
              : slot.status();

      const MutexLock lock(&mutex_);
      reading_since_ns_.reset();
      if (request->generation != generation_) continue;
      if (batch.ok()) {
        assert(ready_.size() < landings_.size());
        ready_.push_back(*std::move(batch));
        next_landing = (next_landing + 1) % landings_.size();
      } else {
        failure_ = batch.status();
      }
    }
  }

  const std::shared_ptr<PinnedStaging> staging_;
  TransferEngine& engine_;
  const uint64_t epochs_;
  const bool block_is_open_;
  std::shared_ptr<Stream> upload_stream_;
  std::vector<Landing> landings_;

  // The place after the last batch handed out. Only the consumer uses it.
  LoaderCursor consumed_;

  mutable absl::Mutex mutex_;
  // A copy of `consumed_` for the other threads.
  LoaderCursor published_ ABSL_GUARDED_BY(mutex_);
  std::deque<Uploaded> ready_ ABSL_GUARDED_BY(mutex_);
  // The error of the batch after those that are ready.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  // Set after a failure has been reported, until the batch is asked for again.
  bool paused_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // Incremented when the batch that is being read is no longer wanted.
  uint64_t generation_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<int64_t> reading_since_ns_ ABSL_GUARDED_BY(mutex_);

  internal::SlotFiller filler_;  // Only the thread uses it, if there is one.

  Counter batches_;
  Counter tokens_;
  Counter starvations_;
  Counter starved_ns_;
  std::unique_ptr<Impl> abandoned_;  // See Destroy.
  std::optional<pthread_t> thread_;
};

TokenLoader::TokenLoader(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

TokenLoader::~TokenLoader() {
  // A forked child has no thread to join, and its locks may never be released.
  if (impl_->device().InForkedChild()) {
    std::ignore = impl_.release();
  } else {
    Impl::Destroy(std::move(impl_));
  }
}

absl::StatusOr<std::unique_ptr<TokenLoader>> TokenLoader::Create(
    PinnedStaging& staging, std::shared_ptr<const TokenSource> source,
    Options options) {
  if (source == nullptr) {
    return absl::InvalidArgumentError("a token loader needs a token source");
  }
  if (options.prefetch < 0 || options.prefetch > kMaxPrefetch) {
    return absl::InvalidArgumentError(
        absl::StrCat("loader.prefetch is ", options.prefetch,
                     "; give from 0 to ", kMaxPrefetch));
  }
  FERRY_RETURN_IF_ERROR(internal::CheckBatchPlan(options.plan));
  if (source->vocab_size() != 0 &&
      static_cast<uint32_t>(options.plan.bos_token.value_or(0)) >=
          source->vocab_size()) {
    return absl::InvalidArgumentError(
        absl::StrCat("bos_token is ", *options.plan.bos_token,
                     ", outside the vocabulary of ", source->vocab_size()));
  }
  FERRY_RETURN_IF_ERROR(internal::CheckTokenFields(
      staging.schema(), options.plan, options.batch_size));
  auto impl =
      std::make_unique<Impl>(staging.Share(), std::move(source), options);
  if (options.resume) FERRY_RETURN_IF_ERROR(impl->Seek(*options.resume));
  if (options.prefetch > 0) {
    FERRY_RETURN_IF_ERROR(impl->StartThread(options.prefetch));
  }
  return std::unique_ptr<TokenLoader>(new TokenLoader(std::move(impl)));
}

absl::StatusOr<TokenBatch> TokenLoader::Next(
    Stream& consumer, absl::Span<const Destination> into) {
  return impl_->Next(consumer, into);
}

bool TokenLoader::WaitReady(nanoseconds timeout) {
  return impl_->WaitReady(timeout);
}

absl::Status TokenLoader::SetBatchSize(const BatchSize& size) {
  return impl_->SetBatchSize(size);
}

LoaderCursor TokenLoader::cursor() const { return impl_->cursor(); }

absl::Status TokenLoader::Seek(const LoaderCursor& cursor) {
  return impl_->Seek(cursor);
}

TokenLoader::Stats TokenLoader::stats() const { return impl_->stats(); }

}  // namespace ferry
