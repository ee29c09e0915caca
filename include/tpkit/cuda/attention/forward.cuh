#pragma once

#include <algorithm>

#include "tpkit/cuda/attention/plain.cuh"
#include "tpkit/cuda/attention/tensor_core.cuh"

namespace tpkit::cuda {
namespace detail {

/// Whether each item has one query.
inline bool is_decoding(const AttentionProblem& problem) {
  return problem.q.size(1) == (problem.pages.lengths ? problem.pages.lengths.count() : 1);
}

/// Enough splits to give the largest GPUs some 32 warps per multiprocessor, none of them tiny.
inline Index key_splits(const AttentionProblem& problem) {
  constexpr Index wanted_warps = 4096;
  constexpr Index fewest_keys = 64;
  if (!is_decoding(problem) || problem.q.empty()) return 1;
  const Index wanted = ceil_div(wanted_warps, problem.log_sum_exp.count());
  const Index window = problem.mask.window;
  const Index held = problem.pages.lengths ? problem.pages.most_keys : problem.k.size(1);
  const Index keys = window > 0 ? std::min(window, held) : held;
  return std::max<Index>(1, std::min(wanted, keys / fewest_keys));
}

}  // namespace detail

/// How many floats of workspace let `attention` split the keys of `problem`. Zero unless it decodes
/// one token against many keys.
inline Index attention_workspace_size(const AttentionProblem& problem) {
  const Index splits = detail::key_splits(problem);
  return splits == 1 ? 0 : problem.log_sum_exp.count() * splits * (problem.v.size(3) + 1);
}

/// Queues `problem` on `stream`. Its tensors may be views of raw pointers (`Tensor::borrow`), and
/// must stay valid until the stream has passed the call. It allocates nothing and never waits.
///
/// Tensor cores serve bf16 and f16 with head_dim 32, 64 or 128 and rows aligned to 16 bytes; a
/// plain kernel serves the rest, capped scores and values of another width. Decoding is faster with
/// a `workspace`, which must then hold `attention_workspace_size` floats.
inline void attention(const AttentionProblem& problem, cudaStream_t stream,
                      float* workspace = nullptr) {
  detail::require_valid(problem);
  if (problem.q.empty()) return;
  if (!detail::is_decoding(problem) && detail::fits_tensor_cores(problem)) {
    detail::attention_on_tensor_cores(problem, stream);
  } else {
    detail::plain_attention(problem, workspace ? detail::key_splits(problem) : 1, workspace,
                            stream);
  }
}

}  // namespace tpkit::cuda
