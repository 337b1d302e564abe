#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "ferry/memory/codec/format.h"
#include "ferry/memory/codec/job.h"
#include "ferry/memory/codec/kernels.h"
#include "ferry/memory/codec/warp.cuh"

namespace ferry::internal::codec {
namespace {

using Input = RecordBytes<const std::byte>;

// `bits` is not zero. One instruction, where __clz takes two.
__device__ uint32_t LeadingZeros(uint32_t bits) {
  uint32_t zeros;
  asm("bfind.shiftamt.u32 %0, %1;" : "=r"(zeros) : "r"(bits));
  return zeros;
}

__device__ void LoadPlane(const Input& in, uint32_t at, uint32_t (&plane)[2]) {
  const uint2 bits = __ldg(in.At<const uint2>(at + 8 * Lane()));
  plane[0] = bits.x;
  plane[1] = bits.y;
}

__device__ void AwaitCopies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncwarp();
}

// The bit at which the codes of this lane's run start. Each code has a single
// one, its last bit, so run r starts just after the one numbered 64 r.
__device__ uint32_t FindRun(Workspace& space, uint32_t runs,
                            uint32_t tail_bytes) {
  // For each run, the word in which the run before it ends, and how many of
  // that word's ones belong to that run. Whatever follows the codes makes
  // marks too, for runs that do not exist.
  auto* marks = reinterpret_cast<uint32_t*>(space.words);
  uint32_t seen = 0;
#pragma unroll 1
  for (uint32_t first = 0; first * kUnit < tail_bytes; first += 32) {
    const uint32_t unit = first + Lane();
    const uint4 bits = unit * kUnit < tail_bytes ? space.tail[unit] : uint4{};
    const int ones[4] = {__popc(bits.x), __popc(bits.y), __popc(bits.z),
                         __popc(bits.w)};
    const uint32_t mine = ones[0] + ones[1] + ones[2] + ones[3];
    const uint32_t through = seen + SumThroughLane(mine);
    uint32_t before = through - mine;
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t after = before + ones[i];
      if (((before ^ after) & kRunWords) != 0) {
        marks[after / kRunWords] = (4 * unit + i) * 64 + -before % kRunWords;
      }
      before = after;
    }
    seen = OfLastLane(through);
    if (seen >= (runs - 1) * kRunWords) break;
  }
  __syncwarp();
  uint32_t at = 0;
  if (Lane() != 0 && Lane() < runs) {
    const uint32_t mark = marks[Lane()];
    const uint32_t bits = space.Codes()[mark / 64];
    // The longest start of the word that has too few ones.
    uint32_t length = 0;
#pragma unroll
    for (uint32_t step = 16; step != 0; step /= 2) {
      const uint32_t ones = __popc(__funnelshift_l(bits, 0, length + step));
      if (ones < mark % 64) length += step;
    }
    at = mark / 64 * 32 + length + 1;
  }
  __syncwarp();
  return at;
}

// Reads eight codes from bit `at`, and returns their ranks in nibbles, in the
// order of their words.
__device__ uint32_t ReadRanks(const uint32_t* codes, uint32_t& at) {
  uint32_t ranks = 0;
#pragma unroll
  for (uint32_t half = 0; half < 2; ++half) {
    uint32_t bits = __funnelshift_l(codes[at / 32 + 1], codes[at / 32], at);
    at += 4;
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t rank = LeadingZeros(bits);
      bits = bits << 1 << rank;
      at += rank;
      ranks += rank << 4 * (2 * half + i / 2 + i % 2 * 4);
    }
  }
  return ranks;
}

template <uint32_t kExtra>
__device__ void DecodeUnary(const Entry& entry, const Input& in, uint32_t runs,
                            Workspace& space) {
  const uint32_t body = entry.prefix_bytes();
  const uint32_t plane_count = PlaneCount(kExtra, entry.body);
  const uint32_t tail = body + TailStart(runs, plane_count);
  const uint32_t tail_bytes = entry.size - tail;
#pragma unroll 1
  for (uint32_t at = kUnit * Lane(); at < tail_bytes; at += 32 * kUnit) {
    __pipeline_memcpy_async(&space.tail[at / kUnit],
                            in.At<const uint4>(tail + at), kUnit);
  }
  uint4 low[4];
  uint32_t planes[kExtra + 1][2] = {};
  if (Lane() < runs) {
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      low[i] = __ldcs(in.At<const uint4>(body + kUnit * (i * runs + Lane())));
    }
#pragma unroll
    for (uint32_t plane = 0; plane <= kExtra; ++plane) {
      if (plane < plane_count) {
        LoadPlane(in, body + runs * (kRunWords + 8 * plane), planes[plane]);
      }
    }
  }
  AwaitCopies();

  uint32_t at = FindRun(space, runs, tail_bytes);
  const uint64_t classes = ClassOfRank(entry.wide) << kExtra;
  const uint32_t base = entry.base * kEachWord;
  if (Lane() < runs) {
#pragma unroll
    for (uint32_t i = 0; i < kRunUnits; ++i) {
      const uint32_t ranks = ReadRanks(space.Codes(), at);
      const uint32_t lows[4] = {low[i / 2].x, low[i / 2].y, low[i / 2].z,
                                low[i / 2].w};
      uint32_t pairs[4];
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        const uint32_t j = 2 * i + half;
        uint32_t high = LookUp(classes, ranks >> 16 * half);
#pragma unroll
        for (uint32_t plane = 0; plane <= kExtra; ++plane) {
          high |=
              MoveBit(planes[plane][j / 8], j % 8, BitOfPlane(kExtra, plane));
        }
        pairs[2 * half] = __vadd2(__byte_perm(lows[j % 4], high, 0x5140), base);
        pairs[2 * half + 1] =
            __vadd2(__byte_perm(lows[j % 4], high, 0x7362), base);
      }
      space.Run(Lane())[i] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }
  const uint32_t code_words = (__shfl_sync(kAllLanes, at, runs - 1) + 31) / 32;
  __syncwarp();
#pragma unroll 1
  for (uint32_t i = 2 * code_words + Lane(); i < tail_bytes / 2; i += 32) {
    const uint32_t patch = space.Patches()[i];
    // Padding adds nothing, and must not race with a real patch of word 0.
    if (patch >= kWords) space.Word(patch % kWords) += patch / kWords * kWords;
  }
}

__device__ void DecodeBits(const Input& in, Workspace& space) {
  const uint4 unit = __ldg(in.At<const uint4>(kUnit * Lane()));
  const uint32_t bits[4] = {unit.x, unit.y, unit.z, unit.w};
  Run run;
#pragma unroll
  for (uint32_t i = 0; i < kRunWords / 2; ++i) {
    run[i] = MoveBit(bits[i / 8], i % 8, 0);
  }
  StoreRun(run, space);
}

__device__ void DecodeRaw(const Entry& entry, const Input& in,
                          Workspace& space) {
#pragma unroll
  for (uint32_t row = 0; row < 8; ++row) {
    const uint32_t at = entry.prefix_bytes() + kUnit * (32 * row + Lane());
    if (at < entry.size) {
      __pipeline_memcpy_async(&space.RowUnit(row, Lane()),
                              in.At<const uint4>(at), kUnit);
    }
  }
  AwaitCopies();
}

// Spreads the words at the front of the workspace out to their places. This
// lane's first is number `before`.
__device__ void RestoreZeros(const uint32_t (&present)[2],
                             const uint32_t (&signs)[2], uint32_t before,
                             Workspace& space) {
  MoveWords</*kToPadded=*/false>(space);
  WordCursor next(space.Unpadded() + before);
  Run run;
#pragma unroll
  for (uint32_t i = 0; i < kRunWords / 2; ++i) {
    const uint32_t first = next.TakeIf(PlaneBit(present, 2 * i));
    const uint32_t second = next.TakeIf(PlaneBit(present, 2 * i + 1));
    const uint32_t tops = MoveBit(signs[i / 16], i % 16 / 2, 7);
    run[i] = first + (second << 16) |
             __byte_perm(tops, 0, i % 2 == 0 ? 0x1404 : 0x3424);
  }
  __syncwarp();
  StoreRun(run, space);
}

// Leaves the record's words in `space`.
template <Kind kKind>
__device__ void DecodeRecord(const Entry& entry, const Input& in,
                             Workspace& space) {
  if (entry.size == 0) {
    const Run zeros = {};
    StoreRun(zeros, space);
    return;
  }
  uint32_t present[2] = {};
  uint32_t signs[2] = {};
  uint32_t before = 0;
  uint32_t count = kWords;
  if (entry.sparse) {
    LoadPlane(in, 0, present);
    if (entry.signs_apart) LoadPlane(in, kPlaneBytes, signs);
    const uint32_t mine = __popc(present[0]) + __popc(present[1]);
    const uint32_t through = SumThroughLane(mine);
    before = through - mine;
    count = OfLastLane(through);
  }
  if (IsMask(kKind) && entry.body == Body::kBits) {
    DecodeBits(in, space);
  } else if (!IsMask(kKind) && IsUnary(entry.body)) {
    DecodeUnary<ExtraBits(kKind)>(entry, in, RunsOf(count), space);
  } else {
    DecodeRaw(entry, in, space);
  }
  if (entry.sparse) RestoreZeros(present, signs, before, space);
}

// `spaces` starts at the workspace of the tile's first record.
template <Kind kKind>
__device__ void StoreTile(const DecodeJob& job, const Place<kKind>& place,
                          Workspace* spaces) {
  place.Sync();
  uint4* units = reinterpret_cast<uint4*>(job.plain + place.start) + Lane();
  if (!place.whole_units) {
    auto* tile = reinterpret_cast<uint8_t*>(job.plain) + place.start;
#pragma unroll 4
    for (uint32_t word = Lane(); word < kWords; word += 32) {
      const uint32_t at = place.ByteOf(word);
      const uint32_t value = spaces[place.part].Word(word);
      if (at < place.size) tile[at] = value;
      if (at + 1 < place.size) tile[at + 1] = value >> 8;
    }
  } else if constexpr (kKind == Kind::kFloat32) {
#pragma unroll
    for (uint32_t row = 0; row < 8; ++row) {
      const uint32_t word = 1024 * place.part + 128 * row + 4 * Lane();
      const uint2 high = reinterpret_cast<uint2&>(spaces[0].Word(word));
      const uint2 low = reinterpret_cast<uint2&>(spaces[1].Word(word));
      units[256 * place.part + 32 * row] = {__byte_perm(low.x, high.x, 0x5410),
                                            __byte_perm(low.x, high.x, 0x7632),
                                            __byte_perm(low.y, high.y, 0x5410),
                                            __byte_perm(low.y, high.y, 0x7632)};
    }
  } else {
#pragma unroll
    for (uint32_t row = 0; row < 8; ++row) {
      units[32 * row] = spaces->RowUnit(row, Lane());
    }
  }
}

template <Kind kKind>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    Decode(const DecodeJob job, uint64_t start) {
  __shared__ Workspace spaces[kWarps];
  const uint32_t warp = Warp();
  const Place<kKind> place(job, warp);
  if (place.size != 0) {
    const auto* index =
        reinterpret_cast<const uint64_t*>(job.primary + sizeof(Header));
    const Entry entry = Entry::Unpack(__ldg(index + place.record));
    DecodeRecord<kKind>(entry, Input(job, start + entry.offset), spaces[warp]);
  }
  StoreTile(job, place, &spaces[warp - place.part]);
}

}  // namespace

cudaError_t LaunchDecode(const DecodeJob& job, cudaStream_t stream) {
  if (job.plain_size == 0) return cudaSuccess;
  auto* kernel = job.kind == Kind::kBFloat16  ? Decode<Kind::kBFloat16>
                 : job.kind == Kind::kFloat16 ? Decode<Kind::kFloat16>
                 : job.kind == Kind::kFloat32 ? Decode<Kind::kFloat32>
                                              : Decode<Kind::kUInt8>;
  const cudaLaunchConfig_t config = {
      .gridDim = BlockCount(job.kind, job.plain_size),
      .blockDim = kThreads,
      .stream = stream};
  return cudaLaunchKernelEx(
      &config, kernel, job,
      RecordsStart(RecordCount(job.kind, job.plain_size)));
}

}  // namespace ferry::internal::codec
