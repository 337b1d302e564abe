// The callback through which passes hear of PyTorch's operations. See
// Note [Listening to the dispatcher].

#ifndef FERRY_RUNTIME_TORCH_RECORDING_LISTENER_H_
#define FERRY_RUNTIME_TORCH_RECORDING_LISTENER_H_

#include <memory>

namespace ferry::pytorch {

class Pass;

// Serves `pass` for as long as it lives.
void Listen(const std::shared_ptr<Pass>& pass);

// Call it when what a pass needs has changed.
void UpdateListener();

// Runs `work`, which takes Ferry's locks, without the host language's own lock.
using Unlocker = void (*)(void (*work)(void*), void* argument);
void SetUnlocker(Unlocker unlocker);

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_RECORDING_LISTENER_H_
