#pragma once

#include <algorithm>

#include "tpkit/cuda/attention/plain.cuh"
#include "tpkit/cuda/attention/step.cuh"
#include "tpkit/cuda/attention/tensor_core.cuh"

namespace tpkit::cuda {
namespace detail {

/// Whether each item has one query.
inline bool is_decoding(const AttentionProblem& problem) {
  return problem.q.size(1) == (problem.pages.lengths ? problem.pages.lengths.count() : 1);
}

/// The most keys that a query sees.
inline Index most_keys(const AttentionProblem& problem) {
  const Index held = problem.pages.lengths ? problem.pages.most_keys : problem.k.size(1);
  return problem.mask.window > 0 ? std::min(problem.mask.window, held) : held;
}

/// For the plain kernel: enough splits to give the largest GPUs some 32 warps per multiprocessor,
/// none of them tiny.
inline Index key_splits(const AttentionProblem& problem) {
  constexpr Index wanted_warps = 4096;
  constexpr Index fewest_keys = 64;
  if (!is_decoding(problem)) return 1;
  const Index wanted = ceil_div(wanted_warps, problem.log_sum_exp.count());
  return std::max<Index>(1, std::min(wanted, most_keys(problem) / fewest_keys));
}

struct ClearCounters {
  int* counters;
  Index count;

  __device__ void operator()(Index /*only_row*/, Lanes lanes) const {
    lanes.for_each(count, [&](Index i) { counters[i] = 0; });
  }
};

/// `attention` of a valid `problem`. `arrivals` spares a launch: it is null, or
/// `StepGrid::wanted_blocks` zeros, which are left so.
inline void attention(const AttentionProblem& problem, cudaStream_t stream, float* workspace,
                      int* arrivals) {
  if (problem.q.empty()) return;
  if (is_decoding(problem) && fits_step(problem)) {
    const StepGrid grid(problem, workspace ? most_keys(problem) : 0);
    if (grid.splits > 1 && arrivals == nullptr) {
      arrivals = reinterpret_cast<int*>(workspace + grid.partial_floats());
      for_rows(1, grid.groups, ClearCounters{arrivals, grid.groups}, stream);
    }
    step_attention(problem, grid, workspace, arrivals, stream);
  } else if (!is_decoding(problem) && fits_tensor_cores(problem)) {
    attention_on_tensor_cores(problem, stream);
  } else {
    plain_attention(problem, workspace ? key_splits(problem) : 1, workspace, stream);
  }
}

}  // namespace detail

/// How many floats of workspace let `attention` split the keys of `problem`. Zero unless it decodes
/// one token against many keys.
inline Index attention_workspace_size(const AttentionProblem& problem) {
  if (problem.q.empty() || !detail::is_decoding(problem)) return 0;
  if (detail::fits_step(problem)) {
    const detail::StepGrid grid(problem, detail::most_keys(problem));
    return grid.splits == 1 ? 0 : grid.partial_floats() + grid.groups;
  }
  const Index splits = detail::key_splits(problem);
  return splits == 1 ? 0 : problem.log_sum_exp.count() * splits * (problem.v.size(3) + 1);
}

/// Queues `problem` on `stream`. Its tensors may be views of raw pointers (`Tensor::borrow`), and
/// must stay valid until the stream has passed the call. It allocates nothing and never waits.
///
/// Tensor cores serve bf16 and f16 in rows that are aligned to 16 bytes: for one query of each
/// sequence with any multiple of 8 channels, and for more queries with 32, 64 or 128 and no cap. A
/// plain kernel serves the rest. Decoding is faster with a `workspace`, which must then hold
/// `attention_workspace_size` floats.
inline void attention(const AttentionProblem& problem, cudaStream_t stream,
                      float* workspace = nullptr) {
  detail::require_valid(problem);
  detail::attention(problem, stream, workspace, nullptr);
}

}  // namespace tpkit::cuda
