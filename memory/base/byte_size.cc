#include "ferry/memory/base/byte_size.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <string>

#include "absl/numeric/int128.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/quote.h"

namespace ferry {
namespace {

constexpr size_t kMaxTextLength = 64;
constexpr size_t kMaxFractionDigits = 18;
constexpr std::array<absl::string_view, 6> kBinaryUnits = {"B",   "KiB", "MiB",
                                                           "GiB", "TiB", "PiB"};

std::optional<size_t> UnitSize(absl::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") {
    return 1;
  }
  const size_t index = absl::string_view("kmgtp").find(unit.front());
  if (index == absl::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  const bool binary = unit.empty() || unit == "i" || unit == "ib";
  if (!binary && unit != "b") return std::nullopt;
  size_t size = 1;
  for (size_t i = 0; i <= index; ++i) size *= binary ? 1024 : 1000;
  return size;
}

absl::string_view TakeDigits(absl::string_view& text) {
  const absl::string_view digits =
      text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

}  // namespace

absl::StatusOr<size_t> ParseByteSize(absl::string_view text) {
  const auto refuse = [&](absl::string_view why) {
    return absl::InvalidArgumentError(
        absl::StrCat(internal::Quote(text), " is not a size: ", why));
  };
  if (text.size() > kMaxTextLength) {
    return refuse(absl::StrCat("it has over ", kMaxTextLength, " characters"));
  }
  // Text pasted from a web page often has a no-break space before the unit.
  const std::string lower = absl::AsciiStrToLower(
      absl::StrReplaceAll(text, {{"\xc2\xa0", " "}, {"\xe2\x80\xaf", " "}}));
  absl::string_view rest = absl::StripAsciiWhitespace(lower);
  if (rest == "unlimited") return kUnlimited;
  if (rest.starts_with('-')) {
    return refuse("it is negative; for no limit write \"unlimited\"");
  }
  if (rest.find(',') != absl::string_view::npos) {
    return refuse(
        "a comma is ambiguous; write a decimal point and no thousands "
        "separator, as in \"1.5GB\" or \"1500MB\"");
  }

  const absl::string_view whole = TakeDigits(rest);
  absl::string_view fraction;
  if (rest.starts_with('.')) {
    rest.remove_prefix(1);
    fraction = TakeDigits(rest).substr(0, kMaxFractionDigits);
  }
  if (whole.empty() && fraction.empty()) {
    return refuse(
        "write a number and a unit, as in \"8GiB\", or \"unlimited\"");
  }
  const std::optional<size_t> unit =
      UnitSize(absl::StripLeadingAsciiWhitespace(rest));
  if (!unit) {
    return refuse("the units are B, KB, MB, GB, TB, KiB, MiB, GiB and TiB");
  }

  absl::uint128 bytes = 0;
  for (const char digit : whole) {
    bytes = std::min<absl::uint128>(bytes * 10 + (digit - '0'), kMaxBytes + 1);
  }
  absl::uint128 numerator = 0;
  absl::uint128 denominator = 1;
  for (const char digit : fraction) {
    numerator = numerator * 10 + (digit - '0');
    denominator *= 10;
  }
  if (*unit == 1 && numerator != 0) {
    return refuse("it is a fraction of a byte; add a unit, as in \"1.5GiB\"");
  }
  bytes = bytes * *unit + numerator * *unit / denominator;
  if (bytes > kMaxBytes) {
    return refuse("it exceeds 1 PiB; for no limit write \"unlimited\"");
  }
  return static_cast<size_t>(bytes);
}

std::string FormatBytes(size_t bytes) {
  if (bytes == kUnlimited) return "unlimited";
  if (bytes < kKiB) return absl::StrCat(bytes, " B");
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kBinaryUnits.size(); ++unit) value /= 1024;
  return absl::StrFormat("%.2f %s", value, kBinaryUnits[unit]);
}

std::string FormatBytesExactly(size_t bytes) {
  if (bytes == kUnlimited) return "unlimited";
  if (bytes == 0) return "0";
  size_t unit = 0;
  for (; bytes % 1024 == 0 && unit + 1 < kBinaryUnits.size(); ++unit) {
    bytes /= 1024;
  }
  return absl::StrCat(bytes, kBinaryUnits[unit]);
}

}  // namespace ferry
