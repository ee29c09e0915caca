#pragma once

#include "tpkit/cuda/attention/gradient_arguments.cuh"
#include "tpkit/cuda/attention/plain.cuh"

// Attention's backward without tensor cores, for any type, head size and alignment. A warp owns one
// token of one head. Its lanes take 32 of the other side's tokens to find their weights, and then
// the head's columns to sum them.

namespace tpkit::cuda::detail {

template <class T, Side side>
struct PlainAttentionGradient {
  using Arguments = GradientArguments<T, side>;
  /// With more warps, the widest heads would not fit in every GPU's shared memory.
  static constexpr int threads = 64;
  static constexpr int warps = threads / warp_size;

  Arguments problem;
  Index rows;
  int head_dim;
  int value_dim;
  float score_cap;
  bool others_in_packets;

  /// For each warp: its token's two vectors and two sums, and a weight and a slope per lane.
  TPKIT_HOST_DEVICE static Index floats_per_warp(Index head_dim, Index value_dim) {
    return 2 * (head_dim + value_dim + warp_size);
  }

  __device__ void operator()() const {
    const Index row = Index{blockIdx.x} * warps + warp_in_block();
    if (row >= rows) return;
    const SideOperands<T>& own = problem.own;
    const SideOperands<T>& other = problem.other;
    const auto batch = static_cast<int>(row / own.heads / own.tokens);
    const auto index = static_cast<int>(row / own.heads % own.tokens);
    const auto head = static_cast<int>(row % own.heads);
    const PlaceInItem place = problem.items.locate(batch, index, side);
    const AttentionItem item = problem.items[place.item];
    const auto in_item = static_cast<int>(place.index);
    const Token mine = problem.own_token(item, in_item, head);
    if (!mine.present()) return;

    const int lane = lane_in_warp();
    float* const scored =
        ptx::shared_memory<float>() + warp_in_block() * floats_per_warp(head_dim, value_dim);
    float* const mixed = scored + head_dim;
    float* const d_scored = mixed + value_dim;
    float* const d_v = d_scored + head_dim;
    float* const weights = d_v + value_dim;
    float* const slopes = weights + warp_size;
    for (int i = lane; i < head_dim; i += warp_size) {
      scored[i] = own.scored.at(batch, index, head)[i];
      d_scored[i] = 0;
    }
    for (int i = lane; i < value_dim; i += warp_size) {
      mixed[i] = own.mixed.at(batch, index, head)[i];
      d_v[i] = 0;
    }

    const Interval heads = problem.other_heads(head);
    const Interval others = Arguments::other_tokens(item, {in_item, in_item + 1});
    const int origin = Arguments::other_range(item).start;
    for (int other_head = heads.start; other_head < heads.stop; ++other_head) {
      for (int first = others.start; first < others.stop; first += warp_size) {
        ptx::sync_warp();  // The vectors are here, and every lane is done with the last weights.
        const auto times = [&](const float* vector, const Heads<const T>& theirs, int width) {
          return dot(vector, theirs.at(batch, origin + first + lane, other_head), width,
                     others_in_packets);
        };
        const Token theirs = problem.other_token(item, first + lane, other_head);
        const Token& query = Arguments::query_of(mine, theirs);
        weights[lane] = slopes[lane] = 0;
        if (Arguments::meet(item.band, mine, theirs)) {
          const float score =
              capped(problem.scale * times(scored, other.scored, head_dim), score_cap);
          weights[lane] = expf(score - query.log_sum_exp);
          slopes[lane] = weights[lane] * (times(mixed, other.mixed, value_dim) - query.delta) *
                         slope_of_cap(score, score_cap);
        }
        ptx::sync_warp();  // The weights are here.

        const int count = others.stop - first < warp_size ? others.stop - first : warp_size;
        const auto add_weighed = [&](float* sums, const float* factors,
                                     const Heads<const T>& vectors, int width) {
          for (int i = lane; i < width; i += warp_size) {
            sums[i] += weighted_sum(factors, vectors.at(batch, origin + first, other_head) + i,
                                    vectors.token_stride, count);
          }
        };
        add_weighed(d_scored, slopes, other.scored, head_dim);
        if constexpr (Arguments::owns_keys) add_weighed(d_v, weights, other.mixed, value_dim);
      }
    }

    for (int i = lane; i < head_dim; i += warp_size)
      problem.d_scored.at(batch, index, head)[i] += problem.scale * d_scored[i];
    for (int i = lane; Arguments::owns_keys && i < value_dim; i += warp_size)
      problem.d_v.at(batch, index, head)[i] += d_v[i];
  }
};

template <class T, Side side>
inline constexpr int resident_blocks<PlainAttentionGradient<T, side>> = 8;

template <Side side>
void plain_gradient(const AttentionGradientProblem& problem, cudaStream_t stream) {
  const AttentionProblem& forward = problem.forward;
  const Tensor& own = side == Side::keys ? forward.k : forward.q;
  const Index head_dim = own.size(3);
  const Index rows = own.count() / head_dim;
  const bool others_in_packets = side == Side::keys
                                     ? in_packets(forward.q) && in_packets(problem.d_out)
                                     : in_packets(forward.k) && in_packets(forward.v);
  dispatch(own.dtype(), [&]<class T>(T) {
    using Kernel = PlainAttentionGradient<T, side>;
    const Kernel kernel{GradientArguments<T, side>(problem),
                        rows,
                        plain_head_dim(own),
                        plain_head_dim(forward.v),
                        forward.score_cap,
                        others_in_packets};
    launch(
        kernel, ceil_div(rows, Kernel::warps),
        Kernel::warps * Kernel::floats_per_warp(head_dim, kernel.value_dim) * Index{sizeof(float)},
        stream);
  });
}

}  // namespace tpkit::cuda::detail
