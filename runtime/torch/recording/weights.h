#ifndef FERRY_RUNTIME_TORCH_RECORDING_WEIGHTS_H_
#define FERRY_RUNTIME_TORCH_RECORDING_WEIGHTS_H_

#include <ATen/core/TensorBase.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ferry/runtime/torch/saving.h"

namespace ferry::pytorch {

// The storages that one forward pass's recorded operations read and the policy
// does not hold. Thread-safe.
//
// Note [Weights that change before backward]
// Autograd lets a program change a weight that it has not saved, such as a
// bias, and does not see writes through `.data`. A replay needs the old bytes.
// So a weight that is about to be written is copied first, up to a limit, since
// the pass may never be differentiated. Beyond that limit its replays raise,
// and if backward does come, its operations are not recomputed in later steps.
class Weights {
 public:
  class Weight;

  std::shared_ptr<Weight> Hold(const at::TensorBase& tensor, uint64_t site);

  // The bytes that `weight` had. Throws if they are gone.
  c10::Storage Read(const Weight& weight, const std::string& operation) const;

  bool empty() const { return empty_.load(std::memory_order_relaxed); }

  // Call it before anything writes to `tensor`.
  void BeforeWrite(const at::TensorBase& tensor);

  // Whether one of the latest weights has been freed since the last call, as
  // FSDP frees a block's. It is filled with the same bytes before backward, so
  // writes to it no longer count.
  bool NoticeResharding();

  // The sites that read a weight whose bytes are gone. Each is returned once.
  std::vector<uint64_t> TakeSpoiltSites();

 private:
  mutable std::mutex mutex_;
  ska::flat_hash_map<const c10::StorageImpl*, std::weak_ptr<Weight>> watched_;
  std::vector<std::weak_ptr<Weight>> latest_;
  size_t copied_bytes_ = 0;
  std::vector<uint64_t> spoilt_sites_;
  std::atomic<bool> empty_ = true;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_RECORDING_WEIGHTS_H_
