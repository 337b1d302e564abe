#include "ferry/memory/buffers/ring_mem_buffer.h"

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/buffers/memory_buffer.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

std::string RingMemBuffer::BufferName(const Options& options, size_t index) {
  return absl::StrCat(options.buffer.name, " ", index);
}

absl::StatusOr<size_t> RingMemBuffer::SizeInBytes(const Options& options) {
  if (options.num_buffers == 0 || options.num_buffers > kMaxBuffers) {
    return absl::InvalidArgumentError(absl::StrCat(
        "ring ", internal::Quote(options.buffer.name), ": num_buffers is ",
        options.num_buffers, "; give 1 to ", kMaxBuffers));
  }
  FERRY_ASSIGN_OR_RETURN(const size_t each,
                         MemoryBuffer::SizeInBytes(options.buffer));
  if (const std::optional<size_t> size =
          CheckedMul(each, options.num_buffers)) {
    return *size;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "ring ", internal::Quote(options.buffer.name), ": ", options.num_buffers,
      " buffers of ", FormatBytes(each), " exceed ", FormatBytes(kMaxBytes),
      "; lower numel or num_buffers"));
}

absl::StatusOr<std::unique_ptr<RingMemBuffer>> RingMemBuffer::Create(
    TransferEngine& engine, const Options& options, Stream& stream) {
  FERRY_RETURN_IF_ERROR(SizeInBytes(options).status());
  std::vector<std::shared_ptr<MemoryBuffer>> buffers(options.num_buffers);
  MemoryBuffer::Options each = options.buffer;
  for (size_t i = 0; i < buffers.size(); ++i) {
    each.name = BufferName(options, i);
    FERRY_ASSIGN_OR_RETURN(buffers[i],
                           MemoryBuffer::Create(engine, each, stream));
  }
  return std::unique_ptr<RingMemBuffer>(new RingMemBuffer(std::move(buffers)));
}

absl::StatusOr<std::shared_ptr<MemoryBuffer>> RingMemBuffer::GetNextBuffer() {
  const internal::MutexLock lock(&mutex_);
  const std::shared_ptr<MemoryBuffer>& buffer = buffers_[next_];
  if (const size_t in_use = buffer->numel_in_use(); in_use > 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("buffer ", internal::Quote(buffer->options().name),
                     " is already in use (", in_use,
                     " elements); reset it first, or give the ring more than ",
                     buffers_.size(), " buffers"));
  }
  next_ = (next_ + 1) % buffers_.size();
  return buffer;
}

}  // namespace ferry
