#ifndef FERRY_RUNTIME_TORCH_STORAGE_LEASE_H_
#define FERRY_RUNTIME_TORCH_STORAGE_LEASE_H_

#include <ATen/core/TensorBase.h>
#include <c10/core/TensorOptions.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/saving.h"
#include "ferry/runtime/torch/storage_identities.h"
#include "ferry/runtime/torch/torch_runtime.h"

namespace ferry::pytorch {

// Ferry's one reference to a saved storage, which all of its saves share.
// Thread-safe.
//
// Note [Writes that autograd does not see]
// A tensor can change after it is saved with no rise in its version: through
// `.data`, by a custom kernel, or by the very operation that saves it, as RReLU
// fills its noise. Without hooks, backward reads the changed bytes. Each such
// write needs a reference to the storage, so the policy leaves a storage alone
// until the lease is the only one. What it copies then is final.
class StorageLease {
 public:
  // A tensor as the policy is given it.
  struct Wrapped {
    FerrySavable savable() const { return {handle.get(), identity}; }

    TensorHandle handle;
    uint64_t identity;
  };

  StorageLease(TorchRuntime& runtime, const at::TensorBase& tensor, Role role,
               HeldByHost held_by_host, FerryStream* stream)
      // A stream recorded on a graph's memory would keep its pool from freeing
      // it where the graph expects that.
      : reference_(runtime.WrapDevice(tensor, stream,
                                      role == Role::kUnmovable
                                          ? TorchRuntime::Use::kOnThisStream
                                          : TorchRuntime::Use::kOnAnyStream)),
        stream_(stream),
        storage_(StorageOf(tensor)),
        keys_(c10::computeDispatchKey(std::nullopt, c10::kStrided,
                                      tensor.device())),
        data_(storage_->data()),
        size_(storage_->nbytes()),
        movable_(role != Role::kUnmovable),
        held_by_host_(held_by_host) {}

  static Wrapped Wrap(TorchRuntime& runtime, const at::TensorBase& tensor,
                      Role role, HeldByHost held_by_host, FerryStream* stream) {
    auto [identity, lease] = runtime.identities().Lease(tensor, [&] {
      return std::make_shared<StorageLease>(runtime, tensor, role, held_by_host,
                                            stream);
    });
    if (lease->movable_ && lease->stream_ != stream) {
      // Tells PyTorch's allocator of this stream too.
      runtime.WrapDevice(tensor, stream);
    }
    FerryTensorInfo info = Describe(tensor);
    info.space = FERRY_DEVICE;
    const FerryOwner owner = {new Share(std::move(lease)), Release, IsHeld};
    FerryTensor* wrapped = nullptr;
    Check(FerryTensorWrap(runtime.get(), &info, stream, &owner, &wrapped));
    return {TensorHandle(wrapped), identity};
  }

  // What the policy gives back, as a tensor. One that never left is on its own
  // storage, wherever that has its bytes by now.
  static at::TensorBase Unwrap(const TorchRuntime& runtime,
                               const FerryTensor* tensor,
                               c10::ScalarType dtype) {
    if (!IsLeased(tensor)) return runtime.ToTorch(tensor, dtype);
    const StorageLease& lease =
        **static_cast<Share*>(FerryTensorOwner(tensor)->context);
    FerryTensorInfo info;
    FerryTensorDescribe(tensor, &info);
    at::TensorBase result = at::detail::make_tensor_base<c10::TensorImpl>(
        c10::Storage(
            c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(lease.storage_)),
        lease.keys_, caffe2::TypeMeta::fromScalarType(dtype));
    result.unsafeGetTensorImpl()->set_sizes_and_strides(
        c10::IntArrayRef(info.layout.shape, info.layout.rank),
        c10::IntArrayRef(info.layout.strides, info.layout.rank),
        static_cast<int64_t>(info.offset / c10::elementSize(dtype)));
    return result;
  }

  static bool IsLeased(const FerryTensor* tensor) {
    const FerryOwner* owner = FerryTensorOwner(tensor);
    return owner != nullptr && owner->release == Release;
  }

 private:
  using Share = std::shared_ptr<StorageLease>;

  static void Release(void* context) { delete static_cast<Share*>(context); }

  static bool IsHeld(void* context) {
    const StorageLease& lease = **static_cast<Share*>(context);
    const FerryOwner& owner = *FerryTensorOwner(lease.reference_.get());
    c10::StorageImpl& storage = *lease.storage_;
    // After a resize, the address that the policy knows is no longer the one.
    return !lease.movable_ || owner.held_elsewhere(owner.context) ||
           (lease.held_by_host_ != nullptr && lease.held_by_host_(storage)) ||
           storage._mutable_data_ptr_no_checks().get() != lease.data_ ||
           storage.nbytes() != lease.size_;
  }

  TensorHandle reference_;
  const FerryStream* stream_;
  c10::StorageImpl* storage_;
  c10::DispatchKeySet keys_;
  const void* data_;
  size_t size_;
  bool movable_;
  HeldByHost held_by_host_;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STORAGE_LEASE_H_
