#ifndef FERRY_RUNTIME_TORCH_STORAGE_IDENTITIES_H_
#define FERRY_RUNTIME_TORCH_STORAGE_IDENTITIES_H_

#include <ATen/core/TensorBase.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "ferry/runtime/torch/storage_lease.h"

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

// Numbers storages, as FerrySavable::identity asks. Thread-safe.
//
// Nothing is copied while the program can still write to it, so a number stands
// for a storage whatever its contents. A recompute function's result is the
// exception: once it has been changed, it is no longer that result.
//
// Most storages have the number of their lease. Those that must keep one
// without a lease are remembered by weak references, which delay the frees of
// PyTorch's objects and so fragment the heap.
class StorageIdentities {
 public:
  // A share of the storage's lease, with its number.
  StorageLeases::Share Lease(const at::TensorBase& tensor, bool movable,
                             HeldByHost held_by_host) {
    StorageLeases::Share share =
        leases_->Acquire(tensor.storage(), movable, held_by_host);
    if (has_entries_.load(std::memory_order_relaxed)) {
      const std::lock_guard lock(mutex_);
      if (entries_.contains(StorageOf(tensor))) {
        share.identity = Find(tensor).identity;
      }
    }
    return share;
  }

  // Makes an operand of a recipe keep its number, saved or not, and returns it.
  uint64_t Remember(const at::TensorBase& tensor) {
    const std::lock_guard lock(mutex_);
    return Find(tensor).identity;
  }

  // The number under which a storage was last remembered, or 0.
  uint64_t IfRemembered(const at::TensorBase& tensor) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(StorageOf(tensor));
    return found == entries_.end() ? 0 : found->second.identity;
  }

  // The number of a recompute function's result.
  uint64_t OfResult(const at::TensorBase& tensor) {
    const std::lock_guard lock(mutex_);
    Entry& entry = Find(tensor);
    entry.result = {CounterOf(tensor), VersionOf(CounterOf(tensor))};
    return entry.identity;
  }

  // Gives the number of a storage that has gone to the copy that replaces it.
  void Inherit(const at::TensorBase& copy, uint64_t identity) {
    const std::lock_guard lock(mutex_);
    Find(copy).identity = identity;
  }

 private:
  static constexpr size_t kFirstSweep = 64;

  // A version alone does not tell contents apart: `.data` and the unsafe_chunk
  // of RNN cells give one storage several counters.
  struct Contents {
    bool AreOf(const at::TensorBase& tensor) const {
      // A VariableVersion is one private pointer, and has no comparison.
      static_assert(sizeof(counter) == sizeof(void*));
      return std::memcmp(static_cast<const void*>(&counter),
                         static_cast<const void*>(&CounterOf(tensor)),
                         sizeof(counter)) == 0 &&
             VersionOf(counter) == version;
    }

    c10::VariableVersion counter;
    uint32_t version;
  };
  struct Entry {
    WeakStorage storage;  // Keeps the key's address taken.
    const void* data = nullptr;
    size_t size = 0;
    uint64_t identity = 0;
    std::optional<Contents> result;
  };

  Entry& Find(const at::TensorBase& tensor) {
    if (entries_.size() >= sweep_size_) {
      std::erase_if(entries_, [](const auto& entry) {
        return entry.second.storage.expired();
      });
      sweep_size_ = std::max(kFirstSweep, 2 * entries_.size());
    }
    const c10::Storage& storage = tensor.storage();
    auto found = entries_.find(StorageOf(tensor));
    if (found == entries_.end()) {
      const Entry added = {WeakStorageOf(tensor),
                           storage.data(),
                           storage.nbytes(),
                           leases_->IdentityOf(storage),
                           {}};
      found = entries_.emplace(StorageOf(tensor), added).first;
      has_entries_.store(true, std::memory_order_relaxed);
    }
    Entry& entry = found->second;
    const bool moved =
        entry.data != storage.data() || entry.size != storage.nbytes();
    if (moved || (entry.result && !entry.result->AreOf(tensor))) {
      entry.data = storage.data();
      entry.size = storage.nbytes();
      entry.identity = leases_->NewIdentity();
      entry.result.reset();
    }
    return entry;
  }

  const std::shared_ptr<StorageLeases> leases_ =
      std::make_shared<StorageLeases>();
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
  size_t sweep_size_ = kFirstSweep;
  std::atomic<bool> has_entries_ = false;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STORAGE_IDENTITIES_H_
