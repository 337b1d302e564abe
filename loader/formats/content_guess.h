// Tells what a file without a token format's header appears to hold. Each
// function takes the file's first bytes.

#ifndef FERRY_LOADER_FORMATS_CONTENT_GUESS_H_
#define FERRY_LOADER_FORMATS_CONTENT_GUESS_H_

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "ferry/loader/token_format.h"

namespace ferry::internal {

// Whether the bytes are UTF-8, or text in a one-byte Western encoding.
bool LooksLikeText(absl::string_view head);

// If the bytes do not look like tokens of `format`, says what they look like
// and what to do. Any bytes can be raw tokens, so this never justifies refusing
// a file. `vocab_size` is 0 if it is unknown.
std::string GuessOtherContent(absl::string_view head, TokenFormat format,
                              uint32_t vocab_size);

}  // namespace ferry::internal

#endif  // FERRY_LOADER_FORMATS_CONTENT_GUESS_H_
