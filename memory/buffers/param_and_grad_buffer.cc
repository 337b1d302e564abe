#include "ferry/memory/buffers/param_and_grad_buffer.h"

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/buffers/flat_buffer.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

absl::StatusOr<std::unique_ptr<ParamAndGradBuffer>> ParamAndGradBuffer::Create(
    TransferEngine& engine, absl::Span<const ParamSpec> params,
    const Options& options, Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(FlatBuffer values,
                         FlatBuffer::Create(engine, options.param_dtype, params,
                                            options.buckets, stream));
  FERRY_ASSIGN_OR_RETURN(FlatBuffer grads,
                         FlatBuffer::Create(engine, options.grad_dtype, params,
                                            options.buckets, stream));
  return std::unique_ptr<ParamAndGradBuffer>(
      new ParamAndGradBuffer(std::move(values), std::move(grads)));
}

ParamAndGradBuffer::ParamAndGradBuffer(FlatBuffer params, FlatBuffer grads)
    : params_(std::move(params)), grads_(std::move(grads)) {}

}  // namespace ferry
