#ifndef FERRY_AUTOGRAD_HOOKS_PROFILING_SITES_H_
#define FERRY_AUTOGRAD_HOOKS_PROFILING_SITES_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

// What is known about replaying each recorded operation. Thread-compatible.
//
// Note [Sites]
// An operation's site is a hash of its block's name and of all operations since
// that block began. It is the same in every step that runs the same code, at
// any size, and it changes if any operation before it in the block does.
class Sites {
 public:
  struct Site {
    bool is_replayable() const { return passes > 0 && !refuted; }

    // The time of a replay that makes `size` bytes.
    int64_t NanosFor(size_t size) const;

    uint32_t passes = 0;   // Proofs that have succeeded.
    uint32_t pending = 0;  // Proofs under way.
    uint32_t queued = 0;   // Their comparisons that have yet to arrive.
    bool matched =
        false;  // Whether the latest proof's replay gave equal bytes.
    bool refuted = false;
    bool stale = false;  // See ProveAgain.
    // It was proven in a step in which the operations around it were too.
    bool proven_with_others = false;
    // The last steps in which it ran, and in which a proof of it began.
    uint64_t met_in = 0;
    uint64_t proven_in = 0;
    // The fastest replay at about the latest size.
    int64_t nanos = 0;
    size_t bytes = 0;
    std::string name;
    Recomputed* total = nullptr;
  };

  const Site* Find(uint64_t site) const {
    const auto found = sites_.find(site);
    return found == sites_.end() ? nullptr : &found->second;
  }

  void BeginStep(uint64_t step);

  // Like Find, for an operation that is about to run.
  const Site* Meet(uint64_t site);

  // `site` may be null. One that plans are made from is also `timed`.
  bool NeedsProof(const Site* site, bool timed) const;
  void BeginProof(uint64_t site, absl::string_view name);
  void Queue(uint64_t site) { ++sites_[site].queued; }
  void Arrive(uint64_t site, bool replay_matched);
  void EndProof(uint64_t site, bool passed);
  void AddTime(uint64_t site, int64_t nanos, size_t bytes);

  // Counts a replay in backward. The totals are by generalized name.
  void CountReplay(uint64_t site, size_t bytes);
  std::vector<Recomputed> Totals() const;

  // For good. `reason` is a clause about the operation.
  void Refute(uint64_t site, absl::string_view reason);

  // Has every site of this step proven: those to come in it, and those that
  // have run without a proof the next time that they run.
  void ProveAgain();

  // Rises when a plan could come out differently.
  uint64_t version() const { return version_; }

  // The first refuted sites, each with its name and the reason.
  const std::vector<std::string>& refusals() const { return refusals_; }

 private:
  absl::flat_hash_map<uint64_t, Site> sites_;
  std::map<std::string, Recomputed> totals_;
  uint64_t step_ = 0;
  bool proves_all_ = true;  // In this step.
  uint64_t version_ = 0;
  std::vector<std::string> refusals_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_SITES_H_
