#ifndef FERRY_TESTS_RUNTIME_NVTX_SPY_H_
#define FERRY_TESTS_RUNTIME_NVTX_SPY_H_

#include <optional>
#include <string>

namespace ferry::testing {

// Linking this attaches a stand-in for a profiler. It returns what that has
// seen since the last call, as "Ferry/outer(Ferry/inner())"; nothing in a build
// without NVTX. For one thread.
std::optional<std::string> TakeNvtxRanges();

}  // namespace ferry::testing

#endif  // FERRY_TESTS_RUNTIME_NVTX_SPY_H_
