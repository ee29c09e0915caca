#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/quant/format.hpp"
#include "tpkit/runtime/statement.hpp"

// A model reduced to the numbers that decide what it costs.

namespace tpkit {

/// The bytes of some weights on a rank, as a function of its share: a fixed part, and a part for
/// each head, feature, vocabulary entry or expert that the rank holds.
struct WeightBytes {
  double whole = 0;           ///< For the weights that are not split.
  double per_head = 0;        ///< For each query head.
  double per_kv_head = 0;     ///< For each KV head.
  double per_feature = 0;     ///< For each feature of the MLP.
  double per_token_id = 0;    ///< For each vocabulary entry.
  double per_modulation = 0;  ///< For each feature of a block's modulation.
  double per_expert = 0;      ///< For each expert.

  /// Adds the bytes of other weights, member by member.
  WeightBytes& operator+=(const WeightBytes& other) {
    whole += other.whole;
    per_head += other.per_head;
    per_kv_head += other.per_kv_head;
    per_feature += other.per_feature;
    per_token_id += other.per_token_id;
    per_modulation += other.per_modulation;
    per_expert += other.per_expert;
    return *this;
  }

  /// Every member times `factor`.
  WeightBytes operator*(double factor) const {
    return {whole * factor,       per_head * factor,     per_kv_head * factor,
            per_feature * factor, per_token_id * factor, per_modulation * factor,
            per_expert * factor};
  }
};

/// The mixtures of experts that some blocks have in place of the MLP.
struct ExpertsOutline {
  Index count = 0;              ///< The experts in one block; 0 if the model has none.
  Index chosen = 0;             ///< The number of experts per token (top-k).
  Index features = 0;           ///< The inner width of each expert.
  std::vector<Index> blocks{};  ///< The numbers of the blocks with experts, in ascending order.
};

/// The layers that mix a block's tokens, as far as plans know them.
enum class MixerKind : std::uint8_t {
  attention,         ///< An `Attention`.
  latent_attention,  ///< A `LatentAttention`.
  delta_net,         ///< A `DeltaNet`.
};

/// The sizes of one block.
struct BlockOutline {
  MixerKind mixer = MixerKind::attention;  ///< The kind of its first layer.
  Index heads = 0;                         ///< The query heads, or a delta net's value heads.
  Index kv_heads = 0;                      ///< The KV heads, or a delta net's key heads.
  Index head_dim = 0;                      ///< The width of a head of q or k.
  Index value_dim = 0;                     ///< The width of a head of values.
  Index kv_projections =
      2;  ///< 1 if the keys' linear gives the values too; 0 for another block's keys.
  bool output_gate = false;   ///< Whether the mixer's result is gated.
  bool shares_keys = false;   ///< Whether later blocks read its keys.
  Index query_rank = 0;       ///< As in `LatentAttentionSpec`.
  Index latent_rank = 0;      ///< `LatentAttentionSpec::rank`
  Index rotated_dim = 0;      ///< As in `LatentAttentionSpec`.
  Index features = 0;         ///< The inner width of its MLP or shared expert; 0 if it has neither.
  bool gated = true;          ///< Whether that MLP has a gate.
  bool has_experts = false;   ///< Whether it has the model's `experts`.
  Index per_layer_width = 0;  ///< The width of its per-layer input, or 0.
  Index head_alignment = 1;   ///< As in `ModelOutline`.
  Index feature_alignment = 1;  ///< As in `ModelOutline`.

  /// A token's multiply-adds in the mixer's linears, for each head that a rank has.
  double per_head(Index hidden) const {
    const Index outward = hidden * value_dim * (output_gate ? 2 : 1);
    if (mixer == MixerKind::latent_attention) {
      return static_cast<double>(outward + head_dim * (query_rank > 0 ? query_rank : hidden) +
                                 latent_rank * (head_dim - rotated_dim + value_dim));
    }
    return static_cast<double>(outward +
                               hidden * (mixer == MixerKind::delta_net ? value_dim + 2 : head_dim));
  }
  /// Likewise for each KV head.
  double per_kv_head(Index hidden) const {
    return mixer == MixerKind::latent_attention
               ? 0
               : static_cast<double>(hidden * head_dim * kv_projections);
  }
  /// A token's multiply-adds in the linears that every rank holds whole.
  double undivided(Index hidden) const {
    return static_cast<double>(hidden *
                               (query_rank + latent_rank + rotated_dim + 2 * per_layer_width));
  }
  /// A token's multiply-adds in all the linears but those of routed experts.
  double multiply_adds(Index hidden) const {
    return static_cast<double>(heads) * per_head(hidden) +
           static_cast<double>(kv_heads) * per_kv_head(hidden) + undivided(hidden) +
           static_cast<double>(hidden * features * (gated ? 3 : 2));
  }

  friend bool operator==(const BlockOutline&, const BlockOutline&) = default;
};

/// A model reduced to the numbers that decide what it costs, for plans. A model's `sizes()` fills
/// in its sizes and `costs`, and `outline_of` adds `dtype`, the bytes and the alignments.
struct ModelOutline {
  DType dtype = DType::f32;  ///< The type of the activations.
  Index hidden = 0;          ///< The width of a token between layers.
  Index heads = 0;           ///< The query heads of one block.
  Index kv_heads = 0;        ///< The key and value heads of one block.
  Index head_dim = 0;        ///< The width of one head.
  Index features = 0;        ///< The inner width of the MLP; 0 if all blocks have experts.
  Index rotated_pairs = 0;   ///< The channel pairs per head that the rope rotates.
  Index vocabulary = 0;      ///< The size of the vocabulary; 0 if there is none.
  Index modulations = 0;     ///< Features of a block's modulation for one timestep, if tp cuts it.
  Index outputs = 0;         ///< The width of each token's result.
  /// The weights' formats let tp cut the heads only at multiples of this many channels.
  Index head_alignment = 1;
  /// The weights' formats let tp cut the MLP only at multiples of this many features.
  Index feature_alignment = 1;
  bool causal = false;  ///< Whether a query sees no later keys.
  bool tied = false;    ///< Whether the output layers share the input layers' weights.
  /// The weights of the input layers, of each block, and of the output layers.
  std::vector<WeightBytes> pieces{};
  /// The compute cost of each piece, for balancing pipeline stages; see `piece_costs`.
  std::vector<double> costs{};
  double on_every_stage = 0;  ///< The bytes of further weights that the ranks of all stages hold.
  bool gated = true;          ///< Whether the MLP has a gate.
  bool cross_attention = false;   ///< Whether each block also attends to a context.
  bool norms_span_heads = false;  ///< Whether the norms of q and k sum over tp.
  std::vector<Index> windows{};   ///< Each block's attention window; 0 or absent for none.
  Index input_blocks = 0;         ///< Blocks among the input layers, such as a text refiner's.
  ExpertsOutline experts{};       ///< Empty if no block has experts.
  bool irregular = false;         ///< Whether a block has a layer that plans do not know.
  /// Each block's own sizes. If empty, the sizes above are those of every block.
  std::vector<BlockOutline> block_sizes{};

  /// The sizes of block `number`, counted from 0.
  BlockOutline block(Index number) const {
    if (number < std::ssize(block_sizes)) return detail::at(block_sizes, number);
    const bool mixture = std::ranges::binary_search(experts.blocks, number);
    return {.heads = heads,
            .kv_heads = kv_heads,
            .head_dim = head_dim,
            .value_dim = head_dim,
            .features = mixture ? 0 : features,
            .gated = gated,
            .has_experts = mixture,
            .head_alignment = head_alignment,
            .feature_alignment = feature_alignment};
  }

  /// The number of blocks, once `outline_of` has filled in `pieces`.
  Index blocks() const { return std::ssize(pieces) - 2; }
};

/// A device's `weight_dtype`, such as `cpu::Device::weight_dtype`.
using WeightDType = DType (*)(DType stored, DType activations);

namespace detail {

/// Costs are computed in doubles, which are exact up to 2^53 and do not overflow.
inline double real(Index count) { return static_cast<double>(count); }

inline double bytes_on_device(const StatedWeight& weight, DType dtype, WeightDType weight_dtype) {
  const double count = real(weight.shape.count());
  if (!weight.stored) return 4 * count;
  if (weight.format != formats::dense) return weight.format.bytes_per_element() * count;
  // See `ColumnParallelLinear::for_few_rows`.
  if (weight.cut == WeightCut::modulations && is_compute_type(*weight.stored))
    return real(size_of(*weight.stored)) * count;
  return real(size_of(weight_dtype(*weight.stored, weight.in_f32 ? DType::f32 : dtype))) * count;
}

inline WeightBytes divided(double bytes, WeightCut cut, const ModelOutline& model,
                           const BlockOutline& block) {
  const auto each_of = [&](WeightCut by, Index count) {
    return cut == by ? bytes / real(count) : 0;
  };
  return {each_of(WeightCut::none, 1),
          each_of(WeightCut::heads, block.heads),
          each_of(WeightCut::kv_heads, block.kv_heads),
          each_of(WeightCut::features, block.features),
          each_of(WeightCut::vocabulary, model.vocabulary),
          each_of(WeightCut::modulations, model.modulations),
          each_of(WeightCut::experts, model.experts.count)};
}

}  // namespace detail

/// What `statement` would be if the blocks' linears were `stored` in another type, with u8 for
/// NVFP4. Use it to plan for a converted model without converting it.
inline Statement with_bulk_weights(Statement statement, DType stored) {
  for (StatedWeight& weight : statement.weights) {
    if (weight.role != WeightRole::bulk || !weight.stored) continue;
    weight.stored = stored;
    weight.format = detail::format_stored_as(stored);
    weight.alignment = weight.cut == WeightCut::experts ? 1 : weight.format.block_columns;
  }
  return statement;
}

/// Completes a model's `sizes` with the bytes and alignments of the weights in its `statement`, for
/// activations of `dtype`, on a device that keeps weights as `weight_dtype` says.
inline ModelOutline outline_of(ModelOutline sizes, const Statement& statement, DType dtype,
                               WeightDType weight_dtype) {
  sizes.dtype = dtype;
  sizes.pieces.assign(sizes.costs.size(), {});
  for (const StatedWeight& weight : statement.weights) {
    const double bytes = detail::bytes_on_device(weight, dtype, weight_dtype);
    if (weight.piece == StatedWeight::every_piece) {
      sizes.on_every_stage += bytes;
      continue;
    }
    detail::checked_at(sizes.pieces, weight.piece, "piece");
    const Index number =
        std::clamp<Index>(weight.piece - 1, 0, std::max<Index>(sizes.blocks() - 1, 0));
    detail::at(sizes.pieces, weight.piece) +=
        detail::divided(bytes, weight.cut, sizes, sizes.block(number));
    const auto align = [&](auto& of) {
      Index& alignment = weight.cut == WeightCut::heads ? of.head_alignment : of.feature_alignment;
      alignment = std::max(alignment, weight.alignment);
    };
    align(sizes);
    if (number < std::ssize(sizes.block_sizes)) align(detail::at(sizes.block_sizes, number));
  }
  return sizes;
}

}  // namespace tpkit
