// The operators by which a compiled graph saves tensors while it runs.
//
// Note [Receipts]
// ferry::save takes the place of a saved tensor with a receipt, for which
// ferry::restore gives the tensor back. A receipt has no elements, and its
// storage owns the save. Its shape is 0, then the tensor's sizes, then its
// strides. That tells the compiler what ferry::restore returns, at any size.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/bindings/hooks.h"
#include "ferry/runtime/torch/saving.h"
#include "ferry/runtime/torch/streaming/python.h"

namespace ferry::pytorch {
namespace {

// Inductor's kernels count on this for the results of operators.
constexpr uintptr_t kResultAlignment = 16;

// A graph may also run with no Ferry, and then the tensor is only held.
struct GraphSave {
  static void Destroy(void* save) { delete static_cast<GraphSave*>(save); }

  std::optional<Packed> packed;
  at::Tensor held;
};

at::Tensor SaveInGraph(const at::Tensor& tensor, c10::IntArrayRef strides,
                       int64_t working) try {
  auto save = std::make_unique<GraphSave>();
  const PackHook* hook = ActiveHook();
  if (hook != nullptr && hook->recording == nullptr) {
    hook->saver->policy()->NoteGraphWorking(working);
    save->packed.emplace(*hook, tensor);
  } else {
    save->held = tensor;
  }
  std::vector<int64_t> shape = {0};
  shape.insert(shape.end(), tensor.sizes().begin(), tensor.sizes().end());
  shape.insert(shape.end(), strides.begin(), strides.end());
  c10::Storage storage(
      c10::Storage::use_byte_size_t(), 0,
      {nullptr, save.release(), GraphSave::Destroy, tensor.device()});
  return ViewOf(std::move(storage), tensor.scalar_type(), shape,
                std::vector<int64_t>(shape.size()), 0);
} catch (const std::exception&) {
  RethrowForPython();
}

bool IsLaidOutBy(const at::Tensor& tensor, c10::IntArrayRef strides) {
  for (int64_t i = 0; i < tensor.dim(); ++i) {
    if (tensor.size(i) > 1 && tensor.stride(i) != strides[i]) return false;
  }
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) %
             kResultAlignment ==
         0;
}

at::Tensor RestoreInGraph(const at::Tensor& receipt,
                          const std::optional<at::Tensor>& /*after*/) try {
  const auto* save =
      receipt.storage().data_ptr().cast_context<GraphSave>(GraphSave::Destroy);
  if (save == nullptr) {
    throw Error(FERRY_FAILED_PRECONDITION,
                "this graph was compiled under Ferry, and other saved-tensor "
                "hooks have copied what it saves; call torch.compiler.reset() "
                "before you run it under those");
  }
  at::Tensor tensor =
      save->packed ? at::Tensor(save->packed->Unpack()) : save->held;
  const c10::IntArrayRef strides = receipt.sizes().slice(1 + tensor.dim());
  if (IsLaidOutBy(tensor, strides)) return tensor;
  return at::empty_strided(tensor.sizes(), strides, tensor.options())
      .copy_(tensor);
} catch (const std::exception&) {
  RethrowForPython();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(ferry, library) {
  // `working` is the bytes that the graph's backward is expected to need. Only
  // the graph can say so when it comes from the compile cache.
  library.def("save(Tensor tensor, SymInt[] strides, int working) -> Tensor");
  // The compiler cannot move it ahead of `after`.
  library.def("restore(Tensor receipt, Tensor? after) -> Tensor");
  // While it is still to come, the compiler does not overwrite `tensor`.
  library.def("protect(Tensor tensor) -> ()");
}

TORCH_LIBRARY_IMPL(ferry, CompositeExplicitAutograd, library) {
  library.impl("save", SaveInGraph);
  library.impl("restore", RestoreInGraph);
  library.impl("protect", [](const at::Tensor&) {});
}

}  // namespace ferry::pytorch
