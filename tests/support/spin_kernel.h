#ifndef FERRY_TESTS_SUPPORT_SPIN_KERNEL_H_
#define FERRY_TESTS_SUPPORT_SPIN_KERNEL_H_

#include <cuda_runtime_api.h>

namespace ferry::testing {

// A first launch could stop the device, and so hide a missing wait.
cudaError_t LoadSpinKernel();

// One thread that does nothing for `microseconds`.
cudaError_t LaunchSpinKernel(int microseconds, cudaStream_t stream);

}  // namespace ferry::testing

#endif  // FERRY_TESTS_SUPPORT_SPIN_KERNEL_H_
