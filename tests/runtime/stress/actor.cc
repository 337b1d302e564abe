#include "ferry/tests/runtime/stress/actor.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"

namespace ferry::testing {

bool IsInjected(const absl::Status& status) {
  return absl::StrContains(status.message(), "injected fault");
}

uint64_t Dice::Next() {
  // SplitMix64.
  uint64_t z = state_ += 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

Stream& Actor::AnyStream() {
  return *stage_.streams[dice_.Below(stage_.streams.size())];
}

size_t Actor::AnySize(size_t most) {
  if (dice_.OneIn(4)) most = std::min<size_t>(most, 256);
  return 4 * (1 + dice_.Below(most / 4));
}

Value Actor::AnyValue(size_t size) {
  const Value corpus = Reference::Corpus();
  return corpus.subspan(4 * dice_.Below((corpus.size() - size) / 4), size);
}

absl::StatusOr<Tensor> Actor::Produce(Value value, Stream& stream,
                                      DType dtype) {
  const auto numel = static_cast<int64_t>(value.size() / SizeOf(dtype));
  FERRY_TRY_ASSIGN(Tensor tensor,
                   engine().allocator().AllocateTensor(dtype, {numel}, stream));
  FERRY_TRY(reference().Write(tensor, value, stream));
  return tensor;
}

}  // namespace ferry::testing
