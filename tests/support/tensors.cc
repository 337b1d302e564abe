#include "ferry/tests/support/tensors.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/tests/support/status_matchers.h"

namespace ferry::testing {

std::shared_ptr<TransferEngine> MakeEngine(
    Device& device, const TransferEngine::Options& options) {
  return ValueOrDie(TransferEngine::Create(device.shared_from_this(), options));
}

std::vector<uint8_t> SeededBytes(size_t size, uint64_t seed) {
  std::vector<uint8_t> bytes(size);
  uint8_t* out = bytes.data();
  for (size_t at = 0; at < size; at += sizeof(seed)) {
    // SplitMix64.
    uint64_t z = seed += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    z ^= z >> 31;
    std::memcpy(out + at, &z, std::min(sizeof(z), size - at));
  }
  return bytes;
}

Tensor UploadRaw(TransferEngine& engine, Stream& stream, const void* data,
                 size_t size, DType dtype, absl::Span<const int64_t> shape) {
  Tensor tensor =
      ValueOrDie(engine.allocator().AllocateTensor(dtype, shape, stream));
  const absl::Status copied = engine.CopyFromHost(tensor, data, size, stream);
  if (!copied.ok()) DieOf(copied);
  return tensor;
}

void DownloadRaw(TransferEngine& engine, Stream& stream, const Tensor& tensor,
                 void* data, size_t size) {
  const absl::Status copied = engine.CopyToHost(data, size, tensor, stream);
  if (!copied.ok()) DieOf(copied);
}

}  // namespace ferry::testing
