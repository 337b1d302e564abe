// The dense CPU tensors of one batch, on their way to the device.
//
// Note [Reading beside the step]
// A batch that is taken early is read while the trainer runs its step, and the
// step may itself write to the source's tensors. So a batch that others can
// reach is read before the step, unless a WriteGuard can cover every tensor
// that shows its memory. A write then waits until the batch has been read. If
// it has changed the batch, that is refused, because the trainer may have meant
// either value. Once a step has written, batches are read before the step.
//
// A kernel that is given an address passes the guard. To notice a trainer that
// has such kernels, the first step runs between two hashes of the batch, and
// later ones between two readings of its versions.

#ifndef FERRY_RUNTIME_TORCH_BINDINGS_BATCH_UPLOAD_H_
#define FERRY_RUNTIME_TORCH_BINDINGS_BATCH_UPLOAD_H_

#include <pybind11/pybind11.h>

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/batches.h"
#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/streaming/operator_fallback.h"
#include "ferry/runtime/torch/streaming/write_guard.h"

namespace ferry::pytorch {

// What the uploads of one epoch share.
struct Uploader {
  Uploader(RuntimePtr owner, bool from_workers)
      : runtime(std::move(owner)),
        handle(FerryUploaderCreate(runtime->get())),
        from_workers(from_workers) {}

  RuntimePtr runtime;
  Component<FerryUploader, FerryUploaderDestroy> handle;
  // Whether the batches come from other processes, out of the step's reach.
  bool from_workers;
  // Whether the latest batch had writers that no guard could cover.
  bool unguardable = false;
  // Unset until a step has been seen.
  std::optional<bool> steps_write_sources;
  // The watched sources that an upload may still hold, by their storage. They
  // are kept here so that Ferry's references to a storage can be counted.
  std::multimap<const c10::StorageImpl*, std::shared_ptr<const void>> sources;
};

// Every call needs the GIL, and may be interrupted and repeated.
class Upload {
 public:
  // `target` is a dense device tensor with the shape and the dtype of `source`,
  // and was allocated on the current stream.
  struct Part {
    py::object source;
    py::object target;
  };

  Upload(std::shared_ptr<Uploader> uploader, std::span<const Part> parts);

  // Finds out who else holds the sources, once the caller has dropped them.
  // Those that need no watching are left to the uploader, whose thread then
  // bears the cost of freeing them.
  void LetGo();

  // Called before the trainer runs a step with this upload still pending.
  void BeforeStep();

  // Blocks until the sources may be overwritten.
  void AwaitRead();

  // Lets the current stream use the targets. Returns whether that is another
  // stream than the one they were allocated on.
  bool HandOver();

 private:
  class Source;

  struct Watched {
    std::shared_ptr<const Source> source;
    py::object target;
    // The tensor that the batch had, and the one that it is a view of.
    WeakTensor given;
    WeakTensor base;
    bool exported = false;  // Whether something that is no tensor may show it.
  };

  TorchRuntime& runtime() const { return *uploader_->runtime; }

  py::object Dense(const Part& part) const;
  bool IsBetterStaged(const at::TensorBase& pinned) const;
  void AddWriters(const at::TensorBase& source,
                  std::vector<FerryStream*>& writers) const;
  bool Examine(std::span<const Watched> on_one_storage);
  void Guard();
  void Read();
  FerryStream* OrderCurrentStream();
  size_t HashOfSources() const;
  bool MatchesSources();

  std::shared_ptr<Uploader> uploader_;
  FerryStream* stream_;
  std::vector<py::object> targets_;
  std::vector<Watched> watched_;
  // The trainer's tensors on the watched storages.
  std::vector<WeakTensor> aliases_;
  std::shared_ptr<FerryUpload> upload_;
  std::optional<WriteGuard> guard_;
  std::optional<size_t> hash_;  // From before the first step.
  bool let_go_ = false;
  bool must_read_ = false;  // Whether the sources' holders have yet to wait.
  bool writes_are_unseen_ = false;
  bool step_ran_ = false;
  bool torn_ = false;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_BINDINGS_BATCH_UPLOAD_H_
