#ifndef FERRY_MEMORY_RESIDENCY_STATE_HOME_H_
#define FERRY_MEMORY_RESIDENCY_STATE_HOME_H_

#include <cstddef>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/pinned_pool.h"
#include "ferry/memory/storage.h"

namespace ferry::internal {

// The pinned bytes of one group of optimizer state, and the form that they
// have. Its first stored() bytes are what crosses PCIe: none for zeros, all of
// them if they are plain, and otherwise the codec's primary, which the spill
// follows. Thread-compatible.
class StateHome {
 public:
  // Whether such a group is expected to gain from compression.
  static bool Shrinks(DType dtype, size_t size);

  // It starts as zeros. With a `dtype` of kBytes it is never compressed.
  static absl::StatusOr<StateHome> Allocate(PinnedPool& pool, size_t size,
                                            DType dtype);

  const Storage& storage() const { return storage_; }
  size_t size() const { return size_; }
  size_t stored() const { return stored_; }
  bool is_compressed() const { return stored_ > 0 && stored_ < size_; }

  // What the next Store should leave, judging by the last one that has run.
  absl::StatusOr<size_t> Wanted();

  // Makes the group's plain bytes at `plain`, from the stored ones at `packed`.
  // Both are offsets in `window`, and may be equal unless it is compressed.
  absl::Status Load(const Storage& window, size_t plain, size_t packed,
                    Stream& stream) const;

  // The reverse, into `stored` bytes. Returns the fence after which the caller
  // copies those home.
  absl::StatusOr<Fence> Store(Codec& codec, const Storage& window, size_t plain,
                              size_t packed, size_t stored, Stream& stream);

  void Clear() { stored_ = 0; }

  // Keeps the next few stores plain, because the host reads the bytes.
  void StayPlain();

  // Lets the host use them. They are not compressed, and no work is pending.
  absl::Status Show();

 private:
  StateHome(Storage storage, size_t size, DType dtype)
      : storage_(std::move(storage)), size_(size), dtype_(dtype) {}

  absl::StatusOr<Storage> Spill(size_t capacity) const;

  Storage storage_;
  size_t size_;
  DType dtype_;
  size_t stored_ = 0;
  size_t capacity_ = 0;   // For the next compression.
  int plain_stores_ = 0;  // To come before that.
  Fence encoded_;         // Until the compressed size has been read.
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_RESIDENCY_STATE_HOME_H_
