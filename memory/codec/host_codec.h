// The codec's format in ordinary host memory: the reference for the kernels,
// and the decoder for bytes that are not trusted. All calls are thread-safe.

#ifndef FERRY_MEMORY_CODEC_HOST_CODEC_H_
#define FERRY_MEMORY_CODEC_HOST_CODEC_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/codec/coded_size.h"  // IWYU pragma: export
#include "ferry/memory/dtype.h"

namespace ferry {

// What the header of compressed data says.
struct CodedInfo {
  DType dtype = DType::kBytes;
  size_t plain_size = 0;
  size_t coded_size = 0;
};

// Compresses `plain` into `coded`, which has room for MaxCodedSize() bytes, and
// returns the compressed size.
absl::StatusOr<size_t> EncodeOnHost(DType dtype,
                                    absl::Span<const std::byte> plain,
                                    absl::Span<std::byte> coded);

// Reads and checks the header. `coded` may go on past the compressed size. A
// plain_size that it accepts is below 512 times coded.size().
absl::StatusOr<CodedInfo> InspectCoded(absl::Span<const std::byte> coded);

// Decodes into `plain`, which has the header's plain_size. Whatever `coded`
// holds, it touches nothing outside the two spans. Malformed data gives
// kDataLoss and leaves `plain` partly written. There is no checksum: damage
// that leaves the data well formed decodes to other values.
absl::Status DecodeOnHost(absl::Span<const std::byte> coded,
                          absl::Span<std::byte> plain);

}  // namespace ferry

#endif  // FERRY_MEMORY_CODEC_HOST_CODEC_H_
