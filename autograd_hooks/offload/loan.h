#ifndef FERRY_AUTOGRAD_HOOKS_OFFLOAD_LOAN_H_
#define FERRY_AUTOGRAD_HOOKS_OFFLOAD_LOAN_H_

#include <cstddef>
#include <memory>

#include "ferry/memory/device/device.h"
#include "ferry/memory/storage.h"

namespace ferry::internal {

// A framework's device memory that has not been wrapped in a Storage. Wrapping
// takes several heap allocations, and memory that never moves has no need of
// it.
struct Loan {
  struct Return {
    void operator()(void* context) const {
      if (release != nullptr) release(context);
    }
    void (*release)(void* context);
  };

  explicit operator bool() const { return context != nullptr; }

  // Turns the loan into a storage that belongs to `stream`.
  Storage Wrap(Stream& stream) {
    return Storage::WrapDevice(data, size, stream, to_owner(*this));
  }

  std::unique_ptr<void, Return> context;
  void* data = nullptr;
  size_t size = 0;
  // See StorageOwner::HeldElsewhere.
  bool (*held_elsewhere)(void* context) = nullptr;
  // Takes `context` out of the loan.
  std::unique_ptr<StorageOwner> (*to_owner)(Loan& loan) = nullptr;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_OFFLOAD_LOAN_H_
