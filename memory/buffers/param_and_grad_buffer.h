#ifndef FERRY_MEMORY_BUFFERS_PARAM_AND_GRAD_BUFFER_H_
#define FERRY_MEMORY_BUFFERS_PARAM_AND_GRAD_BUFFER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/buffers/flat_buffer.h"  // IWYU pragma: export
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

// A model's parameters and gradients in two flat buffers with one layout.
class ParamAndGradBuffer {
 public:
  struct Options {
    DType param_dtype = DType::kBFloat16;
    DType grad_dtype = DType::kFloat32;
    BucketOptions buckets;
  };

  // As FlatBuffer::Create.
  static absl::StatusOr<std::unique_ptr<ParamAndGradBuffer>> Create(
      TransferEngine& engine, absl::Span<const ParamSpec> params,
      const Options& options, Stream& stream);

  const FlatBuffer& params() const { return params_; }
  const FlatBuffer& grads() const { return grads_; }

 private:
  ParamAndGradBuffer(FlatBuffer params, FlatBuffer grads);

  FlatBuffer params_;
  FlatBuffer grads_;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_BUFFERS_PARAM_AND_GRAD_BUFFER_H_
