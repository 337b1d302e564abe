#ifndef FERRY_RUNTIME_TORCH_STORAGE_LEASE_H_
#define FERRY_RUNTIME_TORCH_STORAGE_LEASE_H_

#include <c10/core/Storage.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/tensor.h"

namespace ferry::pytorch {

// Whether the language that hosts PyTorch holds a storage in a way that its use
// count does not show. It is called on any thread, under Ferry's locks.
using HeldByHost = bool (*)(const c10::StorageImpl& storage);

// Holds Ferry's one reference to each saved storage, its lease, which all of
// the storage's saves share. Thread-safe. It lives as long as any lease does.
//
// Note [Writes that autograd does not see]
// A tensor can change after it is saved with no rise in its version: through
// `.data`, by a custom kernel, or by the very operation that saves it, as RReLU
// fills its noise. Without hooks, backward reads the changed bytes. Each such
// write needs a reference to the storage, so the policy leaves a storage alone
// until the lease is the only one. What it copies then is final.
class StorageLeases : public std::enable_shared_from_this<StorageLeases> {
 public:
  // One more share of a lease, to be handed to Ferry.
  struct Share {
    FerryOwner owner;
    uint64_t identity;
  };

  Share Acquire(const c10::Storage& storage, bool movable,
                HeldByHost held_by_host) {
    const std::lock_guard lock(mutex_);
    Lease*& lease = by_storage_[storage.unsafeGetStorageImpl()];
    if (lease == nullptr || lease->Resized()) {
      if (spare_.empty()) spare_.push_back(&leases_.emplace_back());
      lease = spare_.back();
      spare_.pop_back();
      *lease = {this,          storage, storage.data(), storage.nbytes(),
                NewIdentity(), movable, held_by_host};
      if (self_ == nullptr) self_ = shared_from_this();
    }
    ++lease->shares;
    return {{lease, Release, IsHeld}, lease->identity};
  }

  // The identity of the storage's lease, or if it has none a new one.
  uint64_t IdentityOf(const c10::Storage& storage) {
    const std::lock_guard lock(mutex_);
    const auto found = by_storage_.find(storage.unsafeGetStorageImpl());
    return found == by_storage_.end() || found->second->Resized()
               ? NewIdentity()
               : found->second->identity;
  }

  uint64_t NewIdentity() { return ++last_identity_; }

  // The storage behind the context of a Share's owner.
  static const c10::Storage& Leased(void* context) {
    return static_cast<const Lease*>(context)->storage;
  }

  // The storage of a tensor that has never left the device; otherwise null.
  static const c10::Storage* Behind(const FerryTensor* tensor) {
    const FerryOwner* owner = FerryTensorOwner(tensor);
    if (owner == nullptr || owner->release != Release) return nullptr;
    return &Leased(owner->context);
  }

 private:
  struct Lease {
    // If so, the address that the policy knows is no longer the storage's.
    bool Resized() const {
      c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
      return impl._mutable_data_ptr_no_checks().get() != data ||
             impl.nbytes() != size;
    }

    StorageLeases* table = nullptr;
    c10::Storage storage;
    const void* data = nullptr;
    size_t size = 0;
    uint64_t identity = 0;
    bool movable = false;
    HeldByHost held_by_host = nullptr;
    size_t shares = 0;  // Guarded by the table's mutex.
  };

  static void Release(void* context) {
    Lease& lease = *static_cast<Lease*>(context);
    StorageLeases& table = *lease.table;
    // These outlive the lock: freeing a storage may take the GIL.
    std::shared_ptr<StorageLeases> self;
    c10::Storage storage;
    const std::lock_guard lock(table.mutex_);
    if (--lease.shares > 0) return;
    storage = std::move(lease.storage);
    const auto found = table.by_storage_.find(storage.unsafeGetStorageImpl());
    if (found != table.by_storage_.end() && found->second == &lease) {
      table.by_storage_.erase(found);
    }
    table.spare_.push_back(&lease);
    if (table.spare_.size() == table.leases_.size()) self.swap(table.self_);
  }

  static bool IsHeld(void* context) {
    const Lease& lease = *static_cast<const Lease*>(context);
    const c10::StorageImpl& storage = *lease.storage.unsafeGetStorageImpl();
    // A Python object for the storage, once made, holds a reference for good.
    const size_t own = storage.pyobj_slot()->load_pyobj() == nullptr ? 1 : 2;
    return !lease.movable || lease.storage.use_count() > own ||
           (lease.held_by_host != nullptr && lease.held_by_host(storage)) ||
           lease.Resized();
  }

  std::atomic<uint64_t> last_identity_ = 0;
  std::mutex mutex_;
  ska::flat_hash_map<const c10::StorageImpl*, Lease*> by_storage_;
  std::deque<Lease> leases_;
  std::vector<Lease*> spare_;
  std::shared_ptr<StorageLeases> self_;  // While any lease is in use.
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STORAGE_LEASE_H_
