#pragma once

#include <functional>

#include "tpkit/core/device.hpp"
#include "tpkit/cuda/runtime/error.hpp"

namespace tpkit::cuda {

/// Gives a workspace of `bytes` in device memory, for the current call.
using Allocator = std::function<Tensor(Index bytes)>;

/// Queues an attention problem on a stream, or returns false to leave it to tpkit's kernels.
using AttentionBackend =
    std::function<bool(const AttentionProblem&, cudaStream_t, const Allocator&)>;

}  // namespace tpkit::cuda
