#ifndef FERRY_RUNTIME_TORCH_STORAGE_IDENTITIES_H_
#define FERRY_RUNTIME_TORCH_STORAGE_IDENTITIES_H_

#include <ATen/core/TensorBase.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace ferry::pytorch {

// Keeps a storage's address from being reused, but not its bytes.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

inline c10::StorageImpl* StorageOf(const at::TensorBase& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

inline WeakStorage WeakStorageOf(const at::TensorBase& tensor) {
  return tensor.storage().getWeakStorageImpl();
}

inline const c10::VariableVersion& CounterOf(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}

// Tensors made in inference mode have no counter.
inline uint32_t VersionOf(const c10::VariableVersion& counter) {
  return counter.enabled() ? counter.current_version() : 0;
}

// Numbers the contents of storages, as FerrySavable::identity asks.
// Thread-safe.
//
// A version alone does not tell contents apart: `.data` and the unsafe_chunk of
// RNN cells give one storage several counters, and each sees only the writes
// made through it. So the counter is part of the identity.
class StorageIdentities {
 public:
  uint64_t Of(const at::TensorBase& tensor) {
    const c10::VariableVersion& counter = CounterOf(tensor);
    const Contents now = {VersionOf(counter), tensor.storage().data(),
                          tensor.storage().nbytes()};
    const Key key = {StorageOf(tensor), AddressOf(counter)};
    const std::lock_guard lock(mutex_);
    if (const auto found = entries_.find(key); found != entries_.end()) {
      Entry& entry = found->second;
      if (entry.contents != now) {
        entry.contents = now;
        entry.identity = ++last_identity_;
      }
      return entry.identity;
    }
    if (entries_.size() >= sweep_size_) {
      std::erase_if(entries_, [](const auto& entry) {
        // Each `.data` of a long-lived tensor brings a counter of its own.
        return entry.second.storage.expired() || entry.second.counter.unique();
      });
      sweep_size_ = std::max(kFirstSweep, 2 * entries_.size());
    }
    entries_.emplace(
        key, Entry{WeakStorageOf(tensor), counter, now, ++last_identity_});
    return last_identity_;
  }

 private:
  static constexpr size_t kFirstSweep = 64;

  using Key = std::pair<const void*, uintptr_t>;
  struct KeyHash {
    size_t operator()(const Key& key) const {
      return std::hash<const void*>()(key.first) * 31 + key.second;
    }
  };
  struct Contents {
    bool operator==(const Contents&) const = default;

    uint32_t version;
    const void* data;
    size_t size;
  };
  struct Entry {
    // These two keep the key's addresses taken.
    WeakStorage storage;
    c10::VariableVersion counter;
    Contents contents;
    uint64_t identity;
  };

  // A VariableVersion is one private pointer, and has no comparison.
  static uintptr_t AddressOf(const c10::VariableVersion& counter) {
    uintptr_t address = 0;
    static_assert(sizeof(counter) == sizeof(address));
    std::memcpy(&address, static_cast<const void*>(&counter), sizeof(address));
    return address;
  }

  std::mutex mutex_;
  std::unordered_map<Key, Entry, KeyHash> entries_;
  size_t sweep_size_ = kFirstSweep;
  uint64_t last_identity_ = 0;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STORAGE_IDENTITIES_H_
