#include "tpkit/cuda/cudnn_attention.hpp"

#include "cuda_cudnn.hpp"

tpkit::cuda::AttentionBackend cli::cudnn_attention() { return tpkit::cuda::cudnn_attention(); }
