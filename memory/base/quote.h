#ifndef FERRY_MEMORY_BASE_QUOTE_H_
#define FERRY_MEMORY_BASE_QUOTE_H_

#include <cstddef>
#include <string>

#include "absl/strings/string_view.h"

namespace ferry::internal {

// The length of the UTF-8 character that starts `text`, or 0 if none does.
size_t CharacterLength(absl::string_view text);

// Any bytes from a user or a file, fit for a message: in quotes, cut short
// after about `longest` bytes, and valid UTF-8 with no control characters.
std::string Quote(absl::string_view text, size_t longest = 80);

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_BASE_QUOTE_H_
