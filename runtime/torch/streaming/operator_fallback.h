#ifndef FERRY_RUNTIME_TORCH_STREAMING_OPERATOR_FALLBACK_H_
#define FERRY_RUNTIME_TORCH_STREAMING_OPERATOR_FALLBACK_H_

#include <ATen/core/TensorBase.h>

namespace ferry::pytorch {

// From now on every operator that is given an intercepted tensor first tells
// its streamer or its WriteGuard. A tensor that `set_` builds on a streamed or
// guarded storage is intercepted too. Other operators cost no more.
void InstallOperatorFallback();

using WeakTensor =
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// Undefined if the tensor has died.
inline at::TensorBase Lock(const WeakTensor& weak) {
  return at::TensorBase(weak.lock());
}

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STREAMING_OPERATOR_FALLBACK_H_
