// What one kernel encodes or decodes. Device code includes this header.

#ifndef FERRY_MEMORY_CODEC_JOB_H_
#define FERRY_MEMORY_CODEC_JOB_H_

#include <cstddef>
#include <cstdint>

#include "ferry/memory/codec/format.h"

namespace ferry::internal::codec {

// `Plain` and `Coded` are std::byte, const for the side that is read.
template <typename Plain, typename Coded>
struct Job {
  Kind kind = Kind::kBFloat16;
  Plain* plain = nullptr;
  uint64_t plain_size = 0;
  // The first `capacity` compressed bytes, which include the header and the
  // index.
  Coded* primary = nullptr;
  uint64_t capacity = 0;
  // The compressed bytes after those.
  Coded* overflow = nullptr;
  uint64_t overflow_size = 0;
};

using EncodeJob = Job<const std::byte, std::byte>;
using DecodeJob = Job<std::byte, const std::byte>;

}  // namespace ferry::internal::codec

#endif  // FERRY_MEMORY_CODEC_JOB_H_
