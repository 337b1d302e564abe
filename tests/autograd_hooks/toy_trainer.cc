#include "ferry/tests/autograd_hooks/toy_trainer.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>

#include "ferry/memory/device/sim/sim_device.h"
#include "ferry/tests/support/status_matchers.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {

ToyTrainer::ToyTrainer(Stream& stream, const SavedTensors::Options& options,
                       size_t pinned_limit)
    : stream_(stream) {
  TransferEngine::Options engine_options;
  engine_options.allocator = std::make_shared<DeviceAllocator>();
  io_ = MakeEngine(stream.device(), engine_options);
  engine_options.pinned_pool.limit = pinned_limit;
  engine_ = MakeEngine(stream.device(), engine_options);
  policy_ = ValueOrDie(SavedTensors::Create(*engine_, options));
}

Tensor ToyTrainer::Make(const Bytes& bytes, DType dtype) {
  return Upload(*io_, stream_, bytes, dtype);
}

ToyTrainer::Saved ToyTrainer::Save(size_t size) {
  constexpr size_t kShifts = 1024;
  if (source_.size() < size + 2 * kShifts || source_pattern_ != pattern) {
    source_ = MakeData(DType::kBFloat16, pattern, size + 2 * kShifts);
    source_pattern_ = pattern;
  }
  const std::byte* first = source_.data() + 2 * (saves_++ % kShifts);
  auto bytes = std::make_shared<const Bytes>(first, first + size);
  Saved saved{ValueOrDie(policy_->Pack(Make(*bytes), stream_)), bytes};
  Compute(layer_nanos);
  return saved;
}

void ToyTrainer::Expect(const Tensor& tensor,
                        std::shared_ptr<const Bytes> expected, Stream& stream) {
  // A new handle on the bytes, so that the copy leaves no fence on `tensor`
  // that could stand in for one that the policy forgot.
  const Tensor unknown = ValueOrDie(Tensor::View(
      Storage::WrapDevice(tensor.data(), tensor.span_bytes(), stream),
      tensor.layout()));
  Tensor copy = ValueOrDie(
      io_->pinned_pool().AllocateTensor(tensor.dtype(), tensor.shape()));
  Fence done = ValueOrDie(io_->Copy(copy, unknown, stream));
  checks_.push_back({std::move(copy), std::move(done), std::move(expected)});
}

void ToyTrainer::Use(const Saved& saved, Stream* stream) {
  Stream& on = stream != nullptr ? *stream : stream_;
  Expect(ValueOrDie(SavedTensors::Unpack(saved.handle, on)), saved.expected,
         on);
  Compute(2 * layer_nanos);
}

ToyTrainer::Tape ToyTrainer::Forward(size_t count, size_t size) {
  Tape tape;
  for (size_t i = 0; i < count; ++i) tape.push_back(Save(size));
  FERRY_EXPECT_OK(policy_->Settle(stream_));
  return tape;
}

void ToyTrainer::Backward(Tape& tape) {
  for (; !tape.empty(); tape.pop_back()) Use(tape.back());
}

void ToyTrainer::Step(size_t count, size_t size) {
  Tape tape = Forward(count, size);
  Backward(tape);
}

void ToyTrainer::Verify() {
  for (size_t i = 0; i < checks_.size(); ++i) {
    const auto& [copy, done, expected] = checks_[i];
    FERRY_ASSERT_OK(done.Synchronize());
    ASSERT_EQ(copy.nbytes(), expected->size());
    EXPECT_EQ(std::memcmp(copy.data(), expected->data(), copy.nbytes()), 0)
        << "use " << i << " gave other bytes than were saved";
  }
  checks_.clear();
}

void ToyTrainer::Compute(int64_t nanos) {
  if (nanos > 0 && stream_.device().kind() == DeviceKind::kSim) {
    static_cast<SimDevice&>(stream_.device()).SpendStreamTime(stream_, nanos);
  }
}

}  // namespace ferry::testing
