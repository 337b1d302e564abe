// The consumer's own runtime/runtime.h, beside Ferry's.
#ifndef RUNTIME_RUNTIME_H_
#define RUNTIME_RUNTIME_H_

namespace consumer {

inline constexpr char kTrainerConfig[] = R"pb(
  steps: 20
  checkpoint_interval { seconds: 600 }
  ferry {
    loader {
      fields { name: "x" dtype: "float32" max_elements: 4 }
      fields { name: "y" dtype: "float32" max_elements: 4 }
    }
    saved_tensors { device_budget: "0" min_size: "0" }
    buffers { buffer { name: "gradients" dtype: "float32" numel: 1 } }
  }
)pb";

}  // namespace consumer

#endif  // RUNTIME_RUNTIME_H_
