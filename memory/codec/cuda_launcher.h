#ifndef FERRY_MEMORY_CODEC_CUDA_LAUNCHER_H_
#define FERRY_MEMORY_CODEC_CUDA_LAUNCHER_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/codec/job.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal::codec {

// Queues the kernels on streams of the `cuda` back end. Thread-safe.
class CudaLauncher {
 public:
  // `coded_size` is in pinned memory.
  absl::Status Encode(const EncodeJob& job, uint64_t* coded_size,
                      Stream& stream);
  static absl::Status Decode(const DecodeJob& job, Stream& stream);

 private:
  // A stream's own cursor, which saves a second launch to clear one.
  // See Note [The cursor].
  struct Cursor;

  absl::StatusOr<std::shared_ptr<Cursor>> CursorOf(Stream& stream);

  absl::Mutex mutex_;
  // The oldest comes first.
  std::vector<std::shared_ptr<Cursor>> cursors_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::internal::codec

#endif  // FERRY_MEMORY_CODEC_CUDA_LAUNCHER_H_
