#pragma once

#include <algorithm>
#include <vector>

#include "tpkit/model/statement.hpp"
#include "tpkit/quant/nvfp4.hpp"

// A model reduced to the numbers that decide what it costs.

namespace tpkit {

/// The bytes of some weights on a rank: those it holds whole, and so many for each thing that tp
/// gives it and for each of its experts.
struct WeightBytes {
  double whole = 0;
  double per_head = 0;
  double per_kv_head = 0;
  double per_feature = 0;
  double per_word = 0;
  double per_modulation = 0;
  double per_expert = 0;

  WeightBytes& operator+=(const WeightBytes& other) {
    whole += other.whole;
    per_head += other.per_head;
    per_kv_head += other.per_kv_head;
    per_feature += other.per_feature;
    per_word += other.per_word;
    per_modulation += other.per_modulation;
    per_expert += other.per_expert;
    return *this;
  }

  WeightBytes operator*(double factor) const {
    return {whole * factor,    per_head * factor,       per_kv_head * factor, per_feature * factor,
            per_word * factor, per_modulation * factor, per_expert * factor};
  }
};

/// The mixtures of experts that some blocks have in place of the MLP.
struct ExpertsOutline {
  Index count = 0;
  Index chosen = 0;
  Index features = 0;           ///< Of each expert.
  std::vector<Index> blocks{};  ///< Those that have them, in ascending order.
};

/// A model gives its sizes and `costs`. `outline_of` adds what follows from its weights.
struct ModelOutline {
  DType dtype = DType::f32;  ///< Of the activations.
  Index hidden = 0;
  Index heads = 0;
  Index kv_heads = 0;
  Index head_dim = 0;
  Index features = 0;       ///< Of the MLP.
  Index rotated_pairs = 0;  ///< Of each head.
  Index words = 0;          ///< Of the vocabulary, if there is one.
  Index modulations = 0;    ///< Features of a block's modulation for one timestep, if tp cuts it.
  Index outputs = 0;        ///< Features of each token's result.
  Index head_alignment = 1;
  Index feature_alignment = 1;
  bool causal = false;
  bool tied = false;                  ///< Whether the first piece's weights also serve the last.
  std::vector<WeightBytes> pieces{};  ///< The input layers, each block, and the output layers.
  std::vector<double> costs{};        ///< Of the pieces, by which the model cuts its stages.
  double on_every_stage = 0;          ///< Further bytes of weights.
  bool gated = true;                  ///< Whether the MLP is.
  bool cross_attention = false;       ///< Whether each block also attends to a context.
  bool norms_span_heads = false;      ///< Whether the norms of q and k sum over tp.
  std::vector<Index> windows{};       ///< Of each block's attention; 0 or absent for none.
  Index input_blocks = 0;             ///< Blocks among the input layers, such as a text refiner's.
  ExpertsOutline experts{};

  Index blocks() const { return std::ssize(pieces) - 2; }
};

/// A device's `weight_dtype`, such as `cpu::Device::weight_dtype`.
using WeightDType = DType (*)(DType stored, DType activations);

namespace detail {

/// Costs are reckoned in doubles, which are exact up to 2^53 and do not overflow.
inline double real(Index count) { return static_cast<double>(count); }

inline double bytes_on_device(const StatedWeight& weight, DType dtype, WeightDType weight_dtype) {
  const double count = real(weight.shape.count());
  if (!weight.stored) return 4 * count;
  if (weight.stored == DType::u8) return (0.5 + 1.0 / nvfp4_block) * count;
  if (size_of(*weight.stored) == 1) return count;
  // See `ColumnParallelLinear::for_few_rows`.
  if (weight.cut == WeightCut::modulations && is_compute_type(*weight.stored))
    return real(size_of(*weight.stored)) * count;
  return real(size_of(weight_dtype(*weight.stored, weight.in_f32 ? DType::f32 : dtype))) * count;
}

inline WeightBytes divided(double bytes, WeightCut cut, const ModelOutline& model) {
  const auto each_of = [&](WeightCut by, Index count) {
    return cut == by ? bytes / real(count) : 0;
  };
  return {each_of(WeightCut::none, 1),
          each_of(WeightCut::heads, model.heads),
          each_of(WeightCut::kv_heads, model.kv_heads),
          each_of(WeightCut::features, model.features),
          each_of(WeightCut::words, model.words),
          each_of(WeightCut::modulations, model.modulations),
          each_of(WeightCut::experts, model.experts.count)};
}

}  // namespace detail

/// The `statement` of the same model once its blocks' linears are `stored` in another type, with
/// u8 for NVFP4.
inline Statement with_bulk_weights(Statement statement, DType stored) {
  for (StatedWeight& weight : statement.weights) {
    if (weight.role != WeightRole::bulk || !weight.stored) continue;
    weight.stored = stored;
    weight.alignment = stored == DType::u8 && weight.cut != WeightCut::experts ? nvfp4_block : 1;
  }
  return statement;
}

/// The model's `sizes`, with the bytes and alignments of the weights that it has stated, for
/// activations of `dtype`.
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
    detail::at(sizes.pieces, weight.piece) += detail::divided(bytes, weight.cut, sizes);
    Index& alignment =
        weight.cut == WeightCut::heads ? sizes.head_alignment : sizes.feature_alignment;
    alignment = std::max(alignment, weight.alignment);
  }
  return sizes;
}

}  // namespace tpkit
