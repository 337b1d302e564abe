#ifndef FERRY_TESTS_RUNTIME_STRESS_PROGRAM_H_
#define FERRY_TESTS_RUNTIME_STRESS_PROGRAM_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "ferry/tests/runtime/stress/actor.h"
#include "ferry/tests/runtime/stress/reference.h"

namespace ferry::testing {

enum class Role : uint8_t {
  kStaging,
  kLoader,
  kReadback,
  kAutograd,
  kBuffers,
  kWeights,
  kTransfers,
  kOptimizer,
  kCodedWeights,
};
inline constexpr int kRoles = 9;

struct ProgramOptions {
  uint64_t seed = 0;
  size_t steps = 150;
  // Unset: all of them at once, on one thread or several as the seed says, and
  // sometimes within a pinned limit that refuses them.
  std::optional<Role> only;
};

// One runtime with options drawn from a seed, and actors that use it at random.
// It reports the first error that is not a fair refusal. Wrong bytes are found
// by Reference::Verify.
class Program {
 public:
  Program(Reference& reference, const ProgramOptions& options);

  // Destroys the runtime, the streams and what the actors hold in a random
  // order, whatever is in flight, and sometimes during a graph capture.
  ~Program();

  absl::Status Start();
  absl::Status Run();
  absl::Status Finish();

  Runtime& runtime() const { return *stage_.runtime; }

 private:
  RuntimeOptions DrawOptions();
  absl::Status RunActors(absl::Span<const std::unique_ptr<Actor>> actors,
                         size_t steps, Dice dice);
  absl::Status Excuse(const absl::Status& status) const;

  ProgramOptions options_;
  Dice dice_;
  Stage stage_;
  std::vector<std::unique_ptr<Actor>> actors_;
  bool tight_ = false;
  std::string trace_path_;
};

// Starts, runs, finishes if `finish`, and destroys a program.
absl::Status RunProgram(Reference& reference, const ProgramOptions& options,
                        bool finish);

}  // namespace ferry::testing

#endif  // FERRY_TESTS_RUNTIME_STRESS_PROGRAM_H_
