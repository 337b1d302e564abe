#ifndef FERRY_TESTS_RUNTIME_STRESS_ACTOR_H_
#define FERRY_TESTS_RUNTIME_STRESS_ACTOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"       // IWYU pragma: export
#include "ferry/runtime/runtime.h"                 // IWYU pragma: export
#include "ferry/tests/runtime/stress/reference.h"  // IWYU pragma: export

// A call that fails leaves its object as it was, so one that meets an injected
// fault must work when it is made again.
#define FERRY_TRY(...) \
  FERRY_RETURN_IF_ERROR(Retry([&] { return (__VA_ARGS__); }))
#define FERRY_TRY_ASSIGN(lhs, ...) \
  FERRY_ASSIGN_OR_RETURN(lhs, Retry([&] { return (__VA_ARGS__); }))

namespace ferry::testing {

bool IsInjected(const absl::Status& status);
template <typename T>
bool IsInjected(const absl::StatusOr<T>& result) {
  return IsInjected(result.status());
}

template <typename Call>
auto Retry(Call call) {
  auto result = call();
  if (IsInjected(result)) return call();
  return result;
}

// The same numbers for the same seed, with any standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(seed) {}

  uint64_t Next();
  size_t Below(size_t bound) { return Next() % bound; }
  bool OneIn(size_t n) { return Below(n) == 0; }

 private:
  uint64_t state_;
};

// What a program's actors share.
struct Stage {
  Reference& reference;
  std::unique_ptr<Runtime> runtime;
  std::vector<std::shared_ptr<Stream>> streams;
  bool large = false;  // Whether some activations exceed 1 MiB.
  bool keeps = false;  // Whether some must stay on the device.
};

// Objects to be destroyed, in any order.
using Parts = std::vector<std::shared_ptr<void>>;

// One user of one component, who acts at random but by the rules.
class Actor {
 public:
  Actor(Stage& stage, uint64_t seed) : stage_(stage), dice_(seed) {}
  virtual ~Actor() = default;

  // After kResourceExhausted, both may be called again.
  virtual absl::Status Step() = 0;
  // Collects and checks whatever is outstanding.
  virtual absl::Status Finish() { return absl::OkStatus(); }

  // Hands over what it holds.
  virtual void Dismantle(Parts& parts) = 0;

 protected:
  template <typename... T>
  static void Give(Parts& parts, T&... objects) {
    (parts.push_back(std::make_shared<T>(std::move(objects))), ...);
  }

  Dice& dice() { return dice_; }
  const Stage& stage() const { return stage_; }
  Runtime& runtime() const { return *stage_.runtime; }
  TransferEngine& engine() const { return runtime().engine(); }
  Reference& reference() const { return stage_.reference; }

  Stream& AnyStream();

  // A multiple of 4, from 4 up to `most`.
  size_t AnySize(size_t most);
  Value AnyValue(size_t size);

  // A new device tensor that holds `value` in `stream`'s order.
  absl::StatusOr<Tensor> Produce(Value value, Stream& stream,
                                 DType dtype = DType::kBytes);

 private:
  Stage& stage_;
  Dice dice_;
};

std::unique_ptr<Actor> MakeStagingActor(Stage& stage, uint64_t seed);
std::unique_ptr<Actor> MakeLoaderActor(Stage& stage, uint64_t seed);
std::unique_ptr<Actor> MakeReadbackActor(Stage& stage, uint64_t seed);
std::unique_ptr<Actor> MakeAutogradActor(Stage& stage, uint64_t seed);
std::unique_ptr<Actor> MakeBufferActor(Stage& stage, uint64_t seed);
std::unique_ptr<Actor> MakeWeightActor(Stage& stage, uint64_t seed);
std::unique_ptr<Actor> MakeTransferActor(Stage& stage, uint64_t seed);
std::unique_ptr<Actor> MakeOptimizerActor(Stage& stage, uint64_t seed);
std::unique_ptr<Actor> MakeCodedWeightActor(Stage& stage, uint64_t seed);

}  // namespace ferry::testing

#endif  // FERRY_TESTS_RUNTIME_STRESS_ACTOR_H_
