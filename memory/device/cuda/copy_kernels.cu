#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

#include "ferry/memory/device/cuda/copy_kernels.h"
#include "ferry/memory/device/operations.h"

namespace ferry::internal {
namespace {

// Note [Copies beside a GEMM]
// A running GEMM leaves each multiprocessor room for about one warp of 32
// registers. A larger block waits for the GEMM to end, whatever its stream's
// priority. So a block here is one such warp, and hides PCIe latency by
// having several loads in flight for each thread.
constexpr unsigned kWarp = 32;
constexpr unsigned kLoadsInFlight = 4;
constexpr size_t kBytesPerBlock = kWarp * kLoadsInFlight * sizeof(uint4);
constexpr size_t kMaxBlocksPerCopy = size_t{1} << 14;
constexpr unsigned kMaxCopies = 128;

// Passed by value; a launch costs more the larger this is.
template <unsigned kCapacity>
struct CopyList {
  RawCopy copies[kCapacity];
  unsigned end_block[kCapacity];  // Just past each copy's last block.
};

// Block `block` of `blocks` does its share, in words that both addresses allow.
template <typename Word>
__device__ void CopyWords(const RawCopy& copy, unsigned block,
                          unsigned blocks) {
  auto* dst = static_cast<unsigned char*>(copy.dst);
  const auto* src = static_cast<const unsigned char*>(copy.src);
  const size_t head =
      min(copy.size, (0 - reinterpret_cast<uintptr_t>(dst)) % sizeof(Word));
  const size_t words = (copy.size - head) / sizeof(Word);
  if (sizeof(Word) > 1 && block == 0) {
    // The ragged ends: half of the warp for each.
    const size_t at = threadIdx.x < kWarp / 2 ? threadIdx.x
                                              : head + words * sizeof(Word) +
                                                    threadIdx.x - kWarp / 2;
    if (at < (threadIdx.x < kWarp / 2 ? head : copy.size)) dst[at] = src[at];
  }
  constexpr unsigned kTile = kWarp * kLoadsInFlight;
  const size_t first = size_t{block} * kTile + threadIdx.x;
  Word* to = reinterpret_cast<Word*>(dst + head) + first;
  const Word* from = reinterpret_cast<const Word*>(src + head) + first;
  const unsigned step = blocks * kTile;
#pragma unroll 1
  for (auto left = static_cast<int64_t>(words - first); left > 0;
       left -= step, to += step, from += step) {
    Word held[kLoadsInFlight];
#pragma unroll
    for (unsigned i = 0; i < kLoadsInFlight; ++i) {
      if (i * kWarp < left) held[i] = from[i * kWarp];
    }
#pragma unroll
    for (unsigned i = 0; i < kLoadsInFlight; ++i) {
      if (i * kWarp < left) to[i * kWarp] = held[i];
    }
  }
}

template <unsigned kCapacity>
__global__ void __maxnreg__(32)
    CopyKernel(const __grid_constant__ CopyList<kCapacity> list) {
  unsigned index = 0;
#pragma unroll
  for (unsigned half = kCapacity / 2; half > 0; half /= 2) {
    if (blockIdx.x >= list.end_block[index + half - 1]) index += half;
  }
  const unsigned begin = index == 0 ? 0 : list.end_block[index - 1];
  const unsigned block = blockIdx.x - begin;
  const unsigned blocks = list.end_block[index] - begin;
  const RawCopy& copy = list.copies[index];
  const uintptr_t skew = reinterpret_cast<uintptr_t>(copy.dst) ^
                         reinterpret_cast<uintptr_t>(copy.src);
  if (skew % 16 == 0) {
    CopyWords<uint4>(copy, block, blocks);
  } else if (skew % 8 == 0) {
    CopyWords<uint2>(copy, block, blocks);
  } else if (skew % 4 == 0) {
    CopyWords<uint32_t>(copy, block, blocks);
  } else if (skew % 2 == 0) {
    CopyWords<uint16_t>(copy, block, blocks);
  } else {
    CopyWords<uint8_t>(copy, block, blocks);
  }
}

constexpr unsigned kStridedThreads = 256;
constexpr size_t kMaxStridedBlocks = size_t{1} << 14;

// 32-bit division is several times as fast as 64-bit.
template <typename Index>
__device__ void Locate(const StridedCopy& copy, Index element, size_t& dst,
                       size_t& src) {
  for (int d = copy.rank - 1; d > 0; --d) {
    const auto extent = static_cast<Index>(copy.shape[d]);
    const Index outer = element / extent;
    const size_t position = element - outer * extent;
    dst += position * copy.dst_strides[d];
    src += position * copy.src_strides[d];
    element = outer;
  }
  dst += element * copy.dst_strides[0];
  src += element * copy.src_strides[0];
}

template <typename Word>
__global__ void StridedKernel(const __grid_constant__ StridedCopy copy,
                              size_t elements) {
  const size_t step = size_t{gridDim.x} * kStridedThreads;
  for (size_t i = size_t{blockIdx.x} * kStridedThreads + threadIdx.x;
       i < elements; i += step) {
    size_t dst = 0;
    size_t src = 0;
    if (elements <= UINT32_MAX) {
      Locate(copy, static_cast<uint32_t>(i), dst, src);
    } else {
      Locate(copy, i, dst, src);
    }
    *reinterpret_cast<Word*>(static_cast<char*>(copy.dst) + dst) =
        *reinterpret_cast<const Word*>(static_cast<const char*>(copy.src) +
                                       src);
  }
}

const void* StridedKernelFor(size_t element_size) {
  switch (element_size) {
    case 1:
      return reinterpret_cast<const void*>(StridedKernel<uint8_t>);
    case 2:
      return reinterpret_cast<const void*>(StridedKernel<uint16_t>);
    case 4:
      return reinterpret_cast<const void*>(StridedKernel<uint32_t>);
    case 8:
      return reinterpret_cast<const void*>(StridedKernel<uint2>);
    default:
      return reinterpret_cast<const void*>(StridedKernel<uint4>);
  }
}

unsigned BlocksFor(size_t work, size_t per_block, size_t most) {
  const size_t blocks = (work + per_block - 1) / per_block;
  return static_cast<unsigned>(blocks < most ? blocks : most);
}

template <unsigned kCapacity>
cudaError_t Launch(const RawCopy* copies, size_t count, cudaStream_t stream) {
  CopyList<kCapacity> list;
  unsigned blocks = 0;
  for (size_t i = 0; i < kCapacity; ++i) {
    list.copies[i] = i < count ? copies[i] : RawCopy();
    blocks += BlocksFor(list.copies[i].size, kBytesPerBlock, kMaxBlocksPerCopy);
    list.end_block[i] = blocks;
  }
  if (blocks == 0) return cudaSuccess;
  void* arguments[] = {&list};
  return cudaLaunchKernel(CopyKernel<kCapacity>, blocks, kWarp, arguments, 0,
                          stream);
}

}  // namespace

cudaError_t LoadCopyKernels() {
  const void* const kernels[] = {
      reinterpret_cast<const void*>(CopyKernel<2>),
      reinterpret_cast<const void*>(CopyKernel<8>),
      reinterpret_cast<const void*>(CopyKernel<32>),
      reinterpret_cast<const void*>(CopyKernel<kMaxCopies>),
      StridedKernelFor(1),
      StridedKernelFor(2),
      StridedKernelFor(4),
      StridedKernelFor(8),
      StridedKernelFor(16)};
  for (const void* kernel : kernels) {
    cudaFuncAttributes attributes;
    const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

cudaError_t LaunchCopies(const RawCopy* copies, size_t count,
                         cudaStream_t stream) {
  for (; count > kMaxCopies; count -= kMaxCopies, copies += kMaxCopies) {
    const cudaError_t error = Launch<kMaxCopies>(copies, kMaxCopies, stream);
    if (error != cudaSuccess) return error;
  }
  if (count <= 2) return Launch<2>(copies, count, stream);
  if (count <= 8) return Launch<8>(copies, count, stream);
  if (count <= 32) return Launch<32>(copies, count, stream);
  return Launch<kMaxCopies>(copies, count, stream);
}

cudaError_t LaunchStridedCopy(const StridedCopy& copy, size_t elements,
                              cudaStream_t stream) {
  void* arguments[] = {const_cast<StridedCopy*>(&copy), &elements};
  return cudaLaunchKernel(
      StridedKernelFor(copy.element_size),
      BlocksFor(elements, kStridedThreads, kMaxStridedBlocks), kStridedThreads,
      arguments, 0, stream);
}

}  // namespace ferry::internal
