#include "ferry/loader/batch_uploader.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "ferry/memory/base/byte_size.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using internal::BatchUploader;
using Part = BatchUploader::Part;
using Bytes = std::vector<uint8_t>;

constexpr std::chrono::seconds kLong(60);
constexpr std::chrono::milliseconds kShort(1);
// One size for the consumer's own stream, and one for the thread and the lane.
constexpr size_t kSmall = 1000;
constexpr size_t kLarge = 300 * kKiB;

class BatchUploaderTest : public DeviceTest {
 protected:
  BatchUploaderTest() : DeviceTest({.stalls_block_host = true}) {}

  Part Make(size_t size, MemorySpace space, uint8_t value) {
    const Storage source = ValueOrDie(
        space == MemorySpace::kPinned ? engine_->pinned_pool().Allocate(size)
                                      : Storage::AllocatePageable(size));
    std::fill_n(source.data(), size, std::byte{value});
    return {Tensor::Bytes(source), Target(size)};
  }

  Tensor Target(size_t size) {
    return Tensor::Bytes(
        ValueOrDie(engine_->allocator().Allocate(size, stream())));
  }

  BatchUploader::Upload Start(absl::Span<const Part> parts,
                              absl::Span<Stream* const> writers = {}) {
    return ValueOrDie(uploader_->Start(parts, stream(), writers, kLong));
  }

  void ExpectFilled(Stream& reader, const Tensor& target, uint8_t value) {
    EXPECT_TRUE(Download(*engine_, reader, target) ==
                Bytes(target.nbytes(), value));
  }

  // Runs `body` on a small and a large part, in either kind of host memory.
  template <typename Body>
  void ForEachPath(Body body) {
    for (const size_t size : {kSmall, kLarge}) {
      for (const auto space : {MemorySpace::kPageable, MemorySpace::kPinned}) {
        SCOPED_TRACE(::testing::Message()
                     << size << " " << MemorySpaceName(space));
        body(Make(size, space, 7));
      }
    }
  }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
  std::optional<BatchUploader> uploader_{std::in_place, *engine_};
  std::shared_ptr<Stream> other_ = NewStream();
};

TEST_P(BatchUploaderTest, PartsOfAnySizeAndKindArriveIntact) {
  std::vector<Part> parts;
  std::vector<Bytes> expected;
  for (const size_t size : {size_t{3}, 2 * kMiB - 300, size_t{0}, size_t{777},
                            4 * kMiB + 1, kLarge}) {
    parts.push_back(Make(
        size, size == kLarge ? MemorySpace::kPinned : MemorySpace::kPageable,
        0));
    expected.push_back(SeededBytes(size, size));
    std::ranges::copy(expected.back(), parts.back().source.data<uint8_t>());
  }
  FERRY_ASSERT_OK(Start(parts).HandOver(stream(), kLong));
  for (size_t i = 0; i < parts.size(); ++i) {
    EXPECT_TRUE(Download(*engine_, stream(), parts[i].target) == expected[i]);
  }
  EXPECT_EQ(uploader_->stats().batches, 1);
  EXPECT_EQ(uploader_->stats().uploaded_bytes, 6 * kMiB + 481 + kLarge);
}

TEST_P(BatchUploaderTest, APinnedSourceIsSentAsItIs) {
  const Part part = Make(kLarge, MemorySpace::kPinned, 7);
  FERRY_ASSERT_OK(Start({part}).HandOver(stream(), kLong));
  EXPECT_EQ(engine_->pinned_pool().stats().peak_live_bytes, kLarge);
  ExpectFilled(stream(), part.target, 7);
}

TEST_P(BatchUploaderTest, ASourceMayBeOverwrittenOnceItHasBeenRead) {
  ForEachPath([&](const Part& part) {
    Delay(stream());
    BatchUploader::Upload upload = Start({part});
    FERRY_ASSERT_OK(upload.AwaitRead(kLong));
    std::memset(part.source.data(), 9, part.source.nbytes());
    FERRY_ASSERT_OK(upload.HandOver(stream(), kLong));
    ExpectFilled(stream(), part.target, 7);
  });
}

TEST_P(BatchUploaderTest, TheUploadFollowsTheTargetsEarlierUse) {
  ForEachPath([&](const Part& part) {
    Delay(stream());
    FERRY_ASSERT_OK(stream().Fill(part.target.data(), 1, part.target.nbytes()));
    FERRY_ASSERT_OK(Start({part}).HandOver(stream(), kLong));
    ExpectFilled(stream(), part.target, 7);
  });
}

TEST_P(BatchUploaderTest, TheUploadFollowsAStreamThatFillsItsSource) {
  for (const size_t size : {kSmall, kLarge}) {
    const Part part = Make(size, MemorySpace::kPinned, 0);
    const Tensor origin = Upload(*engine_, *other_, Bytes(size, 5));
    Delay(*other_);
    FERRY_ASSERT_OK(other_->Copy({part.source.data(), origin.data(), size}));
    FERRY_ASSERT_OK(Start({part}, {other_.get()}).HandOver(stream(), kLong));
    ExpectFilled(stream(), part.target, 5);
  }
}

TEST_P(BatchUploaderTest, AnyStreamMayConsumeABatchAndDropItAtOnce) {
  ForEachPath([&](Part part) {
    const size_t size = part.target.nbytes();
    const Storage seen = ValueOrDie(engine_->pinned_pool().Allocate(size));
    Delay(stream());
    FERRY_ASSERT_OK(Start({part}).HandOver(*other_, kLong));
    Delay(*other_);
    FERRY_ASSERT_OK(other_->Copy({seen.data(), part.target.data(), size}));
    part = {};
    FERRY_ASSERT_OK(stream().Fill(Target(size).data(), 1, size));
    FERRY_ASSERT_OK(other_->Synchronize());
    EXPECT_EQ(std::count(seen.data(), seen.data() + size, std::byte{7}), size);
  });
}

TEST_P(BatchUploaderTest, AnUploadMayBeDroppedUnusedAndAfterItsUploader) {
  ForEachPath([&](Part part) {
    const size_t size = part.target.nbytes();
    Delay(stream());
    {
      const BatchUploader::Upload upload = Start({std::exchange(part, {})});
      uploader_.emplace(*engine_);
    }
    const Tensor reused = Target(size);
    FERRY_ASSERT_OK(stream().Fill(reused.data(), 1, size));
    ExpectFilled(stream(), reused, 1);
  });
}

TEST_P(BatchUploaderTest, AnIdleUploaderHoldsNoPageableSource) {
  const Part part = Make(kLarge, MemorySpace::kPageable, 7);
  const BatchUploader::Upload upload = Start({part});
  uploader_->AwaitIdle();
  EXPECT_EQ(part.source.storage().use_count(), 1);
}

TEST_P(BatchUploaderTest, GrowingBatchesPinABoundedMultipleOfTheLargest) {
  const Storage source = ValueOrDie(Storage::AllocatePageable(18 * kMiB));
  for (size_t size = 512 * kKiB; size <= source.size(); size += size / 6) {
    Delay(stream(), 500);
    const Tensor part = ValueOrDie(
        Tensor::View(source, DType::kBytes, {static_cast<int64_t>(size)}));
    FERRY_ASSERT_OK(Start({{part, Target(size)}}).HandOver(stream(), kLong));
    EXPECT_LE(engine_->pinned_pool().stats().reserved_bytes, 8 * size);
  }
}

TEST_P(BatchUploaderTest, PinnedMemoryForOneBatchIsEnough) {
  engine_ = MakeEngine(device(), {.pinned_pool = {.limit = kLarge}});
  uploader_.emplace(*engine_);
  std::vector<Part> parts;
  for (uint8_t i = 0; i < 3; ++i) {
    Delay(stream());
    parts.push_back(Make(kLarge, MemorySpace::kPageable, i));
    FERRY_ASSERT_OK(Start({parts.back()}).HandOver(stream(), kLong));
  }
  uploader_.reset();
  for (uint8_t i = 0; i < 3; ++i) ExpectFilled(stream(), parts[i].target, i);
}

TEST_P(BatchUploaderTest, AFailedStartNamesItsCauseAndLeavesTheUploaderUsable) {
  engine_ = MakeEngine(device(), {.pinned_pool = {.limit = kMiB}});
  uploader_.emplace(*engine_);
  const Part large = Make(2 * kMiB, MemorySpace::kPageable, 1);
  const Part part = Make(kLarge, MemorySpace::kPageable, 7);
  FERRY_EXPECT_ERROR(uploader_->Start({large}, stream(), {}, kLong),
                     kResourceExhausted, "pinned_pool.limit");
  FERRY_EXPECT_ERROR(
      uploader_->Start({{part.source, large.target}}, stream(), {}, kLong),
      kInvalidArgument, "one size");
  FERRY_ASSERT_OK(Start({part}).HandOver(stream(), kLong));
  ExpectFilled(stream(), part.target, 7);
}

FERRY_INSTANTIATE_DEVICE_TESTS(BatchUploaderTest);

// What needs `sim`'s control over the schedule.
class BatchUploaderSimTest : public SimTest {
 protected:
  BatchUploaderSimTest() : SimTest({.stalls_block_host = true}) {}
  ~BatchUploaderSimTest() override { sim()->ResumeAll(); }

  absl::StatusOr<BatchUploader::Upload> Start(
      const Storage& source, std::chrono::nanoseconds timeout = kLong) {
    const Storage target =
        ValueOrDie(engine_->allocator().Allocate(source.size(), stream()));
    return uploader_->Start({{Tensor::Bytes(source), Tensor::Bytes(target)}},
                            stream(), {}, timeout);
  }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
  std::optional<BatchUploader> uploader_{std::in_place, *engine_};
  Storage pageable_ = ValueOrDie(Storage::AllocatePageable(kMiB));
};

TEST_F(BatchUploaderSimTest, TheHostRunsAFewUploadsAheadOfAStalledDevice) {
  sim()->Stall(stream());
  for (int i = 0; i < 3; ++i) {
    FERRY_ASSERT_OK_AND_ASSIGN(auto upload, Start(pageable_));
    FERRY_ASSERT_OK(upload.AwaitRead(kLong));
    FERRY_ASSERT_OK(upload.HandOver(stream(), kLong));
  }
  EXPECT_EQ(sim()->counters().host_waits, 0);
  FERRY_EXPECT_ERROR(Start(pageable_, kShort), kDeadlineExceeded, "");
  sim()->ResumeAll();
  FERRY_EXPECT_OK(Start(pageable_));
  EXPECT_EQ(uploader_->stats().batches, 4);
}

TEST_F(BatchUploaderSimTest, OnlyReadingAPinnedSourceWaitsForTheDevice) {
  sim()->Stall(stream());
  FERRY_ASSERT_OK_AND_ASSIGN(
      auto upload, Start(ValueOrDie(engine_->pinned_pool().Allocate(kMiB))));
  FERRY_EXPECT_OK(upload.HandOver(stream(), kLong));
  FERRY_EXPECT_ERROR(upload.AwaitRead(kShort), kDeadlineExceeded, "");
  sim()->ResumeAll();
  FERRY_EXPECT_OK(upload.AwaitRead(kLong));
}

TEST_F(BatchUploaderSimTest, AnUploadRunsBesideTheStepQueuedAfterIt) {
  FERRY_ASSERT_OK_AND_ASSIGN(auto upload, Start(pageable_));
  FERRY_ASSERT_OK(upload.AwaitRead(kLong));
  constexpr int64_t kStepNs = 1'000'000;
  const int64_t before = sim()->StreamTime(stream());
  sim()->SpendStreamTime(stream(), kStepNs);
  FERRY_ASSERT_OK(upload.HandOver(stream(), kLong));
  EXPECT_EQ(sim()->StreamTime(stream()), before + kStepNs);
}

TEST_F(BatchUploaderSimTest, ACaptureSurvivesRefusals) {
  FERRY_ASSERT_OK_AND_ASSIGN(auto upload, Start(pageable_));
  FERRY_ASSERT_OK(sim()->BeginCapture(stream()));
  FERRY_EXPECT_ERROR(uploader_->Start({}, stream(), {}, kLong),
                     kFailedPrecondition, "CUDA graph");
  FERRY_EXPECT_ERROR(upload.HandOver(stream(), kLong), kFailedPrecondition,
                     "CUDA graph");
  FERRY_ASSERT_OK(sim()->EndCapture(stream()));
  FERRY_EXPECT_OK(upload.HandOver(stream(), kLong));
}

TEST_F(BatchUploaderSimTest, AFailedDeviceFailsTheUploadAndHangsNothing) {
  AllowDeviceFailure();
  FERRY_ASSERT_OK_AND_ASSIGN(auto upload, Start(pageable_));
  device().Fail(absl::InternalError("fell off the bus"));
  FERRY_EXPECT_ERROR(upload.HandOver(stream(), kLong), kInternal, "fell off");
  FERRY_EXPECT_ERROR(upload.AwaitRead(kLong), kInternal, "fell off");
}

TEST_F(BatchUploaderSimTest, AForkedChildIsRefusedAndMayDropEverything) {
  std::optional<BatchUploader::Upload> upload = ValueOrDie(Start(pageable_));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = !upload->HandOver(stream(), kLong).ok();
    uploader_->AwaitIdle();
    upload.reset();
    uploader_.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  FERRY_EXPECT_OK(upload->HandOver(stream(), kLong));
}

}  // namespace
}  // namespace ferry::testing
