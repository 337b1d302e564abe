#ifndef FERRY_AUTOGRAD_HOOKS_RAW_SAVES_H_
#define FERRY_AUTOGRAD_HOOKS_RAW_SAVES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/offload/loan.h"
#include "ferry/autograd_hooks/saved_tensors.h"

namespace ferry::internal {

// What the caller of Unpack wants.
struct UnpackRequest {
  bool writable = false;
  // If the bytes are still a Loan, this is called with its context and with
  // `argument`, under the store's lock, and the tensor returned is empty.
  void (*take_back)(void* context, void* argument) = nullptr;
  void* argument = nullptr;
};

// The front end for the C ABI, in which a save allocates nothing on the heap.
struct RawSaves {
  // SavedTensors::Pack, for a view that lies within `loan`, with a nonzero
  // identity and with Savable::may_change.
  static absl::StatusOr<SavedTensor> Pack(SavedTensors& policy, Loan& loan,
                                          const Layout& layout, size_t offset,
                                          uint64_t identity, Stream& stream);

  static absl::StatusOr<Tensor> Unpack(const SavedView* view, Stream& stream,
                                       const UnpackRequest& request);

  // See FerrySavedTensorsRoom.
  static absl::StatusOr<size_t> Room(SavedTensors& policy);

  // See FerrySavedTensorsEndBackward.
  static void EndBackward(SavedTensors& policy);

  static SavedView& ViewOf(const SavedTensor& saved) { return *saved.view_; }
  static const std::shared_ptr<Store>& StoreOf(const SavedTensors& policy) {
    return policy.store_;
  }

  // A save as a plain pointer, until it is given to Drop.
  static SavedView* Detach(SavedTensor saved) {
    return std::exchange(saved.view_, nullptr);
  }
  static void Drop(SavedView* view) {
    SavedTensor saved;
    saved.view_ = view;
  }
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_RAW_SAVES_H_
