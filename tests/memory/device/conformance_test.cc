// What every back end must do alike.

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/device/device.h"
#include "ferry/tests/memory/device/blocks.h"
#include "ferry/tests/support/capture.h"
#include "ferry/tests/support/device_test.h"

namespace ferry::testing {
namespace {

class Conformance : public DeviceTest {
 protected:
  bool synchronous() const { return device().kind() == DeviceKind::kHost; }
};

TEST_P(Conformance, BytesSurviveARoundTrip) {
  constexpr size_t kSize = kMiB + 3;
  const PinnedBlock in(device(), kSize);
  const PinnedBlock out(device(), kSize);
  const DeviceBlock a(stream(), kSize);
  const DeviceBlock b(stream(), kSize);
  in.FillWithPattern();
  FERRY_ASSERT_OK(stream().Copy({a.data(), in.data(), kSize}));
  FERRY_ASSERT_OK(stream().Copy({b.data(), a.data(), kSize}));
  FERRY_ASSERT_OK(stream().Fill(b.data() + 5, 7, 9));
  FERRY_ASSERT_OK(stream().Copy({out.data(), b.data(), kSize}));
  FERRY_ASSERT_OK(stream().Synchronize());
  std::memset(in.data() + 5, 7, 9);
  EXPECT_TRUE(in.bytes() == out.bytes());
}

TEST_P(Conformance, EmptyWorkDoesNothing) {
  FERRY_EXPECT_OK(stream().Copy({}));
  FERRY_EXPECT_OK(stream().CopyByKernel({}));
  FERRY_EXPECT_OK(stream().CopyByKernel({RawCopy(), RawCopy()}));
  FERRY_EXPECT_OK(stream().CopyStrided({.rank = 2, .shape = {3, 0}}));
  FERRY_EXPECT_OK(stream().Fill(nullptr, 0, 0));
  FERRY_EXPECT_OK(stream().WaitFor(Fence()));
}

TEST_P(Conformance, KernelsCopyAnyCountSizeAndAlignment) {
  constexpr size_t kSize = 4 * kMiB;
  const PinnedBlock in(device(), kSize);
  const PinnedBlock out(device(), kSize);
  const DeviceBlock middle(stream(), kSize);
  in.FillWithPattern();
  std::mt19937 random(GetParam().size());
  for (const size_t count : {1, 2, 3, 8, 9, 32, 33, 128, 129, 300}) {
    std::vector<uint8_t> expected(kSize);
    std::vector<RawCopy> copies;
    size_t to = 0;
    for (size_t i = 0; i < count; ++i) {
      const size_t size = random() % (i % 3 == 0 ? kSize / 2 / count : 40);
      to += random() % 17;
      // Every skew between the two addresses occurs.
      const size_t from = to + ((i + count) % 17);
      copies.push_back({middle.data() + to, in.data() + from, size});
      std::memcpy(expected.data() + to, in.data() + from, size);
      to += size;
    }
    FERRY_ASSERT_OK(stream().Fill(middle.data(), 0, kSize));
    FERRY_ASSERT_OK(stream().CopyByKernel(copies));
    FERRY_ASSERT_OK(
        stream().CopyByKernel({{out.data(), middle.data(), kSize}}));
    FERRY_ASSERT_OK(stream().Synchronize());
    EXPECT_TRUE(out.bytes() == expected) << count << " copies";
  }
}

TEST_P(Conformance, StridedCopiesMatchAPlainLoop) {
  constexpr size_t kSize = 256 * kKiB;
  const PinnedBlock in(device(), kSize);
  const PinnedBlock out(device(), kSize);
  const DeviceBlock middle(stream(), kSize);
  in.FillWithPattern();
  std::mt19937 random(GetParam().size());
  for (int round = 0; round < 200; ++round) {
    const size_t element = size_t{1} << (random() % 5);
    StridedCopy copy{.dst = middle.data() + (element * (random() % 3)),
                     .src = in.data() + (element * (random() % 3)),
                     .element_size = element,
                     .rank = round % 5};
    size_t count = 1;
    size_t dst_stride = element;
    size_t src_stride = element;
    for (int d = copy.rank - 1; d >= 0; --d) {
      count *= copy.shape[d] = 1 + (random() % 8);
      copy.dst_strides[d] = dst_stride;
      copy.src_strides[d] = random() % 6 == 0 ? 0 : src_stride;
      dst_stride *= copy.shape[d] + (random() % 3 / 2);
      src_stride *= copy.shape[d] + (random() % 3 / 2);
    }
    if (copy.rank > 1 && random() % 3 == 0) {
      std::swap(copy.src_strides[0], copy.src_strides[1]);
    }
    std::vector<uint8_t> expected(kSize);
    for (size_t i = 0; i < count; ++i) {
      size_t to = static_cast<uint8_t*>(copy.dst) - middle.data();
      const auto* from = static_cast<const uint8_t*>(copy.src);
      size_t rest = i;
      for (int d = 0; d < copy.rank; rest /= copy.shape[d++]) {
        to += rest % copy.shape[d] * copy.dst_strides[d];
        from += rest % copy.shape[d] * copy.src_strides[d];
      }
      std::memcpy(&expected[to], from, element);
    }
    FERRY_ASSERT_OK(stream().Fill(middle.data(), 0, kSize));
    FERRY_ASSERT_OK(stream().CopyStrided(copy));
    FERRY_ASSERT_OK(stream().Copy({out.data(), middle.data(), kSize}));
    FERRY_ASSERT_OK(stream().Synchronize());
    ASSERT_TRUE(out.bytes() == expected) << "round " << round;
  }
}

TEST_P(Conformance, BadStridedCopiesAreRefused) {
  const DeviceBlock block(stream(), 64);
  const StridedCopy good{.dst = block.data(),
                         .src = block.data() + 32,
                         .element_size = 4,
                         .rank = 1,
                         .shape = {2},
                         .dst_strides = {4},
                         .src_strides = {8}};
  FERRY_EXPECT_OK(stream().CopyStrided(good));
  StridedCopy bad = good;
  bad.element_size = 3;
  FERRY_EXPECT_ERROR(stream().CopyStrided(bad), kInvalidArgument, "1, 2, 4");
  (bad = good).src_strides[0] = 6;
  FERRY_EXPECT_ERROR(stream().CopyStrided(bad), kInvalidArgument, "multiples");
  (bad = good).dst_strides[0] = 0;
  FERRY_EXPECT_ERROR(stream().CopyStrided(bad), kInvalidArgument, "twice");
  (bad = good).shape[0] = size_t{1} << 63;
  FERRY_EXPECT_ERROR(stream().CopyStrided(bad), kInvalidArgument, "span");
}

TEST_P(Conformance, AWaitOrdersTwoStreams) {
  const PinnedBlock out(device(), 16);
  const DeviceBlock block(stream(), 16);
  const std::shared_ptr<Stream> other = NewStream();
  Delay(stream());
  FERRY_ASSERT_OK(stream().Fill(block.data(), 42, 16));
  FERRY_ASSERT_OK(other->WaitFor(stream()));
  FERRY_ASSERT_OK(other->Copy({out.data(), block.data(), 16}));
  FERRY_ASSERT_OK(other->Synchronize());
  EXPECT_EQ(out.bytes(), std::vector<uint8_t>(16, 42));
}

TEST_P(Conformance, AnEarlierWaitDoesNotStandInForALaterOne) {
  const PinnedBlock out(device(), 1);
  const DeviceBlock block(stream(), 1);
  FERRY_ASSERT_OK(stream().Synchronize());
  // More writers than a stream remembers waits for.
  for (uint8_t value = 1; value <= 20; ++value) {
    const std::shared_ptr<Stream> writer = NewStream();
    const Fence early = ValueOrDie(writer->Record());
    Delay(*writer, 2000);
    FERRY_ASSERT_OK(writer->Fill(block.data(), value, 1));
    const Fence late = ValueOrDie(writer->Record());
    for (const Fence& fence : {early, early, late, early}) {
      FERRY_ASSERT_OK(stream().WaitFor(fence));
    }
    FERRY_ASSERT_OK(stream().Copy({out.data(), block.data(), 1}));
    FERRY_ASSERT_OK(stream().Synchronize());
    EXPECT_EQ(out.bytes()[0], value);
  }
}

TEST_P(Conformance, AnEventIsReusedOnlyAfterItsLastFence) {
  Fence copy;
  {
    const Fence first = ValueOrDie(stream().Record());
    FERRY_ASSERT_OK(first.Synchronize());
    copy = first;
  }
  const Event* const event = copy.event();
  const Fence second = ValueOrDie(stream().Record());
  EXPECT_FALSE(copy.Covers(second));
  Delay(stream(), 100'000);
  copy = Fence();
  const Fence third = ValueOrDie(stream().Record());
  if (device().kind() != DeviceKind::kSim) {
    EXPECT_EQ(third.event(), event);
  }
  EXPECT_EQ(ValueOrDie(third.IsDone()), synchronous());
}

TEST_P(Conformance, AFenceIsDoneOnlyAfterItsWork) {
  Delay(stream(), 100'000);
  FERRY_ASSERT_OK_AND_ASSIGN(const Fence fence, stream().Record());
  EXPECT_EQ(ValueOrDie(fence.IsDone()), synchronous());
  if (!synchronous()) {
    FERRY_EXPECT_ERROR(fence.Synchronize(std::chrono::nanoseconds(0)),
                       kDeadlineExceeded, "had not finished");
  }
  FERRY_EXPECT_OK(fence.Synchronize(std::chrono::seconds(20)));
  EXPECT_TRUE(ValueOrDie(fence.IsDone()));
}

TEST_P(Conformance, ASetKeepsTheLatestFenceOfEachStream) {
  const Fence early = ValueOrDie(stream().Record());
  const Fence late = ValueOrDie(stream().Record());
  // A fence outlives its stream.
  const Fence other = ValueOrDie(NewStream()->Record());
  EXPECT_TRUE(late.Covers(early));
  EXPECT_FALSE(early.Covers(late) || other.Covers(early));
  FenceSet set = early;
  for (const Fence& fence : {late, other, early}) set.Add(fence);
  ASSERT_EQ(set.end() - set.begin(), 2);
  EXPECT_EQ(set.begin()->event(), late.event());
  FERRY_ASSERT_OK(set.Synchronize());
  EXPECT_TRUE(ValueOrDie(set.DropDone()));
}

TEST_P(Conformance, TimedFencesMeasureWork) {
  const DeviceBlock block(stream(), 4 * kMiB);
  const Fence start = ValueOrDie(stream().RecordTimed());
  FERRY_ASSERT_OK(stream().Fill(block.data(), 1, 4 * kMiB));
  const Fence end = ValueOrDie(stream().RecordTimed());
  FERRY_ASSERT_OK(end.Synchronize());
  EXPECT_GT(ValueOrDie(end.NanosSince(start)), 0);
  EXPECT_LT(ValueOrDie(start.NanosSince(end)), 0);
  FERRY_EXPECT_ERROR(ValueOrDie(stream().Record()).NanosSince(start),
                     kInvalidArgument, "RecordTimed");
}

TEST_P(Conformance, OneHandleGivesOneStream) {
  EXPECT_EQ(ValueOrDie(device().BorrowStream(stream().native_handle())).get(),
            &stream());
  const auto legacy = ValueOrDie(device().BorrowStream(nullptr));
  EXPECT_EQ(ValueOrDie(device().BorrowStream(nullptr)), legacy);
  EXPECT_NE(legacy->id(), stream().id());
  const PinnedBlock out(device(), 8);
  const DeviceBlock block(*legacy, 8);
  FERRY_ASSERT_OK(legacy->Fill(block.data(), 3, 8));
  FERRY_ASSERT_OK(legacy->CopyByKernel({{out.data(), block.data(), 8}}));
  FERRY_ASSERT_OK(legacy->Synchronize());
  EXPECT_EQ(out.data()[7], 3);
}

TEST_P(Conformance, ASteadyStateAsksTheDriverForNothing) {
  const auto step = [&] {
    const DeviceBlock a(stream(), 3 * kMiB);
    const DeviceBlock b(stream(), 1000);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(b.data()) % Device::kAlignment, 0);
    EXPECT_EQ(device().stats().allocated_bytes, (3 * kMiB) + 1000);
    FERRY_EXPECT_OK(stream().Synchronize());
  };
  step();
  const DeviceStats warm = device().stats();
  EXPECT_GT(warm.driver_allocations, 0);
  for (int i = 0; i < 10; ++i) step();
  EXPECT_EQ(device().stats().driver_allocations, warm.driver_allocations);
  EXPECT_EQ(device().stats().device_synchronizations, 0);

  {
    const DeviceBlock large(stream(), warm.reserved_bytes + 1);
  }
  EXPECT_GT(device().stats().driver_allocations, warm.driver_allocations);
  EXPECT_EQ(device().stats().peak_allocated_bytes, warm.reserved_bytes + 1);
  FERRY_ASSERT_OK(stream().Synchronize());
  FERRY_ASSERT_OK(device().TrimMemory());
  EXPECT_EQ(device().stats().reserved_bytes, 0);
}

TEST_P(Conformance, RunningOutOfMemoryIsNotSticky) {
  FERRY_EXPECT_ERROR(device().Allocate(kMaxBytes, stream()), kResourceExhausted,
                     "out of memory");
  FERRY_EXPECT_ERROR(device().Allocate(kUnlimited, stream()),
                     kResourceExhausted, "the most is");
  FERRY_EXPECT_ERROR(device().Allocate(0, stream()), kInvalidArgument, "empty");
  const DeviceBlock block(stream(), 1);
  const DeviceMemoryInfo info = ValueOrDie(device().QueryMemory());
  EXPECT_LT(info.free_bytes, info.total_bytes);
}

TEST_P(Conformance, AStreamOfAnotherDeviceCannotAllocate) {
  const auto other = ValueOrDie(OpenBackend(GetParam(), {}));
  FERRY_EXPECT_ERROR(other->Allocate(8, stream()), kInvalidArgument, "another");
}

TEST_P(Conformance, KnowsEachKindOfMemory) {
  const DeviceBlock block(stream(), 100);
  const int ordinary = 0;
  EXPECT_EQ(ValueOrDie(device().SpaceOf(block.data() + 99)),
            MemorySpace::kDevice);
  EXPECT_EQ(ValueOrDie(device().SpaceOf(&ordinary)), MemorySpace::kPageable);
  const uint8_t* address = nullptr;
  {
    const PinnedBlock pinned(device(), 8192);
    address = pinned.data() + 8191;
    EXPECT_EQ(ValueOrDie(device().SpaceOf(address)), MemorySpace::kPinned);
    FERRY_EXPECT_ERROR(device().Pin(pinned.data(), 4096), kAlreadyExists,
                       "pinned already");
  }
  EXPECT_EQ(ValueOrDie(device().SpaceOf(address)), MemorySpace::kPageable);
}

TEST_P(Conformance, TheFirstStickyErrorFailsEveryCall) {
  AllowDeviceFailure();
  const DeviceBlock block(stream(), 8);
  const Fence fence = ValueOrDie(stream().Record());
  device().Fail(absl::DataLossError("first"));
  device().Fail(absl::InternalError("second"));
  FERRY_EXPECT_ERROR(fence.IsDone(), kDataLoss, "first");
  FERRY_EXPECT_ERROR(fence.Synchronize(), kDataLoss, "first");
  FERRY_EXPECT_ERROR(stream().Record(), kDataLoss, "first");
  FERRY_EXPECT_ERROR(stream().Fill(block.data(), 0, 8), kDataLoss, "first");
  FERRY_EXPECT_ERROR(device().Allocate(8, stream()), kDataLoss, "first");
  FERRY_EXPECT_ERROR(device().CreateStream(), kDataLoss, "first");
}

TEST_P(Conformance, AForkedChildIsRefusedAndCanCleanUp) {
  std::shared_ptr<Stream> other = NewStream();
  std::optional<DeviceBlock> block(std::in_place, *other, 8);
  Fence fence = ValueOrDie(other->Record());
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = absl::IsFailedPrecondition(other->Record().status()) &&
                         absl::IsFailedPrecondition(fence.Synchronize());
    block.reset();
    fence = Fence();
    other.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  FERRY_EXPECT_OK(fence.Synchronize());
}

TEST_P(Conformance, ThreadsShareAStream) {
  constexpr size_t kThreads = 4;
  const PinnedBlock out(device(), kThreads);
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (size_t t = 0; t < kThreads; ++t) {
    threads.emplace_back([&, t] {
      for (uint8_t i = 0; i < 50; ++i) {
        const DeviceBlock block(stream(), 64);
        FERRY_ASSERT_OK(stream().Fill(block.data(), i + t, 64));
        FERRY_ASSERT_OK(stream().Copy({out.data() + t, block.data(), 1}));
        FERRY_ASSERT_OK(stream().Synchronize());
        ASSERT_EQ(out.data()[t], i + t);
      }
    });
  }
}

TEST_P(Conformance, CapturedWorkRunsAtEachReplay) {
  if (synchronous()) GTEST_SKIP() << "no graphs";
  const PinnedBlock in(device(), 8);
  const PinnedBlock out(device(), 8);
  const Fence foreign = ValueOrDie(NewStream()->Record());
  const Fence own = ValueOrDie(stream().Record());
  std::optional<DeviceBlock> older(std::in_place, stream(), 100);
  const auto body = [&] {
    EXPECT_TRUE(ValueOrDie(stream().IsCapturing()));
    FERRY_EXPECT_ERROR(stream().Record(), kFailedPrecondition, "captured");
    FERRY_EXPECT_ERROR(stream().WaitFor(foreign), kFailedPrecondition, "");
    FERRY_EXPECT_ERROR(device().SynchronizeAll(), kFailedPrecondition, "");
    FERRY_EXPECT_OK(stream().WaitFor(own));
    FERRY_EXPECT_OK(own.Synchronize());
    older.reset();
    const DeviceBlock block(stream(), 8);
    FERRY_EXPECT_OK(stream().CopyByKernel({{block.data(), in.data(), 8}}));
    FERRY_EXPECT_OK(stream().Fill(block.data(), 9, 1));
    FERRY_EXPECT_OK(stream().Copy({out.data(), block.data(), 8}));
  };
  FERRY_ASSERT_OK_AND_ASSIGN(const Replay replay, CaptureGraph(stream(), body));
  FERRY_ASSERT_OK(stream().Synchronize());
  EXPECT_EQ(out.data()[0], 0);
  for (uint8_t value = 1; value < 4; ++value) {
    in.data()[7] = value;
    FERRY_ASSERT_OK(replay());
    FERRY_ASSERT_OK(stream().Synchronize());
    EXPECT_EQ(out.data()[0], 9);
    EXPECT_EQ(out.data()[7], value);
  }
  FERRY_ASSERT_OK(device().TrimMemory());
  EXPECT_EQ(device().stats().allocated_bytes, 0);
}

TEST_P(Conformance, MemoryOfAGraphThatNeverRanCanBeFreed) {
  if (synchronous()) GTEST_SKIP() << "no graphs";
  std::optional<DeviceBlock> block;
  FERRY_EXPECT_OK(CaptureGraph(stream(), [&] { block.emplace(stream(), 8); }));
  block.reset();
  FERRY_EXPECT_OK(stream().Synchronize());
}

TEST_P(Conformance, NoCallBreaksAnotherThreadsCapture) {
  if (synchronous()) GTEST_SKIP() << "no graphs";
  const DeviceBlock target(stream(), 8);
  const Fence before = ValueOrDie(stream().RecordTimed());
  std::vector<uint8_t> host(kMiB);
  const auto worker = [&] {
    const auto second = ValueOrDie(OpenBackend(GetParam(), {}));
    const std::shared_ptr<Stream> own = NewStream();
    FERRY_ASSERT_OK(device().Pin(host.data(), host.size()));
    FERRY_EXPECT_OK(device().SpaceOf(host.data()));
    FERRY_EXPECT_OK(device().QueryMemory());
    FERRY_EXPECT_OK(before.IsDone());
    FERRY_EXPECT_OK(own->WaitFor(before));
    {
      const DeviceBlock block(*own, 64 * kMiB);
      FERRY_EXPECT_OK(own->Fill(block.data(), 1, 64));
      FERRY_EXPECT_OK(own->Copy({host.data(), block.data(), 64}));
      FERRY_EXPECT_OK(own->CopyByKernel({{block.data(), host.data(), 64}}));
    }
    const Fence fence = ValueOrDie(own->RecordTimed());
    FERRY_EXPECT_OK(fence.Synchronize());
    FERRY_EXPECT_OK(fence.NanosSince(before));
    FERRY_EXPECT_OK(device().TrimMemory());
    FERRY_EXPECT_OK(device().Unpin(host.data(), host.size()));
  };
  FERRY_EXPECT_OK(CaptureGraph(stream(), [&] {
    FERRY_EXPECT_OK(stream().Fill(target.data(), 1, 8));
    std::thread(worker).join();
    FERRY_EXPECT_OK(stream().Fill(target.data(), 2, 8));
  }));
}

FERRY_INSTANTIATE_DEVICE_TESTS(Conformance);

}  // namespace
}  // namespace ferry::testing
