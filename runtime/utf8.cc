#include "ferry/runtime/utf8.h"

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"

namespace ferry::internal {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

bool IsCharacter(char32_t number) {
  return number <= 0x10FFFF && !IsHighSurrogate(number) &&
         !IsLowSurrogate(number);
}

// The length of the character that starts `text`, or 0 if none does.
size_t CharacterLength(absl::string_view text) {
  constexpr std::array<char32_t, 5> kLeast = {0, 0, 0x80, 0x800, 0x10000};
  const auto first = static_cast<uint8_t>(text[0]);
  const auto length = static_cast<size_t>(std::countl_one(first));
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  char32_t number = first & (0x7F >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xC0) != 0x80) return 0;
    number = number << 6 | (text[i] & 0x3F);
  }
  return number >= kLeast[length] && IsCharacter(number) ? length : 0;
}

}  // namespace

void AppendUtf8(char32_t character, std::string& out) {
  if (!IsCharacter(character)) character = kReplacement;
  if (character < 0x80) {
    out += static_cast<char>(character);
    return;
  }
  int following = 1;
  if (character >= 0x800) following = character >= 0x10000 ? 3 : 2;
  out += static_cast<char>(0xFF80 >> following | character >> 6 * following);
  while (following-- > 0) {
    out += static_cast<char>(0x80 | (character >> 6 * following & 0x3F));
  }
}

std::string RepairUtf8(absl::string_view text) {
  std::string repaired;
  repaired.reserve(text.size());
  while (!text.empty()) {
    const size_t length = CharacterLength(text);
    if (length == 0) AppendUtf8(kReplacement, repaired);
    repaired.append(text.data(), length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return repaired;
}

void AppendJsonString(absl::string_view text, std::string& out) {
  out += '"';
  for (const char c : RepairUtf8(text)) {
    if (c == '"' || c == '\\') out += '\\';
    if (static_cast<uint8_t>(c) < 0x20) {
      absl::StrAppendFormat(&out, "\\u%04x", c);
    } else {
      out += c;
    }
  }
  out += '"';
}

}  // namespace ferry::internal
