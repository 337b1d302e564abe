// What the encoding and decoding kernels share. A warp works on one record in
// its own Workspace, and lane r holds run r in registers.

#ifndef FERRY_MEMORY_CODEC_WARP_CUH_
#define FERRY_MEMORY_CODEC_WARP_CUH_

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "ferry/memory/codec/format.h"

namespace ferry::internal::codec {

// Of 2, 4 and 8 warps, 4 are fastest on an H200. Shared memory and 64 registers
// both allow 8 such blocks on a multiprocessor.
inline constexpr uint32_t kWarps = 4;
inline constexpr uint32_t kThreads = kWarps * 32;
inline constexpr uint32_t kBlocksPerSm = 8;

inline constexpr uint32_t kAllLanes = 0xffffffff;
inline constexpr uint32_t kEachByte = 0x01010101;
inline constexpr uint32_t kEachWord = 0x00010001;
inline constexpr uint32_t kMagnitudes = 0x7fff7fff;
inline constexpr uint32_t kRunUnits = 2 * kRunWords / kUnit;

// A warp's shared memory.
struct Workspace {
  // A unit of padding after each run keeps the lanes in different banks.
  __device__ uint4& Unit(uint32_t unit) {
    return words[unit + unit / kRunUnits];
  }
  // Unit(32 * row + lane), with the row as a constant offset.
  __device__ uint4& RowUnit(uint32_t row, uint32_t lane) {
    return (&Unit(lane))[row * (32 + 32 / kRunUnits)];
  }
  __device__ uint4* Run(uint32_t run) { return &words[run * (kRunUnits + 1)]; }
  __device__ uint16_t& Word(uint32_t word) {
    return reinterpret_cast<uint16_t*>(words)[word + word / kRunWords * 8];
  }
  // The same memory with no padding, for moving single words.
  __device__ uint16_t* Unpadded() { return reinterpret_cast<uint16_t*>(words); }
  __device__ uint32_t* Codes() { return reinterpret_cast<uint32_t*>(tail); }
  __device__ uint16_t* Patches() { return reinterpret_cast<uint16_t*>(tail); }

  uint4 words[kRuns * (kRunUnits + 1)];
  // The decoder reads one word past the codes.
  uint4 tail[kMaxTailBytes / kUnit + 1];
};

// A run in registers, two words in each.
using Run = uint32_t[kRunWords / 2];

__device__ inline uint32_t Lane() { return threadIdx.x % 32; }

// The shuffle tells the compiler that all lanes have the same value.
__device__ inline uint32_t Warp() {
  return __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
}

// Moves the words from their unpadded places to their padded ones, or back.
template <bool kToPadded>
__device__ void MoveWords(Workspace& space) {
  uint4 units[8];
  __syncwarp();
#pragma unroll
  for (uint32_t row = 0; row < 8; ++row) {
    units[row] =
        kToPadded ? space.words[32 * row + Lane()] : space.RowUnit(row, Lane());
  }
  __syncwarp();
#pragma unroll
  for (uint32_t row = 0; row < 8; ++row) {
    (kToPadded ? space.RowUnit(row, Lane()) : space.words[32 * row + Lane()]) =
        units[row];
  }
  __syncwarp();
}

__device__ inline void LoadRun(Workspace& space, Run& run) {
#pragma unroll
  for (uint32_t i = 0; i < kRunUnits; ++i) {
    const uint4 unit = space.Run(Lane())[i];
    run[4 * i] = unit.x;
    run[4 * i + 1] = unit.y;
    run[4 * i + 2] = unit.z;
    run[4 * i + 3] = unit.w;
  }
}

__device__ inline void StoreRun(const Run& run, Workspace& space) {
#pragma unroll
  for (uint32_t i = 0; i < kRunUnits; ++i) {
    space.Run(Lane())[i] = {run[4 * i], run[4 * i + 1], run[4 * i + 2],
                            run[4 * i + 3]};
  }
}

// The bit of a lane's part of a plane that stands for word `word` of its run.
__device__ inline uint32_t PlaneBit(const uint32_t (&plane)[2], uint32_t word) {
  return plane[word / 32] & 1U << (word % 4 * 8 + word % 32 / 4);
}

// Moves bit `from` of each byte to bit `to`, and clears the others.
__device__ inline uint32_t MoveBit(uint32_t bytes, uint32_t from, uint32_t to) {
  return (from > to ? bytes >> (from - to) : bytes << (to - from)) & kEachByte
                                                                         << to;
}

// Looks the low four nibbles of `indices`, each below 8, up in 8 bytes.
__device__ inline uint32_t LookUp(uint64_t table, uint32_t indices) {
  uint32_t bytes;
  // Unlike __byte_perm, this does not mask the indices first.
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(bytes)
      : "r"(static_cast<uint32_t>(table)),
        "r"(static_cast<uint32_t>(table >> 32)), "r"(indices));
  return bytes;
}

// The sum over this lane and those before it.
__device__ inline uint32_t SumThroughLane(uint32_t value) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    const uint32_t other = __shfl_up_sync(kAllLanes, value, distance);
    if (Lane() >= distance) value += other;
  }
  return value;
}

__device__ inline uint32_t OfLastLane(uint32_t value) {
  return __shfl_sync(kAllLanes, value, 31);
}

__device__ inline uint32_t SumOfLanes(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  return OfLastLane(SumThroughLane(value));
#endif
}

// Steps through words of shared memory with two predicated instructions each.
// From C++ the compiler makes twice as many.
class WordCursor {
 public:
  __device__ explicit WordCursor(uint16_t* first)
      : address_(__cvta_generic_to_shared(first)) {}

  __device__ void PutIf(uint32_t condition, uint32_t word) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0;"
        "  @p st.shared.u16 [%0], %2; @p add.u32 %0, %0, 2; }"
        : "+r"(address_)
        : "r"(condition), "r"(word)
        : "memory");
  }

  // The next word, or zero.
  __device__ uint32_t TakeIf(uint32_t condition) {
    uint32_t word = 0;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %2, 0;"
        "  @p ld.shared.u16 %1, [%0]; @p add.u32 %0, %0, 2; }"
        : "+r"(address_), "+r"(word)
        : "r"(condition)
        : "memory");
    return word;
  }

 private:
  uint32_t address_;
};

// The bytes of one record, which may run from the primary into the spill.
template <typename Byte>
class RecordBytes {
 public:
  template <typename AnyJob>
  __device__ RecordBytes(const AnyJob& job, uint64_t offset)
      : primary_(job.primary + offset),
        overflow_(job.overflow + static_cast<int64_t>(offset - job.capacity)),
        room_(offset < job.capacity
                  ? min(job.capacity - offset, uint64_t{kRawBytes})
                  : 0) {}

  // `T` lies within one unit.
  template <typename T>
  __device__ T* At(uint32_t offset) const {
    return reinterpret_cast<T*>((offset < room_ ? primary_ : overflow_) +
                                offset);
  }

 private:
  Byte* primary_;
  Byte* overflow_;
  uint32_t room_;
};

// Which record a warp has, and where its tile lies in the plain data.
template <Kind kKind>
struct Place {
  static constexpr uint32_t kParts = RecordsInTile(kKind);
  static constexpr uint32_t kTileBytes = kParts * kRawBytes;

  // Blocks go from the end of the data to its start. The end is what the last
  // kernel left in the cache, and the start is what the next will want first.
  template <typename AnyJob>
  __device__ Place(const AnyJob& job, uint32_t warp)
      : record((gridDim.x - 1 - blockIdx.x) * kWarps + warp),
        part(warp % kParts),
        start(uint64_t{record / kParts} * kTileBytes),
        size(start < job.plain_size
                 ? min(job.plain_size - start, uint64_t{kTileBytes})
                 : 0),
        whole_units(size == kTileBytes &&
                    reinterpret_cast<uintptr_t>(job.plain) % kUnit == 0) {}

  // Where the low byte of one of the record's words lies in the tile.
  __device__ uint32_t ByteOf(uint32_t word) const {
    return 2 * (word * kParts + (kParts - 1 - part));
  }

  // Orders the shared memory of the warps that have this tile.
  __device__ static void Sync() {
    if constexpr (kParts == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  uint32_t record;
  uint32_t part;
  uint64_t start;
  uint32_t size;  // 0 for the idle warps of the last block.
  bool whole_units;
};

inline uint32_t BlockCount(Kind kind, uint64_t size) {
  return static_cast<uint32_t>((RecordCount(kind, size) + kWarps - 1) / kWarps);
}

}  // namespace ferry::internal::codec

#endif  // FERRY_MEMORY_CODEC_WARP_CUH_
