#pragma once

#include <algorithm>
#include <numbers>

#include "tpkit/cuda/attention/arguments.cuh"
#include "tpkit/cuda/tiles/tile_products.cuh"

// Attention from one token of each sequence, as in decoding. That waits for the keys to come from
// memory, so a KV head's query heads are the rows of one tensor-core product, and each key goes
// straight to the registers of one warp.
//
// Few sequences would leave most of a GPU idle, so their keys are split over blocks. The last
// of those to finish merges their results.

namespace tpkit::cuda::detail {

/// How a step's work is divided. A group is one token, up to 16 query heads of one KV head, and up
/// to 128 channels of the values.
struct StepGrid {
  static constexpr int heads = 16;
  static constexpr int channels = 128;
  /// A partial result for one head: its channels, and then the base-2 log-sum-exp.
  static constexpr int width = channels + 1;
  static constexpr int fewest_keys = 128;  ///< Of a split.
  static constexpr Index wanted_blocks = 512;

  int kv_heads;
  int head_tiles;  ///< Of each KV head.
  int tile_heads;  ///< The most in one tile.
  int slabs;       ///< Of channels.
  Index groups;
  int splits;  ///< The most that a group uses.

  StepGrid(const AttentionProblem& problem, Index most_keys)
      : kv_heads(static_cast<int>(
            ceil_div(problem.first_in_group + problem.q.size(2), problem.heads_per_kv))),
        head_tiles(static_cast<int>(ceil_div(problem.heads_per_kv, heads))),
        tile_heads(static_cast<int>(std::min(problem.heads_per_kv, Index{heads}))),
        slabs(static_cast<int>(ceil_div(problem.v.size(3), channels))),
        groups(problem.q.size(0) * problem.q.size(1) * kv_heads * head_tiles * slabs),
        splits(static_cast<int>(std::clamp<Index>(
            std::min(ceil_div(wanted_blocks, groups), ceil_div(most_keys, fewest_keys)), 1, 32))) {}

  Index partial_floats() const { return splits == 1 ? 0 : groups * splits * tile_heads * width; }
};

template <class T>
struct StepAttention {
  static constexpr int threads = StepGrid::channels;
  static constexpr int warps = threads / warp_size;
  static constexpr int tile_keys = 32;  // Which lie in one page.
  static constexpr int warp_floats = StepGrid::heads * StepGrid::width;
  static constexpr Index shared_bytes = (Index{warps} * warp_floats + 1) * sizeof(float);

  using Words = Packet<std::uint32_t, 4>;
  using Scores = float[tile_keys / 8][4];

  AttentionArguments<T> problem;
  StepGrid grid;
  int head_dim;
  int value_dim;
  float* partials;  ///< [groups, splits, tile_heads, width]
  int* arrivals;    ///< For each group: zero before and after the kernel.

  /// A warp's softmax so far, as accumulators: the lane has the heads lane / 4 and lane / 4 + 8.
  struct Running {
    float largest[2] = {-INFINITY, -INFINITY};
    float total[2] = {};
    float sums[StepGrid::channels / 8][4] = {};
  };

  __device__ void operator()() const {
    const unsigned group = blockIdx.x / static_cast<unsigned>(grid.splits);
    const auto split = static_cast<int>(blockIdx.x % static_cast<unsigned>(grid.splits));
    unsigned rest = group;
    const auto take = [&](int count) {
      const auto index = static_cast<int>(rest % static_cast<unsigned>(count));
      rest /= static_cast<unsigned>(count);
      return index;
    };
    const int channel = take(grid.slabs) * StepGrid::channels;
    const int tile = take(grid.head_tiles);
    const int kv_head = take(grid.kv_heads);
    const Index batch = rest / problem.queries;
    const Index token = rest % problem.queries;
    const Index of_kv = kv_head * problem.heads_per_kv - problem.first_in_group;
    const Index stop_head = clamped(of_kv + problem.heads_per_kv, 0, problem.heads);
    const Index head = clamped(of_kv + Index{tile} * StepGrid::heads, 0, stop_head);
    const auto rows =
        static_cast<int>(clamped(of_kv + Index{tile + 1} * StepGrid::heads, 0, stop_head) - head);

    const PlaceInItem place = problem.items.locate(batch, token, Side::queries);
    const AttentionItem item = problem.items[place.item];
    const Interval keys = narrowed(item.band.keys_of(place.index));
    const auto used =
        static_cast<int>(clamped(ceil_div(keys.size(), StepGrid::fewest_keys), 1, grid.splits));
    if (rows == 0 || split >= used) return;

    Running running;
    const std::int32_t sequence = item.id_of_query(place.index);
    const T* const q = problem.q.at(batch, token, head);
    for (int first = (keys.start / tile_keys + split * warps + warp_in_block()) * tile_keys;
         first < keys.stop && keys.size() > 0; first += used * warps * tile_keys) {
      const KeyPlace run = item.place_of(first);
      if (run.batch < 0) continue;
      unsigned visible = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int key = first + own_key(i);
        const bool seen = keys.start <= key && key < keys.stop &&
                          (!item.key_mask || item.key_mask[key] != 0) &&
                          item.id_of_key(key) == sequence;
        visible |= (seen ? 1U : 0U) << i;
      }
      Scores scores = {};
      score(scores, q, rows, problem.k.at(run, kv_head), keys.stop - first);
      weigh(running, scores, visible);
      add_values(running, scores, problem.v.at(run, kv_head) + channel, value_dim - channel,
                 visible);
    }

    auto* const shared = ptx::shared_memory<float>();
    share(running, shared + Index{warp_in_block()} * warp_floats, rows);
    ptx::sync_block();
    const auto finish = [&](int row, float value, float log_sum) {
      const int own = channel + thread_in_block();
      if (own < value_dim)
        store_output(problem, problem.out.offset(batch, token, head + row) + own, value);
      if (own == 0)
        problem.log_sum_exp[Index{rest} * problem.heads + head + row] =
            log_sum * std::numbers::ln2_v<float>;
    };
    if (used == 1) return merge(shared, warps, warp_floats, rows, finish);

    const int split_floats = grid.tile_heads * StepGrid::width;
    float* const of_group = partials + Index{group} * grid.splits * split_floats;
    merge(shared, warps, warp_floats, rows, [&](int row, float value, float log_sum) {
      float* const to = of_group + Index{split} * split_floats + Index{row} * StepGrid::width;
      to[thread_in_block()] = value;
      if (thread_in_block() == 0) to[StepGrid::channels] = log_sum;
    });
    if (is_last(arrivals + group, used, shared[Index{warps} * warp_floats]))
      merge(of_group, used, split_floats, rows, finish);
  }

  /// Key `i` of the eight of a tile whose scores and values this lane holds.
  __device__ static int own_key(int i) { return i / 2 * 8 + lane_in_warp() % 4 * 2 + i % 2; }

  __device__ static Words load(const T* from, bool present) {
    return present ? *reinterpret_cast<const Words*>(from) : Words{};
  }

  /// A product does not care about the order of its depth, so a lane takes eight channels in a row
  /// of both operands, and no one has to pass them round.
  __device__ __forceinline__ void score(Scores& scores, const T* q, int rows, const T* k,
                                        int count) const {
    const int row = lane_in_warp() / 4;
#pragma unroll 2
    for (int depth = 0; depth < head_dim; depth += 32) {
      const int own = depth + lane_in_warp() % 4 * 8;
      Words b[tile_keys / 8];
#pragma unroll
      for (int i = 0; i < tile_keys / 8; ++i)
        b[i] = load(k + (8 * i + row) * problem.k.token_stride + own,
                    own < head_dim && 8 * i + row < count);
      const Words top = load(q + row * problem.q.head_stride + own, own < head_dim && row < rows);
      const Words low =
          load(q + (row + 8) * problem.q.head_stride + own, own < head_dim && row + 8 < rows);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const std::uint32_t a[4] = {top.elements[j], low.elements[j], top.elements[j + 1],
                                    low.elements[j + 1]};
#pragma unroll
        for (int i = 0; i < tile_keys / 8; ++i)
          ptx::mma<T>(scores[i], a, b[i].elements[j], b[i].elements[j + 1]);
      }
    }
  }

  /// Turns the scores into weights, and rescales what has been summed so far.
  __device__ __forceinline__ void weigh(Running& running, Scores& scores, unsigned visible) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = running.largest[half];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = (visible >> i & 1U) != 0 ? capped(problem.scale * score, problem.score_cap) * log2_e
                                         : -INFINITY;
        top = fmaxf(top, score);
      }
      top = across_lanes<4>(top, Larger{});
      const float origin = top == -INFINITY ? 0.0F : top;
      const float shrink = ptx::exp2(running.largest[half] - origin);
      running.largest[half] = top;
      running.total[half] *= shrink;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = ptx::exp2(score - origin);
        running.total[half] += score;
      }
#pragma unroll
      for (auto& subtile : running.sums) {
        subtile[2 * half] *= shrink;
        subtile[2 * half + 1] *= shrink;
      }
    }
  }

  /// A lane reads eight channels in a row of each of its keys, so subtile j of a run of 64 channels
  /// has every eighth from channel j on. A hidden key's values are not read.
  __device__ __forceinline__ void add_values(Running& running, const Scores& weights, const T* v,
                                             int channels, unsigned visible) const {
#pragma unroll
    for (int run = 0; run < StepGrid::channels / 64; ++run) {
      if (64 * run >= channels) break;
      const int own = 64 * run + lane_in_warp() / 4 * 8;
      Words rows[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        rows[i] = load(v + own_key(i) * problem.v.token_stride + own,
                       own < channels && (visible >> i & 1U) != 0);
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const auto& front = weights[i / 2];
        const auto& back = weights[i / 2 + 1];
        const std::uint32_t a[4] = {ptx::pack<T>(front[0], front[1]),
                                    ptx::pack<T>(front[2], front[3]),
                                    ptx::pack<T>(back[0], back[1]), ptx::pack<T>(back[2], back[3])};
#pragma unroll
        for (int j = 0; j < 8; ++j)
          ptx::mma<T>(running.sums[8 * run + j], a, pair(rows[i], rows[i + 1], j),
                      pair(rows[i + 2], rows[i + 3], j));
      }
    }
  }

  /// Channel `j` of two keys, in one register.
  __device__ static std::uint32_t pair(const Words& first, const Words& second, int j) {
    const std::uint32_t a = first.elements[j / 2];
    const std::uint32_t b = second.elements[j / 2];
    return j % 2 == 0 ? (a & 0xffffU) | b << 16 : a >> 16 | (b & 0xffff0000U);
  }

  /// Writes a warp's partial results.
  __device__ __forceinline__ static void share(const Running& running, float* to, int rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = across_lanes<4>(running.total[half], Add{});
      const int row = lane_in_warp() / 4 + 8 * half;
      if (row >= rows) continue;
      float* const own = to + Index{row} * StepGrid::width;
      const float factor = total == 0.0F ? 0.0F : 1.0F / total;
#pragma unroll
      for (int i = 0; i < StepGrid::channels / 4; ++i) {
        const int subtile = i / 2;
        own[subtile / 8 * 64 + (lane_in_warp() % 4 * 2 + i % 2) * 8 + subtile % 8] =
            running.sums[subtile][2 * half + i % 2] * factor;
      }
      if (lane_in_warp() % 4 == 0) own[StepGrid::channels] = running.largest[half] + log2f(total);
    }
  }

  /// Joins `count` partial results that lie `stride` floats apart. A thread has one channel.
  __device__ static void merge(const float* parts, int count, int stride, int rows, auto write) {
    for (int row = 0; row < rows; ++row) {
      const float* const own = parts + Index{row} * StepGrid::width;
      float top = -INFINITY;
#pragma unroll 8
      for (int i = 0; i < count; ++i) top = fmaxf(top, own[i * stride + StepGrid::channels]);
      const float origin = top == -INFINITY ? 0.0F : top;
      float total = 0;
      float sum = 0;
#pragma unroll 8
      for (int i = 0; i < count; ++i) {
        const float weight = ptx::exp2(own[i * stride + StepGrid::channels] - origin);
        total += weight;
        sum += weight * own[i * stride + thread_in_block()];
      }
      write(row, total == 0.0F ? 0.0F : sum / total, top + log2f(total));
    }
  }

  /// Whether this block is the last of `count` to get here. `flag` is in shared memory.
  __device__ static bool is_last(int* arrived, int count, float& flag) {
    ptx::sync_block();
    if (thread_in_block() == 0) {
      const bool last = ptx::arrive(arrived) + 1 == count;
      if (last) *arrived = 0;
      flag = last ? 1 : 0;
    }
    ptx::sync_block();
    return flag != 0;
  }
};

template <class T>
inline constexpr int resident_blocks<StepAttention<T>> = 2;

/// Whether `StepAttention` can read the heads.
inline bool fits_step(const AttentionProblem& problem) {
  const auto fits = [](const Tensor& heads) {
    return heads.size(3) % 8 == 0 && heads.size(3) > 0 && rows_aligned(heads, 16);
  };
  return problem.q.dtype() != DType::f32 && fits(problem.q) && fits(problem.k) && fits(problem.v) &&
         problem.k.size(1) < Index{1} << 30;
}

/// `partials` and `arrivals` are needed only if the `grid` has splits.
inline void step_attention(const AttentionProblem& problem, const StepGrid& grid, float* partials,
                           int* arrivals, cudaStream_t stream) {
  dispatch_among<BFloat16, Float16>(problem.q.dtype(), [&]<class T>(T) {
    const StepAttention<T> kernel{
        AttentionArguments<T>(problem),      grid,     static_cast<int>(problem.q.size(3)),
        static_cast<int>(problem.v.size(3)), partials, arrivals};
    launch(kernel, grid.groups * grid.splits, StepAttention<T>::shared_bytes, stream);
  });
}

}  // namespace tpkit::cuda::detail
