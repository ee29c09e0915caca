#include "tpkit/cuda/cudnn_attention.hpp"

#include "cuda_cudnn.hpp"

namespace cli {

namespace cuda = tpkit::cuda;

cuda::AttentionLibrary cudnn_library() { return cuda::cudnn_library(); }

CudnnVersions cudnn_versions() {
  return {cudnnGetVersion(), CUDNN_VERSION, CUDNN_FRONTEND_VERSION};
}

}  // namespace cli
