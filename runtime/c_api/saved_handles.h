// What the C ABI's files about saved tensors share.

#ifndef FERRY_RUNTIME_C_API_SAVED_HANDLES_H_
#define FERRY_RUNTIME_C_API_SAVED_HANDLES_H_

#include <cstddef>
#include <memory>

#include "ferry/autograd_hooks/raw_saves.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/runtime/c_api/saved_tensors.h"

struct FerrySavedTensors {
  std::shared_ptr<ferry::SavedTensors> policy;
  bool expects_writes = false;
};

namespace ferry::c_api {

internal::Loan ToLoan(const FerryOwner& owner, void* data, size_t size);

RecomputeFunction ToFunction(FerryRecomputeFunction function,
                             const FerryOwner& state);

}  // namespace ferry::c_api

#endif  // FERRY_RUNTIME_C_API_SAVED_HANDLES_H_
