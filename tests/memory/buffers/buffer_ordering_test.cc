// The fixture fails a test in which `sim` finds a race.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "ferry/memory/buffers/buffer_registry.h"
#include "ferry/memory/buffers/flat_buffer.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

class BufferOrderingTest : public SimTest {
 protected:
  std::unique_ptr<MemoryBuffer> NewBuffer(
      MemorySpace space = MemorySpace::kDevice) {
    return ValueOrDie(MemoryBuffer::Create(
        *engine_, {.numel = 64, .space = space}, stream()));
  }

  // Takes a part of the buffer, and writes it with a slow kernel.
  void Use(MemoryBuffer& buffer, Stream& stream) {
    FERRY_ASSERT_OK_AND_ASSIGN(const BufferView view,
                               buffer.Allocate({8}, stream));
    WriteSlowly(ValueOrDie(view.tensor()), stream);
  }
  void WriteSlowly(const Tensor& tensor, Stream& stream) {
    Delay(stream);
    FERRY_EXPECT_OK(stream.Fill(tensor.data(), 1, tensor.nbytes()));
  }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
  std::shared_ptr<Stream> second_ = NewStream("second");
  std::shared_ptr<Stream> third_ = NewStream("third");
};

TEST_F(BufferOrderingTest, EachRoundRunsAfterTheLastOnAnyStreams) {
  const auto buffer = NewBuffer();
  Use(*buffer, *second_);
  FERRY_ASSERT_OK(buffer->Reset());
  Use(*buffer, *third_);
  Use(*buffer, *second_);
  FERRY_ASSERT_OK(buffer->Reset());
  FERRY_ASSERT_OK(buffer->Reset());
  Use(*buffer, stream());
  Use(*buffer, stream());
  EXPECT_EQ(sim()->counters().forced_waits, 0);
}

TEST_F(BufferOrderingTest, OneStreamNeverWaits) {
  const auto buffer = NewBuffer();
  const SimCounters before = sim()->counters();
  for (int round = 0; round < 3; ++round) {
    Use(*buffer, stream());
    FERRY_ASSERT_OK(buffer->Reset());
  }
  EXPECT_EQ(sim()->counters().stream_waits, before.stream_waits);
}

TEST_F(BufferOrderingTest, ReuseDoesNotWaitForAReadersLaterWork) {
  const auto buffer = NewBuffer();
  Use(*buffer, stream());
  Use(*buffer, *second_);
  FERRY_ASSERT_OK(buffer->Reset());
  sim()->SpendStreamTime(*second_, 1'000'000'000);
  Use(*buffer, stream());
  EXPECT_LT(sim()->StreamTime(stream()), 1'000'000'000);
}

TEST_F(BufferOrderingTest, ReuseWaitsForWhatIsRecordedOnAViewsStorage) {
  const auto buffer = NewBuffer();
  FERRY_ASSERT_OK(second_->WaitFor(stream()));
  WriteSlowly(buffer->data(), *second_);
  buffer->data().storage().RecordStream(*second_);
  FERRY_ASSERT_OK(buffer->Reset());
  Use(*buffer, stream());
}

TEST_F(BufferOrderingTest, MemoryOutlivesItsUsersWork) {
  for (const int users : {1, 2}) {
    for (const bool reset : {false, true}) {
      const auto buffer = NewBuffer();
      Use(*buffer, *second_);
      if (users == 2) Use(*buffer, *third_);
      if (!reset) continue;
      FERRY_ASSERT_OK(buffer->Reset());
    }
  }
  FERRY_EXPECT_OK(device().health());
}

TEST_F(BufferOrderingTest, TheHostMayWriteAPinnedViewAtOnce) {
  const auto buffer = NewBuffer(MemorySpace::kPinned);
  Use(*buffer, stream());
  FERRY_ASSERT_OK(buffer->Reset());
  const Tensor view =
      ValueOrDie(ValueOrDie(buffer->Allocate({8}, stream())).tensor());
  FERRY_EXPECT_OK(device().NoteHostAccess(
      "fill", Access::Write(view.data(), view.nbytes())));
}

TEST_F(BufferOrderingTest, AStepWithABufferCanBeCaptured) {
  const auto buffer = NewBuffer();
  const std::vector<float> values = {1, 2};
  const Tensor source = Upload(*engine_, stream(), values, DType::kFloat32);
  Use(*buffer, stream());
  FERRY_ASSERT_OK(sim()->BeginCapture(stream()));
  FERRY_ASSERT_OK(buffer->Reset());
  const BufferView view = ValueOrDie(buffer->Add(source, stream()));
  FERRY_EXPECT_ERROR(MemoryBuffer::Create(*engine_, {.numel = 1}, stream()),
                     kFailedPrecondition, "graph");
  FERRY_ASSERT_OK_AND_ASSIGN(const auto graph, sim()->EndCapture(stream()));
  FERRY_ASSERT_OK(sim()->Replay(*graph, stream()));
  EXPECT_EQ(Download<float>(*engine_, stream(), ValueOrDie(view.tensor())),
            values);
}

// A loader's fixed address is one way for a stream to be recorded there.
TEST_F(BufferOrderingTest, AStreamRecordedOnTheStorageMayCapture) {
  const auto buffer = NewBuffer();
  const auto workspaces = ValueOrDie(GlobalMemoryBuffer::Create(*engine_));
  const auto workspace = [&](Stream& on) {
    return workspaces->GetTensor({8}, DType::kFloat32, "w", on);
  };
  for (const Tensor& used : {buffer->data(), ValueOrDie(workspace(stream()))}) {
    FERRY_ASSERT_OK(second_->WaitFor(stream()));
    used.storage().RecordStream(*second_);
    WriteSlowly(used, *second_);
  }
  FERRY_ASSERT_OK(sim()->BeginCapture(*second_));
  FERRY_EXPECT_OK(buffer->Reset());
  FERRY_EXPECT_OK(buffer->Allocate({8}, *second_));
  FERRY_EXPECT_OK(workspace(*second_));
  FERRY_ASSERT_OK(sim()->EndCapture(*second_));

  // What was queued before the capture is still waited for.
  Use(*buffer, *third_);
  WriteSlowly(ValueOrDie(workspace(stream())), stream());
}

TEST_F(BufferOrderingTest, ACapturedWorkspaceRefusesToGrow) {
  const auto workspaces = ValueOrDie(GlobalMemoryBuffer::Create(*engine_));
  const auto get = [&](int64_t numel) {
    return workspaces->GetTensor({numel}, DType::kFloat32, "w", stream());
  };
  const Tensor warm = ValueOrDie(get(8));
  FERRY_ASSERT_OK(sim()->BeginCapture(stream()));
  EXPECT_EQ(ValueOrDie(get(8)).data(), warm.data());
  FERRY_EXPECT_ERROR(get(9), kFailedPrecondition, "under graph capture");
  FERRY_ASSERT_OK(sim()->EndCapture(stream()));
  FERRY_EXPECT_ERROR(get(9), kFailedPrecondition, "frozen");
  workspaces->Unfreeze();
  FERRY_EXPECT_OK(get(9));
}

TEST_F(BufferOrderingTest, WorkspaceUsersTakeTurnsAndSurviveGrowth) {
  const auto workspaces = ValueOrDie(GlobalMemoryBuffer::Create(*engine_));
  const auto use = [&](int64_t numel, Stream& on) {
    WriteSlowly(
        ValueOrDie(workspaces->GetTensor({numel}, DType::kBytes, "w", on)), on);
  };
  use(8, stream());
  use(8, *second_);
  use(16, *third_);
  sim()->FailAllocation(1);
  FERRY_EXPECT_ERROR(workspaces->GetTensor({32}, DType::kBytes, "w", stream()),
                     kResourceExhausted, "workspace \"w\"");
  use(16, stream());
  EXPECT_EQ(workspaces->stats().bytes, 16);
}

TEST_F(BufferOrderingTest, ZeroingGradientsWaitsForTheReduction) {
  const std::vector<ParamSpec> specs = {{"w", {8}}};
  const FlatBuffer grads = ValueOrDie(
      FlatBuffer::Create(*engine_, DType::kFloat32, specs, {}, stream()));
  grads.data().storage().RecordStream(*second_);
  FERRY_ASSERT_OK(second_->WaitFor(stream()));
  WriteSlowly(grads.buckets()[0], *second_);
  FERRY_ASSERT_OK(grads.Zero(stream()));
  Delay(*third_);
  FERRY_ASSERT_OK(grads.Zero(*third_));
}

TEST_F(BufferOrderingTest, ARingThatDoesNotFitLeavesNothingBehind) {
  const auto registry = ValueOrDie(BufferRegistry::Create(*engine_, {}));
  const RingMemBuffer::Options ring = {{.name = "r", .numel = 8}, 3};
  sim()->FailAllocation(3);
  FERRY_EXPECT_ERROR(registry->AllocateRing(ring, stream()), kResourceExhausted,
                     "\"r 2\"");
  EXPECT_EQ(engine_->allocator().stats().live_bytes, 0);
  FERRY_EXPECT_OK(registry->AllocateRing(ring, stream()));
}

TEST_F(BufferOrderingTest, ThreadsGetDistinctParts) {
  const auto buffer = NewBuffer();
  std::vector<const std::byte*> addresses(64);
  const auto take = [&](size_t first, Stream& on) {
    for (size_t i = first; i < addresses.size(); i += 2) {
      addresses[i] = ValueOrDie(buffer->Allocate({1}, on)).tensor()->data();
    }
  };
  std::thread other([&] { take(0, *second_); });
  take(1, stream());
  other.join();
  EXPECT_EQ(std::set(addresses.begin(), addresses.end()).size(), 64);
}

}  // namespace
}  // namespace ferry::testing
