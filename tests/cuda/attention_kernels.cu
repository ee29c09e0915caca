// Instantiates the attention kernels alone, so that the assembler can be told to refuse spills.
#include "tpkit/cuda/attention/gradient_plain.cuh"
#include "tpkit/cuda/attention/gradient_tensor_core.cuh"
#include "tpkit/cuda/attention/step.cuh"
#include "tpkit/cuda/attention/tensor_core.cuh"

namespace tpkit::cuda::detail {

template void gradient_on_tensor_cores<Side::queries>(const AttentionGradientProblem&,
                                                      cudaStream_t);
template void gradient_on_tensor_cores<Side::keys>(const AttentionGradientProblem&, cudaStream_t);
template void plain_gradient<Side::queries>(const AttentionGradientProblem&, cudaStream_t);
template void plain_gradient<Side::keys>(const AttentionGradientProblem&, cudaStream_t);

}  // namespace tpkit::cuda::detail
