#ifndef FERRY_MEMORY_DEVICE_SIM_SIM_DEVICE_H_
#define FERRY_MEMORY_DEVICE_SIM_SIM_DEVICE_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/device/device.h"           // IWYU pragma: export
#include "ferry/memory/device/sim/sim_options.h"  // IWYU pragma: export

namespace ferry {

// The work captured between SimDevice::BeginCapture and EndCapture.
struct SimGraph;

// A GPU for tests, which finds stream races without one. Thread-safe.
//
// Every access is checked as it is queued, against vector clocks of the streams
// and the host, so a missing wait fails whichever order would have run.
// Allocating, freeing and unpinning count as writes. A call that races, or uses
// freed memory, does nothing, returns kInternal and is kept in races(). Work
// runs late, on whichever thread waits or polls, so a host that reads a result
// without waiting sees stale bytes.
class SimDevice : public Device {
 public:
  // Fills fresh and freed device memory. A NaN in every floating-point type.
  static constexpr uint8_t kPoison = 0xff;

  static std::shared_ptr<SimDevice> Create(const SimOptions& options = {});

  // Findings.

  // Every race and use after free so far. TakeRaces also forgets them, for a
  // test that provokes one.
  virtual std::vector<std::string> races() const = 0;
  virtual std::vector<std::string> TakeRaces() = 0;

  // One line for each allocation not freed and each range still pinned.
  virtual std::vector<std::string> leaks() const = 0;

  virtual SimCounters counters() const = 0;

  // Scheduling. Polling a fence finishes it within a few polls, unless it needs
  // stalled work.

  // Holds back the work queued on `stream` from now on, until Resume. See
  // SimOptions::stalls_block_host.
  virtual void Stall(Stream& stream) = 0;
  virtual void Resume(Stream& stream) = 0;
  virtual void ResumeAll() = 0;

  // A stall that ends by itself, like a long kernel: when the host waits for
  // it, or does nothing but poll for a while.
  virtual void Delay(Stream& stream) = 0;

  // Runs all the work that is not stalled. The host learns nothing from this:
  // it must still wait or poll before it touches the results.
  virtual void RunReadyWork() = 0;

  // The virtual clock, which timed fences read. It does not depend on the seed.
  // Host time moves only with host waits and SpendHostTime, and no work starts
  // before the host has queued it.

  // Queues a kernel that touches nothing and takes `nanos`.
  virtual void SpendStreamTime(Stream& stream, int64_t nanos) = 0;
  virtual void SpendHostTime(int64_t nanos) = 0;

  // Makes kernels launched as `name` from now on take `nanos`.
  virtual void SetKernelTime(absl::string_view name, int64_t nanos) = 0;

  // When the work queued on `stream` so far ends.
  virtual int64_t StreamTime(Stream& stream) const = 0;
  virtual int64_t HostTime() const = 0;

  // Graph capture. Accesses are checked at each replay.

  virtual absl::Status BeginCapture(Stream& stream) = 0;
  virtual absl::StatusOr<std::shared_ptr<SimGraph>> EndCapture(
      Stream& stream) = 0;
  virtual absl::Status Replay(const SimGraph& graph, Stream& stream) = 0;

  // Faults. `n` counts from now, and 1 is the next; 0 cancels.

  // The nth Allocate or Pin fails, once, with kResourceExhausted.
  virtual void FailAllocation(uint64_t n) = 0;

  // The nth call that would reach a GPU's driver fails with kUnavailable: once,
  // or for good if `sticky`. Free and Unpin release their memory even then.
  // Device::Fail makes an error sticky at once.
  virtual void FailCall(uint64_t n, bool sticky = false) = 0;

 protected:
  SimDevice() = default;
};

}  // namespace ferry

#endif  // FERRY_MEMORY_DEVICE_SIM_SIM_DEVICE_H_
