#include "ferry/memory/codec/host_record.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "absl/status/status.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/format.h"

namespace ferry::internal::codec {
namespace {

constexpr uint16_t kSignBit = 0x8000;
constexpr uint16_t kMagnitude = 0x7fff;
constexpr uint32_t kEachByte = 0x01010101;

// One byte of each word.
using Bytes = std::array<uint8_t, kWords>;

template <typename T>
T Load(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
void Store(uint8_t* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

// Makes a plane of bit `bit` of `count` bytes: of each 32, byte 4k + j gives
// bit 8j + k.
void PackPlane(const uint8_t* bytes, size_t count, uint32_t bit,
               uint8_t* plane) {
  for (size_t at = 0; at < count; at += 32) {
    uint32_t bits = 0;
    for (size_t k = 0; k < 8; ++k) {
      bits |= (Load<uint32_t>(bytes + at + 4 * k) >> bit & kEachByte) << k;
    }
    Store(plane + at / 8, bits);
  }
}

// Sets the bits that PackPlane read.
void MergePlane(const uint8_t* plane, size_t count, uint32_t bit,
                uint8_t* bytes) {
  for (size_t at = 0; at < count; at += 32) {
    const auto bits = Load<uint32_t>(plane + at / 8);
    for (size_t k = 0; k < 8; ++k) {
      uint8_t* four = bytes + at + 4 * k;
      Store(four, Load<uint32_t>(four) | (bits >> k & kEachByte) << bit);
    }
  }
}

// The word whose code comes at place `n` among the unary codes.
constexpr size_t CodedAt(size_t n) {
  return (n & ~size_t{7}) | (n & 1) << 2 | (n >> 1 & 3);
}

// Where 16 low bytes lie in a body, the first being that of word `word`.
constexpr size_t LowBytesAt(size_t word, size_t runs) {
  return (word % kRunWords / kUnit * runs + word / kRunWords) * kUnit;
}

constexpr uint32_t ByteOf(uint64_t table, uint32_t index) {
  return static_cast<uint32_t>(table >> (8 * index)) & 0xff;
}

// The words of a unary body less the base, and what they will take.
class UnaryEncoder {
 public:
  UnaryEncoder(const Words& words, uint32_t runs, uint32_t extra,
               const Entry& entry)
      : lengths_(LengthOfClass(entry.wide)),
        count_(size_t{runs} * kRunWords),
        runs_(runs),
        extra_(extra),
        planes_(PlaneCount(extra, entry.body)),
        upper_(UpperBits(extra, entry.body) >> 8) {
    for (size_t i = 0; i < kWords; ++i) {
      const auto word = static_cast<uint16_t>(words[i] - entry.base);
      low_[i] = static_cast<uint8_t>(word);
      high_[i] = static_cast<uint8_t>(word >> 8);
    }
    uint32_t bits = 0;
    uint32_t patches = 0;
    for (size_t i = 0; i < count_; ++i) {
      bits += Length(i);
      patches += (high_[i] & upper_) != 0 ? 1 : 0;
    }
    tail_bytes_ = TailBytes(bits, patches);
  }

  uint32_t tail_bytes() const { return tail_bytes_; }
  uint32_t size() const { return TailStart(runs_, planes_) + tail_bytes_; }

  void Write(uint8_t* body) const {
    std::memset(body, 0, size());
    for (size_t i = 0; i < count_; i += kUnit) {
      std::memcpy(body + LowBytesAt(i, runs_), &low_[i], kUnit);
    }
    for (uint32_t plane = 0; plane < planes_; ++plane) {
      PackPlane(high_.data(), count_, BitOfPlane(extra_, plane),
                body + count_ + plane * count_ / 8);
    }
    WritePatches(WriteCodes(body + TailStart(runs_, planes_)));
  }

 private:
  uint32_t Length(size_t word) const {
    return ByteOf(lengths_, high_[word] >> extra_ & 7);
  }

  uint8_t* WriteCodes(uint8_t* out) const {
    uint64_t pending = 0;
    uint32_t bits = 0;
    for (size_t n = 0; n < count_; n += 4) {
      const size_t first = CodedAt(n);
      for (const size_t word : {first, first + 4, first + 1, first + 5}) {
        const uint32_t length = Length(word);
        pending = pending << length | 1;
        bits += length;
      }
      if (bits >= 32) {
        bits -= 32;
        Store(out, static_cast<uint32_t>(pending >> bits));
        out += 4;
      }
    }
    if (bits == 0) return out;
    Store(out, static_cast<uint32_t>(pending << (32 - bits)));
    return out + 4;
  }

  // In the order of a plane's bits, as the kernel does.
  void WritePatches(uint8_t* out) const {
    for (size_t at = 0; at < count_; at += 32) {
      uint32_t any = 0;
      for (size_t k = 0; k < 32; k += 4) any |= Load<uint32_t>(&high_[at + k]);
      if ((any & upper_ * kEachByte) == 0) continue;
      for (size_t bit = 0; bit < 32; ++bit) {
        const size_t word = at + bit % 8 * 4 + bit / 8;
        const uint32_t upper = high_[word] & upper_;
        if (upper == 0) continue;
        Store(out, static_cast<uint16_t>(upper << 8 | word));
        out += 2;
      }
    }
  }

  uint64_t lengths_;
  size_t count_;
  uint32_t runs_;
  uint32_t extra_;
  uint32_t planes_;
  uint32_t upper_;
  uint32_t tail_bytes_ = 0;
  Bytes low_;
  Bytes high_;
};

Sample TakeSample(const Words& words, uint32_t extra) {
  Sample sample;
  for (size_t run = 0; run < kWords; run += kRunWords) {
    for (uint32_t n = 0; n < 16; ++n) {
      const uint32_t value =
          words[run + SampledWord(n / 2) + n % 2] & kMagnitude;
      const uint32_t exponent = value >> ExponentShift(extra);
      sample.words += value;
      sample.exponents += exponent;
      sample.squared_exponents += exponent * exponent;
      sample.nonzero += value != 0 ? 1 : 0;
    }
  }
  return sample;
}

// Writes the planes of a sparse record, and returns how many words it kept.
uint32_t DropZeros(const Words& words, Entry& entry, Record& record,
                   Words& kept) {
  entry.sparse = true;
  entry.signs_apart = std::ranges::find(words, kSignBit) != words.end();
  const uint16_t keep = entry.signs_apart ? kMagnitude : 0xffff;
  Bytes flags;
  uint32_t count = 0;
  for (size_t i = 0; i < kWords; ++i) {
    const uint32_t present = (words[i] & kMagnitude) != 0 ? 1 : 0;
    flags[i] = static_cast<uint8_t>((words[i] >> 8 & 0x80) | present);
    kept[count] = words[i] & keep;
    count += present;
  }
  PackPlane(flags.data(), kWords, 0, record.data());
  if (entry.signs_apart) {
    PackPlane(flags.data(), kWords, 7, &record[kPlaneBytes]);
  }
  return count;
}

absl::Status Malformed(const char* what) { return absl::DataLossError(what); }

// Reads `count` codes into the classes of `high`, and returns the bytes that
// they took, or 0 if the tail does not hold that many.
size_t ReadCodes(const uint8_t* tail, size_t tail_bytes, size_t count,
                 uint64_t classes, Bytes& high) {
  size_t n = 0;
  size_t start = 0;  // The bit at which the next code starts.
  for (size_t at = 0; at < tail_bytes; at += 4) {
    for (auto bits = Load<uint32_t>(tail + at); bits != 0;) {
      const auto zeros = static_cast<uint32_t>(std::countl_zero(bits));
      bits ^= 0x80000000U >> zeros;
      const size_t rank = 8 * at + zeros - start;
      if (rank > 7) return 0;
      start += rank + 1;
      high[CodedAt(n)] =
          static_cast<uint8_t>(ByteOf(classes, static_cast<uint32_t>(rank)));
      if (++n == count) return at + 4;
    }
  }
  return 0;
}

absl::Status DecodeUnary(const Entry& entry, const uint8_t* body, size_t size,
                         uint32_t runs, uint32_t extra, Words& words) {
  const size_t count = size_t{runs} * kRunWords;
  const uint32_t planes = PlaneCount(extra, entry.body);
  const size_t tail = TailStart(runs, planes);
  if (runs == 0 || size <= tail || size - tail > kMaxTailBytes) {
    return Malformed("its size does not suit a unary body");
  }
  Bytes high;
  const size_t codes = ReadCodes(body + tail, size - tail, count,
                                 ClassOfRank(entry.wide) << extra, high);
  if (codes == 0) return Malformed("a unary code is missing or too long");
  for (uint32_t plane = 0; plane < planes; ++plane) {
    MergePlane(body + count + plane * count / 8, count,
               BitOfPlane(extra, plane), high.data());
  }
  const uint32_t base = entry.base;
  for (size_t i = 0; i < count; i += kUnit) {
    std::array<uint8_t, kUnit> low;
    std::memcpy(low.data(), body + LowBytesAt(i, runs), kUnit);
    for (size_t j = 0; j < kUnit; ++j) {
      words[i + j] = static_cast<uint16_t>((high[i + j] << 8 | low[j]) + base);
    }
  }
  for (size_t at = tail + codes; at < size; at += 2) {
    const auto patch = Load<uint16_t>(body + at);
    const size_t word = patch % kWords;
    if (word >= count) return Malformed("a patch lies past the last word");
    words[word] = static_cast<uint16_t>(words[word] + patch - word);
  }
  return absl::OkStatus();
}

// Decodes a body of `count` words.
absl::Status DecodeBody(Kind kind, const Entry& entry, const Record& record,
                        uint32_t count, Words& words) {
  const uint8_t* body = record.data() + entry.prefix_bytes();
  const size_t size = entry.size - entry.prefix_bytes();
  if (IsUnary(entry.body)) {
    if (IsMask(kind)) return Malformed("a mask has a unary body");
    return DecodeUnary(entry, body, size, RunsOf(count), ExtraBits(kind),
                       words);
  }
  if (entry.body == Body::kBits) {
    if (!IsMask(kind) || entry.sparse || size != kBitsBytes) {
      return Malformed("it cannot have a body of bits");
    }
    words.fill(0);
    MergePlane(body, kRawBytes, 0, reinterpret_cast<uint8_t*>(words.data()));
    return absl::OkStatus();
  }
  if (size != RoundUpToUnit(2 * count)) {
    return Malformed("its size does not suit a raw body");
  }
  std::memcpy(words.data(), body, size);
  return absl::OkStatus();
}

}  // namespace

Entry EncodeRecord(Kind kind, bool low_halves, const Words& words,
                   Record& record) {
  uint16_t any = 0;
  for (const uint16_t word : words) any |= word;
  if (any == 0) return {};
  if (IsMask(kind) && (any & 0xfefe) == 0) {
    PackPlane(reinterpret_cast<const uint8_t*>(words.data()), kRawBytes, 0,
              record.data());
    return {.size = kBitsBytes, .body = Body::kBits};
  }

  const uint32_t extra = ExtraBits(kind);
  const Sample sample = TakeSample(words, extra);
  Entry entry;
  Words kept = words;
  const uint32_t count = WantsMask(sample.nonzero)
                             ? DropZeros(words, entry, record, kept)
                             : kWords;
  const uint32_t prefix = entry.prefix_bytes();
  const uint32_t raw_size = prefix + RoundUpToUnit(2 * count);

  if (!IsMask(kind) && !low_halves && sample.nonzero != 0) {
    Entry unary = entry;
    ChooseCode(extra, sample, unary);
    unary.body = (any & kSignBit) != 0 && !entry.signs_apart ? Body::kSigned
                                                             : Body::kUnsigned;
    std::fill(kept.begin() + count, kept.end(), Filler(extra, unary));
    const UnaryEncoder encoder(kept, RunsOf(count), extra, unary);
    unary.size = prefix + encoder.size();
    if (encoder.tail_bytes() <= kMaxTailBytes &&
        unary.size < std::min(raw_size, kRawBytes)) {
      encoder.Write(record.data() + prefix);
      return unary;
    }
  }
  if (raw_size < kRawBytes) {
    std::fill(kept.begin() + count, kept.end(), 0);
    std::memcpy(record.data() + prefix, kept.data(), raw_size - prefix);
    entry.size = raw_size;
    return entry;
  }
  std::memcpy(record.data(), words.data(), kRawBytes);
  return {.size = kRawBytes};
}

absl::Status DecodeRecord(Kind kind, const Entry& entry, const Record& record,
                          Words& words) {
  if (entry.size < entry.prefix_bytes() ||
      (entry.signs_apart && !entry.sparse) ||
      (entry.size == 0 && entry.body != Body::kRaw)) {
    return Malformed("its entry contradicts itself");
  }
  if (entry.size == 0) {
    words.fill(0);
    return absl::OkStatus();
  }
  if (!entry.sparse) return DecodeBody(kind, entry, record, kWords, words);

  Bytes flags = {};
  MergePlane(record.data(), kWords, 0, flags.data());
  uint32_t count = 0;
  for (const uint8_t flag : flags) count += flag;
  if (entry.signs_apart) {
    MergePlane(&record[kPlaneBytes], kWords, 7, flags.data());
  }
  Words kept = {};
  FERRY_RETURN_IF_ERROR(DecodeBody(kind, entry, record, count, kept));
  size_t next = 0;
  for (size_t i = 0; i < kWords; ++i) {
    const uint32_t present = flags[i] & 1;
    words[i] =
        static_cast<uint16_t>(kept[next] * present | (flags[i] & 0x80U) << 8);
    next += present;
  }
  return absl::OkStatus();
}

}  // namespace ferry::internal::codec
