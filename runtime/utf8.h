#ifndef FERRY_RUNTIME_UTF8_H_
#define FERRY_RUNTIME_UTF8_H_

#include <cstddef>
#include <string>

#include "absl/strings/string_view.h"

namespace ferry::internal {

constexpr bool IsHighSurrogate(char32_t unit) { return unit >> 10 == 0x36; }
constexpr bool IsLowSurrogate(char32_t unit) { return unit >> 10 == 0x37; }
constexpr char32_t JoinSurrogates(char32_t high, char32_t low) {
  return 0x10000 + ((high & 0x3FF) << 10) + (low & 0x3FF);
}

// Appends U+FFFD for a number that is no character.
void AppendUtf8(char32_t character, std::string& out);

// `text` with U+FFFD in place of each byte that is not part of a character.
std::string RepairUtf8(absl::string_view text);

// Appends any bytes as a quoted JSON string.
void AppendJsonString(absl::string_view text, std::string& out);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_UTF8_H_
