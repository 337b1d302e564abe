#ifndef FERRY_AUTOGRAD_HOOKS_PLANNING_GRAPH_PROFILE_H_
#define FERRY_AUTOGRAD_HOOKS_PLANNING_GRAPH_PROFILE_H_

#include "ferry/autograd_hooks/step_profile.h"

namespace ferry::internal {

// What to plan from for a step that is to be replayed as a CUDA graph.
//
// The measured times include those in which the GPU waited for the host, and a
// replay has none of them in which to hide copies. So if the recorded
// operations make up the forward pass, their own times take the place of the
// measured ones. The plan will never be revised, so compressed sizes and PCIe
// get a margin.
StepProfile AsReplayed(StepProfile profile);

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_PLANNING_GRAPH_PROFILE_H_
