// Lets libFuzzer steer code that GCC compiled. GCC only calls a function in
// each basic block, where libFuzzer expects Clang's tables of counters.

#include <cstddef>
#include <cstdint>

namespace {

constexpr size_t kCounters = size_t{1} << 17;

// NOLINTNEXTLINE(*-avoid-c-arrays): libFuzzer finds it by its section.
[[gnu::used,
  gnu::section("__libfuzzer_extra_counters")]] uint8_t counters[kCounters];

}  // namespace

// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming): GCC's names.
extern "C" {

// The link wraps this name, because libFuzzer's own definition only aborts.
void __wrap___sanitizer_cov_trace_pc() {
  // A call takes more than four bytes, so neighbours do not collide.
  ++counters[reinterpret_cast<uintptr_t>(__builtin_return_address(0)) / 4 %
             kCounters];
}

// libFuzzer has no use for comparisons of floating-point numbers.
void __sanitizer_cov_trace_cmpf(float /*a*/, float /*b*/) {}
void __sanitizer_cov_trace_cmpd(double /*a*/, double /*b*/) {}
}
// NOLINTEND(*-reserved-identifier, *-identifier-naming)
