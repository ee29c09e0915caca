#pragma once

#include "tpkit/core/attention_items.hpp"
#include "tpkit/cuda/runtime/launch.cuh"

// An AttentionProblem as the attention kernels see it.

namespace tpkit::cuda::detail {

/// [batch, tokens, heads, head_dim], with unit stride in the last.
template <class T>
struct Heads {
  T* data;
  Index batch_stride;
  Index token_stride;
  Index head_stride;

  explicit Heads(const Tensor& tensor)
      : data(reinterpret_cast<T*>(tensor.address())),
        batch_stride(tensor.stride(0)),
        token_stride(tensor.size(1) > 1 ? tensor.stride(1) : 0),  // Else it may be misaligned.
        head_stride(tensor.stride(2)) {}

  __device__ Index offset(Index batch, Index token, Index head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }

  __device__ T* at(Index batch, Index token, Index head) const {
    return data + offset(batch, token, head);
  }

  __device__ T* at(KeyPlace key, Index head) const { return at(key.batch, key.token, head); }
};

/// A `Range` in half the registers.
struct Interval {
  int start;
  int stop;

  __device__ int size() const { return stop - start; }
};

__device__ inline Interval narrowed(Range range) {
  return {static_cast<int>(range.start), static_cast<int>(range.stop)};
}

/// The start of the block of `length` keys, a power of two, that `key` is in. Blocks count from the
/// first position of the sequence that the key mask lets through, so that they hold the same keys
/// whatever the call's offsets and the padding. One may start before key 0. The whole warp calls
/// it.
__device__ inline Index block_start(const AttentionItem& item, Index key, Index length) {
  Index origin = -item.keys_before;
  for (Index first = origin; item.key_mask && first < item.keys; first += warp_size) {
    const Index own = first + lane_in_warp();
    const bool open = own < item.keys && item.key_mask[own] != 0;
    if (!ptx::any_lane(open)) continue;
    const float lane =
        -across_lanes(open ? -static_cast<float>(lane_in_warp()) : -INFINITY, Larger{});
    origin = first + static_cast<int>(lane);
    break;
  }
  return key - ((key - origin) & (length - 1));
}

/// The item and the tile that a block of threads works on.
struct alignas(16) ItemTile {
  AttentionItem item;
  int first;  ///< The tile's first token. It is negative for a spare tile.

  /// Writes it to shared memory at `offset` bytes, where it costs no registers. Tiles go from an
  /// item's end if the side is the queries', since late queries and early keys have the most work
  /// under a causal mask. The whole block calls it.
  __device__ static const ItemTile& share(const AttentionItems& items, Index tile, int length,
                                          Side side, std::uint32_t offset) {
    auto* const shared = reinterpret_cast<ItemTile*>(ptx::shared_memory<std::byte>() + offset);
    if (thread_in_block() == 0) {
      const PlaceInItem place = items.locate_tile(tile, length, side);
      const AttentionItem item = items[place.item];
      const Index tiles = ceil_div(side == Side::queries ? item.queries : item.keys, length);
      const Index index = side == Side::queries ? tiles - 1 - place.index : place.index;
      *shared = {item, static_cast<int>(index < tiles ? index * length : -1)};
    }
    ptx::sync_block();
    return *shared;
  }
};

template <class T>
struct AttentionArguments {
  Heads<const T> q;
  Heads<const T> k;
  Heads<const T> v;
  Heads<void> out;  ///< Of floats if `float_out`, else of T.
  float* log_sum_exp;
  AttentionItems items;
  Index queries;
  Index heads;
  Index heads_per_kv;
  Index first_in_group;
  float scale;
  float score_cap;
  bool float_out;

  explicit AttentionArguments(const AttentionProblem& problem)
      : q(problem.q),
        k(problem.k),
        v(problem.v),
        out(problem.out),
        log_sum_exp(problem.log_sum_exp.data<float>()),
        items(problem),
        queries(problem.q.size(1)),
        heads(problem.q.size(2)),
        heads_per_kv(problem.heads_per_kv),
        first_in_group(problem.first_in_group),
        scale(problem.scale),
        score_cap(problem.score_cap),
        float_out(problem.out.dtype() == DType::f32) {}

  __device__ Index kv_head(Index head) const { return (first_in_group + head) / heads_per_kv; }
};

template <class T>
__device__ void store_output(const AttentionArguments<T>& to, Index offset, float value) {
  if (to.float_out) {
    static_cast<float*>(to.out.data)[offset] = value;
  } else {
    static_cast<T*>(to.out.data)[offset] = static_cast<T>(value);
  }
}

inline void require_heads(const Tensor& tensor, const Shape& shape, DType dtype,
                          std::string_view name) {
  require_shape(tensor, shape, name);
  require_on_gpu(tensor, name);
  require(tensor.dtype() == dtype, name, " must be ", dtype, ", got ", tensor.dtype());
  require(tensor.stride(3) == 1 || tensor.size(3) <= 1 || tensor.empty(), name,
          " needs unit stride along head_dim, got strides ", tensor.strides());
}

inline void require_one_per_head(const Tensor& tensor, const Tensor& q, std::string_view name) {
  require_shape(tensor, q.shape().spliced(3, 1, {}), name);
  require_on_gpu(tensor, name);
  require(tensor.dtype() == DType::f32 && tensor.is_contiguous(), name,
          " must be contiguous f32, got ", tensor.dtype(), " with strides ", tensor.strides());
}

/// Kernels trust their arguments, so everything that could send one out of bounds is checked here.
inline void require_valid_inputs(const AttentionProblem& problem) {
  const auto& [out, log_sum_exp, q, k, v, mask, scale, heads_per_kv, first_in_group, pages, cap,
               rounds] = problem;
  require_dims(q, 4, "q", "[batch, queries, heads, head_dim]");
  require_dims(k, 4, "k", "[batch, keys, KV heads, head_dim]");
  require_heads(q, q.shape(), q.dtype(), "q");
  require_heads(k, {(pages.lengths ? k : q).size(0), k.size(1), k.size(2), q.size(3)}, q.dtype(),
                "k");
  require_dims(v, 4, "v", "[batch, keys, KV heads, value_dim]");
  require_heads(v, k.shape().with(3, v.size(3)), q.dtype(), "v");
  require_one_per_head(log_sum_exp, q, "the log-sum-exp");
  require_window(mask.window, mask.causal);
  require_ragged_tables(problem);
  if (q.empty()) return;
  require(heads_per_kv > 0 && first_in_group >= 0 &&
              first_in_group + q.size(2) <= heads_per_kv * k.size(2),
          q.size(2), " heads in groups of ", heads_per_kv, ", starting at ", first_in_group,
          ", need more than ", k.size(2), " KV heads");
  if (pages.lengths) return;  // The positions of its keys are known only on the device.
  const auto require_covers = [&](const Tensor& table, Range positions, std::string_view name) {
    if (!table) return;
    require_on_gpu(table, name);
    require(table.dims() == 2 && table.size(0) == problem.q.size(0) &&
                positions.within({0, table.size(1)}),
            name, " has shape ", table.shape(), ", expected ", problem.q.size(0),
            " rows that hold positions ", positions);
  };
  const Range key_positions = Range{0, k.size(1)}.shifted(mask.key_offset);
  require_covers(mask.key_mask, key_positions, "key_mask");
  require_covers(mask.sequence_ids, key_positions, "sequence_ids");
  require_covers(mask.sequence_ids, Range{0, q.size(1)}.shifted(mask.query_offset), "sequence_ids");
}

inline void require_valid(const AttentionProblem& problem) {
  require_valid_inputs(problem);
  const DType dtype = problem.out.dtype() == DType::f32 ? DType::f32 : problem.q.dtype();
  require_heads(problem.out, output_shape(problem), dtype, "the output of attention");
}

}  // namespace tpkit::cuda::detail
