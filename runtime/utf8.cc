#include "ferry/runtime/utf8.h"

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/quote.h"

namespace ferry::internal {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

bool IsCharacter(char32_t number) {
  return number <= 0x10FFFF && !IsHighSurrogate(number) &&
         !IsLowSurrogate(number);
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
    repaired.append(text.substr(0, length));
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
