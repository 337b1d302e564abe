// What a file with no header of a token format appears to hold. Each function
// takes the file's first bytes.

#ifndef FERRY_LOADER_CONTENT_GUESS_H_
#define FERRY_LOADER_CONTENT_GUESS_H_

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/token_format.h"

namespace ferry::internal {

// Fails, with a remedy, for an archive, a table or a Git LFS pointer.
absl::Status RefuseContainers(absl::string_view head);

// UTF-8, or a one-byte Western encoding.
bool LooksLikeText(absl::string_view head);

// Fails if the bytes are plainly not tokens of the raw `format`.
absl::Status CheckPlausiblyRaw(absl::string_view head, TokenFormat format);

}  // namespace ferry::internal

#endif  // FERRY_LOADER_CONTENT_GUESS_H_
