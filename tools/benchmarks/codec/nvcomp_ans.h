#ifndef FERRY_TOOLS_BENCHMARKS_CODEC_NVCOMP_ANS_H_
#define FERRY_TOOLS_BENCHMARKS_CODEC_NVCOMP_ANS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::benchmarks {

// One tensor under the batched ANS coder of nvCOMP 6, with its default options
// and the tensor's type. The library is loaded at run time and never unloaded.
class NvcompAns {
 public:
  // Encode reads `src`, and Decode writes `dst`.
  static absl::StatusOr<std::unique_ptr<NvcompAns>> Create(
      const std::string& library, TransferEngine& engine, const Tensor& src,
      const Tensor& dst, Stream& stream);
  ~NvcompAns();

  absl::Status Encode();
  absl::Status Decode();

  // The sum of the chunks' sizes. Blocks. nvCOMP leaves each chunk in a slot of
  // the largest size; packing them, which frees the memory, is not timed.
  absl::StatusOr<size_t> CodedSize();

 private:
  struct State;

  explicit NvcompAns(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ferry::benchmarks

#endif  // FERRY_TOOLS_BENCHMARKS_CODEC_NVCOMP_ANS_H_
