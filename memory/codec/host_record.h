// One record on the host.

#ifndef FERRY_MEMORY_CODEC_HOST_RECORD_H_
#define FERRY_MEMORY_CODEC_HOST_RECORD_H_

#include <array>
#include <cstdint>

#include "absl/status/status.h"
#include "ferry/memory/codec/format.h"

namespace ferry::internal::codec {

using Words = std::array<uint16_t, kWords>;
using Record = std::array<uint8_t, kRawBytes>;

// Fills the first `size` bytes of `record`, and returns its entry with no
// offset. `low_halves` is for the second record of a float32 tile.
Entry EncodeRecord(Kind kind, bool low_halves, const Words& words,
                   Record& record);

// Checks `entry`, whose size is at most kRawBytes, against the record.
absl::Status DecodeRecord(Kind kind, const Entry& entry, const Record& record,
                          Words& words);

}  // namespace ferry::internal::codec

#endif  // FERRY_MEMORY_CODEC_HOST_RECORD_H_
