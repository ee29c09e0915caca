#pragma once

#include "tpkit/cuda/attention/arguments.cuh"
#include "tpkit/cuda/rows/for_rows.cuh"

// Attention without tensor cores, for any type, head size and alignment. A warp serves one row (a
// query of one head) and one split of its keys. Decoding has too few rows to fill a GPU, so it
// takes many splits, and a second kernel merges them.

namespace tpkit::cuda::detail {

inline int plain_head_dim(const Tensor& heads) {
  constexpr Index widest = 2048;
  require(heads.size(3) <= widest, "head_dim is at most ", widest, " on a GPU, got ",
          heads.size(3));
  return static_cast<int>(heads.size(3));
}

/// Whether each head can be read 16 bytes at a time.
inline bool in_packets(const Tensor& heads) {
  return rows_aligned(heads, 16) && heads.size(3) * size_of(heads.dtype()) % 16 == 0;
}

template <int width, class T>
__device__ float dot_by(const float* left, const T* right, int size) {
  float sum = 0;
  for (int i = 0; i < size; i += width) {
    const auto packet = *reinterpret_cast<const Packet<T, width>*>(right + i);
#pragma unroll
    for (int j = 0; j < width; ++j) sum = fmaf(left[i + j], packet.elements[j], sum);
  }
  return sum;
}

template <class T>
__device__ float dot(const float* left, const T* right, int size, bool right_in_packets) {
  return right_in_packets ? dot_by<16 / sizeof(T)>(left, right, size)
                          : dot_by<1>(left, right, size);
}

/// Adds to `sum`. A weight of zero hides its value, even a NaN.
template <class T>
__device__ float weighted_sum(const float* weights, const T* values, Index stride, int count,
                              float sum = 0) {
#pragma unroll 8
  for (int j = 0; j < count; ++j) {
    const float value = values[j * stride];
    sum = weights[j] == 0.0F ? sum : fmaf(weights[j], value, sum);
  }
  return sum;
}

/// A row's place in [batch, queries, heads].
struct RowPlace {
  Index batch;
  Index query;
  Index head;

  __device__ RowPlace(Index row, Index queries, Index heads)
      : batch(row / heads / queries), query(row / heads % queries), head(row % heads) {}
};

template <class T>
struct PlainAttention {
  static constexpr int threads = 128;
  static constexpr int warps = threads / warp_size;

  AttentionArguments<T> problem;
  Index rows;
  Index splits;
  float*
      partials;  ///< [rows, splits, value_dim + 1], the last being log-sum-exp. Null for 1 split.
  int head_dim;
  int value_dim;
  bool keys_in_packets;

  /// For each warp: the query, the running sum of weighted values, and one weight per lane.
  TPKIT_HOST_DEVICE static Index floats_per_warp(Index head_dim, Index value_dim) {
    return head_dim + value_dim + warp_size;
  }

  __device__ void operator()() const {
    const Index task = Index{blockIdx.x} * warps + warp_in_block();
    if (task >= rows * splits) return;
    const RowPlace row(task / splits, problem.queries, problem.heads);
    const PlaceInItem place = problem.items.locate(row.batch, row.query, Side::queries);
    const AttentionItem item = problem.items[place.item];
    const Range keys = item.band.keys_of(place.index);
    const Index first_block = block_start(item, keys.start, warp_size);
    const Index span = round_up(ceil_div(keys.stop - first_block, splits), warp_size);
    const Index start = first_block + task % splits * span;
    const Index stop = start + span < keys.stop ? start + span : keys.stop;
    const Index kv_head = problem.kv_head(row.head);
    const std::int32_t sequence = item.id_of_query(place.index);

    const int lane = lane_in_warp();
    float* const q =
        ptx::shared_memory<float>() + warp_in_block() * floats_per_warp(head_dim, value_dim);
    float* const weighted = q + head_dim;
    float* const weights = weighted + value_dim;
    for (int i = lane; i < head_dim; i += warp_size)
      q[i] = problem.q.at(row.batch, row.query, row.head)[i];
    for (int i = lane; i < value_dim; i += warp_size) weighted[i] = 0;

    float largest = -INFINITY;
    float total = 0;
    for (Index first = start; first < stop && keys.start < stop; first += warp_size) {
      ptx::sync_warp();  // The query is here, and every lane is done with the last weights.
      const Index key = first + lane;
      const bool visible =
          keys.start <= key && key < stop && !item.masked(key) && item.id_of_key(key) == sequence;
      float score = -INFINITY;
      if (visible) {
        score = dot(q, problem.k.at(item.place_of(key), kv_head), head_dim, keys_in_packets);
        score = capped(problem.scale * score, problem.score_cap);
      }
      const float top = fmaxf(largest, across_lanes(score, Larger{}));
      const float origin = top == -INFINITY ? 0.0F : top;
      const float shrink = expf(largest - origin);
      largest = top;
      weights[lane] = expf(score - origin);
      total = total * shrink + weights[lane];
      ptx::sync_warp();  // The weights are here.

      const Index end = stop - first < warp_size ? stop : first + warp_size;
      for (int i = lane; i < value_dim; i += warp_size) {
        float sum = 0;
        for (Index j = first < keys.start ? keys.start : first; j < end; j = item.run_end(j)) {
          const KeyPlace run = item.place_of(j);
          if (run.batch < 0) continue;
          sum = weighted_sum(weights + (j - first), problem.v.at(run, kv_head) + i,
                             problem.v.token_stride,
                             static_cast<int>(clamped(item.run_end(j), j, end) - j), sum);
        }
        weighted[i] = weighted[i] * shrink + sum;
      }
    }

    total = across_lanes(total, Add{});
    const float factor = total == 0.0F ? 0.0F : 1.0F / total;
    float* const partial = partials ? partials + task * (value_dim + 1) : nullptr;
    for (int i = lane; i < value_dim; i += warp_size) {
      if (partial) {
        partial[i] = weighted[i] * factor;
      } else {
        store_output(problem, problem.out.offset(row.batch, row.query, row.head) + i,
                     weighted[i] * factor);
      }
    }
    if (lane == 0)
      (partial ? partial[value_dim] : problem.log_sum_exp[task]) = largest + logf(total);
  }
};

template <class T>
inline constexpr int resident_blocks<PlainAttention<T>> = 5;

/// Weighs the splits of each row by their share of its softmax.
template <class T>
struct MergeSplits {
  PlainAttention<T> from;

  __device__ void operator()(Index row, Lanes lanes) const {
    const AttentionArguments<T>& problem = from.problem;
    const Index width = from.value_dim + 1;
    float* const partials = from.partials + row * from.splits * width;
    const auto last = [&](Index split) -> float& { return partials[split * width + width - 1]; };
    const float largest = lanes.max(from.splits, last);
    const float origin = largest == -INFINITY ? 0.0F : largest;
    lanes.for_each(from.splits, [&](Index split) { last(split) = expf(last(split) - origin); });
    const float total = lanes.sum(from.splits, last);

    const RowPlace place(row, problem.queries, problem.heads);
    const Index out = problem.out.offset(place.batch, place.query, place.head);
    lanes.for_each(from.value_dim, [&](Index i) {
      float sum = 0;
      for (Index split = 0; split < from.splits; ++split) {
        sum += last(split) * partials[split * width + i];
      }
      store_output(problem, out + i, total == 0.0F ? 0.0F : sum / total);
    });
    lanes.for_each(1, [&](Index) { problem.log_sum_exp[row] = largest + logf(total); });
  }
};

/// `partials` has room for `splits` * (value_dim + 1) floats per row, unless `splits` is 1.
inline void plain_attention(const AttentionProblem& problem, Index splits, float* partials,
                            cudaStream_t stream) {
  const int head_dim = plain_head_dim(problem.q);
  const int value_dim = plain_head_dim(problem.v);
  const Index rows = problem.log_sum_exp.count();
  dispatch(problem.q.dtype(), [&]<class T>(T) {
    using Kernel = PlainAttention<T>;
    const Kernel kernel{AttentionArguments<T>(problem),
                        rows,
                        splits,
                        splits > 1 ? partials : nullptr,
                        head_dim,
                        value_dim,
                        in_packets(problem.k)};
    launch(kernel, ceil_div(rows * splits, Kernel::warps),
           Kernel::warps * Kernel::floats_per_warp(head_dim, value_dim) * Index{sizeof(float)},
           stream);
    if (splits > 1) for_rows(rows, value_dim, MergeSplits<T>{kernel}, stream);
  });
}

}  // namespace tpkit::cuda::detail
