#pragma once

#include "tpkit/layers/linear_share.hpp"
#include "tpkit/ops/exact_sharing.hpp"
#include "tpkit/ops/indexing.hpp"

namespace tpkit::detail {

/// A rank's heads of the linear that turns a latent into keys and values. Attention can do without
/// those: a query times the keys' weight meets the latents themselves, and the values' weight can
/// be applied to their weighted sum. That is called absorbing the weights.
template <Communicator Comm>
class LatentExpansion {
 public:
  /// The weight of a pass that absorbs it. Tensors are [batch, tokens, heads, width].
  class Absorbed {
   public:
    /// From `key_dim` to the latent's width.
    Tensor into_queries(const Tensor& q) const {
      return by_heads(q, {0, layer_.key_dim_}, /*transposed*/ true);
    }
    /// From the latent's width to that of the values.
    Tensor into_values(const Tensor& sums) const {
      return by_heads(sums, {layer_.key_dim_, layer_.head_rows_}, /*transposed*/ false);
    }

   private:
    friend LatentExpansion;

    Absorbed(const LatentExpansion& layer, Matrix weight)
        : layer_(layer), weight_(std::move(weight)) {}

    /// Multiplies each head of `x` by those `rows` of the head's weight.
    Tensor by_heads(const Tensor& x, Range rows, bool transposed) const {
      const auto& device = layer_.mesh_.device();
      const Shape shape = x.shape().with(3, transposed ? weight_.columns : rows.size());
      if (x.size(2) == 0) return x.reshape(shape);
      const Tensor tokens = (x.can_flatten(0, 1) ? x : contiguous(device, x)).flatten(0, 1);
      Tensors heads;
      for (Index head = 0; head < x.size(2); ++head) {
        const Tensor own =
            dequantize_rows(device, weight_, rows.shifted(head * layer_.head_rows_), x.dtype());
        heads.push_back(dense_product(device, tokens.select(1, head),
                                      transposed ? own.transpose(0, 1) : own, {}, x.dtype(), {},
                                      layer_.over_tokens_));
      }
      return concatenate(device, heads, 1).reshape(shape);
    }

    const LatentExpansion& layer_;
    Matrix weight_;
  };

  /// Each head has `key_dim` outputs of `whole` for its key, and then `value_dim`.
  LatentExpansion(const Mesh<Comm>& mesh, const Linear& whole, Range heads, Index key_dim,
                  Index value_dim, DType dtype)
      : mesh_(mesh),
        key_dim_(key_dim),
        head_rows_(key_dim + value_dim),
        share_(
            LinearShare<Comm>::outputs(mesh, absorbable(whole), heads.scaled(head_rows_), dtype)),
        over_tokens_(exact_backward(mesh, mesh.alone(), mesh.token_group())) {
    for (const Parameter& parameter : parameters()) parameter.state().of_linear = false;  // No FP8.
  }

  Parameters parameters() const { return share_.parameters(); }

  /// [batch, gathered tokens, rank] -> [batch, gathered tokens, heads, key_dim + value_dim]
  Tensor expand(const Tensor& latents, const TokenShare& tokens) const {
    const Tensor y = share_.forward(latents, latents.dtype(), &tokens);
    return y.unflatten(-1, {y.size(-1) / head_rows_, head_rows_});
  }

  /// The weight, with any adapters added, on the tape of `x`. All ranks along fsdp must call it.
  Absorbed absorbed(const Tensor& x) const {
    share_.refuse_dropout(x);
    const auto& device = mesh_.device();
    Linear layer = share_.value(x);
    // Under fsdp, the backward of each head's product would gather the parameter itself again.
    Tensor& codes = layer.weight.codes;
    codes = needs_gradient(codes) ? branch(device, codes) : codes.detached();
    for (const LowRank& adapter : layer.adapters) {
      const Tensor update =
          dense_product(device, cast(device, adapter.up, DType::f32), adapter.down.transpose(0, 1),
                        {}, DType::f32, {}, exact_backward(mesh_, mesh_.alone(), mesh_.tp()));
      layer.weight =
          add(device, cast(device, dequantize(device, layer.weight, DType::f32), DType::f32),
              used_in_parts(mesh_, mesh_.token_group(), times(device, update, adapter.scale)));
    }
    return {*this, layer.weight};
  }

 private:
  /// Absorbed weights never meet the latents, which therefore are not rounded for them.
  static Linear absorbable(Linear whole) {
    require(!whole.bias && !whole.input.pre_quant_scale && !whole.input.order &&
                whole.input.rotation == 0,
            "the linear ", whole.name,
            " expands latent attention's keys, so it can have no bias and cannot scale, reorder or "
            "rotate its input");
    whole.input = {};
    return whole;
  }

  Mesh<Comm> mesh_;
  Index key_dim_;
  Index head_rows_;
  LinearShare<Comm> share_;
  ExactBackward over_tokens_;
};

}  // namespace tpkit::detail
