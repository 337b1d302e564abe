#include "ferry/autograd_hooks/profiling/sites.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace ferry::internal {
namespace {

// The first step's times include those of growing the allocator's pool.
constexpr uint32_t kProofsToTime = 2;

// A model whose operations never repeat would otherwise fill the host's memory.
constexpr size_t kMaxSites = size_t{1} << 18;
constexpr size_t kMaxRefusals = 64;

}  // namespace

int64_t Sites::Site::NanosFor(size_t size) const {
  if (bytes == 0) return 0;
  const double scale = static_cast<double>(size) / static_cast<double>(bytes);
  return std::max<int64_t>(static_cast<int64_t>(scale * nanos), 1);
}

void Sites::BeginStep(uint64_t step) {
  step_ = step;
  proves_all_ = step <= kProofsToTime;
}

const Sites::Site* Sites::Meet(uint64_t site) {
  const auto found = sites_.find(site);
  if (found == sites_.end()) return nullptr;
  found->second.met_in = step_;
  return &found->second;
}

bool Sites::NeedsProof(const Site* site, bool timed) const {
  if (site == nullptr) return true;
  return !site->refuted &&
         (proves_all_ || site->stale ||
          site->passes + site->pending < (timed ? kProofsToTime : 1));
}

void Sites::ProveAgain() {
  proves_all_ = true;
  for (auto& [site, known] : sites_) {
    known.stale |= known.met_in == step_ && known.proven_in != step_;
  }
}

void Sites::BeginProof(uint64_t site, absl::string_view name) {
  if (sites_.size() >= kMaxSites) {
    absl::erase_if(sites_, [](const auto& entry) {
      return !entry.second.refuted && entry.second.pending == 0;
    });
    ++version_;
  }
  Site& known = sites_[site];
  ++known.pending;
  known.met_in = known.proven_in = step_;
  known.stale = false;
  known.proven_with_others |= proves_all_;
  known.matched = false;
  if (known.name.empty()) known.name = std::string(name);
}

void Sites::Arrive(uint64_t site, bool replay_matched) {
  Site& known = sites_[site];
  --known.queued;
  known.matched |= replay_matched;
}

void Sites::EndProof(uint64_t site, bool passed) {
  Site& known = sites_[site];
  --known.pending;
  if (passed && ++known.passes <= kProofsToTime) ++version_;
}

void Sites::AddTime(uint64_t site, int64_t nanos, size_t bytes) {
  Site& known = sites_[site];
  // The fixed cost of a launch weighs least in the largest run.
  if (bytes > 2 * known.bytes || nanos < known.NanosFor(bytes)) {
    known.nanos = nanos;
    known.bytes = bytes;
  }
}

void Sites::CountReplay(uint64_t site, size_t bytes) {
  Site& known = sites_[site];
  if (known.total == nullptr) {
    known.total = &totals_[Recomputed::Generalize(known.name)];
  }
  ++known.total->runs;
  known.total->bytes += bytes;
  known.total->nanos += known.NanosFor(bytes);
}

std::vector<Recomputed> Sites::Totals() const {
  std::vector<Recomputed> totals;
  totals.reserve(totals_.size());
  for (const auto& [name, total] : totals_)
    totals.emplace_back(total).name = name;
  return totals;
}

void Sites::Refute(uint64_t site, absl::string_view reason) {
  Site& known = sites_[site];
  if (known.refuted) return;
  known.refuted = true;
  ++version_;
  if (refusals_.size() < kMaxRefusals) {
    refusals_.push_back(absl::StrCat(known.name, ": ", reason));
  }
}

}  // namespace ferry::internal
