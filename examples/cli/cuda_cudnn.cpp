#include "tpkit/cuda/cudnn_attention.hpp"

#include "cuda_cudnn.hpp"

namespace cli {

namespace cuda = tpkit::cuda;

cuda::AttentionLibrary cudnn_library() { return cuda::cudnn_library(); }
cuda::AttentionBackend cudnn_attention() { return cuda::cudnn_attention(); }

CudnnVersions cudnn_versions() {
  return {cudnnGetVersion(), CUDNN_VERSION, CUDNN_FRONTEND_VERSION};
}

void validate_cudnn_graph(const cuda::FusedAttention& fused, int capability) {
  cuda::detail::check(cuda::detail::CudnnGraph::of(fused, capability)->validate(),
                      "validating cuDNN's graph");
}

}  // namespace cli
