#include "ferry/runtime/rank.h"

#include <cstddef>
#include <optional>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/launcher.h"

namespace ferry::internal {

std::optional<int> LauncherRank() { return ReadLaunch().rank; }

std::string PathForRank(absl::string_view path, std::optional<int> rank) {
  if (path.empty() || !rank.has_value() || absl::StrContains(path, "{rank}")) {
    return absl::StrReplaceAll(path,
                               {{"{rank}", absl::StrCat(rank.value_or(0))}});
  }
  const size_t name = path.rfind('/') + 1;
  size_t extension = path.rfind('.');
  if (extension == absl::string_view::npos || extension <= name) {
    extension = path.size();
  }
  return absl::StrCat(path.substr(0, extension), ".rank", *rank,
                      path.substr(extension));
}

}  // namespace ferry::internal
