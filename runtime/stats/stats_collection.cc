#include "ferry/runtime/stats/stats_collection.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/proto/stats.pb.h"

namespace ferry::internal {
namespace {

using StagingStats = PinnedStaging::Stats;
using HandlerStats = DelayedDeviceHostHandler::Stats;
using PolicyStats = SavedTensors::Stats;

constexpr std::array kPolicyLevels = {
    &PolicyStats::live_bytes, &PolicyStats::retained_bytes,
    &PolicyStats::device_coded_bytes, &PolicyStats::host_bytes,
    &PolicyStats::host_coded_bytes};
constexpr std::array kPolicyPeaks = {
    &PolicyStats::peak_live_bytes, &PolicyStats::peak_device_bytes,
    &PolicyStats::peak_excess_bytes, &PolicyStats::peak_held_bytes,
    &PolicyStats::peak_host_bytes};

double Ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }

// Each AddHistory adds the statistics that remain after a component is
// destroyed: its totals and peaks, but not its current levels.

void AddHistory(const StagingStats& more, StagingStats& total) {
  total.batches += more.batches;
  total.uploaded_bytes += more.uploaded_bytes;
  total.slot_waits += more.slot_waits;
  total.slot_wait_ns += more.slot_wait_ns;
  total.slots_replaced += more.slots_replaced;
  total.starvations += more.starvations;
  total.starved_ns += more.starved_ns;
}

void AddHistory(const HandlerStats& more, HandlerStats& total) {
  total.steps += more.steps;
  total.staged += more.staged;
  total.delivered += more.delivered;
  total.staged_bytes += more.staged_bytes;
  total.waits += more.waits;
  total.drains += more.drains;
  total.wait_ns += more.wait_ns;
}

void AddHistory(const PolicyStats& more, PolicyStats& total) {
  total.saves += more.saves;
  total.resident_hits += more.resident_hits;
  total.passed_through += more.passed_through;
  total.cpu_copies += more.cpu_copies;
  total.offloaded_bytes += more.offloaded_bytes;
  total.restored_bytes += more.restored_bytes;
  total.prefetches += more.prefetches;
  total.demand_fetches += more.demand_fetches;
  total.postponed_moves += more.postponed_moves;
  total.codec_input_bytes += more.codec_input_bytes;
  total.codec_output_bytes += more.codec_output_bytes;
  total.spilled_bytes += more.spilled_bytes;
  total.recomputed_bytes += more.recomputed_bytes;
  total.steps += more.steps;
  total.planned_steps += more.planned_steps;
  total.recomputed.insert(total.recomputed.end(), more.recomputed.begin(),
                          more.recomputed.end());
  total.not_recomputed.insert(total.not_recomputed.end(),
                              more.not_recomputed.begin(),
                              more.not_recomputed.end());
  total.steps_over_limit += more.steps_over_limit;
  total.memory_limit_bytes =
      std::max(total.memory_limit_bytes, more.memory_limit_bytes);
  total.step_need_bytes = std::max(total.step_need_bytes, more.step_need_bytes);
  if (more.step_ns > 0) {
    total.forward_ns = more.forward_ns;
    total.step_ns = more.step_ns;
  }
  // Each SavedTensors reports the waits of the whole engine.
  total.offload_wait_ns = std::max(total.offload_wait_ns, more.offload_wait_ns);
  total.restore_wait_ns = std::max(total.restore_wait_ns, more.restore_wait_ns);
  for (const auto peak : kPolicyPeaks) {
    total.*peak = std::max(total.*peak, more.*peak);
  }
}

void Fill(const PinnedPool::Stats& from, PinnedPoolStats& to) {
  to.set_limit_bytes(from.limit_bytes);
  to.set_reserved_bytes(from.reserved_bytes);
  to.set_peak_reserved_bytes(from.peak_reserved_bytes);
  to.set_live_bytes(from.live_bytes);
  to.set_peak_live_bytes(from.peak_live_bytes);
  to.set_slabs(from.slabs);
  to.set_slabs_pinned(from.slabs_pinned);
  to.set_limit_waits(from.limit_waits);
  to.set_pinning_ns(from.pinning_ns);
}

void Fill(const ComponentSets& sets, LoaderStats& to) {
  auto [living, from] = sets.stagings.snapshot();
  const auto uploaders = sets.uploaders.snapshot();
  AddHistory(uploaders.retired, from);
  for (const auto& uploader : uploaders.living) {
    AddHistory(uploader->stats(), from);
  }
  for (const auto& staging : living) {
    const StagingStats more = staging->stats();
    AddHistory(more, from);
    from.pinned_bytes += more.pinned_bytes;
  }
  to.set_batches(from.batches);
  to.set_uploaded_bytes(from.uploaded_bytes);
  to.set_slot_waits(from.slot_waits);
  to.set_slot_wait_ns(from.slot_wait_ns);
  to.set_slots_replaced(from.slots_replaced);
  to.set_starvations(from.starvations);
  to.set_starved_ns(from.starved_ns);
  to.set_pinned_bytes(from.pinned_bytes);
}

void Fill(const ComponentSet<DelayedDeviceHostHandler>& set,
          ReadbackStats& to) {
  auto [living, from] = set.snapshot();
  for (const auto& handler : living) {
    const HandlerStats more = handler->stats();
    AddHistory(more, from);
    from.pending += more.pending;
  }
  to.set_steps(from.steps);
  to.set_staged(from.staged);
  to.set_delivered(from.delivered);
  to.set_staged_bytes(from.staged_bytes);
  to.set_waits(from.waits);
  to.set_drains(from.drains);
  to.set_wait_ns(from.wait_ns);
  to.set_pending(from.pending);
}

PolicyStats Combine(const ComponentSet<SavedTensors>& set) {
  auto [living, total] = set.snapshot();
  // Objects that exist at the same time may peak at the same time.
  PolicyStats peaks;
  for (const auto& policy : living) {
    const PolicyStats more = policy->stats();
    AddHistory(more, total);
    for (const auto level : kPolicyLevels) total.*level += more.*level;
    for (const auto peak : kPolicyPeaks) peaks.*peak += more.*peak;
  }
  AddHistory(peaks, total);
  return total;
}

void Fill(const PolicyStats& from, SavedTensorsStats& to) {
  to.set_live_bytes(from.live_bytes);
  to.set_retained_bytes(from.retained_bytes);
  to.set_device_coded_bytes(from.device_coded_bytes);
  to.set_host_bytes(from.host_bytes);
  to.set_host_coded_bytes(from.host_coded_bytes);
  to.set_peak_live_bytes(from.peak_live_bytes);
  to.set_peak_device_bytes(from.peak_device_bytes);
  to.set_peak_excess_bytes(from.peak_excess_bytes);
  to.set_peak_held_bytes(from.peak_held_bytes);
  to.set_peak_host_bytes(from.peak_host_bytes);
  to.set_saves(from.saves);
  to.set_resident_hits(from.resident_hits);
  to.set_passed_through(from.passed_through);
  to.set_cpu_copies(from.cpu_copies);
  to.set_offloaded_bytes(from.offloaded_bytes);
  to.set_restored_bytes(from.restored_bytes);
  to.set_prefetches(from.prefetches);
  to.set_demand_fetches(from.demand_fetches);
  to.set_postponed_moves(from.postponed_moves);
  to.set_codec_input_bytes(from.codec_input_bytes);
  to.set_codec_output_bytes(from.codec_output_bytes);
  to.set_spilled_bytes(from.spilled_bytes);
  to.set_recomputed_bytes(from.recomputed_bytes);
  to.set_steps(from.steps);
  to.set_planned_steps(from.planned_steps);
  for (const Recomputed& total : from.recomputed) {
    SavedTensorsStats::Recomputed& entry = *to.add_recomputed();
    entry.set_name(RepairUtf8(total.name));
    entry.set_runs(total.runs);
    entry.set_bytes(total.bytes);
    entry.set_device_ns(total.nanos);
  }
  for (const std::string& refusal : from.not_recomputed) {
    to.add_not_recomputed(RepairUtf8(refusal));
  }
  to.set_memory_limit_bytes(from.memory_limit_bytes);
  to.set_steps_over_limit(from.steps_over_limit);
  to.set_step_need_bytes(from.step_need_bytes);
  to.set_forward_ns(from.forward_ns);
  to.set_step_ns(from.step_ns);
  to.set_offload_wait_ns(from.offload_wait_ns);
  to.set_restore_wait_ns(from.restore_wait_ns);
  to.set_compression_ratio(
      Ratio(from.codec_input_bytes, from.codec_output_bytes));
}

void Fill(const BufferRegistry::Stats& from, BuffersStats& to) {
  to.set_device_bytes(from.device_bytes);
  to.set_pinned_bytes(from.pinned_bytes);
  to.set_workspaces(from.workspaces.workspaces);
  to.set_workspace_bytes(from.workspaces.bytes);
  to.set_workspace_allocations(from.workspaces.allocations);
  for (const MemoryBuffer::Stats& buffer : from.buffers) {
    BuffersStats::Buffer& entry = *to.add_buffer();
    entry.set_name(RepairUtf8(buffer.name));
    entry.set_capacity_bytes(buffer.capacity_bytes);
    entry.set_in_use_bytes(buffer.in_use_bytes);
    entry.set_high_water_bytes(buffer.high_water_bytes);
    entry.set_allocations(buffer.allocations);
    entry.set_resets(buffer.resets);
    entry.set_average_usage(buffer.average_usage.value_or(0));
  }
}

void Fill(const ResidencyStats& from, WeightResidencyStats& to) {
  to.set_moved_to_device_bytes(from.moved_to_device_bytes);
  to.set_moved_to_host_bytes(from.moved_to_host_bytes);
  to.set_fetched_bytes(from.fetched_bytes);
  to.set_written_back_bytes(from.written_back_bytes);
  to.set_prefetch_hits(from.prefetch_hits);
  to.set_demand_fetches(from.demand_fetches);
  to.set_device_bytes(from.device_bytes);
  to.set_peak_device_bytes(from.peak_device_bytes);
}

void Fill(const TransferEngine::Stats::Direction& from, const TimeSpent& recent,
          const std::string& track, TransferStats::Direction& to) {
  to.set_bulk_bytes(from.bulk_bytes);
  to.set_express_bytes(from.express_bytes);
  to.set_transfers(from.transfers);
  to.set_busy_ns(from.busy_ns);
  const auto found = recent.device.find(track);
  const Timeline::Totals busy =
      found == recent.device.end() ? Timeline::Totals() : found->second;
  to.set_bytes_per_second(1e9 * (busy.nanos > 0
                                     ? Ratio(busy.bytes, busy.nanos)
                                     : Ratio(from.busy_bytes, from.busy_ns)));
  // A transfer counts where it ends, and may have begun before the window.
  to.set_utilization(std::min(1.0, Ratio(busy.nanos, recent.elapsed_ns)));
}

void Fill(const TransferEngine& engine, DeviceUseStats& to) {
  const DeviceAllocator::Stats allocator = engine.allocator().stats();
  const DeviceStats device = engine.device().stats();
  to.set_name(engine.device().name());
  to.set_allocations(allocator.allocations);
  to.set_live_bytes(allocator.live_bytes);
  to.set_peak_bytes(allocator.peak_bytes);
  to.set_reserved_bytes(device.reserved_bytes);
  to.set_driver_allocations(device.driver_allocations);
  to.set_device_synchronizations(device.device_synchronizations);
}

void FillHost(const TimeSpent& spent, TimingStats& to) {
  // Indexed by HostWork.
  constexpr std::array<const char*, HostClock::kCounted> kCauses = {
      "batches", "readback", "pack",      "unpack",
      "weights", "copies",   "recompute", "data"};
  for (size_t i = 0; i < kCauses.size(); ++i) {
    const HostClock::Totals& totals = spent.host[i];
    if (i == static_cast<size_t>(HostWork::kData)) {
      to.set_data_wait_ns(totals.work_ns + totals.device_wait_ns);
      to.set_data_waits(totals.calls);
    } else if (totals.calls > 0 || totals.work_ns > 0) {
      TimingStats::Host& host = *to.add_host();
      host.set_cause(kCauses[i]);
      host.set_calls(totals.calls);
      host.set_work_ns(totals.work_ns);
      host.set_device_wait_ns(totals.device_wait_ns);
      to.set_host_work_ns(to.host_work_ns() + totals.work_ns);
      to.set_host_device_wait_ns(to.host_device_wait_ns() +
                                 totals.device_wait_ns);
    }
  }
  std::sort(
      to.mutable_host()->pointer_begin(), to.mutable_host()->pointer_end(),
      [](const auto* a, const auto* b) { return a->work_ns() > b->work_ns(); });
}

void Fill(const TimeSpent& spent, TimingStats& to) {
  to.set_elapsed_ns(spent.elapsed_ns);
  FillHost(spent, to);
  for (const auto& [track, totals] : spent.device) {
    if (track == "encode") to.set_encode_ns(totals.nanos);
    if (track == "decode") to.set_decode_ns(totals.nanos);
    if (track == "recompute") to.set_recompute_ns(totals.nanos);
    absl::string_view cause = track;
    if (!absl::ConsumePrefix(&cause, "wait: ")) continue;
    TimingStats::Wait& wait = *to.add_waits();
    wait.set_cause(std::string(cause));
    wait.set_count(totals.count);
    wait.set_wait_ns(totals.nanos);
    to.set_compute_wait_ns(to.compute_wait_ns() + totals.nanos);
  }
  std::sort(
      to.mutable_waits()->pointer_begin(), to.mutable_waits()->pointer_end(),
      [](const auto* a, const auto* b) { return a->wait_ns() > b->wait_ns(); });
}

}  // namespace

ComponentSets::ComponentSets()
    : stagings(AddHistory),
      uploaders(AddHistory),
      readbacks(AddHistory),
      policies(AddHistory) {}

void ComponentSets::ResetPeaks() {
  for (const auto& policy : policies.snapshot().living) policy->ResetPeaks();
  policies.EditRetired([](PolicyStats& retired) {
    for (const auto peak : kPolicyPeaks) retired.*peak = 0;
  });
}

RuntimeStats CollectStats(const StatsSources& sources) {
  RuntimeStats stats;
  TransferEngine& engine = sources.engine;
  Fill(engine.pinned_pool().stats(), *stats.mutable_pinned_pool());
  Fill(sources.sets, *stats.mutable_loader());
  Fill(sources.sets.readbacks, *stats.mutable_readback());
  Fill(Combine(sources.sets.policies), *stats.mutable_saved_tensors());
  Fill(sources.buffers.stats(), *stats.mutable_buffers());
  Fill(sources.residency.stats(), *stats.mutable_residency());
  Fill(engine, *stats.mutable_device());
  Fill(sources.run, *stats.mutable_timing());
  Fill(sources.recent, *stats.mutable_recent());

  const TransferEngine::Stats link = engine.stats();
  TransferStats& transfer = *stats.mutable_transfer();
  Fill(link.upload, sources.recent, "upload", *transfer.mutable_upload());
  Fill(link.download, sources.recent, "download", *transfer.mutable_download());

  TraceRecorder::Stats trace;
  if (sources.recorder != nullptr) trace = sources.recorder->stats();
  stats.mutable_trace()->set_events(trace.events);
  stats.mutable_trace()->set_dropped_events(trace.dropped_events);

  const RuntimeOptions& options = sources.options;
  stats.mutable_loader()->set_prefetch(options.token_loader.prefetch);
  stats.mutable_readback()->set_lag(options.readback.lag);
  stats.mutable_saved_tensors()->set_device_budget(
      FormatBytesExactly(options.saved_tensors.device_budget));
  stats.mutable_saved_tensors()->set_compression(
      options.saved_tensors.compression == Compression::kOff ? "OFF"
                                                             : "LOSSLESS");
  stats.mutable_saved_tensors()->set_recompute(
      options.saved_tensors.recompute == RecomputeMode::kAuto ? "AUTO"
                                                              : "DECLARED");
  return stats;
}

}  // namespace ferry::internal
