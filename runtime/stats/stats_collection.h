// Gathers the components' own statistics into a ferry.RuntimeStats.

#ifndef FERRY_RUNTIME_STATS_STATS_COLLECTION_H_
#define FERRY_RUNTIME_STATS_STATS_COLLECTION_H_

#include "ferry/loader/batch_uploader.h"
#include "ferry/runtime/options.h"
#include "ferry/runtime/stats/component_set.h"
#include "ferry/runtime/stats/recent_window.h"
#include "ferry/runtime/trace/trace_recorder.h"

namespace ferry {

class RuntimeStats;

namespace internal {

// The components of which a runtime can have any number.
struct ComponentSets {
  ComponentSets();
  void ResetPeaks();

  ComponentSet<PinnedStaging> stagings;
  ComponentSet<BatchUploader> uploaders;
  ComponentSet<DelayedDeviceHostHandler> readbacks;
  ComponentSet<SavedTensors> policies;
};

struct StatsSources {
  const RuntimeOptions& options;
  TransferEngine& engine;
  const ComponentSets& sets;
  const BufferRegistry& buffers;
  const Residency& residency;
  const TraceRecorder* recorder;  // May be null.
  const TimeSpent& run;
  const TimeSpent& recent;
};

RuntimeStats CollectStats(const StatsSources& sources);

}  // namespace internal
}  // namespace ferry

#endif  // FERRY_RUNTIME_STATS_STATS_COLLECTION_H_
