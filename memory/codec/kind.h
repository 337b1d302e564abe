#ifndef FERRY_MEMORY_CODEC_KIND_H_
#define FERRY_MEMORY_CODEC_KIND_H_

#include <cstddef>
#include <optional>

#include "absl/status/statusor.h"
#include "ferry/memory/codec/format.h"
#include "ferry/memory/dtype.h"

namespace ferry::internal::codec {

std::optional<Kind> KindOf(DType dtype);
std::optional<DType> DTypeOf(Kind kind);

// The kind, or why `size` bytes of `dtype` cannot be compressed.
absl::StatusOr<Kind> CheckCodable(DType dtype, size_t size);

}  // namespace ferry::internal::codec

#endif  // FERRY_MEMORY_CODEC_KIND_H_
