// Compresses a tensor on the device, and decompresses it again.

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "absl/status/status.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace {

absl::Status Run() {
  FERRY_ASSIGN_OR_RETURN(auto device, ferry::OpenDevice("auto"));
  FERRY_ASSIGN_OR_RETURN(auto engine, ferry::TransferEngine::Create(device));
  FERRY_ASSIGN_OR_RETURN(auto stream, device->CreateStream());

  constexpr int64_t kCount = 1 << 18;
  std::vector<uint16_t> values(kCount);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = std::bit_cast<uint32_t>(std::sin(static_cast<float>(i))) >> 16;
  }
  const ferry::DType dtype = ferry::DType::kBFloat16;
  FERRY_ASSIGN_OR_RETURN(
      const ferry::Tensor tensor,
      engine->allocator().AllocateTensor(dtype, {kCount}, *stream));
  const size_t size = tensor.nbytes();
  FERRY_RETURN_IF_ERROR(
      engine->CopyFromHost(tensor, values.data(), size, *stream));

  // From the second step on, reserve the last step's compressed size instead.
  const size_t capacity = ferry::GuessCodedSize(dtype, size);
  FERRY_ASSIGN_OR_RETURN(const ferry::Storage primary,
                         engine->allocator().Allocate(capacity, *stream));
  FERRY_ASSIGN_OR_RETURN(
      const ferry::Storage spill,
      engine->pinned_pool().Allocate(ferry::SpillSize(dtype, size, capacity)));

  ferry::Codec codec;
  const auto plain = ferry::PlainRange::Of(tensor);
  FERRY_RETURN_IF_ERROR(codec.Encode(plain, primary, spill, *stream));
  FERRY_RETURN_IF_ERROR(stream->Fill(tensor.data(), 0, size));
  FERRY_RETURN_IF_ERROR(ferry::Codec::Decode(plain, primary, spill, *stream));

  // This blocks, so the compressed size is also ready when it returns.
  std::vector<uint16_t> decoded(kCount);
  FERRY_RETURN_IF_ERROR(
      engine->CopyToHost(decoded.data(), size, tensor, *stream));
  FERRY_ASSIGN_OR_RETURN(const size_t coded,
                         ferry::Codec::ReadCodedSize(spill));
  std::printf("%zu bytes compressed to %zu\n", size, coded);
  return decoded == values ? absl::OkStatus()
                           : absl::DataLossError("the values differ");
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
