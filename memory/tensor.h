#ifndef FERRY_MEMORY_TENSOR_H_
#define FERRY_MEMORY_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/dtype.h"    // IWYU pragma: export
#include "ferry/memory/storage.h"  // IWYU pragma: export

namespace ferry {

using Dims = absl::InlinedVector<int64_t, 5>;

// How elements lie in memory: a dtype, a shape and strides in elements. Always
// valid: no extent or stride is negative, and no size exceeds kMaxBytes.
class Layout {
 public:
  static constexpr size_t kMaxRank = 64;

  // No elements.
  Layout() = default;

  // Row-major and dense.
  static absl::StatusOr<Layout> Contiguous(DType dtype,
                                           absl::Span<const int64_t> shape);

  // Any strides: gapped, transposed, overlapping or broadcast.
  static absl::StatusOr<Layout> Strided(DType dtype,
                                        absl::Span<const int64_t> shape,
                                        absl::Span<const int64_t> strides);

  DType dtype() const { return dtype_; }
  absl::Span<const int64_t> shape() const { return shape_; }
  absl::Span<const int64_t> strides() const { return strides_; }
  size_t numel() const { return numel_; }

  // The size of a dense copy.
  size_t nbytes() const { return numel_ * SizeOf(dtype_); }

  // The distance from the first byte touched to just past the last.
  size_t span_bytes() const { return span_bytes_; }

  bool is_contiguous() const { return contiguous_; }

  // "bfloat16[8, 1024]", with the strides if it is not contiguous.
  std::string ToString() const;

  bool operator==(const Layout&) const = default;

 private:
  friend class Tensor;

  Dims shape_ = {0};
  Dims strides_ = {1};
  size_t numel_ = 0;
  size_t span_bytes_ = 0;
  DType dtype_ = DType::kBytes;
  bool contiguous_ = true;
};

// A view of a storage, which it keeps alive. It has no operators: the trainer
// brings the kernels. Immutable and cheap to copy.
class Tensor {
 public:
  // No elements and no storage.
  Tensor() = default;

  // Fails unless the view lies within the storage. `offset` is in bytes.
  static absl::StatusOr<Tensor> View(Storage storage, Layout layout,
                                     size_t offset = 0);

  // A row-major, dense view.
  static absl::StatusOr<Tensor> View(Storage storage, DType dtype,
                                     absl::Span<const int64_t> shape,
                                     size_t offset = 0);

  // All of `storage`, as opaque bytes.
  static Tensor Bytes(Storage storage);

  const Storage& storage() const { return storage_; }
  const Layout& layout() const { return layout_; }
  size_t offset() const { return offset_; }

  // The address of the first element.
  template <typename T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(storage_.data() + offset_);
  }

  MemorySpace space() const { return storage_.space(); }
  DType dtype() const { return layout_.dtype(); }
  absl::Span<const int64_t> shape() const { return layout_.shape(); }
  absl::Span<const int64_t> strides() const { return layout_.strides(); }
  size_t numel() const { return layout_.numel(); }
  size_t nbytes() const { return layout_.nbytes(); }
  size_t span_bytes() const { return layout_.span_bytes(); }
  bool is_contiguous() const { return layout_.is_contiguous(); }

 private:
  Tensor(Storage&& storage, Layout&& layout, size_t offset)
      : storage_(std::move(storage)),
        layout_(std::move(layout)),
        offset_(offset) {}

  Storage storage_;
  Layout layout_;
  size_t offset_ = 0;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_TENSOR_H_
