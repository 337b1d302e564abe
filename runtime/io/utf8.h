#ifndef FERRY_RUNTIME_IO_UTF8_H_
#define FERRY_RUNTIME_IO_UTF8_H_

#include <optional>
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

inline bool IsUtf8(absl::string_view text) { return RepairUtf8(text) == text; }

// Appends any bytes as a quoted JSON string.
void AppendJsonString(absl::string_view text, std::string& out);

// A control character other than white space.
bool IsStrayControl(char c);

// Text in UTF-8, UTF-16 or UTF-32 as UTF-8, without its byte-order mark.
// Nothing if `bytes` hold control characters, and so are not text.
std::optional<std::string> DecodeText(absl::string_view bytes);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_IO_UTF8_H_
