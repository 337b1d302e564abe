// A CUDA program that keeps its own stream, pointers and allocator, and lets
// Ferry move its bytes. Each step differentiates sin(sin(...sin(x))), with room
// on the GPU for two of the eight activations.

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstddef>
#include <cstdio>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/examples/plain_cuda/kernels.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/cuda/cuda_device.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/runtime/runtime.h"

#define RETURN_IF_CUDA_ERROR(call) \
  FERRY_RETURN_IF_ERROR(ferry::CudaStatus(call, #call))

namespace {

constexpr int kSize = 1 << 20;
constexpr size_t kBytes = kSize * sizeof(float);
constexpr int kLayers = 8;
constexpr int kSteps = 10;
constexpr const char* kConfig = R"(
  loader { slots: 2 fields { name: "x" dtype: "float32" max_elements: 1048576 } }
  saved_tensors { device_budget: "8MiB" }
)";

// All the device memory that Ferry needs comes from here.
class OwnAllocator : public ferry::DeviceAllocator {
  struct Owner : ferry::StorageOwner {
    ~Owner() override {
      if (data != nullptr) cudaFreeAsync(data, stream);
    }
    void* data = nullptr;
    cudaStream_t stream = nullptr;
  };

  absl::StatusOr<Block> AllocateBlock(size_t size,
                                      ferry::Stream& stream) override {
    auto owner = std::make_unique<Owner>();
    owner->stream = ferry::NativeStream(stream);
    RETURN_IF_CUDA_ERROR(cudaMallocAsync(&owner->data, size, owner->stream));
    return Block{owner->data, std::move(owner)};
  }
};

float Input(int step, int i) {
  return static_cast<float>(step + i % 1000) / 1000;
}

absl::Status Check(ferry::StepResult& result) {
  FERRY_ASSIGN_OR_RETURN(const ferry::Tensor found, result.values.Get());
  for (int i = 0; i < kSize; i += 997) {
    double x = Input(static_cast<int>(result.tag), i);
    double expected = 1;
    for (int layer = 0; layer < kLayers; ++layer, x = std::sin(x)) {
      expected *= std::cos(x);
    }
    if (!(std::abs(found.data<float>()[i] - expected) < 1e-5)) {
      return absl::InternalError("a gradient is wrong");
    }
  }
  return absl::OkStatus();
}

absl::Status Train(cudaStream_t own_stream, float* own_x, float* own_gradient) {
  FERRY_ASSIGN_OR_RETURN(const auto device, ferry::CreateCudaDevice(0));
  FERRY_ASSIGN_OR_RETURN(const auto stream, device->BorrowStream(own_stream));
  const auto allocator = std::make_shared<OwnAllocator>();
  FERRY_ASSIGN_OR_RETURN(const auto runtime,
                         ferry::Runtime::Create(kConfig, {device, allocator}));
  FERRY_ASSIGN_OR_RETURN(ferry::PinnedStaging* const staging,
                         runtime->staging());
  ferry::SavedTensors& policy = runtime->saved_tensors();

  // Tensors over the program's pointers. Ferry never frees them.
  const auto wrap = [&](float* data) {
    return ferry::Tensor::View(
        ferry::Storage::WrapDevice(data, kBytes, *stream),
        ferry::DType::kFloat32, {kSize});
  };
  FERRY_ASSIGN_OR_RETURN(const ferry::Tensor input, wrap(own_x));
  FERRY_ASSIGN_OR_RETURN(const ferry::Tensor gradient, wrap(own_gradient));
  policy.RegisterResident(input.storage());

  std::vector<float> batch(kSize);
  for (int step = 0; step < kSteps; ++step) {
    for (int i = 0; i < kSize; ++i) batch[i] = Input(step, i);
    FERRY_RETURN_IF_ERROR(staging
                              ->Upload({ferry::HostField::Of("x", batch)},
                                       *stream, {{"x", input}})
                              .status());

    std::vector<ferry::SavedTensor> saved;
    for (ferry::Tensor x = input; saved.size() < kLayers;) {
      FERRY_ASSIGN_OR_RETURN(saved.emplace_back(), policy.Pack(x, *stream));
      FERRY_ASSIGN_OR_RETURN(
          ferry::Tensor y,
          allocator->AllocateTensor(x.dtype(), x.shape(), *stream));
      RETURN_IF_CUDA_ERROR(
          Sine(y.data<float>(), x.data<float>(), kSize, own_stream));
      x = std::move(y);
    }
    for (; !saved.empty(); saved.pop_back()) {
      FERRY_ASSIGN_OR_RETURN(const ferry::Tensor x, ferry::SavedTensors::Unpack(
                                                        saved.back(), *stream));
      RETURN_IF_CUDA_ERROR(SineBackward(own_gradient, x.data<float>(),
                                        saved.size() == kLayers, kSize,
                                        own_stream));
    }

    // Check gets the previous step's gradient while this step runs.
    FERRY_RETURN_IF_ERROR(runtime->readback().Step(*stream, gradient, Check));
  }
  FERRY_RETURN_IF_ERROR(runtime->readback().Flush(Check));

  std::printf("%s\n", runtime->Summary().c_str());
  if (policy.stats().offloaded_bytes == 0 ||
      device->stats().peak_allocated_bytes != 0) {
    return absl::InternalError(
        "expected offloading, and no use of Ferry's pool");
  }
  return absl::OkStatus();
}

// The program's stream and memory must outlive the Ferry objects that wrap
// them.
absl::Status Run() {
  cudaStream_t stream = nullptr;
  float* x = nullptr;
  float* gradient = nullptr;
  RETURN_IF_CUDA_ERROR(cudaStreamCreate(&stream));
  RETURN_IF_CUDA_ERROR(cudaMalloc(reinterpret_cast<void**>(&x), kBytes));
  RETURN_IF_CUDA_ERROR(cudaMalloc(reinterpret_cast<void**>(&gradient), kBytes));
  FERRY_RETURN_IF_ERROR(Train(stream, x, gradient));
  RETURN_IF_CUDA_ERROR(cudaFree(gradient));
  RETURN_IF_CUDA_ERROR(cudaFree(x));
  RETURN_IF_CUDA_ERROR(cudaStreamDestroy(stream));
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
