#include "ferry/runtime/torch/streaming/write_guard.h"

#include <pthread.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "ferry/runtime/torch/streamed_storages.h"
#include "ferry/runtime/torch/streaming/operator_fallback.h"
#include "ferry/runtime/torch/torch_runtime.h"

namespace ferry::pytorch {

struct WriteGuard::Trigger {
  std::function<void()> before_write;
  std::atomic<bool> tripped = false;
};

struct WriteGuard::Triggers {
  // A forked child starts afresh, as the lock may have been held at the fork.
  static Triggers& Get() {
    static Triggers* triggers = [] {
      pthread_atfork(nullptr, nullptr, [] { triggers = new Triggers; });
      return new Triggers;
    }();
    return *triggers;
  }

  std::shared_ptr<Trigger> Find(const at::TensorBase& tensor) {
    const c10::Storage& storage =
        tensor.unsafeGetTensorImpl()->unsafe_storage();
    const std::scoped_lock lock(mutex);
    const auto found = by_storage.find(storage.unsafeGetStorageImpl());
    return found == by_storage.end() ? nullptr : found->second;
  }

  std::mutex mutex;
  std::unordered_map<const c10::StorageImpl*, std::shared_ptr<Trigger>>
      by_storage;
};

WriteGuard::WriteGuard(std::function<void()> before_write)
    : trigger_(std::make_shared<Trigger>()) {
  trigger_->before_write = std::move(before_write);
  InstallOperatorFallback();
}

WriteGuard::~WriteGuard() {
  for (const WeakTensor& weak : tensors_) {
    const at::TensorBase tensor = Lock(weak);
    // An assignment to `.data` may have made it a view of a streamed weight.
    if (tensor.defined() && !IsStreamed(tensor)) Intercept(tensor, false);
  }
  Triggers& triggers = Triggers::Get();
  const std::scoped_lock lock(triggers.mutex);
  for (const c10::StorageImpl* storage : storages_) {
    triggers.by_storage.erase(storage);
  }
}

void WriteGuard::Add(const c10::Storage& storage) {
  storages_.push_back(storage.unsafeGetStorageImpl());
  Triggers& triggers = Triggers::Get();
  const std::scoped_lock lock(triggers.mutex);
  triggers.by_storage.emplace(storages_.back(), trigger_);
}

void WriteGuard::Add(const at::TensorBase& tensor) {
  tensors_.emplace_back(tensor.getIntrusivePtr());
  Intercept(tensor, true);
}

bool WriteGuard::tripped() const { return trigger_->tripped; }

bool WriteGuard::Covers(const at::TensorBase& tensor) {
  return Triggers::Get().Find(tensor) != nullptr;
}

void WriteGuard::BeforeWrite(const at::TensorBase& tensor) {
  if (const std::shared_ptr<Trigger> trigger = Triggers::Get().Find(tensor)) {
    trigger->tripped = true;
    trigger->before_write();
  }
}

}  // namespace ferry::pytorch
