// One streamed tensor, and which memory it shows.
//
// Note [The two faces of a weight]
// A weight has two storages over the same value. Its host face is a CPU storage
// over its home in pinned memory. Its device face is a device storage whose
// address follows the value: the slot while the weight's block is held, and
// otherwise the home, which the device can address too. Views share a storage,
// so no view ever shows another block's weights, however long it is kept. The
// weight itself shows the device face during a pass, and the host face between
// passes.

#ifndef FERRY_RUNTIME_TORCH_STREAMING_STREAMED_WEIGHT_H_
#define FERRY_RUNTIME_TORCH_STREAMING_STREAMED_WEIGHT_H_

#include <ATen/core/TensorBase.h>
#include <c10/core/Device.h>
#include <c10/core/Storage.h>

#include <cstdint>
#include <vector>

namespace ferry::pytorch {

// It changes tensors, and orders nothing. Thread-compatible.
class StreamedWeight {
 public:
  // `home` has the value of `tensor` in pinned memory, and `slot` is its
  // address in the slot. `wrappers` are the tensor subclasses whose device
  // follows it.
  StreamedWeight(at::TensorBase tensor, std::vector<at::TensorBase> wrappers,
                 at::TensorBase home, void* slot, c10::Device device);

  const at::TensorBase& tensor() const { return tensor_; }
  const at::TensorBase& home() const { return home_; }
  const c10::Storage& host_face() const { return home_.storage(); }
  const c10::Storage& device_face() const { return device_face_; }

  // Makes the tensor a streamed one that shows the host, and an ordinary one.
  void Start();
  void Stop();

  void PointAtSlot(bool slot) const;

  bool ShowsDeviceFace() const;

  // Sending a CPU tensor to another process moves its storage to shared memory.
  // ReturnHome undoes that for the host face, given another loan of the home.
  bool HasLeftHome() const { return host_face().data() != home_address_; }
  void ReturnHome(const at::TensorBase& loan) const;

  // Moves the tensor, or a view of it, from one face to the other.
  void Turn(const at::TensorBase& view, bool to_device) const;

  // Whether something has replaced the tensor's memory, as `p.data = x` does.
  bool IsForeign() const;

  // Whether Show would copy foreign memory that `other` shows too.
  bool WouldUntie(const StreamedWeight& other) const;

  // Whether it has got another dtype or shape off the device.
  bool IsConvertedOnHost() const;

  // Whether something has hooked the gradient accumulator, as
  // DistributedDataParallel does. An accumulator belongs to one device, so
  // turning the tensor may replace it and lose the hooks.
  bool MayLoseGradientHooks() const;

  // Whether foreign memory can be copied home without anybody noticing, and the
  // call that does so. That one blocks, and the host must be free to write.
  bool CanComeHome() const;
  void ComeHome();

  // Show puts the tensor on the device, and Hide gives it back to the host. A
  // foreign CPU tensor is copied there and back, which blocks. A foreign tensor
  // on the device stays there.
  void Show();
  void Hide();

  // Whether the tensor's version has risen since the last call.
  bool TakeVersionChange();

  bool HasDeviceViews() const;

 private:
  bool NeedsStandIn() const;
  void MoveWrappers(c10::Device device) const;

  at::TensorBase tensor_;
  std::vector<at::TensorBase> wrappers_;
  at::TensorBase home_;
  void* home_address_;
  c10::Storage device_face_;
  void* slot_;
  uint32_t version_ = 0;
  // Whether it has become foreign during a pass, and so on the device.
  bool stays_resident_ = false;
  // While a foreign CPU tensor is shown: that tensor, and its copy.
  at::TensorBase original_;
  at::TensorBase stand_in_;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STREAMING_STREAMED_WEIGHT_H_
