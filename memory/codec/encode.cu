#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ferry/memory/codec/format.h"
#include "ferry/memory/codec/job.h"
#include "ferry/memory/codec/kernels.h"
#include "ferry/memory/codec/warp.cuh"

namespace ferry::internal::codec {
namespace {

// The cursor counts blocks above this bit, and units below it.
constexpr int kCursorShift = 36;

// Reads a warp's own words from any address, with zeros past the end.
template <Kind kKind>
__device__ void GatherWords(const EncodeJob& job, const Place<kKind>& place,
                            Workspace& space) {
  const auto* tile = reinterpret_cast<const uint8_t*>(job.plain) + place.start;
#pragma unroll 8
  for (uint32_t row = 0; row < kWords / 32; ++row) {
    const uint32_t word = 32 * row + Lane();
    const uint32_t at = place.ByteOf(word);
    const uint32_t low = at < place.size ? __ldg(tile + at) : 0;
    const uint32_t high = at + 1 < place.size ? __ldg(tile + at + 1) : 0;
    space.Word(word) = low | high << 8;
  }
}

// `spaces` starts at the workspace of the tile's first record.
template <Kind kKind>
__device__ void LoadTile(const EncodeJob& job, const Place<kKind>& place,
                         Workspace* spaces) {
  const uint4* units =
      reinterpret_cast<const uint4*>(job.plain + place.start) + Lane();
  if (!place.whole_units) {
    GatherWords(job, place, spaces[place.part]);
  } else if constexpr (kKind == Kind::kFloat32) {
    // Each of the two warps splits half of the tile for both.
    uint4 floats[8];
#pragma unroll
    for (uint32_t row = 0; row < 8; ++row) {
      floats[row] = __ldcs(units + 256 * place.part + 32 * row);
    }
#pragma unroll
    for (uint32_t row = 0; row < 8; ++row) {
      const uint4 f = floats[row];
      const uint32_t word = 1024 * place.part + 128 * row + 4 * Lane();
      reinterpret_cast<uint2&>(spaces[0].Word(word)) = {
          __byte_perm(f.x, f.y, 0x7632), __byte_perm(f.z, f.w, 0x7632)};
      reinterpret_cast<uint2&>(spaces[1].Word(word)) = {
          __byte_perm(f.x, f.y, 0x5410), __byte_perm(f.z, f.w, 0x5410)};
    }
  } else {
#pragma unroll
    for (uint32_t row = 0; row < 8; ++row) {
      __pipeline_memcpy_async(&spaces->RowUnit(row, Lane()), units + 32 * row,
                              kUnit);
    }
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }
  place.Sync();
}

// One lane's share of encoding a record: Plan, then Pack, then Write.
template <Kind kKind>
class Encoder {
 public:
  __device__ explicit Encoder(Workspace& space) : space_(space) {}

  // Chooses as EncodeRecord does on the host, and returns the record's size.
  __device__ uint32_t Plan(const EncodeJob& job, const Place<kKind>& place) {
    Run run;
    LoadRun(space_, run);
    uint32_t any = 0;
#pragma unroll
    for (const uint32_t pair : run) any |= pair;
    if (!__any_sync(kAllLanes, any != 0)) return 0;
    if (IsMask(kKind) && !__any_sync(kAllLanes, (any & ~kEachByte) != 0)) {
      PlanBits(run);
      return entry_.size;
    }

    const Sample sample = TakeSample(run);
    const bool unary = !IsMask(kKind) && place.part == 0 && sample.nonzero != 0;
    if (unary) ChooseCode(kExtra, sample, entry_);
    const bool negative = __any_sync(kAllLanes, (any & ~kMagnitudes) != 0);
    // The steps below each load the run again, which keeps it out of the
    // registers in between.
    __syncwarp();
    const uint32_t count = WantsMask(sample.nonzero) ? DropZeros() : kWords;
    const uint32_t raw_size = entry_.prefix_bytes() + RoundUpToUnit(2 * count);

    if (unary) {
      entry_.body =
          negative && !entry_.signs_apart ? Body::kSigned : Body::kUnsigned;
      if (entry_.sparse) FillLastRun(count, Filler(kExtra, entry_));
      runs_ = RunsOf(count);
      PlanUnary();
      if (tail_bytes_ <= kMaxTailBytes &&
          entry_.size < min(raw_size, kRawBytes)) {
        return entry_.size;
      }
    }
    entry_.base = 0;
    entry_.wide = false;
    entry_.body = Body::kRaw;
    entry_.size = raw_size;
    __syncwarp();
    if (raw_size < kRawBytes) {
      FillLastRun(count, 0);
    } else if (entry_.sparse) {
      entry_ = {.size = kRawBytes};
      GatherWords(job, place, space_);
    }
    return entry_.size;
  }

  // Builds the tail in shared memory.
  __device__ void Pack() {
    if (IsMask(kKind) || !IsUnary(entry_.body)) return;
    const uint32_t code_words = (totals_ % 0x10000 + 31) / 32;
    // The padding, and a last word of codes that no lane completes.
    if (Lane() == 0) {
      space_.tail[tail_bytes_ / kUnit - 1] = {};
      space_.Codes()[code_words - 1] = 0;
    }
    __syncwarp();

    // The lane that completes a word stores it. The lane before it may have
    // begun that word, and adds its part afterwards.
    uint32_t at = before_ % 0x10000;
    uint32_t* word = space_.Codes() + at / 32;
    uint32_t pending = 0;
    if (Lane() < runs_) {
#pragma unroll
      for (const uint32_t lengths : lengths_) {
        uint32_t codes = __funnelshift_r(0, 1, lengths >> 24);
        codes = __funnelshift_r(codes, 1, lengths >> 16);
        codes = __funnelshift_r(codes, 1, lengths >> 8);
        codes = __funnelshift_r(codes, 1, lengths);
        const uint32_t end = __dp4a(lengths, kEachByte, at);
        pending |= __funnelshift_r(codes, 0, at);
        if (((at ^ end) & 32) != 0) {
          *word++ = pending;
          pending = __funnelshift_r(0, codes, at);
        }
        at = end;
      }
      PackPatches(space_.Patches() + 2 * code_words + before_ / 0x10000);
    }
    __syncwarp();
    if (pending != 0) *word |= pending;
  }

  // Returns the packed entry. `offset` counts from `start`.
  __device__ uint64_t Write(const EncodeJob& job, uint64_t start,
                            uint64_t offset) {
    entry_.offset = offset;
    const RecordBytes<std::byte> out(job, start + offset);
    if (entry_.sparse) *out.At<uint2>(8 * Lane()) = {Planes().x, Planes().y};
    if (entry_.signs_apart) {
      *out.At<uint2>(kPlaneBytes + 8 * Lane()) = {Planes().z, Planes().w};
    }
    const uint32_t body = entry_.prefix_bytes();
    if (IsMask(kKind) && entry_.body == Body::kBits) {
      *out.At<uint4>(kUnit * Lane()) = LowUnit(0);
    } else if (!IsMask(kKind) && IsUnary(entry_.body)) {
      WriteUnary(out, body);
    } else if (entry_.size != 0) {
#pragma unroll
      for (uint32_t row = 0; row < 8; ++row) {
        const uint32_t at = body + kUnit * (32 * row + Lane());
        if (at < entry_.size) *out.At<uint4>(at) = space_.RowUnit(row, Lane());
      }
    }
    return entry_.Pack();
  }

 private:
  static constexpr uint32_t kExtra = ExtraBits(kKind);

  // A sparse record's planes wait in the padding after the lane's run.
  __device__ uint4& Planes() { return space_.Run(Lane())[kRunUnits]; }

  __device__ uint4 LowUnit(uint32_t i) const {
    return {low_[4 * i], low_[4 * i + 1], low_[4 * i + 2], low_[4 * i + 3]};
  }

  __device__ static Sample TakeSample(const Run& run) {
    Sample mine;
#pragma unroll
    for (uint32_t eighth = 0; eighth < 8; ++eighth) {
      const uint32_t pair = run[SampledWord(eighth) / 2] & kMagnitudes;
      const uint32_t exponents =
          pair >> ExponentShift(kExtra) & (0xff >> kExtra) * kEachWord;
      mine.nonzero = __dp4a(__vminu2(pair, kEachWord), kEachByte, mine.nonzero);
      mine.words = __dp2a_lo(pair, kEachByte, mine.words);
      mine.exponents = __dp4a(exponents, kEachByte, mine.exponents);
      mine.squared_exponents =
          __dp4a(exponents, exponents, mine.squared_exponents);
    }
    return {SumOfLanes(mine.nonzero), SumOfLanes(mine.words),
            SumOfLanes(mine.exponents), SumOfLanes(mine.squared_exponents)};
  }

  __device__ void PlanBits(const Run& run) {
    entry_ = {.size = kBitsBytes, .body = Body::kBits};
#pragma unroll
    for (uint32_t i = 0; i < kRunWords / 2; ++i) {
      low_[i / 8] = (i % 8 == 0 ? 0 : low_[i / 8]) + (run[i] << i % 8);
    }
  }

  // Moves the words that are not zero to the front, and counts them.
  __device__ uint32_t DropZeros() {
    uint32_t present[2] = {};
    uint32_t signs[2] = {};
    Run run;
    LoadRun(space_, run);
#pragma unroll
    for (uint32_t i = 0; i < kRunWords / 4; ++i) {
      // The top bit of each word is set if its magnitude is not zero.
      const uint32_t a = (run[2 * i] & kMagnitudes) + kMagnitudes;
      const uint32_t b = (run[2 * i + 1] & kMagnitudes) + kMagnitudes;
      present[i / 8] |= MoveBit(__byte_perm(a, b, 0x7531), 7, i % 8);
      signs[i / 8] |=
          MoveBit(__byte_perm(run[2 * i], run[2 * i + 1], 0x7531), 7, i % 8);
    }
    entry_.sparse = true;
    entry_.signs_apart = __any_sync(
        kAllLanes, ((signs[0] & ~present[0]) | (signs[1] & ~present[1])) != 0);
    const uint32_t keep = entry_.signs_apart ? kMagnitudes : ~0U;
    const uint32_t mine = __popc(present[0]) + __popc(present[1]);
    const uint32_t through = SumThroughLane(mine);
    __syncwarp();
    LoadRun(space_, run);
    __syncwarp();
    WordCursor next(space_.Unpadded() + (through - mine));
#pragma unroll
    for (uint32_t word = 0; word < kRunWords; ++word) {
      next.PutIf(PlaneBit(present, word),
                 (run[word / 2] & keep) >> (word % 2 * 16));
    }
    MoveWords</*kToPadded=*/true>(space_);
    Planes() = {present[0], present[1], signs[0], signs[1]};
    return OfLastLane(through);
  }

  __device__ void FillLastRun(uint32_t count, uint32_t value) {
#pragma unroll 1
    for (uint32_t word = count + Lane(); word < RunsOf(count) * kRunWords;
         word += 32) {
      space_.Word(word) = value;
    }
    __syncwarp();
  }

  __device__ void PlanUnary() {
    Run run;
    LoadRun(space_, run);
    constexpr uint32_t kUpper =
        (UpperBits(kExtra, Body::kSigned) >> 8) * kEachByte;
    const uint32_t minus_base = (0x10000 - entry_.base) % 0x10000 * kEachWord;
    const uint64_t length_of_class = LengthOfClass(entry_.wide);
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t i = 0; i < kRunWords / 4; i += 2) {
      uint32_t high[2];
#pragma unroll
      for (uint32_t j = i; j < i + 2; ++j) {
        const uint32_t a = __vadd2(run[2 * j], minus_base);
        const uint32_t b = __vadd2(run[2 * j + 1], minus_base);
        const uint32_t bytes = high[j - i] = __byte_perm(a, b, 0x7531);
        low_[j] = __byte_perm(a, b, 0x6420);
#pragma unroll
        for (uint32_t plane = 0; plane <= kExtra; ++plane) {
          planes_[plane][j / 8] |=
              MoveBit(bytes, BitOfPlane(kExtra, plane), j % 8);
        }
        patched_[j / 8] |= MoveBit((bytes & kUpper) + kUpper, 7, j % 8);
      }
      const uint32_t classes = (high[0] >> kExtra & 0x07070707) |
                               (high[1] << (4 - kExtra) & 0x70707070);
      lengths_[i] = LookUp(length_of_class, classes);
      lengths_[i + 1] = LookUp(length_of_class, classes >> 16);
      bits = __dp4a(lengths_[i], kEachByte, bits);
      bits = __dp4a(lengths_[i + 1], kEachByte, bits);
    }
    if (entry_.body == Body::kUnsigned) {
      patched_[0] |= planes_[kExtra][0];
      patched_[1] |= planes_[kExtra][1];
    }
    const uint32_t patches = __popc(patched_[0]) + __popc(patched_[1]);
    const uint32_t mine = Lane() < runs_ ? patches * 0x10000 + bits : 0;
    const uint32_t through = SumThroughLane(mine);
    before_ = through - mine;
    totals_ = OfLastLane(through);
    tail_bytes_ = TailBytes(totals_ % 0x10000, totals_ / 0x10000);
    entry_.size = entry_.prefix_bytes() +
                  TailStart(runs_, PlaneCount(kExtra, entry_.body)) +
                  tail_bytes_;
  }

  __device__ void PackPatches(uint16_t* out) {
    const uint32_t upper = UpperBits(kExtra, entry_.body);
    const auto* words = reinterpret_cast<const uint16_t*>(space_.Run(Lane()));
#pragma unroll
    for (uint32_t half = 0; half < 2; ++half) {
#pragma unroll 1
      for (uint32_t left = patched_[half]; left != 0; left &= left - 1) {
        const uint32_t bit = __ffs(left) - 1;
        const uint32_t word = 32 * half + bit % 8 * 4 + bit / 8;
        *out++ =
            ((words[word] - entry_.base) & upper) | (kRunWords * Lane() + word);
      }
    }
  }

  __device__ void WriteUnary(const RecordBytes<std::byte>& out, uint32_t body) {
    const uint32_t planes = PlaneCount(kExtra, entry_.body);
    const uint32_t first_plane = body + runs_ * kRunWords;
    if (Lane() < runs_) {
#pragma unroll
      for (uint32_t i = 0; i < 4; ++i) {
        *out.At<uint4>(body + kUnit * (i * runs_ + Lane())) = LowUnit(i);
      }
#pragma unroll
      for (uint32_t plane = 0; plane <= kExtra; ++plane) {
        if (plane < planes) {
          *out.At<uint2>(first_plane + 8 * (plane * runs_ + Lane())) = {
              planes_[plane][0], planes_[plane][1]};
        }
      }
    } else if (Lane() == runs_ && planes * runs_ % 2 != 0) {
      *out.At<uint2>(first_plane + 8 * planes * runs_) = {0, 0};
    }
    const uint32_t tail = entry_.size - tail_bytes_;
#pragma unroll 1
    for (uint32_t at = kUnit * Lane(); at < tail_bytes_; at += 32 * kUnit) {
      *out.At<uint4>(tail + at) = space_.tail[at / kUnit];
    }
  }

  Workspace& space_;
  Entry entry_;

  // Of a unary body.
  uint32_t runs_;
  uint32_t tail_bytes_;
  // Patches in the high half and bits of code in the low half: those of the
  // lanes before this one, and those of all lanes.
  uint32_t before_;
  uint32_t totals_;
  uint32_t low_[kRunWords / 4];      // A body of bits uses the first four.
  uint32_t lengths_[kRunWords / 4];  // In the order of the codes.
  uint32_t planes_[kExtra + 1][2] = {};
  uint32_t patched_[2] = {};
};

template <Kind kKind>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    Encode(const EncodeJob job, uint64_t records, uint64_t* cursor,
           uint64_t* coded_size) {
  __shared__ Workspace spaces[kWarps];
  __shared__ uint32_t sizes[kWarps];
  __shared__ uint64_t block_offset;
  const uint32_t warp = Warp();
  const Place<kKind> place(job, warp);
  LoadTile(job, place, &spaces[warp - place.part]);

  Encoder<kKind> encoder(spaces[warp]);
  const uint32_t size = encoder.Plan(job, place);
  if (Lane() == 0) sizes[warp] = size;
  __syncthreads();
  uint32_t before = 0;
  uint32_t total = 0;
#pragma unroll
  for (uint32_t other = 0; other < kWarps; ++other) {
    if (other == warp) before = total;
    total += sizes[other];
  }
  // See Note [The cursor]. Packing hides the time that the claim takes.
  uint64_t claim = 0;
  if (threadIdx.x == 0) {
    claim = atomicAdd(reinterpret_cast<unsigned long long*>(cursor),
                      uint64_t{1} << kCursorShift | total / kUnit);
  }
  encoder.Pack();

  const uint64_t start = RecordsStart(records);
  auto* index = reinterpret_cast<uint64_t*>(job.primary + sizeof(Header));
  if (threadIdx.x == 0) {
    block_offset = claim % (uint64_t{1} << kCursorShift) * kUnit;
    if (claim >> kCursorShift == gridDim.x - 1) {
      const Header header = {.kind = job.kind,
                             .plain_size = job.plain_size,
                             .coded_size = start + block_offset + total};
      *reinterpret_cast<Header*>(job.primary) = header;
      if (records % 2 != 0) index[records] = 0;
      *coded_size = header.coded_size;
      *cursor = 0;
    }
  }
  __syncthreads();
  const uint64_t entry = encoder.Write(job, start, block_offset + before);
  if (Lane() == 0 && place.size != 0) index[place.record] = entry;
}

}  // namespace

cudaError_t LaunchEncode(const EncodeJob& job, uint64_t* cursor,
                         uint64_t* coded_size, cudaStream_t stream) {
  auto* kernel = job.kind == Kind::kBFloat16  ? Encode<Kind::kBFloat16>
                 : job.kind == Kind::kFloat16 ? Encode<Kind::kFloat16>
                 : job.kind == Kind::kFloat32 ? Encode<Kind::kFloat32>
                                              : Encode<Kind::kUInt8>;
  // With no data, one block still writes the header.
  const cudaLaunchConfig_t config = {
      .gridDim = std::max(BlockCount(job.kind, job.plain_size), 1U),
      .blockDim = kThreads,
      .stream = stream};
  return cudaLaunchKernelEx(&config, kernel, job,
                            RecordCount(job.kind, job.plain_size), cursor,
                            coded_size);
}

}  // namespace ferry::internal::codec
