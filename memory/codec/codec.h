#ifndef FERRY_MEMORY_CODEC_CODEC_H_
#define FERRY_MEMORY_CODEC_CODEC_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/codec/coded_size.h"  // IWYU pragma: export
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"

namespace ferry {
namespace internal::codec {
class CudaLauncher;
}  // namespace internal::codec

// Bytes of a storage, which it only refers to, that hold values of one dtype.
// Any offset and size will do; multiples of 16 bytes are the fast case.
struct PlainRange {
  // All of `storage`.
  static PlainRange Of(const Storage& storage, DType dtype) {
    return {&storage, 0, storage.size(), dtype};
  }

  // From the first element of `tensor` to its last, with any gaps between.
  static PlainRange Of(const Tensor& tensor) {
    return {&tensor.storage(), tensor.offset(), tensor.span_bytes(),
            tensor.dtype()};
  }

  const Storage* storage = nullptr;
  size_t offset = 0;
  size_t size = 0;
  DType dtype = DType::kBytes;
};

// Compresses device memory losslessly; docs/codec.md has the format.
// Thread-safe.
//
// Note [Primary and spill]
// The compressed size is known only on the device, and the host does not wait
// for it. So the compressed form is one sequence of bytes in two storages:
//  - `primary`, in device memory, takes as much as fits. Its size is the
//    caller's guess, from MinCapacity() up; the compressed size is enough.
//    It holds no address, and may be copied away and back to another place.
//  - `spill`, in pinned memory and of at least SpillSize() bytes, takes the
//    compressed size and the rest. A bad guess is slower, and still exact.
// Both start at a multiple of 16 bytes, as all of Ferry's allocations do.
//
// Encode and Decode each queue one kernel on `stream` and never block. They can
// be captured. They record no fence: the caller keeps the storages until the
// kernel has run, or calls Storage::RecordFence. They mark what they write as
// modified.
class Codec {
 public:
  // On `cuda`, a codec keeps 8 bytes of device memory for each of the last few
  // streams that it encoded on, and holds those streams.
  Codec();
  ~Codec();

  // With a `coded_size`, one uint64 in pinned memory, the compressed size goes
  // there and not to the spill, which then need not be kept until it has been
  // read.
  absl::Status Encode(const PlainRange& src, const Storage& primary,
                      const Storage& spill, Stream& stream,
                      const Tensor& coded_size = {});

  // `dst` has the dtype and size that were encoded, and `primary` the size that
  // it had then. `spill` may be Storage() if the compressed size has been seen
  // to be no more than primary.size(). The compressed bytes are trusted: for
  // any that come from outside the process, use DecodeOnHost.
  static absl::Status Decode(const PlainRange& dst, const Storage& primary,
                             const Storage& spill, Stream& stream);

  // The compressed size that Encode left in `spill`, or in `coded_size`. Call
  // it only once a fence recorded after that Encode is done.
  static absl::StatusOr<size_t> ReadCodedSize(const Storage& spill);
  static absl::StatusOr<size_t> ReadCodedSize(const Tensor& coded_size);

 private:
  std::unique_ptr<internal::codec::CudaLauncher> cuda_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_CODEC_CODEC_H_
