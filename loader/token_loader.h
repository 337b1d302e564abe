#ifndef FERRY_LOADER_TOKEN_LOADER_H_
#define FERRY_LOADER_TOKEN_LOADER_H_

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/loader/batch_plan.h"      // IWYU pragma: export
#include "ferry/loader/pinned_staging.h"  // IWYU pragma: export
#include "ferry/loader/token_fields.h"    // IWYU pragma: export
#include "ferry/loader/token_source.h"    // IWYU pragma: export

namespace ferry {

struct TokenBatch {
  Batch device;
  // The same fields in pinned memory, readable at once and for as long as they
  // are held. Assign {} to release them early.
  Batch host;
  uint64_t index = 0;  // Batches before this one since the run began.
  uint64_t epoch = 0;
};

// Turns token files into batches on the device. A background thread reads them
// straight into pinned slots and uploads ahead; it never disturbs a graph
// capture. One thread at a time may call a loader; cursor() and stats() are
// safe from any. Several loaders may share one staging object.
class TokenLoader {
 public:
  static constexpr int kMaxPrefetch = 256;

  // Fills further fields of `slot` from those in slot.host(), for the batch
  // with this index. It runs on the loader's thread and must not call the
  // loader. It may run again for a batch that was read ahead and discarded.
  using DeriveFields =
      std::function<absl::Status(PinnedStaging::Slot& slot, uint64_t index)>;

  struct Options {
    BatchSize batch_size;
    BatchPlan plan;
    // Passes over the data. With 0 there is no limit.
    uint64_t epochs = 0;
    // Batches kept ready on the device, each in memory of a slot's size.
    // With 0 there is no thread, and Next does the reading.
    int prefetch = 2;
    DeriveFields derive;
    // Where to start; see Seek.
    std::optional<LoaderCursor> resume;
  };

  struct Stats {
    uint64_t batches = 0;  // Handed out.
    uint64_t tokens = 0;
    // Times that Next waited for a batch to be read, and for how long. Waiting
    // because the host is a whole ring ahead of the device does not count.
    uint64_t starvations = 0;
    int64_t starved_ns = 0;
  };

  // Fails unless the staging's fields can hold the batches.
  static absl::StatusOr<std::unique_ptr<TokenLoader>> Create(
      PinnedStaging& staging, std::shared_ptr<const TokenSource> source,
      Options options);

  // Stops the thread without waiting for the device.
  ~TokenLoader();

  // The next batch. Work queued on `consumer` afterwards sees it; `into` is as
  // for PinnedStaging::Submit. Blocks until the batch has been read. Fails
  // under graph capture, with the thread's error if it met one, and with
  // kOutOfRange (and for no other reason) after the last epoch. A failed call
  // consumes nothing, and the next one tries the same batch.
  absl::StatusOr<TokenBatch> Next(Stream& consumer,
                                  absl::Span<const Destination> into = {});

  // Whether Next can return without waiting for the thread, after waiting up to
  // `timeout` for that.
  bool WaitReady(std::chrono::nanoseconds timeout);

  // Applies from the very next batch, however many were read ahead.
  absl::Status SetBatchSize(const BatchSize& size);

  // The place after the last batch that Next returned.
  LoaderCursor cursor() const;

  // Goes on from `cursor`, at its batch size. Fails, naming the difference, if
  // it is from other data, another world size or another plan.
  absl::Status Seek(const LoaderCursor& cursor);

  Stats stats() const;

 private:
  class Impl;

  explicit TokenLoader(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace ferry

#endif  // FERRY_LOADER_TOKEN_LOADER_H_
