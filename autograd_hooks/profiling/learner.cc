#include "ferry/autograd_hooks/profiling/learner.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/planning/sizing.h"
#include "ferry/autograd_hooks/planning/transfers.h"
#include "ferry/autograd_hooks/profiling/known_step.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

void SetRate(double& rate, uint64_t bytes, int64_t nanos) {
  if (bytes == 0 || nanos <= 0) return;
  rate = std::max(
      1e6, 1e9 * static_cast<double>(bytes) / static_cast<double>(nanos));
}

}  // namespace

absl::Status Learner::EnterStep(const StepProfile::Item* next) {
  if (tracker_.in_step()) {
    if (!tracker_.WouldStartStep(next) && !tracker_.IsOver()) {
      return absl::OkStatus();
    }
    EndStep();
  }
  FERRY_RETURN_IF_ERROR(observer_.Collect());
  tracker_.Begin();
  const KnownStep* kind = tracker_.expected();
  if (meter_.enabled()) {
    const absl::Status status =
        meter_.BeginStep(!frozen_ && (kind == nullptr || kind->WantsTiming() ||
                                      kind->memory().empty()));
    if (!status.ok()) {
      tracker_.End(/*timed=*/false);
      return status;
    }
  }
  scheduler_.BeginStep();
  if (!frozen_) observer_.BeginStep(kind);
  timed_ = observer_.timing();
  if (records_operations()) operations_.BeginStep(tracker_, frozen_);
  return absl::OkStatus();
}

bool Learner::MayFreeze() const {
  if (!tracker_.in_step() || tracker_.calls() == 0) {
    return tracker_.last() != nullptr;
  }
  return tracker_.WouldStartStep(nullptr);
}

absl::Status Learner::Freeze() {
  Thaw();
  frozen_ = true;
  FERRY_RETURN_IF_ERROR(observer_.Outstanding().Synchronize());
  return observer_.Collect();
}

void Learner::Thaw() {
  if (tracker_.in_step()) EndStep();
  frozen_ = false;
}

absl::Status Learner::EndPass() {
  if (!tracker_.in_step()) return absl::OkStatus();
  if (tracker_.calls() == 0) {
    EndStep();  // It ran operations, and saved nothing.
  } else if (SchedulesFetches(options_) && tracker_.expected() != nullptr &&
             !frozen_) {
    FERRY_RETURN_IF_ERROR(observer_.Collect());
    if (is_bounded()) PlanFor(*tracker_.expected(), tracker_.scale());
  }
  return absl::OkStatus();
}

void Learner::Release(uint32_t item) {
  tracker_.Release(item);
  if (tracker_.IsOver()) EndStep();
}

void Learner::EndStep() {
  std::optional<MemoryTrace> trace;
  if (meter_.enabled()) trace = meter_.EndStep(tracker_.seen_bytes());
  std::optional<OperationGraph> graph = operations_.TakeGraph(tracker_.seen());
  std::shared_ptr<KnownStep> kind = tracker_.End(timed_);
  if (frozen_) kind = nullptr;  // It has not run.
  observer_.EndStep(kind);
  if (trace && kind != nullptr) kind->LearnMemory(*std::move(trace));
  if (kind != nullptr && SchedulesFetches(options_)) {
    Timeline& timeline = engine_.timeline();
    kind->LearnStalls(plan_, timeline.totals(kOffloadWaitTrack).nanos +
                                 timeline.totals(kRestoreWaitTrack).nanos);
  }
  if (const auto before = std::exchange(other_uploads_at_turn_, {});
      before && kind != nullptr) {
    kind->LearnOtherUploads(std::max<int64_t>(OtherUploads() - *before, 0));
  }
  if (records_operations()) operations_.EndStep(kind.get(), std::move(graph));
  planned_kind_ = nullptr;
  plan_ = nullptr;
  scheduler_.SetPlan(nullptr);
}

void Learner::NoteTurn() { other_uploads_at_turn_ = OtherUploads(); }

int64_t Learner::OtherUploads() const {
  if (!SchedulesFetches(options_)) return 0;
  return static_cast<int64_t>(engine_.stats().upload.bulk_bytes -
                              scheduler_.ledger().restored_bytes);
}

Surroundings Learner::Around() const {
  // Other components keep what they have pinned.
  const PinnedPool::Stats pool = engine_.pinned_pool().stats();
  const Scheduler::Ledger& own = scheduler_.ledger();
  const size_t others =
      pool.live_bytes -
      std::min<size_t>(
          pool.live_bytes,
          own.host_plain + 2 * (own.host_coded + own.device_coded));
  return {&operations_.sites(), meter_.level(), pool.limit_bytes - others};
}

std::shared_ptr<const Plan> Learner::PlanFor(KnownStep& kind, double scale) {
  const TraceRange range(engine_.trace(), "plan");
  const auto plan = [&](const SavedTensorOptions& options) {
    return frozen_ ? kind.PlanForGraph(scale, Rates(), options, Around())
                   : kind.PlanFor(scale, Rates(), options, Around());
  };
  if (!meter_.enabled()) return plan(options_);
  SavedTensorOptions resolved = options_;
  resolved.memory_limit = {.bytes = meter_.target()};
  return plan(resolved);
}

void Learner::FollowPlan() {
  KnownStep* kind = operations_.departed() ? nullptr : tracker_.expected();
  const double scale = tracker_.scale();
  pinning_.set_settled(kind != nullptr && kind->settled() && scale == 1);
  if (!is_bounded() || (kind == planned_kind_ && scale == planned_scale_)) {
    return;
  }
  planned_kind_ = kind;
  planned_scale_ = scale;
  plan_ = kind != nullptr ? PlanFor(*kind, scale) : nullptr;
  scheduler_.SetPlan(plan_);
  operations_.Follow(kind, plan_);
}

void Learner::SetCeiling(bool is_use) {
  const KnownStep* kind = tracker_.expected();
  std::optional<size_t> growth;
  size_t room = kUnlimited;
  if (kind != nullptr && !kind->memory().empty()) {
    const uint32_t call = tracker_.calls() - 1;
    const double bytes = tracker_.steepest_scale() * kind->total_bytes();
    // With no plan, nothing has been copied ahead of the peak.
    growth = plan_ == nullptr && !is_use
                 ? kind->memory().GrowthToPeak(call, bytes)
                 : kind->memory().Growth(call, bytes);
    room = kind->memory().Room(call, meter_.level());
  }
  meter_.BeginCall(is_use, growth, room, tracker_.seen_bytes());
}

StepProfile Learner::Profile() {
  KnownStep& kind = *tracker_.last();
  if (SchedulesFetches(options_) && is_bounded()) {
    kind.AwaitPlan();
    PlanFor(kind, 1);
  }
  kind.AwaitPlan();
  StepProfile profile = kind.Profile(Rates(), 1, Around());
  profile.memory_limit = meter_.target();
  return profile;
}

void Learner::AdviseSpan(Entry& entry) const {
  const KnownStep* kind = tracker_.expected();
  if (kind == nullptr || entry.span_size == entry.size) return;
  assert(entry.item < kind->outline().items.size());
  const StepProfile::Item& before = kind->outline().items[entry.item];
  if (before.span_size == before.size) {
    entry.Cover(0, entry.size);
  } else if (before.size == entry.size) {
    entry.Cover(before.span_offset, before.span_size);
  }
}

size_t Learner::AdviseCompression(const Entry& entry) const {
  if (options_.compression == Compression::kOff || entry.recomputable ||
      !MayBeCoded(entry.dtype, entry.span_size, entry.placement)) {
    return 0;
  }
  if (plan_ != nullptr) {
    if (entry.item >= plan_->items.size()) return 0;
    return CodedCapacity(entry.dtype, entry.span_size,
                         plan_->items[entry.item].coded_fraction);
  }
  // Under a limit, nothing may have to move at all.
  if (SchedulesFetches(options_) && entry.placement == Placement::kAuto) {
    return 0;
  }
  // With no plan, all that may have to move is compressed. That takes the
  // least memory, and shows the next plan how well each item shrinks.
  const bool may_move = options_.device_budget != kUnlimited ||
                        entry.placement == Placement::kOffload;
  const double guess = GuessedFraction(entry.dtype, entry.span_size);
  if (!may_move || guess >= 1 ||
      observer_.RecentFraction(entry.dtype) > kWorstUsefulFraction) {
    return 0;
  }
  // Spilling is slow, so a guess gets more room than a measurement.
  return CodedCapacity(entry.dtype, entry.span_size, guess + 0.05);
}

bool Learner::AdviseRecipe(uint32_t recipe) const {
  return plan_ == nullptr || plan_->active_recipes[recipe];
}

absl::StatusOr<size_t> Learner::Room() {
  FERRY_ASSIGN_OR_RETURN(size_t room, meter_.Room());
  const KnownStep* kind = tracker_.last();
  if (kind == nullptr || kind->memory().empty()) return room;
  MemoryModel::Level level = meter_.level();
  level.base = std::max<int64_t>(level.highest_base, level.target - room);
  return std::min(room, kind->memory().RoomAtTurn(kind->total_bytes(), level));
}

StepProfile::Rates Learner::Rates() const {
  StepProfile::Rates rates;
  const TransferEngine::Stats link = engine_.stats();
  SetRate(rates.upload, link.upload.busy_bytes, link.upload.busy_ns);
  SetRate(rates.download, link.download.busy_bytes, link.download.busy_ns);
  const Timeline::Totals encode = engine_.timeline().totals(kEncodeTrack);
  const Timeline::Totals decode = engine_.timeline().totals(kDecodeTrack);
  SetRate(rates.encode, encode.bytes, encode.nanos);
  SetRate(rates.decode, decode.bytes, decode.nanos);
  return rates;
}

absl::Status MeasureBandwidth(TransferEngine& engine) {
  const TransferEngine::Stats link = engine.stats();
  const PinnedPool::Stats pool = engine.pinned_pool().stats();
  if (std::min(link.upload.busy_bytes, link.download.busy_bytes) >= kMiB ||
      pool.limit_bytes - pool.live_bytes < 2 * kProbeSize) {
    return absl::OkStatus();
  }
  FERRY_ASSIGN_OR_RETURN(
      const std::shared_ptr<Stream> stream,
      engine.device().CreateStream({.name = "bandwidth probe"}));
  FERRY_ASSIGN_OR_RETURN(const Storage host,
                         engine.pinned_pool().Allocate(kProbeSize));
  FERRY_ASSIGN_OR_RETURN(const Storage device,
                         engine.allocator().Allocate(kProbeSize, *stream));
  FERRY_ASSIGN_OR_RETURN(Fence fence, stream->Record());
  for (int round = 0; round < 4; ++round) {
    FERRY_ASSIGN_OR_RETURN(
        fence, engine.Bulk({{&device, 0, &host, 0, kProbeSize}}, fence));
    FERRY_ASSIGN_OR_RETURN(
        fence, engine.Bulk({{&host, 0, &device, 0, kProbeSize}}, fence));
  }
  return fence.Synchronize();
}

}  // namespace ferry::internal
