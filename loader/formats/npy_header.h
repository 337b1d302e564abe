#ifndef FERRY_LOADER_FORMATS_NPY_HEADER_H_
#define FERRY_LOADER_FORMATS_NPY_HEADER_H_

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/token_format.h"

namespace ferry::internal {

inline constexpr absl::string_view kNpyMagic = "\x93NUMPY";

// Reads the header, of version 1, 2 or 3, from a file's first bytes. The count
// is as the header claims it.
absl::StatusOr<TokenShard> ParseNpyHeader(absl::string_view head);

}  // namespace ferry::internal

#endif  // FERRY_LOADER_FORMATS_NPY_HEADER_H_
