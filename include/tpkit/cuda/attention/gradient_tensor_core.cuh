#pragma once

#include "tpkit/cuda/attention/gradient_arguments.cuh"
#include "tpkit/cuda/tiles/tile_products.cuh"

// Attention's backward on mma.sync. A block keeps its own tokens of one head in shared memory and
// streams the other side's past them, 32 at a step. While one step is multiplied, the vectors of
// the next arrive, and the Tokens of the one after: they say which vectors to replace by zeros.

namespace tpkit::cuda::detail {

template <class T, int head_dim, Side side>
struct TensorCoreAttentionGradient {
  using Arguments = GradientArguments<T, side>;
  static constexpr bool owns_keys = Arguments::owns_keys;
  static constexpr int threads = 128;
  /// Two strips of 16 tokens halve a warp's reads per product, where their sums fit in registers.
  static constexpr int strips = head_dim * (owns_keys ? 2 : 1) <= 64 ? 2 : 1;
  static constexpr int own_tokens = 16 * strips * threads / warp_size;
  static constexpr int step_tokens = 32;

  template <int rows>
  struct Tiles {
    using Tile = SharedTile<rows, head_dim>;
    static constexpr std::uint32_t bytes = 2 * Tile::bytes;
    Tile scored;
    Tile mixed;

    __device__ explicit Tiles(std::uint32_t offset)
        : scored(ptx::shared_address() + offset),
          mixed(ptx::shared_address() + offset + Tile::bytes) {}

    template <class Present>
    __device__ void load_async(const SideOperands<T>& from, Index batch, int first, int head,
                               Present present) const {
      scored.template load_async<threads>(from.scored.at(batch, first, head),
                                          from.scored.token_stride, present);
      mixed.template load_async<threads>(from.mixed.at(batch, first, head), from.mixed.token_stride,
                                         present);
    }
  };

  using Scores = float[strips][step_tokens / 8][4];
  using Sums = float[strips][head_dim / 8][4];
  static constexpr std::uint32_t tile_bytes =
      Tiles<own_tokens>::bytes + 2 * Tiles<step_tokens>::bytes;
  static constexpr std::uint32_t token_bytes = sizeof(Token[own_tokens + 3 * step_tokens]);
  static constexpr Index shared_bytes = tile_bytes + token_bytes + sizeof(ItemTile);

  Arguments problem;
  int tiles;  ///< Of its own side's tokens, for each head.

  __device__ void operator()() const {
    const auto block = static_cast<int>(blockIdx.x);
    const int head = block / tiles;
    const ItemTile& tile =
        ItemTile::share(problem.items, block % tiles, own_tokens, side, tile_bytes + token_bytes);
    const AttentionItem& item = tile.item;
    if (tile.first < 0) return;
    const Interval heads = problem.other_heads(head);
    const Interval others = Arguments::other_tokens(item, {tile.first, tile.first + own_tokens});
    // Queries number their steps from key 0, which spares the register for `others.start`.
    const int origin = owns_keys ? others.start : 0;
    const int first_step = (others.start - origin) / step_tokens;
    const int steps_per_head = (others.stop - origin + step_tokens - 1) / step_tokens;
    const int steps = heads.size() * steps_per_head;
    if (steps == first_step) return;

    const int thread = thread_in_block();
    const auto head_of = [&](int step) {
      return heads.start + (owns_keys ? step / steps_per_head : 0);
    };
    const auto first_of = [&](int step) {
      return origin + (owns_keys ? step % steps_per_head : step) * step_tokens;
    };
    const auto read_token = [&](int step) {
      if (thread >= step_tokens || step >= steps) return Token{};
      return problem.other_token(item, first_of(step) + thread, head_of(step));
    };
    const auto share_token = [&](int step, const Token& token) {
      if (thread < step_tokens) tokens_of(step)[thread] = token;
    };
    const auto fetch = [&](int step) {
      const Token* const tokens = tokens_of(step);
      tiles_of(step).load_async(problem.other, item.batch,
                                Arguments::other_range(item).start + first_of(step), head_of(step),
                                [&](int row) { return tokens[row].present(); });
    };

    const Interval own = rest_of(tile);
    Tiles<own_tokens>(0).load_async(problem.own, item.batch, own.start, head,
                                    [&](int row) { return row < own.size(); });
    if (thread < own_tokens) mine()[thread] = problem.own_token(item, tile.first + thread, head);
    share_token(first_step, read_token(first_step));
    share_token(first_step + 1, read_token(first_step + 1));
    ptx::sync_block();  // The first Tokens are here.
    fetch(first_step);

    Sums d_scored = {};
    Sums d_v = {};
    for (int step = first_step; step < steps; ++step) {
      ptx::wait_for_copies();
      ptx::sync_block();  // This step is here, and every warp is done with the last.
      if (step + 1 < steps) fetch(step + 1);
      const Token later = read_token(step + 2);
      accumulate(d_scored, d_v, item.band, tiles_of(step), tokens_of(step));
      share_token(step + 2, later);
    }
    add_to(problem.d_scored, d_scored, problem.scale, tile, head);
    if constexpr (owns_keys) add_to(problem.d_v, d_v, 1, tile, head);
  }

 private:
  /// The item's tokens from the tile's first on, as a range of their tensor.
  __device__ static Interval rest_of(const ItemTile& tile) {
    const Interval all = Arguments::own_range(tile.item);
    return {all.start + tile.first, all.stop};
  }

  __device__ static Tiles<step_tokens> tiles_of(int step) {
    return Tiles<step_tokens>(Tiles<own_tokens>::bytes +
                              static_cast<std::uint32_t>(step) % 2 * Tiles<step_tokens>::bytes);
  }

  __device__ static Token* mine() {
    return ptx::shared_memory<Token>() + tile_bytes / sizeof(Token);
  }

  __device__ static Token* tokens_of(int step) {
    return mine() + (own_tokens + step % 3 * step_tokens);
  }

  /// Which of the block's own tokens the upper or lower `half` of an accumulator is about.
  __device__ static int row_of(int strip, int half) {
    return (warp_in_block() * strips + strip) * 16 + half * 8 + lane_in_warp() / 4;
  }

  /// Calls `visit(strip, subtile, e, own token, other token)` for each of this lane's scores.
  template <class Visit>
  __device__ static void for_each_pair(const Token* others, Visit visit) {
#pragma unroll
    for (int subtile = 0; subtile < step_tokens / 8; ++subtile) {
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          visit(strip, subtile, e, mine()[row_of(strip, e / 2)],
                others[subtile * 8 + lane_in_warp() % 4 * 2 + e % 2]);
        }
      }
    }
  }

  __device__ static std::uint32_t bit_of(int strip, int subtile, int e) {
    static_assert(sizeof(Scores) / sizeof(float) <= 32);
    return 1U << ((subtile * strips + strip) * 4 + e);
  }

  __device__ void accumulate(Sums& d_scored, Sums& d_v, const Band& band,
                             const Tiles<step_tokens>& other, const Token* others) const {
    std::uint32_t visible = 0;
    for_each_pair(others, [&](int strip, int subtile, int e, Token a, Token b) {
      visible |= Arguments::meet(band, a, b) ? bit_of(strip, subtile, e) : 0;
    });
    if (!ptx::any_lane(visible != 0)) return;

    const Tiles<own_tokens> own(0);
    Scores weights = {};
    Scores slopes = {};
    multiply_by_rows<T>(weights, own.scored, other.scored);
    multiply_by_rows<T>(slopes, own.mixed, other.mixed);
    for_each_pair(others, [&](int strip, int subtile, int e, const Token& a, const Token& b) {
      const Token& query = Arguments::query_of(a, b);
      float& weight = weights[strip][subtile][e];
      float& slope = slopes[strip][subtile][e];
      weight = ptx::exp2(fmaf(weight, problem.scale, -query.log_sum_exp) * log2_e);
      slope = weight * (slope - query.delta);
      if ((visible & bit_of(strip, subtile, e)) == 0) weight = slope = 0;
    });
    if constexpr (owns_keys) multiply_by_columns<T>(d_v, weights, other.mixed);
    multiply_by_columns<T>(d_scored, slopes, other.scored);
  }

  __device__ void add_to(const Heads<float>& gradient, const Sums& sums, float factor,
                         const ItemTile& tile, int head) const {
    const Interval own = rest_of(tile);
#pragma unroll
    for (int i = 0; i < 2 * strips; ++i) {
      const int token = own.start + row_of(i / 2, i % 2);
      if (token >= own.stop) continue;
      auto* const pairs =
          reinterpret_cast<float2*>(gradient.at(tile.item.batch, token, head)) + lane_in_warp() % 4;
      const int e = i % 2 * 2;
#pragma unroll
      for (Index subtile = 0; subtile < head_dim / 8; ++subtile) {
        const float2 before = pairs[4 * subtile];
        pairs[4 * subtile] = {fmaf(sums[i / 2][subtile][e], factor, before.x),
                              fmaf(sums[i / 2][subtile][e + 1], factor, before.y)};
      }
    }
  }
};

inline bool fits_tensor_cores(const AttentionGradientProblem& problem) {
  const Tensor& q = problem.forward.q;
  return inputs_fit_tensor_cores(problem.forward) &&
         q.size(1) * q.size(2) <= most_gradient_tokens &&  // A key's steps are counted in an int.
         rows_aligned(problem.d_out, 16) && rows_aligned(problem.d_q, 8) &&
         rows_aligned(problem.d_k, 8) && rows_aligned(problem.d_v, 8);
}

template <Side side>
void gradient_on_tensor_cores(const AttentionGradientProblem& problem, cudaStream_t stream) {
  const Tensor& own = side == Side::keys ? problem.forward.k : problem.forward.q;
  dispatch_tensor_cores(own, [&]<class T, int head_dim>(T, HeadDim<head_dim>) {
    using Kernel = TensorCoreAttentionGradient<T, head_dim, side>;
    const GradientArguments<T, side> arguments(problem);
    const Index tiles = arguments.items.tiles(Kernel::own_tokens, side);
    launch(Kernel{arguments, static_cast<int>(tiles)}, own.size(2) * tiles, Kernel::shared_bytes,
           stream);
  });
}

}  // namespace tpkit::cuda::detail
