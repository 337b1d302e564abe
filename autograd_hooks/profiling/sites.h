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
    uint32_t round = 0;    // Of the latest proof; see Sites::ProveAgain.
    uint32_t queued = 0;   // Their comparisons that have yet to arrive.
    bool matched =
        false;  // Whether the latest proof's replay gave equal bytes.
    bool refuted = false;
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

  bool NeedsProof(uint64_t site) const;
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

  // Has every site proven once more, the next time that it runs.
  void ProveAgain() { ++round_; }

  // Rises when a plan could come out differently.
  uint64_t version() const { return version_; }

  // The first refuted sites, each with its name and the reason.
  const std::vector<std::string>& refusals() const { return refusals_; }

 private:
  absl::flat_hash_map<uint64_t, Site> sites_;
  std::map<std::string, Recomputed> totals_;
  uint32_t round_ = 0;
  uint64_t version_ = 0;
  std::vector<std::string> refusals_;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PROFILING_SITES_H_
