// Streams the weights of eight layers through two device slots, and updates
// each layer while it is on the device.

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/residency/weight_streamer.h"
#include "ferry/memory/residency/weight_tree.h"
#include "ferry/memory/transfer_engine.h"

namespace {

absl::Status Run() {
  FERRY_ASSIGN_OR_RETURN(auto device, ferry::OpenDevice("auto"));
  FERRY_ASSIGN_OR_RETURN(auto engine, ferry::TransferEngine::Create(device));
  FERRY_ASSIGN_OR_RETURN(auto stream, device->CreateStream());

  FERRY_ASSIGN_OR_RETURN(auto tree, ferry::WeightTree::Create(*engine));
  std::vector<ferry::WeightGroup> layers;
  for (int i = 0; i < 8; ++i) {
    const std::string layer = "layers." + std::to_string(i);
    FERRY_ASSIGN_OR_RETURN(auto weight, engine->pinned_pool().AllocateTensor(
                                            ferry::DType::kUInt8, {512, 512}));
    FERRY_RETURN_IF_ERROR(tree->Add(layer + ".weight", weight));
    layers.push_back({.paths = {layer}});
  }

  FERRY_ASSIGN_OR_RETURN(
      auto streamer,
      ferry::WeightStreamer::Create(
          *tree, layers, {.device_budget = 512 * ferry::kKiB}, *stream));
  for (size_t i = 0; i < layers.size(); ++i) {
    const std::string name = layers[i].paths[0] + ".weight";
    FERRY_RETURN_IF_ERROR(streamer->Acquire(i, ferry::Pass::kForward, *stream));
    FERRY_ASSIGN_OR_RETURN(auto weight, streamer->Get(name));
    FERRY_RETURN_IF_ERROR(stream->Fill(weight.data(), 7, weight.nbytes()));
    FERRY_RETURN_IF_ERROR(streamer->MarkChanged(name));
    FERRY_RETURN_IF_ERROR(streamer->Release(i, *stream));
  }
  FERRY_RETURN_IF_ERROR(streamer->Close());

  FERRY_ASSIGN_OR_RETURN(auto last, tree->Get("layers.7.weight"));
  std::printf("%s passed through %zu slots\n",
              ferry::FormatBytes(tree->stats().fetched_bytes).c_str(),
              streamer->num_slots());
  return *last.data<uint8_t>() == 7 ? absl::OkStatus()
                                    : absl::DataLossError("a change was lost");
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
