#include "ferry/runtime/torch/streaming/streamed_weight.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/streamed_storages.h"

namespace ferry::pytorch {
namespace {

// Unlike an assignment to `.data`, this leaves autograd's record of the tensor.
void SetStorage(const at::TensorBase& tensor, const c10::Storage& storage) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(storage);
  impl._change_backend_component_keys(storage.device());
}

void SetMemory(const at::TensorBase& tensor, const at::TensorBase& like) {
  SetStorage(tensor, like.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
}

// A gradient accumulator takes gradients only on the device that its tensor
// showed when it was made.
void DropAccumulatorOfOtherDevice(const at::TensorBase& tensor) {
  if (!tensor.requires_grad()) return;
  const at::Tensor variable(tensor);
  const auto node = torch::autograd::impl::try_get_grad_accumulator(variable);
  if (node != nullptr && node->device() != tensor.device()) {
    // PyTorch's versions hold nodes by different kinds of pointer.
    auto& held =
        torch::autograd::impl::get_autograd_meta(variable)->grad_accumulator_;
    held.reset();
  }
}

// The device face keeps the home alive, since views may outlive the streamer.
void DeleteHome(void* home) { delete static_cast<c10::Storage*>(home); }

// A Python object for the storage, once made, holds a reference for good.
size_t Users(const c10::Storage& storage) {
  const bool wrapped =
      storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  return storage.use_count() - (wrapped ? 1 : 0);
}

void Copy(const at::TensorBase& to, const at::TensorBase& from) {
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  at::Tensor(to).copy_(at::Tensor(from));
}

}  // namespace

StreamedWeight::StreamedWeight(at::TensorBase tensor,
                               std::vector<at::TensorBase> wrappers,
                               at::TensorBase home, void* slot,
                               c10::Device device)
    : tensor_(std::move(tensor)),
      wrappers_(std::move(wrappers)),
      home_(std::move(home)),
      home_address_(host_face().mutable_data()),
      device_face_(c10::Storage::use_byte_size_t(), host_face().nbytes(),
                   c10::DataPtr(home_address_, new c10::Storage(host_face()),
                                DeleteHome, device)),
      slot_(slot) {}

void StreamedWeight::Start() {
  SetMemory(tensor_, home_);
  Intercept(tensor_, true);
  MoveWrappers(c10::kCPU);
  TakeVersionChange();
}

void StreamedWeight::Stop() {
  if (!IsForeign()) Intercept(tensor_, false);
  DropAccumulatorOfOtherDevice(tensor_);
}

void StreamedWeight::PointAtSlot(bool slot) const {
  c10::StorageImpl& storage = *device_face_.unsafeGetStorageImpl();
  storage.set_data_ptr_noswap({slot ? slot_ : home_address_,
                               storage.mutable_data_ptr().release_context(),
                               DeleteHome, storage.device()});
}

bool StreamedWeight::ShowsDeviceFace() const {
  return tensor_.storage().is_alias_of(device_face_);
}

void StreamedWeight::ReturnHome(const at::TensorBase& loan) const {
  host_face().set_data_ptr_noswap(loan.storage().set_data_ptr({}));
}

bool StreamedWeight::MayLoseGradientHooks() const {
  if (!tensor_.requires_grad() || device_face_.device().is_cpu()) return false;
  const auto node =
      torch::autograd::impl::try_get_grad_accumulator(at::Tensor(tensor_));
  if (node == nullptr) return false;
  // The streamer itself adds pre-hooks to the device's accumulator.
  return !node->post_hooks().empty() ||
         (node->device().is_cpu() && !node->pre_hooks().empty());
}

void StreamedWeight::Turn(const at::TensorBase& view, bool to_device) const {
  const c10::Storage& from = to_device ? host_face() : device_face_;
  if (!view.storage().is_alias_of(from)) return;
  SetStorage(view, to_device ? device_face_ : host_face());
  if (to_device) DropAccumulatorOfOtherDevice(view);
}

bool StreamedWeight::IsForeign() const {
  return !ShowsDeviceFace() && !tensor_.storage().is_alias_of(host_face());
}

bool StreamedWeight::NeedsStandIn() const {
  return IsForeign() && tensor_.is_cpu() && !device_face_.device().is_cpu() &&
         !IsConvertedOnHost();
}

bool StreamedWeight::WouldUntie(const StreamedWeight& other) const {
  const at::TensorBase& theirs = other.original_.defined() ? other.original_
                                 : other.IsForeign()       ? other.tensor_
                                                           : other.home_;
  return NeedsStandIn() && tensor_.is_alias_of(theirs) &&
         at::get_overlap_status(tensor_, theirs) != at::MemOverlapStatus::No;
}

bool StreamedWeight::IsConvertedOnHost() const {
  return IsForeign() && tensor_.is_cpu() &&
         !(stays_resident_ && device_face_.device().is_cpu()) &&
         (tensor_.dtype() != home_.dtype() || tensor_.sizes() != home_.sizes());
}

bool StreamedWeight::CanComeHome() const {
  // The home's two users are `home_` and the device face.
  return IsForeign() && !tensor_.is_meta() && !tensor_.is_inference() &&
         tensor_.dtype() == home_.dtype() && tensor_.sizes() == home_.sizes() &&
         tensor_.strides() == home_.strides() &&
         Users(tensor_.storage()) == 1 && Users(host_face()) == 2 &&
         !HasDeviceViews();
}

void StreamedWeight::ComeHome() {
  Copy(home_, tensor_);
  Start();
}

void StreamedWeight::Show() {
  const c10::Device device = device_face_.device();
  if (!IsForeign()) {
    Turn(tensor_, /*to_device=*/true);
    stays_resident_ = false;
  } else if (NeedsStandIn()) {
    const at::Tensor original = at::Tensor(tensor_).tensor_data();
    const at::AutoDispatchBelowADInplaceOrView unrecorded;
    stand_in_ = original.to(device, original.scalar_type());
    original_ = original;
    SetMemory(tensor_, stand_in_);
    DropAccumulatorOfOtherDevice(tensor_);
  }
  MoveWrappers(device);
}

void StreamedWeight::Hide() {
  const at::TensorBase original = std::exchange(original_, {});
  const at::TensorBase stand_in = std::exchange(stand_in_, {});
  if (stand_in.defined()) Copy(original, stand_in);
  if (stand_in.defined() && tensor_.is_alias_of(stand_in)) {
    SetMemory(tensor_, original);
  } else if (IsForeign()) {
    stays_resident_ = true;
  } else {
    Turn(tensor_, /*to_device=*/false);
  }
  MoveWrappers(tensor_.device());
}

bool StreamedWeight::TakeVersionChange() {
  const c10::VariableVersion& counter =
      tensor_.unsafeGetTensorImpl()->version_counter();
  const uint32_t version = counter.enabled() ? counter.current_version() : 0;
  return std::exchange(version_, version) != version;
}

bool StreamedWeight::HasDeviceViews() const {
  return Users(device_face_) > (ShowsDeviceFace() ? 2 : 1);
}

// A wrapper's storage has a device and a size, and no memory.
void StreamedWeight::MoveWrappers(c10::Device device) const {
  for (const at::TensorBase& wrapper : wrappers_) {
    if (wrapper.device() == device) continue;
    const c10::Storage& old = wrapper.storage();
    SetStorage(wrapper, c10::Storage(c10::Storage::use_byte_size_t(),
                                     old.sym_nbytes(), {nullptr, device},
                                     old.allocator(), old.resizable()));
  }
}

}  // namespace ferry::pytorch
