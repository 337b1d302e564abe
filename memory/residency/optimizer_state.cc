#include "ferry/memory/residency/optimizer_state.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cstring>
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

namespace ferry {
namespace {

constexpr size_t kMaxDefaultBudget = 3 * kGiB;

struct Group {
  Storage home;
  Fence copied;         // Its latest copy, either way.
  bool is_zero = true;  // Nothing has been written to it, not even its home.
  bool is_due = false;  // In the update under way.
  std::optional<size_t> offset =
      std::nullopt;  // In the window, if it is current there.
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
    if (window.size() >= window_size) return absl::OkStatus();
    // Every group in it has been written back, or is being.
    for (auto& [number, group] : groups) group.offset.reset();
    tenants.clear();
    head = 0;
    window.Reset();
    FERRY_ASSIGN_OR_RETURN(window,
                           engine->allocator().Allocate(window_size, stream));
    FERRY_ASSIGN_OR_RETURN(allocated, stream.Record());
    return absl::OkStatus();
  }

  // The window is a ring. Starts bringing a group to its head, unless that
  // would displace one that is still due.
  absl::StatusOr<bool> Fetch(size_t number, const Fence& start) {
    Group& group = groups.at(number);
    const size_t size = group.home.size();
    const size_t offset = head + size <= window.size() ? head : 0;
    const size_t end = offset + RoundUp(size, Device::kAlignment);
    const auto first = tenants.lower_bound(offset);
    const auto last = tenants.lower_bound(end);
    FenceSet after = start;
    after.Add(allocated);
    after.Add(group.copied);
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
    // For zeros, this only gathers the fences into one.
    FERRY_ASSIGN_OR_RETURN(const Fence fetched,
                           engine->Bulk({{&window, offset, &group.home, 0,
                                          group.is_zero ? 0 : size}},
                                        after, {.name = "optimizer state"}));
    tenants.erase(first, last);
    if (rest) tenants.emplace(end, *std::move(rest));
    tenants.emplace(offset, Tenant{number, end, fetched});
    group.offset = offset;
    group.copied = fetched;
    head = end;
    return true;
  }

  absl::Status Run(size_t number, Stream& stream, Kernel kernel, bool writes) {
    Group& group = groups.at(number);
    assert(group.offset.has_value());
    const size_t offset = *group.offset;
    const size_t size = group.home.size();
    FERRY_ASSIGN_OR_RETURN(const Tensor bytes,
                           Tensor::View(window, DType::kBytes,
                                        {static_cast<int64_t>(size)}, offset));
    FERRY_RETURN_IF_ERROR(
        engine->TimedWaitFor(stream, group.copied, "wait: optimizer"));
    FenceSet& vacated = tenants.at(offset).vacated;
    if (writes) FERRY_RETURN_IF_ERROR(stream.WaitFor(vacated));
    absl::Status status;
    const bool fills = group.is_zero;
    if (fills) status = stream.Fill(bytes.data(), 0, size);
    if (status.ok()) {
      group.is_zero = false;
      const internal::HostScope scope(engine->host_clock(),
                                      internal::HostWork::kCallback);
      status = kernel(number, bytes);
    }
    const auto write_back = [&]() -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(const Fence updated, stream.Record());
      vacated.Add(updated);
      if (!writes && !fills) {
        window.RecordFence(updated);
        return absl::OkStatus();
      }
      FERRY_ASSIGN_OR_RETURN(
          group.copied, engine->Bulk({{&group.home, 0, &window, offset, size}},
                                     vacated, {.name = "optimizer state"}));
      vacated = group.copied;
      return absl::OkStatus();
    };
    // Otherwise the home would be out of date, with nothing to show it.
    const absl::Status written = write_back();
    engine->device().Fail(written);
    status.Update(written);
    group.is_due = false;
    return status;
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
    std::ranges::stable_sort(order, {}, [&](size_t number) {
      const std::optional<size_t>& offset = groups.at(number).offset;
      if (!offset) return kUnlimited;
      return *offset + (*offset < head ? window.size() : 0);
    });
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
      if (group->home.IsShared()) continue;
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
      status.Update(ShowIfHeld(found->second));
    }
    return status;
  }

  static absl::Status Show(Group& group) {
    const Storage& home = group.home;
    FERRY_RETURN_IF_ERROR(group.copied.Synchronize());
    FERRY_RETURN_IF_ERROR(
        home.device()->NoteHostAccess("optimizer state on the host",
                                      Access::Write(home.data(), home.size())));
    if (std::exchange(group.is_zero, false)) {
      std::memset(home.data(), 0, home.size());
    }
    group.offset.reset();
    return absl::OkStatus();
  }

  // Whoever holds its home may look, or write, at any time.
  static absl::Status ShowIfHeld(Group& group) {
    return group.home.IsShared() ? Show(group) : absl::OkStatus();
  }

  std::shared_ptr<TransferEngine> engine;
  size_t window_size = 0;
  Storage window = {};
  Fence allocated = {};
  std::map<size_t, Tenant> tenants = {};  // By offset. None spans `head`.
  size_t head = 0;
  std::map<size_t, Group> groups = {};
  size_t next_number = 0;
};

absl::StatusOr<std::unique_ptr<OptimizerState>> OptimizerState::Create(
    TransferEngine& engine, const Options& options) {
  const size_t expected = options.expected_bytes;
  const PinnedPool::Stats pool = engine.pinned_pool().stats();
  if (expected >
      std::min<size_t>(pool.limit_bytes - pool.live_bytes, kMaxBytes)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the optimizer's state needs ", FormatBytes(expected),
                     " of pinned memory, but ", FormatBytes(pool.live_bytes),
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

absl::StatusOr<size_t> OptimizerState::Add(size_t size) {
  State& state = *state_;
  if (size == 0)
    return absl::InvalidArgumentError("a group of state cannot be empty");
  FERRY_ASSIGN_OR_RETURN(Storage home,
                         state.engine->pinned_pool().Allocate(size));
  state.groups.emplace(state.next_number, Group{std::move(home), {}});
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

absl::Status OptimizerState::Clear(size_t group) {
  FERRY_ASSIGN_OR_RETURN(Group* const found, state_->Find(group));
  found->is_zero = true;
  found->offset.reset();
  return State::ShowIfHeld(*found);
}

absl::StatusOr<Storage> OptimizerState::Host(size_t group) {
  FERRY_ASSIGN_OR_RETURN(Group* const found, state_->Find(group));
  FERRY_RETURN_IF_ERROR(State::Show(*found));
  return found->home;
}

size_t OptimizerState::device_bytes() const { return state_->window_size; }

}  // namespace ferry
