#ifndef FERRY_TESTS_AUTOGRAD_HOOKS_TOY_TRAINER_H_
#define FERRY_TESTS_AUTOGRAD_HOOKS_TOY_TRAINER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/tests/memory/codec/samples.h"

namespace ferry::testing {

// Saves tensors of known contents through a policy and checks what comes back,
// without making the host wait before Verify or its destructor.
class ToyTrainer {
 public:
  struct Saved {
    SavedTensor handle;
    std::shared_ptr<const Bytes> expected;
  };
  using Tape = std::vector<Saved>;

  ToyTrainer(Stream& stream, const SavedTensors::Options& options,
             size_t pinned_limit = kGiB);
  ~ToyTrainer() { Verify(); }

  // A device tensor with these contents.
  Tensor Make(const Bytes& bytes, DType dtype = DType::kBFloat16);

  // Saves fresh data, of which the trainer keeps no hold.
  Saved Save(size_t size);

  // Has `tensor` read on `stream`, to be compared in Verify.
  void Expect(const Tensor& tensor, std::shared_ptr<const Bytes> expected,
              Stream& stream);

  // Unpacks and checks, on `stream` if there is one.
  void Use(const Saved& saved, Stream* stream = nullptr);

  // `count` saves of `size` bytes, then their uses and releases in reverse.
  Tape Forward(size_t count, size_t size);
  void Backward(Tape& tape);
  void Step(size_t count, size_t size);

  // Waits, and fails the test if anything came back different.
  void Verify();

  SavedTensors& policy() { return *policy_; }
  SavedTensors::Stats stats() const { return policy_->stats(); }
  TransferEngine& engine() { return *engine_; }

  // The most device memory that the trainer and the policy held together.
  size_t peak_memory() const { return engine_->allocator().stats().peak_bytes; }

  // What Save saves.
  Pattern pattern = Pattern::kGaussian;
  // On `sim`, the compute after each save; each use takes twice that.
  int64_t layer_nanos = 0;

 private:
  struct Check {
    Tensor copy;
    Fence done;
    std::shared_ptr<const Bytes> expected;
  };

  void Compute(int64_t nanos);

  Stream& stream_;
  std::shared_ptr<TransferEngine> engine_;
  // The trainer's own copies have their own pinned pool.
  std::shared_ptr<TransferEngine> io_;
  std::unique_ptr<SavedTensors> policy_;
  Bytes
      source_;  // Save takes its data from here, each time from another place.
  Pattern source_pattern_ = Pattern::kGaussian;
  size_t saves_ = 0;
  std::vector<Check> checks_;
};

inline SavedTensors::Options Budget(
    size_t budget, Compression compression = Compression::kOff) {
  SavedTensors::Options options;
  options.device_budget = budget;
  options.compression = compression;
  return options;
}

}  // namespace ferry::testing

#endif  // FERRY_TESTS_AUTOGRAD_HOOKS_TOY_TRAINER_H_
