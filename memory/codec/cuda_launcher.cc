#include "ferry/memory/codec/cuda_launcher.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/format.h"
#include "ferry/memory/codec/job.h"
#include "ferry/memory/codec/kernels.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal::codec {
namespace {

constexpr size_t kMaxStreams = 8;

}  // namespace

struct CudaLauncher::Cursor {
  Cursor(Stream& owner, void* memory)
      : stream(owner.shared_from_this()), word(memory) {}
  Cursor(const Cursor&) = delete;
  Cursor& operator=(const Cursor&) = delete;
  ~Cursor() {
    Device& device = stream->device();
    if (device.InForkedChild()) return;
    device.Fail(device.Free(word, sizeof(uint64_t), *stream));
  }

  std::shared_ptr<Stream> stream;
  void* word;
};

absl::StatusOr<std::shared_ptr<CudaLauncher::Cursor>> CudaLauncher::CursorOf(
    Stream& stream) {
  {
    const MutexLock lock(&mutex_);
    for (const auto& cursor : cursors_) {
      if (cursor->stream.get() == &stream) return cursor;
    }
  }
  FERRY_ASSIGN_OR_RETURN(void* word,
                         stream.device().Allocate(sizeof(uint64_t), stream));
  auto cursor = std::make_shared<Cursor>(stream, word);
  FERRY_RETURN_IF_ERROR(stream.Fill(word, 0, sizeof(uint64_t)));
  std::shared_ptr<Cursor> oldest;  // Freed outside the lock.
  const MutexLock lock(&mutex_);
  if (cursors_.size() == kMaxStreams) {
    oldest = std::move(cursors_.front());
    cursors_.erase(cursors_.begin());
  }
  cursors_.push_back(cursor);
  return cursor;
}

absl::Status CudaLauncher::Encode(const EncodeJob& job, uint64_t* coded_size,
                                  Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
  std::shared_ptr<Cursor> cursor;
  void* word = job.primary + offsetof(Header, cursor);
  // A graph may be replayed on any stream, and after the codec is gone.
  if (capturing) {
    FERRY_RETURN_IF_ERROR(stream.Fill(word, 0, sizeof(uint64_t)));
  } else {
    FERRY_ASSIGN_OR_RETURN(cursor, CursorOf(stream));
    word = cursor->word;
  }
  const ScopedCudaDevice scope(stream.device().ordinal());
  FERRY_RETURN_IF_ERROR(
      CudaStatus(stream.device(), scope.error(), "selecting the GPU"));
  return CudaStatus(stream.device(),
                    LaunchEncode(job, static_cast<uint64_t*>(word), coded_size,
                                 NativeStream(stream)),
                    "launching the encoder");
}

absl::Status CudaLauncher::Decode(const DecodeJob& job, Stream& stream) {
  const ScopedCudaDevice scope(stream.device().ordinal());
  FERRY_RETURN_IF_ERROR(
      CudaStatus(stream.device(), scope.error(), "selecting the GPU"));
  return CudaStatus(stream.device(), LaunchDecode(job, NativeStream(stream)),
                    "launching the decoder");
}

}  // namespace ferry::internal::codec
