#ifndef FERRY_RUNTIME_TORCH_RECORDING_PASS_H_
#define FERRY_RUNTIME_TORCH_RECORDING_PASS_H_

#include <ATen/core/TensorBase.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ferry/runtime/c_api/operations.h"
#include "ferry/runtime/torch/handle.h"
#include "ferry/runtime/torch/recording/weights.h"
#include "ferry/runtime/torch/saving.h"

namespace ferry::pytorch {

// One forward pass under a memory limit or with automatic recompute. It is open
// on one thread, and lives on for as long as its saves and replays do.
//
// Note [Listening to the dispatcher]
// One RecordFunction callback serves all passes, and is switched off whenever
// none needs it. It records the operations of open passes, samples the memory
// in steps that are being measured, and looks for writes to the weights that
// replays hold, from forward until backward has used them.
class Pass : public std::enable_shared_from_this<Pass> {
 public:
  // Makes one this thread's innermost, unless the policy has no use for it.
  static void Open(std::shared_ptr<Saver> saver);

  // This thread's innermost pass, or null.
  static Pass* Current();

  // Closes this thread's innermost pass of `saver`, and returns it, or null.
  static std::shared_ptr<Pass> Close(const Saver& saver);

  Pass(std::shared_ptr<Saver> saver, FerryTape* tape);
  ~Pass();

  // Null once it is closed. Only for its own thread.
  Saver* saver() const { return saver_.get(); }
  TorchRuntime& runtime() const { return *policy_->runtime(); }
  FerryTape* tape() const { return tape_.get(); }
  Weights& weights() { return weights_; }

  bool records() const { return records_; }
  bool samples() const { return FerryTapeInterests(tape()).samples; }
  bool watches() const { return !weights_.empty() && plain_backwards_ == 0; }
  bool awaits_graphs() const { return awaits_graphs_; }
  uint64_t math_settings() const { return math_settings_; }

  void SetName(const std::string& name, bool starts_block);

  // Follows what the policy wants to hear about.
  void UpdateInterests();

  // Call it when an autograd.Function begins. Returns whether that is a
  // compiled graph. See Note [Marking hooks].
  bool BeforeFunction();

  // Call it before a compiled graph runs. See FerryTapePoll.
  void BeforeGraph();

  // Call it before anything writes to `tensor`. `as_input` is as for
  // FerryTapeOverwrite. Thread-safe.
  void BeforeOverwrite(const at::TensorBase& tensor, bool as_input);

  // The callback cannot throw, so its first exception waits for the next save.
  // One that `lasts` has left replays unprotected, and so fails every save and
  // use.
  void Fail(std::exception_ptr failure, bool lasts);
  void ThrowIfFailed();

  void NoteMathSite(uint64_t site);

  // Both are called in backward, on any thread.
  void BeforeUnpack();
  void BeforeReplay();

  // What FerryOperand::context points to.
  struct Lendable {
    const Pass* pass;
    const at::TensorBase* tensor;
  };
  static FerryOperand ToOperand(Lendable& lendable, uint64_t identity);

 private:
  static FerryOwner Lend(void* context);
  void BeginBackward();
  void StopWatchingIfSafe();

  const std::shared_ptr<Policy> policy_;
  const Handle<FerryTape, FerryTapeDestroy> tape_;
  const uint64_t math_settings_;
  std::shared_ptr<Saver> saver_;
  Weights weights_;
  std::atomic<bool> records_ = false;
  std::atomic<bool> awaits_graphs_ = false;
  bool sampled_ = false;
  std::atomic<int> checked_task_ = -1;
  std::atomic<int> unpacked_task_ = -1;
  std::atomic<int> plain_backwards_ = 0;

  std::mutex mutex_;
  std::exception_ptr failure_;
  bool failure_lasts_ = false;
  std::atomic<bool> failed_ = false;
  std::vector<uint64_t> math_sites_;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_RECORDING_PASS_H_
