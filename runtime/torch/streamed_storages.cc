#include "ferry/runtime/torch/streamed_storages.h"

#include <pthread.h>

#include <cstddef>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace ferry::pytorch {
namespace {

struct Registry {
  struct Entry {
    std::weak_ptr<TorchStreamer> streamer;
    size_t weight = 0;
    bool on_device = false;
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
                      bool on_device) {
  Registry& registry = Registry::Get();
  const std::scoped_lock lock(registry.mutex);
  registry.entries[storage] = {std::move(streamer), weight, on_device};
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
  const auto& [streamer, weight, on_device] = found->second;
  return {streamer.lock(), weight, on_device};
}

}  // namespace ferry::pytorch
