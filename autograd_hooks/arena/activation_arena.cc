#include "ferry/autograd_hooks/arena/activation_arena.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/arena/range_mover.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry {
namespace {

using internal::RangeMover;

constexpr int kMaxLayers = 1 << 20;
constexpr int kNoLayer = -1;

struct Layer {
  enum class Phase : uint8_t {
    kEmpty,
    kWritten,  // Still in its slot, or offloaded if another layer has that.
    kFetched,  // On its way back, and perhaps compressed.
    kInUse,
  };

  Phase phase = Phase::kEmpty;
  // Later steps reuse the pinned memory of these, so only `count` are current.
  std::vector<RangeMover::Range> ranges;
  size_t count = 0;
};

using Phase = Layer::Phase;

absl::Status OutOfTurn(int layer, absl::string_view why) {
  return absl::FailedPreconditionError(absl::StrCat("layer ", layer, " ", why));
}

}  // namespace

struct ActivationArena::State {
  State(TransferEngine& engine, Stream& stream, const Options& options)
      : slots(std::min(options.slots, options.layers)),
        layers(options.layers),
        holders(slots, kNoLayer),
        mover(engine, stream, slots, options.compression) {}

  absl::Status CheckLayer(int layer) const {
    FERRY_RETURN_IF_ERROR(mover.device().health());
    if (layer >= 0 && std::cmp_less(layer, layers.size()))
      return absl::OkStatus();
    return absl::OutOfRangeError(absl::StrCat(
        "there is no layer ", layer, "; the arena has ", layers.size()));
  }

  absl::Status CheckLive(int layer) const {
    FERRY_RETURN_IF_ERROR(CheckLayer(layer));
    if (layers[layer].phase != Phase::kEmpty) return absl::OkStatus();
    return OutOfTurn(layer,
                     "holds nothing: BeginLayer has not been called for it in "
                     "this forward pass, or Done has");
  }

  // Two layers that are on the device together must not share a byte.
  absl::Status CheckApart(int layer, const std::byte* data, size_t size) const {
    for (const int other : holders) {
      if (other == kNoLayer) continue;
      for (size_t i = 0; i < layers[other].count; ++i) {
        const RangeMover::Range& range = layers[other].ranges[i];
        if (data >= range.data + range.size || range.data >= data + size)
          continue;
        return absl::InvalidArgumentError(absl::StrCat(
            "a range of layer ", layer, " overlaps one of layer ", other,
            other == layer
                ? "; name each range once"
                : absl::StrCat("; put layer i in slot i % ", slots)));
      }
    }
    return absl::OkStatus();
  }

  absl::Span<RangeMover::Range> RangesOf(int layer) {
    return absl::MakeSpan(layers[layer].ranges).first(layers[layer].count);
  }

  // Its slot holds no other layer.
  absl::Status Fetch(int layer) {
    FERRY_RETURN_IF_ERROR(mover.Fetch(layer % slots, RangesOf(layer)));
    holders[layer % slots] = layer;
    layers[layer].phase = Phase::kFetched;
    return absl::OkStatus();
  }

  void Forget(int layer) {
    layers[layer].phase = Phase::kEmpty;
    layers[layer].count = 0;
    if (holders[layer % slots] == layer) holders[layer % slots] = kNoLayer;
  }

  const int slots;
  std::vector<Layer> layers;
  int end = 0;               // The layers from this one on are empty.
  std::vector<int> holders;  // By slot.
  RangeMover mover;
};

absl::StatusOr<std::unique_ptr<ActivationArena>> ActivationArena::Create(
    TransferEngine& engine, Stream& stream, const Options& options) {
  FERRY_RETURN_IF_ERROR(engine.device().CheckStream(stream));
  if (options.layers < 1 || options.layers > kMaxLayers || options.slots < 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("an arena has from 1 to ", kMaxLayers,
                     " layers and at least 1 slot, not ", options.layers,
                     " and ", options.slots));
  }
  return std::unique_ptr<ActivationArena>(
      new ActivationArena(std::make_unique<State>(engine, stream, options)));
}

ActivationArena::ActivationArena(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

ActivationArena::~ActivationArena() = default;

absl::Status ActivationArena::BeginLayer(int layer) {
  State& state = *state_;
  FERRY_RETURN_IF_ERROR(state.CheckLayer(layer));
  int& holder = state.holders[layer % state.slots];
  const bool displaces = holder != kNoLayer && holder < layer;
  if (displaces && state.layers[holder].phase == Phase::kInUse) {
    return OutOfTurn(layer, absl::StrCat("has the slot of layer ", holder,
                                         "; call Done for that first"));
  }
  // The ranges of a new pass may lie where other slots' did.
  for (int slot = 0; slot < state.slots; ++slot) {
    if (state.end <= layer && slot != layer % state.slots) continue;
    FERRY_RETURN_IF_ERROR(state.mover.Await(slot));
  }
  if (displaces) state.layers[holder].phase = Phase::kWritten;
  while (state.end > layer) state.Forget(--state.end);
  state.end = layer + 1;
  state.layers[layer].phase = Phase::kWritten;
  holder = layer;
  return absl::OkStatus();
}

absl::Status ActivationArena::Written(int layer, void* data, size_t size,
                                      DType dtype) {
  State& state = *state_;
  FERRY_RETURN_IF_ERROR(state.CheckLive(layer));
  Layer& written = state.layers[layer];
  const int slot = layer % state.slots;
  if (state.holders[slot] != layer || written.phase != Phase::kWritten) {
    return OutOfTurn(layer,
                     "is no longer being written: a later layer has taken its "
                     "slot, or backward has reached it");
  }
  if (size == 0) return absl::OkStatus();
  if (data == nullptr || size > kMaxBytes || size % SizeOf(dtype) != 0 ||
      reinterpret_cast<uintptr_t>(data) % SizeOf(dtype) != 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a range of layer ", layer, " is null, or its ", size,
        " bytes are not whole and aligned elements of ", DTypeName(dtype)));
  }
  auto* const bytes = static_cast<std::byte*>(data);
  FERRY_RETURN_IF_ERROR(state.CheckApart(layer, bytes, size));
  if (written.count == written.ranges.size()) written.ranges.emplace_back();
  RangeMover::Range& range = written.ranges[written.count];
  FERRY_RETURN_IF_ERROR(state.mover.Aim(range, bytes, size, dtype));
  // No later layer takes the slots of the last ones.
  if (std::cmp_less(layer + state.slots, state.layers.size())) {
    FERRY_RETURN_IF_ERROR(state.mover.Offload(slot, written.count, range));
  }
  ++written.count;
  return absl::OkStatus();
}

absl::Status ActivationArena::Need(int layer) {
  State& state = *state_;
  FERRY_RETURN_IF_ERROR(state.CheckLive(layer));
  const int slot = layer % state.slots;
  if (const int holder = state.holders[slot]; holder == kNoLayer) {
    FERRY_RETURN_IF_ERROR(state.Fetch(layer));
  } else if (holder != layer) {
    return OutOfTurn(layer, absl::StrCat("has the slot of layer ", holder,
                                         "; call Done for that first"));
  }
  FERRY_RETURN_IF_ERROR(state.mover.Await(slot));
  Phase& phase = state.layers[layer].phase;
  if (phase == Phase::kFetched) {
    FERRY_RETURN_IF_ERROR(state.mover.Decompress(state.RangesOf(layer)));
  }
  phase = Phase::kInUse;
  return absl::OkStatus();
}

absl::Status ActivationArena::Done(int layer) {
  State& state = *state_;
  FERRY_RETURN_IF_ERROR(state.CheckLive(layer));
  const int before = layer - state.slots;
  // If this fails, the layer is forgotten all the same, and Need tries again.
  state.Forget(layer);
  if (before < 0 || state.holders[layer % state.slots] != kNoLayer ||
      state.layers[before].phase != Phase::kWritten) {
    return absl::OkStatus();
  }
  return state.Fetch(before);
}

absl::Status ActivationArena::EndStep() {
  State& state = *state_;
  for (int slot = 0; slot < state.slots; ++slot) {
    FERRY_RETURN_IF_ERROR(state.mover.Await(slot));
  }
  while (state.end > 0) state.Forget(--state.end);
  return absl::OkStatus();
}

}  // namespace ferry
