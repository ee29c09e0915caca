#pragma once

#include <functional>
#include <iostream>
#include <optional>
#include <string>

#include "tpkit/core/band.hpp"
#include "tpkit/cuda/runtime/error.hpp"

namespace tpkit::cuda {
namespace detail {

inline void print_note(const std::string& message) { std::cerr << "note: " + message + '\n'; }

}  // namespace detail

/// Gives a workspace of `bytes` in device memory, for the current call.
using Allocator = std::function<Tensor(Index bytes)>;

/// Attention, or its backward, in the form that libraries of fused kernels take. Nothing is empty,
/// every input is finite, and the band leaves each query a key. All but `log_sum_exp` and `bias`
/// are [batch, tokens, heads, head_dim] in q's type, bf16 or f16, with rows aligned to 16 bytes.
struct FusedAttention {
  Tensor q;  ///< The queries.
  Tensor k;  ///< The keys. Each of its heads serves an equal run of q's heads.
  Tensor v;  ///< The values, shaped like `k`.
  /// The forward's result, shaped like `q`. The backward reads it, but needs only its products with
  /// `d_out`.
  Tensor out;
  /// f32 [batch, queries, heads, 1]. The forward writes it, and the backward reads it.
  Tensor log_sum_exp;
  /// Optional, in q's type: [batch, queries or 1, 1, keys], added to the scaled scores.
  Tensor bias{};
  float scale = 1;               ///< Multiplies the products of q and k.
  std::optional<Index> ahead{};  ///< If given, query i sees no key after i + ahead. Never negative.
  /// If given, query i sees no key before i - behind. Never negative.
  std::optional<Index> behind{};

  /// The gradient of `out`. If present, the call is the backward. It overwrites the three other
  /// gradients, with the same bits on every run.
  Tensor d_out{};
  Tensor d_q{};  ///< Takes the gradient of `q`.
  Tensor d_k{};  ///< Takes the gradient of `k`.
  Tensor d_v{};  ///< Takes the gradient of `v`.
};

/// Fused attention from another library, such as `cudnn_library()`. A device compares it with
/// tpkit's kernels on a small case of each class of shapes, which waits for the stream, and
/// then uses it for that class if the two agree.
struct AttentionLibrary {
  std::string name;  ///< What reports call the library, such as "cuDNN".
  /// Queues the work on the stream. To decline, it throws an exception that says why.
  std::function<void(const FusedAttention&, cudaStream_t, const Allocator&)> run;
  /// Is told each reason for which tpkit's kernels ran instead, once for each device. By default it
  /// prints a note to stderr.
  std::function<void(const std::string&)> report = detail::print_note;
  /// For a library that is slow to plan each new shape. A call of less arithmetic than this is
  /// offered only if its lengths are multiples of 128, of which a job has few.
  double least_ragged_flop = 0;
};

namespace detail {

/// `problem` without its key mask and sequence ids. Its first query must see its first key, and
/// its last query some key.
inline FusedAttention fused_form(const AttentionProblem& problem) {
  FusedAttention fused{problem.q, problem.k, problem.v, problem.out,
                       problem.log_sum_exp.unflatten(2, {problem.q.size(2), 1})};
  fused.scale = problem.scale;
  const Band band(problem);
  const Index last = problem.q.size(1) - 1;
  if (band.keys_of(0).stop < problem.k.size(1)) fused.ahead = band.keys_of(0).stop - 1;
  if (band.keys_of(last).start > 0) fused.behind = last - band.keys_of(last).start;
  return fused;
}

}  // namespace detail
}  // namespace tpkit::cuda
