#ifndef FERRY_LOADER_BATCH_UPLOADER_H_
#define FERRY_LOADER_BATCH_UPLOADER_H_

#include <chrono>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Uploads batches of any shape into the caller's device memory, overlapping the
// H2D copy with the step that is running. Pinned memory is sent as it is.
// Pageable memory is first copied to pinned memory, on the uploader's own
// thread unless there is little of it. Thread-compatible, together with its
// uploads; stats() is thread-safe.
//
// A call that blocks gives up with kDeadlineExceeded after its timeout, and may
// then be repeated.
class BatchUploader {
 public:
  using Stats = PinnedStaging::Stats;

  // Two contiguous tensors of one size.
  struct Part {
    Tensor source;  // Pinned or pageable.
    Tensor target;  // On the device.
  };

  class Upload;

  explicit BatchUploader(TransferEngine& engine);
  // Blocks until the pinned sources that only it still holds have been read.
  ~BatchUploader();
  BatchUploader(const BatchUploader&) = delete;
  BatchUploader& operator=(const BatchUploader&) = delete;

  // Starts an upload that runs after the work now queued on `stream`, which
  // owns the targets, and on `writers`, which may still be filling pinned
  // sources. The sources are held until they have been read, and pageable ones
  // may be released on the uploader's thread. Blocks while the host is several
  // uploads ahead of the device, which bounds pinned memory. Fails under graph
  // capture.
  absl::StatusOr<Upload> Start(absl::Span<const Part> parts, Stream& stream,
                               absl::Span<Stream* const> writers,
                               std::chrono::nanoseconds timeout);

  // Blocks until the uploader's thread has nothing to do and holds no source.
  void AwaitIdle();

  Stats stats() const;

 private:
  struct Job;
  struct State;

  std::unique_ptr<State> state_;
};

// One batch in flight. It may outlive its uploader. Dropping it blocks until
// its copy has been queued, and orders the targets' reuse after that copy.
class BatchUploader::Upload {
 public:
  Upload(Upload&& other) noexcept = default;
  Upload& operator=(Upload&& other) = delete;
  ~Upload();

  // Blocks until the sources may be overwritten. For pinned ones, that is when
  // the copy has run. Thread-safe.
  absl::Status AwaitRead(std::chrono::nanoseconds timeout);

  // Lets work queued on `consumer` from now on use the targets. Blocks until
  // the copy has been queued, but never for the device. Fails under capture.
  absl::Status HandOver(Stream& consumer, std::chrono::nanoseconds timeout);

 private:
  friend class BatchUploader;

  explicit Upload(std::shared_ptr<Job> job) : job_(std::move(job)) {}

  std::shared_ptr<Job> job_;  // Null once moved from.
};

}  // namespace ferry::internal

#endif  // FERRY_LOADER_BATCH_UPLOADER_H_
