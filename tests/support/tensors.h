// Shorthands for tests. An error in any of them ends the test program.

#ifndef FERRY_TESTS_SUPPORT_TENSORS_H_
#define FERRY_TESTS_SUPPORT_TENSORS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::testing {

std::shared_ptr<TransferEngine> MakeEngine(
    Device& device, const TransferEngine::Options& options = {});

// The same bytes for the same seed, everywhere.
std::vector<uint8_t> SeededBytes(size_t size, uint64_t seed);

// A new contiguous device tensor, filled in `stream`'s order. The host does not
// wait for the stream.
Tensor UploadRaw(TransferEngine& engine, Stream& stream, const void* data,
                 size_t size, DType dtype, absl::Span<const int64_t> shape);

// The same from a vector. With no shape it has one dimension.
template <typename T>
Tensor Upload(TransferEngine& engine, Stream& stream,
              const std::vector<T>& values, DType dtype = DType::kBytes,
              absl::Span<const int64_t> shape = {}) {
  const size_t size = values.size() * sizeof(T);
  const auto numel = static_cast<int64_t>(size / SizeOf(dtype));
  return UploadRaw(engine, stream, values.data(), size, dtype,
                   shape.empty() ? absl::MakeConstSpan(&numel, 1) : shape);
}

void DownloadRaw(TransferEngine& engine, Stream& stream, const Tensor& tensor,
                 void* data, size_t size);

// A tensor's dense contents, read in `stream`'s order. Blocks.
template <typename T = uint8_t>
std::vector<T> Download(TransferEngine& engine, Stream& stream,
                        const Tensor& tensor) {
  std::vector<T> values(tensor.nbytes() / sizeof(T));
  DownloadRaw(engine, stream, tensor, values.data(), values.size() * sizeof(T));
  return values;
}

}  // namespace ferry::testing

#endif  // FERRY_TESTS_SUPPORT_TENSORS_H_
