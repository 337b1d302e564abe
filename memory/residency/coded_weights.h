#ifndef FERRY_MEMORY_RESIDENCY_CODED_WEIGHTS_H_
#define FERRY_MEMORY_RESIDENCY_CODED_WEIGHTS_H_

#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {

// Bytes of a pinned storage, and where they lie in a slot.
struct WeightPiece {
  const Storage* host = nullptr;
  size_t host_offset = 0;
  size_t device_offset = 0;
  size_t size = 0;
};

// Compressed copies of weights, in pinned memory. They go up in chunks, and a
// stream of its own decodes one into its slot while the next is on its way.
// Thread-compatible.
class CodedWeights {
 public:
  explicit CodedWeights(TransferEngine& engine) : engine_(engine) {}

  // Makes a copy of `piece`, unless that would save too little. Blocks. Nothing
  // may be writing its pinned bytes.
  absl::Status Add(const WeightPiece& piece, DType dtype);

  bool Has(const WeightPiece& piece) const {
    return images_.contains(KeyOf(piece));
  }
  void Drop(const WeightPiece& piece) { images_.erase(KeyOf(piece)); }
  void DropAll() { images_.clear(); }

  // Brings the copy of `piece` into `slot` once `after` is done. Whatever it
  // has queued is added to `after`, also if it then fails.
  absl::Status Fetch(const WeightPiece& piece, const Storage& slot,
                     FenceSet& after, const BulkOptions& options);

  size_t device_bytes() const;

 private:
  struct Chunk {
    size_t size = 0;
    Storage coded;
  };
  struct Image {
    DType dtype = DType::kBytes;
    std::vector<Chunk> chunks;
  };
  struct Staging {
    Storage bytes;
    Fence vacated;
  };
  using Key = std::pair<const Storage*, size_t>;

  static Key KeyOf(const WeightPiece& piece) {
    return {piece.host, piece.host_offset};
  }

  // Returns no storage if the chunk does not fit its capacity.
  absl::StatusOr<Storage> Encode(const Storage& host, size_t offset,
                                 size_t size, DType dtype);
  absl::StatusOr<Fence> RecordAfterKernel();
  absl::Status GrowStaging(size_t size);

  TransferEngine& engine_;
  Codec codec_;
  std::shared_ptr<Stream> stream_;
  std::array<Staging, 2> staging_;
  size_t turn_ = 0;
  std::map<Key, Image> images_;
};

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_RESIDENCY_CODED_WEIGHTS_H_
