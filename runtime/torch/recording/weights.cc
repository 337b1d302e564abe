#include "ferry/runtime/torch/recording/weights.h"

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/recording/replay.h"
#include "ferry/runtime/torch/storage_identities.h"
#include "ferry/runtime/torch/streamed_storages.h"

namespace ferry::pytorch {
namespace {

constexpr size_t kMaxCopiedBytes = size_t{64} << 20;

// A block that is resharded has just read one of so many latest weights.
constexpr size_t kLatestWeights = 4;

}  // namespace

class Weights::Weight {
 public:
  explicit Weight(const at::TensorBase& tensor)
      : storage(tensor.storage()), size(storage.nbytes()), watch(tensor) {}

  c10::Storage storage;
  const size_t size;
  // For writes that bypass the dispatcher. A copy needs none.
  std::optional<VersionWatch> watch;
  bool spoilt = false;
  std::vector<uint64_t> sites;
};

std::shared_ptr<Weights::Weight> Weights::Hold(const at::TensorBase& tensor,
                                               uint64_t site) {
  std::shared_ptr<Weight> outdated;  // Dropped after the lock.
  const std::lock_guard lock(mutex_);
  std::weak_ptr<Weight>& known = watched_[StorageOf(tensor)];
  std::shared_ptr<Weight> weight = known.lock();
  if (weight == nullptr || !weight->watch || weight->watch->changed()) {
    outdated = std::exchange(weight, std::make_shared<Weight>(tensor));
    known = weight;
  }
  weight->sites.push_back(site);
  if (latest_.size() == kLatestWeights) latest_.erase(latest_.begin());
  latest_.push_back(weight);
  empty_ = false;
  return weight;
}

c10::Storage Weights::Read(const Weight& weight,
                           const std::string& operation) const {
  const std::lock_guard lock(mutex_);
  const bool freed = weight.storage.nbytes() < weight.size;
  if (!freed && !weight.spoilt && !(weight.watch && weight.watch->changed())) {
    return weight.storage;
  }
  throw Error(
      FERRY_FAILED_PRECONDITION,
      c10::str("Ferry has to run ", operation,
               " again for backward, but a weight that it read has been ",
               freed ? "freed" : "modified by an inplace operation",
               " since forward. Run backward first, or set "
               "saved_tensors.recompute to DECLARED"));
}

void Weights::BeforeWrite(const at::TensorBase& tensor) {
  std::shared_ptr<Weight> weight;
  c10::Storage original;
  const c10::StorageImpl* device_face =
      FindStreamed(*tensor.unsafeGetTensorImpl()).device_face;
  {
    const std::lock_guard lock(mutex_);
    const auto found =
        watched_.find(device_face != nullptr ? device_face : StorageOf(tensor));
    if (found == watched_.end()) return;
    weight = found->second.lock();
    watched_.erase(found);
    if (weight == nullptr || weight->storage.nbytes() < weight->size) return;
    // It stays spoilt if the copy fails.
    weight->spoilt = true;
    if (copied_bytes_ + weight->size > kMaxCopiedBytes) {
      spoilt_sites_.insert(spoilt_sites_.end(), weight->sites.begin(),
                           weight->sites.end());
      return;
    }
    if (weight->watch && weight->watch->changed()) return;
    copied_bytes_ += weight->size;
    original = weight->storage;
  }
  const ReplayGuard guard;
  const at::Tensor bytes = ViewOf(original, c10::kByte,
                                  {static_cast<int64_t>(weight->size)}, {1}, 0);
  InterceptIfStreamed(bytes);
  c10::Storage copy = bytes.clone().storage();
  const std::lock_guard lock(mutex_);
  weight->storage = std::move(copy);
  weight->watch.reset();
  weight->spoilt = false;
}

bool Weights::NoticeResharding() {
  if (empty()) return false;
  // Dropped after the lock.
  c10::SmallVector<std::shared_ptr<Weight>, kLatestWeights> held;
  const auto is_freed = [&](const std::weak_ptr<Weight>& known) {
    const auto& weight = held.emplace_back(known.lock());
    return weight != nullptr && weight->storage.nbytes() == 0;
  };
  const std::lock_guard lock(mutex_);
  if (std::ranges::none_of(latest_, is_freed)) return false;
  latest_.clear();
  for (auto it = watched_.begin(); it != watched_.end();) {
    it = is_freed(it->second) ? watched_.erase(it) : std::next(it);
  }
  return true;
}

std::vector<uint64_t> Weights::TakeSpoiltSites() {
  const std::lock_guard lock(mutex_);
  return std::exchange(spoilt_sites_, {});
}

}  // namespace ferry::pytorch
