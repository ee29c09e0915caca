#pragma once

#include "tpkit/cuda/attention/arguments.cuh"
#include "tpkit/cuda/tiles/tile_products.cuh"

// Flash attention on mma.sync. A block keeps 128 queries of one head in shared memory and streams
// the keys past them; V arrives while Q K^T is computed, and the next K while P V is.

namespace tpkit::cuda::detail {

/// A warp's running result for 16 queries: sum of exp(score - largest) v, over the keys so far.
template <int head_dim>
struct RunningSoftmax {
  float weighted[head_dim / 8][4] = {};
  float largest[2] = {-INFINITY, -INFINITY};
  float total[2] = {};  ///< Over this lane's columns only, until `store`.

  __device__ auto& operator[](int subtile) { return weighted[subtile]; }

  /// Turns `scores` into weights, and rescales the past to their new maximum.
  template <int subtiles>
  __device__ void admit(float (&scores)[subtiles][4], float scale_log2) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float top = largest[half];
#pragma unroll
      for (auto& subtile : scores)
        top = fmaxf(top, fmaxf(subtile[2 * half], subtile[2 * half + 1]));
      top = across_lanes<4>(top, Larger{});
      // A row that has seen no key must not compute infinity minus infinity.
      const float origin = top == -INFINITY ? 0.0F : top;
      rescale(half, ptx::exp2((largest[half] - origin) * scale_log2));
      largest[half] = top;
#pragma unroll
      for (auto& subtile : scores) {
#pragma unroll
        for (int e = 2 * half; e < 2 * half + 2; ++e) {
          subtile[e] = ptx::exp2(fmaf(subtile[e], scale_log2, -origin * scale_log2));
          total[half] += subtile[e];
        }
      }
    }
  }

  __device__ void rescale(int half, float factor) {
    total[half] *= factor;
#pragma unroll
    for (auto& subtile : weighted) {
#pragma unroll
      for (int e = 2 * half; e < 2 * half + 2; ++e) subtile[e] *= factor;
    }
  }

  template <class T>
  __device__ void store(const AttentionArguments<T>& to, const AttentionItem& item, int first_query,
                        Index head) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = across_lanes<4>(total[half], Add{});
      const int query = first_query + lane_in_warp() / 4 + 8 * half;
      if (query >= item.queries) continue;
      const Index token = item.first_query + query;
      const float factor = sum == 0.0F ? 0.0F : 1.0F / sum;
      const Index first_pair = to.out.offset(item.batch, token, head) / 2 + lane_in_warp() % 4;
      const auto store_pairs = [&]<class Pair>(Pair* pairs, auto make_pair) {
#pragma unroll
        for (Index subtile = 0; subtile < head_dim / 8; ++subtile) {
          pairs[4 * subtile] = make_pair(weighted[subtile][2 * half] * factor,
                                         weighted[subtile][2 * half + 1] * factor);
        }
      };
      if (to.float_out) {
        store_pairs(static_cast<float2*>(to.out.data) + first_pair,
                    [](float low, float high) { return float2{low, high}; });
      } else {
        store_pairs(static_cast<std::uint32_t*>(to.out.data) + first_pair,
                    [](float low, float high) { return ptx::pack<T>(low, high); });
      }
      if (lane_in_warp() % 4 == 0) {
        to.log_sum_exp[(item.batch * to.queries + token) * to.heads + head] =
            largest[half] * to.scale + logf(sum);
      }
    }
  }
};

template <class T, int head_dim>
struct TensorCoreAttention {
  static constexpr int threads = 128;
  /// Each warp takes two strips of 16 queries, which halves its reads of K and V per product.
  static constexpr int strips = 2;
  static constexpr int warp_queries = 16 * strips;
  static constexpr int tile_queries = warp_queries * threads / warp_size;
  /// More keys would make the widest heads spill registers.
  static constexpr int tile_keys = head_dim == 128 ? 32 : 64;

  using QueryTile = SharedTile<tile_queries, head_dim>;
  using KeyTile = SharedTile<tile_keys, head_dim>;
  using Scores = float[strips][tile_keys / 8][4];
  using Results = RunningSoftmax<head_dim>[strips];
  static constexpr std::uint32_t tile_bytes = QueryTile::bytes + 2 * KeyTile::bytes;
  static constexpr Index shared_bytes = tile_bytes + sizeof(ItemTile);
  static_assert(tile_keys <= page_tokens, "a tile of keys must lie in at most two pages");

  AttentionArguments<T> problem;
  int tiles;  ///< Of queries, for each head.

  __device__ void operator()() const {
    // Registers are scarce: tokens are counted in 32 bits, and only offsets in 64.
    const auto block = static_cast<int>(blockIdx.x);
    const int head = block / tiles;
    const ItemTile& own =
        ItemTile::share(problem.items, block % tiles, tile_queries, Side::queries, tile_bytes);
    const AttentionItem& item = own.item;
    const int first_query = own.first;
    if (first_query < 0) return;
    const int warp_query = first_query + warp_in_block() * warp_queries;
    const int key_start = keys_of(item, first_query).start;
    const int key_stop = keys_of(item, first_query + tile_queries - 1).stop;
    const int first_tile =
        key_start < key_stop ? static_cast<int>(block_start(item, key_start, tile_keys)) : key_stop;
    const Interval seen_by_all{keys_of(item, warp_query + warp_queries - 1).start,
                               item.key_mask || item.key_ids ? 0 : keys_of(item, warp_query).stop};

    const QueryTile q(ptx::shared_address());
    const KeyTile k(ptx::shared_address() + QueryTile::bytes);
    const KeyTile v(ptx::shared_address() + QueryTile::bytes + KeyTile::bytes);
    const Index kv_head = problem.kv_head(head);
    // Masked keys become zeros: they may hold NaN, which no weight would hide.
    const auto fetch = [&](const KeyTile& tile, const Heads<const T>& from, int key,
                           int skipped = 0) {
      const int rows = key_stop - key < tile_keys ? key_stop - key : tile_keys;
      const auto row_zero = [&](int row) {
        return from.at(item.place_of(key + row), kv_head) - row * from.token_stride;
      };
      const T* const first = row_zero(skipped);
      tile.template load_async<threads>(
          first, from.token_stride,
          [&](int row) { return skipped <= row && row < rows && !item.masked(key + row); },
          static_cast<int>(item.run_end(key + skipped)) - key, row_zero(rows - 1) - first);
    };
    if (key_start < key_stop) {
      q.template load_async<threads>(problem.q.at(item.batch, item.first_query + first_query, head),
                                     problem.q.token_stride,
                                     [&](int row) { return row < item.queries - first_query; });
      fetch(k, problem.k, first_tile, key_start - first_tile);
      fetch(v, problem.v, first_tile, key_start - first_tile);
    }

    Results results;
    bool has_v = true;
    for (int key = first_tile; key < key_stop; key += tile_keys) {
      // Without a key mask a tile lies in one page, which another rank may hold.
      const bool partly_hidden =
          key < seen_by_all.start || key + tile_keys > seen_by_all.stop || item.masked(key);
      const std::uint64_t visible = partly_hidden ? visible_scores(item, warp_query, key) : ~0ULL;
      const bool has_work = ptx::any_lane(visible != 0);

      ptx::wait_for_copies();
      ptx::sync_block();  // K is here, and every warp is done with the last V.
      if (!has_v) fetch(v, problem.v, key);
      has_v = false;
      Scores scores = {};
      if (has_work) multiply_by_rows<T>(scores, q, k);

      ptx::wait_for_copies();
      ptx::sync_block();  // V is here, and every warp is done with K.
      if (key + tile_keys < key_stop) fetch(k, problem.k, key + tile_keys);
      if (!has_work) continue;
      if (partly_hidden) hide(scores, visible);
#pragma unroll
      for (int strip = 0; strip < strips; ++strip) {
        results[strip].admit(scores[strip], problem.scale * log2_e);
      }
      multiply_by_columns<T>(results, scores, v);
    }
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      results[strip].store(problem, item, warp_query + 16 * strip, head);
    }
  }

 private:
  /// The last tile's spare rows stand in for the last query.
  __device__ static int existing(const AttentionItem& item, int query) {
    const int last = static_cast<int>(item.queries) - 1;
    return query < last ? query : last;
  }

  __device__ static Interval keys_of(const AttentionItem& item, int query) {
    return narrowed(item.band.keys_of(existing(item, query)));
  }

  __device__ static int bit_of(int strip, int subtile, int e) {
    return (subtile * strips + strip) * 4 + e;
  }

  /// One bit for each of this lane's scores. Found before the scores exist, to spare registers.
  __device__ static std::uint64_t visible_scores(const AttentionItem& item, int warp_query,
                                                 int first_key) {
    std::int32_t edge[2 * strips];
    std::int32_t sequence[2 * strips];
#pragma unroll
    for (int row = 0; row < 2 * strips; ++row) {
      const int query = existing(item, warp_query + lane_in_warp() / 4 + 8 * row);
      edge[row] = static_cast<std::int32_t>(item.band.edge_of(query));
      sequence[row] = item.id_of_query(query);
    }
    std::uint64_t bits = 0;
#pragma unroll 1
    for (int i = 0; i < tile_keys / 4; ++i) {
      const int key = first_key + i / 2 * 8 + lane_in_warp() % 4 * 2 + i % 2;
      if (key < 0 || key >= static_cast<int>(item.keys) || item.masked(key)) continue;
      const std::int32_t of_key = item.id_of_key(key);
      std::uint32_t rows = 0;
#pragma unroll
      for (int row = 0; row < 2 * strips; ++row) {
        if (item.band.holds(edge[row], key) && sequence[row] == of_key) rows |= 1U << (2 * row);
      }
      bits |= std::uint64_t{rows} << bit_of(0, i / 2, i % 2);
    }
    return bits;
  }

  __device__ static void hide(Scores& scores, std::uint64_t visible) {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
#pragma unroll
      for (int subtile = 0; subtile < tile_keys / 8; ++subtile) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          if ((visible >> bit_of(strip, subtile, e) & 1) == 0)
            scores[strip][subtile][e] = -INFINITY;
        }
      }
    }
  }
};

/// Whatever the alignment. The kernel takes the maximum before it scales, hence the positive scale.
inline bool suits_tensor_cores(const AttentionProblem& problem) {
  constexpr Index most_tokens = Index{1} << 30;
  return is_standard(problem) && heads_suit_tensor_cores(problem.q) &&
         problem.q.size(1) <= most_tokens &&
         std::max(problem.k.size(1), problem.pages.most_keys) <= most_tokens && problem.scale > 0;
}

inline bool fits_tensor_cores(const AttentionProblem& problem) {
  return suits_tensor_cores(problem) && inputs_fit_tensor_cores(problem) &&
         rows_aligned(problem.out, 2 * size_of(problem.out.dtype()));
}

inline void attention_on_tensor_cores(const AttentionProblem& problem, cudaStream_t stream) {
  const Tensor& q = problem.q;
  dispatch_tensor_cores(q, [&]<class T, int head_dim>(T, HeadDim<head_dim>) {
    using Kernel = TensorCoreAttention<T, head_dim>;
    const AttentionArguments<T> arguments(problem);
    const Index tiles = arguments.items.tiles(Kernel::tile_queries, Side::queries);
    launch(Kernel{arguments, static_cast<int>(tiles)}, q.size(2) * tiles, Kernel::shared_bytes,
           stream);
  });
}

}  // namespace tpkit::cuda::detail
