// Fits y = w x with all four of Ferry's components. It runs on the host back
// end, where device memory is ordinary memory and work is done at once.
#include <cmath>
#include <cstdio>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/open.h"
#include "ferry/runtime/proto/stats.pb.h"
#include "ferry/runtime/runtime.h"
#include "google/protobuf/text_format.h"
#include "memory/tensor.h"
#include "runtime/runtime.h"
#include "trainer.pb.h"

namespace consumer {
namespace {

constexpr int kBatch = kInputs.size();

struct Forwarded {
  ferry::Tensor loss;
  ferry::SavedTensor error;
};

absl::StatusOr<Forwarded> Forward(ferry::Runtime& runtime,
                                  const ferry::Batch& batch, float weight,
                                  ferry::Stream& stream) {
  ferry::DeviceAllocator& allocator = runtime.engine().allocator();
  FERRY_ASSIGN_OR_RETURN(
      const ferry::Tensor error,
      allocator.AllocateTensor(ferry::DType::kFloat32, {kBatch}, stream));
  FERRY_ASSIGN_OR_RETURN(
      ferry::Tensor loss,
      allocator.AllocateTensor(ferry::DType::kFloat32, {1}, stream));
  *loss.data<float>() = 0;
  for (int i = 0; i < kBatch; ++i) {
    float& e = error.data<float>()[i];
    e = weight * batch[0].data<float>()[i] - batch[1].data<float>()[i];
    *loss.data<float>() += e * e / kBatch;
  }
  FERRY_ASSIGN_OR_RETURN(ferry::SavedTensor saved,
                         runtime.saved_tensors().Pack(error, stream));
  FERRY_RETURN_IF_ERROR(runtime.saved_tensors().Settle(stream));
  return Forwarded{std::move(loss), std::move(saved)};
}

absl::Status Backward(ferry::Runtime& runtime, const ferry::Batch& batch,
                      const ferry::SavedTensor& saved, float& weight,
                      ferry::Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(const ferry::Tensor error,
                         ferry::SavedTensors::Unpack(saved, stream));
  FERRY_ASSIGN_OR_RETURN(const auto buffer, runtime.buffers().Get("gradients"));
  FERRY_ASSIGN_OR_RETURN(const auto view, buffer->Allocate({1}, stream));
  FERRY_ASSIGN_OR_RETURN(const ferry::Tensor gradient, view.tensor());
  float& sum = *gradient.data<float>() = 0;
  for (int i = 0; i < kBatch; ++i) {
    sum += 2 * error.data<float>()[i] * batch[0].data<float>()[i] / kBatch;
  }
  weight -= 0.2F * sum;
  return buffer->Reset();
}

absl::Status Train() {
  TrainerConfig config;
  if (!google::protobuf::TextFormat::ParseFromString(kTrainerConfig, &config)) {
    return absl::InvalidArgumentError("the trainer's config cannot be read");
  }
  FERRY_ASSIGN_OR_RETURN(const auto device, ferry::OpenDevice("host"));
  FERRY_ASSIGN_OR_RETURN(
      const auto runtime,
      ferry::Runtime::Create(config.ferry(), {.device = device}));
  FERRY_ASSIGN_OR_RETURN(const auto stream, device->CreateStream());
  FERRY_ASSIGN_OR_RETURN(ferry::PinnedStaging * staging, runtime->staging());

  std::vector<double> losses;
  const auto log = [&](ferry::StepResult& result) -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(losses.emplace_back(), result.values.GetScalar());
    return absl::OkStatus();
  };
  float weight = 0;
  for (int step = 0; step < config.steps(); ++step) {
    FERRY_ASSIGN_OR_RETURN(
        const ferry::Batch batch,
        staging->Upload({ferry::HostField::Of("x", kInputs),
                         ferry::HostField::Of("y", kTargets)},
                        *stream));
    FERRY_ASSIGN_OR_RETURN(const Forwarded out,
                           Forward(*runtime, batch, weight, *stream));
    FERRY_RETURN_IF_ERROR(
        Backward(*runtime, batch, out.error, weight, *stream));
    FERRY_RETURN_IF_ERROR(runtime->readback().Step(*stream, out.loss, log));
  }
  FERRY_RETURN_IF_ERROR(runtime->readback().Flush(log));

  if (std::ssize(losses) != config.steps() || std::abs(weight - 3) > 1e-3) {
    return absl::InternalError("the weight did not reach 3 in 20 logged steps");
  }
  TrainerState state;
  *state.mutable_stats() = runtime->stats();
  if (state.stats().saved_tensors().offloaded_bytes() == 0) {
    return absl::InternalError("nothing was offloaded under a budget of zero");
  }
  std::printf("loss %g -> %g; built by compiler %s\n%s\n", losses.front(),
              losses.back(), __VERSION__, runtime->Summary().c_str());
  return absl::OkStatus();
}

}  // namespace
}  // namespace consumer

int main() {
  const absl::Status status = consumer::Train();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
