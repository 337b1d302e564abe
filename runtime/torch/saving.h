// PyTorch's saved tensors on Ferry's policy. Nothing here involves Python.

#ifndef FERRY_RUNTIME_TORCH_SAVING_H_
#define FERRY_RUNTIME_TORCH_SAVING_H_

#include <ATen/core/TensorBase.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ferry/runtime/c_api/saved_tensors.h"
#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/memory_gauge.h"
#include "ferry/runtime/torch/storage_identities.h"
#include "ferry/runtime/torch/torch_runtime.h"

namespace ferry::pytorch {

class Pass;

// A handle on a policy for saved tensors. Thread-safe.
class Policy {
 public:
  // Without a budget, the runtime's own policy. With one, a further policy.
  explicit Policy(std::shared_ptr<TorchRuntime> runtime,
                  std::optional<size_t> device_budget = std::nullopt);

  FerrySavedTensors* get() const { return policy_.get(); }
  const std::shared_ptr<TorchRuntime>& runtime() const { return runtime_; }

  // Blocks until the device has run every recomputation so far. Throws if one
  // gave another result than its first run.
  void CheckRecomputed() const;

  MemoryGauge& gauge() const { return *gauge_; }

  // Whether a compiled graph has run under it. See Note [Marking hooks].
  bool runs_graphs() const { return runs_graphs_; }
  void NoteGraph() { runs_graphs_ = true; }

  // The most working memory that any such graph was cut to leave room for.
  size_t graph_working_bytes() const { return graph_working_bytes_; }
  void NoteGraphWorking(size_t size) {
    if (size > graph_working_bytes_) graph_working_bytes_ = size;
  }

 private:
  std::atomic<bool> runs_graphs_ = false;
  std::atomic<size_t> graph_working_bytes_ = 0;
  std::shared_ptr<TorchRuntime> runtime_;
  std::shared_ptr<MemoryGauge> gauge_;
  Handle<FerrySavedTensors, FerrySavedTensorsDestroy> policy_;
};

// Notices in-place changes, which autograd stops doing once it has hooks.
class VersionWatch {
 public:
  explicit VersionWatch(const at::TensorBase& tensor)
      : counter_(CounterOf(tensor)), version_(VersionOf(counter_)) {}

  bool changed() const { return VersionOf(counter_) != version_; }

  // Throws autograd's own error about `tensor`.
  [[noreturn]] void Throw(const std::string& tensor) const;

  // Makes `restored` count writes together with the original, as it would if it
  // had never left.
  void ShareWith(const at::TensorBase& restored) const;

 private:
  c10::VariableVersion counter_;
  uint32_t version_;
};

// One save. It may outlive everything else here.
class Saved {
 public:
  // The tensor, for work on the current stream. Throws if it has been modified
  // in place, as autograd does when it has no hooks.
  at::TensorBase Unpack() const;

  // Whether the policy has it. If not, unpacking and destroying it take none of
  // Ferry's locks, and nor did packing it.
  bool placed() const { return saved_ != nullptr; }

 private:
  friend class Saver;

  explicit Saved(const at::TensorBase& tensor) : watch_(tensor) {}

  VersionWatch watch_;
  at::TensorBase held_;  // If it is not placed.

  std::shared_ptr<TorchRuntime> runtime_;
  std::shared_ptr<Pass> pass_;  // May be null.
  Handle<FerrySaved, FerrySavedDestroy> saved_;
  uint64_t identity_ = 0;
  size_t storage_size_ = 0;
  int64_t offset_ = 0;
  c10::ScalarType dtype_ = c10::ScalarType::Undefined;
  c10::impl::SizesAndStrides shape_;
};

// What becomes of a saved tensor.
enum class Role {
  kActivation,  // The policy places it.
  // Its memory is not its own, as when a CUDA graph writes it. The policy
  // counts it, and never moves it.
  kUnmovable,
  kResident,  // A weight or a view of one: held as it is.
  kForeign,   // Not plain bytes on this device: held as it is.
};

// The tensor that `tensor` is a view of, or else itself.
const at::TensorBase& BaseOf(const at::TensorBase& tensor);

// `offset` counts elements.
at::TensorBase ViewOf(c10::Storage storage, c10::ScalarType dtype,
                      c10::IntArrayRef shape, c10::IntArrayRef strides,
                      int64_t offset);

// The saves of one forward pass, or of several. Thread-safe. A shared_ptr owns
// it.
class Saver : public std::enable_shared_from_this<Saver> {
 public:
  // What only the language that hosts PyTorch knows. All may be called without
  // its lock.
  struct Host {
    HeldByHost holds;  // May be null, and so may `refine`.
    Role (*refine)(Role role, const at::TensorBase& tensor);
    // Whether autograd would give this thread's next save to `saver`.
    bool (*is_innermost)(const Saver& saver);
  };

  // Leaves that require a gradient, and their views, need not be in `resident`.
  Saver(std::shared_ptr<Policy> policy,
        const std::vector<const at::TensorBase*>& resident, Host host);
  ~Saver();

  const std::shared_ptr<Policy>& policy() const;

  // From now on it holds every tensor as it is, and tells the policy nothing.
  // It is for a pass that needs hooks only to match its compiled graphs. Call
  // it before the first use.
  void Rest();
  bool rests() const;

  // Begins a forward pass on this thread, which Finish ends. Operations are
  // recorded only in between.
  void Begin();

  // Names the operations that follow on this thread. See FerryTapeSetName.
  void SetName(const std::string& name, bool starts_block) const;

  bool IsInnermost() const;
  Role RoleOf(const at::TensorBase& tensor) const;

  // A share of an activation's storage, for use on the current stream.
  FerryOwner Lend(const at::TensorBase& tensor) const;

  Saved Pack(const at::TensorBase& tensor, Role role);

  // Ends a forward pass. Saving may go on afterwards. Returns a warning for the
  // user, or else nothing. `failed` says that an exception is under way.
  [[nodiscard]] std::string Finish(bool failed = false);

 private:
  friend class Recording;
  struct State;

  std::unique_ptr<State> state_;
};

// One call of a cheap, deterministic function, whose results the policy may
// compute again instead of keeping. Its results are numbered in order: what
// autograd saves during the call, then what the call returns. For one thread.
class Recording {
 public:
  // Runs the call again on `inputs`, and returns all of its results.
  using Replay =
      std::function<std::vector<at::TensorBase>(std::vector<at::TensorBase>)>;

  struct Input {
    const at::TensorBase* tensor;
    Role role;
  };

  Recording(std::shared_ptr<Saver> saver, const std::vector<Input>& inputs,
            Replay replay);
  ~Recording();

  // Names the next result, before it is saved.
  void AddResult(const at::TensorBase& tensor, Role role);

  // Ends the call. Its results can be recomputed if saved before their storages
  // are gone or the saver finishes. Throws if the call has modified an input.
  void Finish();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_SAVING_H_
