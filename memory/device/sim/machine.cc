#include "ferry/memory/device/sim/machine.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/sim/access_history.h"
#include "ferry/memory/device/sim/address_space.h"
#include "ferry/memory/device/sim/scheduler.h"
#include "ferry/memory/device/sim/sim_options.h"
#include "ferry/memory/device/sim/vector_clock.h"

namespace ferry::internal::sim {
namespace {

// An unfinished fence says so at least once, and at most this often.
constexpr uint64_t kMaxPolls = 8;

// A host that polls this often and queues nothing is waiting for a delay.
constexpr uint64_t kPollsThatEndADelay = 200;

int64_t NanosFor(size_t bytes, double bytes_per_second) {
  return std::llround(static_cast<double>(bytes) * 1e9 / bytes_per_second);
}

const char* Verb(bool write) { return write ? "writes" : "reads"; }

}  // namespace

Machine::Lock::Lock(Machine& machine)
    : machine_(machine), lock_(&machine.mutex) {
  // After a failure the memory of queued work may be gone.
  if (!machine_.device_.health().ok()) machine_.scheduler.Abandon();
}

Machine::Lock::~Lock() { spent_ = machine_.scheduler.TakeSpent(); }

Machine::Machine(Device& device, const SimOptions& options)
    : options(options), scheduler(options.seed), device_(device) {}

absl::Status Machine::BeginCall(absl::string_view what) {
  if (device_.InForkedChild()) return device_.health();
  const Lock lock(*this);
  FERRY_RETURN_IF_ERROR(device_.health());
  if (++counters.calls != failing_call) return absl::OkStatus();
  ++counters.injected_faults;
  absl::Status error =
      absl::UnavailableError(absl::StrCat("injected fault in ", what));
  if (failing_call_is_sticky) device_.Fail(error);
  return error;
}

absl::Status Machine::BeginAllocation(absl::string_view what) {
  FERRY_RETURN_IF_ERROR(BeginCall(what));
  const Lock lock(*this);
  if (++counters.allocations != failing_allocation) return absl::OkStatus();
  ++counters.injected_faults;
  return absl::ResourceExhaustedError(
      absl::StrCat("injected fault in ", what, ": out of memory"));
}

Lane& Machine::AddLane(std::string name) {
  lanes.push_back({.index = scheduler.AddLane(), .name = std::move(name)});
  return lanes.back();
}

bool Machine::Recycle(Lane& lane, std::string name) {
  if (lane.capture != 0 ||
      host_clock_.at(lane.index) < lane.clock.at(lane.index)) {
    return false;
  }
  scheduler.Release(lane.index);
  lane.name = std::move(name);
  lane.time = 0;
  return true;
}

absl::StatusOr<Work> Machine::Prepare(Work::Kind kind, absl::string_view name,
                                      absl::Span<const Access> accesses) {
  auto known = names_.find(name);
  if (known == names_.end()) known = names_.emplace(name).first;
  Work work{.kind = kind, .name = &*known};
  for (const Access& access : accesses) {
    if (access.size == 0) continue;
    const auto subject = [&] {
      return absl::StrCat("\"", name, "\" ", Verb(access.write), " ",
                          access.size, " bytes");
    };
    std::shared_ptr<Region> region = memory.Find(access.data);
    if (region == nullptr) {
      return absl::InvalidArgumentError(
          absl::StrCat(subject(),
                       " of pageable memory; a stream takes only device memory "
                       "and pinned memory"));
    }
    if (region->freed_at != 0) {
      return Report(absl::StrCat("use after free: ", subject(),
                                 " that were freed on stream \"",
                                 lanes[region->lane].name, "\""));
    }
    const auto begin = static_cast<size_t>(
        static_cast<const std::byte*>(access.data) - region->data);
    if (access.size > region->size - begin) {
      return absl::OutOfRangeError(
          absl::StrCat(subject(), " at offset ", begin,
                       ", out of the bounds of a block of ", region->size));
    }
    work.touches.push_back({.region = std::move(region),
                            .begin = begin,
                            .end = begin + access.size,
                            .write = access.write});
  }
  return work;
}

absl::Status Machine::CheckRaces(const Work& work, const Lane* lane) {
  for (const Touch& touch : work.touches) {
    const Region& region = *touch.region;
    const AccessHistory::Use* earlier = region.history.FindConflict(
        touch.begin, touch.end, touch.write,
        lane != nullptr ? lane->clock : host_clock_);
    if (earlier == nullptr) continue;
    return Report(absl::StrCat(
        "race: \"", *work.name, "\" on ",
        lane != nullptr ? absl::StrCat("stream \"", lane->name, "\"")
                        : "the host",
        " ", Verb(touch.write), " bytes [", touch.begin, ", ", touch.end,
        ") of a ", region.space == MemorySpace::kDevice ? "device" : "pinned",
        " block of ", region.size, " without waiting for \"", *earlier->name,
        "\" on stream \"", lanes[earlier->epoch.lane].name, "\", which ",
        Verb(earlier->write), " them"));
  }
  return absl::OkStatus();
}

absl::Status Machine::CheckHostAccess(const Work& work) {
  return CheckRaces(work, nullptr);
}

absl::Status Machine::Submit(Lane& lane, Work&& work) {
  FERRY_RETURN_IF_ERROR(device_.health());
  if (lane.capture != 0) {
    lane.captured.push_back(std::move(work));
    return absl::OkStatus();
  }
  lane.clock.Join(host_clock_);
  FERRY_RETURN_IF_ERROR(CheckRaces(work, &lane));
  AdvanceTime(lane, work);
  if (work.run_by_caller) backlog_.CatchUp(work.touches);
  Scheduler::Body body;
  if (work.body) {
    body = backlog_.Add(work.name, work.touches, std::move(work.body));
  }
  const Epoch epoch = Push(lane, std::move(body));
  for (const Touch& touch : work.touches) {
    touch.region->history.Add(
        touch.begin, touch.end,
        {.epoch = epoch, .name = work.name, .write = touch.write});
  }
  return absl::OkStatus();
}

absl::Status Machine::Replay(Lane& lane, std::vector<Work>& graph) {
  std::map<size_t, Mark> ends;  // Of the work on branches, by position.
  absl::Status status;
  for (size_t i = 0; i < graph.size() && status.ok(); ++i) {
    Work& work = graph[i];
    const size_t branch = work.branch;
    if (std::ranges::any_of(work.touches, [](const Touch& touch) {
          return touch.region->freed_at != 0;
        })) {
      status =
          Report(absl::StrCat("use after free: \"", *work.name,
                              "\" is replayed after its memory was released"));
      break;
    }
    while (lane.branches.size() < branch) {
      lane.branches.push_back(&AddLane("a branch of a graph"));
    }
    Lane& on = branch == 0 ? lane : *lane.branches[branch - 1];
    if (branch != 0) Wait(on, Record(lane));
    if (work.after) Wait(on, ends.at(*work.after));
    status = Submit(on, std::move(work));
    if (branch != 0) ends.emplace(i, Record(on));
  }
  for (const auto& [position, end] : ends) Wait(lane, end);
  return status;
}

void Machine::AdvanceTime(Lane& lane, const Work& work) {
  if (work.kind == Work::Kind::kBookkeeping) return;
  size_t up = 0;
  size_t down = 0;
  size_t within = 0;
  for (const Touch& touch : work.touches) {
    const size_t size = touch.end - touch.begin;
    if (touch.region->space == MemorySpace::kDevice) {
      within += size;
    } else {
      (touch.write ? down : up) += size;
    }
  }
  counters.uploaded_bytes += up;
  counters.downloaded_bytes += down;
  const bool by_engine = work.kind == Work::Kind::kEngineCopy;
  ++(by_engine ? counters.engine_copies : counters.kernels);

  const int64_t nanos = work.nanos.value_or(
      options.launch_ns +
      std::max(NanosFor(std::max(up, down), options.link_bytes_per_second),
               NanosFor(within, options.device_bytes_per_second)));
  const int64_t ready = std::max(lane.time, host_time);
  if (by_engine && up + down > 0) {
    LinkSchedule& link = up > 0 ? upload_link_ : download_link_;
    lane.time = link.Reserve(host_time, ready, nanos);
  } else {
    lane.time = ready + nanos;
  }
}

Epoch Machine::Push(Lane& lane, Scheduler::Body body, Epoch after) {
  idle_polls_ = 0;
  if (!device_.health().ok()) scheduler.Abandon();
  const Epoch epoch = scheduler.Push(lane.index, std::move(body), after);
  lane.clock.Join(epoch);
  lane.time = std::max(lane.time, host_time);
  return epoch;
}

Mark Machine::Record(Lane& lane) {
  lane.clock.Join(host_clock_);
  const Epoch epoch = Push(lane, nullptr);
  return {.epoch = epoch,
          .clock = lane.clock,
          .time = lane.time,
          .polls_left = 1 + scheduler.Draw(kMaxPolls)};
}

void Machine::Wait(Lane& lane, const Mark& mark) {
  ++counters.stream_waits;
  Push(lane, nullptr, mark.epoch);
  lane.clock.Join(mark.clock);
  lane.time = std::max(lane.time, mark.time);
}

bool Machine::Poll(Mark& mark) {
  if (!scheduler.HasRun(mark.epoch)) {
    if (++idle_polls_ > kPollsThatEndADelay) scheduler.EndDelays(mark.clock);
    if (scheduler.IsHeld(mark.clock)) return false;
    if (mark.polls_left > 0) {
      --mark.polls_left;
      return false;
    }
    scheduler.Run(mark.clock);
  }
  host_clock_.Join(mark.clock);
  return true;
}

absl::Status Machine::Await(const Mark& mark) {
  if (!host_clock_.Covers(mark.epoch)) ++counters.host_waits;
  if (scheduler.IsHeld(mark.clock)) ++counters.forced_waits;
  // Device::Fail signals nothing, so the wait polls its health.
  while (options.stalls_block_host && scheduler.IsStalled(mark.clock) &&
         device_.health().ok()) {
    resumed_.WaitWithTimeout(&mutex, absl::Milliseconds(1));
  }
  FERRY_RETURN_IF_ERROR(device_.health());
  scheduler.Run(mark.clock);
  host_clock_.Join(mark.clock);
  host_time = std::max(host_time, mark.time);
  return absl::OkStatus();
}

Mark Machine::Everything() const {
  Mark mark;
  for (const Lane& lane : lanes) {
    mark.clock.Join(lane.clock);
    mark.time = std::max(mark.time, lane.time);
    const Epoch tail{.lane = lane.index, .position = lane.clock.at(lane.index)};
    if (!host_clock_.Covers(tail)) mark.epoch = tail;
  }
  return mark;
}

void Machine::Resume(const Lane& lane) {
  scheduler.Release(lane.index);
  resumed_.SignalAll();
}

absl::Status Machine::Report(std::string finding) {
  races.push_back(std::move(finding));
  return absl::InternalError(races.back());
}

}  // namespace ferry::internal::sim
