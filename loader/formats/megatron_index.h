#ifndef FERRY_LOADER_FORMATS_MEGATRON_INDEX_H_
#define FERRY_LOADER_FORMATS_MEGATRON_INDEX_H_

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_source.h"

namespace ferry::internal {

inline constexpr absl::string_view kMegatronMagic("MMIDIDX\0\0", 9);

// Reads an .idx file, and describes the .bin file that belongs with it. The
// sequences must follow one another, as Megatron writes them. That is checked
// in full up to 4 million sequences, and on an even sample beyond.
absl::StatusOr<TokenShard> ParseMegatronIndex(const ByteSource& index);

}  // namespace ferry::internal

#endif  // FERRY_LOADER_FORMATS_MEGATRON_INDEX_H_
