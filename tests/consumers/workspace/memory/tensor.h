// The consumer's own memory/tensor.h, beside Ferry's.
#ifndef MEMORY_TENSOR_H_
#define MEMORY_TENSOR_H_

#include <array>

namespace consumer {

using Tensor = std::array<float, 4>;

inline constexpr Tensor kInputs = {-1, 0.5, 1, 2};
inline constexpr Tensor kTargets = {-3, 1.5, 3, 6};

}  // namespace consumer

#endif  // MEMORY_TENSOR_H_
