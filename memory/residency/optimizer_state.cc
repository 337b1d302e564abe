#include "ferry/memory/residency/optimizer_state.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/codec.h"
#include "ferry/memory/residency/state_home.h"

namespace ferry {
namespace {

constexpr size_t kMaxDefaultBudget = 3 * kGiB;

struct Group {
  internal::StateHome home;
  FenceSet last = {};   // The latest work on it, at home or in the window.
  bool is_due = false;  // In the update under way.
  std::optional<size_t> offset = {};  // In the window, if it is current there.
};

// A part of the window that has held a group.
struct Tenant {
  size_t group;
  size_t end;
  FenceSet vacated;  // The last work on it.
};

}  // namespace

struct OptimizerState::State {
  absl::StatusOr<Group*> Find(size_t group) {
    FERRY_RETURN_IF_ERROR(engine->device().health());
    if (const auto found = groups.find(group); found != groups.end()) {
      return &found->second;
    }
    return absl::NotFoundError(
        absl::StrCat("the optimizer's state has no group ", group));
  }

  // Null if the tenant at `offset` has been removed, or has a newer copy.
  Group* Occupant(size_t offset, const Tenant& tenant) {
    const auto found = groups.find(tenant.group);
    return found != groups.end() && found->second.offset == offset
               ? &found->second
               : nullptr;
  }

  absl::Status AllocateWindow(Stream& stream) {
    const size_t size =
        scratch_size == 0
            ? window_size
            : RoundDown(window_size - scratch_size, Device::kAlignment);
    if (window.size() >= window_size && ring_size == size) {
      return absl::OkStatus();
    }
    // Every group in it has been written back, or is being.
    for (auto& [number, group] : groups) group.offset.reset();
    tenants.clear();
    head = 0;
    window.Reset();
    ring_size = size;
    FERRY_ASSIGN_OR_RETURN(Storage bytes,
                           engine->allocator().Allocate(window_size, stream));
    FERRY_ASSIGN_OR_RETURN(allocated, stream.Record());
    window = std::move(bytes);
    return absl::OkStatus();
  }

  // Starts bringing a group to the ring's head, unless that would displace one
  // that is still due.
  absl::StatusOr<bool> Fetch(size_t number, const Fence& start) {
    Group& group = groups.at(number);
    const size_t stored = group.home.stored();
    FERRY_ASSIGN_OR_RETURN(const size_t wanted, group.home.Wanted());
    const size_t size = std::max(stored, wanted);
    const size_t offset = head + size <= ring_size ? head : 0;
    const size_t end = offset + RoundUp(size, Device::kAlignment);
    const auto first = tenants.lower_bound(offset);
    const auto last = tenants.lower_bound(end);
    FenceSet after = group.last;
    after.Add(start);
    after.Add(allocated);
    for (auto tenant = first; tenant != last; ++tenant) {
      const Group* occupant = Occupant(tenant->first, tenant->second);
      if (occupant != nullptr && occupant->is_due) return false;
      after.Merge(tenant->second.vacated);
    }
    // What is left of a tenant that is partly displaced keeps its fence.
    std::optional<Tenant> rest;
    for (auto tenant = first; tenant != last; ++tenant) {
      if (Group* occupant = Occupant(tenant->first, tenant->second))
        occupant->offset.reset();
      if (tenant->second.end > end) rest = tenant->second;
    }
    // Zeros need not queue behind other uploads.
    if (stored > 0) {
      FERRY_ASSIGN_OR_RETURN(
          after,
          engine->Bulk({{&window, offset, &group.home.storage(), 0, stored}},
                       after, {.name = "optimizer state"}));
    }
    tenants.erase(first, last);
    if (rest) tenants.emplace(end, *std::move(rest));
    tenants.emplace(offset, Tenant{number, end, after});
    group.offset = offset;
    group.last = std::move(after);
    head = end;
    return true;
  }

  absl::Status Await(const FenceSet& fences, Stream& stream) const {
    for (const Fence& fence : fences) {
      if (fence.event()->stream_id() == stream.id()) continue;
      FERRY_RETURN_IF_ERROR(
          engine->TimedWaitFor(stream, fence, "wait: optimizer"));
    }
    return absl::OkStatus();
  }

  absl::Status Run(size_t number, Stream& stream, Kernel kernel, bool writes) {
    Group& group = groups.at(number);
    internal::StateHome& home = group.home;
    assert(group.offset.has_value());
    const size_t packed = *group.offset;
    Tenant& tenant = tenants.at(packed);
    FERRY_ASSIGN_OR_RETURN(const size_t wanted, home.Wanted());
    const size_t stored = std::min(wanted, tenant.end - packed);
    writes |= home.stored() == 0;
    const bool in_scratch =
        home.is_compressed() || (writes && stored < home.size());
    const size_t plain = in_scratch ? ring_size : packed;
    FERRY_ASSIGN_OR_RETURN(
        const Tensor bytes,
        Tensor::View(window, DType::kBytes, {static_cast<int64_t>(home.size())},
                     plain));
    FERRY_RETURN_IF_ERROR(Await(group.last, stream));
    if (in_scratch) FERRY_RETURN_IF_ERROR(stream.WaitFor(scratch_vacated));

    absl::Status status = home.Load(window, plain, packed, stream);
    writes &= status.ok();
    if (status.ok()) {
      const internal::HostScope scope(engine->host_clock(),
                                      internal::HostWork::kCallback);
      status = kernel(number, bytes);
    }
    const auto finish = [&]() -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(
          Fence done,
          writes ? home.Store(codec, window, plain, packed, stored, stream)
                 : stream.Record());
      if (in_scratch) scratch_vacated = done;
      window.RecordFence(done);
      home.storage().RecordFence(done);
      if (writes) {
        FERRY_ASSIGN_OR_RETURN(
            done, engine->Bulk({{&home.storage(), 0, &window, packed, stored}},
                               done, {.name = "optimizer state"}));
      }
      group.last = tenant.vacated = done;
      return absl::OkStatus();
    };
    // Otherwise the home would be out of date, with nothing to show it.
    const absl::Status finished = finish();
    engine->device().Fail(finished);
    status.Update(finished);
    group.is_due = false;
    // Its next fetch gives it more room.
    if (writes && stored < wanted) group.offset.reset();
    return status;
  }

  size_t PlaceInLine(size_t number) const {
    const std::optional<size_t>& offset = groups.at(number).offset;
    if (!offset) return kUnlimited;
    return *offset + (*offset < head ? window.size() : 0);
  }

  // Those in the window first, from the next to be displaced.
  absl::StatusOr<std::vector<size_t>> Order(absl::Span<const size_t> numbers) {
    for (const size_t number : numbers) {
      FERRY_ASSIGN_OR_RETURN(Group* const group, Find(number));
      if (std::exchange(group->is_due, true)) {
        return absl::InvalidArgumentError(
            absl::StrCat("group ", number, " is named twice"));
      }
    }
    std::vector<size_t> order(numbers.begin(), numbers.end());
    std::ranges::stable_sort(
        order, {}, [&](size_t number) { return PlaceInLine(number); });
    return order;
  }

  absl::Status RunAll(absl::Span<const size_t> numbers, Stream& stream,
                      Kernel kernel, bool writes) {
    FERRY_ASSIGN_OR_RETURN(const std::vector<size_t> order, Order(numbers));
    // Work on the stream may still be writing to a home.
    FERRY_ASSIGN_OR_RETURN(const Fence start, stream.Record());
    size_t fetched = 0;
    for (const size_t number : order) {
      for (bool has_room = true; has_room && fetched < order.size();) {
        if (!groups.at(order[fetched]).offset) {
          FERRY_ASSIGN_OR_RETURN(has_room, Fetch(order[fetched], start));
        }
        fetched += has_room ? 1 : 0;
      }
      FERRY_RETURN_IF_ERROR(Run(number, stream, kernel, writes));
    }
    return absl::OkStatus();
  }

  absl::Status FetchAll(absl::Span<const size_t> numbers, Stream& stream) {
    std::optional<Fence> start;
    for (const size_t number : numbers) {
      FERRY_ASSIGN_OR_RETURN(Group* const group, Find(number));
      // Whoever holds its home may still write to that.
      if (group->home.storage().IsShared()) continue;
      if (!group->offset) {
        if (!start) {
          FERRY_ASSIGN_OR_RETURN(start, stream.Record());
        }
        FERRY_ASSIGN_OR_RETURN(const bool has_room, Fetch(number, *start));
        if (!has_room) break;
      }
      group->is_due = true;
    }
    return absl::OkStatus();
  }

  // Runs `work`, which may make the groups due.
  absl::Status Pass(absl::Span<const size_t> numbers, Stream& stream,
                    absl::FunctionRef<absl::Status()> work) {
    FERRY_RETURN_IF_ERROR(engine->device().CheckStream(stream));
    FERRY_RETURN_IF_ERROR(
        stream.RefuseCapture("an update of offloaded optimizer state"));
    if (numbers.empty()) return absl::OkStatus();
    const internal::HostScope scope(engine->host_clock(),
                                    internal::HostWork::kWeights);
    FERRY_RETURN_IF_ERROR(AllocateWindow(stream));
    absl::Status status = work();
    for (const size_t number : numbers) {
      const auto found = groups.find(number);
      if (found == groups.end()) continue;
      found->second.is_due = false;
      status.Update(ShowIfHeld(number));
    }
    return status;
  }

  // Takes a compressed group through the window, to store it plain.
  absl::Status Expand(size_t number) {
    if (own_stream == nullptr) {
      FERRY_ASSIGN_OR_RETURN(own_stream, engine->device().CreateStream(
                                             {.name = "optimizer state",
                                              .may_be_captured = false}));
    }
    if (!window) FERRY_RETURN_IF_ERROR(AllocateWindow(*own_stream));
    groups.at(number).offset.reset();
    FERRY_RETURN_IF_ERROR(Fetch(number, Fence()).status());
    return Run(
        number, *own_stream,
        [](size_t, const Tensor&) { return absl::OkStatus(); },
        /*writes=*/true);
  }

  absl::Status Show(size_t number) {
    Group& group = groups.at(number);
    group.home.StayPlain();
    if (group.home.is_compressed()) FERRY_RETURN_IF_ERROR(Expand(number));
    FERRY_RETURN_IF_ERROR(group.last.Synchronize());
    group.offset.reset();
    return group.home.Show();
  }

  // Whoever holds its home may look, or write, at any time.
  absl::Status ShowIfHeld(size_t number) {
    return groups.at(number).home.storage().IsShared() ? Show(number)
                                                       : absl::OkStatus();
  }

  std::shared_ptr<TransferEngine> engine;
  size_t window_size = 0;
  // The window is a ring of groups as they are stored, and then the scratch, in
  // which compressed ones are updated. A group that is larger than the ring
  // displaces all others, and so may use the scratch too.
  Storage window = {};
  size_t ring_size = 0;
  size_t scratch_size = 0;
  Fence scratch_vacated = {};
  Fence allocated = {};
  std::map<size_t, Tenant> tenants = {};  // By offset. None spans `head`.
  size_t head = 0;
  std::map<size_t, Group> groups = {};
  size_t next_number = 0;
  Codec codec = {};
  std::shared_ptr<Stream> own_stream = {};
};

absl::StatusOr<std::unique_ptr<OptimizerState>> OptimizerState::Create(
    TransferEngine& engine, const Options& options) {
  const size_t expected = options.expected_bytes;
  const PinnedPool::Stats pool = engine.pinned_pool().stats();
  const size_t room =
      std::min<size_t>(pool.limit_bytes - pool.live_bytes, kMaxBytes);
  // A group that may be compressed has room for bytes that grow instead.
  if (expected > room - room / 100) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the optimizer's state needs ", FormatBytes(expected),
        " of pinned memory and 1% to spare, but ", FormatBytes(pool.live_bytes),
        " of pinned_pool.limit's ", FormatBytes(pool.limit_bytes),
        " are in use. By default that limit is this rank's share "
        "of three quarters of the host's memory"));
  }
  const size_t budget = options.device_budget.value_or(
      std::min(expected / 5 * 2, kMaxDefaultBudget));
  return std::unique_ptr<OptimizerState>(
      new OptimizerState(std::make_unique<State>(engine.shared_from_this(),
                                                 std::min(budget, expected))));
}

OptimizerState::OptimizerState(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

OptimizerState::~OptimizerState() = default;

absl::StatusOr<size_t> OptimizerState::Add(size_t size, DType dtype) {
  State& state = *state_;
  if (size == 0)
    return absl::InvalidArgumentError("a group of state cannot be empty");
  const bool compresses = size <= state.window_size / 4 &&
                          internal::StateHome::Shrinks(dtype, size);
  FERRY_ASSIGN_OR_RETURN(
      internal::StateHome home,
      internal::StateHome::Allocate(state.engine->pinned_pool(), size,
                                    compresses ? dtype : DType::kBytes));
  state.groups.emplace(state.next_number, Group{std::move(home)});
  if (compresses) state.scratch_size = std::max(state.scratch_size, size);
  state.window_size = std::max(state.window_size, size);
  return state.next_number++;
}

absl::Status OptimizerState::Remove(size_t group) {
  FERRY_RETURN_IF_ERROR(state_->Find(group).status());
  state_->groups.erase(group);
  return absl::OkStatus();
}

absl::Status OptimizerState::Update(absl::Span<const size_t> groups,
                                    Stream& stream, Kernel kernel) {
  return state_->Pass(groups, stream, [&] {
    return state_->RunAll(groups, stream, kernel, /*writes=*/true);
  });
}

absl::Status OptimizerState::Read(absl::Span<const size_t> groups,
                                  Stream& stream, Kernel kernel) {
  return state_->Pass(groups, stream, [&] {
    return state_->RunAll(groups, stream, kernel, /*writes=*/false);
  });
}

absl::Status OptimizerState::Prefetch(absl::Span<const size_t> groups,
                                      Stream& stream) {
  return state_->Pass(groups, stream,
                      [&] { return state_->FetchAll(groups, stream); });
}

std::vector<size_t> OptimizerState::InWindow() const {
  std::vector<size_t> numbers;
  for (const auto& [number, group] : state_->groups) {
    if (group.offset) numbers.push_back(number);
  }
  std::ranges::sort(numbers, {},
                    [&](size_t number) { return state_->PlaceInLine(number); });
  return numbers;
}

absl::Status OptimizerState::Clear(size_t group) {
  FERRY_ASSIGN_OR_RETURN(Group* const found, state_->Find(group));
  found->home.Clear();
  found->offset.reset();
  return state_->ShowIfHeld(group);
}

absl::StatusOr<Tensor> OptimizerState::Host(size_t group) {
  FERRY_ASSIGN_OR_RETURN(Group* const found, state_->Find(group));
  FERRY_RETURN_IF_ERROR(state_->Show(group));
  return Tensor::View(found->home.storage(), DType::kBytes,
                      {static_cast<int64_t>(found->home.size())});
}

size_t OptimizerState::device_bytes() const { return state_->window_size; }

}  // namespace ferry
