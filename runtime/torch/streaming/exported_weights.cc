// How a TorchStreamer follows writes through NumPy.
//
// Note [Weights in NumPy]
// An array shows a weight's home, and may write it at any moment without
// telling anybody. So for as long as one lives, the device never uses the home
// while the program runs: the host waits for each fetch, write-back and kernel
// that touches it. A copy that was fetched early is not trusted. While the
// block is held, each operator first checks that the home's hash is still that
// of the fetch.

#include <algorithm>
#include <cstddef>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <vector>

#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/torch/streaming/backward_hooks.h"
#include "ferry/runtime/torch/streaming/torch_streamer.h"

namespace ferry::pytorch {
namespace {

std::string_view BytesOf(const c10::Storage& storage) {
  return {static_cast<const char*>(storage.data()), storage.nbytes()};
}

size_t HashOfHome(const StreamedWeight& faces) {
  return std::hash<std::string_view>()(BytesOf(faces.host_face()));
}

bool HomesOverlap(const StreamedWeight& first, const StreamedWeight& second) {
  const std::string_view a = BytesOf(first.host_face());
  const std::string_view b = BytesOf(second.host_face());
  return std::less()(a.data(), b.data() + b.size()) &&
         std::less()(b.data(), a.data() + a.size());
}

}  // namespace

void TorchStreamer::Export(const at::TensorBase& view, size_t index) {
  const std::scoped_lock lock(mutex_);
  if (!open_) return;
  Unshare(index);
  // Another thread may read the weights during a pass, but not disturb it.
  const bool may_release =
      InGraphTask() || thread_ == std::this_thread::get_id();
  const std::optional<size_t> block = may_release ? held_ : std::nullopt;
  if (block) Release();
  if (!held_) UseHome(index, /*write=*/true, nullptr);
  const StreamedWeight& faces = weights_[index].faces;
  faces.Turn(view, /*to_device=*/false);
  for (Weight& weight : weights_) {
    if (!HomesOverlap(weight.faces, faces)) continue;
    std::erase_if(weight.exports, std::mem_fn(&WeakTensor::expired));
    weight.exports.emplace_back(view.getIntrusivePtr());
  }
  if (block) Hold(*block);
}

bool TorchStreamer::IsExported(size_t index) const {
  return !std::ranges::all_of(weights_[index].exports, &WeakTensor::expired);
}

bool TorchStreamer::DistrustExported(size_t block) {
  bool any = false;
  for (const size_t index : blocks_[block]) {
    Weight& weight = weights_[index];
    weight.fetched_hash.reset();
    if (weight.exports.empty()) continue;
    // An array that has died may have written first.
    UseHome(index, /*write=*/true, nullptr);
    std::erase_if(weight.exports, std::mem_fn(&WeakTensor::expired));
    if (weight.exports.empty()) continue;
    weight.fetched_hash = HashOfHome(weight.faces);
    any = true;
  }
  return any;
}

bool TorchStreamer::IsSlotStale(size_t index) const {
  const Weight& weight = weights_[index];
  return weight.fetched_hash && IsHeld(index) &&
         weight.fetched_hash != HashOfHome(weight.faces);
}

void TorchStreamer::RefetchIfStale(size_t index) {
  const std::optional<size_t> block = held_;
  if (!block || !IsSlotStale(index)) return;
  Release();
  Hold(*block);
}

void TorchStreamer::AwaitCurrentStream() const {
  Check(FerryStreamSynchronize(runtime_->CurrentStream()));
}

}  // namespace ferry::pytorch
