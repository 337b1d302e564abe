#include "ferry/memory/residency/state_home.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstring>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

constexpr size_t kLeastSize = 16 * kKiB;

// Showing a compressed group takes a round trip, which costs what so many
// updates gain.
constexpr int kPlainStoresAfterShowing = 8;

constexpr int kPlainStoresAfterNoGain = 256;

// The margin covers the drift of the data from step to step.
size_t CapacityFor(size_t coded_size, size_t size) {
  return RoundUp(coded_size + size / 128, Device::kAlignment);
}

bool IsWorthwhile(size_t capacity, size_t size) {
  return capacity <= size - size / 12;
}

size_t FirstCapacity(DType dtype, size_t size) {
  return CapacityFor(GuessCodedSize(dtype, size), size);
}

}  // namespace

bool StateHome::Shrinks(DType dtype, size_t size) {
  return IsCodable(dtype) && size >= kLeastSize && size <= kMaxCodableSize &&
         IsWorthwhile(FirstCapacity(dtype, size), size);
}

absl::StatusOr<StateHome> StateHome::Allocate(PinnedPool& pool, size_t size,
                                              DType dtype) {
  const bool is_plain = dtype == DType::kBytes;
  FERRY_ASSIGN_OR_RETURN(
      Storage storage,
      pool.Allocate(is_plain ? size : SpillSize(dtype, size, 0)));
  StateHome home(std::move(storage), size, dtype);
  home.capacity_ = is_plain ? size : FirstCapacity(dtype, size);
  return home;
}

absl::StatusOr<Storage> StateHome::Spill(size_t capacity) const {
  return Storage::WrapPinned(storage_.data() + capacity,
                             SpillSize(dtype_, size_, capacity),
                             *storage_.device());
}

absl::StatusOr<size_t> StateHome::Wanted() {
  FERRY_ASSIGN_OR_RETURN(const bool done, encoded_.IsDone());
  if (done && !encoded_.empty()) {
    FERRY_ASSIGN_OR_RETURN(const Storage spill, Spill(capacity_));
    FERRY_ASSIGN_OR_RETURN(const size_t coded, Codec::ReadCodedSize(spill));
    encoded_ = {};
    capacity_ = CapacityFor(coded, size_);
    if (!IsWorthwhile(capacity_, size_)) {
      capacity_ = FirstCapacity(dtype_, size_);
      plain_stores_ = kPlainStoresAfterNoGain;
    }
  }
  return plain_stores_ > 0 ? size_ : capacity_;
}

absl::Status StateHome::Load(const Storage& window, size_t plain, size_t packed,
                             Stream& stream) const {
  std::byte* const base = window.data();
  if (stored_ == 0) return stream.Fill(base + plain, 0, size_);
  if (!is_compressed()) {
    return plain == packed ? absl::OkStatus()
                           : stream.Copy({base + plain, base + packed, size_});
  }
  FERRY_ASSIGN_OR_RETURN(const Storage spill, Spill(stored_));
  return Codec::Decode({&window, plain, size_, dtype_},
                       Storage::WrapDevice(base + packed, stored_, stream),
                       spill, stream);
}

absl::StatusOr<Fence> StateHome::Store(Codec& codec, const Storage& window,
                                       size_t plain, size_t packed,
                                       size_t stored, Stream& stream) {
  std::byte* const base = window.data();
  stored_ = stored;
  encoded_ = {};
  if (!is_compressed()) {
    plain_stores_ = std::max(plain_stores_ - 1, 0);
    if (plain != packed) {
      FERRY_RETURN_IF_ERROR(stream.Copy({base + packed, base + plain, size_}));
    }
    return stream.Record();
  }
  capacity_ = stored;
  FERRY_ASSIGN_OR_RETURN(const Storage spill, Spill(stored));
  FERRY_RETURN_IF_ERROR(codec.Encode(
      {&window, plain, size_, dtype_},
      Storage::WrapDevice(base + packed, stored, stream), spill, stream));
  FERRY_ASSIGN_OR_RETURN(encoded_, stream.Record());
  return encoded_;
}

void StateHome::StayPlain() {
  plain_stores_ = std::max(plain_stores_, kPlainStoresAfterShowing);
}

absl::Status StateHome::Show() {
  assert(!is_compressed());
  FERRY_RETURN_IF_ERROR(storage_.device()->NoteHostAccess(
      "optimizer state on the host", Access::Write(storage_.data(), size_)));
  encoded_ = {};
  if (std::exchange(stored_, size_) == 0)
    std::memset(storage_.data(), 0, size_);
  return absl::OkStatus();
}

}  // namespace ferry::internal
