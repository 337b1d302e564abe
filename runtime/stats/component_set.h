#ifndef FERRY_RUNTIME_STATS_COMPONENT_SET_H_
#define FERRY_RUNTIME_STATS_COMPONENT_SET_H_

#include <memory>
#include <utility>
#include <vector>

#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/process.h"

namespace ferry::internal {

// The components of one kind that a runtime has made, which it does not own.
// Thread-safe. The components may outlive it.
template <typename Component>
class ComponentSet {
 public:
  using Stats = typename Component::Stats;
  // Adds the last statistics of a component that is going away to `total`.
  using Retire = void (*)(const Stats& last, Stats& total);

  explicit ComponentSet(Retire retire) : retire_(retire) {}

  std::shared_ptr<Component> Adopt(std::unique_ptr<Component> component) {
    std::shared_ptr<Component> shared(
        component.release(),
        [ledger = ledger_, retire = retire_](Component* going) {
          const std::unique_ptr<Component> owner(going);
          if (ledger->fork.InChild()) return;
          const Stats last = going->stats();
          const MutexLock lock(&ledger->mutex);
          retire(last, ledger->retired);
          std::erase_if(ledger->members, [going](const Member& member) {
            return member.address == going;
          });
        });
    const MutexLock lock(&ledger_->mutex);
    ledger_->members.push_back({shared, shared.get()});
    return shared;
  }

  struct Snapshot {
    std::vector<std::shared_ptr<Component>> living;
    Stats retired;
  };

  Snapshot snapshot() const {
    Snapshot snapshot;
    const MutexLock lock(&ledger_->mutex);
    snapshot.retired = ledger_->retired;
    for (const Member& member : ledger_->members) {
      if (auto living = member.handle.lock()) {
        snapshot.living.push_back(std::move(living));
      } else if (!ledger_->fork.InChild()) {
        // Its last handle is gone, but its deleter is still waiting for the
        // lock.
        retire_(member.address->stats(), snapshot.retired);
      }
    }
    return snapshot;
  }

  void EditRetired(void (*edit)(Stats& retired)) {
    const MutexLock lock(&ledger_->mutex);
    edit(ledger_->retired);
  }

 private:
  struct Member {
    std::weak_ptr<Component> handle;
    Component* address;
  };

  struct Ledger {
    ForkDetector fork;
    absl::Mutex mutex;
    Stats retired ABSL_GUARDED_BY(mutex);
    // The components that are not yet counted in `retired`.
    std::vector<Member> members ABSL_GUARDED_BY(mutex);
  };

  Retire retire_;
  std::shared_ptr<Ledger> ledger_ = std::make_shared<Ledger>();
};

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_STATS_COMPONENT_SET_H_
