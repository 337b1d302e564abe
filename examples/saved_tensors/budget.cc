// Saves eight activations with device memory for only two, so that the rest are
// offloaded, and then restores them.

#include <cstdint>
#include <cstdio>
#include <vector>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/open.h"

namespace {

absl::Status Run() {
  FERRY_ASSIGN_OR_RETURN(const auto device, ferry::OpenDevice("auto"));
  FERRY_ASSIGN_OR_RETURN(const auto stream, device->CreateStream());
  FERRY_ASSIGN_OR_RETURN(const auto engine,
                         ferry::TransferEngine::Create(device));
  ferry::SavedTensors::Options options;
  options.device_budget = 2 * ferry::kMiB;
  FERRY_ASSIGN_OR_RETURN(const auto policy,
                         ferry::SavedTensors::Create(*engine, options));

  // Forward: pack each activation, then drop your own reference to it.
  std::vector<ferry::SavedTensor> tape;
  for (uint8_t layer = 0; layer < 8; ++layer) {
    FERRY_ASSIGN_OR_RETURN(const ferry::Tensor x,
                           engine->allocator().AllocateTensor(
                               ferry::DType::kUInt8, {1024, 1024}, *stream));
    FERRY_RETURN_IF_ERROR(stream->Fill(x.data(), layer, x.nbytes()));
    FERRY_ASSIGN_OR_RETURN(tape.emplace_back(), policy->Pack(x, *stream));
  }

  // Backward: unpack each one, use it, and drop its handle.
  std::vector<uint8_t> host(ferry::kMiB);
  for (; !tape.empty(); tape.pop_back()) {
    FERRY_ASSIGN_OR_RETURN(const ferry::Tensor x,
                           ferry::SavedTensors::Unpack(tape.back(), *stream));
    FERRY_RETURN_IF_ERROR(
        engine->CopyToHost(host.data(), host.size(), x, *stream));
    if (host.back() != tape.size() - 1) return absl::DataLossError("changed");
  }
  std::printf("offloaded %s\n",
              ferry::FormatBytes(policy->stats().offloaded_bytes).c_str());
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
