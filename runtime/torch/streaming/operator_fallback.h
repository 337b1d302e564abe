#ifndef FERRY_RUNTIME_TORCH_STREAMING_OPERATOR_FALLBACK_H_
#define FERRY_RUNTIME_TORCH_STREAMING_OPERATOR_FALLBACK_H_

namespace ferry::pytorch {

// From now on every operator that is given a streamed weight, or a view of one,
// first tells the weight's streamer. Operators on other tensors cost no more.
void InstallOperatorFallback();

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_STREAMING_OPERATOR_FALLBACK_H_
