#include "ferry/memory/base/quote.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/string_view.h"

namespace ferry::internal {

size_t CharacterLength(absl::string_view text) {
  if (text.empty()) return 0;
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
  const bool surrogate = number >= 0xD800 && number <= 0xDFFF;
  return number >= kLeast[length] && number <= 0x10FFFF && !surrogate ? length
                                                                      : 0;
}

std::string Quote(absl::string_view text, size_t longest) {
  std::string quoted = "\"";
  for (size_t shown = 0; !text.empty();) {
    const absl::string_view next =
        text.substr(0, std::max<size_t>(CharacterLength(text), 1));
    shown += next.size();
    if (shown > longest) return quoted + "...\"";
    // U+0080 to U+009F are control characters too.
    quoted += next.size() > 1 && next >= "\xc2\xa0" ? std::string(next)
                                                    : absl::CHexEscape(next);
    text.remove_prefix(next.size());
  }
  return quoted + '"';
}

}  // namespace ferry::internal
