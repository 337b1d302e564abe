#include "ferry/memory/device/sim/sim_device.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/process.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/backend.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/sim/address_space.h"
#include "ferry/memory/device/sim/machine.h"
#include "ferry/memory/device/sim/sim_stream.h"
#include "ferry/memory/device/sim/wait_sites.h"

namespace ferry {

struct SimGraph {
  // CUDA too lets go of what a graph keeps only after its last replay.
  ~SimGraph() {
    if (!kept.empty()) device->Fail(replays.Synchronize());
  }

  Device* device = nullptr;
  std::vector<std::shared_ptr<const void>> kept;
  std::vector<internal::sim::Work> work;
  mutable FenceSet replays;  // Under the machine's mutex, if it keeps anything.
};

namespace {

using internal::sim::Lane;
using internal::sim::Machine;
using internal::sim::Region;
using internal::sim::SimStream;
using internal::sim::Work;

// Only the start of a larger block is poisoned, so that its pages cost nothing
// until they are used.
constexpr size_t kMaxPoisonedBytes = 64 * kMiB;

class Simulator final : public SimDevice {
 public:
  explicit Simulator(const SimOptions& options) : machine_(*this, options) {}

  DeviceKind kind() const override { return DeviceKind::kSim; }
  std::string name() const override { return "sim"; }

  absl::StatusOr<std::shared_ptr<Stream>> CreateStream(
      const StreamOptions& options) override {
    FERRY_RETURN_IF_ERROR(machine_.BeginCall("Device::CreateStream"));
    const Machine::Lock lock(machine_);
    // Clocks grow with the number of lanes, so those of dead streams are
    // reused.
    for (Lane* lane : created_) {
      if (last_stream_[lane].expired() &&
          machine_.Recycle(*lane, options.name)) {
        return StreamOf(*lane, lane);
      }
    }
    Lane* lane = created_.emplace_back(&machine_.AddLane(options.name));
    lanes_[lane] = lane;
    return StreamOf(*lane, lane);
  }

  absl::StatusOr<std::shared_ptr<Stream>> BorrowStream(void* handle) override {
    FERRY_RETURN_IF_ERROR(health());
    const Machine::Lock lock(machine_);
    Lane*& lane = lanes_[handle];
    if (lane == nullptr) {
      lane = &machine_.AddLane(handle == nullptr ? "default" : "borrowed");
    }
    return StreamOf(*lane, handle);
  }

  absl::StatusOr<void*> Allocate(size_t size, Stream& stream) override {
    FERRY_RETURN_IF_ERROR(internal::CheckAllocation(*this, size, stream));
    RunDeferred();
    FERRY_RETURN_IF_ERROR(machine_.BeginAllocation("Device::Allocate"));
    const Machine::Lock lock(machine_);
    Lane& lane = LaneOf(stream);
    const size_t allocated = machine_.memory.stats().allocated_bytes;
    const size_t room = machine_.options.memory_limit - allocated;
    const std::shared_ptr<Region> region =
        size > room
            ? nullptr
            : machine_.memory.Allocate(size, lane.index, lane.capture == 0);
    if (region == nullptr) {
      return internal::OutOfDeviceMemory(*this, size, allocated, room);
    }
    region->capture = lane.capture;
    if (absl::Status queued = Poison("allocation", *region, lane);
        !queued.ok()) {
      machine_.memory.Detach(*region);
      return queued;
    }
    return region->data;
  }

  absl::Status Free(void* data, size_t size, Stream& stream) override {
    if (InForkedChild()) return health();
    FERRY_RETURN_IF_ERROR(internal::CheckAllocation(*this, size, stream));
    RunDeferred();
    absl::Status status = machine_.BeginCall("Device::Free");
    const Machine::Lock lock(machine_);
    const std::shared_ptr<Region> region = machine_.memory.Find(data);
    if (region == nullptr || region->space != MemorySpace::kDevice ||
        region->data != data || region->size != size) {
      return absl::InvalidArgumentError(absl::StrCat(
          "cannot free ", size, " bytes that are not a live allocation"));
    }
    Lane& lane = LaneOf(stream);
    if (lane.capture == 0) {
      status.Update(FreeNow(region, lane));
    } else if (lane.capture == region->capture) {
      status.Update(Poison("free", *region, lane));
      machine_.memory.Detach(*region);
    } else {
      lane.freed_during_capture.push_back(region);
    }
    return status;
  }

  absl::Status TrimMemory() override {
    RunDeferred();
    FERRY_RETURN_IF_ERROR(machine_.BeginCall("Device::TrimMemory"));
    const Machine::Lock lock(machine_);
    machine_.memory.Trim();
    return absl::OkStatus();
  }

  absl::Status Pin(void* data, size_t size) override {
    if (data == nullptr || size == 0) {
      return absl::InvalidArgumentError("cannot pin an empty range");
    }
    FERRY_RETURN_IF_ERROR(machine_.BeginAllocation("Device::Pin"));
    const Machine::Lock lock(machine_);
    if (machine_.memory.Pin(data, size)) return absl::OkStatus();
    return absl::AlreadyExistsError("part of the range is pinned already");
  }

  absl::Status Unpin(void* data, size_t size) override {
    if (InForkedChild()) return health();
    absl::Status status = machine_.BeginCall("Device::Unpin");
    const Machine::Lock lock(machine_);
    const std::shared_ptr<Region> region = machine_.memory.Find(data);
    if (region == nullptr || region->space != MemorySpace::kPinned ||
        region->data != data || region->size != size) {
      return absl::InvalidArgumentError("the range is not one that was pinned");
    }
    if (health().ok()) {
      const absl::Status idle = CheckHost("unpin", Access::Write(data, size));
      // The caller is about to unmap what that work would touch.
      if (!idle.ok()) machine_.scheduler.Run(machine_.Everything().clock);
      status.Update(idle);
    }
    region->freed_at = std::numeric_limits<uint64_t>::max();
    machine_.memory.Detach(*region);
    ++machine_.memory.stats().device_synchronizations;
    return status;
  }

  absl::StatusOr<MemorySpace> SpaceOf(const void* data) const override {
    FERRY_RETURN_IF_ERROR(machine_.BeginCall("Device::SpaceOf"));
    const Machine::Lock lock(machine_);
    const std::shared_ptr<Region> region = machine_.memory.Find(data);
    return region == nullptr ? MemorySpace::kPageable : region->space;
  }

  absl::StatusOr<DeviceMemoryInfo> QueryMemory() const override {
    FERRY_RETURN_IF_ERROR(machine_.BeginCall("Device::QueryMemory"));
    const size_t total = machine_.options.memory_limit;
    return DeviceMemoryInfo{.free_bytes = total - stats().allocated_bytes,
                            .total_bytes = total};
  }

  absl::Status SynchronizeAll() override {
    FERRY_RETURN_IF_ERROR(machine_.BeginCall("Device::SynchronizeAll"));
    const Machine::Lock lock(machine_);
    if (std::ranges::any_of(machine_.lanes, &Lane::capture)) {
      return absl::FailedPreconditionError(
          "the device cannot be synchronised during a CUDA graph capture");
    }
    ++machine_.memory.stats().device_synchronizations;
    return machine_.Await(machine_.Everything());
  }

  DeviceStats stats() const override {
    if (InForkedChild()) return {};
    const Machine::Lock lock(machine_);
    return machine_.memory.stats();
  }

  absl::Status NoteHostAccess(absl::string_view name,
                              const Access& access) override {
    FERRY_RETURN_IF_ERROR(health());
    const Machine::Lock lock(machine_);
    const std::shared_ptr<Region> region = machine_.memory.Find(access.data);
    if (region == nullptr || access.size == 0) return absl::OkStatus();
    if (region->space == MemorySpace::kDevice) {
      return absl::InvalidArgumentError(
          absl::StrCat("\"", name, "\" touches device memory from the host"));
    }
    return CheckHost(name, access);
  }

  bool OmitsWaitAt(const CallSite& site) const override {
    return !InForkedChild() && wait_sites_.Omits(site);
  }

  std::vector<std::string> races() const override {
    const Machine::Lock lock(machine_);
    return machine_.races;
  }

  std::vector<std::string> TakeRaces() override {
    const Machine::Lock lock(machine_);
    return std::exchange(machine_.races, {});
  }

  std::vector<std::string> leaks() const override {
    const Machine::Lock lock(machine_);
    std::vector<std::string> lines;
    for (const auto& region : machine_.memory.LiveRegions()) {
      lines.push_back(
          region->space == MemorySpace::kPinned
              ? absl::StrCat(region->size, " bytes still pinned")
              : absl::StrCat(region->size, " bytes allocated on stream \"",
                             machine_.lanes[region->lane].name, "\""));
    }
    return lines;
  }

  SimCounters counters() const override {
    const Machine::Lock lock(machine_);
    return machine_.counters;
  }

  void Stall(Stream& stream) override {
    const Machine::Lock lock(machine_);
    machine_.scheduler.Hold(LaneOf(stream).index, /*delay=*/false);
  }

  void Delay(Stream& stream) override {
    const Machine::Lock lock(machine_);
    machine_.scheduler.Hold(LaneOf(stream).index, /*delay=*/true);
  }

  void Resume(Stream& stream) override {
    const Machine::Lock lock(machine_);
    machine_.Resume(LaneOf(stream));
  }

  void ResumeAll() override {
    const Machine::Lock lock(machine_);
    for (const Lane& lane : machine_.lanes) machine_.Resume(lane);
  }

  void RunReadyWork() override {
    const Machine::Lock lock(machine_);
    machine_.scheduler.RunSome(std::numeric_limits<size_t>::max());
  }

  void SpendStreamTime(Stream& stream, int64_t nanos) override {
    const Machine::Lock lock(machine_);
    // Touching nothing, it can fail only with the error that health() keeps.
    machine_
        .Submit(LaneOf(stream), {.kind = Work::Kind::kKernel, .nanos = nanos})
        .IgnoreError();
  }

  void SpendHostTime(int64_t nanos) override {
    const Machine::Lock lock(machine_);
    machine_.host_time += nanos;
  }

  void SetKernelTime(absl::string_view name, int64_t nanos) override {
    const Machine::Lock lock(machine_);
    machine_.kernel_times[std::string(name)] = nanos;
  }

  int64_t StreamTime(Stream& stream) const override {
    const Machine::Lock lock(machine_);
    return LaneOf(stream).time;
  }

  int64_t HostTime() const override {
    const Machine::Lock lock(machine_);
    return machine_.host_time;
  }

  absl::Status BeginCapture(Stream& stream) override {
    FERRY_RETURN_IF_ERROR(stream.RefuseCapture("another capture"));
    const Machine::Lock lock(machine_);
    LaneOf(stream).capture = NextUniqueId();
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<SimGraph>> EndCapture(
      Stream& stream) override {
    auto graph = std::make_shared<SimGraph>();
    graph->device = this;
    const Machine::Lock lock(machine_);
    Lane& lane = LaneOf(stream);
    if (std::exchange(lane.capture, 0) == 0) {
      return absl::FailedPreconditionError("the stream is not being captured");
    }
    graph->work.swap(lane.captured);
    graph->kept.swap(lane.kept_for_graph);
    lane.branch_ends.clear();
    absl::Status status = health();
    for (const auto& region : std::exchange(lane.freed_during_capture, {})) {
      status.Update(FreeNow(region, lane));
    }
    if (!status.ok()) return status;
    return graph;
  }

  absl::Status Replay(const SimGraph& graph, Stream& stream) override {
    if (graph.device != this) {
      return absl::InvalidArgumentError("the graph is another device's");
    }
    if (!graph.kept.empty()) {
      FERRY_RETURN_IF_ERROR(
          stream.RefuseCapture("a graph with Ferry's copies"));
    }
    FERRY_RETURN_IF_ERROR(machine_.BeginCall("SimDevice::Replay"));
    std::vector<Work> copies = graph.work;
    absl::Status status;
    {
      const Machine::Lock lock(machine_);
      status = machine_.Replay(LaneOf(stream), copies);
    }
    if (graph.kept.empty()) return status;
    FERRY_ASSIGN_OR_RETURN(const Fence done, stream.Record());
    const Machine::Lock lock(machine_);
    graph.replays.Add(done);
    return status;
  }

  void FailAllocation(uint64_t n) override {
    const Machine::Lock lock(machine_);
    machine_.failing_allocation = machine_.counters.allocations + n;
  }

  void FailCall(uint64_t n, bool sticky) override {
    const Machine::Lock lock(machine_);
    machine_.failing_call = machine_.counters.calls + n;
    machine_.failing_call_is_sticky = sticky;
  }

 private:
  std::shared_ptr<Stream> StreamOf(Lane& lane, void* handle)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_.mutex) {
    std::shared_ptr<Stream> stream = last_stream_[&lane].lock();
    if (stream != nullptr) return stream;
    stream =
        std::make_shared<SimStream>(shared_from_this(), machine_, lane, handle);
    last_stream_[&lane] = stream;
    return stream;
  }

  Lane& LaneOf(Stream& stream) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_.mutex) {
    ABSL_CHECK(&stream.device() == this) << "the stream is another device's";
    return static_cast<SimStream&>(stream).lane();
  }

  absl::Status CheckHost(absl::string_view name, const Access& access)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_.mutex) {
    FERRY_ASSIGN_OR_RETURN(
        const Work work,
        machine_.Prepare(Work::Kind::kBookkeeping, name, {access}));
    return machine_.CheckHostAccess(work);
  }

  absl::Status Poison(absl::string_view name, const Region& region, Lane& lane)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_.mutex) {
    FERRY_ASSIGN_OR_RETURN(
        Work work, machine_.Prepare(Work::Kind::kBookkeeping, name,
                                    {Access::Write(region.data, region.size)}));
    work.body = [data = region.data, size = region.size] {
      std::memset(data, kPoison, std::min(size, kMaxPoisonedBytes));
    };
    return machine_.Submit(lane, std::move(work));
  }

  absl::Status FreeNow(const std::shared_ptr<Region>& region, Lane& lane)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(machine_.mutex) {
    if (region->freed_at != 0) {
      return machine_.Report(absl::StrCat("use after free: a block of ",
                                          region->size, " is freed twice"));
    }
    absl::Status status = Poison("free", *region, lane);
    if (status.ok() || !health().ok()) machine_.memory.Free(region, lane.index);
    return status;
  }

  mutable Machine machine_;
  mutable internal::sim::WaitSites wait_sites_;
  std::map<void*, Lane*> lanes_ ABSL_GUARDED_BY(machine_.mutex);
  std::vector<Lane*> created_ ABSL_GUARDED_BY(machine_.mutex);
  std::map<const Lane*, std::weak_ptr<Stream>> last_stream_
      ABSL_GUARDED_BY(machine_.mutex);
};

}  // namespace

std::shared_ptr<SimDevice> SimDevice::Create(const SimOptions& options) {
  ABSL_CHECK(options.link_bytes_per_second > 0 &&
             options.device_bytes_per_second > 0 && options.launch_ns >= 0)
      << "SimOptions needs rates above zero and no negative time";
  return std::make_shared<Simulator>(options);
}

}  // namespace ferry
