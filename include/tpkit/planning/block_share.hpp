#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "tpkit/comm/all_reduce.hpp"

namespace tpkit::detail {

/// One rank's part in a block, and its cost in arithmetic, traffic and memory. It mirrors the
/// layers step by step, and tests compare its figures with those of the real layers.
struct BlockShare {
  double tp, sp, ring;                  // The axes' sizes.
  double total, ringed, gathered, own;  // Tokens: all, and after the ring, sp and tp splits.
  double next_ringed;                   // `ringed` of the next rank in the ring.
  double projected_q, projected_kv;     // Features of q and of k, before sp cuts the heads,
  double q, kv;                         // and after.
  double group_kv;                      // The sum of `kv` over the sp group.
  double portions;                      // The number of chunks that its heads are sent in.
  double hidden, features, modulations;
  double element;              // Bytes of an activation. Partial sums have 4.
  double mlp_inputs;           // The MLP's up projections: 2 if it is gated.
  double context;              // The tokens that cross-attention reads, if there is any.
  bool spanning_norms;         // Whether the norms of q and k sum over tp.
  double mlp_chunks;           // The number of token chunks that the MLP runs in.
  bool exact;                  // If so, down projections are sharded by output feature:
  double outputs;              // this rank has this many outputs,
  double all_q, all_features;  // and reads all the input features.
  double head_dim;
  bool by_queries;  // As in `AttentionRoute`.
  bool has_mlp;
  double projected_result,
      result;           // Features of the mixer's result, before sp cuts the heads and after.
  double inner;         // The rank's inputs of the output projection.
  double gate;          // Features of an output gate, which wait while the heads are mixed.
  double mixer_inputs;  // The features that tp gathers for the mixer.
  double prepared;      // The features that are live beside q, k and v while those are made.
  double projecting;    // The multiply-adds of the linears outside the MLP.
  /// A recurrent mixer has the ring divide its heads too.
  struct Recurrence {
    double multiply_adds;
    double sent_over_ring;
    double held;  // Bytes.
  };
  std::optional<Recurrence> recurrence{};

  double rows() const { return own * hidden * element; }

  /// The block's FLOPs. `seen` is the fraction of the keys that a query attends to.
  double arithmetic(double seen) const {
    const double cross = context == 0 ? 0
                                      : 4 * gathered * projected_q * (hidden + context) +
                                            4 * context * hidden * projected_kv;
    const double mixing =
        recurrence ? recurrence->multiply_adds : seen * ringed * total * (q + result);
    return 2 * (projecting + mixing + gathered * hidden * (mlp_inputs + 1) * features) + cross;
  }

  /// The bytes of an all-reduce over tp of one f32 for each of `count` tokens. If exact, the bytes
  /// of an all-gather of one f32 for each token and head.
  double sent_by_norm(double count) const {
    if (exact) return spanning_norms ? (tp - 1) * 4 * count * projected_q / head_dim : 0;
    if (!spanning_norms) return 0;
    const auto ranks = static_cast<int>(tp);
    const AllReduce way = all_reduce_for(4 * static_cast<Index>(count), ranks);
    if (way != AllReduce::relayed)
      return (tp - 1) * 4 * count * (way == AllReduce::divided ? 2 / tp : 1);
    Index parts = ranks - 1;  // To gather, and then those to scatter.
    for (Index distance = 1; distance < ranks; distance *= 2)
      parts += ceil_div(ranks, distance) / 2 * distance;
    return static_cast<double>(parts) * 4 * std::ceil(count / tp);
  }

  double sent_to_heads() const {
    return gathered * (projected_q - q + 2 * (group_kv - kv)) * element;
  }

  /// The bytes of the exchanges over tp around a pair of linears, which have `inputs` features
  /// before them and `between` them.
  double sent_by_pair(double inputs, double between) const {
    const double gather = (tp - 1) * own * inputs * element;
    if (!exact) return gather + (gathered - own) * hidden * 4;
    return gather + ((tp - 1) * gathered * between + (gathered - own) * outputs) * element;
  }

  double sent_over_tp() const {
    const double attention = sent_by_pair(mixer_inputs, inner) + sent_by_norm(gathered);
    const double cross = context == 0 ? 0 : attention + sent_by_norm(context);
    return attention + sent_by_norm(gathered) + cross +
           (has_mlp ? sent_by_pair(hidden, features) : 0) + (tp - 1) * modulations * 4;
  }

  double sent_over_sp() const { return sent_to_heads() + (ringed - gathered) * result * element; }

  double sent_over_ring() const {
    if (recurrence) return recurrence->sent_over_ring;
    return (exact ? (ring - 1) * ringed : total - next_ringed) * 2 * kv * element;
  }

  double sent() const { return sent_over_tp() + sent_over_sp() + sent_over_ring(); }

  /// The bytes that a down or output projection holds beside its input, when this rank has
  /// `own_inner` of its `all_inner` input features.
  double held_by_narrowing(double own_inner, double all_inner) const {
    if (!exact) return gathered * hidden * 4 + (tp > 1 ? tp * own * hidden * 4 : rows());
    if (tp == 1) return rows();
    // The all-gathered features arrive in separate buffers.
    return std::max(gathered * (2 * all_inner - own_inner) * element,
                    gathered * outputs * element + 2 * rows());
  }

  /// The bytes of keys and values in flight round the ring, and of the f32 results being merged.
  double held_by_ring() const {
    if (exact) return (total * 2 * kv + 2 * ringed * q) * element / (sp > 1 ? portions : 1);
    const double keys = ringed * 2 * kv * element;
    const double merging = 3 * ringed * q * 4;
    // With sp, ring attention runs on one chunk of heads at a time.
    if (sp > 1 || portions == 1) return ((ring > 2 ? 2 : 1) * keys + merging) / portions;
    // Two chunks are being sent and received, beside the results of earlier chunks.
    return (4 * keys + merging + (portions - 2) * ringed * q * element) / portions;
  }

  /// The peak of live bytes, the block's input included. It assumes that q, k and v are projected
  /// whole, as they always are on a GPU; projecting a chunk at a time needs less.
  double peak() const {
    const double projected = gathered * (projected_q + 2 * projected_kv) * element;
    const double rotated = gathered * prepared * element;
    const double attending = ringed * (q + 2 * kv) * element;
    const double attended = ringed * result * element;
    const double mixed = gathered * projected_result * element;
    const double returning = attended + 2 * mixed - gathered * result * element;
    const double in_ring = recurrence ? recurrence->held : ring > 1 ? held_by_ring() : 0;
    // Live beside the arriving chunk: the chunk in use, and the results of earlier chunks.
    const double earlier = attending / portions + in_ring + (attended + mixed) * (1 - 1 / portions);
    const double trading =
        projected + (sent_to_heads() + attending) / portions + (portions > 1 ? earlier : 0);
    const double mixing =
        sp > 1 ? std::max(trading, attending / portions + std::max(returning, in_ring))
               : attending + (ring > 1 || recurrence ? in_ring : attended);
    // With tp alone, attention and the output projection run chunk by chunk, so q, k and v stay
    // live.
    const double narrowing = (by_queries ? projected : mixed) + held_by_narrowing(inner, all_q);
    const double attention =
        gathered * gate * element + std::max({projected + rotated, mixing, narrowing});
    if (!has_mlp) return 2 * rows() + attention;
    const double widened = gathered * features * element;
    const double chunk =
        std::max((mlp_inputs + 1) * widened, widened + held_by_narrowing(features, all_features)) /
        mlp_chunks;
    return 2 * rows() + std::max(attention, (mlp_chunks > 1 ? 2 : 1) * rows() + chunk);
  }
};

}  // namespace tpkit::detail
