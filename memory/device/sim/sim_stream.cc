#include "ferry/memory/device/sim/sim_stream.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/backend.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/sim/machine.h"
#include "ferry/memory/device/strided_copy.h"

namespace ferry::internal::sim {
namespace {

// A layout with more dense runs than this is taken to touch its gaps too.
constexpr size_t kMaxRuns = 1024;

class SimEvent final : public Event {
 public:
  SimEvent(Machine& machine, Mark mark, bool timed)
      : machine_(machine), mark_(std::move(mark)), timed_(timed) {}

  const Mark& mark() const { return mark_; }

  absl::StatusOr<bool> IsDone() override {
    FERRY_RETURN_IF_ERROR(machine_.BeginCall("Fence::IsDone"));
    const Machine::Lock lock(machine_);
    FERRY_RETURN_IF_ERROR(device().health());
    return machine_.Poll(mark_);
  }

  absl::Status BlockUntilDone() override {
    FERRY_RETURN_IF_ERROR(machine_.BeginCall("Fence::Synchronize"));
    const Machine::Lock lock(machine_);
    return machine_.Await(mark_);
  }

  absl::StatusOr<int64_t> NanosSince(const Event& start) override {
    const auto& other = static_cast<const SimEvent&>(start);
    if (!timed_ || !other.timed_) return NotTimed();
    FERRY_RETURN_IF_ERROR(machine_.BeginCall("Fence::NanosSince"));
    const Machine::Lock lock(machine_);
    if (!machine_.scheduler.HasRun(mark_.epoch) ||
        !machine_.scheduler.HasRun(other.mark_.epoch)) {
      return NotDoneYet();
    }
    return mark_.time - other.mark_.time;
  }

 private:
  Machine& machine_;
  Mark mark_;
  bool timed_;
};

absl::Status NotCapturing() {
  return absl::FailedPreconditionError("the stream is not being captured");
}

// Whether one of the accesses writes bytes that another touches.
bool Collide(std::vector<Access> accesses) {
  std::ranges::sort(accesses, std::less<>(), &Access::data);
  uintptr_t touched_end = 0;
  uintptr_t written_end = 0;
  for (const Access& access : accesses) {
    const auto begin = reinterpret_cast<uintptr_t>(access.data);
    if (begin < (access.write ? touched_end : written_end)) return true;
    touched_end = std::max(touched_end, begin + access.size);
    if (access.write) written_end = begin + access.size;
  }
  return false;
}

// Adds the dense runs of the destination or the source of `copy`.
void AddRuns(const StridedCopy& copy, bool write, std::vector<Access>& out) {
  const size_t* strides = write ? copy.dst_strides : copy.src_strides;
  std::vector<std::pair<size_t, size_t>> dims;  // Stride and extent.
  size_t span = copy.element_size;
  for (int d = 0; d < copy.rank; ++d) {
    dims.emplace_back(strides[d], copy.shape[d]);
    span += strides[d] * (copy.shape[d] - 1);
  }
  std::ranges::sort(dims);
  size_t run = copy.element_size;
  std::vector<size_t> offsets = {0};
  for (const auto& [stride, extent] : dims) {
    if (stride <= run) {
      run += stride * (extent - 1);
    } else if (offsets.size() * extent <= kMaxRuns) {
      const size_t inner = offsets.size();
      for (size_t i = inner; i < inner * extent; ++i) {
        offsets.push_back(offsets[i - inner] + stride);
      }
    } else {
      offsets = {0};
      run = span;
      break;
    }
  }
  const auto* base = static_cast<const std::byte*>(write ? copy.dst : copy.src);
  for (const size_t offset : offsets) {
    out.push_back({.data = base + offset, .size = run, .write = write});
  }
}

}  // namespace

SimStream::SimStream(std::shared_ptr<Device> device, Machine& machine,
                     Lane& lane, void* handle)
    : CapturableStream(std::move(device)),
      machine_(machine),
      lane_(lane),
      handle_(handle) {}

absl::StatusOr<Fence> SimStream::MakeFence(bool timed) {
  FERRY_RETURN_IF_ERROR(RefuseCapture("recording a fence"));
  FERRY_RETURN_IF_ERROR(machine_.BeginCall("Stream::Record"));
  const Machine::Lock lock(machine_);
  Mark mark = machine_.Record(lane_);
  const uint64_t sequence = mark.epoch.position;
  return Fence(std::make_unique<SimEvent>(machine_, std::move(mark), timed),
               *this, sequence);
}

absl::Status SimStream::WaitForEvent(Event& event) {
  if (&event.device() != &device()) {
    return absl::InvalidArgumentError(
        "a stream cannot wait for a fence of another sim device");
  }
  FERRY_RETURN_IF_ERROR(RefuseCapture("waiting for another stream"));
  FERRY_RETURN_IF_ERROR(machine_.BeginCall("Stream::WaitFor"));
  const Machine::Lock lock(machine_);
  machine_.Wait(lane_, static_cast<SimEvent&>(event).mark());
  return absl::OkStatus();
}

absl::Status SimStream::Queue(Work::Kind kind, absl::string_view name,
                              absl::Span<const Access> accesses,
                              std::function<void()> body) {
  FERRY_RETURN_IF_ERROR(kind == Work::Kind::kBookkeeping
                            ? device().health()
                            : machine_.BeginCall(name));
  Work work;  // A refused body is destroyed after the lock is released.
  const Machine::Lock lock(machine_);
  FERRY_ASSIGN_OR_RETURN(work, machine_.Prepare(kind, name, accesses));
  work.body = std::move(body);
  const auto fixed = machine_.kernel_times.find(name);
  if (fixed != machine_.kernel_times.end()) work.nanos = fixed->second;
  return machine_.Submit(lane_, std::move(work));
}

absl::Status SimStream::CopyAll(Work::Kind kind, absl::string_view name,
                                absl::Span<const RawCopy> copies) {
  std::vector<RawCopy> kept;
  std::vector<Access> accesses;
  for (const RawCopy& copy : copies) {
    if (copy.size == 0) continue;
    kept.push_back(copy);
    accesses.push_back(Access::Read(copy.src, copy.size));
    accesses.push_back(Access::Write(copy.dst, copy.size));
  }
  if (kept.empty()) return device().health();
  if (Collide(accesses)) {
    return absl::InvalidArgumentError(
        "a copy's destination overlaps a source or another destination");
  }
  return Queue(kind, name, accesses, [kept = std::move(kept)] {
    for (const RawCopy& copy : kept) std::memcpy(copy.dst, copy.src, copy.size);
  });
}

absl::Status SimStream::Copy(const RawCopy& copy) {
  return CopyAll(Work::Kind::kEngineCopy, "copy", {&copy, 1});
}

absl::Status SimStream::CopyByKernel(absl::Span<const RawCopy> copies) {
  return CopyAll(Work::Kind::kKernel, "copy by kernel", copies);
}

absl::Status SimStream::CopyStrided(const StridedCopy& copy) {
  FERRY_ASSIGN_OR_RETURN(const StridedCopy simple, Simplify(copy));
  if (ElementCount(simple) == 0) return device().health();
  std::vector<Access> accesses;
  AddRuns(simple, /*write=*/false, accesses);
  AddRuns(simple, /*write=*/true, accesses);
  return Queue(Work::Kind::kKernel, "strided copy", accesses,
               [simple] { CopyOnHost(simple); });
}

absl::Status SimStream::Fill(void* dst, uint8_t value, size_t size) {
  if (size == 0) return device().health();
  return Queue(Work::Kind::kKernel, "fill", {Access::Write(dst, size)},
               [=] { std::memset(dst, value, size); });
}

absl::Status SimStream::LaunchHostKernel(absl::string_view name,
                                         absl::Span<const Access> accesses,
                                         std::function<void()> body) {
  return Queue(Work::Kind::kKernel, name, accesses, std::move(body));
}

absl::Status SimStream::BeginKernel(absl::string_view name,
                                    absl::Span<const Access> accesses) {
  FERRY_RETURN_IF_ERROR(machine_.BeginCall(name));
  const Machine::Lock lock(machine_);
  FERRY_ASSIGN_OR_RETURN(Work work,
                         machine_.Prepare(Work::Kind::kKernel, name, accesses));
  work.run_by_caller = true;
  return machine_.Submit(lane_, std::move(work));
}

absl::Status SimStream::NoteAccess(absl::string_view name,
                                   const Access& access) {
  return Queue(Work::Kind::kBookkeeping, name, {access}, nullptr);
}

absl::StatusOr<bool> SimStream::IsCapturing() const {
  FERRY_ASSIGN_OR_RETURN(const uint64_t capture, CaptureId());
  return capture != 0;
}

absl::StatusOr<uint64_t> SimStream::CaptureId() const {
  FERRY_RETURN_IF_ERROR(device().health());
  const Machine::Lock lock(machine_);
  return lane_.capture;
}

absl::StatusOr<GraphNode> SimStream::CopyBeside(
    absl::Span<const RawCopy> copies, GraphNode after) {
  FERRY_ASSIGN_OR_RETURN(const uint64_t capture, CaptureId());
  if (capture == 0) return NotCapturing();
  FERRY_RETURN_IF_ERROR(CopyAll(Work::Kind::kEngineCopy, "copy", copies));
  const Machine::Lock lock(machine_);
  const size_t position = lane_.captured.size() - 1;
  Work& work = lane_.captured.back();
  if (after.capture == capture) work.after = after.handle;
  // Sharing a branch with any other work would add an order that is not there.
  auto end = std::ranges::find(lane_.branch_ends, work.after);
  if (end == lane_.branch_ends.end()) end = lane_.branch_ends.emplace(end);
  *end = position;
  work.branch = 1 + (end - lane_.branch_ends.begin());
  return GraphNode{capture, position};
}

absl::Status SimStream::Join(GraphNode node) {
  FERRY_RETURN_IF_ERROR(machine_.BeginCall("Stream::WaitFor"));
  const Machine::Lock lock(machine_);
  return machine_.Submit(lane_, {.after = node.handle});
}

absl::Status SimStream::KeepForGraph(std::shared_ptr<const void> kept) {
  FERRY_RETURN_IF_ERROR(machine_.BeginCall("keeping memory for a graph"));
  const Machine::Lock lock(machine_);
  if (lane_.capture == 0) return NotCapturing();
  lane_.kept_for_graph.push_back(std::move(kept));
  return absl::OkStatus();
}

}  // namespace ferry::internal::sim
