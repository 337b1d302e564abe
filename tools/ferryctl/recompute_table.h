#ifndef FERRY_TOOLS_FERRYCTL_RECOMPUTE_TABLE_H_
#define FERRY_TOOLS_FERRYCTL_RECOMPUTE_TABLE_H_

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::ferryctl {

// What a plan recomputes, the dearest first, as lines that begin with `prefix`.
// Empty if it recomputes nothing.
std::string RecomputeTable(std::vector<Recomputed> recomputed,
                           absl::string_view prefix);

// The same as a JSON array.
std::string RecomputeJson(const std::vector<Recomputed>& recomputed);

}  // namespace ferry::ferryctl

#endif  // FERRY_TOOLS_FERRYCTL_RECOMPUTE_TABLE_H_
