// Random numbers, from a state that is apart from the CPU's.

#ifndef FERRY_TESTS_RUNTIME_TORCH_SIM_GENERATOR_H_
#define FERRY_TESTS_RUNTIME_TORCH_SIM_GENERATOR_H_

#include <ATen/core/Generator.h>

namespace ferry::torch_sim {

at::Generator NewGenerator();
const at::Generator& DefaultGenerator();

// The CPU generator that holds the state of one of the above.
at::Generator EngineOf(const at::Generator& generator);

}  // namespace ferry::torch_sim

#endif  // FERRY_TESTS_RUNTIME_TORCH_SIM_GENERATOR_H_
