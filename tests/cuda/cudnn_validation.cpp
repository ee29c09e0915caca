#include "tpkit/cuda/cudnn_attention.hpp"

#include "cudnn_validation.hpp"

void validate_cudnn_graph(const tpkit::cuda::FusedAttention& fused, int capability) {
  using tpkit::cuda::detail::CudnnGraph;
  tpkit::cuda::detail::check(CudnnGraph::of(fused, capability)->validate(),
                             "validating cuDNN's graph");
}
