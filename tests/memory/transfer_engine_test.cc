#include "ferry/memory/transfer_engine.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "ferry/tests/support/capture.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using Bytes = std::vector<uint8_t>;

class TransferEngineTest : public DeviceTest {
 protected:
  static TransferEngine::Options SmallPieces() {
    TransferEngine::Options options;
    options.piece_size = 16 * kKiB;
    options.express_limit = 4 * kKiB;
    return options;
  }

  Storage Pinned(const Bytes& bytes) {
    Storage block = ValueOrDie(engine_->pinned_pool().Allocate(bytes.size()));
    std::memcpy(block.data(), bytes.data(), bytes.size());
    return block;
  }
  Storage OnDevice(size_t size) {
    return ValueOrDie(engine_->allocator().Allocate(size, stream()));
  }
  Bytes Read(const Storage& storage) {
    return Download(*engine_, stream(), Tensor::Bytes(storage));
  }
  Fence Now() { return ValueOrDie(stream().Record()); }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device(), SmallPieces());
};

TEST_P(TransferEngineTest, BulkGoesBothWaysAfterItsFence) {
  const Bytes bytes = SeededBytes(100'001, 1);
  const Storage there = OnDevice(bytes.size());
  const Storage back = Pinned(Bytes(bytes.size()));
  Delay(stream());
  FERRY_ASSERT_OK(stream().Fill(there.data(), 0, there.size()));
  for (const bool urgent : {false, true}) {
    const Storage from = Pinned(bytes);
    const Fence up = ValueOrDie(engine_->Bulk(
        {{&there, 0, &from, 0, 7}, {&there, 7, &from, 7, bytes.size() - 7}},
        Now(), {.urgent = urgent}));
    const Fence down =
        ValueOrDie(engine_->Bulk({{&back, 0, &there, 0, bytes.size()}}, up));
    FERRY_ASSERT_OK(down.Synchronize());
    EXPECT_EQ(std::memcmp(back.data(), bytes.data(), bytes.size()), 0);
  }
  EXPECT_EQ(engine_->stats().upload.bulk_bytes, 2 * bytes.size());
  EXPECT_EQ(engine_->stats().download.transfers, 2);
  EXPECT_EQ(there.version(), 2);
}

TEST_P(TransferEngineTest, StoragesMayBeDroppedAsSoonAsACopyIsQueued) {
  const Bytes bytes = SeededBytes(64 * kKiB, 2);
  const Storage host = Pinned(Bytes(bytes.size()));
  const auto slow = NewStream();
  Storage source = Upload(*engine_, stream(), bytes).storage();
  Storage sink = OnDevice(bytes.size());
  Delay(*slow);
  FenceSet after = Now();
  after.Add(ValueOrDie(slow->Record()));
  const Fence down =
      ValueOrDie(engine_->Bulk({{&host, 0, &source, 0, bytes.size()}}, after));
  FERRY_ASSERT_OK(engine_->Bulk({{&sink, 0, &host, 0, bytes.size()}}, down));
  source.Reset();
  sink.Reset();
  const Storage reuse = OnDevice(bytes.size());
  FERRY_ASSERT_OK(stream().Fill(reuse.data(), 9, reuse.size()));
  EXPECT_EQ(Read(reuse), Bytes(bytes.size(), 9));
  EXPECT_EQ(Read(host), bytes);
}

TEST_P(TransferEngineTest, AForeignReaderDelaysTheFree) {
  const auto reader = NewStream();
  const Storage out = Pinned(Bytes(256));
  Storage source = OnDevice(256);
  FERRY_ASSERT_OK(stream().Fill(source.data(), 5, 256));
  FERRY_ASSERT_OK(reader->WaitFor(stream()));
  source.RecordStream(*reader);
  Delay(*reader);
  FERRY_ASSERT_OK(reader->Copy({out.data(), source.data(), 256}));
  source.Reset();
  const Storage reuse = OnDevice(256);
  FERRY_ASSERT_OK(stream().Fill(reuse.data(), 6, 256));
  FERRY_ASSERT_OK(reader->Synchronize());
  EXPECT_EQ(Read(out), Bytes(256, 5));
}

TEST_P(TransferEngineTest, DroppingForeignPinnedMemoryWaitsForItsCopies) {
  const Storage block = Pinned(Bytes(256, 3));
  const Storage there = OnDevice(256);
  Delay(stream());
  {
    const Storage foreign =
        ValueOrDie(Storage::WrapPinned(block.data(), 256, device()));
    FERRY_ASSERT_OK(
        engine_->Express({{&there, 0, &foreign, 0, 256}}, stream()));
  }
  FERRY_ASSERT_OK(
      device().NoteHostAccess("reuse", Access::Write(block.data(), 256)));
  std::memset(block.data(), 0, 256);
  EXPECT_EQ(Read(there), Bytes(256, 3));
}

TEST_P(TransferEngineTest, ExpressDoesNotWaitForBulk) {
  const auto slow = NewStream();
  const Storage big = OnDevice(kMiB);
  const Storage host = Pinned(Bytes(kMiB));
  FenceSet after = Now();
  Delay(*slow, 200'000);
  after.Add(ValueOrDie(slow->Record()));
  const Fence bulk =
      ValueOrDie(engine_->Bulk({{&big, 0, &host, 0, kMiB}}, after));
  const Bytes bytes = SeededBytes(1000, 3);
  EXPECT_EQ(Read(Upload(*engine_, stream(), bytes).storage()), bytes);
  if (device().kind() != DeviceKind::kHost) {
    EXPECT_FALSE(ValueOrDie(bulk.IsDone()));
  }
}

TEST_P(TransferEngineTest, CopiesBetweenRandomLayoutsAndSpaces) {
  std::mt19937 random(4);
  const auto strides_for = [&](const Dims& shape, bool may_broadcast) {
    std::vector<size_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    if (random() % 2 == 0) std::shuffle(order.begin(), order.end(), random);
    Dims strides(shape.size());
    int64_t stride = 1;
    for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
      stride += random() % 4 == 0 ? 1 : 0;
      strides[*axis] = may_broadcast && random() % 6 == 0 ? 0 : stride;
      stride *= shape[*axis];
    }
    return strides;
  };
  for (int round = 0; round < 150; ++round) {
    const auto dtype = static_cast<DType>(random() % kDTypeCount);
    const size_t element = SizeOf(dtype);
    Dims shape(random() % 4);
    for (int64_t& extent : shape) extent = 1 + random() % 14;
    Bytes contents[2];  // NOLINT(*-avoid-c-arrays)
    Tensor sides[2];    // NOLINT(*-avoid-c-arrays)
    for (const int src : {0, 1}) {
      const Layout layout = ValueOrDie(
          Layout::Strided(dtype, shape, strides_for(shape, src == 1)));
      const size_t offset = element * (random() % 3);
      contents[src] = SeededBytes(offset + layout.span_bytes(), random());
      sides[src] = ValueOrDie(Tensor::View(
          random() % 2 == 0
              ? Pinned(contents[src])
              : Upload(*engine_, stream(), contents[src]).storage(),
          layout, offset));
    }
    const auto& [dst, src] = sides;
    for (size_t i = 0; i < src.numel(); ++i) {
      size_t to = dst.offset();
      size_t from = src.offset();
      for (size_t axis = 0, rest = i; axis < shape.size();
           rest /= shape[axis++]) {
        to += rest % shape[axis] * dst.strides()[axis] * element;
        from += rest % shape[axis] * src.strides()[axis] * element;
      }
      std::memcpy(&contents[0][to], &contents[1][from], element);
    }
    FERRY_ASSERT_OK(engine_->Copy(dst, src, stream()));
    ASSERT_EQ(Read(dst.storage()), contents[0])
        << src.layout().ToString() << " to " << dst.layout().ToString();
  }
}

TEST_P(TransferEngineTest, PageableMemoryPassesThroughABoundedBounce) {
  const auto engine = MakeEngine(device());
  const Bytes bytes = SeededBytes(13 * kMiB + 5, 5);
  Delay(stream());
  const Tensor tensor = Upload(*engine, stream(), bytes);
  Delay(stream());
  EXPECT_TRUE(Download(*engine, stream(), tensor) == bytes);
  EXPECT_LE(engine->pinned_pool().stats().peak_live_bytes, 8 * kMiB);
}

TEST_P(TransferEngineTest, RefusesBadCopiesBeforeQueuingAnything) {
  const Storage there = OnDevice(64);
  const Storage host = Pinned(Bytes(64));
  const Storage pageable = ValueOrDie(Storage::AllocatePageable(64));
  FERRY_EXPECT_ERROR(engine_->Bulk({{&there, 0, &pageable, 0, 64}}, {}),
                     kInvalidArgument, "pageable");
  FERRY_EXPECT_ERROR(
      engine_->Express({{&there, 0, &host, 0, 8}, {&there, 60, &host, 0, 8}},
                       stream()),
      kOutOfRange, "overruns its destination");
  FERRY_EXPECT_ERROR(
      engine_->Bulk({{&there, 0, &host, 0, 8}, {&host, 8, &there, 8, 8}}, {}),
      kInvalidArgument, "all the other way");
  FERRY_EXPECT_ERROR(engine_->Express({{&there, 4, &there, 0, 8}}, stream()),
                     kInvalidArgument, "overlap");
  FERRY_EXPECT_ERROR(
      engine_->Copy(Tensor::Bytes(there), Tensor::Bytes(OnDevice(8)), stream()),
      kInvalidArgument, "shapes must be the same");
  EXPECT_EQ(there.version(), 0);
  if (device().kind() != DeviceKind::kHost) {
    FERRY_EXPECT_ERROR(Storage::WrapPinned(pageable.data(), 64, device()),
                       kInvalidArgument, "include pageable");
  }
}

TEST_P(TransferEngineTest, UnderCaptureTransfersAreRefusedAndFreesPutOff) {
  if (device().kind() == DeviceKind::kHost) GTEST_SKIP() << "no capture";
  const Bytes bytes = SeededBytes(256, 6);
  const Tensor src = Upload(*engine_, stream(), bytes);
  const Tensor dst = Tensor::Bytes(OnDevice(256));
  const Storage host = Pinned(Bytes(256));
  Storage in_flight = OnDevice(256);
  FERRY_ASSERT_OK(engine_->Bulk({{&in_flight, 0, &host, 0, 256}}, Now()));
  const Replay replay = ValueOrDie(CaptureGraph(stream(), [&] {
    FERRY_EXPECT_ERROR(engine_->Copy(Tensor::Bytes(host), src, stream()),
                       kFailedPrecondition, "cannot be captured");
    FERRY_EXPECT_OK(engine_->Copy(dst, src, stream()));
    in_flight.Reset();
  }));
  FERRY_ASSERT_OK(replay());
  EXPECT_EQ(Read(dst.storage()), bytes);
  device().RunDeferred();
  EXPECT_LE(device().stats().allocated_bytes, 2 * Device::kAlignment);
}

TEST_P(TransferEngineTest, ATensorAbove4GiBCrossesTheLink) {
  if (device().kind() != DeviceKind::kCuda) GTEST_SKIP() << "needs 13 GiB";
  const auto engine = MakeEngine(device());
  const size_t size = 4 * kGiB + 4096;
  const Tensor first = Tensor::Bytes(OnDevice(size));
  const Tensor second = Tensor::Bytes(OnDevice(size));
  const Tensor host =
      Tensor::Bytes(ValueOrDie(engine->pinned_pool().Allocate(size)));
  FERRY_ASSERT_OK(stream().Fill(first.data(), 1, size));
  FERRY_ASSERT_OK(stream().Fill(first.data() + size - 1, 2, 1));
  FERRY_ASSERT_OK(engine->Copy(host, first, stream()));
  FERRY_ASSERT_OK(engine->Copy(second, host, stream()));
  EXPECT_EQ(Download(*engine, stream(),
                     ValueOrDie(Tensor::View(second.storage(), DType::kBytes,
                                             {2}, size - 2))),
            (Bytes{1, 2}));
}

FERRY_INSTANTIATE_DEVICE_TESTS(TransferEngineTest);

class TransferOrderingTest : public SimTest {
 protected:
  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
};

TEST_F(TransferOrderingTest, ACopyThatFailsHalfWayLeavesNothingInFlight) {
  for (const bool bulk : {true, false}) {
    uint64_t call = 1;
    for (bool failed = true; failed; ++call) {
      Storage there = ValueOrDie(engine_->allocator().Allocate(64, stream()));
      Storage host = ValueOrDie(engine_->pinned_pool().Allocate(64));
      std::byte* const address = host.data();
      const Fence ready = ValueOrDie(stream().Record());
      const std::vector<CopyRegion> regions = {{&host, 0, &there, 0, 32},
                                               {&host, 32, &there, 32, 32}};
      sim()->FailCall(call);
      failed = !(bulk ? engine_->Bulk(regions, ready)
                      : engine_->Express(regions, stream()))
                    .ok();
      sim()->FailCall(0);
      if (failed) {
        FERRY_EXPECT_OK(
            device().NoteHostAccess("reuse", Access::Write(address, 64)));
      }
    }
    EXPECT_GT(call, 2);
  }
}

TEST_F(TransferOrderingTest, APlainCopyKeepsItsPinnedBlockFromReuse) {
  const Storage there = ValueOrDie(engine_->allocator().Allocate(64, stream()));
  Storage host = ValueOrDie(engine_->pinned_pool().Allocate(64));
  const std::byte* const address = host.data();
  sim()->Stall(stream());
  FERRY_ASSERT_OK(engine_->Plain({&host, 0, &there, 0, 64}, stream()));
  host.Reset();
  EXPECT_NE(ValueOrDie(engine_->pinned_pool().Allocate(64)).data(), address);
  sim()->Resume(stream());
}

TEST_F(TransferOrderingTest, ReportsTheLinkRateAndRealWaits) {
  const size_t size = 10'000'000;
  const Storage there =
      ValueOrDie(engine_->allocator().Allocate(size, stream()));
  const Storage host = ValueOrDie(engine_->pinned_pool().Allocate(size));
  const Fence done = ValueOrDie(engine_->Bulk({{&there, 0, &host, 0, size}},
                                              ValueOrDie(stream().Record())));
  sim()->SpendStreamTime(stream(), 150'000);
  FERRY_ASSERT_OK(engine_->TimedWaitFor(stream(), done, "wait: test"));
  FERRY_ASSERT_OK(stream().Synchronize());
  EXPECT_NEAR(engine_->stats().upload.busy_ns, 200'000, 5000);
  EXPECT_NEAR(engine_->timeline().totals("wait: test").nanos, 50'000, 5000);
}

TEST_F(TransferOrderingTest, TheTrainersAllocatorIsUsedAndCounted) {
  class Arena final : public DeviceAllocator {
   public:
    explicit Arena(std::byte* next) : next_(next) {}

   private:
    absl::StatusOr<Block> AllocateBlock(size_t size,
                                        Stream& /*stream*/) override {
      return Block{std::exchange(next_, next_ + size), nullptr};
    }
    std::byte* next_;
  };
  const Storage memory =
      ValueOrDie(engine_->allocator().Allocate(64, stream()));
  TransferEngine::Options options;
  options.allocator = std::make_shared<Arena>(memory.data());
  const auto engine = MakeEngine(device(), options);
  FERRY_ASSERT_OK(engine->allocator().Allocate(16, stream()));
  EXPECT_EQ(Upload(*engine, stream(), Bytes(32)).data(), memory.data() + 16);
  EXPECT_EQ(options.allocator->stats().peak_bytes, 32);
  EXPECT_EQ(options.allocator->stats().live_bytes, 0);
}

}  // namespace
}  // namespace ferry::testing
