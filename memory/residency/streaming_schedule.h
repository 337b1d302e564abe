#ifndef FERRY_MEMORY_RESIDENCY_STREAMING_SCHEDULE_H_
#define FERRY_MEMORY_RESIDENCY_STREAMING_SCHEDULE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace ferry {

// The order in which groups of weights are being used.
enum class Pass : uint8_t { kForward, kBackward };

namespace internal {

// Decides which group belongs in which slot. It knows no device.
//
// Group g always takes slot g % slots. Its weights therefore keep one address,
// and a view that autograd saved in forward is right again in backward. Any
// `slots` neighbours fit together, which is all that either pass needs.
class StreamingSchedule {
 public:
  // 0 < slots <= groups.
  StreamingSchedule(size_t groups, size_t slots)
      : groups_(groups), slots_(slots) {}

  size_t SlotOf(size_t group) const { return group % slots_; }

  // Notes a use of `group`. The schedule learns from these whether a forward
  // pass is followed by a backward pass or by another forward pass.
  void Observe(size_t group, Pass pass);

  // For each slot the group that will need it next, soonest first.
  std::vector<size_t> Upcoming() const;

 private:
  size_t groups_;
  size_t slots_;
  bool started_ = false;
  // Whether the latest forward pass came after a backward pass, and for either
  // case what followed the last time. An optimizer's pass over the groups is a
  // forward pass too, so a step may have one of each.
  bool after_backward_ = false;
  std::array<bool, 2> backward_follows_ = {true, true};
  size_t group_ = 0;
  Pass pass_ = Pass::kForward;
  // Where the last backward pass ended: it need not reach frozen first groups.
  size_t backward_end_ = 0;
};

}  // namespace internal
}  // namespace ferry

#endif  // FERRY_MEMORY_RESIDENCY_STREAMING_SCHEDULE_H_
