#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_PINNING_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_PINNING_H_

#include <algorithm>
#include <cstddef>

#include "ferry/autograd_hooks/options.h"

namespace ferry::internal {

// Decides when compression may grow the pinned pool. Thread-compatible.
//
// Note [A settled pool]
// With compression, plans keep changing with the data and the measured times.
// But a compressed storage and its spill together have the uncompressed size.
// So whichever storages are compressed, a step pins what it saves less what the
// device holds, to within one storage. While a kind of step is new, that much
// of the pool is therefore kept free. Once the kind has settled, its recompute
// functions are fixed, and the slack absorbs every later plan.
class PinningPolicy {
 public:
  explicit PinningPolicy(Compression compression)
      : compressing_(compression != Compression::kOff) {}

  void set_settled(bool settled) { settled_ = settled; }

  // Whether to pin more for a spill of `size` bytes, if the pool has `free`
  // bytes and may grow by `room`. Compression is optional, so it neither waits
  // at the limit nor grows a settled pool that is merely fragmented.
  bool MayPinSpill(size_t size, size_t free, size_t room) const {
    return size < room && !(settled_ && size <= free);
  }

  // How much of the pool to keep free, now that a storage has taken `size`.
  size_t SlackAfter(size_t size) {
    slack_ = std::max(slack_, size);
    return compressing_ && !settled_ ? slack_ : 0;
  }

 private:
  const bool compressing_;
  bool settled_ = false;
  size_t slack_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_PINNING_H_
