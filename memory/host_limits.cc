#include "ferry/memory/host_limits.h"

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/launcher.h"

namespace ferry {
namespace {

// The least limit in `file` of the cgroup `path` and its ancestors. Inside a
// container only the last few of them exist, and "max" is no number.
size_t LeastLimit(absl::string_view mount, absl::string_view path,
                  absl::string_view file) {
  size_t least = kUnlimited;
  while (true) {
    std::ifstream in(absl::StrCat(mount, path, "/", file));
    if (size_t limit = 0; in >> limit) least = std::min(least, limit);
    const size_t slash = path.rfind('/');
    if (slash == absl::string_view::npos) return least;
    path = path.substr(0, slash);
  }
}

}  // namespace

size_t HostMemoryLimit(const std::string& root) {
  size_t limit = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) *
                 static_cast<size_t>(sysconf(_SC_PAGESIZE));
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // Each line is "id:controllers:path".
    const std::vector<absl::string_view> fields =
        absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) {
      limit = std::min(
          limit, LeastLimit(root + "/sys/fs/cgroup", fields[2], "memory.max"));
    } else if (absl::StrContains(fields[1], "memory")) {
      limit = std::min(limit, LeastLimit(root + "/sys/fs/cgroup/memory",
                                         fields[2], "memory.limit_in_bytes"));
    }
  }
  return limit;
}

size_t LocalRankCount() { return internal::ReadLaunch().local_ranks; }

size_t DefaultPinnedLimit() {
  return RoundDown(HostMemoryLimit() / 4 * 3 / LocalRankCount(), kMiB);
}

}  // namespace ferry
