// Runs device tests on the second GPU of a SimHost, from threads that have
// never chosen it. Ferry must leave the other GPUs, and those threads, alone.

#include "ferry/tests/support/backends.h"

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/cuda/cuda_device.h"
#include "ferry/memory/device/cuda/native.h"
#include "ferry/tests/support/capture.h"
#include "ferry/tests/support/sim_cuda/sim_host.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

constexpr int kGpu = 1;

// The host of the running test.
std::optional<SimHost>& Host() {
  static auto* const host = new std::optional<SimHost>;
  return *host;
}

class HostChecker final : public ::testing::EmptyTestEventListener {
  void OnTestEnd(const ::testing::TestInfo& /*test*/) override {
    if (!Host().has_value()) return;
    EXPECT_EQ(SimHost::Get().GpusWithContext(), std::vector<int>{kGpu});
    EXPECT_EQ(SimHost::BoundGpu(), std::nullopt);
    Host().reset();
  }
};

Stream& SimStreamOf(Stream& stream) {
  const ScopedCudaDevice current(kGpu);
  return *SimHost::Get().Resolve(NativeStream(stream)).stream;
}

}  // namespace

std::vector<std::string> BackendNames() { return {"cuda", "cuda_on_wsl2"}; }

absl::StatusOr<std::shared_ptr<Device>> OpenBackend(
    const std::string& name, const SimOptions& /*options*/) {
  [[maybe_unused]] static const bool kListening = [] {
    ::testing::UnitTest::GetInstance()->listeners().Append(new HostChecker);
    return true;
  }();
  if (!Host().has_value()) {
    Host().emplace(
        SimHostOptions{.maps_registered_memory_in_place = name == "cuda"});
  }
  return CreateCudaDevice(kGpu);
}

absl::Status DelayStream(Stream& stream, int /*microseconds*/) {
  SimHost::Get().gpu(kGpu).Delay(SimStreamOf(stream));
  return absl::OkStatus();
}

absl::StatusOr<Replay> CaptureGraph(Stream& stream,
                                    const std::function<void()>& body) {
  SimDevice& gpu = SimHost::Get().gpu(kGpu);
  Stream& captured = SimStreamOf(stream);
  FERRY_RETURN_IF_ERROR(gpu.BeginCapture(captured));
  body();
  FERRY_ASSIGN_OR_RETURN(const auto graph, gpu.EndCapture(captured));
  return Replay(
      [&gpu, &captured, graph] { return gpu.Replay(*graph, captured); });
}

}  // namespace ferry::testing
