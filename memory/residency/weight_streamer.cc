#include "ferry/memory/residency/weight_streamer.h"

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/residency/coded_weights.h"
#include "ferry/memory/residency/slot_plan.h"
#include "ferry/memory/residency/weight_mover.h"
#include "ferry/memory/residency/weight_slot.h"
#include "ferry/memory/residency/weight_table.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

using internal::SlotPlan;
using internal::WeightHome;
using internal::WeightPart;
using internal::WeightSlot;
using internal::WeightTable;

struct WeightStreamer::State {
  using Piece = WeightSlot::Piece;

  struct Weight {
    std::vector<WeightPart> parts;
    // For each part: its range until the plan is made, then its extent.
    std::vector<size_t> extents;
    std::vector<size_t> groups;
  };
  struct Group {
    std::vector<Piece> pieces;
    bool uses_shared = false;
    std::vector<std::shared_ptr<Stream>> holders;
  };

  // The steps of Create. Neither changes the tree.
  absl::Status Plan(absl::Span<const WeightGroup> specs, size_t budget)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex, table->mutex);
  absl::Status AllocateSlots(Stream& stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  absl::Status CheckGroup(size_t group) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  absl::StatusOr<const Weight*> FindWeight(absl::string_view name) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  absl::StatusOr<const Weight*> FindHeld(absl::string_view name) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  absl::StatusOr<Homes> HomesOf(absl::string_view name, const Weight& weight,
                                absl::string_view part)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  WeightSlot& SlotOf(size_t group) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return slots[schedule.SlotOf(group)];
  }
  WeightSlot& shared_slot() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return slots.back();
  }
  WeightSlot& SlotOf(const SlotPlan::Extent& extent)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return extent.shared ? shared_slot() : SlotOf(extent.group);
  }

  // Fetches `group` unless it is there or its slot is held.
  absl::Status Prefetch(size_t group) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  absl::Status EndHold(size_t group, Stream& stream)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  absl::Status Evict() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  void GiveBack(bool intact) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  std::shared_ptr<WeightTable> table;
  std::shared_ptr<TransferEngine> engine;
  // Create sets these, and nothing changes them later.
  SlotPlan plan;
  size_t num_groups = 0;
  std::vector<Piece> piece_of_extent;
  std::vector<Piece> shared_pieces;

  mutable absl::Mutex mutex;  // Taken before the table's.
  bool closed ABSL_GUARDED_BY(mutex) = false;
  bool ever_changed ABSL_GUARDED_BY(mutex) = false;
  absl::Status prefetch_error ABSL_GUARDED_BY(mutex);
  internal::StreamingSchedule schedule ABSL_GUARDED_BY(mutex){1, 1};
  internal::WeightHomes homes ABSL_GUARDED_BY(mutex);
  std::map<std::string, Weight, std::less<>> weights ABSL_GUARDED_BY(mutex);
  std::vector<Group> groups ABSL_GUARDED_BY(mutex);
  std::unique_ptr<internal::CodedWeights> coded ABSL_GUARDED_BY(mutex);
  // The last one holds the shared weights.
  std::vector<WeightSlot> slots ABSL_GUARDED_BY(mutex);
};

absl::Status WeightStreamer::State::Plan(absl::Span<const WeightGroup> specs,
                                         size_t budget) {
  std::vector<WeightTable::Selection> selections(specs.size());
  WeightTable::Selection all;
  for (size_t g = 0; g < specs.size(); ++g) {
    for (const std::string& path : specs[g].paths) {
      FERRY_ASSIGN_OR_RETURN(const WeightTable::Selection some,
                             table->Select(path));
      selections[g].insert(selections[g].end(), some.begin(), some.end());
      all.insert(all.end(), some.begin(), some.end());
    }
  }
  FERRY_ASSIGN_OR_RETURN(homes, table->HomesOf(all));
  std::map<const WeightHome*, size_t> number;
  for (size_t i = 0; i < homes.size(); ++i) number[homes[i].get()] = i;

  std::vector<SlotPlan::Range> ranges;
  for (size_t g = 0; g < specs.size(); ++g) {
    for (const auto* named : selections[g]) {
      Weight& weight = weights[named->first];
      weight.parts = named->second.parts;
      weight.groups.push_back(g);
      weight.extents.clear();
      for (const WeightPart& part : weight.parts) {
        if (part.home->state == WeightHome::State::kFreed) {
          return absl::FailedPreconditionError(absl::StrCat(
              "weight \"", named->first,
              "\" has been freed; replace it before streaming it"));
        }
        weight.extents.push_back(ranges.size());
        ranges.push_back({.storage = number[part.home.get()],
                          .begin = part.offset,
                          .end = part.offset + part.layout.span_bytes(),
                          .group = g});
      }
    }
  }
  FERRY_ASSIGN_OR_RETURN(plan, SlotPlan::Make(ranges, specs.size(), budget));
  schedule = internal::StreamingSchedule(specs.size(), plan.slots);

  for (auto& [name, weight] : weights) {
    for (size_t& index : weight.extents) index = plan.extent_of_range[index];
  }
  num_groups = specs.size();
  groups.resize(num_groups);
  for (size_t i = 0; i < ranges.size(); ++i) {
    groups[ranges[i].group].uses_shared |=
        plan.extents[plan.extent_of_range[i]].shared;
  }
  for (const SlotPlan::Extent& extent : plan.extents) {
    piece_of_extent.push_back({.host = &homes[extent.storage]->storage,
                               .host_offset = extent.begin,
                               .device_offset = extent.device_offset,
                               .size = extent.size});
    (extent.shared ? shared_pieces : groups[extent.group].pieces)
        .push_back(piece_of_extent.back());
  }
  return absl::OkStatus();
}

absl::Status WeightStreamer::State::AllocateSlots(Stream& stream) {
  coded = std::make_unique<internal::CodedWeights>(*engine);
  for (size_t i = 0; i <= plan.slots; ++i) {
    const size_t size = i < plan.slots ? plan.slot_bytes : plan.shared_bytes;
    FERRY_ASSIGN_OR_RETURN(Storage storage,
                           engine->allocator().Allocate(size, stream));
    FERRY_ASSIGN_OR_RETURN(const Fence allocated, stream.Record());
    slots.emplace_back(*engine, *table->counters, *coded, std::move(storage),
                       allocated);
  }
  return absl::OkStatus();
}

namespace {

absl::Status Closed() {
  return absl::FailedPreconditionError(
      "the weight streamer is closed; its weights are back in their tree");
}

}  // namespace

absl::Status WeightStreamer::State::CheckGroup(size_t group) const {
  if (closed) return Closed();
  if (group < groups.size()) return engine->device().health();
  return absl::OutOfRangeError(absl::StrCat(
      "there is no group ", group, "; the last is ", groups.size() - 1));
}

absl::StatusOr<const WeightStreamer::State::Weight*>
WeightStreamer::State::FindWeight(absl::string_view name) const {
  if (closed) return Closed();
  const auto found = weights.find(name);
  if (found != weights.end()) return &found->second;
  return absl::NotFoundError(absl::StrCat(
      "weight \"", name, "\" is in no streamed group; ask its tree for it"));
}

absl::StatusOr<const WeightStreamer::State::Weight*>
WeightStreamer::State::FindHeld(absl::string_view name) const {
  FERRY_ASSIGN_OR_RETURN(const Weight* weight, FindWeight(name));
  for (const size_t group : weight->groups) {
    if (!groups[group].holders.empty()) return weight;
  }
  return absl::FailedPreconditionError(
      absl::StrCat("weight \"", name, "\" is not resident; acquire group ",
                   weight->groups[0], " first"));
}

absl::StatusOr<WeightStreamer::Homes> WeightStreamer::State::HomesOf(
    absl::string_view name, const Weight& weight, absl::string_view part) {
  FERRY_ASSIGN_OR_RETURN(const size_t i,
                         internal::FindPart(name, weight.parts, part));
  const WeightPart& view = weight.parts[i];
  const SlotPlan::Extent& extent = plan.extents[weight.extents[i]];
  Homes result = {.shared = extent.shared};
  FERRY_ASSIGN_OR_RETURN(
      result.host, Tensor::View(view.home->storage, view.layout, view.offset));
  FERRY_ASSIGN_OR_RETURN(
      result.device,
      Tensor::View(SlotOf(extent).storage(), view.layout,
                   extent.device_offset + (view.offset - extent.begin)));
  return result;
}

absl::Status WeightStreamer::State::Prefetch(size_t group) {
  WeightSlot& slot = SlotOf(group);
  if (slot.held() || slot.content() == group) return absl::OkStatus();
  return slot.Fetch(group, groups[group].pieces, /*urgent=*/false);
}

absl::Status WeightStreamer::State::EndHold(size_t group, Stream& stream) {
  Group& held = groups[group];
  const auto holder =
      std::ranges::find(held.holders, stream.shared_from_this());
  if (holder == held.holders.end()) {
    return absl::FailedPreconditionError(
        absl::StrCat("group ", group,
                     " is not held by this stream; release it once for "
                     "each Acquire, on the stream that acquired it"));
  }
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("weight streaming"));
  FERRY_ASSIGN_OR_RETURN(const Fence fence, stream.Record());
  FERRY_RETURN_IF_ERROR(SlotOf(group).WriteBack(fence));
  if (held.uses_shared) {
    FERRY_RETURN_IF_ERROR(shared_slot().WriteBack(fence));
    shared_slot().Unhold();
  }
  SlotOf(group).Unhold();
  held.holders.erase(holder);
  return absl::OkStatus();
}

absl::Status WeightStreamer::State::Evict() {
  FenceSet work;
  for (WeightSlot& slot : slots) {
    FERRY_RETURN_IF_ERROR(slot.CollectHomeUses());
    work.Merge(slot.last());
  }
  FERRY_RETURN_IF_ERROR(work.Synchronize());
  for (WeightSlot& slot : slots) slot.Forget();
  coded->DropAll();
  return absl::OkStatus();
}

void WeightStreamer::State::GiveBack(bool intact) {
  closed = true;
  slots.clear();
  weights.clear();
  table->counters->device_bytes.Subtract(plan.device_bytes() +
                                         coded->device_bytes());
  coded = nullptr;
  const internal::MutexLock lock(&table->mutex);
  for (const auto& home : homes) {
    if (intact) {
      home->state = WeightHome::State::kHeld;
    } else {
      *home = WeightHome{.state = WeightHome::State::kFreed};
    }
  }
  homes.clear();
  table->Reindex();
}

absl::StatusOr<std::unique_ptr<WeightStreamer>> WeightStreamer::Create(
    WeightTree& tree, absl::Span<const WeightGroup> groups,
    const Options& options, Stream& stream) {
  FERRY_RETURN_IF_ERROR(tree.table_->engine->device().CheckStream(stream));
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("weight streaming"));
  auto state = std::make_unique<State>();
  state->table = tree.table_;
  state->engine = state->table->engine;
  {
    const internal::MutexLock lock(&state->mutex);
    const internal::MutexLock table_lock(&state->table->mutex);
    FERRY_RETURN_IF_ERROR(state->Plan(groups, options.device_budget));
    FERRY_RETURN_IF_ERROR(
        Annotate(state->AllocateSlots(stream), "slots for streamed weights"));
    // Storage that is pinned already may still have writers.
    FenceSet uses;
    for (const auto& home : state->homes) {
      FERRY_ASSIGN_OR_RETURN(const FenceSet its, home->storage.RecordedUses());
      uses.Merge(its);
    }
    FERRY_RETURN_IF_ERROR(uses.Synchronize());
    FERRY_ASSIGN_OR_RETURN(
        internal::PreparedMove move,
        internal::PreparedMove::Prepare(*state->engine, state->homes,
                                        MemorySpace::kPinned, &stream,
                                        /*blocking=*/true));
    std::move(move).Commit(*state->table);
    for (const auto& home : state->homes) {
      home->state = WeightHome::State::kStreamed;
    }
  }
  state->table->counters->device_bytes.Add(state->plan.device_bytes());
  return std::unique_ptr<WeightStreamer>(new WeightStreamer(std::move(state)));
}

WeightStreamer::WeightStreamer(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

WeightStreamer::~WeightStreamer() {
  Device& device = state_->engine->device();
  if (device.InForkedChild()) return;
  const absl::Status status = Close();
  if (status.ok()) return;
  device.Fail(status);
  // A change may not have been written back to the host, and stale bytes must
  // not be served.
  const internal::MutexLock lock(&state_->mutex);
  state_->GiveBack(/*intact=*/!state_->ever_changed);
}

absl::Status WeightStreamer::Acquire(size_t group, Pass pass, Stream& stream) {
  FERRY_RETURN_IF_ERROR(state_->engine->device().CheckStream(stream));
  State& state = *state_;
  const internal::HostScope scope(state.engine->host_clock(),
                                  internal::HostWork::kWeights);
  const TraceRange range(state.engine->trace(), "acquire weights");
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("weight streaming"));
  const internal::MutexLock lock(&state.mutex);
  FERRY_RETURN_IF_ERROR(state.CheckGroup(group));
  FERRY_RETURN_IF_ERROR(std::exchange(state.prefetch_error, absl::OkStatus()));
  State::Group& wanted = state.groups[group];
  WeightSlot& slot = state.SlotOf(group);
  const bool hit = slot.content() == group;
  if (!hit && slot.held()) {
    return absl::FailedPreconditionError(
        absl::StrCat("group ", group, " needs the slot in which group ",
                     slot.content().value_or(0),
                     " is held; release that first, or raise "
                     "residency.device_budget above its ",
                     state.plan.slots, " slots"));
  }
  WeightSlot& shared = state.shared_slot();
  if (wanted.uses_shared && !shared.content()) {
    FERRY_RETURN_IF_ERROR(
        shared.Fetch(group, state.shared_pieces, /*urgent=*/true));
  }
  if (!hit) {
    FERRY_RETURN_IF_ERROR(slot.Fetch(group, wanted.pieces, /*urgent=*/true));
  }
  state.schedule.Observe(group, pass);
  for (const size_t next : state.schedule.Upcoming()) {
    if (&state.SlotOf(next) == &slot) continue;
    FERRY_RETURN_IF_ERROR(state.Prefetch(next));
  }
  FERRY_RETURN_IF_ERROR(slot.Await(stream));
  if (wanted.uses_shared) {
    FERRY_RETURN_IF_ERROR(shared.Await(stream));
    shared.Hold();
  }
  slot.Hold();
  wanted.holders.push_back(stream.shared_from_this());
  internal::ResidencyCounters& counters = *state.table->counters;
  (hit ? counters.prefetch_hits : counters.demand_fetches).Add();
  return absl::OkStatus();
}

absl::StatusOr<Tensor> WeightStreamer::Get(absl::string_view name,
                                           absl::string_view part) const {
  const internal::MutexLock lock(&state_->mutex);
  FERRY_ASSIGN_OR_RETURN(const State::Weight* weight, state_->FindHeld(name));
  FERRY_ASSIGN_OR_RETURN(Homes homes, state_->HomesOf(name, *weight, part));
  return std::move(homes.device);
}

absl::Status WeightStreamer::MarkChanged(absl::string_view name) {
  State& state = *state_;
  const internal::MutexLock lock(&state.mutex);
  FERRY_ASSIGN_OR_RETURN(const State::Weight* weight, state.FindHeld(name));
  for (const size_t index : weight->extents) {
    const SlotPlan::Extent& extent = state.plan.extents[index];
    if (extent.size == 0) continue;
    state.SlotOf(extent).MarkChanged(state.piece_of_extent[index]);
  }
  state.ever_changed = true;
  return absl::OkStatus();
}

absl::Status WeightStreamer::Release(size_t group, Stream& stream) {
  FERRY_RETURN_IF_ERROR(state_->engine->device().CheckStream(stream));
  State& state = *state_;
  const internal::HostScope scope(state.engine->host_clock(),
                                  internal::HostWork::kWeights);
  const internal::MutexLock lock(&state.mutex);
  FERRY_RETURN_IF_ERROR(state.CheckGroup(group));
  FERRY_RETURN_IF_ERROR(state.EndHold(group, stream));
  for (const size_t next : state.schedule.Upcoming()) {
    state.prefetch_error.Update(state.Prefetch(next));
  }
  return absl::OkStatus();
}

absl::Status WeightStreamer::UseHome(absl::string_view name, bool write,
                                     Stream* stream) {
  if (stream != nullptr) {
    FERRY_RETURN_IF_ERROR(stream->RefuseCapture("weight streaming"));
  }
  State& state = *state_;
  const internal::HostScope scope(state.engine->host_clock(),
                                  internal::HostWork::kWeights);
  const internal::MutexLock lock(&state.mutex);
  FERRY_ASSIGN_OR_RETURN(const State::Weight* weight, state.FindWeight(name));
  for (const size_t index : weight->extents) {
    const SlotPlan::Extent& extent = state.plan.extents[index];
    if (extent.size == 0) continue;
    const State::Piece& piece = state.piece_of_extent[index];
    WeightSlot& slot = state.SlotOf(extent);
    const bool in_slot = extent.shared || slot.content() == extent.group;
    if (in_slot && slot.held() && (write || slot.IsChanged(piece))) {
      return absl::FailedPreconditionError(absl::StrCat(
          "weight \"", name,
          "\" is held on the device; use it there, or release its group"));
    }
    if (stream != nullptr) {
      FERRY_RETURN_IF_ERROR(slot.UseHomes(*stream, write));
    } else {
      FERRY_RETURN_IF_ERROR(slot.CollectHomeUses());
      const FenceSet& conflicts = write ? slot.last() : slot.written();
      FERRY_RETURN_IF_ERROR(conflicts.Synchronize());
    }
    if (write) state.coded->Drop(piece);
    if (write && in_slot) slot.Forget();
  }
  return absl::OkStatus();
}

absl::Status WeightStreamer::Compress(absl::string_view name) {
  State& state = *state_;
  const internal::MutexLock lock(&state.mutex);
  FERRY_ASSIGN_OR_RETURN(const State::Weight* weight, state.FindWeight(name));
  if (state.FindHeld(name).ok()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "weight \"", name, "\" is held; release it before compressing it"));
  }
  for (size_t i = 0; i < weight->extents.size(); ++i) {
    const size_t index = weight->extents[i];
    const SlotPlan::Extent& extent = state.plan.extents[index];
    if (extent.shared || extent.size == 0) continue;
    WeightSlot& slot = state.SlotOf(extent);
    FERRY_RETURN_IF_ERROR(slot.CollectHomeUses());
    FERRY_RETURN_IF_ERROR(slot.written().Synchronize());
    const size_t before = state.coded->device_bytes();
    const absl::Status status = state.coded->Add(
        state.piece_of_extent[index], weight->parts[i].layout.dtype());
    state.table->counters->device_bytes.Add(state.coded->device_bytes() -
                                            before);
    FERRY_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

absl::Status WeightStreamer::Flush() {
  const internal::HostScope scope(state_->engine->host_clock(),
                                  internal::HostWork::kWeights);
  FenceSet written;
  {
    const internal::MutexLock lock(&state_->mutex);
    for (WeightSlot& slot : state_->slots) {
      FERRY_RETURN_IF_ERROR(slot.CollectHomeUses());
      written.Merge(slot.written());
    }
  }
  return written.Synchronize();
}

absl::StatusOr<WeightStreamer::Homes> WeightStreamer::Locate(
    absl::string_view name, absl::string_view part) const {
  const internal::MutexLock lock(&state_->mutex);
  FERRY_ASSIGN_OR_RETURN(const State::Weight* weight, state_->FindWeight(name));
  return state_->HomesOf(name, *weight, part);
}

absl::Status WeightStreamer::Evict() {
  const internal::HostScope scope(state_->engine->host_clock(),
                                  internal::HostWork::kWeights);
  const internal::MutexLock lock(&state_->mutex);
  for (size_t g = 0; g < state_->groups.size(); ++g) {
    if (state_->groups[g].holders.empty()) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "group ", g, " is held; release it before evicting the weights"));
  }
  return state_->Evict();
}

absl::Status WeightStreamer::Close() {
  State& state = *state_;
  const internal::MutexLock lock(&state.mutex);
  if (state.closed) return absl::OkStatus();
  for (size_t g = 0; g < state.groups.size(); ++g) {
    while (!state.groups[g].holders.empty()) {
      const std::shared_ptr<Stream> holder = state.groups[g].holders.back();
      FERRY_RETURN_IF_ERROR(state.EndHold(g, *holder));
    }
  }
  FERRY_RETURN_IF_ERROR(state.Evict());
  state.GiveBack(/*intact=*/true);
  return absl::OkStatus();
}

std::vector<Storage> WeightStreamer::device_storages() const {
  const internal::MutexLock lock(&state_->mutex);
  std::vector<Storage> storages;
  for (const WeightSlot& slot : state_->slots) {
    if (slot.storage().size() > 0) storages.push_back(slot.storage());
  }
  return storages;
}

size_t WeightStreamer::num_groups() const { return state_->num_groups; }

size_t WeightStreamer::num_slots() const { return state_->plan.slots; }

size_t WeightStreamer::device_bytes() const {
  const internal::MutexLock lock(&state_->mutex);
  return state_->plan.device_bytes() +
         (state_->coded != nullptr ? state_->coded->device_bytes() : 0);
}

}  // namespace ferry
