#include "ferry/autograd_hooks/recompute/prover.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/tensor.h"

namespace ferry::internal {

Prover::ProofPtr Prover::Begin(uint64_t site, absl::string_view name) {
  sites_.BeginProof(site, name);
  return std::make_shared<Proof>(Proof{.site = site});
}

void Prover::End(const ProofPtr& proof, bool complete) {
  proof->complete &= complete;
  Release(*proof);
}

void Prover::Release(Proof& proof) {
  if (--proof.open == 0) sites_.EndProof(proof.site, proof.complete);
}

absl::StatusOr<std::optional<Checksum>> Prover::Take(const Storage& storage,
                                                     Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(const Tensor bytes,
                         Tensor::View(storage, DType::kBytes,
                                      {static_cast<int64_t>(storage.size())}));
  absl::StatusOr<Checksum> checksum = Checksum::Take(bytes, engine_, stream);
  if (absl::IsResourceExhausted(checksum.status())) return std::nullopt;
  FERRY_RETURN_IF_ERROR(checksum.status());
  return *std::move(checksum);
}

absl::Status Prover::Queue(const Checksum& first, const Storage& storage,
                           Stream& stream, const Proofs& proofs,
                           bool of_replay) {
  absl::StatusOr<std::optional<Checksum>> second = Take(storage, stream);
  if (!second.ok() || !second->has_value()) {
    for (const ProofPtr& proof : proofs) proof->complete = false;
    return second.status();
  }
  for (const ProofPtr& proof : proofs) {
    ++proof->open;
    sites_.Queue(proof->site);
  }
  comparisons_.push_back({first, **std::move(second), proofs, of_replay});
  return absl::OkStatus();
}

absl::Status Prover::Watch(const ProofPtr& proof, const Identity& identity,
                           absl::FunctionRef<Storage()> storage,
                           Stream& stream) {
  const auto known = std::ranges::find(watched_, identity, &Watched::identity);
  if (known != watched_.end()) {
    ++proof->open;
    known->proofs.push_back(proof);
    return Queue(known->first, known->storage, stream, known->proofs, false);
  }
  // The trainer holds it, so dropping it here frees nothing.
  Storage held = storage();
  FERRY_ASSIGN_OR_RETURN(std::optional<Checksum> first, Take(held, stream));
  if (!first.has_value()) {
    proof->complete = false;
    return absl::OkStatus();
  }
  ++proof->open;
  watched_.push_back({identity, std::move(held), *std::move(first), {proof}});
  return absl::OkStatus();
}

absl::Status Prover::Compare(const ProofPtr& proof, const Identity& identity,
                             const Storage& replayed, Stream& stream) {
  const auto known = std::ranges::find(watched_, identity, &Watched::identity);
  if (known != watched_.end()) {
    return Queue(known->first, replayed, stream, {proof}, true);
  }
  proof->complete = false;
  return absl::OkStatus();
}

void Prover::AddRun(uint64_t site, size_t bytes, Fence begin, Fence end) {
  runs_.push_back({site, bytes, std::move(begin), std::move(end)});
}

absl::Status Prover::CloseIf(absl::FunctionRef<bool(const Watched&)> condition,
                             Stream* stream, Dropped& dropped) {
  absl::Status status;
  std::erase_if(watched_, [&](Watched& watched) {
    if (!condition(watched)) return false;
    Stream& on = stream != nullptr ? *stream : *watched.storage.stream();
    status.Update(
        Queue(watched.first, watched.storage, on, watched.proofs, false));
    for (const ProofPtr& proof : watched.proofs) Release(*proof);
    dropped.push_back(std::move(watched.storage));
    return true;
  });
  return status;
}

absl::Status Prover::Close(const Identity& identity, Stream& stream,
                           Dropped& dropped) {
  return CloseIf([&](const Watched& one) { return one.identity == identity; },
                 &stream, dropped);
}

absl::Status Prover::CloseReleased(Dropped& dropped) {
  return CloseIf([](const Watched& one) { return !one.storage.IsShared(); },
                 nullptr, dropped);
}

absl::Status Prover::CloseAll(Dropped& dropped) {
  return CloseIf([](const Watched&) { return true; }, nullptr, dropped);
}

absl::Status Prover::Collect() {
  for (; !runs_.empty(); runs_.pop_front()) {
    const Run& run = runs_.front();
    FERRY_ASSIGN_OR_RETURN(const bool done, run.end.IsDone());
    if (!done) break;
    FERRY_ASSIGN_OR_RETURN(const int64_t nanos, run.end.NanosSince(run.begin));
    sites_.AddTime(run.site, nanos, run.bytes);
  }
  for (; !comparisons_.empty(); comparisons_.pop_front()) {
    const Comparison& next = comparisons_.front();
    for (const Checksum* checksum : {&next.second, &next.first}) {
      FERRY_ASSIGN_OR_RETURN(const bool done, checksum->done().IsDone());
      if (!done) return absl::OkStatus();
    }
    FERRY_ASSIGN_OR_RETURN(const uint64_t first, next.first.Read());
    FERRY_ASSIGN_OR_RETURN(const uint64_t second, next.second.Read());
    for (const ProofPtr& proof : next.proofs) {
      if (first != second) {
        sites_.Refute(proof->site,
                      next.of_replay
                          ? "its replay gave other bytes"
                          : "its input or its result was changed by a write "
                            "that the framework does not see");
      }
      sites_.Arrive(proof->site, next.of_replay && proof->complete);
      Release(*proof);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Prover::Await() {
  if (comparisons_.empty()) return false;
  const size_t before = comparisons_.size();
  const Comparison& oldest = comparisons_.front();
  for (const Checksum* checksum : {&oldest.first, &oldest.second}) {
    FERRY_RETURN_IF_ERROR(checksum->done().Synchronize());
  }
  FERRY_RETURN_IF_ERROR(Collect());
  return comparisons_.size() < before;
}

}  // namespace ferry::internal
