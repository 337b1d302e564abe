#ifndef FERRY_MEMORY_HOST_LIMITS_H_
#define FERRY_MEMORY_HOST_LIMITS_H_

#include <cstddef>
#include <string>

namespace ferry {

// The memory that this process's host, or container, can give: the least of the
// machine's RAM and the limits of the process's cgroup (v1 or v2) and of those
// above it. `root` stands before the paths in /proc and /sys, for tests.
size_t HostMemoryLimit(const std::string& root = "");

// The number of ranks on this host, according to their launcher; 1 without one.
size_t LocalRankCount();

// The default of pinned_pool.limit: three quarters of HostMemoryLimit(), shared
// evenly among LocalRankCount() ranks.
size_t DefaultPinnedLimit();

}  // namespace ferry

#endif  // FERRY_MEMORY_HOST_LIMITS_H_
