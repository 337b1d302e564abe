// A trainer with one block of activations at fixed offsets, as llm.c has. With
// the lines marked "Ferry" it keeps 3 layers on the device, and not all 12.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/arena/activation_arena.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/open.h"

namespace {

constexpr int kLayers = 12;
constexpr int kSlots = 3;  // Ferry
constexpr size_t kSize = 1 << 20;
constexpr ferry::DType kType = ferry::DType::kBFloat16;

// Each kind of activation is an array with one element for each slot.
struct Activations {
  std::byte* normed(int layer) const { return At(0, layer); }
  std::byte* hidden(int layer) const { return At(1, layer); }
  std::byte* At(size_t kind, int layer) const {
    return block + (kind * kSlots + layer % kSlots) * kSize;  // Ferry: % kSlots
  }

  std::byte* block;
};

// Fills and copies stand for the kernels, so that this runs with no GPU too.
absl::Status Step(ferry::ActivationArena& arena, Activations acts,
                  std::byte* gradients, ferry::Stream& stream) {
  for (uint8_t l = 0; l < kLayers; ++l) {
    FERRY_RETURN_IF_ERROR(arena.BeginLayer(l));  // Ferry
    FERRY_RETURN_IF_ERROR(stream.Fill(acts.normed(l), l, kSize));
    FERRY_RETURN_IF_ERROR(
        arena.Written(l, acts.normed(l), kSize, kType));  // Ferry
    FERRY_RETURN_IF_ERROR(stream.Copy({acts.hidden(l), acts.normed(l), kSize}));
    FERRY_RETURN_IF_ERROR(
        arena.Written(l, acts.hidden(l), kSize, kType));  // Ferry
  }
  for (int l = kLayers - 1; l >= 0; --l) {
    FERRY_RETURN_IF_ERROR(arena.Need(l));  // Ferry
    FERRY_RETURN_IF_ERROR(stream.Copy({gradients + l, acts.hidden(l), 1}));
    FERRY_RETURN_IF_ERROR(arena.Done(l));  // Ferry
  }
  return absl::OkStatus();
}

absl::Status Run() {
  // Ferry. A CUDA trainer passes its own stream to BorrowStream instead.
  FERRY_ASSIGN_OR_RETURN(const auto device, ferry::OpenDevice("auto"));
  FERRY_ASSIGN_OR_RETURN(const auto stream, device->CreateStream());
  FERRY_ASSIGN_OR_RETURN(const auto engine,
                         ferry::TransferEngine::Create(device));

  // The trainer's own memory, which may as well come from cudaMalloc.
  FERRY_ASSIGN_OR_RETURN(
      const ferry::Storage block,
      engine->allocator().Allocate(kSize * 2 * kSlots, *stream));
  FERRY_ASSIGN_OR_RETURN(const ferry::Tensor gradients,
                         engine->allocator().AllocateTensor(
                             ferry::DType::kUInt8, {kLayers}, *stream));

  // Ferry
  FERRY_ASSIGN_OR_RETURN(const auto arena,
                         ferry::ActivationArena::Create(
                             *engine, *stream,
                             {.layers = kLayers,
                              .slots = kSlots,
                              .compression = ferry::Compression::kLossless}));

  for (int step = 0; step < 3; ++step) {
    FERRY_RETURN_IF_ERROR(
        Step(*arena, {block.data()}, gradients.data(), *stream));
  }
  std::vector<uint8_t> host(kLayers);
  FERRY_RETURN_IF_ERROR(
      engine->CopyToHost(host.data(), kLayers, gradients, *stream));
  for (int l = 0; l < kLayers; ++l) {
    if (host[l] != l) return absl::DataLossError("a layer changed");
  }
  std::printf("offloaded %s\n",
              ferry::FormatBytes(engine->stats().download.bulk_bytes).c_str());
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
