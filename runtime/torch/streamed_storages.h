// Which tensors are streamed weights or views of them.

#ifndef FERRY_RUNTIME_TORCH_STREAMED_STORAGES_H_
#define FERRY_RUNTIME_TORCH_STREAMED_STORAGES_H_

#include <ATen/core/TensorBase.h>
#include <c10/core/DispatchKey.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/TensorImpl.h>

#include <cstddef>
#include <memory>

namespace ferry::pytorch {

class TorchStreamer;

// Streamed weights carry this key, and so do their views and their `.data`.
// PyTorch leaves it to libraries, and dispatches on it before autograd and
// autocast. A view keeps it when its streamer closes, and is ordinary again.
inline constexpr c10::DispatchKey kStreamedKey = c10::DispatchKey::DeferredInit;

struct StreamedStorage {
  std::shared_ptr<TorchStreamer> streamer;  // Null if it is not streamed.
  size_t weight = 0;
  bool on_device = false;  // Which face of the weight it is.
  const c10::StorageImpl* device_face = nullptr;
};

// Says whether the operator fallback sees the operators on `tensor`. Its later
// views and its `.data` inherit that.
void Intercept(const at::TensorBase& tensor, bool intercept);

// For a tensor that has been built on a bare storage.
void InterceptIfStreamed(const at::TensorBase& tensor);

// All three are thread-safe. A forked child sees none of its parent's.
void RegisterStreamed(const c10::StorageImpl* storage,
                      std::weak_ptr<TorchStreamer> streamer, size_t weight,
                      const c10::StorageImpl* device_face);
void UnregisterStreamed(const c10::StorageImpl* storage);
StreamedStorage FindStreamed(const c10::TensorImpl& tensor);

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STREAMED_STORAGES_H_
