#ifndef FERRY_MEMORY_BUFFERS_GLOBAL_MEMORY_BUFFER_H_
#define FERRY_MEMORY_BUFFERS_GLOBAL_MEMORY_BUFFER_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

// Device workspaces, one for each name and dtype, that only grow. Thread-safe;
// never blocks. The name is Megatron's: the object is not a global.
class GlobalMemoryBuffer {
 public:
  struct Stats {
    uint64_t workspaces = 0;
    uint64_t bytes = 0;
    uint64_t allocations = 0;  // First uses and growths.
  };

  static absl::StatusOr<std::unique_ptr<GlobalMemoryBuffer>> Create(
      TransferEngine& engine);
  ~GlobalMemoryBuffer();

  // An uninitialised view of the workspace's start, for work queued on `stream`
  // from now on. That work runs after the previous caller's, which must have
  // been queued by now. A request that fits keeps the address; a larger one
  // moves it, and is refused while the address is frozen.
  //
  // Under graph capture only a request that fits is served, and that freezes
  // the workspace.
  absl::StatusOr<Tensor> GetTensor(absl::Span<const int64_t> shape, DType dtype,
                                   absl::string_view name, Stream& stream);

  // Freezes every workspace's address, and those of later ones.
  void Freeze();

  // Lets every workspace grow again. Destroy the graphs that use them first.
  void Unfreeze();

  Stats stats() const;

 private:
  struct State;

  explicit GlobalMemoryBuffer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_BUFFERS_GLOBAL_MEMORY_BUFFER_H_
