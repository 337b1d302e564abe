#ifndef FERRY_TESTS_AUTOGRAD_HOOKS_LENT_VALUE_H_
#define FERRY_TESTS_AUTOGRAD_HOOKS_LENT_VALUE_H_

#include <memory>

#include "ferry/autograd_hooks/tape.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"

namespace ferry::testing {

// A framework's storage, as it would show it to a Tape.
struct Value {
  internal::Operand operand() {
    return {tensor.storage().id(), tensor.data(), tensor.nbytes(),
            tensor.dtype(), this};
  }

  // Its loans share one handle, so that only the framework's own count.
  internal::Loan Lend() {
    using Shared = std::shared_ptr<Storage>;
    struct Owner final : StorageOwner {
      bool HeldElsewhere() const override { return lease->IsShared(); }
      Shared lease;
    };
    return {
        {new Shared(lease),
         {[](void* held) { delete static_cast<Shared*>(held); }}},
        tensor.data(),
        tensor.nbytes(),
        [](void* held) { return (*static_cast<Shared*>(held))->IsShared(); },
        [](internal::Loan& loan) -> std::unique_ptr<StorageOwner> {
          auto owner = std::make_unique<Owner>();
          owner->lease = *static_cast<Shared*>(loan.context.get());
          loan.context.reset();
          return owner;
        }};
  }

  Tensor tensor;
  std::shared_ptr<Storage> lease = std::make_shared<Storage>(tensor.storage());
};

inline internal::Loan LendValue(const internal::Operand& operand) {
  return static_cast<Value*>(operand.context)->Lend();
}

}  // namespace ferry::testing

#endif  // FERRY_TESTS_AUTOGRAD_HOOKS_LENT_VALUE_H_
