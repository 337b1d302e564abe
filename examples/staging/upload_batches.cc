// Uploads one batch by copying it into a pinned slot, and another by filling
// the slot in place.

#include <cstdint>
#include <cstdio>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/transfer_engine.h"

namespace {

absl::Status Run() {
  FERRY_ASSIGN_OR_RETURN(auto device, ferry::OpenDevice("auto"));
  FERRY_ASSIGN_OR_RETURN(auto engine, ferry::TransferEngine::Create(device));
  FERRY_ASSIGN_OR_RETURN(auto stream, device->CreateStream());

  FERRY_ASSIGN_OR_RETURN(
      auto staging,
      ferry::PinnedStaging::Create(
          *engine, {.fields = {{"pixels", ferry::DType::kUInt8, 1 << 16},
                               {"labels", ferry::DType::kInt64, 64}}}));

  // Copy in from any host memory.
  const std::vector<int64_t> labels = {3, 1, 4};
  FERRY_ASSIGN_OR_RETURN(
      const ferry::Batch first,
      staging->Upload({ferry::HostField::Of("labels", labels)}, *stream));

  // Or write straight into the pinned slot.
  FERRY_ASSIGN_OR_RETURN(auto slot, staging->Acquire());
  FERRY_ASSIGN_OR_RETURN(auto pixels,
                         slot.Resize<uint8_t>("pixels", {3, 28, 28}));
  std::iota(pixels.begin(), pixels.end(), 0);
  FERRY_ASSIGN_OR_RETURN(const ferry::Batch second,
                         staging->Submit(std::move(slot), *stream));

  // Kernels queued on the stream from here on see both batches.
  std::vector<int64_t> arrived(labels.size());
  FERRY_RETURN_IF_ERROR(
      engine->CopyToHost(arrived.data(), first[1].nbytes(), first[1], *stream));
  std::printf("uploaded %s and %s\n", first[1].layout().ToString().c_str(),
              second[0].layout().ToString().c_str());
  return arrived == labels ? absl::OkStatus()
                           : absl::DataLossError("the labels differ");
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
