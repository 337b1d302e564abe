#ifndef FERRY_RUNTIME_IO_ENCODING_H_
#define FERRY_RUNTIME_IO_ENCODING_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ferry::internal {

// Converts a UTF-8, UTF-16 or UTF-32 file to UTF-8, with "\n" line endings and
// no byte-order mark. Fails if `bytes` are not text; the error names `source`.
absl::StatusOr<std::string> DecodeText(absl::string_view bytes,
                                       absl::string_view source);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_IO_ENCODING_H_
