// Holds up writes to CPU tensors that Ferry is still reading.

#ifndef FERRY_RUNTIME_TORCH_STREAMING_WRITE_GUARD_H_
#define FERRY_RUNTIME_TORCH_STREAMING_WRITE_GUARD_H_

#include <ATen/core/TensorBase.h>

#include <functional>
#include <memory>
#include <vector>

#include "ferry/runtime/torch/streaming/operator_fallback.h"

namespace ferry::pytorch {

// While it lives, it is told before an operator writes one of its tensors, and
// before NumPy is given one. That includes the views, the `.data` and the
// tensors on the same storage that are made meanwhile, but no earlier alias.
// Thread-compatible. A forked child is not held up by its parent's guards.
class WriteGuard {
 public:
  // `before_write` runs on the writer's thread, which may hold the GIL.
  explicit WriteGuard(std::function<void()> before_write);
  ~WriteGuard();
  WriteGuard(const WriteGuard&) = delete;
  WriteGuard& operator=(const WriteGuard&) = delete;

  // A storage has one guard at a time, which it must outlive.
  void Add(const c10::Storage& storage);

  // The storage of `tensor` has been added. The guard does not keep it alive.
  void Add(const at::TensorBase& tensor);

  // Whether `before_write` has been called.
  bool tripped() const;

  // For the operator fallback. Both are thread-safe.
  static bool Covers(const at::TensorBase& tensor);
  static void BeforeWrite(const at::TensorBase& tensor);

 private:
  struct Trigger;
  struct Triggers;

  std::shared_ptr<Trigger> trigger_;
  std::vector<const c10::StorageImpl*> storages_;
  std::vector<WeakTensor> tensors_;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STREAMING_WRITE_GUARD_H_
