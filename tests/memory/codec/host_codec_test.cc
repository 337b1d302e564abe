#include "ferry/memory/codec/host_codec.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "ferry/memory/dtype.h"
#include "ferry/tests/memory/codec/samples.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

constexpr DType kBf16 = DType::kBFloat16;

// These are from docs/codec.md, so that the tests also hold the format still.
constexpr size_t kFirstEntry = 32;
constexpr size_t kOnlyRecord = 48;
constexpr uint64_t kUnitOfSize = uint64_t{1} << 36;
constexpr uint64_t kBitsBody = uint64_t{1} << 45;
constexpr uint64_t kUnsignedBody = uint64_t{2} << 45;
constexpr uint64_t kSignedBody = uint64_t{3} << 45;
constexpr uint64_t kSparse = uint64_t{1} << 47;
constexpr uint64_t kSignsApart = uint64_t{1} << 48;

template <typename T>
void Put(Bytes& bytes, size_t at, T value) {
  std::memcpy(&bytes.at(at), &value, sizeof(value));
}

// Coded bfloat16 data of one tile, whose record is `units` units of zeros.
Bytes OneRecord(uint64_t flags, size_t units) {
  Bytes coded(kOnlyRecord + 16 * units);
  std::memcpy(coded.data(), "FRYC\1\1", 6);
  Put<uint64_t>(coded, 8, 4096);
  Put<uint64_t>(coded, 16, coded.size());
  Put(coded, kFirstEntry, flags | units * kUnitOfSize);
  return coded;
}

absl::Status DecodeTile(const Bytes& coded) {
  Bytes plain(4096);
  return DecodeOnHost(coded, absl::MakeSpan(plain));
}

// Returns the coded size.
size_t ExpectRoundTrip(DType dtype, const Bytes& plain) {
  const Bytes coded = Coded(dtype, plain);
  Bytes back(plain.size(), std::byte{0xa5});
  FERRY_EXPECT_OK(DecodeOnHost(coded, absl::MakeSpan(back)));
  EXPECT_TRUE(back == plain) << DTypeName(dtype) << ", " << plain.size();
  return coded.size();
}

TEST(HostCodecTest, ShrinksEachKindOfData) {
  constexpr size_t kSize = 1 << 17;
  for (const Sample& sample : Samples()) {
    SCOPED_TRACE(sample.name);
    const size_t coded = ExpectRoundTrip(
        sample.dtype, MakeData(sample.dtype, sample.pattern, kSize));
    EXPECT_GE(kSize / static_cast<double>(coded), sample.least_ratio);
  }
}

TEST(HostCodecTest, EveryBitPatternSurvivesAmongOrdinaryValues) {
  for (const DType dtype : {kBf16, DType::kFloat16}) {
    const Bytes tile = MakeData(dtype, Pattern::kGaussian, 4096);
    Bytes plain;
    for (size_t bits = 0; bits < 0x10000; ++bits) {
      if (bits % 128 == 0) plain.insert(plain.end(), tile.begin(), tile.end());
      Put(plain, 32 * bits + 2 * (bits % 2 + 2), static_cast<uint16_t>(bits));
    }
    // Smaller, so it was not by storing the tiles raw.
    EXPECT_LT(ExpectRoundTrip(dtype, plain), plain.size());
  }
}

TEST(HostCodecTest, MixedDataOfAnyLengthSurvives) {
  uint64_t seed = 0;
  for (const DType dtype :
       {kBf16, DType::kFloat16, DType::kFloat32, DType::kBool, DType::kUInt8}) {
    for (const size_t size :
         {0, 1, 2, 3, 127, 4095, 4096, 4097, 8191, 8194, 150001}) {
      ExpectRoundTrip(dtype,
                      MakeData(dtype, Pattern::kPatchwork, size, ++seed));
    }
  }
}

TEST(HostCodecTest, NegativeZerosSurviveAlone) {
  Bytes plain(4096);
  for (size_t at = 0; at < plain.size(); at += 6) {
    Put<uint16_t>(plain, at, 0x8000);
  }
  EXPECT_EQ(ExpectRoundTrip(kBf16, plain), kOnlyRecord + 512);
}

TEST(HostCodecTest, SizesBoundTheCodedSize) {
  constexpr size_t kSize = 1 << 16;
  for (const DType dtype : {kBf16, DType::kFloat16, DType::kFloat32}) {
    const auto size_of = [&](Pattern pattern) {
      return Coded(dtype, MakeData(dtype, pattern, kSize)).size();
    };
    EXPECT_EQ(size_of(Pattern::kZeros), MinCapacity(dtype, kSize));
    EXPECT_EQ(size_of(Pattern::kNoise), MaxCodedSize(dtype, kSize));
    EXPECT_LE(size_of(Pattern::kGaussian), GuessCodedSize(dtype, kSize));
    EXPECT_LT(GuessCodedSize(dtype, kSize), kSize);
    EXPECT_EQ(SpillSize(dtype, kSize, 2 * kSize), 16);
    EXPECT_EQ(SpillSize(dtype, kSize, 1007),
              16 + MaxCodedSize(dtype, kSize) - 992);
  }
  EXPECT_EQ(MaxCodedSize(kBf16, kMaxCodableSize),
            32 + kMaxCodableSize + kMaxCodableSize / 512);
}

TEST(HostCodecTest, DecodesARecordBuiltFromTheSpecification) {
  // Words 1 and 4 are present; the run is 64 low bytes, signs, codes, patches.
  Bytes coded = OneRecord(kSparse | kSignedBody | uint64_t{0x3a00 / 32} << 53,
                          16 + 5 + 1);
  Put<uint32_t>(coded, kOnlyRecord, 1 << 8 | 1 << 1);
  const size_t body = kOnlyRecord + 256;
  Put<uint16_t>(coded, body, 0x3412);
  Put<uint32_t>(coded, body + 64, 1 << 8);
  // Word 0 has rank 0, word 4 rank 0, word 1 rank 3, and the rest rank 0.
  Put<uint32_t>(coded, body + 80, 0b110001U << 26 | 0x03ffffff);
  Put<uint32_t>(coded, body + 84, 0xffffffff);
  Put<uint32_t>(coded, body + 88, 0xe0000000);
  Put<uint16_t>(coded, body + 92, 0x0800);

  std::vector<uint16_t> words(2048, 1);
  FERRY_ASSERT_OK(
      DecodeOnHost(coded, {reinterpret_cast<std::byte*>(words.data()), 4096}));
  std::vector<uint16_t> expected(2048);
  expected[1] = 0x3a00 + 0x0512 + 0x0800;
  expected[4] = 0x3a00 + 0x8634;
  EXPECT_EQ(words, expected);

  coded[kFirstEntry + 6] |= std::byte{2};  // Bit 49: the wide code.
  FERRY_ASSERT_OK(
      DecodeOnHost(coded, {reinterpret_cast<std::byte*>(words.data()), 4096}));
  expected[1] = 0x3a00 + 0x0412 + 0x0800;
  expected[4] = 0x3a00 + 0x8234;
  EXPECT_EQ(words, expected);
}

TEST(HostCodecTest, RefusesBadArguments) {
  const Bytes plain(100);
  Bytes room(MaxCodedSize(kBf16, plain.size()) - 1);
  EXPECT_FALSE(IsCodable(DType::kInt64));
  FERRY_EXPECT_ERROR(EncodeOnHost(DType::kInt64, plain, absl::MakeSpan(room)),
                     kInvalidArgument, "does not take int64");
  FERRY_EXPECT_ERROR(EncodeOnHost(kBf16, plain, absl::MakeSpan(room)),
                     kInvalidArgument, "MaxCodedSize");
  FERRY_EXPECT_ERROR(DecodeTile(Coded(kBf16, plain)), kInvalidArgument,
                     "holds 100 bytes");
}

TEST(HostCodecTest, RefusesDamagedHeaders) {
  const Bytes good = OneRecord(0, 256);
  FERRY_ASSERT_OK_AND_ASSIGN(const CodedInfo info, InspectCoded(good));
  EXPECT_EQ(info.dtype, kBf16);
  EXPECT_EQ(info.plain_size, 4096);
  EXPECT_EQ(info.coded_size, good.size());

  FERRY_EXPECT_ERROR(InspectCoded({good.data(), 31}), kDataLoss, "only 31");
  FERRY_EXPECT_ERROR(InspectCoded({good.data(), 64}), kDataLoss, "cut short");
  const auto with_byte = [&](size_t at, uint8_t value) {
    Bytes coded = good;
    Put(coded, at, value);
    return InspectCoded(coded);
  };
  FERRY_EXPECT_ERROR(with_byte(0, 'G'), kDataLoss, "not compressed data");
  FERRY_EXPECT_ERROR(with_byte(4, 2), kDataLoss, "version 2");
  for (const size_t at : {5, 6, 12, 15, 16, 23, 24}) {
    FERRY_EXPECT_ERROR(with_byte(at, 0xff), kDataLoss, "damaged") << at;
  }
}

TEST(HostCodecTest, RefusesDamagedRecords) {
  const auto refuses = [](const Bytes& coded, const char* why) {
    FERRY_EXPECT_ERROR(DecodeTile(coded), kDataLoss, why);
  };
  refuses(OneRecord(uint64_t{1} << 50, 256), "not valid");
  refuses(OneRecord(256 * kUnitOfSize, 1), "not valid");
  refuses(OneRecord(1, 256), "past the compressed size");
  refuses(OneRecord(kSignsApart, 256), "contradicts");
  refuses(OneRecord(kSparse, 15), "contradicts");
  refuses(OneRecord(0, 255), "raw body");
  refuses(OneRecord(kBitsBody, 32), "body of bits");
  refuses(OneRecord(kUnsignedBody, 128), "unary body");
  refuses(OneRecord(kUnsignedBody, 256), "unary body");
  refuses(OneRecord(kUnsignedBody, 160), "unary code");

  // Thousands of codes for no words.
  Bytes coded = OneRecord(kSparse | kUnsignedBody, 16 + 80);
  std::memset(&coded[kOnlyRecord + 256], 0xff, 1280);
  refuses(coded, "unary body");

  // One run, and patches of word 2047.
  coded = OneRecord(kSparse | kUnsignedBody, 16 + 5);
  Put<uint8_t>(coded, kOnlyRecord, 1);
  std::memset(&coded[kOnlyRecord + 256], 0xff, 80);
  refuses(coded, "patch");
}

}  // namespace
}  // namespace ferry::testing
