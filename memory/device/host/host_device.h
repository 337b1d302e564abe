#ifndef FERRY_MEMORY_DEVICE_HOST_HOST_DEVICE_H_
#define FERRY_MEMORY_DEVICE_HOST_HOST_DEVICE_H_

#include <memory>

#include "ferry/memory/device/device.h"

namespace ferry {

// The back end for machines with no GPU. Work runs inside the call that queues
// it, so every fence is done. "Device" memory is ordinary memory, counted
// apart; streams accept any memory, and any handle may be borrowed.
std::shared_ptr<Device> CreateHostDevice();

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_HOST_HOST_DEVICE_H_
