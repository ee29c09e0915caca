#pragma once

#include "tpkit/cuda/attention/library.hpp"

/// Throws unless cudnn-frontend accepts the graph for that compute capability. Needs no GPU.
void validate_cudnn_graph(const tpkit::cuda::FusedAttention& fused, int capability);
