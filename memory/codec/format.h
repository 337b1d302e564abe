// The layout of compressed data and the encoder's choices, shared by the host
// code and the kernels so that both make the same records. See docs/codec.md.

#ifndef FERRY_MEMORY_CODEC_FORMAT_H_
#define FERRY_MEMORY_CODEC_FORMAT_H_

#include <bit>
#include <cstddef>
#include <cstdint>

namespace ferry::internal::codec {

static_assert(std::endian::native == std::endian::little);

// What the values are. The numbers are part of the format.
enum class Kind : uint8_t {
  kBFloat16 = 1,
  kFloat16 = 2,
  kFloat32 = 3,
  kBool = 4,
  kUInt8 = 5,
};

constexpr bool IsMask(Kind kind) {
  return kind == Kind::kBool || kind == Kind::kUInt8;
}

// A record compresses kWords 16-bit words, which are kRuns runs of kRunWords.
// On the device a warp takes a record, and each of its lanes a run.
inline constexpr uint32_t kRuns = 32;
inline constexpr uint32_t kRunWords = 64;
inline constexpr uint32_t kWords = kRuns * kRunWords;
inline constexpr uint32_t kRawBytes = 2 * kWords;
inline constexpr uint32_t kPlaneBytes = kWords / 8;
inline constexpr uint32_t kBitsBytes = kRawBytes / 8;

// Records start at, and take, multiples of this.
inline constexpr uint32_t kUnit = 16;

// The most that a record's unary codes and patches may take together.
inline constexpr uint32_t kMaxTailBytes = 1280;

// The spill starts with the compressed size, padded to a unit.
inline constexpr size_t kSpillHeaderBytes = kUnit;

inline constexpr uint32_t kMagic = 0x43595246;  // "FRYC"
inline constexpr uint8_t kVersion = 1;

struct Header {
  uint32_t magic = kMagic;
  uint8_t version = kVersion;
  Kind kind = Kind::kBFloat16;
  uint16_t reserved = 0;
  uint64_t plain_size = 0;
  uint64_t coded_size = 0;
  // Zero once encoding has finished; see Note [The cursor].
  uint64_t cursor = 0;
};
static_assert(sizeof(Header) == 32);

// A float32 tile is two records: its high halves, then its low halves.
constexpr uint32_t RecordsInTile(Kind kind) {
  return kind == Kind::kFloat32 ? 2 : 1;
}

constexpr uint64_t RecordCount(Kind kind, uint64_t size) {
  const uint64_t tile = uint64_t{RecordsInTile(kind)} * kRawBytes;
  return (size + tile - 1) / tile * RecordsInTile(kind);
}

// Where the index ends and the records begin.
constexpr uint64_t RecordsStart(uint64_t records) {
  return sizeof(Header) + (records + 1) / 2 * kUnit;
}

constexpr uint32_t RoundUpToUnit(uint32_t bytes) {
  return (bytes + kUnit - 1) / kUnit * kUnit;
}

constexpr uint32_t RunsOf(uint32_t words) {
  return (words + kRunWords - 1) / kRunWords;
}

// How a record stores its words, or those that its mask leaves.
enum class Body : uint8_t {
  kRaw = 0,
  kBits = 1,      // Every byte is 0 or 1.
  kUnsigned = 2,  // Unary-coded exponents.
  kSigned = 3,    // The same, with a plane of sign bits.
};

constexpr bool IsUnary(Body body) { return body >= Body::kUnsigned; }

// One record's entry in the index.
struct Entry {
  static constexpr uint32_t kBaseStep = 32;
  static constexpr uint64_t kReservedBits = uint64_t{7} << 50;

  static constexpr Entry Unpack(uint64_t bits) {
    return {.offset = (bits & ((uint64_t{1} << 36) - 1)) * kUnit,
            .size = static_cast<uint32_t>(bits >> 36 & 511) * kUnit,
            .base = static_cast<uint32_t>(bits >> 53) * kBaseStep,
            .body = static_cast<Body>(bits >> 45 & 3),
            .sparse = (bits >> 47 & 1) != 0,
            .signs_apart = (bits >> 48 & 1) != 0,
            .wide = (bits >> 49 & 1) != 0};
  }

  constexpr uint64_t Pack() const {
    return offset / kUnit | uint64_t{size / kUnit} << 36 |
           static_cast<uint64_t>(body) << 45 |
           static_cast<uint64_t>(sparse) << 47 |
           static_cast<uint64_t>(signs_apart) << 48 |
           static_cast<uint64_t>(wide) << 49 | uint64_t{base / kBaseStep} << 53;
  }

  // The planes that come before the body.
  constexpr uint32_t prefix_bytes() const {
    return (sparse ? kPlaneBytes : 0) + (signs_apart ? kPlaneBytes : 0);
  }

  uint64_t offset = 0;  // From RecordsStart.
  uint32_t size = 0;    // 0: every word is zero.
  uint32_t base = 0;    // Subtracted from each word of a unary body.
  Body body = Body::kRaw;
  bool sparse = false;       // A plane marks the words that the body holds.
  bool signs_apart = false;  // A second plane has every word's top bit.
  bool wide = false;         // Which of two codes a unary body uses.
};

// A unary body splits each word, less the base, into a low byte, `extra` bits,
// a 3-bit class, and upper bits that are nearly always zero.
constexpr uint32_t ExtraBits(Kind kind) {
  return kind == Kind::kFloat16 ? 3 : 0;
}

// The bits of a word that only a patch can set.
constexpr uint32_t UpperBits(uint32_t extra, Body body) {
  return (0xf800U << extra) & (body == Body::kSigned ? 0x7fffU : 0xffffU);
}

constexpr uint32_t PlaneCount(uint32_t extra, Body body) {
  return extra + (body == Body::kSigned ? 1 : 0);
}

// The bit of each high byte that a plane holds. The signs come last.
constexpr uint32_t BitOfPlane(uint32_t extra, uint32_t plane) {
  return plane == extra ? 7 : plane;
}

// Where the unary codes start in a body: after the low bytes and the planes.
constexpr uint32_t TailStart(uint32_t runs, uint32_t planes) {
  return RoundUpToUnit(runs * (kRunWords + 8 * planes));
}

constexpr uint32_t TailBytes(uint32_t code_bits, uint32_t patches) {
  return RoundUpToUnit((code_bits + 31) / 32 * 4 + 2 * patches);
}

// Byte r is the class whose code is r zeros and a one. The narrow code suits
// Gaussian values, and the wide one their products and gated activations.
constexpr uint64_t ClassOfRank(bool wide) {
  return wide ? 0x0007'0106'0205'0304 : 0x0700'0102'0603'0405;
}

// Byte c is the length of the code of class c.
constexpr uint64_t LengthOfClass(bool wide) {
  constexpr auto kInvert = [](uint64_t classes) {
    uint64_t lengths = 0;
    for (uint64_t rank = 0; rank < 8; ++rank) {
      lengths |= (rank + 1) << (8 * (classes >> (8 * rank) & 7));
    }
    return lengths;
  };
  constexpr uint64_t kWide = kInvert(ClassOfRank(true));
  constexpr uint64_t kNarrow = kInvert(ClassOfRank(false));
  return wide ? kWide : kNarrow;
}

// The rest is the encoder's choice, which no decoder depends on.

// Of each eight words in a run, two are sampled: this one and the next.
constexpr uint32_t SampledWord(uint32_t eighth) {
  return 8 * eighth + 2 * (eighth % 4);
}
inline constexpr uint32_t kSamples = kWords / 4;

// A zero costs about 30 bits in a unary body, and a mask one bit for each word.
constexpr bool WantsMask(uint32_t nonzero_samples) {
  return nonzero_samples <= kSamples - 20;
}

// Sums over the sampled words without their signs.
struct Sample {
  uint32_t nonzero = 0;
  uint32_t words = 0;
  uint32_t exponents = 0;
  uint32_t squared_exponents = 0;
};

constexpr uint32_t ExponentShift(uint32_t extra) { return 7 + extra; }

// The first word of the class with the shortest code, less the base.
constexpr uint32_t Commonest(uint32_t extra, bool wide) {
  return static_cast<uint32_t>(ClassOfRank(wide) & 7) << (8 + extra);
}

// Sets the code and the base, from a sample that is not all zeros. A word is
// nearly a logarithm, so the peak lies a fixed distance above the mean.
constexpr void ChooseCode(uint32_t extra, const Sample& sample, Entry& entry) {
  // The exponents of Gaussian values have a variance of 2.65.
  const uint64_t count = sample.nonzero;
  const uint64_t spread = count * sample.squared_exponents -
                          uint64_t{sample.exponents} * sample.exponents;
  entry.wide = 2 * spread > 7 * count * count;
  const uint32_t base = sample.words / sample.nonzero -
                        Commonest(extra, entry.wide) -
                        (entry.wide ? 56U << extra : 0);
  entry.base = (base + Entry::kBaseStep / 2) & (0x10000 - Entry::kBaseStep);
}

// The word that fills the last run of a sparse unary body.
constexpr uint32_t Filler(uint32_t extra, const Entry& entry) {
  return (entry.base + Commonest(extra, entry.wide)) & 0xffff;
}

}  // namespace ferry::internal::codec

#endif  // FERRY_MEMORY_CODEC_FORMAT_H_
