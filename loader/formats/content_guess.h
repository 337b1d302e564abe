// What a file with no header of a token format appears to hold. Each function
// takes the file's first bytes.

#ifndef FERRY_LOADER_FORMATS_CONTENT_GUESS_H_
#define FERRY_LOADER_FORMATS_CONTENT_GUESS_H_

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "ferry/loader/token_format.h"

namespace ferry::internal {

bool IsGitLfsPointer(absl::string_view head);

// For what starts like an archive or a table, its kind and the remedy, to
// follow "it is". Otherwise nothing.
absl::string_view GuessContainer(absl::string_view head);

// UTF-8, or a one-byte Western encoding.
bool LooksLikeText(absl::string_view head);

// What the bytes look like, with the remedy, if not like tokens of the raw
// `format`. Any bytes can be tokens, so this is no ground for a refusal.
// `vocab_size` is 0 if it is unknown.
std::string DoubtAboutRaw(absl::string_view head, TokenFormat format,
                          uint32_t vocab_size);

}  // namespace ferry::internal

#endif  // FERRY_LOADER_FORMATS_CONTENT_GUESS_H_
