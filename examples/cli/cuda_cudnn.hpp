#pragma once

#include "tpkit/cuda/attention_backend.hpp"

namespace cli {

/// `tpkit::cuda::cudnn_attention`, compiled once.
tpkit::cuda::AttentionBackend cudnn_attention();

}  // namespace cli
