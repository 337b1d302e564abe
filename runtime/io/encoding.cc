#include "ferry/runtime/io/encoding.h"

#include <iconv.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace ferry::internal {
namespace {

// The iconv name of the encoding, or null for UTF-8. UTF-16 may lack its
// byte-order mark, because the zeros in its first two letters show the order.
const char* WideEncoding(absl::string_view bytes) {
  const auto starts = [&](absl::string_view mark) {
    return absl::StartsWith(bytes, mark);
  };
  const auto zeros_from = [&](size_t i) {
    return bytes.size() >= 4 && bytes[i] == 0 && bytes[i + 2] == 0;
  };
  if (starts({"\xFF\xFE\0\0", 4})) return "UTF-32LE";
  if (starts({"\0\0\xFE\xFF", 4})) return "UTF-32BE";
  if (starts("\xFF\xFE") || zeros_from(1)) return "UTF-16LE";
  if (starts("\xFE\xFF") || zeros_from(0)) return "UTF-16BE";
  return nullptr;
}

bool ConvertToUtf8(absl::string_view bytes, const char* encoding,
                   std::string& text) {
  const iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) return false;
  const absl::Cleanup closer = [converter] { iconv_close(converter); };
  text.resize(bytes.size() / 2 * 3);  // Two bytes become at most three.
  char* in = const_cast<char*>(bytes.data());
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  text.resize(text.size() - out_left);
  return in_left == 0;
}

}  // namespace

absl::StatusOr<std::string> DecodeText(absl::string_view bytes,
                                       absl::string_view source) {
  std::string text;
  if (const char* encoding = WideEncoding(bytes)) {
    if (!ConvertToUtf8(bytes, encoding, text)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s: iconv cannot decode it as %s", source, encoding));
    }
    bytes = text;
  }
  absl::ConsumePrefix(&bytes, "\xEF\xBB\xBF");
  // Windows' `copy` ends a file with Ctrl-Z.
  if (bytes.size() > 1) absl::ConsumeSuffix(&bytes, "\x1A");
  const auto control = std::ranges::find_if(bytes, [](char c) {
    return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c);
  });
  if (control != bytes.end()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s:%d: found the control character 0x%02X", source,
        1 + std::count(bytes.begin(), control, '\n'), *control));
  }
  return absl::StrReplaceAll(bytes, {{"\r\n", "\n"}, {"\r", "\n"}});
}

}  // namespace ferry::internal
