#include "ferry/memory/codec/codec.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/codec/host_codec.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/tests/memory/codec/samples.h"
#include "ferry/tests/support/capture.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr std::byte kGuard{0xa5};
constexpr size_t kSpillHeader = 16;

// Each record's entry without its offset, then its bytes: what two encoders
// agree on, whatever order they put the records in.
Bytes InIndexOrder(const Bytes& coded) {
  const CodedInfo info = ValueOrDie(InspectCoded(coded));
  const size_t start = MinCapacity(info.dtype, info.plain_size);
  Bytes ordered(coded.data(), coded.data() + 32);
  for (size_t at = 32; at < start; at += 8) {
    uint64_t entry = 0;
    std::memcpy(&entry, &coded[at], 8);
    const std::byte* record = coded.data() + start + (entry << 28 >> 28) * 16;
    ordered.insert(ordered.end(), record, record + (entry >> 36 & 511) * 16);
    for (int shift = 36; shift < 64; shift += 8) {
      ordered.push_back(static_cast<std::byte>(entry >> shift));
    }
  }
  return ordered;
}

class CodecTest : public DeviceTest {
 protected:
  bool OnGpu() const { return device().kind() == DeviceKind::kCuda; }

  Storage Put(const Bytes& bytes) {
    return Upload(*engine_, stream(), bytes).storage();
  }
  Bytes Get(const Storage& storage) {
    return Download<std::byte>(*engine_, stream(), Tensor::Bytes(storage));
  }
  Storage Allocate(size_t size) {
    return ValueOrDie(engine_->allocator().Allocate(size, stream()));
  }
  Storage Pinned(size_t size) {
    return ValueOrDie(engine_->pinned_pool().Allocate(size));
  }
  // The first `size` bytes of `storage`, which the caller keeps.
  Storage Front(const Storage& storage, size_t size) {
    return Storage::WrapDevice(storage.data(), size, stream());
  }

  // Encodes and decodes at `offset`, checks both against the host code, and
  // checks that neither writes outside its storages.
  void Check(DType dtype, const Bytes& plain, size_t capacity,
             size_t offset = 0) {
    const size_t size = plain.size();
    const Bytes reference = Coded(dtype, plain);
    Bytes padded(offset + size + 64, kGuard);
    std::ranges::copy(plain, padded.data() + offset);
    const Storage src = Put(padded);
    const Storage room = Put(Bytes(capacity + 64, kGuard));
    const size_t spill_size = SpillSize(dtype, size, capacity);
    const Storage spill = Pinned(spill_size + 64);
    std::fill_n(spill.data(), spill.size(), kGuard);
    FERRY_ASSERT_OK(codec_.Encode({&src, offset, size, dtype},
                                  Front(room, capacity), spill, stream()));

    const Bytes primary = Get(room);
    ASSERT_EQ(ValueOrDie(Codec::ReadCodedSize(spill)), reference.size());
    const size_t kept = std::min(RoundDown(capacity, 16), reference.size());
    std::byte* overflow = spill.data() + kSpillHeader;
    std::byte* overflow_end = overflow + (reference.size() - kept);
    const auto untouched = [](std::byte byte) { return byte == kGuard; };
    EXPECT_TRUE(std::all_of(&primary[kept], &primary.back(), untouched));
    EXPECT_TRUE(
        std::all_of(overflow_end, spill.data() + spill.size(), untouched));
    Bytes coded(primary.data(), primary.data() + kept);
    coded.insert(coded.end(), overflow, overflow_end);
    Bytes back(size);
    FERRY_ASSERT_OK(DecodeOnHost(coded, absl::MakeSpan(back)));
    EXPECT_TRUE(back == plain);
    EXPECT_TRUE(InIndexOrder(coded) == InIndexOrder(reference));

    // From another address: the device's own output, then the host's.
    for (const Bytes& bytes : {coded, reference}) {
      Bytes front(bytes.data(), bytes.data() + kept);
      front.resize(capacity);
      std::copy(bytes.data() + kept, bytes.data() + bytes.size(), overflow);
      const Storage moved = Put(front);
      const Storage dst = Put(Bytes(padded.size(), kGuard));
      FERRY_ASSERT_OK(Codec::Decode({&dst, offset, size, dtype}, moved,
                                    kept < bytes.size() ? spill : Storage(),
                                    stream()));
      EXPECT_TRUE(Get(dst) == padded);
    }
  }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
  Codec codec_;
};

TEST_P(CodecTest, APrimaryOfTheCodedSizeHoldsEachKindOfData) {
  for (const Sample& sample : Samples()) {
    SCOPED_TRACE(sample.name);
    const Bytes plain =
        MakeData(sample.dtype, sample.pattern, (OnGpu() ? 200 : 20) * kKiB);
    Check(sample.dtype, plain, Coded(sample.dtype, plain).size());
  }
}

TEST_P(CodecTest, MixedDataSurvivesWithHalfOfItSpilled) {
  for (const DType dtype :
       {kBf16, DType::kFloat16, DType::kFloat32, DType::kBool}) {
    SCOPED_TRACE(DTypeName(dtype));
    const Bytes plain =
        MakeData(dtype, Pattern::kPatchwork, OnGpu() ? 2 * kMiB : 64 * kKiB);
    Check(dtype, plain, Coded(dtype, plain).size() / 2);
  }
}

TEST_P(CodecTest, AnyLengthAndAlignmentSurvives) {
  size_t turn = 0;
  for (const DType dtype : {kBf16, DType::kFloat32, DType::kUInt8}) {
    for (const size_t size : {0, 1, 2, 15, 4095, 4096, 4098, 8192, 20001}) {
      for (const size_t offset : {size_t{0}, 1 + ++turn % 15}) {
        SCOPED_TRACE(::testing::Message() << DTypeName(dtype) << ", " << size
                                          << " bytes at " << offset);
        const Pattern pattern =
            dtype == DType::kUInt8 ? Pattern::kMask : Pattern::kOutliers;
        Check(dtype, MakeData(dtype, pattern, size, turn),
              GuessCodedSize(dtype, size), offset);
      }
    }
  }
}

TEST_P(CodecTest, TheSpillMayBeginAnywhereInARecord) {
  const Bytes plain = MakeData(kBf16, Pattern::kDropout, 4096);
  for (size_t capacity = MinCapacity(kBf16, plain.size()); capacity < 3000;
       capacity += OnGpu() ? 15 : 247) {
    SCOPED_TRACE(capacity);
    Check(kBf16, plain, capacity);
  }
}

TEST_P(CodecTest, DataThatTurnsToNoiseStaysExact) {
  constexpr size_t kSize = 64 * kKiB;
  const Bytes noise = MakeData(kBf16, Pattern::kNoise, kSize);
  Check(kBf16, noise, GuessCodedSize(kBf16, kSize));
  Check(kBf16, noise, MinCapacity(kBf16, kSize));
}

TEST_P(CodecTest, NoiseWithAFewZerosIsStoredRaw) {
  for (const DType dtype : {kBf16, DType::kFloat32}) {
    Bytes plain = MakeData(dtype, Pattern::kNoise, 8192);
    // Enough zeros to try a mask, and too few to pay for it.
    std::fill_n(plain.data(), 96 * SizeOf(dtype), std::byte{0});
    EXPECT_EQ(Coded(dtype, plain).size(), MaxCodedSize(dtype, plain.size()));
    Check(dtype, plain, MaxCodedSize(dtype, plain.size()));
  }
}

TEST_P(CodecTest, WorksAbove4GiB) {
  if (!OnGpu()) GTEST_SKIP() << "takes too much of the host's memory";
  // The coded size is above 4 GiB too. No two periods start alike in a tile.
  const Bytes period = MakeData(kBf16, Pattern::kOutliers, kMiB + 2);
  const size_t size = period.size() * 7000;
  const Storage src = Allocate(size);
  const Storage first = Put(period);
  FERRY_ASSERT_OK(stream().Copy({src.data(), first.data(), period.size()}));
  for (size_t done = period.size(); done < size; done *= 2) {
    FERRY_ASSERT_OK(stream().Copy(
        {src.data() + done, src.data(), std::min(done, size - done)}));
  }
  const Storage primary = Allocate(MaxCodedSize(kBf16, size));
  const Storage spill = Pinned(SpillSize(kBf16, size, primary.size()));
  const PlainRange range = PlainRange::Of(src, kBf16);
  FERRY_ASSERT_OK(codec_.Encode(range, primary, spill, stream()));
  FERRY_ASSERT_OK(stream().Fill(src.data(), 0, size));
  FERRY_ASSERT_OK(Codec::Decode(range, primary, spill, stream()));
  for (const size_t n : {0, 1, 2047, 2048, 4095, 4096, 6000, 6999}) {
    FERRY_ASSERT_OK(stream().Copy(
        {first.data(), src.data() + n * period.size(), period.size()}));
    EXPECT_TRUE(Get(first) == period) << n;
  }
  EXPECT_GT(ValueOrDie(Codec::ReadCodedSize(spill)), 4 * kGiB);
}

TEST_P(CodecTest, OneCodecServesManyStreamsAndThreadsAtOnce) {
  const Bytes plain =
      MakeData(kBf16, Pattern::kGaussian, OnGpu() ? kMiB : 8 * kKiB);
  const size_t capacity = Coded(kBf16, plain).size();
  const auto work = [&] {
    const std::shared_ptr<Stream> own = NewStream();
    const Tensor data = Upload(*engine_, *own, plain, kBf16);
    const Storage primary =
        ValueOrDie(engine_->allocator().Allocate(capacity, *own));
    const Storage spill = Pinned(SpillSize(kBf16, plain.size(), capacity));
    for (int round = 0; round < 4; ++round) {
      FERRY_EXPECT_OK(
          codec_.Encode(PlainRange::Of(data), primary, spill, *own));
      FERRY_EXPECT_OK(own->Fill(data.data(), 0, plain.size()));
      FERRY_EXPECT_OK(
          Codec::Decode(PlainRange::Of(data), primary, spill, *own));
    }
    EXPECT_TRUE(Download<std::byte>(*engine_, *own, data) == plain);
    EXPECT_EQ(ValueOrDie(Codec::ReadCodedSize(spill)), capacity);
  };
  std::vector<std::jthread> threads(10);
  for (std::jthread& thread : threads) thread = std::jthread(work);
}

TEST_P(CodecTest, TheCodecMayGoBeforeItsWorkHasRun) {
  const Bytes plain = MakeData(kBf16, Pattern::kGaussian, 8192);
  const Storage src = Put(plain);
  const Storage dst = Allocate(src.size());
  const Storage primary = Allocate(GuessCodedSize(kBf16, src.size()));
  const Storage spill = Pinned(SpillSize(kBf16, src.size(), primary.size()));
  const uint64_t versions[] = {primary.version(), dst.version()};
  Delay(stream());
  FERRY_ASSERT_OK(
      Codec().Encode(PlainRange::Of(src, kBf16), primary, spill, stream()));
  FERRY_ASSERT_OK(
      Codec::Decode(PlainRange::Of(dst, kBf16), primary, spill, stream()));
  EXPECT_GT(primary.version(), versions[0]);
  EXPECT_GT(dst.version(), versions[1]);
  EXPECT_TRUE(Get(dst) == plain);
}

TEST_P(CodecTest, AGraphCodesWhatItFindsAtEachReplay) {
  if (device().kind() == DeviceKind::kHost) GTEST_SKIP() << "has no graphs";
  constexpr size_t kSize = 64 * kKiB;
  const Storage data = Allocate(kSize);
  const Storage primary = Put(Bytes(GuessCodedSize(kBf16, kSize), kGuard));
  const Storage spill = Pinned(SpillSize(kBf16, kSize, primary.size()));
  const PlainRange range = PlainRange::Of(data, kBf16);
  const Replay replay = ValueOrDie(CaptureGraph(stream(), [&] {
    FERRY_EXPECT_OK(Codec().Encode(range, primary, spill, stream()));
    FERRY_EXPECT_OK(stream().Fill(data.data(), 0, kSize));
    FERRY_EXPECT_OK(Codec::Decode(range, primary, spill, stream()));
  }));
  for (const Pattern pattern : {Pattern::kGaussian, Pattern::kNoise}) {
    const Bytes plain = MakeData(kBf16, pattern, kSize);
    FERRY_ASSERT_OK(engine_->CopyFromHost(Tensor::Bytes(data), plain.data(),
                                          kSize, stream()));
    FERRY_ASSERT_OK(replay());
    EXPECT_TRUE(Get(data) == plain);
    EXPECT_EQ(ValueOrDie(Codec::ReadCodedSize(spill)),
              Coded(kBf16, plain).size());
  }
}

TEST_P(CodecTest, TheCodedSizeMayGoElsewhereThanTheSpill) {
  const Bytes plain = MakeData(kBf16, Pattern::kGaussian, 8192);
  const Storage src = Put(plain);
  const PlainRange range = PlainRange::Of(src, kBf16);
  const Storage primary = Allocate(1024);
  const Storage spill = Pinned(8192);
  const auto encode = [&](const Storage& words, size_t offset) {
    const Tensor word =
        ValueOrDie(Tensor::View(words, DType::kUInt64, {}, offset));
    return codec_.Encode(range, primary, spill, stream(), word);
  };
  const Storage words = Pinned(64);
  FERRY_ASSERT_OK(encode(words, 24));
  FERRY_ASSERT_OK(Codec::Decode(range, primary, spill, stream()));
  EXPECT_TRUE(Get(src) == plain);
  EXPECT_EQ(ValueOrDie(Codec::ReadCodedSize(
                ValueOrDie(Tensor::View(words, DType::kUInt64, {}, 24)))),
            Coded(kBf16, plain).size());
  FERRY_EXPECT_ERROR(encode(words, 4), kInvalidArgument, "one aligned uint64");
  FERRY_EXPECT_ERROR(encode(Allocate(8), 0), kInvalidArgument, "device memory");
}

TEST_P(CodecTest, RefusesStoragesThatDoNotSuit) {
  const Storage src = Allocate(8192);
  const PlainRange range = PlainRange::Of(src, kBf16);
  const Storage primary = Allocate(1024);
  const Storage spill = Pinned(8192);
  const auto encode = [&](const PlainRange& r, const Storage& p,
                          const Storage& s) {
    return codec_.Encode(r, p, s, stream());
  };
  FERRY_EXPECT_ERROR(encode(PlainRange::Of(src, DType::kInt32), primary, spill),
                     kInvalidArgument, "does not take int32");
  FERRY_EXPECT_ERROR(
      encode({&src, 0, kMaxCodableSize + 1, kBf16}, primary, spill),
      kInvalidArgument, "in parts");
  FERRY_EXPECT_ERROR(encode({&src, 1, 8192, kBf16}, primary, spill),
                     kOutOfRange, "within its storage");
  FERRY_EXPECT_ERROR(encode({&src, SIZE_MAX, 2, kBf16}, primary, spill),
                     kOutOfRange, "within its storage");
  FERRY_EXPECT_ERROR(encode(PlainRange::Of(spill, kBf16), primary, spill),
                     kInvalidArgument, "must be device memory");
  FERRY_EXPECT_ERROR(encode(range, Front(primary, 47), spill), kInvalidArgument,
                     "MinCapacity");
  FERRY_EXPECT_ERROR(
      encode(range, Storage::WrapDevice(primary.data() + 8, 1000, stream()),
             spill),
      kInvalidArgument, "multiple of 16");
  FERRY_EXPECT_ERROR(encode(range, src, spill), kInvalidArgument, "overlap");
  FERRY_EXPECT_ERROR(encode(range, primary, Storage()), kInvalidArgument,
                     "SpillSize");
  FERRY_EXPECT_ERROR(encode(range, primary, src), kInvalidArgument,
                     "must be pinned memory");
  FERRY_EXPECT_ERROR(Codec::Decode(range, primary, Pinned(16), stream()),
                     kInvalidArgument, "SpillSize");
  FERRY_EXPECT_ERROR(Codec::ReadCodedSize(primary), kInvalidArgument, "spill");
}

FERRY_INSTANTIATE_DEVICE_TESTS(CodecTest);

}  // namespace
}  // namespace ferry::testing
