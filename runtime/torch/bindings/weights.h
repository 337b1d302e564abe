#ifndef FERRY_RUNTIME_TORCH_BINDINGS_WEIGHTS_H_
#define FERRY_RUNTIME_TORCH_BINDINGS_WEIGHTS_H_

#include <cstddef>
#include <vector>

#include "ferry/runtime/c_api/residency.h"
#include "ferry/runtime/torch/bindings/bridge.h"

namespace ferry::pytorch {

// Tensors in a weight tree, each named by its position.
class Weights {
 public:
  // With `cpu_is_device` false, CPU tensors are host memory even to a runtime
  // on the CPU.
  Weights(RuntimePtr runtime, const py::list& tensors, bool cpu_is_device);

  void Move(int space, bool blocking);
  void Pin() const;
  py::object Get(size_t index) const;

  const RuntimePtr& runtime() const { return runtime_; }
  FerryWeightTree* get() const { return tree_.get(); }

 private:
  TensorHandle Wrap(const at::TensorBase& tensor, bool cpu_is_device) const;

  RuntimePtr runtime_;
  Component<FerryWeightTree, FerryWeightTreeDestroy> tree_;
  std::vector<c10::ScalarType> dtypes_;
  bool in_flight_ = false;
};

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_BINDINGS_WEIGHTS_H_
