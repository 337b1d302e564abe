#include "ferry/runtime/io/spelling.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace ferry::internal {
namespace {

constexpr size_t kLongestCompared = 80;

// Lower case, without separators: "deviceBudget" and "device-budget" agree.
std::string Fold(absl::string_view name) {
  std::string folded;
  for (const char c : name.substr(0, kLongestCompared)) {
    if (c != '_' && c != '-' && c != ' ') folded += absl::ascii_tolower(c);
  }
  return folded;
}

// Insertions, deletions, replacements and swaps of neighbours.
size_t EditDistance(const std::string& a, const std::string& b) {
  const size_t width = b.size() + 1;
  std::vector<size_t> table((a.size() + 1) * width);
  const auto at = [&](size_t i, size_t j) -> size_t& {
    return table[i * width + j];
  };
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        at(i, j) = i + j;
        continue;
      }
      at(i, j) = std::min({at(i - 1, j) + 1, at(i, j - 1) + 1,
                           at(i - 1, j - 1) + (a[i - 1] != b[j - 1] ? 1 : 0)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        at(i, j) = std::min(at(i, j), at(i - 2, j - 2) + 1);
      }
    }
  }
  return at(a.size(), b.size());
}

}  // namespace

std::optional<std::string> NearestName(absl::string_view typed,
                                       absl::Span<const std::string> names) {
  const std::string folded = Fold(typed);
  std::optional<std::string> nearest;
  size_t least = 0;
  for (const std::string& name : names) {
    const std::string other = Fold(name);
    const size_t distance = EditDistance(folded, other);
    const bool is_part =
        std::min(folded.size(), other.size()) >= 3 &&
        (absl::StrContains(other, folded) || absl::StrContains(folded, other));
    const bool is_near =
        distance <= std::max<size_t>(1, (other.size() + 1) / 3);
    if ((is_part || is_near) && (!nearest.has_value() || distance < least)) {
      nearest = name;
      least = distance;
    }
  }
  return nearest;
}

std::string SuggestName(absl::string_view typed,
                        absl::Span<const std::string> names) {
  if (const std::optional<std::string> name = NearestName(typed, names)) {
    return absl::StrCat("did you mean \"", *name, "\"?");
  }
  return absl::StrCat("use one of ", absl::StrJoin(names, ", "));
}

}  // namespace ferry::internal
