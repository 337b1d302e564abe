// What a TorchStreamer refuses, because it would give a wrong result.

#include <cstddef>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "ferry/runtime/torch/streaming/torch_streamer.h"

namespace ferry::pytorch {

void TorchStreamer::RequireOpen() const {
  if (open_) return;
  throw Error(FERRY_FAILED_PRECONDITION,
              "the weight streamer is closed; run backward before closing it");
}

void TorchStreamer::RequireUnconverted(size_t block) const {
  for (const size_t index : blocks_.at(block)) {
    if (!weights_[index].faces.IsConvertedOnHost()) continue;
    throw Error(FERRY_FAILED_PRECONDITION,
                '"' + weights_[index].name +
                    "\" has been converted or resized since streaming began; "
                    "close the streamer first, or give it to stream_weights "
                    "in `keep`");
  }
}

void TorchStreamer::RequireNoLostHooks(size_t index) const {
  if (!weights_[index].faces.MayLoseGradientHooks()) return;
  throw Error(FERRY_FAILED_PRECONDITION,
              '"' + weights_[index].name +
                  "\" is streamed, so DistributedDataParallel and other hooks "
                  "on its gradient accumulator cannot work; freeze it, or give "
                  "it to stream_weights in `keep`");
}

void TorchStreamer::RequireOwnPass(std::thread::id thread, bool in_pass) const {
  if (!in_pass || thread == thread_) return;
  throw Error(
      FERRY_FAILED_PRECONDITION,
      "another thread is in a pass over the streamed weights; guard the model "
      "with a lock, and call streamer.reload() if that pass was interrupted");
}

// Each weight in foreign memory gets its own copy on the device, so an update
// of one would overwrite an update of the other.
void TorchStreamer::RequireUntied(size_t index) const {
  const Weight& weight = weights_[index];
  if (!weight.faces.IsForeign()) return;
  for (const Weight& other : weights_) {
    if (&other == &weight || !weight.faces.WouldUntie(other.faces)) continue;
    throw Error(FERRY_FAILED_PRECONDITION,
                '"' + weight.name + "\" has come to share memory with \"" +
                    other.name + "\"; tie weights before streaming them");
  }
}

// The device reads and writes the home, which no other process can see.
void TorchStreamer::RequireUnshared() {
  const std::optional<size_t> index = std::exchange(shared_, std::nullopt);
  if (!index) return;
  throw Error(FERRY_FAILED_PRECONDITION,
              '"' + weights_[*index].name +
                  "\" is streamed, so it cannot stay in memory shared with "
                  "another process, which now has a snapshot; send copies, "
                  "such as tensor.clone()");
}

// The home still has the value, because every write comes here first.
void TorchStreamer::Unshare(size_t index) {
  if (!weights_[index].faces.HasLeftHome()) return;
  shared_ = index;
  for (const Weight& weight : weights_) {
    if (!weight.faces.HasLeftHome()) continue;
    weight.faces.ReturnHome(
        runtime_->Lend(weight.home.get(), weight.faces.home().scalar_type()));
  }
}

}  // namespace ferry::pytorch
