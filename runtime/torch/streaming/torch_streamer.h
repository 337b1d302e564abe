// Weight streaming for PyTorch modules: which block is held, and which weights
// show the device.
//
// Note [Scopes are hints]
// Python says when a block's call starts and ends, and an exception or Ctrl-C
// can drop any of those calls. No result depends on them. Every operator on a
// weight passes through UseOnDevice or UseOnHost, which order it wherever the
// value is, and the weight's address always follows the value (Note [The two
// faces of a weight]). Scopes only make the right block arrive early, and one
// that was never left ends when it is next entered.

#ifndef FERRY_RUNTIME_TORCH_STREAMING_TORCH_STREAMER_H_
#define FERRY_RUNTIME_TORCH_STREAMING_TORCH_STREAMER_H_

#include <ATen/core/TensorBase.h>
#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "ferry/runtime/c_api/residency.h"
#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/streaming/operator_fallback.h"
#include "ferry/runtime/torch/streaming/streamed_weight.h"
#include "ferry/runtime/torch/torch_runtime.h"

namespace ferry::pytorch {

// Holds one block at a time. Each call makes its whole change under one lock,
// and throws Error. Passes run on one thread, and on autograd's on its behalf;
// a second thread's pass is refused, but it may read the weights on the host.
class TorchStreamer : public std::enable_shared_from_this<TorchStreamer> {
 public:
  struct Spec {
    std::string name;  // For errors.
    at::TensorBase tensor;
    std::vector<at::TensorBase> wrappers;
  };

  struct Scope {
    enum class Kind : uint8_t { kCall, kResident, kStep };

    Kind kind = Kind::kCall;
    // The block to hold. Without one, every weight shows the device.
    std::optional<size_t> block;
    // Tells the scopes of one kind and block apart.
    const void* owner = nullptr;
    // Whether a kernel that PyTorch cannot see may write the block's weights.
    bool raw_writes = false;
    // The sequence number of the first autograd node that is made in it.
    uint64_t first_node = 0;
  };

  struct Use {
    size_t weight = 0;
    bool write = false;
  };

  // `tree` has each tensor under its position, and `blocks` lists positions. An
  // empty `budget` is the config's. No tensor changes before Start.
  TorchStreamer(std::shared_ptr<TorchRuntime> runtime, FerryWeightTree* tree,
                std::vector<Spec> specs,
                std::vector<std::vector<size_t>> blocks,
                const std::string& budget);
  ~TorchStreamer();

  void Start();

  // Makes the weights ordinary pinned tensors. Closing twice is allowed.
  void Close();

  // Forgets the device's copies, and the scopes that were never left.
  void Reload();

  // See WeightStreamer::Compress. It leaves out a weight that is in use.
  void Compress(size_t index);

  void Enter(Scope scope);

  // Returns the scope that it ends, if there is one like `scope`.
  std::optional<Scope> Leave(const Scope& scope);

  // Called before an autograd node runs, which `block` has made if it is set.
  // `maker` is what forward_thread() was when the node was made.
  void BeforeNode(std::optional<size_t> block, std::thread::id maker);

  // Orders the current stream's next operator on the device faces. If it only
  // reads and `may_fetch`, their block is brought to a slot where possible.
  // Returns whether NumPy shows one of them.
  bool UseOnDevice(std::span<const Use> uses, bool may_fetch);

  // Blocks until the host may run an operator on the host faces. With
  // `by_stream` that may queue a copy of them on the current stream.
  void UseOnHost(std::span<const Use> uses, bool by_stream);

  // Called after an operator that has written a weight, has run on the host or
  // has used a weight that NumPy shows.
  void FinishUse(std::span<const Use> uses);

  // Called before NumPy is given `view`, a CPU tensor that lives as long as the
  // array. Blocks until the host may write it. See Note [Weights in NumPy].
  void Export(const at::TensorBase& view, size_t index);

  // Moves a weight, or a view of it, to its other face, and orders nothing.
  void Turn(const at::TensorBase& view, size_t weight, bool to_device);

  // Whether this thread runs an autograd node of the device.
  bool InBackward() const;

  std::thread::id forward_thread() const;
  bool AnyShown() const;
  bool closed() const;

  const StreamedWeight& weight(size_t index) const {
    return weights_[index].faces;
  }
  const std::vector<size_t>& weights_of(size_t block) const {
    return blocks_.at(block);
  }
  TorchRuntime& runtime() const { return *runtime_; }
  const FerryWeightStreamer* get() const { return streamer_.get(); }

 private:
  struct Weight {
    std::string name;
    std::string path;  // In the tree.
    TensorHandle home;
    StreamedWeight faces;
    std::vector<size_t> blocks;
    // The tensors behind NumPy's arrays. Dead ones stay until the next fetch.
    std::vector<WeakTensor> exports;
    // Of the home, if the weight was exported when its block was last fetched.
    std::optional<size_t> fetched_hash;
  };

  // Refusals of what would give a wrong result. See streamer_checks.cc.
  void RequireOpen() const;
  void RequireOwnPass(std::thread::id thread, bool in_pass) const;
  void RequireUnconverted(size_t block) const;
  void RequireNoLostHooks(size_t index) const;
  void RequireUntied(size_t index) const;
  void RequireUnshared();
  void Unshare(size_t index);

  // Writes through NumPy. See exported_weights.cc.
  bool IsExported(size_t index) const;
  // Called while no block is held. Returns whether `block` has an exported
  // weight.
  bool DistrustExported(size_t block);
  bool IsSlotStale(size_t index) const;
  void RefetchIfStale(size_t index);
  void AwaitCurrentStream() const;

  void StartBackward();

  // Brings the faces and the hold in line with the scopes.
  void Settle();
  void Show(size_t index);
  void Hide(size_t index);
  void BringHome(size_t index);
  std::optional<size_t> WantedBlock() const;
  bool ShowsAll() const;

  bool IsHeld(size_t index) const;
  void Hold(size_t block);
  void Release();
  void FetchFor(std::span<const Use> uses);

  // Accounts for a write that only the tensor's version has shown.
  void NoticeRawWrite(size_t index);
  void MarkChanged(size_t index);
  void UseHome(size_t index, bool write, FerryStream* stream);

  const std::shared_ptr<TorchRuntime> runtime_;
  const std::vector<std::vector<size_t>> blocks_;
  const int process_;
  Handle<FerryWeightStreamer, FerryWeightStreamerDestroy> streamer_;

  // Recursive, since copying a foreign tensor may use another streamed weight.
  mutable std::recursive_mutex mutex_;
  std::vector<Weight> weights_;
  bool open_ = false;
  std::thread::id thread_;  // Of the latest forward pass.

  std::vector<Scope> scopes_;
  // Lives as long as the backward pass does, however that ends.
  std::weak_ptr<void> backward_;
  // The latest node of a block that has started, which is only compared.
  const void* node_ = nullptr;
  size_t node_block_ = 0;

  // A weight that was found in shared memory, until that has been reported.
  std::optional<size_t> shared_;

  bool all_shown_ = false;
  std::vector<size_t> shown_;  // Sorted.

  std::optional<size_t> held_;
  std::vector<FerryStream*> holders_;
  bool held_changed_ = false;
  bool writes_in_flight_ = false;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STREAMING_TORCH_STREAMER_H_
