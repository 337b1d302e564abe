#include "ferry/tools/benchmarks/codec/nvcomp_ans.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::benchmarks {
namespace {

// The size that nvCOMP's header recommends.
constexpr size_t kChunk = 64 * kKiB;

// The layout of both its compression and its decompression options.
struct AnsOptions {
  int algorithm = 0;
  int data_type = 0;
  std::array<char, 56> defaults = {};
};

// nvcompType_t. Its FLOAT16 stands for bfloat16 too.
int DataType(DType dtype) {
  return SizeOf(dtype) == 2 ? 10 : (SizeOf(dtype) == 4 ? 11 : 0);
}

// The arrays that the batched calls take, each with an element for each chunk.
enum Column : uint8_t {
  kSources,
  kSlots,
  kDestinations,
  kSizes,
  kCodedSizes,
  kDecodedSizes,
  kStatuses,
  kColumns,
};

}  // namespace

struct NvcompAns::State {
  // The arguments' types are exactly those of the function's parameters.
  template <typename... Args>
  absl::Status Call(const char* name, Args... args) const {
    void* function = dlsym(library, name);
    if (function == nullptr) {
      return absl::NotFoundError(absl::StrCat("nvCOMP has no ", name));
    }
    const int status = reinterpret_cast<int (*)(Args...)>(function)(args...);
    if (status == 0) return absl::OkStatus();
    return absl::InternalError(absl::StrCat(name, " returned ", status));
  }

  void* At(Column column) const {
    return table.data<uint64_t>() + column * chunks;
  }

  void* library = nullptr;
  TransferEngine* engine = nullptr;
  Stream* stream = nullptr;
  AnsOptions options;
  size_t chunks = 0;
  Tensor table;
  Storage slots;
  Storage scratch;
};

absl::StatusOr<std::unique_ptr<NvcompAns>> NvcompAns::Create(
    const std::string& library, TransferEngine& engine, const Tensor& src,
    const Tensor& dst, Stream& stream) {
  auto s = std::make_unique<State>();
  s->library = dlopen(library.c_str(), RTLD_NOW);
  if (s->library == nullptr) {
    return absl::NotFoundError(dlerror());  // NOLINT(concurrency-mt-unsafe)
  }
  std::array<uint32_t, 2> versions = {};
  FERRY_RETURN_IF_ERROR(s->Call("nvcompGetProperties", versions.data()));
  if (versions[0] / 1000 != 6) {
    return absl::FailedPreconditionError(absl::StrCat(
        library, " is nvCOMP version ", versions[0], "; this needs 6.x"));
  }
  s->engine = &engine;
  s->stream = &stream;
  s->options.data_type = DataType(src.dtype());
  const size_t size = src.nbytes();
  const size_t chunks = s->chunks = CeilDiv(size, kChunk);

  size_t slot = 0;
  size_t to_encode = 0;
  size_t to_decode = 0;
  FERRY_RETURN_IF_ERROR(s->Call("nvcompBatchedANSCompressGetMaxOutputChunkSize",
                                kChunk, s->options, &slot));
  FERRY_RETURN_IF_ERROR(s->Call("nvcompBatchedANSCompressGetTempSize", chunks,
                                kChunk, s->options, &to_encode, size,
                                stream.native_handle()));
  FERRY_RETURN_IF_ERROR(s->Call("nvcompBatchedANSDecompressGetTempSize", chunks,
                                kChunk, s->options, &to_decode, size,
                                stream.native_handle()));
  slot = RoundUp(slot, Device::kAlignment);
  DeviceAllocator& allocator = engine.allocator();
  FERRY_ASSIGN_OR_RETURN(s->slots, allocator.Allocate(slot * chunks, stream));
  FERRY_ASSIGN_OR_RETURN(
      s->scratch,
      allocator.Allocate(std::max({to_encode, to_decode, kKiB}), stream));

  std::vector<uint64_t> table(kColumns * chunks);
  for (size_t i = 0; i < chunks; ++i) {
    const auto set = [&](Column column, const std::byte* address) {
      table[column * chunks + i] = reinterpret_cast<uintptr_t>(address);
    };
    set(kSources, src.data() + i * kChunk);
    set(kSlots, s->slots.data() + i * slot);
    set(kDestinations, dst.data() + i * kChunk);
    table[kSizes * chunks + i] = std::min(kChunk, size - i * kChunk);
  }
  FERRY_ASSIGN_OR_RETURN(
      s->table,
      allocator.AllocateTensor(DType::kUInt64,
                               {static_cast<int64_t>(table.size())}, stream));
  FERRY_RETURN_IF_ERROR(
      engine.CopyFromHost(s->table, table.data(), s->table.nbytes(), stream));
  return std::unique_ptr<NvcompAns>(new NvcompAns(std::move(s)));
}

NvcompAns::NvcompAns(std::unique_ptr<State> state) : state_(std::move(state)) {}

NvcompAns::~NvcompAns() = default;

absl::Status NvcompAns::Encode() {
  const State& s = *state_;
  return s.Call("nvcompBatchedANSCompressAsync", s.At(kSources), s.At(kSizes),
                kChunk, s.chunks, s.scratch.data(), s.scratch.size(),
                s.At(kSlots), s.At(kCodedSizes), s.options, s.At(kStatuses),
                s.stream->native_handle());
}

absl::Status NvcompAns::Decode() {
  const State& s = *state_;
  return s.Call("nvcompBatchedANSDecompressAsync", s.At(kSlots),
                s.At(kCodedSizes), s.At(kSizes), s.At(kDecodedSizes), s.chunks,
                s.scratch.data(), s.scratch.size(), s.At(kDestinations),
                s.options, s.At(kStatuses), s.stream->native_handle());
}

absl::StatusOr<size_t> NvcompAns::CodedSize() {
  const State& s = *state_;
  std::vector<uint64_t> table(s.table.numel());
  FERRY_RETURN_IF_ERROR(
      s.engine->CopyToHost(table.data(), s.table.nbytes(), s.table, *s.stream));
  const uint64_t* sizes = &table[kCodedSizes * s.chunks];
  return std::accumulate(sizes, sizes + s.chunks, size_t{0});
}

}  // namespace ferry::benchmarks
