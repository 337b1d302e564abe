#ifndef FERRY_RUNTIME_RANK_H_
#define FERRY_RUNTIME_RANK_H_

#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace ferry::internal {

// The rank that its launcher gave this process, if it has peers.
std::optional<int> LauncherRank();

// `path` with "{rank}" filled in, or else with ".rank<N>" before its extension
// if there is a rank.
std::string PathForRank(absl::string_view path, std::optional<int> rank);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_RANK_H_
