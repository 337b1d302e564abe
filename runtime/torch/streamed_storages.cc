#include "ferry/runtime/torch/streamed_storages.h"

#include <pthread.h>

#include <cstddef>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace ferry::pytorch {
namespace {

// A tensor's keys are protected, and PyTorch has setters only for its own.
struct KeyAccess : c10::TensorImpl {
  static c10::DispatchKeySet& Of(const at::TensorBase& tensor) {
    return tensor.unsafeGetTensorImpl()->*&KeyAccess::key_set_;
  }
};

struct Registry {
  struct Entry {
    std::weak_ptr<TorchStreamer> streamer;
    size_t weight = 0;
    const c10::StorageImpl* device_face = nullptr;
  };

  // A forked child starts afresh: its parent's streamers cannot run there, and
  // the lock may have been held at the fork.
  static Registry& Get() {
    static Registry* registry = [] {
      pthread_atfork(nullptr, nullptr, [] { registry = new Registry; });
      return new Registry;
    }();
    return *registry;
  }

  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, Entry> entries;
};

}  // namespace

void RegisterStreamed(const c10::StorageImpl* storage,
                      std::weak_ptr<TorchStreamer> streamer, size_t weight,
                      const c10::StorageImpl* device_face) {
  Registry& registry = Registry::Get();
  const std::scoped_lock lock(registry.mutex);
  registry.entries[storage] = {std::move(streamer), weight, device_face};
}

void UnregisterStreamed(const c10::StorageImpl* storage) {
  Registry& registry = Registry::Get();
  const std::scoped_lock lock(registry.mutex);
  registry.entries.erase(storage);
}

StreamedStorage FindStreamed(const c10::TensorImpl& tensor) {
  if (!tensor.key_set().has(kStreamedKey) || !tensor.has_storage()) return {};
  Registry& registry = Registry::Get();
  const std::scoped_lock lock(registry.mutex);
  const auto found =
      registry.entries.find(tensor.unsafe_storage().unsafeGetStorageImpl());
  if (found == registry.entries.end()) return {};
  const auto& [streamer, weight, device_face] = found->second;
  return {streamer.lock(), weight, found->first == device_face, device_face};
}

void Intercept(const at::TensorBase& tensor, bool intercept) {
  c10::DispatchKeySet& keys = KeyAccess::Of(tensor);
  keys = intercept ? keys.add(kStreamedKey) : keys.remove(kStreamedKey);
}

void InterceptIfStreamed(const at::TensorBase& tensor) {
  // FindStreamed looks only at intercepted tensors.
  Intercept(tensor, true);
  Intercept(tensor,
            FindStreamed(*tensor.unsafeGetTensorImpl()).streamer != nullptr);
}

}  // namespace ferry::pytorch
