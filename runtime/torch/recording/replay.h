#ifndef FERRY_RUNTIME_TORCH_RECORDING_REPLAY_H_
#define FERRY_RUNTIME_TORCH_RECORDING_REPLAY_H_

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "ferry/runtime/c_api/saved_tensors.h"
#include "ferry/runtime/torch/recording/operators.h"
#include "ferry/runtime/torch/recording/weights.h"

namespace ferry::pytorch {

class Pass;

// While it lives, operators run as bare kernels: unseen by autograd, autocast,
// vmap, Python's dispatch modes and every recorder.
class ReplayGuard {
  at::DisableRecordFunctionGuard unrecorded_;
  c10::NoGradGuard no_grad_;
  c10::impl::ForceDispatchKeyGuard bare_{
      c10::default_included_set,
      c10::default_excluded_set |
          c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// Where a tensor lies in its storage.
struct Geometry {
  explicit Geometry(const at::TensorBase& tensor);

  bool Matches(const at::TensorBase& tensor) const;

  // `start` is where the original storage's bytes begin in `storage`.
  at::Tensor In(c10::Storage storage, size_t start = 0) const;

  c10::ScalarType dtype;
  int64_t offset;
  size_t storage_size;
  c10::impl::SizesAndStrides shape;
};

// One recorded call of a pure operator, without its activations. Immutable once
// it has been reported.
struct Replay {
  // A tensor among the arguments.
  struct Slot {
    enum class From : uint8_t {
      kInput,  // One of the policy's.
      kWeight,
      kScratch,  // The operator only writes to it.
    };

    size_t argument = 0;
    size_t element = 0;  // If that argument is a list.
    From from = From::kInput;
    Geometry geometry;
    size_t input = 0;
    std::shared_ptr<Weights::Weight> weight = nullptr;
  };

  struct Result {
    size_t index;
    Geometry geometry;
  };

  // A FerryRecomputeFunction, whose context is a Replay.
  static FerryError* Run(void* context, const FerryTensor* const* inputs,
                         size_t count, FerryStream* stream,
                         FerryOutputs* outputs);

  std::shared_ptr<Pass> pass;
  const Operator* op = nullptr;
  uint64_t site = 0;
  std::vector<c10::IValue> arguments;  // Slots hold undefined tensors.
  c10::SmallVector<Slot, 2> slots;
  c10::SmallVector<Result, 1> results;
  std::optional<at::Generator> generator;
  at::Tensor random_state;
  uint64_t math_settings = 0;
  caffe2::TypeMeta default_dtype;  // Python numbers are promoted to it.

 private:
  std::vector<c10::IValue> Gather(const FerryTensor* const* inputs) const;
  void Call(std::vector<c10::IValue>& stack) const;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_RECORDING_REPLAY_H_
