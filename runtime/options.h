#ifndef FERRY_RUNTIME_OPTIONS_H_
#define FERRY_RUNTIME_OPTIONS_H_

#include <cstddef>
#include <string>

#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/loader/token_loader.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/buffers/buffer_registry.h"
#include "ferry/memory/residency/residency.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/runtime/readback/delayed_handler.h"

namespace ferry {

// The paths may hold "{rank}". Without it, each of several ranks adds its
// number: "trace.json" becomes "trace.rank3.json".
struct TraceOptions {
  // Where the timeline goes. If it is empty, none is recorded.
  std::string path;
  // The most memory that the timeline takes. Beyond that, the oldest events are
  // dropped.
  size_t buffer_size = 16 * kMiB;
  // Whether Ferry's calls show as NVTX ranges.
  bool nvtx = false;
  // Where the profile for `ferryctl plan` goes. If it is empty, none is
  // written.
  std::string profile_path;
};

// What a ferry.RuntimeConfig says, as the components' own options.
struct RuntimeOptions {
  // Holds the pinned pool's options. Set `allocator` to share the trainer's.
  TransferEngine::Options engine;
  PinnedStaging::Options staging;
  // To be copied, completed and passed to TokenLoader::Create.
  TokenLoader::Options token_loader;
  DelayedDeviceHostHandler::Options readback;
  SavedTensors::Options saved_tensors;
  BufferRegistry::Options buffers;
  Residency::Options residency;
  TraceOptions trace;
};

}  // namespace ferry

#endif  // FERRY_RUNTIME_OPTIONS_H_
