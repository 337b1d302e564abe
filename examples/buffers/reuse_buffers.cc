// Allocates a step's tensors from one preallocated buffer, and keeps gradients
// in flat buckets as Megatron-LM does.

#include <cstdio>
#include <vector>

#include "absl/status/status.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/buffers/memory_buffer.h"
#include "ferry/memory/buffers/param_and_grad_buffer.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/transfer_engine.h"

namespace {

absl::Status Run() {
  FERRY_ASSIGN_OR_RETURN(auto device, ferry::OpenDevice("auto"));
  FERRY_ASSIGN_OR_RETURN(auto engine, ferry::TransferEngine::Create(device));
  FERRY_ASSIGN_OR_RETURN(auto stream, device->CreateStream());

  const std::vector<ferry::ParamSpec> specs = {{"fc.weight", {64, 32}},
                                               {"fc.bias", {64}}};
  const ferry::ParamAndGradBuffer::Options layout = {
      .buckets = {.data_parallel_size = 8, .use_distributed_optimizer = true}};
  FERRY_ASSIGN_OR_RETURN(auto flat, ferry::ParamAndGradBuffer::Create(
                                        *engine, specs, layout, *stream));
  const ferry::Tensor& bias_grad = flat->grads().views()[1];
  FERRY_ASSIGN_OR_RETURN(auto shard, flat->grads().Shard(0, /*rank=*/3));

  const ferry::MemoryBuffer::Options options = {
      .name = "scratch", .numel = 4096, .alignment = 256};
  FERRY_ASSIGN_OR_RETURN(
      auto buffer, ferry::MemoryBuffer::Create(*engine, options, *stream));
  FERRY_ASSIGN_OR_RETURN(auto copy, buffer->Add(bias_grad, *stream));
  FERRY_ASSIGN_OR_RETURN(auto view, buffer->Allocate({8, 64}, *stream));
  FERRY_ASSIGN_OR_RETURN(auto tensor, view.tensor());  // For kernels.
  FERRY_RETURN_IF_ERROR(buffer->Reset());  // view.tensor() fails from now on.

  std::printf("a shard is %s, the scratch tensor was %s\n",
              shard.layout().ToString().c_str(),
              tensor.layout().ToString().c_str());
  return copy.stale() ? absl::OkStatus()
                      : absl::InternalError("a view outlived its reset");
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
