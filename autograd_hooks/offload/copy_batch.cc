#include "ferry/autograd_hooks/offload/copy_batch.h"

#include <algorithm>
#include <cassert>
#include <cstddef>

#include "absl/status/status.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

// A copy of this size is launched alone, and a batch that reaches it is full.
// That bounds the time for which compute can wait because of batching.
constexpr size_t kFullSize = kMiB;
constexpr size_t kFullCount = 32;

// From this many on, one kernel takes the host less than a call for each copy.
constexpr size_t kMinKernelCopies = 3;

}  // namespace

absl::Status CopyBatch::Add(const Copy& copy, const FenceSet& after,
                            bool urgent) {
  Payload& payload = *copy.payload;
  assert(payload.batch == nullptr);
  // A trace shows each storage's copy under its name.
  const bool alone = copy.size >= kFullSize || engine_.trace() != nullptr ||
                     (urgent && route_ == Route::kUpload);
  if (!copies_.empty() &&
      (alone || copies_.front().payload->writer != payload.writer)) {
    FERRY_RETURN_IF_ERROR(Launch(/*urgent=*/false));
  }
  copies_.push_back(copy);
  size_ += copy.size;
  after_.Merge(after);
  payload.batch = this;
  if (!alone && size_ < kFullSize && copies_.size() < kFullCount) {
    return absl::OkStatus();
  }
  absl::Status status = Launch(urgent);
  if (!status.ok()) Cancel(payload);
  return status;
}

void CopyBatch::Cancel(Payload& payload) {
  const auto copy = std::ranges::find(copies_, &payload, &Copy::payload);
  assert(copy != copies_.end());
  size_ -= copy->size;
  copies_.erase(copy);
  payload.batch = nullptr;
}

absl::Status CopyBatch::Launch(bool urgent) {
  regions_.clear();
  for (auto [payload, at, size, to_device] : copies_) {
    const Storage* device = &payload->bytes;
    for (const auto& [host, offset, length] : payload->host_copy.pieces) {
      regions_.push_back(to_device
                             ? CopyRegion{device, at, &host, offset, length}
                             : CopyRegion{&host, offset, device, at, length});
      at += length;
    }
  }
  Stream& stream = *copies_.front().payload->writer;
  FERRY_RETURN_IF_ERROR(route_ == Route::kInStream
                            ? LaunchInStream(stream)
                            : LaunchOnCopyEngine(stream, urgent));
  for (const Copy& copy : copies_) copy.payload->batch = nullptr;
  copies_.clear();
  size_ = 0;
  after_ = FenceSet();
  return absl::OkStatus();
}

absl::Status CopyBatch::LaunchInStream(Stream& stream) {
  FERRY_RETURN_IF_ERROR(stream.WaitFor(after_));
  if (regions_.size() >= kMinKernelCopies) {
    return engine_.Express(regions_, stream).status();
  }
  for (const CopyRegion& region : regions_) {
    FERRY_RETURN_IF_ERROR(engine_.Plain(region, stream));
  }
  return absl::OkStatus();
}

absl::Status CopyBatch::LaunchOnCopyEngine(Stream& stream, bool urgent) {
  // By this point of the stream a download's source has been written, and an
  // upload's destination is free.
  FERRY_ASSIGN_OR_RETURN(const Fence ready, stream.Record());
  after_.Add(ready);
  FERRY_ASSIGN_OR_RETURN(
      const Fence done,
      engine_.Bulk(regions_, after_,
                   {.urgent = urgent, .name = copies_.front().payload->name}));
  for (const Copy& copy : copies_) {
    Payload& payload = *copy.payload;
    (copy.to_device ? payload.fetched : payload.offloaded) = done;
    if (!copy.to_device && payload.device == Form::kPlain) {
      payload.reuser = payload.writer;
    }
  }
  return absl::OkStatus();
}

}  // namespace ferry::internal
