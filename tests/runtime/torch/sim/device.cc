#include "ferry/tests/runtime/torch/sim/device.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/device/sim/sim_device.h"
#include "ferry/tests/runtime/torch/sim/allocators.h"

namespace ferry::torch_sim {
namespace {

// As with CUDA, new streams are taken in turn from a pool of this many.
constexpr size_t kPooledStreams = 32;

thread_local c10::StreamId current_stream = 0;

c10::Stream ToTorch(c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, TorchDevice(), id);
}

c10::Stream NextPooledStream() {
  static const auto* const pool = [] {
    auto* streams = new std::vector<std::shared_ptr<Stream>>;
    for (size_t i = 1; i <= kPooledStreams; ++i) {
      streams->push_back(
          Check(Sim().CreateStream({.name = absl::StrCat("torch ", i)})));
    }
    return streams;
  }();
  static std::atomic<size_t> next = 0;
  return ToTorch(reinterpret_cast<c10::StreamId>(
      (*pool)[next++ % kPooledStreams]->native_handle()));
}

// An event is a Fence, which is replaced each time that it is recorded.
Fence FenceOf(void* event) {
  return event == nullptr ? Fence() : *static_cast<Fence*>(event);
}

class GuardImpl final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return TorchDevice(); }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "there is no ", device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return TorchDevice();
  }
  void synchronizeDevice(c10::DeviceIndex) const override {
    Check(Sim().SynchronizeAll());
  }

  c10::Stream getStream(c10::Device) const override {
    return CurrentTorchStream();
  }
  c10::Stream getDefaultStream(c10::Device) const override {
    return ToTorch(0);
  }
  c10::Stream getNewStream(c10::Device, int) const override {
    return NextPooledStream();
  }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override {
    return NextPooledStream();
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return ToTorch(std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    // A fence needs a few polls, unless a delay holds it back.
    const Fence fence = Check(ToFerry(stream)->Record());
    for (int poll = 0; poll < 16; ++poll) {
      if (Check(fence.IsDone())) return true;
    }
    return false;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Check(ToFerry(stream)->Synchronize());
  }
  void recordDataPtrOnStream(const c10::DataPtr& data,
                             const c10::Stream& stream) const override {
    TorchAllocator().recordStream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    Fence fence = Check(ToFerry(stream)->RecordTimed());
    if (*event == nullptr) *event = new Fence;
    *static_cast<Fence*>(*event) = std::move(fence);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Fence*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    Check(ToFerry(stream)->WaitFor(FenceOf(event)));
  }
  bool queryEvent(void* event) const override {
    return Check(FenceOf(event).IsDone());
  }
  void synchronizeEvent(void* event) const override {
    Check(FenceOf(event).Synchronize());
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return 1e-6 * Check(FenceOf(end).NanosSince(FenceOf(start)));
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, GuardImpl);

}  // namespace

SimDevice& Sim() {
  // Never destroyed: tensors outlive static objects.
  static const auto* const sim = new std::shared_ptr(SimDevice::Create());
  return **sim;
}

std::shared_ptr<Stream> ToFerry(c10::Stream stream) {
  return Check(Sim().BorrowStream(reinterpret_cast<void*>(stream.id())));
}

c10::Stream CurrentTorchStream() { return ToTorch(current_stream); }

// For Python. Only names that start with "Ferry" are exported.
extern "C" {

void FerrySimDelay() { Sim().Delay(*CurrentStream()); }

size_t FerrySimForcedWaits() { return Sim().counters().forced_waits; }

// One line for each, valid until the next call.
const char* FerrySimTakeRaces() {
  static std::string lines;
  lines = absl::StrJoin(Sim().TakeRaces(), "\n");
  return lines.c_str();
}

}  // extern "C"
}  // namespace ferry::torch_sim

namespace ferry::c_api {

absl::StatusOr<std::shared_ptr<Device>> OpenNamedDevice(const char* name) {
  if (std::string_view(name) != "sim:0") return OpenDevice(name);
  return torch_sim::Sim().shared_from_this();
}

}  // namespace ferry::c_api
