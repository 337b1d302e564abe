// Says in words what a run's statistics mean. Pure functions.

#ifndef FERRY_RUNTIME_STATS_EXPLAIN_H_
#define FERRY_RUNTIME_STATS_EXPLAIN_H_

#include <cstdint>
#include <string>
#include <vector>

namespace ferry {

class RuntimeStats;

namespace internal {

// One line, which leaves out the components that were not used.
std::string Summarize(const RuntimeStats& stats);

struct Recommendation {
  std::string setting;  // The config field to look at.
  std::string text;     // What was seen, and what to do.
  int64_t lost_ns = 0;  // The time at stake, if it is known.
};

// The most time at stake first. Empty if nothing is worth changing.
std::vector<Recommendation> Recommend(const RuntimeStats& stats);

// "1.25 s", "3.40 ms", "12 us".
std::string FormatNanos(double nanos);

}  // namespace internal
}  // namespace ferry

#endif  // FERRY_RUNTIME_STATS_EXPLAIN_H_
