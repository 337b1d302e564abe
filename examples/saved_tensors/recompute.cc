// Recomputes a GELU's output in backward instead of keeping it. This runs on
// the `host` back end; on a GPU, Gelu would launch the trainer's own kernel.

#include <cmath>
#include <cstdio>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/open.h"

namespace {

constexpr int kCount = 1024;

absl::StatusOr<ferry::Tensor> Gelu(ferry::TransferEngine& engine,
                                   const ferry::Tensor& x,
                                   ferry::Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(
      ferry::Tensor y, engine.allocator().AllocateTensor(ferry::DType::kFloat32,
                                                         {kCount}, stream));
  FERRY_RETURN_IF_ERROR(stream.LaunchHostKernel(
      "gelu",
      {ferry::Access::Read(x.data(), x.nbytes()),
       ferry::Access::Write(y.data(), y.nbytes())},
      [in = x.data<float>(), out = y.data<float>()] {
        for (int i = 0; i < kCount; ++i) {
          out[i] = in[i] * (1 + std::erf(in[i] / std::sqrt(2.0F))) / 2;
        }
      }));
  return y;
}

absl::Status Run() {
  FERRY_ASSIGN_OR_RETURN(const auto device, ferry::OpenDevice("host"));
  FERRY_ASSIGN_OR_RETURN(const auto stream, device->CreateStream());
  FERRY_ASSIGN_OR_RETURN(const auto engine,
                         ferry::TransferEngine::Create(device));
  FERRY_ASSIGN_OR_RETURN(const auto policy,
                         ferry::SavedTensors::Create(*engine, {}));
  const auto run_gelu =
      [&](absl::Span<const ferry::Tensor> inputs,
          ferry::Stream& on) -> absl::StatusOr<std::vector<ferry::Tensor>> {
    FERRY_ASSIGN_OR_RETURN(const auto y, Gelu(*engine, inputs[0], on));
    return std::vector{y};
  };

  std::vector<float> expected(kCount);
  std::vector<ferry::SavedTensor> tape;
  {
    const ferry::SavedTensors::Scope scope(*policy, "attention");
    FERRY_ASSIGN_OR_RETURN(const ferry::Tensor x,
                           engine->allocator().AllocateTensor(
                               ferry::DType::kFloat32, {kCount}, *stream));
    FERRY_RETURN_IF_ERROR(stream->Fill(x.data(), 0x3f, x.nbytes()));
    FERRY_ASSIGN_OR_RETURN(const ferry::Tensor y, Gelu(*engine, x, *stream));

    FERRY_ASSIGN_OR_RETURN(const ferry::Recipe recipe,
                           policy->Declare({x}, run_gelu, *stream));
    FERRY_RETURN_IF_ERROR(recipe.Produces(0, y));
    FERRY_ASSIGN_OR_RETURN(tape.emplace_back(), policy->Pack(y, *stream));
    FERRY_RETURN_IF_ERROR(
        engine->CopyToHost(expected.data(), y.nbytes(), y, *stream));
  }

  FERRY_ASSIGN_OR_RETURN(const ferry::Tensor y,
                         ferry::SavedTensors::Unpack(tape.back(), *stream));
  std::vector<float> actual(kCount);
  FERRY_RETURN_IF_ERROR(
      engine->CopyToHost(actual.data(), y.nbytes(), y, *stream));
  if (policy->stats().recomputed_bytes != y.nbytes()) {
    return absl::InternalError("the result was kept");
  }
  return actual == expected ? absl::OkStatus() : absl::DataLossError("changed");
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
