#include "ferry/loader/token_format.h"

#include <array>
#include <cstddef>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/quote.h"

namespace ferry {
namespace {

constexpr std::array<absl::string_view, 7> kNames = {
    "auto", "llmc", "raw16", "raw32", "npy", "megatron", "text"};

}  // namespace

absl::string_view TokenFormatName(TokenFormat format) {
  const auto index = static_cast<size_t>(format);
  return index < kNames.size() ? kNames[index] : "unknown";
}

absl::StatusOr<TokenFormat> ParseTokenFormat(absl::string_view name) {
  name = absl::StripAsciiWhitespace(name);
  if (name.empty()) return TokenFormat::kAuto;
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (absl::EqualsIgnoreCase(name, kNames[i])) {
      return static_cast<TokenFormat>(i);
    }
  }
  return absl::InvalidArgumentError(
      absl::StrCat("there is no token format ", internal::Quote(name),
                   "; the formats are ", absl::StrJoin(kNames, ", ")));
}

}  // namespace ferry
