#ifndef FERRY_AUTOGRAD_HOOKS_RECOMPUTE_CHECKSUM_H_
#define FERRY_AUTOGRAD_HOOKS_RECOMPUTE_CHECKSUM_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// 64 bits that stand for a device tensor's elements and their order. They are
// equal for equal tensors of one layout, at any address. Immutable.
class Checksum {
 public:
  // Reads `tensor` in `stream`'s order. Blocks only to get pinned memory, and
  // cannot be captured.
  static absl::StatusOr<Checksum> Take(const Tensor& tensor,
                                       TransferEngine& engine, Stream& stream);

  const Fence& done() const { return done_; }

  // Only once done() is.
  absl::StatusOr<uint64_t> Read() const;

 private:
  Storage parts_;  // Pinned words, to be added up.
  Fence done_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_RECOMPUTE_CHECKSUM_H_
