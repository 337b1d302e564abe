#include "ferry/runtime/io/utf8.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "ferry/memory/base/quote.h"

namespace ferry::internal {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

bool IsCharacter(char32_t number) {
  return number <= 0x10FFFF && !IsHighSurrogate(number) &&
         !IsLowSurrogate(number);
}

std::optional<std::string> Transcode(absl::string_view bytes, size_t width,
                                     bool big_endian) {
  if (bytes.size() % width != 0) return std::nullopt;
  const auto unit_at = [&](size_t offset) {
    char32_t unit = 0;
    for (size_t i = 0; i < width && offset + i < bytes.size(); ++i) {
      unit |= char32_t{static_cast<uint8_t>(bytes[offset + i])}
              << 8 * (big_endian ? width - 1 - i : i);
    }
    return unit;
  };
  std::string text;
  for (size_t offset = 0; offset < bytes.size(); offset += width) {
    char32_t character = unit_at(offset);
    if (IsHighSurrogate(character) && IsLowSurrogate(unit_at(offset + width))) {
      offset += width;
      character = JoinSurrogates(character, unit_at(offset));
    }
    AppendUtf8(character, text);
  }
  return text;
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

bool IsStrayControl(char c) {
  return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c);
}

std::optional<std::string> DecodeText(absl::string_view bytes) {
  const auto starts_with = [&](absl::string_view mark) {
    return absl::StartsWith(bytes, mark);
  };
  // Without a mark, wide text shows itself by the zeros in its first letters.
  const auto zeros_at = [&](size_t first) {
    return bytes.size() >= 4 && bytes[first] == 0 && bytes[first + 2] == 0;
  };
  std::optional<std::string> text;
  if (starts_with({"\xFF\xFE\0\0", 4}) || starts_with({"\0\0\xFE\xFF", 4})) {
    text = Transcode(bytes, 4, /*big_endian=*/bytes[0] == 0);
  } else if (starts_with("\xFF\xFE") || zeros_at(1)) {
    text = Transcode(bytes, 2, /*big_endian=*/false);
  } else if (starts_with("\xFE\xFF") || zeros_at(0)) {
    text = Transcode(bytes, 2, /*big_endian=*/true);
  } else {
    text = std::string(bytes);
  }
  if (!text.has_value()) return std::nullopt;
  absl::string_view body = absl::StripPrefix(*text, "\xEF\xBB\xBF");
  // Windows' `copy` ends a file with Ctrl-Z.
  if (body.size() > 1) absl::ConsumeSuffix(&body, "\x1A");
  if (std::any_of(body.begin(), body.end(), IsStrayControl)) {
    return std::nullopt;
  }
  return std::string(body);
}

}  // namespace ferry::internal
