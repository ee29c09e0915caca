#pragma once

#include "tpkit/cuda/attention/gradient_plain.cuh"
#include "tpkit/cuda/attention/gradient_tensor_core.cuh"

namespace tpkit::cuda {

/// Queues `problem` on `stream`, adding to its three gradients with the same bits on every run. Its
/// tensors may be views of raw pointers (`Tensor::borrow`), and must stay valid until the stream
/// has passed the call. It allocates nothing and never waits.
///
/// Tensor cores serve bf16 and f16 with head_dim 32, 64 or 128, the inputs' rows aligned to 16
/// bytes and the gradients' to 8; a plain kernel serves the rest.
inline void attention_gradient(const AttentionGradientProblem& problem, cudaStream_t stream) {
  using namespace detail;
  require_valid(problem);
  if (problem.forward.q.empty() || problem.forward.k.empty()) return;
  if (fits_tensor_cores(problem)) {
    gradient_on_tensor_cores<Side::queries>(problem, stream);
    gradient_on_tensor_cores<Side::keys>(problem, stream);
  } else {
    plain_gradient<Side::queries>(problem, stream);
    plain_gradient<Side::keys>(problem, stream);
  }
}

}  // namespace tpkit::cuda
