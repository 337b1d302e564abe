#include "ferry/tests/support/sim_cuda/sim_host.h"

#include <cuda_runtime_api.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/status/status.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

struct ThreadState {
  std::optional<int> bound;
  int chosen = 0;
  cudaError_t last_error = cudaSuccess;
};

SimHost* host = nullptr;
thread_local ThreadState thread;

}  // namespace

SimHost::SimHost(const SimHostOptions& options) : options_(options) {
  ABSL_CHECK(host == nullptr);
  for (int i = 0; i < kGpus; ++i) {
    gpus_[i] = SimDevice::Create();
    default_streams_[i] = {i, ValueOrDie(gpus_[i]->BorrowStream(nullptr))};
  }
  host = this;
  thread = {};
}

SimHost::~SimHost() {
  host = nullptr;
  for (const auto& gpu : gpus_) {
    FERRY_EXPECT_OK(gpu->SynchronizeAll());
    for (const std::string& race : gpu->races()) ADD_FAILURE() << race;
    for (const std::string& leak : gpu->leaks()) ADD_FAILURE() << leak;
  }
}

SimHost& SimHost::Get() {
  ABSL_CHECK(host != nullptr) << "CUDA is called without a SimHost";
  return *host;
}

std::vector<int> SimHost::GpusWithContext() const {
  std::vector<int> gpus;
  for (int i = 0; i < kGpus; ++i) {
    if (has_context_[i]) gpus.push_back(i);
  }
  return gpus;
}

std::optional<int> SimHost::BoundGpu() { return thread.bound; }

void SimHost::Bind(std::optional<int> gpu) { thread.bound = gpu; }

int SimHost::CurrentGpu() { return thread.bound.value_or(thread.chosen); }

void SimHost::SetCurrentGpu(int gpu) {
  has_context_.at(gpu) = true;
  thread.bound = thread.chosen = gpu;
}

int SimHost::UseCurrentGpu() {
  const int gpu = CurrentGpu();
  has_context_.at(gpu) = true;
  thread.bound = gpu;
  return gpu;
}

CUstream_st& SimHost::Resolve(cudaStream_t stream) {
  const int current = UseCurrentGpu();
  return stream == nullptr || stream == cudaStreamLegacy
             ? default_streams_.at(current)
             : *stream;
}

cudaError_t SimHost::Return(cudaError_t error) {
  if (error != cudaSuccess) thread.last_error = error;
  return error;
}

cudaError_t SimHost::Return(const absl::Status& status) {
  if (status.ok()) return cudaSuccess;
  if (absl::IsResourceExhausted(status)) {
    return Return(cudaErrorMemoryAllocation);
  }
  ADD_FAILURE() << "a GPU would fault, or give wrong results: " << status;
  return Return(cudaErrorIllegalAddress);
}

cudaError_t& SimHost::LastError() { return thread.last_error; }

}  // namespace ferry::testing
